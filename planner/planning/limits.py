"""Finds what limits a plan, by planning again with twice as much of each resource."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ..common.errors import InfeasiblePlanError
from ..inputs.problem import Problem
from .core import Plan
from .growth import scale_problem

MIN_GAIN = 0.02  # a smaller one may be only the search's luck


class Trial(NamedTuple):
    resource: str
    step_ms: float
    table: str | None = None  # for the resource "table", which is tried with half of its rows and lookups


class Limits(NamedTuple):
    step_ms: float  # with nothing changed
    trials: tuple[Trial, ...]  # the fastest first

    @property
    def binding(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.step_ms < self.step_ms * (1 - MIN_GAIN)), None)


def find_limits(problem: Problem, plan_for: Callable[[Problem], Plan]) -> Limits:
    """Steps include the dense tower, if `plan_for` plans one. It must not hold tables to a previous plan."""
    plan = plan_for(problem)
    base = _get_total_step_ms(plan)

    def estimate_step_ms(changed: Problem, same_tower: bool = False) -> float:
        # The first plan still runs with more of anything, should the search find a worse one or none.
        try:
            new_plan = plan_for(changed)
        except InfeasiblePlanError:
            return base
        return min(
            base, base - _get_tables_ms(plan) + _get_tables_ms(new_plan) if same_tower else _get_total_step_ms(new_plan)
        )

    # A tower's assumed TFLOP/s follow the memory bandwidth, which would then be credited with its compute.
    trials = [
        Trial(name, estimate_step_ms(changed, name == "memory_bandwidth"))
        for name, changed in _list_doubled_resources(problem, plan)
    ]
    if plan.dense:
        trials.append(Trial("dense_tower", base - plan.dense.chosen.dense.step_ms / 2))
    if (index := _find_slowest_unsplit_table(plan)) is not None:
        halved = scale_problem(problem, rows=0.5, bags=0.5, only=[index])
        trials.append(Trial("table", estimate_step_ms(halved), problem.tables[index].name))
    return Limits(base, tuple(sorted(trials, key=lambda trial: trial.step_ms)))


def _get_tables_ms(plan: Plan) -> float:
    """What the tables add to the step of any tower."""
    return (plan.dense and plan.dense.chosen.tables_ms) or plan.step_ms


def _get_total_step_ms(plan: Plan) -> float:
    return (plan.dense and plan.dense.chosen.step_ms) or plan.step_ms


def _list_doubled_resources(problem: Problem, plan: Plan) -> Iterator[tuple[str, Problem]]:
    cluster = problem.cluster
    hardware = problem.cluster.hardware

    def scale_budget(budget: str) -> Problem:
        changes: dict[str, Any] = {budget: tuple(2 * size for size in getattr(cluster, budget))}
        return replace(problem, cluster=replace(cluster, **changes))

    def scale_bandwidth(bandwidth: str, **others: Any) -> Problem:
        changes: dict[str, Any] = {bandwidth: 2 * getattr(hardware, bandwidth), **others}
        return replace(problem, cluster=replace(cluster, hardware=replace(hardware, **changes)))

    on_gpu = cluster.device == "cuda"
    if on_gpu:
        yield "hbm", scale_budget("hbm_budget")
    yield "host_memory", scale_budget("host_budget")
    if not plan.model.prices_other_clusters:
        return
    if on_gpu and plan.evaluation.step_ms > plan.evaluation.device_and_link_ms:
        faster_host = replace(hardware, call_costs=hardware.get_call_costs().scale_host_times(0.5))
        yield "host_cpu", replace(problem, cluster=replace(cluster, hardware=faster_host))
    if on_gpu:
        row_times = {name: getattr(hardware, name) / 2 for name in ("least_host_row_ns", "host_translation_ns")}
        yield "host_link", scale_bandwidth("host_link_bandwidth", **row_times)
    if cluster.pod_ranks < cluster.world_size:
        yield "network", scale_bandwidth("inter_host_bandwidth")
    if cluster.pod_ranks > 1:
        yield "intra_host_links", scale_bandwidth("intra_host_bandwidth")
    if plan.model.follows_memory_bandwidth:
        yield "memory_bandwidth", scale_bandwidth("memory_bandwidth")


def _find_slowest_unsplit_table(plan: Plan) -> int | None:
    """The slowest of the tables that only some ranks hold. One that all ranks share makes none of them wait."""
    world_size = plan.problem.cluster.world_size
    partial = [index for index, placement in enumerate(plan.placements) if len(set(placement.ranks)) < world_size]
    if not (partial and plan.model.prices_other_clusters):
        return None
    return max(partial, key=lambda index: plan.evaluation.table_ms[index])
