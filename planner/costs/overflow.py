"""Miss rates of LRU caches that a single batch overflows.

FBGEMM never evicts a row that this step used. So rows that hit keep their ways, and misses take what is left in the
order of their numbers: the first tables of a TBE get in, and the last keep only rows that nearly every batch uses.

A row that a batch uses with chance q, that is admitted on a miss with chance a, and that outlives a step without use
with chance s, is in the cache a share qa / (qa + (1 - q)(1 - s)) of the time. Those shares in turn set a and s.
"""

import numpy as np

from ..inputs.hardware import CACHE_WAYS

_SLICES = 4  # of each shard, in the order of its rows
_ROUNDS = 24
_STEP = 1.0
_LOG_ODDS = np.arange(-5, 5.5, _STEP)
_UNUSED = 1 / (1 + np.exp(-_LOG_ODDS))  # 1 - q, for each class of rows
_LOGISTIC_SCALE = 1.7  # makes a logistic curve stand in for the normal distribution


def _compute_class_shares(after_one: np.ndarray, after_two: np.ndarray) -> np.ndarray:
    """How a batch's distinct ids divide among the classes: a beta distribution with these moments of 1 - q."""
    mean = after_one.clip(1e-3, 1 - 1e-3)
    spread = ((after_two - mean**2) / (mean * (1 - mean))).clip(0.05, 0.99)
    hot, cold = (share * (1 / spread - 1) for share in (mean, 1 - mean))
    shares = _UNUSED ** hot[:, None] * (1 - _UNUSED) ** cold[:, None]
    shares[:, 0] /= -np.expm1(-hot * _STEP)  # the ends stand for their whole tails
    shares[:, -1] /= -np.expm1(-cold * _STEP)
    return shares / shares.sum(1, keepdims=True)


def estimate_overflow_miss_rates(
    slots: np.ndarray, cache: np.ndarray, distinct: np.ndarray, after_one: np.ndarray, after_two: np.ndarray
) -> np.ndarray:
    """Per shard, listed cache by cache in the order of its TBE.

    A batch has `distinct` ids of a shard. Of those, `after_one` and `after_two` are the shares that did not occur in
    the one or two batches before it.
    """
    cache = cache.repeat(_SLICES)
    size = distinct.repeat(_SLICES) / _SLICES
    shares = _compute_class_shares(after_one, after_two).repeat(_SLICES, 0)
    first = np.searchsorted(cache, cache)
    hit_rates = np.zeros(len(cache))
    for _ in range(_ROUNDS):
        hits = np.bincount(cache, size * hit_rates)
        misses = size * (1 - hit_rates)
        earlier = misses.cumsum() - misses
        taken = (hits[cache] + earlier - earlier[first] + misses / 2) * CACHE_WAYS / slots[cache] + 1e-9
        admitted = (1 + np.tanh(_LOGISTIC_SCALE / 2 * (CACHE_WAYS - 0.5 - taken) / np.sqrt(taken))) / 2
        evicted = (np.bincount(cache, misses * admitted) / np.maximum(slots - hits, 1)).clip(1e-9, 1)
        entering = admitted[:, None] * (1 - _UNUSED)
        resident = entering / (entering + _UNUSED * evicted[cache, None])
        hit_rates += ((shares * resident).sum(1) - hit_rates) / 3
    return 1 - hit_rates.reshape(-1, _SLICES).mean(1)
