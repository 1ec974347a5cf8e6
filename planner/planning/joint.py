"""Plans the tower and the tables together: what the tower leaves is the tables' budget."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..common.errors import InfeasiblePlanError
from ..common.formatting import format_bytes
from ..costs.model import COMPONENTS
from ..dense.budget import DensePlan
from ..dense.config import DenseError
from ..dense.estimator import DenseCostEstimator, TowerAlternative, TowerChoice, subtract_tower_memory
from ..dense.machine import DeviceRates
from ..dense.towers import Tower
from ..inputs.cluster import Cluster
from ..inputs.problem import Problem
from .core import Plan

# Compiling and offloading have costs that the model leaves out, so a plainer alternative wins a near tie.
_MIN_GAIN = 0.01

TablePlanner = Callable[..., Plan]  # (problem, explain=bool)


def plan_with_tower(
    problem: Problem, tower: Tower, plan_tables: TablePlanner, path: str | None = None, explain: bool = True
) -> Plan:
    """The tables' plan, with the tower's as its `dense`. The problem's budgets must still include the tower's part."""
    started = time.perf_counter()
    config = tower.config
    pricer = DenseCostEstimator(tower, problem.cluster, problem.batch_size, path)
    problem = replace(problem, assumptions=(*problem.assumptions, *_list_assumptions(tower, pricer.machine)))
    plans: dict[Cluster, Plan] = {}

    def attempt(dense: DensePlan, explain: bool) -> tuple[TowerAlternative, Plan]:
        table_cluster = subtract_tower_memory(problem.cluster, dense)
        if table_cluster not in plans:
            plans[table_cluster] = plan_tables(
                replace(problem, cluster=table_cluster, tower_step_ms=dense.step_ms), explain=explain
            )
        return _combine_with_tower(dense, plans[table_cluster], pricer.machine), plans[table_cluster]

    alternatives = []
    best = None
    candidates = list(pricer.iter_variants(config)) if config.choose else []
    for dense in candidates:
        try:
            alternative, plan = attempt(dense, explain=False)
        except InfeasiblePlanError:
            alternatives.append(TowerAlternative(dense))
            continue
        alternatives.append(alternative)
        if best is None or (alternative.step_ms or 0) < (best[0].step_ms or 0) * (1 - _MIN_GAIN):
            best = alternative, plan
    if best is None:
        leanest = min(candidates, key=lambda dense: dense.hbm) if candidates else pricer(config)
        try:
            best = attempt(leanest, explain)
        except InfeasiblePlanError as error:
            if not explain:
                raise
            raise InfeasiblePlanError(
                f"{error}\n{_suggest_tower_fix(leanest, pricer, attempt)}", error.proved
            ) from None
    choice = TowerChoice(best[0], tuple(alternatives), tower.tree, tower.basis)
    return replace(best[1], dense=choice, seconds=time.perf_counter() - started)


def _suggest_tower_fix(
    failed: DensePlan, pricer: DenseCostEstimator, attempt: Callable[[DensePlan, bool], object]
) -> str:
    """The fastest options for the tower that were verified to give a plan."""
    config = failed.setup.config
    takes = f"With remat={config.remat.mode}, the dense tower takes up to {format_bytes(failed.hbm)} on a rank."
    for strategy in dict.fromkeys([config.sharding.strategy, "fsdp"]):
        sharding = config.sharding.model_copy(update={"strategy": strategy})
        variants: list[DensePlan] = []
        with suppress(DenseError):
            variants += pricer.iter_variants(config.model_copy(update={"sharding": sharding}))
        for dense in sorted(variants, key=lambda dense: dense.step_ms):
            with suppress(InfeasiblePlanError):
                attempt(dense, False)
                new = dense.setup.config
                settings = {
                    "sharding.strategy": (config.sharding.strategy, strategy),
                    "remat": (config.remat.mode, new.remat.mode),
                    "module_granularity_threshold": (
                        config.module_granularity_threshold,
                        new.module_granularity_threshold,
                    ),
                }
                changes = " and ".join(
                    f"{name}={after}" for name, (before, after) in settings.items() if before != after
                )
                return f"{takes} It takes {format_bytes(dense.hbm)} with {changes or 'the preset'}, and then all fits."
    return f"{takes} No remat mode fits, with FSDP or without: try a smaller batch, more microbatches or more ranks."


def _combine_with_tower(dense: DensePlan, plan: Plan, machine: DeviceRates) -> TowerAlternative:
    """While the device runs the tower, the host launches the tables' kernels and the prefetch pipeline moves rows."""
    evaluation = plan.evaluation
    hidden_fetch_ms = 0.0
    if plan.model.hidden_share and plan.model.workload.get_prefetches(plan.placements).any():
        fetch_ms = evaluation.rank_ms[COMPONENTS.index("cache_fetch"), evaluation.rank_ms.sum(0).argmax()]
        hidden_fetch_ms = min(plan.model.hidden_share * float(fetch_ms), dense.step_ms)
    tables_ms = max(evaluation.device_and_link_ms - hidden_fetch_ms, plan.step_ms - dense.step_ms)
    # Fetches are hidden only while the tower's offloading leaves the host link free.
    offloading_ms = 2 * max(stage.link_bytes for stage in dense.stages) / machine.host_link
    contention_ms = np.clip(offloading_ms + hidden_fetch_ms - dense.step_ms, 0, min(hidden_fetch_ms, offloading_ms))
    return TowerAlternative(dense, tables_ms, float(contention_ms))


def _list_assumptions(tower: Tower, machine: DeviceRates) -> Iterator[str]:
    if tower.config.tflops is None:
        yield f"No tflops: the dense tower reaches {machine.tflops:.3g} TFLOP/s on each rank."
    if "optimizer" not in tower.config.model_fields_set:
        yield "No optimizer for the dense tower: there is room for Adam's state."
