"""Finds what changed on this rank since the last save to, or load from, a directory, and encodes it as patches."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

from ...kernels import private
from ..collections.blocks import Block
from .directory import Directory
from .errors import CheckpointError
from .layout import CHUNK_BYTES, PATCHES
from .local_state import LocalState
from .manifest import Patch
from .private import ZCH_ROWS
from .reader import CheckpointReader
from .tracking import ModelTrackers, RowTracker, gather_rows
from .writer import EntrySpec

# By model: the id of its last incremental save, and host copies of its ZCH buffers at that save.
_zch_snapshots = WeakKeyDictionary[nn.Module, tuple[str, dict[str, Tensor]]]()


class _RowSelection(NamedTuple):
    tensor: Tensor
    rows: np.ndarray


@dataclass
class Increment:
    """One rank's patches. Their values are gathered from the live tensors by `iter_blocks`."""

    key_prefix: str
    patches: dict[str, list[Patch]] = field(default_factory=dict)
    specs: dict[str, EntrySpec] = field(default_factory=dict)
    _indices: list[np.ndarray] = field(default_factory=list)
    _index_count: int = 0
    _values: dict[str, list[_RowSelection]] = field(default_factory=dict)
    _value_counts: Counter[str] = field(default_factory=Counter)

    @property
    def byte_count(self) -> int:
        return sum(math.prod(spec.shape or ()) * (spec.dtype or torch.uint8).itemsize for spec in self.specs.values())

    def add_patch(
        self, key: str, blocks: list[Block], indices: np.ndarray, values: list[_RowSelection], is_splice: bool = False
    ) -> None:
        """`blocks` are in row order and share their columns."""
        (offsets, first), row_stop = blocks[0], blocks[-1].offsets[0] + len(blocks[-1].tensor)
        row_count = sum(len(selection.rows) for selection in values)
        row_shape = tuple(first.shape[1:])
        # Patches with one dtype and row shape share a tensor, since each record takes time to write.
        indices_key = f"{self.key_prefix}.indices"
        values_key = ".".join(map(str, (self.key_prefix, first.dtype, *row_shape)))
        value_start = self._value_counts[values_key]
        patches = self.patches.setdefault(key, [])
        if row_count or is_splice:
            patches.append(
                Patch(offsets, row_stop, row_count, indices_key, self._index_count, values_key, value_start, is_splice)
            )
        if row_count:
            self._indices.append(indices)
            self._index_count += len(indices)
            self._values.setdefault(values_key, []).extend(values)
            self._value_counts[values_key] += row_count
            self.specs[indices_key] = EntrySpec((PATCHES, indices_key), (self._index_count,), torch.int64)
            self.specs[values_key] = EntrySpec(
                (PATCHES, values_key), (value_start + row_count, *row_shape), first.dtype
            )

    def iter_blocks(self) -> Iterator[tuple[str, Block]]:
        """Yield the patches' tensors as copies in host memory."""
        if self._indices:
            yield f"{self.key_prefix}.indices", Block((0,), torch.from_numpy(np.concatenate(self._indices)))
        for key, selections in self._values.items():
            row_shape, start = (self.specs[key].shape or ())[1:], 0
            for tensor, rows in _merge_selections(selections):
                for chunk in torch.from_numpy(rows).split(max(1, CHUNK_BYTES // tensor[0].nbytes)):
                    yield key, Block((start, *(0 for _ in row_shape)), gather_rows(tensor, chunk).view(-1, *row_shape))
                    start += len(chunk)


class ChangeTracker:
    """This rank's view of one model and one directory, for one save or load."""

    def __init__(self, model: nn.Module, state: LocalState, directory: Directory) -> None:
        self._model, self._state, self._directory = model, state, directory
        self._trackers = ModelTrackers(model, state.blocks)
        self._tracked_keys = [key for key in state.blocks if self._trackers.is_tracked(key)]
        self._zch_keys = [key for key in state.sharded_keys if private.ZCH_MODULES in key and state.blocks[key]]
        geometry = [
            (key, state.specs[key].dtype, [(offsets, *tensor.shape) for offsets, tensor in state.blocks[key]])
            for key in sorted(self._tracked_keys + self._zch_keys)
        ]
        self.layout = xxh3_64_intdigest(repr(geometry).encode())

    def set_baseline(self, save_id: str, keeps_zch_snapshot: bool = False) -> None:
        """Record that the model now equals this save."""
        for tracker in self._trackers.trackers:
            tracker.set_baseline(self._directory.url, (save_id, self.layout))
        if keeps_zch_snapshot and self._zch_keys:
            buffers = {key: self._state.blocks[key][0].tensor.to("cpu", copy=True) for key in self._zch_keys}
            _zch_snapshots[self._model] = save_id, buffers

    def find_increment(self, parent_id: str, rank: int) -> Increment | None:
        """Return None if the changes since the save `parent_id` are unknown."""
        increment, changed_rows = Increment(f"{PATCHES}.{rank}"), {}
        for tracker in self._trackers.trackers:
            bit, token = tracker.get_baseline(self._directory.url)
            if token != (parent_id, self.layout):
                return None
            changed_rows[tracker] = tracker.find_changed_rows(bit)
        for key in self._tracked_keys:
            self._add_row_patches(increment, key, changed_rows)
        if self._zch_keys:
            self._add_zch_splices(increment, self._read_zch_baseline(parent_id))
        return increment

    def _add_row_patches(self, increment: Increment, key: str, changed_rows: Mapping[RowTracker, np.ndarray]) -> None:
        """Add one patch for each column block of `key`."""
        by_columns: dict[tuple, list] = {}
        located = sorted(self._trackers.locate_blocks(key) or (), key=lambda item: item[1].block.offsets)
        for tracker, (block, tensor, first_row) in located:
            start, stop = changed_rows[tracker].searchsorted((first_row, first_row + block.tensor.shape[0]))
            rows = changed_rows[tracker][start:stop]
            part = block, rows + (block.offsets[0] - first_row), _RowSelection(tensor, rows)
            by_columns.setdefault((block.offsets[1:], block.tensor.shape[1:]), []).append(part)
        for parts in by_columns.values():
            blocks, indices, selections = zip(*parts)
            increment.add_patch(key, list(blocks), np.concatenate(indices), list(selections))

    def _read_zch_baseline(self, parent_id: str) -> dict[str, Tensor]:
        save_id, buffers = _zch_snapshots.get(self._model, ("", {}))
        if save_id == parent_id:
            return buffers
        with closing(CheckpointReader(self._directory)) as parent:
            if parent.save_id != parent_id:
                raise CheckpointError("Another job saved to this directory meanwhile.")
            buffers = {}
            for key in self._zch_keys:
                ((offsets, tensor),) = self._state.blocks[key]
                buffers[key] = torch.empty_like(tensor, device="cpu")
                parent.read_block(self._state.specs[key].path, Block(offsets, buffers[key]))
        return buffers

    def _add_zch_splices(self, increment: Increment, baseline: Mapping[str, Tensor]) -> None:
        """MCH sorts its buffers by id, so an admission shifts all later entries, which a splice does not store."""
        keys_by_module: dict[str, list[str]] = {}
        for key in self._zch_keys:
            keys_by_module.setdefault(key.rpartition(".")[0], []).append(key)
        for module_key, keys in keys_by_module.items():
            current = {key: self._state.blocks[key][0].tensor for key in keys}
            previous = {key: baseline[key].to(current[key].device) for key in keys}
            first_row = self._state.blocks[keys[0]][0].offsets[0]
            inserted, removed = _diff_entries(previous, current, f"{module_key}.{ZCH_ROWS}", first_row)
            for key in keys:
                indices, values = np.concatenate([inserted, removed]) + first_row, _RowSelection(current[key], inserted)
                increment.add_patch(key, self._state.blocks[key], indices, [values], is_splice=True)


def _merge_selections(selections: list[_RowSelection]) -> Iterator[_RowSelection]:
    """Join consecutive selections from one tensor, and drop empty ones."""
    for _, group in groupby((item for item in selections if len(item.rows)), lambda item: id(item.tensor)):
        tensors, rows = zip(*group)
        yield _RowSelection(tensors[0], np.concatenate(rows))


def _diff_entries(
    previous: Mapping[str, Tensor], current: Mapping[str, Tensor], rows_key: str, first_row: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the entries that only `current` has, and of those that only `previous` has.

    An entry is one index into all buffers. It is identified by its embedding row under `rows_key`, if there is that
    key, and otherwise by its index. The identity affects only how many entries are found to be kept.
    """
    any_buffer = next(iter(current.values()))
    sources = torch.arange(len(any_buffer), device=any_buffer.device)  # Each current entry's index in `previous`.
    if rows_key in current:
        previous_rows, rows = (
            (state[rows_key] - first_row).clamp_(0, len(sources) - 1) for state in (previous, current)
        )
        sources = sources.scatter(0, previous_rows, sources).index_select(0, rows)
    is_kept = torch.ones_like(sources, dtype=torch.bool)
    for key, buffer in current.items():
        is_equal = previous[key].index_select(0, sources) == buffer
        is_kept &= is_equal if is_equal.dim() == 1 else is_equal.flatten(1).all(1)
    is_kept_array, source_array = is_kept.cpu().numpy(), sources.cpu().numpy()
    kept_sources = source_array[is_kept_array]
    if not (kept_sources[1:] > kept_sources[:-1]).all():  # A splice keeps entries in their order.
        is_in_order = np.append(True, kept_sources[1:] > np.maximum.accumulate(kept_sources)[:-1])
        is_kept_array[is_kept_array] = is_in_order
        kept_sources = kept_sources[is_in_order]
    is_removed = np.ones_like(is_kept_array)
    is_removed[kept_sources] = False
    return np.flatnonzero(~is_kept_array), np.flatnonzero(is_removed)
