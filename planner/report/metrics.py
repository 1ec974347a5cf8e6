"""Collects a plan's metrics as JSON-serializable values, from which every report is rendered."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..common.formatting import format_truncated_list
from ..costs.adaptive_cache import estimate_adaptive_miss_rates
from ..costs.caches import SharedCache
from ..costs.evaluation import COMPONENTS, USES
from ..costs.skew import ASSUMED_ZIPF_EXPONENT
from ..inputs.cluster import HBM, HOST
from ..inputs.tables import Table
from ..planning.core import Plan
from ..schemes.scheme import Placement
from ..schemes.support import list_training_changes
from ..schemes.training import EXPLANATIONS, TrainingChange
from ..search.space import sum_by_pool
from .dense_metrics import collect_dense_metrics
from .hit_rates import compute_hit_rate_ranges, get_hit_rate_source
from .peaks import collect_peaks, iter_overflow_warnings
from .reasons import PlacementExplainer

# By a cache's algorithm, and whether its curve was measured for LFU.
_LFU_NOTES = {
    ("lfu", True): "hit as they would near the end of the profiled sample, and less once the traffic drifts",
    ("lfu", False): "hit as often as LRU ones would. A replay gives their real rates",
    ("lru", True): "hit as often as the LFU ones that their curves describe",
}


def collect_metrics(plan: Plan) -> dict[str, Any]:
    ranks = _collect_ranks(plan)
    hosts = _collect_hosts(plan)
    return {
        "summary": _collect_summary(plan) | _find_fullest(ranks, hosts, plan.problem.cluster.device),
        "warnings": list(_iter_warnings(plan)),
        "assumptions": [*plan.problem.assumptions, *_iter_assumptions(plan)],
        "ranks": ranks,
        "hosts": hosts,
        "tables": _collect_tables(plan),
        "cached_tables": _collect_cached_tables(plan),
        "zch_tables": _collect_zch_tables(plan),
        **({"dense": collect_dense_metrics(plan.dense)} if plan.dense else {}),
    }


def _collect_summary(plan: Plan) -> dict[str, Any]:
    problem = plan.problem
    cluster = plan.problem.cluster
    rank_ms = plan.evaluation.rank_ms
    totals = plan.evaluation.rank_step_ms
    busiest = int(np.lexsort((-rank_ms.sum(0), -totals))[0])
    return {
        "tables": len(problem.tables),
        "world_size": cluster.world_size,
        "local_world_size": cluster.local_world_size,
        "device": cluster.device,
        "hardware": cluster.hardware.name,
        "batch_size": problem.batch_size,
        "priced_by": plan.model.name,
        "step_ms": plan.step_ms,
        "bound_ms": plan.bound_ms,
        "gap": plan.step_ms / plan.bound_ms - 1 if plan.bound_ms else None,
        **plan.evaluation.split_step(busiest, cluster.device)._asdict(),
        "bottleneck_rank": busiest,
        "bottleneck_component": COMPONENTS[rank_ms[:, busiest].argmax()],
        "balance": float(totals.mean() / totals.max()) if totals.max() else 1.0,
        "fits": not plan.find_overflows(),
        "shardings": dict(Counter(placed.scheme.name for placed in plan.placements).most_common()),
        "kernels": dict(Counter(placed.kernel.name for placed in plan.placements).most_common()),
        "moved_bytes": plan.moved_bytes,
        "planning_seconds": plan.seconds,
    }


def _find_fullest(ranks: list[dict[str, Any]], hosts: list[dict[str, Any]], device: str) -> dict[str, int]:
    def load(rank: dict[str, Any]) -> float:
        return (
            rank["hbm_peak"]["bytes"] / max(rank["hbm_budget"], 1) if device == "cuda" else rank["host_peak"]["bytes"]
        )

    return {
        "fullest_rank": max(ranks, key=load)["rank"],
        "fullest_host": max(hosts, key=lambda host: host["peak"]["bytes"] / max(host["budget"], 1))["host"],
    }


def _iter_warnings(plan: Plan) -> Iterator[str]:
    yield from iter_overflow_warnings(plan)
    changed: dict[TrainingChange, list[str]] = defaultdict(list)
    for table, placed in zip(plan.problem.tables, plan.placements):
        for change in _get_training_changes(plan, table, placed):
            changed[change].append(table.name)
    for change, names in changed.items():
        yield f"This plan changes training. {EXPLANATIONS[change]}: {format_truncated_list(names, len(names))}."
    if trained := plan.problem.frozen_but_trained:
        yield (
            "TorchRec's sharders train a table although it has requires_grad=False. Use default_sharders() to keep "
            f"these frozen: {format_truncated_list(trained, len(trained))}."
        )


def _get_training_changes(plan: Plan, table: Table, placed: Placement) -> tuple[TrainingChange, ...]:
    return list_training_changes(table, placed.scheme, len(placed.widths), plan.problem.cluster.device)


def _iter_assumptions(plan: Plan) -> Iterator[str]:
    pairs = list(zip(plan.problem.tables, plan.placements))
    if guessed := [table.name for table, placed in pairs if placed.kernel.offloads and not table.miss_curve]:
        yield (
            f"No cache statistics, so a cautious Zipf skew of {ASSUMED_ZIPF_EXPONENT}, "
            f"for {format_truncated_list(guessed, 3)}."
        )
    for (algorithm, has_lfu_curve), note in _LFU_NOTES.items():
        names = [
            table.name
            for table, placed in pairs
            if placed.kernel.caches
            and not placed.kernel.is_adaptive
            and table.settings.cache_algorithm == algorithm
            and bool(table.miss_curve and table.miss_curve.lfu_gaps) == has_lfu_curve
        ]
        if names:
            yield f"The {algorithm.upper()} caches of {format_truncated_list(names, 3)} {note}."
    if cold := [plan.problem.tables[index].name for index, simulation in plan.simulated.items() if not simulation.warm]:
        yield (
            f"The replay was too short to fill the caches of {format_truncated_list(cold, 3)}, "
            "so their simulated rates are low."
        )
    hidden = plan.model.hidden_share
    if hidden and plan.problem.cluster.world_size > 1:
        yield f"A training pipeline hides {hidden:.0%} of the input distribution."
    cached = [placed.kernel.caches for placed in plan.placements]
    if hidden and plan.dense and (plan.model.workload.get_prefetches(plan.placements) & cached).any():
        yield f"The prefetch pipeline hides {hidden:.0%} of the time spent on cache misses behind the tower."
    trained = [(table, placed) for table, placed in pairs if table.is_trained]
    if unset := [t.name for t, placed in trained if placed.kernel.fuses_optimizer and not t.settings.optimizer_set_by]:
        yield f"No optimizer was set, so FBGEMM's default SGD trains {format_truncated_list(unset, 3)}."
    if replicas := [table.name for table, placed in trained if placed.kernel.dense]:
        yield (
            "The dense optimizer is unknown, "
            f"so there is room for Adam's state for {format_truncated_list(replicas, 3)}."
        )
    if outside := sorted({placed.kernel.name for placed in plan.placements if not placed.kernel.modelled}):
        yield f"TorchRec's estimators price the kernel {format_truncated_list(outside)}."


def _collect_ranks(plan: Plan) -> list[dict[str, Any]]:
    result = plan.evaluation
    cluster = plan.problem.cluster
    sizes = result.rank_bytes.astype(np.int64).T.tolist()
    times = result.rank_ms.T.tolist()
    host_ms = result.rank_host_ms.tolist()
    hbm_peaks, host_peaks = (collect_peaks(plan, resource, cluster.world_size) for resource in (HBM, HOST))
    return [
        {
            "rank": rank,
            "step_ms": max(sum(ms), host_ms[rank]),
            "host_ms": host_ms[rank],
            "ms": dict(zip(COMPONENTS, ms)),
            "hbm_bytes": sum(size[HBM]),
            "hbm_budget": int(cluster.hbm_budget[rank]),
            "hbm": dict(zip(USES, size[HBM])),
            "hbm_peak": hbm_peaks[rank],
            "host_bytes": sum(size[HOST]),
            "host": dict(zip(USES, size[HOST])),
            "host_peak": host_peaks[rank],
            "estimated_hbm_bytes": None if result.estimated_bytes is None else int(result.estimated_bytes[HBM, rank]),
        }
        for rank, (size, ms) in enumerate(zip(sizes, times))
    ]


def _collect_hosts(plan: Plan) -> list[dict[str, Any]]:
    budgets = plan.problem.cluster.get_budgets()[HOST]
    used = sum_by_pool(plan.evaluation.rank_bytes[:, HOST].sum(0), len(budgets))
    return [
        {"host": host, "bytes": int(used[host]), "budget": int(budgets[host]), "peak": peak}
        for host, peak in enumerate(collect_peaks(plan, HOST, len(budgets)))
    ]


def _collect_tables(plan: Plan) -> list[dict[str, Any]]:
    result = plan.evaluation
    reasons = PlacementExplainer(plan)
    sizes = (result.table_bytes.sum(0) + result.requester_bytes).astype(np.int64).T.tolist()
    return [
        {
            "name": table.name,
            "collection": table.collection,
            "rows": int(table.rows),
            "dim": int(table.dim),
            "dtype": table.dtype,
            "optimizer": _get_optimizer_name(table, placed),
            "frozen": table.frozen,
            "training_changes": [change.value for change in _get_training_changes(plan, table, placed)],
            "output_dtype": table.settings.output_dtype,
            "sharding": placed.scheme.name,
            "kernel": placed.kernel.name,
            "ranks": placed.ranks,
            "shard_rows": int(max(placed.row_counts)),
            "shard_width": int(max(placed.widths)),
            "hbm_bytes": size[HBM],
            "host_bytes": size[HOST],
            "ms": ms,
            "reason": reasons.explain(index),
        }
        for index, (table, placed, size, ms) in enumerate(
            zip(plan.problem.tables, plan.placements, sizes, result.table_ms.tolist())
        )
    ]


def _get_optimizer_name(table: Table, placed: Placement) -> str:
    if not table.is_trained:
        return "none" if table.inference else "frozen"
    return "dense optimizer" if placed.kernel.dense else table.settings.optimizer


def _collect_cached_tables(plan: Plan) -> list[dict[str, Any]]:
    result = plan.evaluation
    caches: dict[int, list[SharedCache]] = defaultdict(list)
    for cache in result.caches:
        for index, _ in cache.members:
            caches[index].append(cache)
    rows = []
    ranges = compute_hit_rate_ranges(plan)
    prefetches = plan.model.workload.get_prefetches(plan.placements)
    for index in sorted(caches):
        table = plan.problem.tables[index]
        placed = plan.placements[index]
        first = caches[index][0]
        size = result.table_bytes[:, :, index].sum(0) + result.requester_bytes[:, index]
        curve = plan.model.workload.get_miss_curve(index)
        hit_range = ranges.get(index)
        if first.is_adaptive:
            curve = replace(curve, miss_rates=tuple(estimate_adaptive_miss_rates(curve, table.rows).tolist()))
        rows.append(
            {
                "name": table.name,
                "collection": table.collection,
                "load_factor": float(result.load_factors[index]),
                "set_by": _get_load_factor_source(table, placed, _was_searched(plan, index)),
                "effective_load_factor": sum(cache.load_factor for cache in caches[index]) / len(caches[index]),
                "shared_with": len({member for member, _ in first.members}) - 1,
                "cache_rows": int(table.rows * result.load_factors[index]),
                "algorithm": "adaptive" if first.is_adaptive else table.settings.cache_algorithm,
                "precision": table.dtype if first.is_adaptive else table.settings.cache_precision or table.dtype,
                "prefetch": bool(prefetches[index]),
                "cache_bytes": int(result.table_bytes[USES.index("cache"), HBM, index]),
                "hbm_bytes": int(size[HBM]),
                "host_bytes": int(size[HOST]),
                "hit_rate": float(1 - result.miss_rates[index]),
                "hit_rate_source": get_hit_rate_source(table, result.load_factors[index]),
                "likely_hit_rate": hit_range and hit_range.likely,
                "hit_rate_range": hit_range and [hit_range.low, hit_range.high],
                "range_cause": curve.range_cause,
                "ids_per_step": float(plan.model.workload.ids[index]),
                "simulated": plan.simulated[index]._asdict() if index in plan.simulated else None,
                "fetched_bytes_per_step": int(result.fetched_bytes[index]),
                "miss_curve": {"load_factors": curve.load_factors, "miss_rates": curve.miss_rates},
            }
        )
    return rows


def _was_searched(plan: Plan, index: int) -> bool:
    return plan.bound_ms is not None or bool(plan.reasons and plan.reasons[index])


def _get_load_factor_source(table: Table, placed: Placement, searched: bool) -> str:
    if table.settings.cache_sets:
        return "cache_sets"
    if table.load_factor and placed.load_factor in (None, table.load_factor):
        return "constraint" if table.constraints.load_factor else "sharder"
    return "planner" if searched else "plan" if placed.load_factor else "inherited"


def _collect_zch_tables(plan: Plan) -> list[dict[str, Any]]:
    state = plan.evaluation.table_bytes[USES.index("zch")].sum(0)
    return [
        {
            "name": table.name,
            "collection": table.collection,
            "slots": int(table.zch.slots),
            "policy": table.zch.policy,
            "eviction_interval": int(table.zch.eviction_interval),
            "state_bytes": int(state[index]),
        }
        for index, table in enumerate(plan.problem.tables)
        if table.zch
    ]
