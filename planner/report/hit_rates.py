"""Re-evaluates a plan's shared caches, for hit-rate ranges and at other load factors."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from ..costs.caches import SharedCache
from ..costs.memory import count_cache_slots
from ..costs.sharing import CachedTable, SharedCacheSpec, estimate_shard_miss_rates, estimate_table_miss_rates
from ..costs.workload import Workload
from ..inputs.problem import Problem
from ..inputs.tables import Table
from ..planning.core import Plan
from ..schemes.scheme import Placement

_CURVE_FACTORS = (0, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)
# The limit over all curves. Beyond it, caches are evaluated at fewer sizes and interpolated.
_MAX_SHARD_EVALUATIONS = 50_000
_MIN_CACHE_SIZES = 8


class HitRange(NamedTuple):
    low: float
    likely: float
    high: float


class HitRateCurve(NamedTuple):
    load_factors: np.ndarray
    hit_rates: np.ndarray  # with only this table at each factor
    shared_hit_rates: np.ndarray  # with every table of its cache at each factor


def get_hit_rate_source(table: Table, load_factor: float) -> str:
    if table.miss_curve is None:
        return "assumed"
    return "measured" if load_factor <= table.miss_curve.judged_load_factor else "extrapolated"


def compute_hit_rate_ranges(plan: Plan) -> dict[int, HitRange]:
    """By table, for the cached ones whose curve has a range. All tables of a cache move together."""
    problem = plan.problem
    result = plan.evaluation
    ranged = [
        index
        for index, (table, placed) in enumerate(zip(problem.tables, plan.placements))
        if placed.kernel.caches and (curve := table.miss_curve) and (curve.likely_miss_rates or curve.least_miss_rates)
    ]
    if not ranged:
        return {}

    def compute_hit_rates(field: str) -> np.ndarray:
        tables = list(problem.tables)
        for index in ranged:
            if (curve := tables[index].miss_curve) and (rates := getattr(curve, field)):
                tables[index] = replace(tables[index], miss_curve=replace(curve, miss_rates=rates))
        return 1 - estimate_table_miss_rates(Workload(replace(problem, tables=tuple(tables))), result.caches)

    likely = compute_hit_rates("likely_miss_rates")
    # Competition can change their order.
    low, _, high = np.sort([1 - result.miss_rates, likely, compute_hit_rates("least_miss_rates")], axis=0)
    return {index: HitRange(float(low[index]), float(likely[index]), float(high[index])) for index in ranged}


def compute_hit_rate_curves(
    problem: Problem, placements: Sequence[Placement], caches: Sequence[SharedCache], load_factors: np.ndarray
) -> dict[int, HitRateCurve]:
    """By cached table: its hit rate at other load factors, with every table left in its cache."""
    workload = Workload(problem)
    planned_factors = np.array(
        [placed.load_factor or table.load_factor or 0 for table, placed in zip(problem.tables, placements)]
    )

    @cache
    def get_cached_table(index: int) -> CachedTable:
        is_adaptive = placements[index].kernel.is_adaptive
        return CachedTable(workload.get_miss_curve(index), workload.rows[index], bool(workload.lfu[index]), is_adaptive)

    @cache
    def get_load_factors(index: int) -> np.ndarray:
        max_measured_factor = min(workload.get_miss_curve(index).judged_load_factor, 1)
        return np.unique([*_CURVE_FACTORS, max_measured_factor, load_factors[index]])

    # The ranks of row-wise tables have equal caches.
    kinds = Counter(
        (shared_cache.slots, tuple((index, shard.rows) for index, shard in shared_cache.members))
        for shared_cache in caches
    )
    max_sizes = max(_MIN_CACHE_SIZES, _MAX_SHARD_EVALUATIONS // max(1, sum(len(members) for _, members in kinds)))
    parts: dict[int, list[tuple[tuple[np.ndarray, np.ndarray], int]]] = defaultdict(list)
    for (slots, members), copies in kinds.items():
        table, row_counts = np.array(members).T
        slots_by_table = {
            index: _compute_slot_counts(workload, table, row_counts, planned_factors, index, get_load_factors(index))
            for index in table.tolist()
        }
        sizes = np.union1d(
            _limit_size_count(max_sizes, np.unique(np.concatenate(list(slots_by_table.values())))), [slots]
        )
        # Every table has the standard factors; a crowded cache is interpolated at the others.
        shared_factors = np.unique(np.concatenate([get_load_factors(index) for index in slots_by_table]))
        shared_factors = shared_factors if len(shared_factors) <= max_sizes else np.array(_CURVE_FACTORS)
        sizes = np.union1d(sizes, count_cache_slots(workload, table[:1], row_counts.sum() * shared_factors))
        nonempty_members = [(index, rows) for index, rows in members if rows]
        shards = tuple((get_cached_table(index), rows) for index, rows in nonempty_members)
        rates = estimate_shard_miss_rates([SharedCacheSpec(slot_count, shards) for slot_count in sizes]).reshape(
            len(sizes), -1
        )
        for (index, rows), shard_rates in zip(nonempty_members, rates.T):
            curve_slots = np.where(get_load_factors(index) == load_factors[index], slots, slots_by_table[index])
            shared_slots = count_cache_slots(workload, table[:1], row_counts.sum() * get_load_factors(index))
            parts[index].append(
                (
                    (np.interp(curve_slots, sizes, shard_rates), np.interp(shared_slots, sizes, shard_rates)),
                    rows * copies,
                )
            )
    return {
        index: HitRateCurve(
            get_load_factors(index),
            *(1 - np.average([rates for rates, _ in table_parts], 0, [rows for _, rows in table_parts])),
        )
        for index, table_parts in parts.items()
    }


def find_cache_peers(caches: Sequence[SharedCache]) -> dict[int, list[int]]:
    """By cached table: all tables, itself included, that are in one of its caches. Equal lists are one object."""
    groups: dict[int, list[frozenset[int]]] = defaultdict(list)
    for group in {frozenset(index for index, _ in shared.members) for shared in caches}:
        for index in group:
            groups[index].append(group)
    merge_groups = cache(lambda table_groups: sorted(frozenset().union(*table_groups)))
    return {index: merge_groups(tuple(table_groups)) for index, table_groups in groups.items()}


def _limit_size_count(count: int, sizes: np.ndarray) -> np.ndarray:
    return sizes if len(sizes) <= count else np.geomspace(sizes[0], sizes[-1], count)


def _compute_slot_counts(
    workload: Workload,
    table: np.ndarray,
    row_counts: np.ndarray,
    planned_factors: np.ndarray,
    index: int,
    factors: np.ndarray,
) -> np.ndarray:
    """The cache's slot count with table `index` at each of `factors`. Tables with no factor have weight 0."""
    is_target = table == index
    weights = workload.rows[table] * (is_target | (planned_factors[table] > 0))
    average = (
        (weights * planned_factors[table])[~is_target].sum() + weights[is_target].sum() * factors
    ) / weights.sum()
    return count_cache_slots(workload, table[:1], row_counts.sum() * average)
