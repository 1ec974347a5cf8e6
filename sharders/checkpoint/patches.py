"""Reads an incremental save: each patched tensor is read from its parent, and its changed rows are applied."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..collections.blocks import Block
from .directory import Directory
from .manifest import Manifest, Patch
from .records import RecordReader

MAX_TEMPORARY_BYTES = 2**20  # Each save of a chain may hold this much during one read.


class PatchedRecordReader(RecordReader):
    def __init__(self, directory: Directory, manifest: Manifest, parent: RecordReader) -> None:
        super().__init__(directory, manifest, parent.buffer)
        self._parent, self._patches = parent, manifest.patches
        self.entries |= {key: parent.entries[key] for key in self._patches}
        self.paths |= {key: parent.paths[key] for key in self._patches}
        self._cached_key = ""
        self._cached_indices: dict[int, np.ndarray] = {}  # By index in the patches of `_cached_key`.

    def close(self) -> None:
        super().close()
        self._parent.close()

    def read_block(self, key: str, block: Block) -> None:
        if key not in self._patches:
            super().read_block(key, block)
            return
        patches = self._patches[key]
        if not any(patch.is_splice for patch in patches):  # Splices cover the whole tensor.
            self._parent.read_block(key, block)
        for patch_index, patch in enumerate(patches if block.tensor.numel() else ()):
            start = max(patch.offsets[0], block.offsets[0])
            stop = min(patch.row_stop, block.offsets[0] + len(block.tensor))
            if start < stop:
                rows = block.tensor[start - block.offsets[0] : stop - block.offsets[0]]
                apply_patch = self._apply_splice if patch.is_splice else self._overwrite_rows
                apply_patch(key, patch, self._read_indices(key, patch_index), Block((start, *block.offsets[1:]), rows))

    def _read_indices(self, key: str, patch_index: int) -> np.ndarray:
        if key != self._cached_key:
            self._cached_key, self._cached_indices = key, {}
        if patch_index not in self._cached_indices:
            patch = self._patches[key][patch_index]
            indices = torch.empty(patch.row_count * (1 + patch.is_splice), dtype=torch.int64, device="cpu")
            super().read_block(patch.indices_key, Block((patch.index_start,), indices))
            self._cached_indices[patch_index] = indices.numpy()
        return self._cached_indices[patch_index]

    def _overwrite_rows(self, _key: str, patch: Patch, indices: np.ndarray, block: Block) -> None:
        first, last = indices.searchsorted([block.offsets[0], block.offsets[0] + len(block.tensor)]).tolist()
        if first == last:
            return
        target, value_offsets = block.tensor, []
        for dim, width in enumerate(self.entries[patch.values_key].size[1:], 1):
            start = max(patch.offsets[dim], block.offsets[dim])
            stop = min(patch.offsets[dim] + width, block.offsets[dim] + target.shape[dim])
            if start >= stop:
                return
            target = target.narrow(dim, start - block.offsets[dim], stop - start)
            value_offsets.append(start - patch.offsets[dim])
        for start, stop in _split_rows(first, last, target):
            values = torch.empty(stop - start, *target.shape[1:], dtype=target.dtype, device="cpu")
            super().read_block(patch.values_key, Block((patch.value_start + start, *value_offsets), values))
            rows = torch.from_numpy(indices[start:stop] - block.offsets[0])
            target.index_copy_(0, rows.to(target.device), values.to(target.device))

    def _apply_splice(self, key: str, patch: Patch, indices: np.ndarray, block: Block) -> None:
        inserted, removed = indices[: patch.row_count], indices[patch.row_count :]
        kept_before_removed = removed - np.arange(len(removed))
        for start, stop in _split_rows(block.offsets[0], block.offsets[0] + len(block.tensor), block.tensor):
            target = block.tensor[start - block.offsets[0] : stop - block.offsets[0]]
            first, last = inserted.searchsorted([start, stop]).tolist()
            if (kept_count := stop - start - (last - first)) > 0:
                # The parent's rows of the first and the last kept row, and the removed rows in between.
                kept_bounds = np.array([start - first, start - first + kept_count - 1])
                first_removed, last_removed = kept_before_removed.searchsorted(kept_bounds, "right").tolist()
                parent_start, row_count = start - first + first_removed, kept_count + last_removed - first_removed
                parent_rows = torch.empty(row_count, *target.shape[1:], dtype=target.dtype, device="cpu")
                self._parent.read_block(key, Block((parent_start, *block.offsets[1:]), parent_rows))
                kept = parent_rows[_mask_except(row_count, removed[first_removed:last_removed] - parent_start)]
                target[_mask_except(stop - start, inserted[first:last] - start)] = kept.to(target.device)
            self._overwrite_rows(key, patch, inserted, Block((start, *block.offsets[1:]), target))


def _split_rows(start: int, stop: int, like: Tensor) -> Iterator[tuple[int, int]]:
    step = max(1, MAX_TEMPORARY_BYTES // (math.prod(like.shape[1:]) * like.element_size()))
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


def _mask_except(size: int, indices: np.ndarray) -> Tensor:
    return torch.ones(size, dtype=torch.bool, device="cpu").index_fill_(0, torch.from_numpy(indices), False)


def open_chain(directory: Directory, manifests: Sequence[Manifest]) -> RecordReader:
    """`manifests` begins with the full save."""
    reader = RecordReader(directory, manifests[0])
    for manifest in manifests[1:]:
        reader = PatchedRecordReader(directory, manifest, reader)
    return reader
