"""Tracks the lookup counts and ages of a hash-based sample of the ids, in bounded memory.

FBGEMM's LFU cache holds the rows that were looked up most since training began. So a lookup hits in any cache with more
rows than its id's rank by count at that time. And an id's age tells whether ZCH has had the chance to give it a slot.

Counts never decay, so there is no steady state. Later lookups weigh more, and the results describe the sample's end.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...kernels.compiling.jit import compiled
from ..inputs.hardware import CACHE_WAYS
from .hashing import find_previous_uses, select_sampled_keys

MIN_SAMPLING_BITS = 3
RECENCY_POWER = 4
RUNS = 4.0 ** np.arange(4, 14)  # lookups in a batch, or between two evictions
_PER_RUN = 1 / RUNS
RANKS = CACHE_WAYS * 2 ** (np.arange(64) / 2)
COUNT_BINS = 1024
_POSITION, _FIRST_POSITION, _COUNT = range(3)  # of an id's use


class LfuCurve(NamedTuple):
    cache_rows: np.ndarray  # those that the sample fills
    min_counts: np.ndarray  # the lookup count that a row needs to be cached at each size
    batch_lookups: np.ndarray
    miss_rates: np.ndarray  # by batch and cache size


@compiled
def _get_count_bin(count: int) -> int:
    """Counts under 32 have a bin each, then each octave has 16."""
    bits = 0
    while count >> bits >= 32:
        bits += 1
    return 16 * bits + (count >> bits)


@compiled
def _count_uses(
    keys: np.ndarray, uses: np.ndarray, start: int, sampling_factor: int, ranked: np.ndarray, new_id_weights: np.ndarray
) -> np.ndarray:
    """Count the uses from `start` on, add them to `ranked[rank, run]` and `young[run]`; return which are the last."""
    cumulative_counts = np.zeros(COUNT_BINS + 1, np.int64)
    for index in range(start):
        cumulative_counts[_get_count_bin(uses[index, _COUNT])] += 1
    cumulative_counts = np.cumsum(cumulative_counts[::-1])[::-1]
    previous = find_previous_uses(keys)
    is_last = np.ones(len(keys), np.bool_)
    for index in range(start, len(keys)):
        before = previous[index]
        old = 0
        gap = np.inf
        age = np.inf
        rank_bin = len(RANKS)
        uses[index, _FIRST_POSITION], uses[index, _COUNT] = uses[index, _POSITION], 1
        if before >= 0:
            is_last[before], old = False, _get_count_bin(uses[before, _COUNT])
            uses[index, _FIRST_POSITION], uses[index, _COUNT] = uses[before, _FIRST_POSITION], uses[before, _COUNT] + 1
            gap = float(uses[index, _POSITION] - uses[before, _POSITION])
            age = float(uses[index, _POSITION] - uses[index, _FIRST_POSITION])
            tie_fraction = (np.int64(keys[index]) & 255) / 256
            rank = cumulative_counts[old + 1] + tie_fraction * (cumulative_counts[old] - cumulative_counts[old + 1])
            rank_bin = np.searchsorted(RANKS, rank * sampling_factor)
        if _get_count_bin(uses[index, _COUNT]) > old:
            cumulative_counts[old + 1] += 1
        weight = sampling_factor * float(uses[index, _POSITION]) ** RECENCY_POWER
        for run in range(len(RUNS)):  # Each weighs the chance that a run ended, or did not, in the meantime.
            ranked[rank_bin, run] += weight * min(1.0, gap * _PER_RUN[run])
            new_id_weights[run] += weight * max(0.0, 1 - age * _PER_RUN[run])
    return is_last


class PopularityMeter:
    """Tracks at most `memory` of one table's hashed ids."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._bits = MIN_SAMPLING_BITS
        self._lookups = 0
        self._keys = np.empty(0, np.uint64)
        self._uses = np.empty((0, 3), np.int64)
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []
        self._backlog = 0
        self._ranked = np.zeros((len(RANKS) + 1, len(RUNS)))
        self._young = np.zeros(len(RUNS))

    def add(self, keys: np.ndarray) -> None:
        if len(chosen := select_sampled_keys(keys, self._bits)):
            uses = np.empty((len(chosen), 3), np.int64)
            uses[:, _POSITION] = chosen + self._lookups
            self._waiting.append((keys[chosen], uses))
        self._lookups = self._lookups + len(keys)
        self._backlog = self._backlog + len(chosen)
        if self._backlog >= self._memory:
            self._drain()

    def _drain(self) -> None:
        if not self._waiting:
            return
        keys, uses = map(np.concatenate, zip((self._keys, self._uses), *self._waiting))
        retained_indices = np.flatnonzero(
            _count_uses(keys, uses, len(self._keys), 2**self._bits, self._ranked, self._young)
        )
        while len(retained_indices) > self._memory:
            self._bits += 1
            retained_indices = retained_indices[select_sampled_keys(keys[retained_indices], self._bits)]
        self._keys = keys.take(retained_indices)
        self._uses = uses.take(retained_indices, 0)
        self._waiting = []
        self._backlog = 0

    def _normalize_weights(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The runs that the sample is long enough to measure, and their weights as shares of all lookups."""
        runs = np.searchsorted(RUNS, self._lookups / 4)
        return RUNS[:runs], weights[..., :runs] * (RECENCY_POWER + 1) / (self._lookups + 1.0) ** (RECENCY_POWER + 1)

    def compute_early_repeats(self) -> tuple[np.ndarray, np.ndarray]:
        """Lengths of runs, and the share of lookups that repeat an id within the run in which it first came."""
        self._drain()
        return self._normalize_weights(self._young)

    def compute_lfu_curve(self, distinct: Callable[[np.ndarray], np.ndarray]) -> LfuCurve | None:
        """Miss rates are among the `distinct` ids of a batch of so many lookups. None if there are too few ids."""
        self._drain()
        counts, ids = np.unique(self._uses[:, _COUNT], return_counts=True)
        cumulative_counts = np.cumsum(ids[::-1]) * 2**self._bits
        sizes = RANKS[: np.searchsorted(RANKS, cumulative_counts.max(initial=0))]
        batches, beyond = self._normalize_weights(np.cumsum(self._ranked[::-1], 0)[::-1][1 : len(sizes) + 1])
        if not beyond.size:
            return None
        return LfuCurve(
            sizes, np.interp(sizes, cumulative_counts, counts[::-1]), batches, (beyond * batches / distinct(batches)).T
        )
