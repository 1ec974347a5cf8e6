"""Predicted miss rates against the cache simulator, and ZCH hit rates against TorchRec's module.

python benchmarks/traffic_curves.py

The profiler sees the first half of each stream. The simulator warms up on that half and is scored on the second.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import islice, product

import numpy as np
import rich
import torch
from rich.table import Table
from torchrec import JaggedTensor
from torchrec.modules import mc_modules

from shardwright.planner.costs.sharing import CachedTable, SharedCacheSpec, estimate_shard_miss_rates
from shardwright.planner.inputs.hardware import CACHE_WAYS
from shardwright.planner.traffic.profile import CacheCurve
from shardwright.planner.traffic.profiler import TrafficProfiler
from shardwright.planner.traffic.simulator import CacheSimulator
from shardwright.planner.traffic.synthetic import generate_steady_batches
from shardwright.planner.traffic.tables import FeatureIds, ProfiledTable
from support.harness import print_versions
from support.traffic import generate_bursty_batches, generate_drifting_batches

KINDS = (generate_steady_batches, generate_drifting_batches, generate_bursty_batches)
STEPS = 240
BATCH = 4096
REPEATS = 3
LOAD_FACTORS = (0.003, 0.01, 0.03, 0.1, 0.3)
POLICIES = {
    "lru": mc_modules.LRU_EvictionPolicy,
    "distance_lfu": mc_modules.DistanceLFU_EvictionPolicy,
    "lfu": mc_modules.LFU_EvictionPolicy,
}


def profile_batches(batches: list[np.ndarray], rows: int, zch: tuple[str, int] | None = None) -> CacheCurve:
    table = ProfiledTable("table", rows, ("ids",))
    profiler = TrafficProfiler([table.with_zch(*zch) if zch else table])
    for ids in batches[: STEPS // 2]:
        profiler.add({"ids": FeatureIds(ids, np.ones(len(ids), int))}, len(ids))
    return CacheCurve(profiler.finish().tables["table"], len(batches[0]))


def simulate_miss_rates(
    streams: list[list[np.ndarray]], row_counts: list[int], factor: float, algorithm: str
) -> np.ndarray | None:
    """None if the first half did not fill the cache, since the second is then no steady state."""
    cache = CacheSimulator(row_counts, factor * sum(row_counts), algorithm)
    for step, batch in enumerate(zip(*streams)):
        if step == STEPS // 2:
            if cache.occupancy < 0.99:
                return None
            cache.reset_counters()
        cache.step(batch)
    return cache.miss_rates


def measure_cache_errors() -> dict[tuple[str, ...], list[float]]:
    random = np.random.default_rng(2)
    errors = defaultdict(list)
    groups = [[(kind, exponent)] for kind, exponent in product(KINDS, (0.5, 0.9, 1.05, 1.2))]
    groups += [[(kind, random.uniform(0.3, 1.3)) for _ in range(3)] for kind in KINDS]
    groups += [[(kind, random.uniform(0.3, 1.3)) for kind in KINDS]]
    for group in groups * REPEATS:
        row_counts = [int(random.integers(100_000, 600_000)) for _ in group]
        sizes = random.integers(BATCH // 4, BATCH, len(group))
        streams = [
            list(islice(kind(rows, exponent, size, int(random.integers(1000))), STEPS))
            for (kind, exponent), rows, size in zip(group, row_counts, sizes)
        ]
        curves = [profile_batches(*table) for table in zip(streams, row_counts)]
        name = group[0][0].__name__ if len({kind for kind, _ in group}) == 1 else "mixed"
        for factor, algorithm in product(LOAD_FACTORS, ("lru", "lfu")):
            truth = simulate_miss_rates(streams, row_counts, factor, algorithm)
            if truth is None:
                continue
            algorithm_curves = [replace(curve, algorithm=algorithm).miss_curve() for curve in curves]
            algorithm_curves = [replace(curve, miss_rates=curve.likely_miss_rates) for curve in algorithm_curves]
            shards = tuple(
                (CachedTable(curve, rows, algorithm == "lfu"), rows)
                for curve, rows in zip(algorithm_curves, row_counts)
            )
            predicted = estimate_shard_miss_rates(
                [SharedCacheSpec(CACHE_WAYS * np.ceil(factor * sum(row_counts) / CACHE_WAYS), shards)]
            )
            sharing = "alone" if len(group) == 1 else "shared"
            thrashes = factor * sum(row_counts) < 1.5 * sum(curve.expected_lookups for curve in curves)
            case = ("under 1.5 batches", "any") if thrashes else ("larger", name)
            errors[algorithm, sharing, *case] += list(100 * (predicted - truth))
    return errors


def measure_zch_errors() -> dict[tuple[str, ...], list[float]]:
    errors = defaultdict(list)
    for (policy, make), kind, interval, size in product(POLICIES.items(), KINDS, (1, 10), (8_000, 20_000)):
        batches = list(islice(kind(10**6, 1.05, BATCH // 4), STEPS))
        module = mc_modules.MCHManagedCollisionModule(size, torch.device("cpu"), make(), interval)
        hits = []
        for ids in batches:
            features = {"ids": JaggedTensor(torch.tensor(ids), lengths=torch.tensor([len(ids)]))}
            before, after = (step(features)["ids"].values().numpy() != size - 1 for step in (module.remap, module))
            # An id that this step admits misses once.
            hits.append((np.count_nonzero(before | after) - len(np.unique(ids[after & ~before]))) / len(ids))
            module.evict()
        predicted = profile_batches(batches, size, (policy, interval)).estimate_zch_hit_rate(size)
        errors[policy, str(interval), kind.__name__].append(100 * (predicted - np.mean(hits[STEPS // 2 :])))
    return errors


def show(title: str, headings: tuple[str, ...], errors: dict[tuple[str, ...], list[float]]) -> None:
    table = Table(*headings, "cases", "mean size", "worst", title=f"{title}: predicted less actual, in points")
    for case, points in sorted(errors.items()):
        table.add_row(*case, str(len(points)), f"{np.abs(points).mean():.1f}", f"{max(points, key=abs):+.1f}")
    rich.print(table)


if __name__ == "__main__":
    print_versions()
    torch.set_num_threads(1)
    show("Miss rate (goal: within 2)", ("algorithm", "cache", "size", "traffic"), measure_cache_errors())
    show("ZCH hit rate", ("policy", "interval", "traffic"), measure_zch_errors())
