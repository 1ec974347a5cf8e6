"""From a problem to a checked plan."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from ..common.errors import InfeasiblePlanError, InvalidInputError, PlanningError
from ..costs.caches import is_too_large
from ..costs.evaluation import Evaluation, evaluate_placements, find_overflows
from ..costs.factory import create_cost_model
from ..costs.model import CostModel
from ..dense.estimator import TowerChoice
from ..inputs.problem import Problem
from ..inputs.tables import Table
from ..schemes.scheme import Placement
from ..search import Effort, Packing
from .choices import SearchInput
from .diagnosis import explain_failure
from .fitting import NoFit, find_fit
from .replanning import Previous, apply_previous_plan, count_moved_bytes, replan
from .validator import find_mixed_outputs, list_shape_violations, list_violations

_MIXED = "ranks without such a table would send fp32 beside its output_dtype, which TorchRec's collectives cannot mix"


Costs = Callable[[Problem], CostModel]


class SimulatedCache(NamedTuple):
    """What replaying traffic through the caches gave for one table."""

    hit_rate: float
    fetched_bytes: float  # per step
    warm: bool  # if not, the traffic was too short to fill a cache, and the hit rate is too low


@dataclass(frozen=True)
class Plan:
    model: CostModel
    placements: tuple[Placement, ...]  # one per table of the problem
    evaluation: Evaluation
    bound_ms: float | None = None  # no choice among the candidates has a shorter step
    moved_bytes: int | None = None  # against the previous plan
    unmoved_tables: frozenset[int] = frozenset()  # the tables that keep their ranks from there
    seconds: float = 0.0
    simulated: Mapping[int, SimulatedCache] = field(default_factory=dict)  # by table
    dense: TowerChoice | None = None  # the tower that the budgets were left by
    reasons: tuple[str | None, ...] = ()  # per table, why the planner placed it so, if that was in an earlier run

    @property
    def problem(self) -> Problem:
        return self.model.problem

    @property
    def step_ms(self) -> float:
        return self.evaluation.step_ms

    def find_overflows(self) -> list[tuple[int, int, float]]:
        """At the job's peak, as FBGEMM really allocates: the resource, the pool and the excess."""
        return find_overflows(self.evaluation.phase_bytes, self.problem.cluster.get_budgets())


def plan_tables(
    problem: Problem,
    *,
    costs: Costs = create_cost_model,
    effort: Effort | None = None,
    previous: Previous | None = None,
    keep_data_parallel: bool = True,
    explain: bool = True,
) -> Plan:
    """Raises `InvalidInputError` or `InfeasiblePlanError`. Without `explain`, the latter comes at once, with no cause
    or remedies.
    """
    started = time.perf_counter()
    effort = effort or Effort()
    if not problem.tables:
        raise InvalidInputError("There are no tables to plan")
    problem.require_frozen_tables_kept()
    allowed = apply_previous_plan(problem, previous, keep_data_parallel) if previous else problem
    asked = apply_previous_plan(problem, previous, False) if previous and keep_data_parallel else None
    while True:
        model = costs(allowed)
        fit = find_fit(model, effort, partial(_create_placements, allowed, previous, effort))
        if isinstance(fit, NoFit):
            proved = fit.proved and not any(_MIXED in dict(t.support.excluded_types).values() for t in allowed.tables)
            raise InfeasiblePlanError(
                explain_failure(model, fit.choices, proved, asked) if explain else "No plan fits", proved
            )
        if not (mixed := find_mixed_outputs(allowed, fit.placements)):
            break
        allowed = _exclude_mixed_outputs(allowed, mixed)
    placements, evaluation, searched_ms, bound_ms = fit
    _validate_plan(model, placements, evaluation)
    moved = {
        index: count_moved_bytes(table, previous[table.key], placement)
        for index, (table, placement) in enumerate(zip(problem.tables, placements))
        if previous and table.key in previous
    }
    return Plan(
        model,
        placements,
        evaluation,
        # The search gives each table its own part of a cache. Where sharing does better, the bound falls with it.
        bound_ms=min(bound_ms * min(1, evaluation.step_ms / searched_ms), evaluation.step_ms) if bound_ms else 0.0,
        moved_bytes=sum(moved.values()) if previous else None,
        unmoved_tables=frozenset(index for index, size in moved.items() if not size),
        seconds=time.perf_counter() - started,
    )


def _create_placements(
    problem: Problem, previous: Previous | None, effort: Effort, choices: SearchInput, packing: Packing
) -> list[Placement]:
    return (
        replan(problem, choices, previous, packing, effort) if previous else choices.create_placements(problem, packing)
    )


def _exclude_mixed_outputs(problem: Problem, mixed: list[tuple[str, str]]) -> Problem:
    def exclude_mixed_types(table: Table) -> Table:
        reasons = {name: _MIXED for collection, name in mixed if collection == table.collection}
        return (
            replace(table, support=table.support.exclude_types(reasons))
            if table.settings.sends_narrow_outputs
            else table
        )

    return replace(problem, tables=tuple(map(exclude_mixed_types, problem.tables)))


def evaluate_plan(problem: Problem, placements: Sequence[Placement], costs: Costs = create_cost_model) -> Plan:
    """Price a plan made elsewhere. It need not fit, but its shards must match the tables and the cluster."""
    for table, placement in zip(problem.tables, placements, strict=True):
        for violation in list_shape_violations(table, placement, problem.cluster):
            raise InvalidInputError(f"Table {table.name!r}: {violation}")
    model = costs(problem)
    return Plan(model, tuple(placements), evaluate_placements(model, placements))


def _validate_plan(model: CostModel, placements: Sequence[Placement], evaluation: Evaluation) -> None:
    """Everything but memory, which `find_fit` has checked."""
    messages = [
        *list_violations(model.problem, placements),
        *(f"An LFU cache on rank {c.rank} is too large" for c in evaluation.caches if is_too_large(c, model.workload)),
    ]
    if messages:
        raise PlanningError("The plan that was found failed validation:\n  " + "\n  ".join(messages[:10]))
