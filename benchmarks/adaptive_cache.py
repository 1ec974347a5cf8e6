"""Rows that cross PCIe under FBGEMM's LRU cache, divided by those under the adaptive cache, both simulated.

python benchmarks/adaptive_cache.py

Both caches have the same number of slots, and write back one row for each that they fetch. The first half of each
stream is warm-up. The adaptive cache's simulator is its real slot map, with two batches in flight.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np

from shardwright.planner.traffic.adaptive_simulator import AdaptiveCacheSimulator
from shardwright.planner.traffic.simulator import CacheSimulator
from shardwright.planner.traffic.synthetic import generate_steady_batches
from support.traffic import generate_bursty_batches, generate_drifting_batches

ROW_COUNT = 80_000
# Ids per batch and load factor: a hundredth of a table of 8 million rows with 20 ids per sample, and of a one-hot one.
SHAPES = {"multi-hot": (1638, 0.1), "one-hot": (655, 0.05)}


def generate_sessions(row_count: int, exponent: float, size: int) -> Iterator[np.ndarray]:
    """70% of the lookups go to active ids, each of which stays active for 6 steps on average."""
    random = np.random.default_rng(1)
    active_ids = random.integers(row_count, size=size // 2)
    for ids in generate_steady_batches(row_count, exponent, size):
        active_ids = np.where(random.random(size // 2) < 1 / 6, random.integers(row_count, size=size // 2), active_ids)
        yield np.where(random.random(size) < 0.7, random.choice(active_ids, size), ids)


def generate_sorted(row_count: int, exponent: float, size: int, partition_steps: int) -> Iterator[np.ndarray]:
    """A log whose partitions are each sorted by id."""
    for ids in generate_steady_batches(row_count, exponent, size * partition_steps):
        yield from np.sort(ids).reshape(partition_steps, size)


TRAFFIC = {
    "steady, Zipf 0.8": (generate_steady_batches, 0.8),
    "steady, Zipf 1.05": (generate_steady_batches, 1.05),
    "steady, Zipf 1.2": (generate_steady_batches, 1.2),
    "drifting, 1% a step": (generate_drifting_batches, 1.05),
    "drifting, 10% a step": (partial(generate_drifting_batches, speed=0.1), 1.05),
    "bursty, periodic": (generate_bursty_batches, 1.05),
    "bursty, sessions": (generate_sessions, 1.05),
    "sorted, every 20 steps": (partial(generate_sorted, partition_steps=20), 1.05),
    "sorted, every 100 steps": (partial(generate_sorted, partition_steps=100), 1.05),
}


def count_misses(simulator: CacheSimulator | AdaptiveCacheSimulator, batches: list[np.ndarray]) -> int:
    for step, ids in enumerate(batches):
        if step == len(batches) // 2:
            simulator.reset_counters()
        simulator.step([ids])
    return int(simulator.misses[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400)
    step_count = parser.parse_args().steps
    print(f"{'LRU / adaptive':26}", *(f"{name:>10}" for name in SHAPES))
    for name, (generate_ids, exponent) in TRAFFIC.items():
        ratios = []
        for size, load_factor in SHAPES.values():
            batches = list(islice(generate_ids(ROW_COUNT, exponent, size), step_count))
            lru, adaptive = (
                count_misses(simulator_type([ROW_COUNT], int(ROW_COUNT * load_factor)), batches)
                for simulator_type in (CacheSimulator, AdaptiveCacheSimulator)
            )
            ratios.append(lru / adaptive)
        print(f"{name:26}", *(f"{ratio:10.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
