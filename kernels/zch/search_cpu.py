"""Binary search and sorting in numba."""

import numpy as np
from numpy import ndarray

from ..compiling.jit import compiled
from ..distinct_cpu import GOLDEN
from .arrays import LOOKUPS, MISSES

DIGIT_BITS = 11  # One digit's counters fit the L1 cache.
SEARCH_CHUNK_SIZE = 64
MAX_CACHE_BITS = 16
LOOKUP_CHUNK_SIZE = 2**15  # Its temporaries fit the L2 cache.


@compiled
def search_sorted(sorted_ids: ndarray, start: int, size: int, ids: ndarray, indices: ndarray) -> None:
    """Write the insertion index of each id in `sorted_ids[start : start + size - 1]` to `indices`."""
    indices[:] = start
    # The searches of a chunk advance together and without branches, so that their cache misses overlap.
    for first in range(0, len(ids), SEARCH_CHUNK_SIZE):
        chunk_ids, lows = ids[first : first + SEARCH_CHUNK_SIZE], indices[first : first + SEARCH_CHUNK_SIZE]
        span = size
        while span > 1:
            half = span >> 1
            for i in range(len(chunk_ids)):
                lows[i] += half * (sorted_ids[np.uint64(lows[i] + half - 1)] < chunk_ids[i])
            span -= half


@compiled
def lookup_rows(
    sorted_ids: ndarray,
    slots: ndarray,
    offsets: ndarray,
    row_shifts: ndarray,
    miss_rows: ndarray,
    statistics: ndarray,
    feature_tables: ndarray,
    ids: ndarray,
    feature_indices: ndarray,
    counts: ndarray,
    rows: ndarray,
) -> None:
    """Handle each run of ids of one feature together. A direct-mapped cache skips the search for most repeats."""
    capacity, cache_bits = min(len(ids), LOOKUP_CHUNK_SIZE), 4
    while cache_bits < MAX_CACHE_BITS and 1 << cache_bits < 2 * capacity:
        cache_bits += 1
    cache, shift = np.zeros(1 << cache_bits, np.uint16), np.uint64(64 - cache_bits)
    unique_ids, unique_rows = np.zeros(capacity + 1, np.int64), np.empty(capacity, np.int64)
    inverse = np.empty(capacity, np.uint16)
    start = 0
    while start < len(ids):
        stop, limit, feature = start + 1, min(start + capacity, len(ids)), feature_indices[start]
        while stop < limit and feature_indices[np.uint64(stop)] == feature:
            stop += 1
        table, run_ids, run_rows, unique_count = feature_tables[feature], ids[start:stop], rows[start:stop], 0
        for i in range(len(run_ids)):
            cell = (np.uint64(run_ids[i]) * GOLDEN) >> shift
            cached = np.int64(cache[cell])  # A stale cell fails one of the two comparisons, or is valid again.
            is_repeat = (cached < unique_count) & (unique_ids[np.uint64(cached)] == run_ids[i])
            unique_ids[np.uint64(unique_count)] = run_ids[i]
            cache[cell] = inverse[i] = unique_count + (cached - unique_count) * is_repeat
            unique_count += not is_repeat
        first, miss_row, row_shift = offsets[table], miss_rows[table], row_shifts[table]
        size = offsets[table + 1] - first
        search_sorted(sorted_ids, first, size, unique_ids[:unique_count], unique_rows[:unique_count])
        for i in range(unique_count):
            index = np.uint64(unique_rows[i])
            unique_rows[i] = miss_row + (slots[index] + row_shift - miss_row) * (sorted_ids[index] == unique_ids[i])
        lookup_count = miss_count = 0
        for i in range(len(run_rows)):
            run_rows[i] = unique_rows[inverse[i]]
            count = counts[np.uint64(start + i)] if len(counts) else 1
            lookup_count, miss_count = lookup_count + count, miss_count + count * (run_rows[i] == miss_row)
        statistics[table, LOOKUPS] += lookup_count
        statistics[table, MISSES] += miss_count
        start = stop


@compiled
def argsort_stable(keys: ndarray) -> ndarray:
    """A radix sort over the bits in which the int64 `keys` differ."""
    size = len(keys)
    order, spare = np.empty(size, np.int64), np.empty(size, np.int64)
    minimum, differing_bits = keys[0] if size else 0, np.uint64(0)
    for i in range(size):
        order[i] = i
        minimum = min(minimum, keys[i])
    for i in range(size):
        differing_bits |= np.uint64(keys[i] - minimum)
    shift, mask = np.uint64(0), np.uint64((1 << DIGIT_BITS) - 1)
    digits = np.empty(size, np.uint16)
    while differing_bits:
        if not differing_bits & np.uint64(1):
            differing_bits >>= np.uint64(1)
            shift += np.uint64(1)
            continue
        starts = np.zeros((1 << DIGIT_BITS) + 1, np.uint32)
        for i in range(size):
            digits[i] = (np.uint64(keys[i] - minimum) >> shift) & mask
        for i in range(size):
            starts[digits[i] + np.uint64(1)] += 1
        for digit in range(1 << DIGIT_BITS):
            starts[digit + 1] += starts[digit]
        for i in range(size):
            digit = digits[np.uint64(order[i])]
            spare[starts[digit]] = order[i]
            starts[digit] += 1
        order, spare = spare, order
        differing_bits >>= np.uint64(DIGIT_BITS)
        shift += np.uint64(DIGIT_BITS)
    return order
