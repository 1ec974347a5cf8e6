import os
import subprocess
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from shardwright.planner.common.errors import InfeasiblePlanError
from shardwright.planner.costs.evaluation import COMPONENTS
from shardwright.planner.costs.factory import create_cost_model
from shardwright.planner.inputs.cluster import HBM
from shardwright.planner.inputs.hardware import PRESETS, CallCosts
from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.tables import Constraints, Feature, Table
from shardwright.planner.planning.choices import create_search_input
from shardwright.planner.planning.core import evaluate_plan, plan_tables
from shardwright.planner.search import CostGroupSearch, Effort, search
from shardwright.planner.search.exact import solve_exactly
from shardwright.planner.search.relaxation import compute_fixed_cost_bound, compute_longest_shard_bound, relax
from shardwright.planner.search.strategy import OPTIMALITY_GAP_TOLERANCE
from tests.planner.problems import (
    GIB,
    TORCHREC_SUPPORT,
    create_cluster,
    draw_problem,
    draw_tables,
    exclude_row_exchange,
    use_torchrec_sharders,
)
from tests.planner.search.exhaustive import draw_small_problem, find_best_step_ms, get_savings_ms

QUICK = Effort(0.05)


@pytest.mark.parametrize("seed", range(24))
def test_small_cases_match_exhaustive_search(seed):
    problem = draw_small_problem(seed)
    space = create_search_input(create_cost_model(problem)).space
    optimum = find_best_step_ms(space)
    if optimum == np.inf:
        with pytest.raises(InfeasiblePlanError) as failure:
            plan_tables(problem, explain=False)
        assert failure.value.proved
        return
    packing, bound_ms = search(space, Effort())
    assert max(bound_ms, compute_longest_shard_bound(space)) <= optimum * (1 + 1e-6)
    assert optimum * (1 - 1e-9) <= packing.step_ms <= optimum * 1.01
    exact = solve_exactly(space.keep(space.is_placeable()), optimum, 10_000).packing
    assert exact.step_ms == pytest.approx(optimum, rel=0.004)


def use_calibrated_hardware(problem):
    hardware = replace(PRESETS["cpu"], device="cuda", call_costs=CallCosts(tbe_device_ms=0.1))
    return replace(problem, cluster=replace(problem.cluster, hardware=hardware))


@pytest.mark.parametrize("seed", range(12))
def test_ranks_in_lockstep_come_near_exhaustive_search(seed):
    problem = use_calibrated_hardware(draw_small_problem(seed))
    choices = create_search_input(create_cost_model(problem))
    optimum = find_best_step_ms(choices.space, choices.link_ms, choices.cost_groups.savings_ms)
    packing, bound_ms = choices.search(Effort())
    if packing is None:
        assert optimum == np.inf
        return
    sent = choices.link_ms[packing.space.source[packing.choice]] @ packing.counts
    step = (packing.ms - sent).max() + sent.max() + packing.step_ms - packing.peak_ms
    step -= get_savings_ms(choices.cost_groups.savings_ms, packing.cost_groups)
    optimum = optimum + choices.cost_groups.fixed_ms
    step = step + choices.cost_groups.fixed_ms
    assert bound_ms * (1 - 1e-6) <= optimum <= step * (1 + 1e-9) <= optimum * 1.05


def test_on_measured_hardware_computing_and_sending_are_each_balanced():
    problem = use_calibrated_hardware(draw_problem(2, 40, 8, hbm_share=3))
    choices = create_search_input(create_cost_model(problem))
    by_sum = evaluate_plan(problem, choices.create_placements(problem, search(choices.space, QUICK).packing))
    plan = plan_tables(problem, effort=Effort(0.3))
    assert plan.bound_ms <= plan.step_ms < 0.95 * by_sum.step_ms
    assert np.ptp(plan.evaluation.rank_ms[COMPONENTS.index("output_dist")]) == 0


