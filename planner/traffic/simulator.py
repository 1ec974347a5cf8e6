"""FBGEMM's UVM cache, step by step: set-associative, LRU or LFU, and shared by the tables of one TBE."""

from collections.abc import Sequence

import numpy as np

from ...kernels.compiling.jit import compiled
from ..inputs.hardware import CACHE_WAYS
from .hashing import hash_ids

EMPTY = -1


@compiled
def _find_misses(
    cached_rows: np.ndarray, last_used_steps: np.ndarray, rows: np.ndarray, sets: np.ndarray, step: int
) -> np.ndarray:
    missed = np.ones(len(rows), np.bool_)
    for index, row in enumerate(rows):
        for way in range(cached_rows.shape[1]):
            if cached_rows[sets[index], way] == row:
                last_used_steps[sets[index], way] = step
                missed[index] = False
                break
    return missed


@compiled
def _admit_lru(
    cached_rows: np.ndarray, last_used_steps: np.ndarray, rows: np.ndarray, sets: np.ndarray, step: int
) -> None:
    for index, row in enumerate(rows):
        way = last_used_steps[sets[index]].argmin()
        if last_used_steps[sets[index], way] < step:
            cached_rows[sets[index], way] = row
            last_used_steps[sets[index], way] = step


@compiled
def _admit_lfu(
    cached_rows: np.ndarray, filled: np.ndarray, counts: np.ndarray, rows: np.ndarray, sets: np.ndarray, step: int
) -> None:
    for index, row in enumerate(rows):
        evicted_way = -1
        lowest = counts[row] + 1
        for way, resident in enumerate(cached_rows[sets[index]]):
            count = -1 if resident == EMPTY else counts[resident]
            if count < lowest and filled[sets[index], way] < step:
                evicted_way = way
                lowest = count
        if evicted_way >= 0:
            cached_rows[sets[index], evicted_way] = row
            filled[sets[index], evicted_way] = step


class LookupCounters:
    """The distinct rows that a simulated cache looked up and missed, by table."""

    lookups: np.ndarray
    misses: np.ndarray

    def reset_counters(self) -> None:
        """Reset the counters but keep the cached rows, to exclude the warm-up."""
        self.lookups[:] = self.misses[:] = 0

    @property
    def miss_rates(self) -> np.ndarray:
        return self.misses / np.maximum(self.lookups, 1)


class CacheSimulator(LookupCounters):
    """A cache of `slots` rows in front of tables with `row_counts` rows. `lookups` and `misses` count distinct rows."""

    def __init__(self, row_counts: Sequence[int], slots: float, algorithm: str = "lru", ways: int = CACHE_WAYS) -> None:
        if algorithm not in ("lru", "lfu"):
            raise ValueError(f"The cache algorithm must be 'lru' or 'lfu', not {algorithm!r}.")
        if not slots >= 0:
            raise ValueError(f"A cache cannot have {slots} slots.")
        self._starts = np.concatenate([[0], np.cumsum(row_counts)])
        sets = max(1, -(-int(slots) // ways))
        self._cached_rows = np.full((sets, ways), EMPTY)
        self._last_used_steps = np.zeros((sets, ways), np.int32)
        self._counts = np.zeros(self._starts[-1], np.int64) if algorithm == "lfu" else None
        self._filled = np.zeros_like(self._last_used_steps) if algorithm == "lfu" else None
        self._step = 0
        self.lookups = np.zeros(len(row_counts), np.int64)
        self.misses = np.zeros(len(row_counts), np.int64)

    def step(self, ids: Sequence[np.ndarray]) -> None:
        """Look up one batch, given as each table's row numbers."""
        self._step += 1
        numbered = [np.asarray(table, np.int64) + start for table, start in zip(ids, self._starts[:-1], strict=True)]
        rows, repeats = np.unique(np.concatenate(numbered), return_counts=True)
        sets = (hash_ids(rows) % np.uint64(len(self._cached_rows))).astype(np.int64)
        missed = _find_misses(self._cached_rows, self._last_used_steps, rows, sets, self._step)
        self.lookups += np.diff(np.searchsorted(rows, self._starts))
        self.misses += np.diff(np.searchsorted(rows[missed], self._starts))
        if self._counts is None or self._filled is None:
            _admit_lru(self._cached_rows, self._last_used_steps, rows[missed], sets[missed], self._step)
            return
        self._counts[rows] += repeats
        order = np.flatnonzero(missed)[np.argsort(-self._counts[rows[missed]], kind="stable")]
        _admit_lfu(self._cached_rows, self._filled, self._counts, rows[order], sets[order], self._step)

    @property
    def occupancy(self) -> float:
        return float(np.mean(self._cached_rows != EMPTY))
