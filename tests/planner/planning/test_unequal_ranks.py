"""Budgets are cut to fit a known plan. The planner must find one too, and not a much slower one."""

from dataclasses import replace

import numpy as np
import pytest

from shardwright.planner.common.errors import InfeasiblePlanError
from shardwright.planner.costs.caches import separate_caches
from shardwright.planner.costs.workload import Workload
from shardwright.planner.inputs.cluster import HBM, HOST
from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.tables import Constraints, Feature, Table
from shardwright.planner.inputs.tbe import TbeSettings
from shardwright.planner.inputs.zch import Zch, create_shardwright_runtime
from shardwright.planner.planning.candidates import enumerate_candidates
from shardwright.planner.planning.core import evaluate_plan, plan_tables
from shardwright.planner.planning.validator import list_violations
from shardwright.planner.search import Effort
from tests.planner.problems import GIB, create_cluster, exclude_row_exchange, use_torchrec_sharders


def with_budgets(problem, hbm, host=None):
    budgets = {"hbm_budget": hbm, "host_budget": problem.cluster.host_budget if host is None else host}
    rounded = {name: tuple(int(size) for size in np.ceil(sizes)) for name, sizes in budgets.items()}
    return replace(problem, cluster=replace(problem.cluster, **rounded))


def draw_table(rng, name):
    rows = int(np.exp(rng.uniform(1, 15))) + 8
    pooling = float(np.exp(rng.uniform(0, 3)))
    kind = rng.choice(["bags", "bags", "sequences", "zch"])
    return Table(
        name,
        rows,
        64 if kind == "sequences" else int(rng.choice([16, 64, 128])),
        (Feature(pooling),),
        dtype=str(rng.choice(["fp32", "fp16"])),
        collection=str(kind),
        pooling_mode="none" if kind == "sequences" else "sum",
        zch=Zch(rows, runtime=create_shardwright_runtime()) if kind == "zch" else None,
        settings=TbeSettings(optimizer=str(rng.choice(["exact_sgd", "adam", "exact_row_wise_adagrad"]))),
        constraints=Constraints(compute_kernels=[None, ("fused",), ("fused_uvm_caching",)][rng.integers(3)]),
    )


def draw_placements(rng, problem):
    """Any candidate for each table, on any ranks."""
    candidates = enumerate_candidates(problem, 12, finest=True)
    world = problem.cluster.world_size
    placements = []
    for index, table in enumerate(problem.tables):
        options = np.flatnonzero(candidates.table == index)
        options = options[candidates.scheme[options] == rng.choice(np.unique(candidates.scheme[options]))]
        chosen = rng.choice(options)
        span = int(candidates.span[chosen])
        blocks = int(candidates.blocks[chosen])
        reach = candidates.schemes[candidates.scheme[chosen]].get_max_span(problem.cluster)
        starts = rng.integers(world // reach) * reach + span * rng.choice(reach // span, blocks, replace=span == 1)
        ranks = tuple(int(start) + offset for start in starts for offset in range(span))
        placements.append(candidates.create_placement(chosen, table, problem.cluster, ranks))
    return separate_caches(Workload(problem), placements)


def create_reference_plan(seed, slack):
    """A problem whose budgets are `slack` above what a plan uses at its peak, and that plan."""
    rng = np.random.default_rng(seed)
    world, local = [(2, 2), (3, 3), (4, 2), (4, 4), (8, 4)][rng.integers(5)]
    tables = tuple(draw_table(rng, f"t{number}") for number in range(rng.integers(1, 6)))
    problem = Problem(tables, create_cluster(world, 80 * GIB, local), int(rng.choice([64, 4096])))
    problem = exclude_row_exchange(problem) if rng.random() < 0.5 else problem
    placements = draw_placements(rng, problem) if seed % 2 else plan_tables(problem, effort=Effort(0)).placements
    assert not list(list_violations(problem, placements))
    peaks = evaluate_plan(problem, placements).evaluation.phase_bytes.max(1) * (1 + slack)
    problem = with_budgets(problem, peaks[HBM], peaks[HOST])
    return problem, evaluate_plan(problem, placements)


@pytest.mark.parametrize("seed", [*range(24), 420])
def test_budgets_five_percent_above_a_known_plan_give_one_as_good(seed):
    problem, reference = create_reference_plan(seed, 0.05)
    plan = plan_tables(problem, explain=False)
    assert not plan.find_overflows()
    assert plan.step_ms <= 1.1 * reference.step_ms


@pytest.mark.parametrize("seed", range(100, 116))
def test_budgets_that_a_known_plan_fills_exactly_are_never_proved_too_small(seed):
    problem, reference = create_reference_plan(seed, 0)
    assert not reference.find_overflows()
    try:
        assert not plan_tables(problem, effort=Effort(0), explain=False).find_overflows()
    except InfeasiblePlanError as error:
        assert not error.proved


def test_a_short_row_shard_goes_on_the_small_rank():
    table = Table(
        "t", 5, 64, (Feature(5.65),), dtype="fp16", pooling_mode="none", settings=TbeSettings(optimizer="adam")
    )
    problem = with_budgets(Problem((table,), create_cluster(3, 0), 4096), [16_555_471, 16_555_471, 8_853_633])
    assert plan_tables(use_torchrec_sharders(problem)).placements[0].row_counts == (2, 2, 1)


def test_column_shards_follow_very_unequal_ranks():
    table = Table("t", 2**22, 64, constraints=Constraints(compute_kernels=("fused",)))  # 1 GiB
    problem = with_budgets(Problem((table,), create_cluster(2, 0), 64), [0.95 * GIB, 0.1 * GIB])
    assert plan_tables(problem).placements[0].ranks == (0,) * 15 + (1,)
