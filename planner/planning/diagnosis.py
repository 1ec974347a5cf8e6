"""Says why nothing fits, and which small changes give a plan."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..common.errors import InvalidInputError
from ..common.formatting import format_bytes, format_truncated_list
from ..costs.caches import separate_caches
from ..costs.evaluation import evaluate_placements, find_overflows
from ..costs.model import CostModel
from ..costs.peaks import PHASES, UNAVOIDABLE_PEAKS
from ..inputs.cluster import HOST, MAX_RANKS, RESOURCES
from ..inputs.problem import Problem
from ..inputs.tables import Constraints, Table
from ..schemes.compute_kernels import LOAD_FACTORS
from ..search import Effort, SearchSpace, search
from ..search.relaxation import solve_pooled
from .choices import SearchInput, create_search_input

_MAX_BLAMED_TABLES = 3  # tables whose constraints are tried one at a time
_CONSTRAINT_LABELS = {
    "sharding_types": "sharding_types",
    "compute_kernels": "compute_kernels",
    "min_partition": "min_partition",
    "load_factor": "cache load factor",
    "ranks": "pin",
}


def explain_failure(model: CostModel, choices: SearchInput, proved: bool, asked: Problem | None) -> str:
    """`asked` is the problem before a previous plan's data-parallel tables were imposed on it."""
    cause, conflicting_tables = _find_cause(model.problem, choices)
    cause += _describe_peak_overflow(model, choices)
    conclusion = "No plan exists (proved)." if proved else "No plan was found, though one may exist."
    fixes = list(_suggest_fixes(model, conflicting_tables, asked))
    advice = "Each of these changes was tried and gives a plan:" if fixes else "No single change that was tried helps."
    return "\n".join([f"{conclusion} {cause}", advice, *(f"  - {fix}" for fix in fixes)])


def _describe_peak_overflow(model: CostModel, choices: SearchInput) -> str:
    """Names the phase, if there is a plan that only the job's peak rules out."""
    packing = search(choices.stepping, Effort(0), use_mip_fallback=False).packing if model.modelled_kernels else None
    if packing is None:
        return ""
    used = evaluate_placements(
        model, separate_caches(model.workload, choices.create_placements(model.problem, packing))
    ).phase_bytes
    for phase in UNAVOIDABLE_PEAKS:
        for resource, _, _ in find_overflows(used[:, phase], model.capacities):
            return f" The steps alone would fit, but {RESOURCES[resource]} runs out while {PHASES[phase]}."
    return ""


def _find_cause(problem: Problem, choices: SearchInput) -> tuple[str, list[int]]:
    """Returns the cause as a sentence, and the tables that contribute most to it."""
    space = choices.space.keep(choices.space.is_placeable())
    infeasible_tables = np.flatnonzero(np.diff(space.starts) == 0).tolist()
    if infeasible_tables:
        lines = [_explain_infeasible_table(problem, choices, index) for index in infeasible_tables[:_MAX_BLAMED_TABLES]]
        more = (
            [f"And {len(infeasible_tables) - _MAX_BLAMED_TABLES} more tables."]
            if len(infeasible_tables) > _MAX_BLAMED_TABLES
            else []
        )
        return " ".join(lines + more), infeasible_tables

    # Choosing the least of one resource may overdraw another, so try each alone before blaming both.
    min_bytes = space.compute_table_min(space.total_use)
    for needs, total, resource in zip(min_bytes, space.pooled_capacity, choices.resources):
        if needs.sum() > total:
            shortage = f"{RESOURCES[resource]} is short by {format_bytes(needs.sum() - total)}"
            need = (
                f"the tables need at least {format_bytes(needs.sum())} and the ranks have {format_bytes(total)} for "
                "them"
            )
            return f"{shortage}: {need}. {_describe_largest_tables(problem, needs)}", np.argsort(
                -needs, kind="stable"
            ).tolist()
    needs = space.compute_table_min(space.total_use.sum(0))
    conflicting_tables = np.argsort(-needs, kind="stable").tolist()
    total = space.pooled_capacity.sum()
    names = " and ".join(RESOURCES[resource] for resource in choices.resources)
    if solve_pooled(space) is None:
        shortage = f"{names} together are short by {format_bytes(_compute_joint_shortage(space))}"
    else:
        ruled = sorted({*space.limits, *space.groups_by_table}, key=lambda index: -needs[index])
        conflicting_tables = ruled + conflicting_tables
        shortage = f"The tables need at least {format_bytes(needs.sum())} of the {format_bytes(total)} of {names}, but "
        shortage += "their shards do not pack onto the ranks"
        shortage += (
            f" under the rules on {format_truncated_list(problem.tables[i].name for i in ruled)}" if ruled else ""
        )
    return f"{shortage}. {_describe_largest_tables(problem, needs)}", conflicting_tables


def _compute_joint_shortage(space: SearchSpace) -> float:
    """The least growth of all resources alike that lets the pooled tables fit."""
    low = 1.0
    high = 1.0 + len(space.capacity)
    for _ in range(12):
        middle = (low + high) / 2
        grown = replace(space, capacity=tuple(pools * middle for pools in space.capacity))
        low, high = (low, middle) if solve_pooled(grown) else (middle, high)
    return float((high - 1) * space.pooled_capacity.sum())


