"""The eviction loops of `ops_cpu`. Each handles one table at a time, so that its working set stays in cache."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from ..compiling.jit import compiled
from ..distinct_cpu import numbered
from .arrays import EMPTY, EVICTIONS
from .search_cpu import argsort_stable, search_sorted

SAMPLE_SIZE = 2048
SCAN_BLOCK_SIZE = 32


@compiled
def _list_runs_by_table(tags: ndarray, table_count: int, table_bits: int) -> tuple[ndarray, ndarray, ndarray]:
    """Return the start of each run of equal tags, the runs in stable order of table, and each table's offset there."""
    starts, run_count = np.empty(len(tags) + 1, np.int64), 0
    for i in range(len(tags)):
        if i == 0 or tags[i] != tags[np.uint64(i - 1)]:
            starts[run_count] = i
            run_count += 1
    starts[run_count] = len(tags)
    tables, offsets = np.empty(run_count, np.int64), np.zeros(table_count + 2, np.int64)
    for run in range(run_count):
        tables[run] = tags[starts[run]] & (1 << table_bits) - 1
        offsets[tables[run] + 1] += 1
    for table in range(table_count):
        offsets[table + 1] += offsets[table]
    return starts, argsort_stable(tables), offsets


@compiled
def count_unique_ids(
    ids: ndarray, tags: ndarray, counts: ndarray, table_count: int, table_bits: int
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    starts, runs, run_offsets = _list_runs_by_table(tags, table_count, table_bits)
    table_ids, columns = np.empty(len(ids), np.int64), np.empty((3, len(ids)), np.int64)  # Mostly untouched pages.
    offsets = np.zeros(table_count + 1, np.int64)
    for table in range(table_count):
        table_runs, size = runs[run_offsets[table] : run_offsets[table + 1]], 0
        for run in table_runs:
            for raw_id in ids[starts[run] : starts[run + 1]]:
                table_ids[np.uint64(size)] = raw_id
                size += 1
        unique_ids, inverse = numbered(table_ids[:size])
        totals, size = np.zeros((len(unique_ids), 2), np.int64), 0
        for run in table_runs:
            start, age = starts[run], tags[starts[run]] >> table_bits
            run_inverse = inverse[size : size + starts[run + 1] - start]
            for i in range(len(run_inverse)):
                totals[run_inverse[i], 0] += counts[np.uint64(start + i)] if len(counts) else 1
                totals[run_inverse[i], 1] = age
            size += len(run_inverse)
        first, order = offsets[table], argsort_stable(unique_ids)
        for i in range(len(order)):
            source, target = np.uint64(order[i]), np.uint64(first + i)
            columns[0, target] = unique_ids[source]
            columns[1, target], columns[2, target] = totals[source, 0], totals[source, 1]
        offsets[table + 1] = first + len(order)
    total = offsets[table_count]
    return columns[0, :total], columns[1, :total], columns[2, :total], offsets


@compiled
def match_ids(
    sorted_ids: ndarray,
    slot_counts: ndarray,
    slot_steps: ndarray,
    slot_offsets: ndarray,
    ids: ndarray,
    counts: ndarray,
    ages: ndarray,
    id_offsets: ndarray,
    start_steps: ndarray,
    due_steps: ndarray,
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    last_steps, indices, ranking = np.empty_like(ids), np.empty_like(ids), np.empty_like(ids)
    matched, unmatched, keys = np.empty_like(ids), np.empty_like(ids), np.empty_like(ids)
    offsets, step_start = np.zeros_like(id_offsets), len(sorted_ids) - len(slot_steps)
    for table in range(len(due_steps)):
        start, stop, reserved = id_offsets[table], id_offsets[table + 1], slot_offsets[table + 1] - 1
        first_slot, match_count, miss_count = slot_offsets[table], 0, 0
        search_sorted(sorted_ids, first_slot, reserved + 1 - first_slot, ids[start:stop], indices[start:stop])
        for i in range(start, stop):  # Each id is written to both lists and stays in one, which avoids a branch.
            last_steps[i] = start_steps[table] + ages[i]
            matched[match_count], unmatched[miss_count], keys[miss_count] = i, i, -counts[i]
            match_count += sorted_ids[np.uint64(indices[i])] == ids[i]
            miss_count = i + 1 - start - match_count
        if due_steps[table] >= 0 and reserved < len(slot_counts):
            for i in matched[:match_count]:
                slot_counts[indices[i]] += counts[i]
            slot_counts[reserved] = EMPTY
        if due_steps[table] >= 0 and reserved >= step_start:
            for i in matched[:match_count]:
                slot_steps[indices[i] - step_start] = last_steps[i]
            slot_steps[reserved - step_start] = due_steps[table]
        first, order = offsets[table], argsort_stable(keys[:miss_count])
        for i in range(miss_count):
            ranking[first + i] = unmatched[order[i]]
        offsets[table + 1] = first + miss_count
    return last_steps, indices, ranking[: offsets[-1]], offsets


@compiled
def _gather(values: ndarray, indices: ndarray) -> ndarray:
    """`values[indices]` as int64. It compiles faster than NumPy's indexing."""
    result = np.empty(len(indices), np.int64)
    for i in range(len(indices)):
        result[i] = values[np.uint64(indices[i])]
    return result


@compiled
def _find_at_most(scores: ndarray, bound: int, count: int) -> ndarray:
    """From the end, return the indices of scores up to `bound`; after `count` of them, only of scores below it."""
    indices = np.empty(len(scores) + 1, np.int64)
    index_count, stop = 0, len(scores)
    while stop > 0:
        start = max(0, stop - SCAN_BLOCK_SIZE)
        limit = bound - (index_count >= count)
        block, has_match = scores[start:stop], False
        for i in range(len(block)):  # Vectorized; most blocks end here.
            has_match |= block[i] <= limit
        if has_match:
            for i in range(stop - 1, start - 1, -1):
                indices[np.uint64(index_count)] = i
                index_count += scores[np.uint64(i)] <= limit
        stop = start
    return indices[:index_count]


@compiled
def select_lowest(scores: ndarray, count: int) -> ndarray:
    """Return the last `count` indices of a stable descending sort, in reverse order."""
    stride = -(-len(scores) // SAMPLE_SIZE)
    sample = _gather(scores, np.arange(0, len(scores), stride))
    sample_order, expected_count = argsort_stable(sample), count / stride
    rank = int(expected_count + 3 * expected_count**0.5) + 2  # Three standard deviations.
    while True:
        indices = _find_at_most(scores, sample[sample_order[rank]] if rank < len(sample) else EMPTY, count)
        if len(indices) >= count:
            return _gather(indices, argsort_stable(_gather(scores, indices))[:count])
        rank *= 4


@compiled
def _plan_moves(victims: ndarray, insert_indices: ndarray) -> tuple[ndarray, ndarray]:
    """Return the (start, length, shift) of each run of entries that moves, and each new entry's index."""
    count = len(victims)
    runs, targets = np.empty((2 * count, 3), np.int64), np.empty(count, np.int64)
    evicted = inserted = start = run_count = 0
    while evicted < count or inserted < count:
        is_insertion = evicted == count or (inserted < count and insert_indices[inserted] <= victims[evicted])
        stop, shift = insert_indices[inserted] if is_insertion else victims[evicted], inserted - evicted
        if shift and stop > start:
            runs[run_count, 0], runs[run_count, 1], runs[run_count, 2] = start, stop - start, shift
            run_count += 1
        if is_insertion:
            targets[inserted], start = stop + shift, stop
            inserted += 1
        else:
            start = stop + 1
            evicted += 1
    return runs[:run_count], targets


@intrinsic
def _memmove(_typing: Any, _target: Any, _source: Any, _size: Any) -> Any:
    def generate_call(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memmove(builder, target, source, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate_call


@compiled
def _move_column(column: ndarray, column_start: int, runs: ndarray, targets: ndarray, values: ndarray) -> None:
    """`column[0]` is the entry with the index `column_start`."""
    base = np.int64(column.ctypes.data) - 8 * column_start
    # Runs that shift down move first to last, and those that shift up last to first, so none overwrites another.
    for i in range(2 * len(runs)):
        is_down = i < len(runs)
        run = i if is_down else 2 * len(runs) - 1 - i
        start, length, shift = runs[run, 0], runs[run, 1], runs[run, 2]
        if (shift < 0) == is_down:
            _memmove(base + 8 * (start + shift), base + 8 * start, 8 * length)  # type: ignore[call-arg]
    for i in range(len(targets)):
        column[targets[i] - column_start] = values[i]


@compiled
def admit_candidates(
    sorted_ids: ndarray,
    slots: ndarray,
    slot_counts: ndarray,
    slot_steps: ndarray,
    row_shifts: ndarray,
    statistics: ndarray,
    scores: ndarray,
    slot_offsets: ndarray,
    ids: ndarray,
    counts: ndarray,
    last_steps: ndarray,
    insert_indices: ndarray,
    ranking: ndarray,
    candidate_scores: ndarray,
    candidate_offsets: ndarray,
    is_ranked: bool,
) -> tuple[ndarray, ndarray]:
    """Return the four tensors of `Admissions` as the leading columns of one array, and their offsets."""
    outputs, offsets = np.empty((4, len(ranking)), np.int64), np.zeros_like(slot_offsets)
    zero, step_start = np.int64(0), len(sorted_ids) - len(slot_steps)  # A literal 0 would compile `_move_column` again.
    for table in range(len(row_shifts)):
        first = offsets[table + 1] = offsets[table]
        start, stop, first_slot = candidate_offsets[table], candidate_offsets[table + 1], slot_offsets[table]
        if start == stop:
            continue
        winners, winner_scores = ranking[start:stop], candidate_scores[start:stop]
        if not is_ranked:
            order = argsort_stable(-winner_scores)
            winners, winner_scores = _gather(winners, order), _gather(winner_scores, order)
        table_scores, count = scores[first_slot : slot_offsets[table + 1]], 0
        lowest = select_lowest(table_scores, min(stop - start, len(table_scores)))
        while count < len(lowest) and winner_scores[count] > table_scores[lowest[count]]:
            count += 1
        winners, victims = winners[:count], np.empty(count, np.int64)
        for i in range(count):
            victim = victims[i] = first_slot + lowest[count - 1 - i]
            outputs[0, first + i], outputs[1, first + i] = slots[victim] + row_shifts[table], table
            outputs[2, first + i], outputs[3, first + i] = ids[winners[i]], sorted_ids[victim]
            statistics[table, EVICTIONS] += sorted_ids[victim] != EMPTY
        offsets[table + 1] += count

        order = argsort_stable(winners)
        winners = _gather(winners, order)
        runs, targets = _plan_moves(_gather(victims, argsort_stable(victims)), _gather(insert_indices, winners))
        _move_column(slots, zero, runs, targets, _gather(slots, _gather(victims, order)))
        _move_column(sorted_ids, zero, runs, targets, _gather(ids, winners))
        if first_slot < len(slot_counts):
            _move_column(slot_counts, zero, runs, targets, _gather(counts, winners))
        if first_slot >= step_start:
            _move_column(slot_steps, step_start, runs, targets, _gather(last_steps, winners))
    return outputs, offsets
