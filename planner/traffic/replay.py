"""Replays traffic through a plan's caches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..common.formatting import format_bytes
from ..costs.caches import SharedCache
from ..planning.core import Plan, SimulatedCache
from ..schemes.scheme import Placement
from .errors import TrafficError, format_quoted_names
from .hashing import hash_ids
from .simulator import CacheSimulator
from .tables import FeatureIds, ProfiledTable

# A ZCH id that takes over a slot finds it uncached, so under LRU each id counts as a separate row. The ids are
# hashed into this many times the table's height, which keeps them apart and still tells their shard.
ZCH_SPREAD = 2**16
FULL_OCCUPANCY = 0.95
MAX_SIMULATION_BYTES = 2**34


def _iter_global_batches(
    runs: Iterable[tuple[Mapping[str, FeatureIds], int]], features: set[str], size: int
) -> Iterator[dict[str, FeatureIds]]:
    """Rebatch chunks of any length into batches of `size` samples. Only `ids` is valid in the result."""
    id_chunks: dict[str, list[np.ndarray]] = defaultdict(list)
    sample_count = 0
    for run, samples in runs:
        if missing_features := features - run.keys():
            raise TrafficError(
                f"The plan caches a table that reads {format_quoted_names(sorted(missing_features))}, "
                "which the traffic lacks."
            )
        offsets = {name: np.append(0, np.cumsum(run[name].lengths)) for name in features}
        start = 0
        while start < samples:
            stop = min(samples, start + size - sample_count)
            for name, ends in offsets.items():
                first, last = (ends[sample * (len(ends) - 1) // samples] for sample in (start, stop))
                id_chunks[name].append(run[name].ids[first:last])
            sample_count = sample_count + stop - start
            start = stop
            if sample_count == size:
                yield {name: run[name]._replace(ids=np.concatenate(id_chunks.pop(name))) for name in features}
                sample_count = 0


def _create_simulator(row_counts: Sequence[int], slot_count: int, algorithm: str) -> Any:
    if algorithm != "adaptive":
        return CacheSimulator(row_counts, slot_count, algorithm)
    from .adaptive_simulator import AdaptiveCacheSimulator  # It imports torch.

    return AdaptiveCacheSimulator(row_counts, slot_count)


class _CacheReplay:
    def __init__(self, plan: Plan, cache: SharedCache) -> None:
        self.members = cache.members
        tables = plan.problem.tables
        algorithm = "adaptive" if cache.is_adaptive else tables[cache.members[0][0]].settings.cache_algorithm
        self.spreads = [ZCH_SPREAD if tables[i].zch and algorithm == "lru" else 1 for i, _ in self.members]
        row_counts = [shard.rows * spread for (_, shard), spread in zip(self.members, self.spreads)]
        self.simulator = _create_simulator(row_counts, cache.slots, algorithm)
        self.snapshots: dict[int, tuple[np.ndarray, np.ndarray, float]] = {}

    def step(self, sorted_ids: Mapping[int, np.ndarray], is_spread: Mapping[int, bool]) -> None:
        shares = []
        for (index, shard), spread in zip(self.members, self.spreads):
            ids = sorted_ids[index]
            scale = ZCH_SPREAD if is_spread[index] else 1
            first, last = np.searchsorted(ids, [shard.row * scale, (shard.row + shard.rows) * scale])
            shares.append((ids[first:last] - shard.row * scale) // (scale // spread))
        self.simulator.step(shares)

    def record_counters(self, step: int) -> None:
        self.snapshots[step] = self.simulator.lookups.copy(), self.simulator.misses.copy(), self.simulator.occupancy


def _get_sorted_rows(table: ProfiledTable, placed: Placement, batch: Mapping[str, FeatureIds]) -> np.ndarray:
    """The batch's row indices, sorted, and renumbered so that each row shard is contiguous."""
    ids = np.concatenate([table.map_ids(batch[feature])[0] for feature in table.features])
    scale = 1 if table.zch_admission is None else ZCH_SPREAD
    if table.zch_admission is not None:
        ids = (hash_ids(ids) % np.uint64(table.rows * ZCH_SPREAD)).view(np.int64)
    row_counts, parts = map(np.array, placed.scheme.list_row_ranges(placed))
    starts = row_counts.cumsum() - row_counts
    order = parts.argsort(kind="stable")
    shifts = (row_counts[order].cumsum() - row_counts[order])[order.argsort()] - starts
    return np.sort(ids + scale * shifts[np.searchsorted(starts * scale, ids, "right") - 1])


def _check_memory_limit(plan: Plan) -> None:
    lfu = plan.model.workload.lfu
    size = sum(
        16 * cache.slots + sum(8 * shard.rows for index, shard in cache.members if lfu[index] or cache.is_adaptive)
        for cache in plan.evaluation.caches
    )
    if size > MAX_SIMULATION_BYTES:
        raise TrafficError(
            f"Simulating these caches would take {format_bytes(size)}, "
            f"over the limit of {format_bytes(MAX_SIMULATION_BYTES)}."
        )


def replay_traffic(
    plan: Plan, profiled_tables: Sequence[ProfiledTable], runs: Iterable[tuple[Mapping[str, FeatureIds], int]]
) -> Plan:
    """The plan with simulated hit rates for its cached tables. Up to half of the steps count as warm-up."""
    problem = plan.problem
    by_name = {table.name: table for table in profiled_tables}
    _check_memory_limit(plan)
    caches = [_CacheReplay(plan, cache) for cache in plan.evaluation.caches]
    tables = {index: by_name[problem.tables[index].name] for cache in caches for index, _ in cache.members}
    if not tables:
        return plan
    size = problem.batch_size * problem.cluster.world_size
    steps = 0
    is_spread = {index: table.zch_admission is not None for index, table in tables.items()}
    for steps, batch in enumerate(
        _iter_global_batches(runs, {f for t in tables.values() for f in t.features}, size), 1
    ):
        sorted_ids = {index: _get_sorted_rows(table, plan.placements[index], batch) for index, table in tables.items()}
        for cache in caches:
            cache.step(sorted_ids, is_spread)
            if steps.bit_count() <= 2:  # 1 to 6, 8, 9, 10, 12, 16, ...: one is always near half of the total
                cache.record_counters(steps)
    if steps < 2:
        raise TrafficError(f"The traffic must fill at least two global batches of {size:,} samples to be replayed.")

    warm_up = max(step for step in caches[0].snapshots if step <= steps // 2)
    totals = {index: np.zeros(4) for index in tables}
    for cache in caches:
        lookups_before, misses_before, occupancy = cache.snapshots[warm_up]
        lookups = cache.simulator.lookups - lookups_before
        misses = cache.simulator.misses - misses_before
        for (index, shard), looked_up, missed in zip(cache.members, lookups, misses):
            fetched = missed * shard.width * plan.model.workload.element_bytes[index] / (steps - warm_up)
            totals[index] += (looked_up, missed, fetched, occupancy < FULL_OCCUPANCY)
    simulated = {
        index: SimulatedCache(1 - missed / max(looked_up, 1), fetched, not unfilled or missed < 0.01 * looked_up)
        for index, (looked_up, missed, fetched, unfilled) in ((i, total.tolist()) for i, total in totals.items())
    }
    return replace(plan, simulated=simulated)