def test_a_replan_on_measured_hardware_is_judged_in_lockstep_too():
    old = plan_tables(use_calibrated_hardware(draw_problem(3, 40, 8, hbm_share=9)), effort=Effort(0.3))
    problem = use_calibrated_hardware(
        replace(old.problem, cluster=create_cluster(16, old.problem.cluster.hbm_budget[0]))
    )
    previous = {table.key: placed for table, placed in zip(problem.tables, old.placements)}
    new = plan_tables(problem, effort=Effort(0.3), previous=previous, keep_data_parallel=False)
    assert new.step_ms < 1.05 * plan_tables(problem, effort=Effort(0.3)).step_ms


@pytest.mark.parametrize(("tables", "world", "hbm_share"), [(60, 4, 3), (300, 16, 0.6), (500, 8, 0.3)])
def test_larger_cases_come_near_their_bound(tables, world, hbm_share):
    plan = plan_tables(draw_problem(tables, tables, world, hbm_share, local=4))
    assert plan.bound_ms <= plan.step_ms <= 1.08 * plan.bound_ms


def test_the_bound_knows_that_a_slow_table_shares_its_rank_with_the_split_ones():
    rows = Constraints(("table_wise", "row_wise"), ("fused",))
    shapes = [(8, 3000), (256, 60), *[(16, 1)] * 8]  # Only the first gains by row shards.
    tables = tuple(Table(f"t{n}", 10**6, dim, (Feature(ids),), constraints=rows) for n, (dim, ids) in enumerate(shapes))
    space = create_search_input(
        create_cost_model(use_torchrec_sharders(Problem(tables, create_cluster(8, 4 * GIB), 4096)))
    ).space
    optimum = solve_exactly(space, 1, 10_000).packing.step_ms
    assert compute_longest_shard_bound(space) == pytest.approx(optimum)
    assert compute_fixed_cost_bound(space, relax(space))[0] < 0.98 * optimum


def test_the_search_minimises_what_the_report_shows():
    problem = draw_problem(4, 30, 8, hbm_share=3, local=4)
    choices = create_search_input(create_cost_model(problem))
    assert plan_tables(problem, effort=QUICK).step_ms == pytest.approx(choices.step_ms(choices.search(QUICK).packing))


def test_under_torchrecs_sharders_every_rank_joins_the_outputs_of_its_own_batch():
    pinned = Constraints(("table_wise",), ranks=(0,))
    tables = tuple(Table(f"t{dim}", 1000, dim, constraints=pinned, support=TORCHREC_SUPPORT) for dim in (8, 256))

    def estimate_rank_ms(join_ns):
        cluster = create_cluster(4, GIB)
        cluster = replace(cluster, hardware=replace(cluster.hardware, join_ns=join_ns))
        return plan_tables(Problem(tables, cluster, 1000)).evaluation.rank_ms.sum(0)

    assert estimate_rank_ms(1) - estimate_rank_ms(0) == pytest.approx([1000 * (8 + 256) / 1e6] * 4)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("join_ns", [0.02, 0.5])
def test_the_join_is_avoided_where_that_pays(seed, join_ns):
    problem = use_torchrec_sharders(draw_small_problem(seed))
    hardware = replace(problem.cluster.hardware, join_ns=join_ns)
    choices = create_search_input(
        create_cost_model(replace(problem, cluster=replace(problem.cluster, hardware=hardware)))
    )
    optimum, (packing, bound_ms) = (
        find_best_step_ms(choices.space, savings=choices.cost_groups.savings_ms),
        choices.search(Effort()),
    )
    step = packing.step_ms - get_savings_ms(choices.cost_groups.savings_ms, packing.cost_groups) if packing else np.inf
    optimum = optimum + choices.cost_groups.fixed_ms
    step = step + choices.cost_groups.fixed_ms
    assert bound_ms * (1 - 1e-6) <= optimum <= step * (1 + 1e-9) <= optimum * 1.01


