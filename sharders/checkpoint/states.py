"""Matches an optimizer's state with a checkpoint's, where a table may have had another layout or optimizer."""

from collections.abc import Iterable
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.optim.warmup import WarmupOptimizer

from ..collections.blocks import Block, blocks_of
from ..optim.optimizer import CollectionOptimizer, TableOptimizer, set_tbe_step
from .group_settings import match_group_settings
from .layout import (
    CHUNK_BYTES,
    MODEL,
    OPTIMIZER,
    KeyPath,
    describe_key,
    flatten_state,
    get_table_name,
    get_tensor_shape,
    set_nested_value,
)
from .loading import LoadPlan
from .optimizers import FlatOptimizer, get_model_key, get_tbes_by_key
from .reader import CheckpointReader
from .weights import WeightMatcher, repeat_last_row

STEP = "step"
WITHOUT_OPTIMIZER = "To load the weights alone, pass no optimizer."


def _index_by_state_name(key: str, paths: Iterable[KeyPath]) -> dict[str, KeyPath]:
    """One parameter's state under torch's names. TorchRec names any optimizer's first state `<table>.momentum1`."""
    paths_by_name = {".".join(map(str, path[3:])): path for path in paths}
    if table := get_table_name(key):
        paths_by_name = {name.removeprefix(f"{table}."): path for name, path in paths_by_name.items()}
        torch_names = {"momentum1": "exp_avg" if "exp_avg_sq" in paths_by_name else "sum", "iter": STEP}
        return {torch_names.get(name, name): path for name, path in paths_by_name.items()}
    return paths_by_name


def _is_row_wise(shape: Any) -> bool:
    return bool(shape) and shape[1:] in ((), (1,))


def _describe_state(key: str, shapes: dict[str, Any]) -> str:
    """The descriptions of two optimizers' states are equal if one can load the other."""
    names = list(shapes)
    if get_table_name(key):
        names = [f"{name} per {'row' if _is_row_wise(shapes[name]) else 'weight'}" for name in names if name != STEP]
    return f"the optimizer state [{', '.join(sorted(names))}]" if names else "no optimizer state"


