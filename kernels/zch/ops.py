"""The ZCH primitives in torch, for any device. `ops_cpu` and `ops_cuda` override them with equal results."""

import numpy as np
import torch
from torch import Tensor

from .arrays import (
    EMPTY,
    EVICTIONS,
    LOOKUPS,
    MISSES,
    Admissions,
    Candidates,
    HistoryEntries,
    SlotArrays,
    UniqueIds,
    copy_to_device,
    get_offsets,
    get_segment_indices,
    get_table_bits,
    select_dtype,
)

COUNT_BITS = 40  # A ranking key is `table << COUNT_BITS | ~count`.
SELECT_ALL, SELECT_NONE = -1, -2  # Special values of a table's bound in `mark_lowest`.


class ZchOps:
    max_sorted_scores = 2**21  # Up to this many, sorting all scores is faster than selecting by a sample first.
    sample_size = 2**16

    def lookup(
        self, arrays: SlotArrays, feature_tables: Tensor, ids: Tensor, feature_indices: Tensor, counts: Tensor | None
    ) -> Tensor:
        """Return each id's TBE row, and add its lookups and misses to `arrays.statistics`."""
        tables = feature_tables[feature_indices]
        indices, miss_rows = self._search(arrays, tables, ids), arrays.miss_rows[tables]
        rows = torch.where(arrays.ids[indices] == ids, arrays.slots[indices] + arrays.row_shifts[tables], miss_rows)
        lookups = torch.ones_like(ids) if counts is None else counts.long()
        arrays.statistics[:, LOOKUPS].index_add_(0, tables, lookups)
        arrays.statistics[:, MISSES].index_add_(0, tables, lookups * (rows == miss_rows))
        return rows

    def _search(self, arrays: SlotArrays, tables: Tensor, ids: Tensor) -> Tensor:
        """`torch.searchsorted` within each id's table, without that table's reserved entry."""
        indices = arrays.device_offsets[tables]
        spans = arrays.device_offsets[tables + 1] - indices
        for _ in range(arrays.search_depth):
            halves = spans >> 1
            indices += halves * (arrays.ids[indices + halves - 1] < ids)
            spans -= halves
        return indices

    def count_unique(self, entries: HistoryEntries, table_count: int) -> UniqueIds:
        table_bits = get_table_bits(table_count)
        ids, order = torch.sort(entries.ids, stable=True)
        if table_count > 1:
            tables = (entries.tags & (1 << table_bits) - 1).to(select_dtype(table_count)).index_select(0, order)
            tables, by_table = torch.sort(tables, stable=True)
            ids, order = ids.index_select(0, by_table), order.index_select(0, by_table)
            del by_table
        is_last = torch.ones_like(ids, dtype=torch.bool)
        torch.ne(ids[1:], ids[:-1], out=is_last[:-1])
        if table_count > 1:
            is_last[:-1].logical_or_(tables[1:] != tables[:-1])
        lasts = is_last.nonzero().view(-1)
        if table_count > 1:
            boundaries = torch.arange(table_count + 1, dtype=tables.dtype, device=ids.device)
            offsets = np.array(torch.searchsorted(tables.index_select(0, lasts), boundaries).tolist())
            lasts = lasts[: offsets[-1]]
        else:
            offsets = np.array([0, lasts.shape[0]])
        if entries.counts is None:
            totals = lasts + 1
        else:
            totals = entries.counts.index_select(0, order).cumsum(0).index_select(0, lasts)
        # Both sorts are stable, so an id's last entry is its latest.
        ages = (entries.tags.index_select(0, order.index_select(0, lasts)) >> table_bits).int()
        return UniqueIds(ids.index_select(0, lasts), totals.diff(prepend=totals.new_zeros(1)), ages, offsets)

    def match(
        self, arrays: SlotArrays, unique: UniqueIds, start_steps: np.ndarray, due_steps: np.ndarray
    ) -> Candidates:
        """Update the counts and last steps of the ids that have a slot, and return the others.

        `start_steps` has each table's step at its last eviction. `due_steps` has its present step if it evicts now,
        and -1 otherwise. The reserved entries of the tables that evict get the highest score.
        """
        device, table_count = unique.ids.device, len(due_steps)
        tables = get_segment_indices(unique.offsets, device)
        indices = self._search(arrays, tables, unique.ids)
        last_steps = copy_to_device(start_steps, device)[tables] + unique.ages
        has_slot, count_stop, step_start = (
            arrays.ids[indices] == unique.ids,
            len(arrays.counts),
            arrays.last_steps_start,
        )
        has_count, has_step = has_slot & (indices < count_stop), has_slot & (indices >= step_start)
        arrays.counts[indices[has_count]] += unique.counts[has_count]
        arrays.last_steps[indices[has_step] - step_start] = last_steps[has_step]

        is_due = due_steps >= 0
        reserved, steps = copy_to_device(np.stack([arrays.offsets[1:] - 1, due_steps])[:, is_due], device)
        arrays.counts[reserved[reserved < count_stop]] = EMPTY
        arrays.last_steps[reserved[reserved >= step_start] - step_start] = steps[reserved >= step_start]

        keys = (tables.masked_fill(has_slot, table_count) + 1 << COUNT_BITS) - 1 - unique.counts
        key_offsets = torch.arange(table_count + 1, device=device) << COUNT_BITS
        return Candidates(unique.ids, unique.counts, last_steps, indices, *rank_candidates(keys, key_offsets))

    def admit(
        self, arrays: SlotArrays, scores: Tensor, candidates: Candidates, candidate_scores: Tensor, is_ranked: bool
    ) -> Admissions | None:
        """Give each table's lowest-scored slots to the candidates that outscore them. Tables stay sorted by id.

        `candidate_scores` follows `candidates.ranking`, and `is_ranked` says that it already descends in each table.
        Equal scores favor the ids that have a slot, then the more frequent, then the smaller.
        """
        if not is_ranked:
            order = sort_segments(candidate_scores, candidates.offsets)
            candidates = candidates._replace(ranking=candidates.ranking.index_select(0, order))
            candidate_scores = candidate_scores.index_select(0, order)
        lowest, lowest_offsets = self.select_lowest(scores, arrays.offsets, np.diff(candidates.offsets))
        return self._replace_entries(arrays, scores, lowest, lowest_offsets, candidates, candidate_scores)

    def select_lowest(self, scores: Tensor, offsets: np.ndarray, counts: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Return a tail of each table's stable descending order, and the tails' offsets.

        Table t's tail has at least `counts[t]` indices, or the whole table.
        """
        if scores.shape[0] <= self.max_sorted_scores:
            return sort_segments(scores, offsets), offsets
        device, stride, sizes = scores.device, -(-scores.shape[0] // self.sample_size), np.diff(offsets)
        counts, sample_offsets = np.minimum(counts, sizes), -(-offsets // stride)
        sample, device_offsets = sort_segments(scores[::stride], sample_offsets), copy_to_device(offsets, device)
        ranks = estimate_sample_ranks(counts / stride)
        while True:
            bounds = sample_offsets[1:] - 1 - ranks
            bounds = np.where(counts == 0, SELECT_NONE, np.where(bounds < sample_offsets[:-1], SELECT_ALL, bounds))
            mask = self.mark_lowest(scores, device_offsets, sample, stride, copy_to_device(bounds, device))
            selected = mask.nonzero().view(-1)
            selected_offsets = np.array(torch.searchsorted(selected, device_offsets).tolist())
            is_short = np.diff(selected_offsets) < counts
            if not is_short.any():
                order = sort_segments(scores.index_select(0, selected), selected_offsets)
                return selected.index_select(0, order), selected_offsets
            ranks[is_short] *= 4

    def mark_lowest(self, scores: Tensor, offsets: Tensor, sample: Tensor, stride: int, bounds: Tensor) -> Tensor:
        """Mark the entries that a stable descending sort puts at or after entry `sample[bounds[table]] * stride`."""
        indices = torch.arange(len(scores), device=scores.device)
        bounds = bounds[torch.bucketize(indices, offsets[1:], right=True)]
        bound_indices = sample[bounds.clamp(min=0)] * stride
        is_lower = (scores < scores[bound_indices]) | (scores == scores[bound_indices]) & (indices >= bound_indices)
        return torch.where(bounds < 0, bounds == SELECT_ALL, is_lower)

    def _replace_entries(
        self,
        arrays: SlotArrays,
        scores: Tensor,
        lowest: Tensor,
        lowest_offsets: np.ndarray,
        candidates: Candidates,
        candidate_scores: Tensor,
    ) -> Admissions | None:
        """A table's i-th best candidate competes with its i-th lowest entry, so the winners are a prefix."""
        device = scores.device
        tables = get_segment_indices(candidates.offsets, device)
        candidate_offsets, lowest_bounds = copy_to_device(np.stack([candidates.offsets, lowest_offsets]), device)
        ranks = torch.arange(len(tables), device=device) - candidate_offsets[tables]
        rivals = lowest_bounds[tables + 1] - 1 - ranks
        wins = (rivals >= lowest_bounds[tables]) & (candidate_scores > scores[lowest[rivals.clamp(min=0)]])
        tables, ranks, winners = tables[wins], ranks[wins], candidates.ranking[wins]
        if not len(winners):
            return None
        counts = tables.bincount(minlength=len(lowest_offsets) - 1)
        victims = lowest[lowest_bounds[tables + 1] - counts[tables] + ranks]
        slots, evicted_ids = arrays.slots[victims], arrays.ids[victims]
        arrays.statistics[:, EVICTIONS].index_add_(0, tables, (evicted_ids != EMPTY).long())
        sorted_winners, order = winners.sort()
        _merge_entries(arrays, victims.sort().values, slots[order], candidates, sorted_winners)
        offsets = get_offsets(np.array(counts.tolist()))
        return Admissions(slots + arrays.row_shifts[tables], tables, candidates.ids[winners], evicted_ids, offsets)


def estimate_sample_ranks(expected_counts: np.ndarray) -> np.ndarray:
    """Return ranks in a sorted sample that exceed `expected_counts` by three standard deviations."""
    return (expected_counts + 3 * expected_counts**0.5).astype(np.int64) + 2


def rank_candidates(keys: Tensor, key_offsets: Tensor) -> tuple[Tensor, np.ndarray]:
    """Return the stable order of the `keys` below `key_offsets[-1]`, and each table's offset in it."""
    keys, ranking = torch.sort(keys, stable=True)
    offsets = torch.searchsorted(keys, key_offsets).tolist()
    return ranking[: offsets[-1]], np.array(offsets)


def sort_segments(keys: Tensor, offsets: np.ndarray) -> Tensor:
    """Return the indices that sort each segment of `keys`, stable and descending."""
    order = torch.argsort(keys, descending=True, stable=True)
    if len(offsets) == 2:
        return order
    segments = torch.bucketize(order, copy_to_device(offsets[1:], keys.device), out_int32=True, right=True)
    return order.index_select(0, torch.argsort(segments.to(select_dtype(len(offsets))), stable=True))


def _merge_entries(arrays: SlotArrays, victims: Tensor, slots: Tensor, candidates: Candidates, winners: Tensor) -> None:
    """Remove the entries at `victims` and insert `winners` with their `slots`. Both index tensors ascend.

    Each table loses as many entries as it gains, so all tables merge as one.
    """
    insert_indices = candidates.insert_indices[winners]
    targets = insert_indices - torch.searchsorted(victims, insert_indices)
    targets += torch.arange(len(winners), device=winners.device)
    is_kept = torch.ones_like(arrays.ids, dtype=torch.bool).index_fill_(0, victims, False)
    is_new = torch.zeros_like(is_kept).index_fill_(0, targets, True)
    for column, start, values in (
        (arrays.ids, 0, candidates.ids[winners]),
        (arrays.slots, 0, slots),
        (arrays.counts, 0, candidates.counts[winners]),
        (arrays.last_steps, arrays.last_steps_start, candidates.last_steps[winners]),
    ):
        stop = start + len(column)
        column[~is_new[start:stop]] = column[is_kept[start:stop]]
        column[is_new[start:stop]] = values[(targets >= start) & (targets < stop)]