@pytest.mark.parametrize(("seed", "tables", "world"), [(0, 26, 64), (1, 26, 8), (2, 12, 16), (3, 60, 32), (4, 9, 4)])
@pytest.mark.parametrize("measured", [False, True])
def test_offering_replicas_or_row_exchange_never_gives_a_slower_plan(seed, tables, world, measured):
    problem = Problem(draw_tables(np.random.default_rng(seed), tables), create_cluster(world, 2 * GIB, local=4), 2048)
    problem = use_calibrated_hardware(problem) if measured else problem

    def step_ms(replicas, exchange):
        variant = replace(problem if exchange else exclude_row_exchange(problem), allow_training_changes=replicas)
        choices = create_search_input(create_cost_model(variant))
        return choices.step_ms(choices.search(QUICK).packing)

    neither, exchange, replicas, both = (step_ms(*flags) for flags in product([False, True], repeat=2))
    assert max(exchange, replicas) <= neither
    assert both <= min(exchange, replicas) * (1 + OPTIMALITY_GAP_TOLERANCE)


def test_many_tables_that_gain_a_few_percent_from_replicas_get_one_search_at_full_effort():
    tables = tuple(Table(f"t{n}", 10**6 if n >= 16 else 4, 64) for n in range(160))
    problem = exclude_row_exchange(Problem(tables, create_cluster(8, 40 * GIB), 8192, allow_training_changes=True))
    choices = create_search_input(create_cost_model(problem))
    efforts = []

    def record_effort(space, effort, *rest):
        efforts.append(effort)
        return search(space, effort, *rest)

    CostGroupSearch(choices.cost_groups, record_effort, lambda packing: packing.step_ms).run(choices.space, QUICK, None)
    assert efforts == [QUICK]


def test_equally_fast_plans_have_few_shards_and_even_memory():
    hot = Table("hot", 10**7, 4, (Feature(2000),), constraints=Constraints(("table_wise",)))
    cold = [Table(f"cold{i}", 10**6, 128, constraints=Constraints(("table_wise", "column_wise"))) for i in range(14)]
    plan = plan_tables(Problem((hot, *cold), create_cluster(8, 40 * GIB), 512))
    assert all(len(placed.ranks) == 1 for placed in plan.placements)
    assert plan.evaluation.rank_bytes[:, HBM].sum(0).max() < 1.1 * 2 * 10**6 * 128 * 4


def test_no_table_is_offloaded_beside_free_hbm():
    plan = plan_tables(draw_problem(3, 40, 8, hbm_share=4), effort=QUICK)
    assert {placed.kernel.name for placed in plan.placements} <= {"fused", "dense"}


def test_pins_and_groups_hold_on_a_larger_case():
    together = (("t0", "t1", "t2"), ("t2", "t3"))
    apart = (tuple(f"t{i}" for i in range(3, 11)),)
    problem = draw_problem(1, 80, 8, 2, local=4, together=together, apart=apart)
    pinned = tuple(replace(table, constraints=Constraints(ranks=(6, 7))) for table in problem.tables[-5:])
    placements = plan_tables(replace(problem, tables=problem.tables[:-5] + pinned), effort=QUICK).placements
    assert len({rank for placed in placements[:4] for rank in placed.ranks}) == 1
    assert sorted(rank for placed in placements[3:11] for rank in set(placed.ranks)) == list(range(8))
    assert {rank for placed in placements[-5:] for rank in placed.ranks} <= {6, 7}


def test_the_plan_does_not_depend_on_hash_seed_or_threads():
    script = (
        "from tests.planner.problems import draw_problem; from shardwright.planner.planning.core import plan_tables\n"
        "for count in (5, 60): print(plan_tables(draw_problem(2, count, 4, 0.7, apart=(('t0', 't1'),))).placements)"
    )
    printed = {
        subprocess.run(
            [sys.executable, "-c", script],
            env={**os.environ, "PYTHONHASHSEED": number, "OMP_NUM_THREADS": number},
            capture_output=True,
            check=True,
        ).stdout
        for number in ("1", "2")
    }
    assert len(printed) == 1
    assert b"fused_uvm_caching" in printed.pop()
