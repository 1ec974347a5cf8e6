"""Curves, ranges and shares, against pricing the whole plan again."""

from dataclasses import replace

import numpy as np
import pytest

from shardwright.planner.inputs.cluster import HBM, HOST
from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.tables import Constraints, Feature, MissCurve, Table
from shardwright.planner.planning.core import evaluate_plan, plan_tables
from shardwright.planner.report import Report, hit_rates
from shardwright.planner.report.shares import compute_rank_shares
from shardwright.planner.search import Effort
from tests.planner.problems import GIB, create_cluster, draw_problem


def create_cached_table(name, rows, pooling, factor, sharding, **fields):
    constraints = Constraints((sharding,), ("fused_uvm_caching",), load_factor=factor)
    return Table(name, rows, 64, (Feature(pooling),), constraints=constraints, **fields)


def plan_competing_tables(sharding, world, **fields):
    tables = [
        create_cached_table("quiet", 10**5, 1, 0.3, sharding, **fields),
        create_cached_table("busy", 10**7, 40, 0.01, sharding),
    ]
    tables.append(create_cached_table("middling", 10**6 + 1, 5, 0.07, sharding))
    return plan_tables(
        Problem(tuple(tables), create_cluster(world, GIB), 512, allow_training_changes=True), effort=Effort(0)
    )


def compute_curves(plan):
    result = plan.evaluation
    return hit_rates.compute_hit_rate_curves(plan.problem, plan.placements, result.caches, result.load_factors)


@pytest.mark.parametrize(("sharding", "world_size"), [("table_wise", 1), ("row_wise", 3), ("column_wise", 2)])
def test_a_shared_curve_gives_the_rate_with_every_table_at_that_factor(sharding, world_size):
    plan = plan_competing_tables(sharding, world_size)
    for index, curve in compute_curves(plan).items():
        for factor, _, actual in zip(*curve):
            placements = [replace(placement, load_factor=max(factor, 1e-15)) for placement in plan.placements]
            expected = 1 - evaluate_plan(plan.problem, placements).evaluation.miss_rates[index]
            assert actual == pytest.approx(expected, abs=1e-4)


def evaluate_hit_rate(plan, index, factor):
    placements = list(plan.placements)
    placements[index] = replace(placements[index], load_factor=max(factor, 1e-15))
    return 1 - evaluate_plan(plan.problem, placements).evaluation.miss_rates[index]


@pytest.mark.parametrize(("sharding", "world"), [("table_wise", 1), ("row_wise", 3), ("column_wise", 2)])
def test_a_curve_gives_what_repricing_the_shared_cache_gives(sharding, world):
    plan = plan_competing_tables(sharding, world)
    assert any(len({index for index, _ in cache.members}) > 1 for cache in plan.evaluation.caches)
    for index, curve in compute_curves(plan).items():
        assert curve.hit_rates == pytest.approx(
            [evaluate_hit_rate(plan, index, f) for f in curve.load_factors], abs=1e-4
        )
    assert len(compute_curves(plan)) == 3


def test_a_table_with_no_factor_of_its_own_has_the_repriced_curve():
    plan = plan_competing_tables("table_wise", 1)
    first, *others = plan.problem.tables
    problem = replace(plan.problem, tables=(replace(first, constraints=Constraints()), *others))
    plan = evaluate_plan(problem, [replace(plan.placements[0], load_factor=None), *plan.placements[1:]])
    for index, curve in compute_curves(plan).items():
        assert curve.hit_rates == pytest.approx(
            [evaluate_hit_rate(plan, index, f) for f in curve.load_factors], abs=1e-4
        )


def test_curves_of_crowded_caches_stay_close_when_priced_at_few_sizes(monkeypatch):
    monkeypatch.setattr(hit_rates, "_MAX_SHARD_EVALUATIONS", 0)
    rng = np.random.default_rng(0)
    sizes = zip(np.exp(rng.uniform(9, 16, 60)).astype(int).tolist(), rng.uniform(1, 30, 60), rng.uniform(0.01, 0.2, 60))
    tables = tuple(create_cached_table(f"t{n}", *arguments, "table_wise") for n, arguments in enumerate(sizes))
    plan = plan_tables(Problem(tables, create_cluster(1, 64 * GIB), 512), effort=Effort(0))
    for index, curve in list(compute_curves(plan).items())[::6]:
        assert curve.hit_rates == pytest.approx(
            [evaluate_hit_rate(plan, index, f) for f in curve.load_factors], abs=0.005
        )


def test_a_range_is_the_shared_cache_priced_with_each_of_the_curves():
    rates = (1, 0.6, 0.3, 0.1), (1, 0.5, 0.2, 0.05), (1, 0.3, 0.1, 0)
    curve = MissCurve((0, 0.01, 0.1, 1), rates[0], 400)
    ranged = replace(curve, likely_miss_rates=rates[1], least_miss_rates=rates[2], range_cause="the log drifts")

    def report(curve):
        return Report.from_plan(plan_competing_tables("table_wise", 1, miss_curve=curve))

    expected = [
        report(replace(curve, miss_rates=miss_rates)).as_dict()["cached_tables"][0]["hit_rate"] for miss_rates in rates
    ]
    quiet, busy, _ = report(ranged).as_dict()["cached_tables"]
    assert expected[0] < expected[1] < expected[2] < 0.9  # A cache of its own would give more than 0.9.
    assert [quiet["hit_rate"], quiet["likely_hit_rate"]] == pytest.approx(expected[:2])
    assert quiet["hit_rate_range"] == pytest.approx(expected[::2]) and busy["hit_rate_range"] is None
    assert f"{expected[0]:.1%} to {expected[2]:.1%}  the log drifts" in report(ranged).summary()
    assert "Hit-rate ranges" not in str(report(curve))


@pytest.mark.parametrize("sharding", [None, "row_wise", "column_wise", "data_parallel"])
def test_the_tables_shares_add_up_to_each_ranks_memory(sharding):
    problem = draw_problem(1, 12, 3, hbm_share=20 if sharding else 0.3)
    tables = tuple(replace(table, constraints=Constraints(sharding and (sharding,))) for table in problem.tables)
    plan = plan_tables(replace(problem, tables=tables, allow_training_changes=True), effort=Effort(0))
    actual = np.zeros((2, 3))
    actual[0] += plan.model.workload.requester_buffer_bytes.sum()
    for index, (table, placed) in enumerate(zip(tables, plan.placements)):
        for share in compute_rank_shares(table, placed, plan.evaluation.table_bytes[..., index]):
            actual[:, share.first : share.last + 1] += [[share.hbm_bytes], [share.host_bytes]]
    assert actual == pytest.approx(plan.evaluation.rank_bytes.sum(0)[[HBM, HOST]], rel=2e-3)
