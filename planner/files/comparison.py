"""Checks a stored plan against the job that is about to run it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..common.errors import InfeasiblePlanError, InvalidInputError
from ..common.formatting import escape_controls, format_bytes, format_truncated_list
from ..costs.evaluation import USES, find_overflows
from ..costs.peaks import PHASES, STEPPING, UNAVOIDABLE_PEAKS
from ..dense.config import DenseConfig
from ..inputs.cluster import DEFAULT_RESERVED_SHARE, HBM, HOST, RESOURCES, Cluster
from ..inputs.problem import Problem
from ..inputs.tables import Feature, Table
from ..planning.core import Plan, evaluate_plan
from ..planning.validator import list_violations
from ..schemes.training import EXPLANATIONS
from .plan_file import StoredPlan, get_tower_settings

_MAX_LISTED_DIFFERENCES = 12


def _get_cluster_properties(cluster: Cluster) -> dict[str, Any]:
    return {name: getattr(cluster, name) for name in ("device", "world_size", "local_world_size", "pod_size")}


def _get_table_properties(table: Table, with_optimizer: bool) -> dict[str, Any]:
    kind: dict[str, Any] = {"sequence": table.is_sequence, "zch": table.zch is not None}
    if with_optimizer:
        kind["optimizer"] = table.settings.optimizer
    return {"rows": table.rows, "dim": table.dim, "dtype": table.dtype, **kind}


def _get_cost_properties(table: Table) -> dict[str, Any]:
    """Properties that change a plan's time and memory, which are recomputed, but not whether it can run."""
    settings = ("cache_algorithm", "cache_precision", "prefetch_pipeline", "output_dtype")
    zch = {"ZCH policy": table.zch.policy, "eviction_interval": table.zch.eviction_interval} if table.zch else {}
    kind = {"weighted": table.weighted, "frozen": table.frozen}
    return {**kind, **zch, **{name: getattr(table.settings, name) for name in settings}}


def _list_changes(planned: dict[str, Any], actual: dict[str, Any]) -> list[str]:
    return [f"{key} is {old} in the plan but {actual[key]} here" for key, old in planned.items() if old != actual[key]]


def _raise_on_differences(stored: StoredPlan, differences: list[str], *advice: str) -> None:
    if differences:
        more = (
            [f"and {len(differences) - _MAX_LISTED_DIFFERENCES:,} more"]
            if len(differences) > _MAX_LISTED_DIFFERENCES
            else []
        )
        lines = [f"{stored.origin} was not made for this job:", *differences[:_MAX_LISTED_DIFFERENCES], *more, *advice]
        raise InvalidInputError("\n  ".join(map(escape_controls, lines)))


def require_same_job(stored: StoredPlan, problem: Problem) -> None:
    def iter_differences() -> Iterator[str]:
        yield from _list_changes(
            _get_cluster_properties(stored.problem.cluster), _get_cluster_properties(problem.cluster)
        )
        matched = stored.match(table.key for table in problem.tables)
        if missing := [table.name for table in problem.tables if table.key not in matched]:
            yield f"The plan lacks the model's {format_truncated_list(missing)}"
        used = set(matched.values())
        if extra_names := [table.name for index, table in enumerate(stored.problem.tables) if index not in used]:
            yield f"The model lacks the plan's {format_truncated_list(extra_names)}"
        for table in (table for table in problem.tables if table.key in matched):
            pair = stored.problem.tables[matched[table.key]], table
            both_train = all(version.is_trained for version in pair)  # A frozen table has no optimizer to compare.
            if changes := _list_changes(*(_get_table_properties(version, both_train) for version in pair)):
                yield f"Table {table.name!r}: {'; '.join(changes)}"

    _raise_on_differences(stored, list(iter_differences()))


def complete_from_stored_plan(stored: StoredPlan, tower: DenseConfig | None, problem: Problem) -> Problem:
    """`problem` with the file's traffic for the tables that have none, and a note for each difference that only affects
    cost.
    """
    matched = stored.match(table.key for table in problem.tables)
    tables = []
    changed: dict[str, list[str]] = {}
    for table in problem.tables:
        planned = stored.problem.tables[matched[table.key]]
        features = planned.features if set(table.features) == {Feature()} else table.features
        tables.append(replace(table, features=features, miss_curve=table.miss_curve or planned.miss_curve))
        for change in _list_changes(_get_cost_properties(planned), _get_cost_properties(table)):
            changed.setdefault(change, []).append(table.name)
    batch = _list_changes({"batch_size": stored.problem.batch_size}, {"batch_size": problem.batch_size})
    notes = [*batch, *(f"{change}, for {format_truncated_list(names, 3)}" for change, names in changed.items())]
    if stored.tower and tower:
        notes += [
            f"the tower's {change}" for change in _list_changes(*map(get_tower_settings, (stored.tower.options, tower)))
        ]
    elif stored.tower:
        notes.append(f"it assumes a dense tower with {stored.tower}, and this planner has no dense=")
    assumptions = (escape_controls(f"{stored.origin} can still be used, although {note}.") for note in notes)
    return replace(problem, tables=tuple(tables), assumptions=tuple(assumptions))