class OptimizerStateMatcher:
    """Adds the reads of `optimizer`'s state to `plan`. `take_back()` frees the state that it had to allocate."""

    def __init__(
        self, plan: LoadPlan, weights: WeightMatcher, model: nn.Module, optimizer: FlatOptimizer, step: int | None
    ) -> None:
        self._plan, self._reader, self._validation, self._weights = plan, plan.reader, plan.validation, weights
        self._model, self._optimizer = model, optimizer
        self._model_keys = {*plan.state[MODEL], *(path[1] for path in self._reader.entries if path[0] == MODEL)}
        self._sources = self._group_by_parameter(self._reader.entries)
        self._steps_by_tbe: dict[Any, int] = {}
        self._provided_step = step
        self.free_allocated_state = optimizer.create_state(
            self._read_state, lambda key: self._get_key(key) in self._sources
        )

    def _get_key(self, optimizer_key: str) -> str:
        return get_model_key(optimizer_key, self._model_keys)

    def _group_by_parameter(self, paths: Iterable[KeyPath]) -> dict[str, list[KeyPath]]:
        paths_by_key: dict[str, list[KeyPath]] = {}
        for path in paths:
            if path[:2] == (OPTIMIZER, "state") and len(path) > 3:
                paths_by_key.setdefault(self._get_key(path[2]), []).append(path)
        return paths_by_key

    def _read_state(self, optimizer_key: str) -> Any:
        (state,) = self._reader.read_nested(self._sources[self._get_key(optimizer_key)])[OPTIMIZER]["state"].values()
        return state

    def match(self) -> None:
        state = self._plan.state[OPTIMIZER] = self._optimizer.state_dict()
        self._values = flatten_state({OPTIMIZER: state})
        targets = self._group_by_parameter(self._values)
        tbes = get_tbes_by_key(self._model, self._plan.state[MODEL])
        excluded_keys = self._weights.new_keys | self._plan.skipped_keys
        for optimizer_key, (parameter, owner, _) in self._optimizer.parameters.items():
            key = self._get_key(optimizer_key)
            is_remote = isinstance(owner, CollectionOptimizer | TableOptimizer) and parameter not in owner.state
            if key not in excluded_keys and not is_remote:
                target_paths = _index_by_state_name(key, targets.get(key, ()))
                with self._plan.attribute_problems(OPTIMIZER, key):
                    self._match_parameter(key, parameter, target_paths, tbes.get(key))
            if isinstance(owner, WarmupOptimizer) and key not in self._sources:
                self._validation.warnings.append(
                    f"The checkpoint has no state for {key!r}: the warm-up starts at step 0."
                )
        self._plan.steps += [partial(set_tbe_step, tbe, step) for tbe, step in self._steps_by_tbe.items()]
        with self._plan.attribute_problems(OPTIMIZER, "param_groups"):
            state["group_settings"] = match_group_settings(self._plan, self._optimizer, self._get_key, excluded_keys)

    def _match_parameter(self, key: str, parameter: Any, targets: dict[str, KeyPath], tbe: Any) -> None:
        sources, description = _index_by_state_name(key, self._sources.get(key, ())), describe_key(key)
        self._validation.used_paths.update(sources.values())
        saved_kind = _describe_state(key, {name: self._reader.get_shape(path) for name, path in sources.items()})
        current_kind = _describe_state(key, {name: _get_shape(self._values[path]) for name, path in targets.items()})
        if saved_kind != current_kind:
            remedy = "Use the same optimizer"
            if get_table_name(key):
                remedy += " (a data-parallel table has the dense one, and any other the fused one)"
            self._validation.problems.append(
                f"{description} was saved with {saved_kind}, and now has {current_kind}. {remedy}. {WITHOUT_OPTIMIZER}"
            )
            return
        if get_table_name(key):
            self._match_step(key, sources.pop(STEP, None), targets.pop(STEP, None), tbe, "exp_avg" in targets)
        for name, path in targets.items():
            source, value = sources[name], self._values[path]
            if get_table_name(key) and _is_row_wise(_get_shape(value)) and (MODEL, key) in self._reader.entries:
                self._match_row_wise(key, parameter, source, value)
            else:
                may_grow = key in self._weights.grown_keys
                self._plan.add_copy(path, value, f"The optimizer state of {description}", source, may_grow)
            if key in self._weights.zch_keys:
                for block in blocks_of(value):
                    self._plan.steps.append(
                        partial(repeat_last_row, self._reader, source, block, get_tensor_shape(value)[0])
                    )

    def _match_row_wise(self, key: str, parameter: Any, source: KeyPath, value: Tensor) -> None:
        """Row-wise state has one value for each row of each column block, concatenated in block order."""
        row_count, column_boundaries = (
            self._reader.entries[MODEL, key].size[0],
            self._reader.get_chunk_boundaries((MODEL, key), 1),
        )
        if self._reader.entries[source].size[0] != row_count * (len(column_boundaries) - 1):
            self._validation.problems.append(
                f"The optimizer state of {describe_key(key)} does not match its saved weights."
            )
            return
        for ((row, column), weights), (_, state) in zip(blocks_of(parameter), blocks_of(value), strict=True):
            start, stop = column, column + weights.shape[1]
            overlaps = enumerate(min(stop, right) - max(start, left) for left, right in pairwise(column_boundaries))
            fractions = {block * row_count + row: width / (stop - start) for block, width in overlaps if width > 0}
            if (rows := state.view(-1)[: max(0, row_count - row)]).numel():
                self._plan.steps.append(partial(_read_weighted_mean, self._reader, source, fractions, rows))

    def _match_step(
        self, key: str, source: KeyPath | None, target: KeyPath | None, tbe: Any, is_required: bool
    ) -> None:
        step = self._read_step(source) if source else self._reader.notes.steps.get(key)
        if step is None and is_required and (step := self._fallback_step) is None:
            self._validation.problems.append(
                f"{describe_key(key)} was saved without its optimizer's step count, which bias correction needs. "
                f"Pass optimizer_step=<the number of steps trained>. {WITHOUT_OPTIMIZER}"
            )
        if tbe is not None and step is not None:
            self._steps_by_tbe[tbe] = max(step, self._steps_by_tbe.get(tbe, 0))
        elif target and isinstance(value := self._values[target], Tensor):
            self._plan.steps += [partial(block.tensor.fill_, step or 0) for block in blocks_of(value)]
        elif target:
            self._plan.steps.append(partial(set_nested_value, self._plan.state, target, step or 0))

    def _read_step(self, source: KeyPath) -> int:
        return int(torch.as_tensor(self._reader.read_value(source)).max())

    @cached_property
    def _fallback_step(self) -> int | None:
        """TorchRec saves no step count for a fused Adam, but torch's dense optimizers save theirs."""
        if self._provided_step is not None:
            return int(self._provided_step)
        step_paths = (_index_by_state_name(key, paths).get(STEP) for key, paths in self._sources.items())
        return max(map(self._read_step, filter(None, step_paths)), default=None)


def _get_shape(value: Any) -> tuple[int, ...] | None:
    return get_tensor_shape(value) if isinstance(value, Tensor) else None


def _read_weighted_mean(reader: CheckpointReader, source: KeyPath, fractions: dict[int, float], state: Tensor) -> None:
    """Fill `state` with the weighted mean of the saved ranges that start at the offsets in `fractions`.

    Row-wise state sums the mean squared gradient of a block's columns, so this is exact where blocks are joined.
    """
    (first_offset, _), *other_ranges = fractions.items()
    trailing_offsets = (0,) * (len(reader.entries[source].size) - 1)

    def read_range(offset: int, output: Tensor) -> Tensor:
        reader.read_block(source, Block((offset, *trailing_offsets), output[:, None] if trailing_offsets else output))
        return output

    read_range(first_offset, state)
    chunk_size = CHUNK_BYTES // 2 // state.element_size()
    for chunk_start in range(0, len(state) if other_ranges else 0, chunk_size):
        mean = state[chunk_start : chunk_start + chunk_size]
        buffer, total_fraction = torch.empty_like(mean), fractions[first_offset]
        for offset, fraction in other_ranges:
            total_fraction += fraction
            mean.lerp_(read_range(offset + chunk_start, buffer), fraction / total_fraction)
