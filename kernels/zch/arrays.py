"""The arrays that the ZCH primitives exchange. Offsets in NumPy arrays can be read without synchronizing."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

EMPTY = torch.iinfo(torch.int64).max  # The id of an empty slot, and of each table's last entry, which serves misses.
LOOKUPS, MISSES, EVICTIONS = range(3)  # Columns of `SlotArrays.statistics`.


class SlotArrays(NamedTuple):
    """The concatenated entries of consecutive tables. Table t has `offsets[t]:offsets[t + 1]`, sorted by id.

    Tables are ordered LFU, DistanceLFU, LRU. So `counts` covers a prefix of the entries, and `last_steps` a suffix.
    """

    ids: Tensor
    slots: Tensor
    counts: Tensor
    last_steps: Tensor
    offsets: np.ndarray
    device_offsets: Tensor
    row_shifts: Tensor  # Per table: added to a slot to get its row in the TBE.
    miss_rows: Tensor  # Per table: the TBE row for ids without a slot.
    statistics: Tensor  # int64 [tables, 3]
    search_depth: int  # Binary search iterations in the largest table.

    @property
    def last_steps_start(self) -> int:
        return self.ids.shape[0] - self.last_steps.shape[0]

    def slice_tables(self, first: int, stop: int) -> "SlotArrays":
        start, end, skipped = int(self.offsets[first]), int(self.offsets[stop]), self.last_steps_start
        return SlotArrays(
            self.ids[start:end],
            self.slots[start:end],
            self.counts[start:end],
            self.last_steps[max(start - skipped, 0) : max(end - skipped, 0)],
            self.offsets[first : stop + 1] - start,
            self.device_offsets[first : stop + 1] - start,
            self.row_shifts[first:stop],
            self.miss_rows[first:stop],
            self.statistics[first:stop],
            self.search_depth,
        )


class HistoryEntries(NamedTuple):
    """Ids in order of arrival. A tag is `age << get_table_bits(table_count) | table`.

    `age` is the number of steps from the table's last eviction to the lookup. Entries whose `table` is `table_count`
    are ignored. Each entry stands for `counts` lookups, or for one if that is None.
    """

    ids: Tensor
    tags: Tensor
    counts: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + self.tags.nbytes + (0 if self.counts is None else self.counts.nbytes)

    def slice(self, start: int, stop: int) -> "HistoryEntries":
        counts = None if self.counts is None else self.counts[start:stop]
        return HistoryEntries(self.ids[start:stop], self.tags[start:stop], counts)

    def gather(self, indices: Tensor) -> "HistoryEntries":
        counts = None if self.counts is None else self.counts.index_select(0, indices)
        return HistoryEntries(self.ids.index_select(0, indices), self.tags.index_select(0, indices), counts)


class UniqueIds(NamedTuple):
    """Distinct ids sorted by (table, id), with their total lookups and the age of the last one."""

    ids: Tensor
    counts: Tensor
    ages: Tensor
    offsets: np.ndarray

    def slice_tables(self, first: int, stop: int) -> "UniqueIds":
        start, end = int(self.offsets[first]), int(self.offsets[stop])
        offsets = self.offsets[first : stop + 1] - start
        return UniqueIds(self.ids[start:end], self.counts[start:end], self.ages[start:end], offsets)


class Candidates(NamedTuple):
    """Admission candidates. The first four fields have one element for each of the `UniqueIds`."""

    ids: Tensor
    counts: Tensor
    last_steps: Tensor
    insert_indices: Tensor  # Into `SlotArrays.ids`.
    ranking: Tensor  # Indices of the ids without a slot, sorted by (table, descending count, id).
    offsets: np.ndarray  # Into `ranking`.


class Admissions(NamedTuple):
    """The slots that changed owner, table by table, in the order of TorchRec's `evict()`."""

    rows: Tensor
    tables: Tensor
    admitted_ids: Tensor
    evicted_ids: Tensor  # EMPTY for a slot that was free.
    offsets: np.ndarray


def get_table_bits(table_count: int) -> int:
    return table_count.bit_length()


def get_offsets(sizes: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=offsets[1:])
    return offsets


def partition_tables(offsets: np.ndarray, max_size: int) -> Iterator[tuple[int, int]]:
    """Yield (first, stop) ranges of tables with at most `max_size` elements. A larger table is a range of its own."""
    first = 0
    while first < len(offsets) - 1:
        stop = max(first + 1, int(offsets.searchsorted(offsets[first] + max_size, side="right")) - 1)
        yield first, stop
        first = stop


def select_dtype(maximum: int) -> torch.dtype:
    """Return the narrowest dtype for 0 to `maximum`. A radix sort makes one pass for each byte of its keys."""
    if maximum < 2**15:
        return torch.uint8 if maximum < 2**8 else torch.int16
    return torch.int32 if maximum < 2**31 else torch.int64


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """CUDA stages pageable memory before the call returns, so `array` may change afterwards."""
    return torch.from_numpy(array).to(device, non_blocking=True, copy=True)


def get_segment_indices(offsets: np.ndarray, device: torch.device) -> Tensor:
    """Return the segment of each index in `range(offsets[-1])`."""
    return torch.bucketize(torch.arange(offsets[-1], device=device), copy_to_device(offsets[1:], device), right=True)