def require_runnable(stored: StoredPlan, plan: Plan, hbm_bytes: int, default_reserved_fraction: float) -> None:
    """Raise if the job cannot run `plan`, the stored plan evaluated for that job.

    Violations that the stored plan already had are ignored. `default_reserved_fraction` of `hbm_bytes` was reserved by
    default, not by the user.
    """
    if job_violations := list(list_violations(plan.problem, plan.placements)):
        stored_violations = set(list_violations(stored.problem, stored.placements))
        _raise_on_differences(stored, [violation for violation in job_violations if violation not in stored_violations])
    plan.problem.require_frozen_tables_kept()
    changed = stored.find_new_training_changes(plan.problem).items()
    lines = [f"Table {name!r} would be trained differently. {EXPLANATIONS[change]}." for (_, name), change in changed]
    _raise_on_differences(
        stored,
        lines,
        "Use the sharders and settings that it was made for, plan again, or set allow_training_changes=True.",
    )
    _require_memory(stored, plan, hbm_bytes, default_reserved_fraction)


def require_fit_as_planned(stored: StoredPlan, plan: Plan) -> None:
    """Apply the memory check of `Planner.load` to the job that the file describes."""
    cluster = stored.problem.cluster
    hbm_bytes = cluster.hardware.hbm_bytes
    if cluster.hardware.name == cluster.device and hbm_bytes <= max(cluster.hbm_budget):
        # Hardware derived from a `Topology` may record the HBM that the reservation left, not the device's.
        hbm_bytes = int(hbm_bytes / (1 - DEFAULT_RESERVED_SHARE))
    _require_memory(stored, plan, hbm_bytes, 0.0)


def _require_memory(stored: StoredPlan, plan: Plan, hbm_bytes: int, default_reserved_fraction: float) -> None:
    used = plan.evaluation.rank_bytes.sum(0)
    capacities = list(plan.problem.cluster.get_capacities())
    if plan.find_overflows():
        # The plan's smaller reservation applies, reduced by any HBM that these devices lack.
        planned = stored.problem.cluster
        by_use = evaluate_plan(stored.problem, stored.placements).evaluation.rank_bytes[:, HBM]
        planned_use = by_use.sum(0)
        if not stored.writer.counts_current_buffers:  # The difference comes out of the reserve.
            uncounted = (planned_use - planned.hbm_budget).clip(0, by_use[USES.index("buffers")])
            capacities[HBM] = np.minimum(capacities[HBM] + uncounted, hbm_bytes)
        missing_hbm = max(0, planned.hardware.hbm_bytes - hbm_bytes)
        as_planned = np.maximum(planned.hbm_budget, planned_use) - missing_hbm
        capacities[HBM] = as_planned.clip(capacities[HBM], capacities[HBM] + default_reserved_fraction * hbm_bytes)
    _require_capacity(stored, used, capacities, STEPPING)
    # The other peaks come before a step's activations, so a stored plan may use the HBM that is set aside for those.
    with_reserve = np.minimum(plan.problem.cluster.get_budgets()[HBM] + DEFAULT_RESERVED_SHARE * hbm_bytes, hbm_bytes)
    capacities[HBM] = np.maximum(capacities[HBM], with_reserve)
    for phase in UNAVOIDABLE_PEAKS:
        _require_capacity(stored, plan.evaluation.phase_bytes[:, phase], capacities, phase)


def _require_capacity(stored: StoredPlan, used: np.ndarray, capacities: list[np.ndarray], phase: int) -> None:
    for resource, pool, excess in find_overflows(used, capacities):
        when = "" if phase == STEPPING else f" while {PHASES[phase]}"
        raise InfeasiblePlanError(
            f"{escape_controls(stored.origin)} does not fit this job: "
            f"{RESOURCES[resource]} is short by {format_bytes(excess)} "
            f"on {'host' if resource == HOST else 'rank'} {pool}{when}. Plan again for this cluster and batch size."
        )
