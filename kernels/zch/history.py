"""The ids that all tables have received since their last evictions."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..batches import joined
from .arrays import (
    HistoryEntries,
    UniqueIds,
    copy_to_device,
    get_offsets,
    get_segment_indices,
    get_table_bits,
    partition_tables,
    select_dtype,
)
from .ops import ZchOps


class History:
    """A list of chunks in order of arrival, each with entries of any tables.

    All lookups of a hot id reach one rank. If they take the history beyond `max_bytes`, each chunk's repeated
    ids are merged, which synchronizes with the device and changes no result. Counting needs temporary memory for at
    most `max_pass_entries` entries, or for one table's.
    """

    def __init__(self, table_count: int, tag_dtype: torch.dtype, max_pass_entries: int, ops: ZchOps) -> None:
        self._table_count, self.tag_dtype, self._ops = table_count, tag_dtype, ops
        self._table_bits, self._max_pass_entries = get_table_bits(table_count), max_pass_entries
        self.max_bytes: float = math.inf
        self.clear()

    def clear(self) -> None:
        self.chunks: list[HistoryEntries] = []
        self._byte_count = self._merged_chunk_count = 0
        self._first_chunks = np.zeros(self._table_count, np.int64)  # No earlier chunk has entries of the table.

    def append(self, entries: HistoryEntries) -> None:
        self.chunks.append(entries)
        self._byte_count += entries.nbytes

    def append_unique(self, unique: UniqueIds) -> None:
        entries = self._create_entries(unique)
        for start in range(0, max(len(entries.ids), 1), self._max_pass_entries):
            self.append(entries.slice(start, start + self._max_pass_entries))

    def _create_entries(self, unique: UniqueIds) -> HistoryEntries:
        tags = unique.ages.long() << self._table_bits | get_segment_indices(unique.offsets, unique.ids.device)
        fits_int32 = not len(tags) or int(unique.counts.max()) < 2**31
        counts = unique.counts.to(torch.int32 if fits_int32 else torch.int64, copy=True)
        return HistoryEntries(unique.ids.clone(), tags.to(self.tag_dtype), counts)

    def enforce_limit(self) -> None:
        if self._byte_count <= self.max_bytes:
            return
        first = self._merged_chunk_count
        for _ in range(len(self.chunks) - first):  # Each chunk becomes two, and only the repeated ids keep counts.
            entries = self._create_entries(self._ops.count_unique(self.chunks.pop(first), self._table_count))
            assert entries.counts is not None
            is_repeated = entries.counts > 1
            self.chunks.append(entries._replace(counts=None).gather((~is_repeated).nonzero().view(-1)))
            self.chunks.append(entries.gather(is_repeated.nonzero().view(-1)))
        self._first_chunks += np.maximum(self._first_chunks - first, 0)
        self._merged_chunk_count, self._byte_count = len(self.chunks), sum(chunk.nbytes for chunk in self.chunks)

    def read_unique(self) -> Iterator[tuple[np.ndarray, UniqueIds]]:
        """Count the entries of all tables, as `pop_unique` does, and keep them."""
        return self._count_in_passes(list(self.chunks), np.ones(self._table_count, bool))

    def pop_unique(self, is_due: np.ndarray, is_kept: np.ndarray) -> Iterator[tuple[np.ndarray, UniqueIds]]:
        """Remove the entries of the due tables. For each pass, yield a mask of its tables and their counts.

        Only the due tables and the `is_kept` tables may have entries.
        """
        if not is_kept.any():
            chunks = self.chunks
            self.clear()
            return self._count_in_passes(chunks, is_due)
        first = int(self._first_chunks[is_due].min())
        self.chunks, chunks = self.chunks[:first], self.chunks[first:]
        self._byte_count -= sum(chunk.nbytes for chunk in chunks)
        if _count_entries(chunks) <= self._max_pass_entries:
            chunks = [_concatenate_chunks(chunks)]
        masks = copy_to_device(np.pad([is_due, is_kept], ((0, 0), (0, 1))), chunks[0].ids.device)
        for index, chunk in enumerate(chunks):
            tables = self._get_tables(chunk).int()
            chunks[index], kept = (chunk.gather(mask.index_select(0, tables).nonzero().view(-1)) for mask in masks)
            if kept.ids.shape[0]:
                self.append(kept)
        self._first_chunks = np.where(is_due, len(self.chunks), np.minimum(self._first_chunks, first))
        self._merged_chunk_count = min(self._merged_chunk_count, first)
        return self._count_in_passes(chunks, is_due)

    def _get_tables(self, entries: HistoryEntries) -> Tensor:
        return entries.tags & (1 << self._table_bits) - 1

    def _count_in_passes(
        self, chunks: list[HistoryEntries], mask: np.ndarray
    ) -> Iterator[tuple[np.ndarray, UniqueIds]]:
        """Consumes the list `chunks`, so that each chunk is freed as early as possible."""
        if self._table_count == 1 or _count_entries(chunks) <= self._max_pass_entries:
            chunks[:] = [_concatenate_chunks(chunks)]
            yield mask, self._ops.count_unique(chunks.pop(), self._table_count)
            return
        offsets = np.empty((len(chunks), self._table_count + 1), np.int64)  # By chunk and table.
        for index, chunk in enumerate(chunks):
            tables, order = torch.sort(self._get_tables(chunk).to(select_dtype(self._table_count)), stable=True)
            boundaries = torch.arange(self._table_count + 1, dtype=tables.dtype, device=tables.device)
            chunks[index], offsets[index] = chunk.gather(order), torch.searchsorted(tables, boundaries).tolist()
        for first, stop in partition_tables(get_offsets(np.diff(offsets).sum(0)), self._max_pass_entries):
            pass_mask = np.zeros_like(mask)
            pass_mask[first:stop] = mask[first:stop]
            parts = [chunk.slice(*bounds) for chunk, bounds in zip(chunks, offsets[:, [first, stop]].tolist())]
            yield pass_mask, self._ops.count_unique(_concatenate_chunks(parts), self._table_count)


def _count_entries(chunks: Sequence[HistoryEntries]) -> int:
    return sum([chunk.ids.shape[0] for chunk in chunks])


def _concatenate_chunks(chunks: Sequence[HistoryEntries]) -> HistoryEntries:
    ids, tags, counts = zip(*chunks)
    if set(counts) == {None}:
        return HistoryEntries(joined(ids), joined(tags), None)
    filled = [torch.ones_like(like, dtype=torch.int32) if part is None else part for part, like in zip(counts, ids)]
    return HistoryEntries(joined(ids), joined(tags), joined(filled))
