"""Measures how far apart an id's uses are, in bounded memory.

A lookup's reuse distance is the number of other ids used since its id was last used: it hits in any LRU cache
with more rows than that. Level 0 sees every id and remembers the latest `memory` of them, so it measures short
distances exactly. Each further level sees an eighth of the ids of the one before, chosen by hash, and so reaches
eight times as far.

An id that a level does not remember tells only that its distance is at least the number of ids remembered. Such
lookups are censored, as in a life table, so the curve describes the steady state and not the sample's cold start.

Counts are also kept by span of time, which gives each part of the sample a separate curve.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ...kernels.compiling.jit import compiled
from .hashing import find_previous_uses, hash_ids, select_sampled_keys
from .popularity import PopularityMeter

SAMPLING_BITS = 3
BUDGET_BYTES = 384 * 2**20
BACKLOG = 3  # a level waits for this many times its memory in new ids, since each pass re-reads that memory
ARRAY_OVERHEAD_IDS = 32
POPULARITY_LEVELS = 2  # a PopularityMeter takes as many bytes as this many levels
PARTS = 4
SLICES_PER_PART = 4  # the differences between neighbouring slices measure the noise of a part
PRIOR_LOOKUPS = (
    4  # a part's few lookups at long distances are smoothed with this many pseudo-counts from the full sample
)

# Distances 0 to 7 have a bin each, then each octave has eight. Multiplying a distance by 8 moves it 24 bins on.
EDGES = np.array([*range(8), *(step << octave for octave in range(40) for step in range(8, 16))])
BINS_PER_LEVEL = 8 * SAMPLING_BITS
_REUSED, _CENSORED = range(2)


class ReuseCurves(NamedTuple):
    """The fraction of lookups that miss an LRU cache of each size."""

    cache_rows: np.ndarray  # up to the number of ids seen
    miss_rates: np.ndarray
    part_miss_rates: np.ndarray  # one row for each part of the sample
    part_noise: np.ndarray  # the standard error of a part's miss rate that is due to short-term fluctuation


def _get_span_count(memory: int) -> int:
    """Time spans per level. When all are full, neighbours merge."""
    return min(max(memory // 64, 8), 64)


def _count_levels(rows: int, memory: int) -> int:
    return 1 + max(0, -(-(rows // memory).bit_length() // SAMPLING_BITS))


def compute_level_capacity(row_counts: Sequence[int]) -> int:
    """The maximum number of ids per level for which all tables fit in `BUDGET_BYTES`."""
    memory = 2**15
    while memory > 2**7:
        levels = sum(_count_levels(rows, memory) + POPULARITY_LEVELS for rows in row_counts)
        counters = _get_span_count(memory) * int(np.searchsorted(EDGES, memory))
        spans = (levels - POPULARITY_LEVELS * len(row_counts)) * counters
        if (levels * memory * (1 + BACKLOG) + spans) * 8 <= BUDGET_BYTES:
            break
        memory //= 2
    return memory


@cache
def _get_distance_bins(memory: int) -> np.ndarray:
    return (np.searchsorted(EDGES, np.arange(memory + 1), "right") - 1).astype(np.uint8)


@compiled
def _count_set_bits(word: np.uint64) -> np.int64:
    word -= (word >> np.uint64(1)) & np.uint64(0x5555555555555555)
    word = (word & np.uint64(0x3333333333333333)) + ((word >> np.uint64(2)) & np.uint64(0x3333333333333333))
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return np.int64((word * np.uint64(0x0101010101010101)) >> np.uint64(56))


@compiled
def _count_distances(
    previous: np.ndarray, start: int, distance_bins: np.ndarray, counts: np.ndarray, counted: int, span_bits: int
) -> np.ndarray:
    """Add the uses from `start` on to `counts[span, outcome, bin]`, and return which are their id's last."""
    memory = len(distance_bins) - 1
    is_last = np.ones(len(previous), np.bool_)
    # Positions whose id was used again: a bit each, and a Fenwick tree over the words.
    stale_bits = np.zeros(len(previous) // 64 + 1, np.uint64)
    stale_tree = np.zeros(len(stale_bits) + 1, np.int32)
    stale = 0
    for index in range(start, len(previous)):
        before = np.int64(previous[index])
        span = (counted + index - start) >> span_bits
        if before < 0:
            counts[span, _CENSORED, distance_bins[min(index - stale, memory)]] += 1
            continue
        word = before >> 6
        bit = np.uint64(1) << np.uint64(before & 63)
        stale_before = _count_set_bits(stale_bits[word] & (bit - np.uint64(1)))
        node = word
        while node > 0:
            stale_before += stale_tree[node]
            node &= node - 1
        counts[span, _REUSED, distance_bins[min(int(index - before - 1 - (stale - stale_before)), memory)]] += 1
        is_last[before] = False
        stale_bits[word] |= bit
        stale += 1
        node = word + 1
        while node < len(stale_tree):
            stale_tree[node] += 1
            node += node & -node
    return is_last


@compiled
def _count_distinct(previous: np.ndarray, bounds: np.ndarray) -> int:
    distinct = 0
    for batch in range(len(bounds) - 1):
        for index in range(bounds[batch], bounds[batch + 1]):
            distinct += previous[index] < bounds[batch]
    return distinct


class _Level:
    def __init__(self, memory: int) -> None:
        self.distance_bins = _get_distance_bins(memory)
        self.memory = memory
        self.recent = np.empty(0, np.uint64)  # oldest first
        self.counts = np.zeros((_get_span_count(memory), 2, int(self.distance_bins[-1]) + 1), np.float32)
        self.counted = 0
        self.span_bits = 0
        self.pending_keys: list[np.ndarray] = []
        self.backlog = 0

    def enqueue(self, keys: np.ndarray) -> None:
        if len(keys):
            self.pending_keys.append(keys)
            self.backlog += len(keys) + ARRAY_OVERHEAD_IDS

    def drain(self) -> tuple[np.ndarray, np.ndarray]:
        """Count the waiting keys; return them, and each one's previous use (negative if before them)."""
        start = len(self.recent)
        keys = np.concatenate([self.recent, *self.pending_keys])
        previous = find_previous_uses(keys)
        while self.counted + len(keys) - start > len(self.counts) << self.span_bits:
            self.counts = np.concatenate([self.counts[::2] + self.counts[1::2], np.zeros_like(self.counts[::2])])
            self.span_bits += 1
        new = np.zeros(self.counts.shape, np.int64)  # since a large float would not grow by one
        is_last = _count_distances(previous, start, self.distance_bins, new, self.counted, self.span_bits)
        self.counts += new
        self.counted += len(keys) - start
        self.recent = keys[np.flatnonzero(is_last)[-self.memory :]]
        self.pending_keys = []
        self.backlog = 0
        return keys[start:], previous[start:] - start

    def _sum_intervals(self, interval_count: int) -> tuple[np.ndarray, np.ndarray]:
        """By equal time interval and distance bin: the distances that end in the bin, and those that reach it."""
        edges = np.minimum(np.arange(len(self.counts) + 1) << self.span_bits, self.counted)
        before = (np.linspace(0, self.counted, interval_count + 1)[:, None] - edges[:-1]) / np.maximum(
            np.diff(edges), 1
        )
        reused, censored = np.diff(before.clip(0, 1), axis=0) @ self.counts.astype(float).transpose(1, 0, 2)
        # A censored lookup saw half of its bin.
        return reused, np.cumsum((reused + censored)[:, ::-1], 1)[:, ::-1] - censored / 2

    def compute_hazard_rates(self) -> np.ndarray:
        """The probability that a distance ends in each bin that it reaches. Rows: the sample, its parts, its slices."""
        slices = self._sum_intervals(PARTS * SLICES_PER_PART)
        parts = [counts.reshape(PARTS, SLICES_PER_PART, -1).sum(1) for counts in slices]
        total_reused, total_reached = (counts.sum(0) for counts in parts)
        # The extra lookup keeps a lone hit from ruling out longer distances.
        overall = total_reused / (total_reached + 1)
        rows = [(reused + PRIOR_LOOKUPS * overall) / (reached + PRIOR_LOOKUPS) for reused, reached in (parts, slices)]
        return np.vstack([overall, *rows])[:, np.flatnonzero(total_reached[:-1])]


class ReuseMeter:
    """Tracks one table's ids, which take at most `rows` different values."""

    def __init__(self, rows: int, memory: int) -> None:
        self._levels = [_Level(memory) for _ in range(_count_levels(rows, memory))]
        self._batch_lengths: list[np.ndarray] = []
        self.popularity = PopularityMeter(memory)
        self.distinct = 0  # summed over the batches; complete after `finish`

    def add(self, ids: np.ndarray, batch_lengths: np.ndarray) -> None:
        """Add complete batches of ids, in sample order."""
        if len(ids):
            self._levels[0].enqueue(hash_ids(ids))
            self._batch_lengths.append(batch_lengths)
            self._drain(BACKLOG * self._levels[0].memory)

    def _drain(self, backlog: int) -> None:
        for depth, level in enumerate(self._levels):
            if level.backlog < backlog:
                return
            keys, previous = level.drain()
            if depth == 0:
                self.distinct += _count_distinct(previous, np.cumsum(np.concatenate([[0], *self._batch_lengths])))
                self._batch_lengths = []
                self.popularity.add(keys)
            if depth + 1 < len(self._levels):
                self._levels[depth + 1].enqueue(keys[select_sampled_keys(keys, SAMPLING_BITS * (depth + 1))])

    def finish(self) -> ReuseCurves:
        self._drain(0)
        hazard_rates = np.empty((1 + PARTS + PARTS * SLICES_PER_PART, 0))
        for depth, level in enumerate(self._levels):
            hazard_rates = np.hstack(
                [hazard_rates, level.compute_hazard_rates()[:, hazard_rates.shape[1] - depth * BINS_PER_LEVEL :]]
            )
            seen = len(level.recent) << (SAMPLING_BITS * depth)
            if len(level.recent) < level.memory:
                break
        sizes = EDGES[: hazard_rates.shape[1] + 1].astype(float)
        misses = np.hstack([np.ones((len(hazard_rates), 1)), np.cumprod(1 - hazard_rates, 1)])
        if len(sizes) > 1 and sizes[-2] < seen:
            sizes[-1] = min(sizes[-1], seen)
        # A second difference cancels a linear trend, and has 6 times the variance of a slice.
        variance = np.mean(np.diff(misses[1 + PARTS :], 2, axis=0) ** 2, 0) / 6
        return ReuseCurves(sizes, misses[0], misses[1 : 1 + PARTS], np.sqrt(variance / SLICES_PER_PART))
