"""One rank's list of reads, which is built and validated before anything is overwritten."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from ..collections.blocks import blocks_of
from .errors import CheckpointError
from .layout import KeyPath, get_tensor_shape, set_nested_value
from .reader import CheckpointReader

EntryKey = tuple[str, str]  # `MODEL` or `OPTIMIZER`, and a key in the model.


@dataclass
class ValidationResult:
    """This rank's errors, warnings and matched paths, which are all-gathered before any tensor is overwritten."""

    problems: list[str] = field(default_factory=list)
    growth: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    used_paths: set[KeyPath] = field(default_factory=set)
    rejections: dict[EntryKey, str] = field(default_factory=dict)  # `problems`, by the entry that has them.
    new_keys: set[str] = field(default_factory=set)
    grown_keys: set[str] = field(default_factory=set)


class LoadPlan:
    def __init__(self, reader: CheckpointReader, skipped_keys: set[str]) -> None:
        self.reader, self.validation = reader, ValidationResult()
        self.skipped_keys = skipped_keys  # Their optimizer state and settings are not loaded.
        self.state: dict[str, Any] = {}  # The model's and the optimizer's state dicts, which are filled in place.
        self.steps: list[Callable[[], Any]] = []

    @contextmanager
    def attribute_problems(self, part: str, key: str) -> Iterator[None]:
        """Record the problems found in this context as the entry's, so that `strict=False` can skip it."""
        problem_count = len(self.validation.problems)
        yield
        if problems := self.validation.problems[problem_count:]:
            self.validation.rejections[part, key] = " ".join(problems)

    def add_copy(
        self, path: KeyPath, value: Any, name: str, source: KeyPath | None = None, may_grow: bool = False
    ) -> None:
        """Load `read_value`, which is at `path` in `state`, from `source` in the checkpoint."""
        source = source or path
        self.validation.used_paths.add(source)
        saved_shape, current_shape = (
            self.reader.get_shape(source),
            get_tensor_shape(value) if isinstance(value, Tensor) else None,
        )
        if saved_shape is None and current_shape is None:
            self.steps.append(lambda: set_nested_value(self.state, path, self.reader.read_value(source)))
        elif saved_shape is None or current_shape is None:
            self.validation.problems.append(f"{name} is a tensor in only one of the checkpoint and this job.")
        elif saved_shape == current_shape or (
            may_grow and saved_shape[1:] == current_shape[1:] and saved_shape < current_shape
        ):
            blocks = blocks_of(value)
            if any(block.tensor.is_meta for block in blocks):
                raise CheckpointError(f"{name} is on the meta device. Shard the model before loading it.")
            self.steps += [partial(self.reader.read_block, source, block) for block in blocks]
        else:
            self.validation.problems.append(
                f"{name} was saved with the shape {saved_shape}, and now has {current_shape}."
            )

    def run(self) -> None:
        for step in self.steps:
            step()
