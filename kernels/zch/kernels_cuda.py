"""The Triton kernels of `ops_cuda`. All indices are 64-bit.

`count_stop` is the length of `SlotArrays.counts`, and `step_start` the index of the first entry with a last step.
"""

# Triton reads annotations as types of its own.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ..compiling.jit_cuda import jit_unspecialized
from ..compiling.lanes_cuda import lanes
from . import arrays, ops

EMPTY = tl.constexpr(arrays.EMPTY)
LOOKUPS, MISSES, EVICTIONS = map(tl.constexpr, (arrays.LOOKUPS, arrays.MISSES, arrays.EVICTIONS))
COUNT_BITS, SELECT_ALL = map(tl.constexpr, (ops.COUNT_BITS, ops.SELECT_ALL))
STATISTIC_COUNT = tl.constexpr(3)


@triton.jit
def _find_table(offsets_ptr, table_count, index):
    """Return the last table whose offset is at most `index`."""
    table = tl.zeros_like(index)
    span = table_count
    while span > 1:
        half = span >> 1
        table += tl.where(tl.load(offsets_ptr + table + half) <= index, half, 0)
        span -= half
    return table


@triton.jit
def _search_id(sorted_ids_ptr, offsets_ptr, table, raw_id, search_depth):
    """Return the insertion index of `raw_id` in its table, and whether it is there."""
    index = tl.load(offsets_ptr + table)
    span = tl.load(offsets_ptr + table + 1) - index
    remaining = search_depth
    while remaining > 0:
        half = span >> 1
        index += tl.where(tl.load(sorted_ids_ptr + index + half - 1, half > 0, other=0) < raw_id, half, 0)
        span -= half
        remaining -= 1
    return index, tl.load(sorted_ids_ptr + index) == raw_id


@triton.jit
def _add_by_table(totals_ptr, stride, table, value):
    """Add each non-negative `value` to its table's total. Most blocks have one table, and make one atomic add."""
    last_table = tl.max(tl.where(value > 0, table, 0))
    total = tl.sum(tl.where(table == last_table, value, 0))
    tl.atomic_add(totals_ptr + last_table * stride, total, total > 0, sem="relaxed")
    tl.atomic_add(totals_ptr + table * stride, value, (value > 0) & (table != last_table), sem="relaxed")


@jit_unspecialized
def lookup_kernel(
    sorted_ids_ptr,
    slots_ptr,
    offsets_ptr,
    row_shifts_ptr,
    miss_rows_ptr,
    statistics_ptr,
    feature_tables_ptr,
    ids_ptr,
    feature_indices_ptr,
    counts_ptr,
    rows_ptr,
    id_count,
    search_depth,
    BLOCK_SIZE: tl.constexpr,
):
    i = lanes(BLOCK_SIZE)
    mask = i < id_count
    table = tl.load(feature_tables_ptr + tl.load(feature_indices_ptr + i, mask, other=0))
    index, has_slot = _search_id(sorted_ids_ptr, offsets_ptr, table, tl.load(ids_ptr + i, mask, other=0), search_depth)
    miss_row = tl.load(miss_rows_ptr + table)
    row = tl.where(has_slot, tl.load(slots_ptr + index) + tl.load(row_shifts_ptr + table), miss_row)
    tl.store(rows_ptr + i, row, mask)
    count = mask.to(tl.int64)
    if counts_ptr is not None:
        count = tl.load(counts_ptr + i, mask, other=0).to(tl.int64)
    _add_by_table(statistics_ptr + LOOKUPS, STATISTIC_COUNT, table, count)
    _add_by_table(statistics_ptr + MISSES, STATISTIC_COUNT, table, tl.where(row == miss_row, count, 0))


