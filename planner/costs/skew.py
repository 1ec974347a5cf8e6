"""Zipf's law, and from it miss curves for tables whose traffic nobody measured."""

import numpy as np
from numpy.typing import ArrayLike

# Flatter, so harder to cache, than published traffic: NVIDIA's synthetic models use 1.05 to 1.1.
ASSUMED_ZIPF_EXPONENT = 0.9
MIN_MISS_RATE = 1e-15  # stands in for a miss rate of 0, so that filling times stay finite
_BINS = 32
_WINDOWS = 24


def compute_zipf_bins(rows: ArrayLike, exponent: ArrayLike, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Ids grouped by popularity along the last axis: how many each group has, and each one's share of the lookups."""
    edges = np.add(rows, 1.0)[..., None] ** np.linspace(0, 1, bins + 1)
    counts = np.diff(edges)
    mass = np.diff(edges ** compute_zipf_power(exponent)[..., None])
    return counts, mass / mass.sum(-1, keepdims=True) / counts


def compute_zipf_power(exponent: ArrayLike) -> np.ndarray:
    """Of the law's integral, which at an exponent of 1 is only a limit."""
    return np.where(np.isclose(exponent, 1), 1e-6, np.subtract(1, exponent))


def estimate_zipf_distinct(
    rows: ArrayLike, ids: ArrayLike, exponent: ArrayLike = ASSUMED_ZIPF_EXPONENT, bins: int = _BINS
) -> np.ndarray:
    """The distinct ids among `ids` draws."""
    counts, shares = compute_zipf_bins(rows, exponent, bins)
    return (counts * -np.expm1(-np.maximum(ids, 1e-9)[..., None] * shares)).sum(-1)


def fit_zipf_exponent(rows: ArrayLike, ids: ArrayLike, distinct: ArrayLike) -> np.ndarray:
    """The exponent at which `ids` draws hold `distinct` ids, or the nearest one from 0 to 4."""
    exponent = np.zeros(np.shape(distinct))
    for step in 2.0 ** np.arange(1, -11, -1):
        exponent += step * (estimate_zipf_distinct(rows, ids, exponent + step) > distinct)
    return exponent


def estimate_top_id_share(rows: np.ndarray, ids: np.ndarray, distinct: np.ndarray) -> np.ndarray:
    """The most frequent id's share of the lookups, beyond its share under a uniform distribution."""
    power = compute_zipf_power(fit_zipf_exponent(rows, ids, distinct))
    harmonic_number = ((rows + 1) ** power - 1) / power + np.euler_gamma
    return (1 / harmonic_number - 1 / rows).clip(0)


def compute_zipf_curves(
    rows: np.ndarray, ids: np.ndarray, exponent: float = ASSUMED_ZIPF_EXPONENT
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Per table: distinct ids in a batch of `ids`, then load factors and their LRU miss rates.

    Che's approximation: the cache holds whatever was seen in the last so many batches, and an id
    misses if it was not.
    """
    counts, shares = compute_zipf_bins(rows, exponent, _BINS)
    per_batch = np.maximum(ids, 1e-9)[:, None] * shares
    distinct = counts * -np.expm1(-per_batch)
    # From a window in which the hottest id is rare to one in which the coldest is common.
    windows = np.geomspace(0.01 / per_batch[:, 0], 10 / per_batch[:, -1], _WINDOWS)
    load_factors, miss_rates = np.empty((2, len(rows), _WINDOWS))
    for step, window in enumerate(windows):
        absent = np.exp(-per_batch * window[:, None])
        load_factors[:, step] = ((1 - absent) * counts).sum(1) / rows
        miss_rates[:, step] = (absent * distinct).sum(1) / distinct.sum(1)
    return distinct.sum(1), load_factors, miss_rates