def _explain_infeasible_table(problem: Problem, choices: SearchInput, index: int) -> str:
    table = problem.tables[index]
    space = choices.space.keep(choices.space.table == index)
    limits = (
        f" under its {', '.join(_CONSTRAINT_LABELS[name] for name in _list_constraint_names(table))}"
        if _list_constraint_names(table)
        else ""
    )
    if not len(space.table):
        return f"Table {table.name!r} needs a larger LFU cache than FBGEMM allows{limits}."
    unlimited = replace(space, capacity=tuple(pools + np.inf for pools in space.capacity))
    space = space.keep(unlimited.is_placeable())
    if not len(space.table):
        return f"Table {table.name!r} has no sharding that follows its placement rules{limits}."
    excess = np.array(list(space.compute_excess_bytes()))
    nearest = excess.clip(0).sum(0).argmin()
    row = int(excess[:, nearest].argmax())
    resource = choices.resources[row]
    return (
        f"Table {table.name!r} does not fit even alone{limits}: at best, {RESOURCES[resource]} is short by "
        f"{format_bytes(excess[row, nearest])}{' (pooled per host)' if resource == HOST else ''}."
    )


def _describe_largest_tables(problem: Problem, needs: np.ndarray) -> str:
    def describe(index: int) -> str:
        table = problem.tables[index]
        limits = "".join(f", with its {_CONSTRAINT_LABELS[name]}" for name in _list_constraint_names(table)[:2])
        return f"{table.name} ({format_bytes(needs[index])}{limits})"

    return f"Largest: {format_truncated_list(map(describe, np.argsort(-needs, kind='stable')[:_MAX_BLAMED_TABLES]))}."


def _list_constraint_names(table: Table) -> list[str]:
    return [name for name in _CONSTRAINT_LABELS if getattr(table.constraints, name) is not None]


def _suggest_fixes(model: CostModel, conflicting_tables: list[int], asked: Problem | None) -> Iterator[str]:
    problem = model.problem
    cluster = model.problem.cluster

    def is_feasible(**changes: object) -> bool:
        try:
            changed = type(model)(replace(problem, **changes), model.estimator)  # type: ignore[arg-type]
            return search(create_search_input(changed).space, Effort(0)).packing is not None
        except InvalidInputError:
            return False

    def add_hosts(steps: int) -> dict[str, object]:
        added = steps * cluster.pod_ranks
        budgets = {name: getattr(cluster, name) for name in ("hbm_budget", "host_budget", "ssd_budget")}
        return {"cluster": replace(cluster, **{name: old + (min(old),) * added for name, old in budgets.items()})}

    if asked and is_feasible(tables=asked.tables, previous_layouts=asked.previous_layouts):
        yield "keep_data_parallel=False, which changes checkpoint keys or shapes"
    if not problem.allow_training_changes and is_feasible(allow_training_changes=True):
        yield "allow_training_changes=True, which also uses layouts that change what is learned"
    if model.prices_other_clusters:
        max_steps = (min(MAX_RANKS, 64 * cluster.world_size) - cluster.world_size) // cluster.pod_ranks
        if steps := _find_min_feasible(lambda steps: is_feasible(**add_hosts(steps)), max_steps):
            yield f"{cluster.world_size + steps * cluster.pod_ranks} ranks instead of {cluster.world_size}"
    if halvings := _find_min_feasible(
        lambda n: is_feasible(batch_size=problem.batch_size >> n), int(np.log2(problem.batch_size)), True
    ):
        yield f"a batch size of {problem.batch_size >> halvings} instead of {problem.batch_size}"

    highest = max(table.load_factor or 0 for table in problem.tables)
    lower = LOAD_FACTORS[highest > LOAD_FACTORS][::-1].tolist()
    if steps := _find_min_feasible(
        lambda n: is_feasible(tables=tuple(_limit_load_factor(t, lower[n - 1]) for t in problem.tables)),
        len(lower),
        True,
    ):
        yield f"cache load factors of at most {lower[steps - 1]} instead of {highest}"

    constrained = [
        index for index in dict.fromkeys(conflicting_tables) if _list_constraint_names(problem.tables[index])
    ]
    for name, label in _CONSTRAINT_LABELS.items():
        blamed = [index for index in constrained if name in _list_constraint_names(problem.tables[index])]
        all_constrained = [index for index, table in enumerate(problem.tables) if name in _list_constraint_names(table)]
        for relaxed in [[index] for index in blamed[:_MAX_BLAMED_TABLES]] + (
            [all_constrained] if len(all_constrained) > 1 else []
        ):
            tables = list(problem.tables)
            for index in relaxed:
                tables[index] = replace(tables[index], constraints=replace(tables[index].constraints, **{name: None}))
            if is_feasible(tables=tuple(tables)):
                yield (
                    f"removing the {label} constraint of "
                    f"{format_truncated_list(tables[index].name for index in relaxed)}"
                )
                break
    for rule in ("together", "apart"):
        groups = getattr(problem, rule)
        for group in groups[:_MAX_BLAMED_TABLES]:
            if is_feasible(**{rule: tuple(other for other in groups if other is not group)}):
                yield f"no longer keeping {format_truncated_list(group)} {rule}"


def _limit_load_factor(table: Table, factor: float) -> Table:
    if (table.load_factor or 0) <= factor:
        return table
    constraints: Constraints = replace(table.constraints, load_factor=factor)
    return replace(table, constraints=constraints)


def _find_min_feasible(works: Callable[[int], bool], maximum: int, try_maximum_first: bool = False) -> int:
    """The least of 1 to `most` that works, by doubling and bisection; 0 if none does."""
    low = 0
    high = maximum if try_maximum_first else min(1, maximum)
    while high > low and not works(high):
        low = high
        high = min(2 * high, maximum)
    if high <= low:
        return 0
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if works(middle) else (middle, high)
    return high
