"""Selects the modules that FSDP gathers as one unit, by DeepSpeed's `module_granularity_threshold` rule."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from .config import DenseError

if TYPE_CHECKING:
    from torch import nn

# DeepSpeed's limit: a larger subtree would take too much memory when gathered, however fine its modules.
MAX_COALESCED_ELEMENTS = 10**9


@dataclass(frozen=True)
class ModuleNode:
    """A module's structure. `name` is its key in `named_modules()`; `elements` excludes its children's parameters."""

    name: str
    kind: str
    elements: int = 0
    children: tuple["ModuleNode", ...] = ()
    container: bool = False

    @cached_property
    def total_elements(self) -> int:
        return self.elements + sum(child.total_elements for child in self.children)

    @cached_property
    def parameter_module_count(self) -> int:
        """The number of modules in this subtree that contain parameters, excluding containers."""
        below = sum(child.parameter_module_count for child in self.children)
        return below + (self.total_elements > 0 and not self.container)

    @property
    def granularity(self) -> int | None:
        """Parameter elements per module, or None if this module may not be coalesced."""
        eligible = self.children and not self.container and 0 < self.total_elements <= MAX_COALESCED_ELEMENTS
        return self.total_elements // self.parameter_module_count if eligible else None

    def walk(self) -> Iterator["ModuleNode"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def find_coalesced(self, threshold: int) -> list[str]:
        if threshold and self.granularity is not None and self.granularity <= threshold:
            return [self.name]
        return [name for child in self.children for name in child.find_coalesced(threshold)]


def is_within_module(name: str, ancestor: str) -> bool:
    """Whether a dotted name is `ancestor` or is below it."""
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


def list_module_paths(name: str) -> list[str]:
    """A dotted name's ancestors below the root, outermost first, and then the name."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]


def build_module_tree(module: "nn.Module") -> ModuleNode:
    """The module tree, with each shared module and parameter where `named_modules()` first meets it."""
    from torch import nn

    seen: set[object] = set()

    def mark_first_visit(item: object) -> bool:
        is_new = id(item) not in seen
        seen.add(id(item))
        return is_new

    def visit(name: str, submodule: nn.Module) -> ModuleNode:
        elements = sum(
            parameter.numel() for parameter in submodule.parameters(recurse=False) if mark_first_visit(parameter)
        )
        children = tuple(
            visit(f"{name}.{key}".lstrip("."), child)
            for key, child in submodule.named_children()
            if mark_first_visit(child)
        )
        has_forward = type(submodule).forward is not nn.Module.forward
        is_container = isinstance(submodule, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
        return ModuleNode(
            name,
            type(submodule).__name__,
            elements,
            children,
            type(submodule) is nn.Sequential or (is_container and not has_forward),
        )

    return visit("", module)


def coalesced_modules(module: "nn.Module", module_granularity_threshold: int) -> list[str]:
    """Names of the outermost modules whose granularity is at most the threshold. 0 disables coalescing."""
    if not module_granularity_threshold >= 0:
        raise DenseError(f"module_granularity_threshold must be 0 (off) or more, got {module_granularity_threshold!r}")
    return build_module_tree(module).find_coalesced(module_granularity_threshold)