@jit_unspecialized
def match_kernel(
    sorted_ids_ptr,
    slot_counts_ptr,
    slot_steps_ptr,
    offsets_ptr,
    ids_ptr,
    counts_ptr,
    ages_ptr,
    id_offsets_ptr,
    start_steps_ptr,
    due_steps_ptr,
    last_steps_ptr,
    insert_indices_ptr,
    keys_ptr,
    id_count,
    table_count,
    count_stop,
    step_start,
    search_depth,
    BLOCK_SIZE: tl.constexpr,
):
    i = lanes(BLOCK_SIZE)
    mask = i < id_count
    table = _find_table(id_offsets_ptr, table_count, i)
    index, has_slot = _search_id(sorted_ids_ptr, offsets_ptr, table, tl.load(ids_ptr + i, mask, other=0), search_depth)
    count = tl.load(counts_ptr + i, mask, other=0)
    last_step = tl.load(start_steps_ptr + table) + tl.load(ages_ptr + i, mask, other=0)
    tl.store(last_steps_ptr + i, last_step, mask)
    tl.store(insert_indices_ptr + i, index, mask)
    tl.store(keys_ptr + i, ((tl.where(has_slot, table_count, table) + 1) << COUNT_BITS) - 1 - count, mask)

    is_updated = mask & has_slot & (index < tl.load(offsets_ptr + table + 1) - 1)
    has_count = is_updated & (index < count_stop)
    tl.store(slot_counts_ptr + index, tl.load(slot_counts_ptr + index, has_count, other=0) + count, has_count)
    tl.store(slot_steps_ptr + (index - step_start), last_step, is_updated & (index >= step_start))

    # Lane i also writes the reserved entry of table i.
    step = tl.load(due_steps_ptr + i, i < table_count, other=-1)
    reserved = tl.load(offsets_ptr + i + 1, i < table_count, other=0) - 1
    tl.store(slot_counts_ptr + reserved, tl.full([BLOCK_SIZE], EMPTY, tl.int64), (step >= 0) & (reserved < count_stop))
    tl.store(slot_steps_ptr + (reserved - step_start), step, (step >= 0) & (reserved >= step_start))


@jit_unspecialized
def mark_lowest_kernel(
    scores_ptr, offsets_ptr, sample_ptr, bounds_ptr, mask_ptr, size, table_count, stride, BLOCK_SIZE: tl.constexpr
):
    i = lanes(BLOCK_SIZE)
    bound = tl.load(bounds_ptr + _find_table(offsets_ptr, table_count, i))
    bound_index = tl.load(sample_ptr + bound, bound >= 0, other=0) * stride
    score, bound_score = tl.load(scores_ptr + i, i < size, other=0), tl.load(scores_ptr + bound_index)
    is_lower = (score < bound_score) | ((score == bound_score) & (i >= bound_index))
    tl.store(mask_ptr + i, tl.where(bound < 0, bound == SELECT_ALL, is_lower), i < size)


@triton.jit
def _copy_entries(targets_ptr, target, sources_ptr, source, mask):
    tl.store(targets_ptr + target, tl.load(sources_ptr + source, mask), mask)


@jit_unspecialized
def mark_changes_kernel(
    sorted_ids_ptr,
    slots_ptr,
    slot_counts_ptr,
    slot_steps_ptr,
    copies_ptr,
    marks_ptr,
    scores_ptr,
    lowest_ptr,
    lowest_offsets_ptr,
    candidate_scores_ptr,
    ranking_ptr,
    insert_indices_ptr,
    candidate_offsets_ptr,
    winner_counts_ptr,
    size,
    count_stop,
    step_start,
    candidate_count,
    table_count,
    BLOCK_SIZE: tl.constexpr,
):
    """Copy the four columns to `copies`, and mark the changes so that one prefix sum gives every new index.

    An entry's mark has in its high 32 bits whether it is evicted, and in its low 32 bits the number of winners that
    are inserted directly before it. After the `size` entries' marks, each unique id's mark says whether it won.
    """
    i = lanes(BLOCK_SIZE)
    size = size.to(tl.int64)
    _copy_entries(copies_ptr, i, sorted_ids_ptr, i, i < size)
    _copy_entries(copies_ptr + size, i, slots_ptr, i, i < size)
    _copy_entries(copies_ptr + 2 * size, i, slot_counts_ptr, i, i < count_stop)
    _copy_entries(copies_ptr + 2 * size + count_stop, i, slot_steps_ptr, i, i < size - step_start)

    if tl.program_id(0).to(tl.int64) * BLOCK_SIZE < candidate_count:
        table = _find_table(candidate_offsets_ptr, table_count, i)
        rival = tl.load(lowest_offsets_ptr + table + 1) - 1 - (i - tl.load(candidate_offsets_ptr + table))
        mask = (i < candidate_count) & (rival >= tl.load(lowest_offsets_ptr + table))
        victim = tl.load(lowest_ptr + rival, mask, other=0)
        wins = mask & (tl.load(candidate_scores_ptr + i, mask, other=0) > tl.load(scores_ptr + victim))
        winner, one = tl.load(ranking_ptr + i, wins, other=0), tl.full([BLOCK_SIZE], 1, tl.int64)
        tl.atomic_add(marks_ptr + victim, one << 32, wins, sem="relaxed")
        tl.atomic_add(marks_ptr + tl.load(insert_indices_ptr + winner, wins, other=0), one, wins, sem="relaxed")
        tl.store(marks_ptr + size + winner, one, wins)
        _add_by_table(winner_counts_ptr, 1, table, wins.to(tl.int64))


