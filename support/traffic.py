"""Endless, seeded streams of id batches whose popularity changes over time."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from shardwright.planner.traffic.synthetic import generate_steady_batches, sample_zipf_ranks, scatter_ranks


def generate_drifting_batches(
    rows: int, exponent: float, size: int, seed: int = 0, speed: float = 0.01
) -> Iterator[np.ndarray]:
    """Each step `speed * size` new ids enter at the top, and every other id slips down."""
    random = np.random.default_rng(seed)
    for step in count():
        yield scatter_ranks((sample_zipf_ranks(random, rows, exponent, size) - int(step * speed * size)) % rows, rows)


def generate_bursty_batches(
    rows: int, exponent: float, size: int, seed: int = 0, period: int = 20
) -> Iterator[np.ndarray]:
    """For a quarter of each period, half of the lookups go to a group of ids that is new each time."""
    random = np.random.default_rng(seed)
    for step, ids in enumerate(generate_steady_batches(rows, exponent, size, seed + 1)):
        if step % period == 0:
            burst_ids = random.integers(rows, size=size)
        if step % period < period / 4:
            ids = np.where(random.random(size) < 0.5, random.choice(burst_ids, size), ids)
        yield ids
