"""Endless, seeded streams of id batches, for measuring without a log."""

from collections.abc import Iterator

import numpy as np

from ..costs.skew import compute_zipf_power, estimate_zipf_distinct

SCATTER = 2_654_435_761  # a prime, so multiplying by it permutes any lower number of rows


def sample_zipf_ranks(random: np.random.Generator, rows: int, exponent: float, size: int) -> np.ndarray:
    """Popularity ranks from 0, by inverting the continuous power law. An exponent of 0 is uniform."""
    power = compute_zipf_power(exponent)
    ranks = (1 + random.random(size) * ((rows + 1.0) ** power - 1)) ** (1 / power)
    return np.minimum(ranks.astype(np.int64), rows) - 1


def scatter_ranks(ranks: np.ndarray, rows: int) -> np.ndarray:
    """Spread ranks over the table, as hashed ids are, so that hot rows are not neighbours."""
    return (ranks.astype(np.uint64) * np.uint64(SCATTER) % np.uint64(rows)).astype(np.int64)


def generate_steady_batches(rows: int, exponent: float, size: int, seed: int = 0) -> Iterator[np.ndarray]:
    """Popularity never changes."""
    random = np.random.default_rng(seed)
    while True:
        yield scatter_ranks(sample_zipf_ranks(random, rows, exponent, size), rows)


def estimate_distinct_ids(rows: int, exponent: float, size: float) -> float:
    """Distinct ids among `size` draws of `sample_zipf_ranks`."""
    return float(estimate_zipf_distinct(rows, size, exponent, 200))


def fit_zipf_exponent(rows: int, size: float, distinct: float) -> float:
    """The skew at which `size` draws hold `distinct` ids, or the nearest that there is."""
    flat = 0.0
    steep = 4.0
    for _ in range(12):
        middle = (flat + steep) / 2
        flat, steep = (middle, steep) if estimate_distinct_ids(rows, middle, size) > distinct else (flat, middle)
    return flat