@triton.jit
def _get_low_half(prefix_sum):
    return prefix_sum - (prefix_sum >> 32 << 32)


@triton.jit
def _count_evicted_before(prefix_sums_ptr, index, mask):
    return tl.load(prefix_sums_ptr + index - 1, mask & (index > 0), other=0) >> 32


@jit_unspecialized
def move_entries_kernel(
    sorted_ids_ptr,
    slots_ptr,
    slot_counts_ptr,
    slot_steps_ptr,
    row_shifts_ptr,
    statistics_ptr,
    copies_ptr,
    prefix_sums_ptr,
    lowest_ptr,
    lowest_offsets_ptr,
    ids_ptr,
    counts_ptr,
    last_steps_ptr,
    insert_indices_ptr,
    ranking_ptr,
    candidate_offsets_ptr,
    winner_offsets_ptr,
    rows_ptr,
    tables_ptr,
    admitted_ids_ptr,
    evicted_ids_ptr,
    size,
    count_stop,
    step_start,
    winner_count,
    table_count,
    BLOCK_SIZE: tl.constexpr,
):
    """Lane i moves entry i from `copies` to its new index, and inserts winner i."""
    i = lanes(BLOCK_SIZE)
    size = size.to(tl.int64)
    prefix_sum = tl.load(prefix_sums_ptr + i, i < size, other=0)
    evicted_count = prefix_sum >> 32
    target = i - evicted_count + _get_low_half(prefix_sum)
    moves = (i < size) & (evicted_count == _count_evicted_before(prefix_sums_ptr, i, i < size)) & (target != i)
    _copy_entries(sorted_ids_ptr, target, copies_ptr, i, moves)
    _copy_entries(slots_ptr, target, copies_ptr + size, i, moves)
    _copy_entries(slot_counts_ptr, target, copies_ptr + 2 * size, i, moves & (i < count_stop))
    step_copies_ptr = copies_ptr + 2 * size + count_stop
    _copy_entries(slot_steps_ptr, target - step_start, step_copies_ptr, i - step_start, moves & (i >= step_start))

    if tl.program_id(0).to(tl.int64) * BLOCK_SIZE < winner_count:
        mask = i < winner_count
        table = _find_table(winner_offsets_ptr, table_count, i)
        rank = i - tl.load(winner_offsets_ptr + table)
        winner = tl.load(ranking_ptr + tl.load(candidate_offsets_ptr + table) + rank, mask, other=0)
        rival = tl.load(lowest_offsets_ptr + table + 1) - tl.load(winner_offsets_ptr + table + 1) + i
        victim = tl.load(lowest_ptr + rival, mask, other=0)
        insert_index = tl.load(insert_indices_ptr + winner)
        smaller_winner_count = _get_low_half(tl.load(prefix_sums_ptr + size + winner)) - winner_count - 1
        index = insert_index - _count_evicted_before(prefix_sums_ptr, insert_index, mask) + smaller_winner_count
        admitted_id, evicted_id = tl.load(ids_ptr + winner), tl.load(copies_ptr + victim)
        slot = tl.load(copies_ptr + size + victim)
        tl.store(sorted_ids_ptr + index, admitted_id, mask)
        tl.store(slots_ptr + index, slot, mask)
        _copy_entries(slot_counts_ptr, index, counts_ptr, winner, mask & (index < count_stop))
        _copy_entries(slot_steps_ptr, index - step_start, last_steps_ptr, winner, mask & (index >= step_start))
        tl.store(rows_ptr + i, slot + tl.load(row_shifts_ptr + table), mask)
        tl.store(tables_ptr + i, table, mask)
        tl.store(admitted_ids_ptr + i, admitted_id, mask)
        tl.store(evicted_ids_ptr + i, evicted_id, mask)
        _add_by_table(statistics_ptr + EVICTIONS, STATISTIC_COUNT, table, (mask & (evicted_id != EMPTY)).to(tl.int64))
