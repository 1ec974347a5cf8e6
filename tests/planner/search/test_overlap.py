"""Plans whose step is the longer of the host's time and the device's."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from shardwright.planner.costs.tbe_groups import count_tbes
from shardwright.planner.inputs.cluster import Cluster
from shardwright.planner.inputs.hardware import CallCosts
from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.tables import Constraints, Feature, Table
from shardwright.planner.planning.core import evaluate_plan, plan_tables
from shardwright.planner.report import Report
from shardwright.planner.schemes.compute_kernels import FUSED
from shardwright.planner.schemes.registry import SCHEMES
from shardwright.planner.schemes.scheme import Placement
from shardwright.planner.search import Effort
from tests.planner.costs.h100_runs import H100, WORKLOADS
from tests.planner.problems import GIB, draw_tables, use_torchrec_sharders

EFFORT = Effort(0.2)
# Each cost is a digit of its own, so that a total shows how often each was charged.
DIGIT_COSTS = CallCosts(*(10.0**power for power in range(9)))


def create_h100_cluster(world_size, local_world_size=None, hardware=H100):
    return Cluster.create_uniform(hardware, world_size, local_world_size or world_size, 64 * GIB, 256 * GIB)


def create_placement(table, sharding_type, ranks):
    scheme = SCHEMES[sharding_type]
    return Placement(scheme, FUSED, tuple(ranks), scheme.split_rows(table, len(ranks)), (table.dim,))


def test_host_time_follows_what_each_rank_calls():
    tables = Table("a", 100, 8), Table("b", 100, 8), Table("c", 100, 16), Table("d", 100, 8, collection="other")
    layouts = ("row_wise", (0, 1)), ("table_wise", (0,)), ("table_wise", (0,)), ("table_wise", (0,))
    placements = [create_placement(table, *layout) for table, layout in zip(tables, layouts)]
    problem = Problem(tables, create_h100_cluster(2, hardware=replace(H100, call_costs=DIGIT_COSTS)), 64)
    # From the right: the pipeline; TBEs; two collections, each routed; and four collectives for each.
    assert evaluate_plan(problem, placements).evaluation.rank_host_ms.tolist() == [8_2_2_3_1, 8_2_2_1_1]
    # One TBE and five collectives for each of the three pairs of collection and sharding type.
    torchrec_ms = evaluate_plan(use_torchrec_sharders(problem), placements).evaluation.rank_host_ms
    assert torchrec_ms.tolist() == [15_3_2_000_3_1, 15_3_2_000_1_1]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("local_world_size", [1, 3])
def test_small_cases_match_exhaustive_search(seed, local_world_size):
    constraints = Constraints(("table_wise", "row_exchange"), ("fused",))
    tables = draw_tables(np.random.default_rng(seed), 4, constraints=constraints)
    problem = Problem(tables, create_h100_cluster(3, local_world_size), 16_384)
    layouts = [("row_exchange", range(3)), *(("table_wise", (rank,)) for rank in range(3))]
    options = [[create_placement(table, *layout) for layout in layouts] for table in tables]
    options[0] = options[0][:2]  # The ranks are interchangeable.
    optimum_ms = min(evaluate_plan(problem, placements).step_ms for placements in product(*options))
    plan = plan_tables(problem)
    assert plan.bound_ms <= optimum_ms * 1.001
    assert plan.step_ms <= optimum_ms * 1.05


def test_a_host_bound_plan_gives_each_width_ranks_of_its_own():
    tables = tuple(Table(f"t{index}", 10**5, 16 * (1 + index % 4)) for index in range(24))
    plan = plan_tables(Problem(tables, create_h100_cluster(8), 1024), effort=EFFORT)
    assert count_tbes(tables, plan.placements, 8).max() == 1
    assert Report.from_plan(plan).as_dict()["summary"]["bound_by"] == "host"
    assert "the host: host " in Report.from_plan(plan).summary()


@pytest.mark.parametrize(("batch_size", "is_split"), [(1024, False), (131_072, True)])
def test_a_second_shard_width_is_used_only_where_it_shortens_the_step(batch_size, is_split):
    constraints = Constraints(("table_wise", "column_wise"), min_partition=16)
    tables = tuple(Table(f"t{index}", 10**6, 128, (Feature(20),), constraints=constraints) for index in range(9))
    plan = plan_tables(Problem(tables, create_h100_cluster(8), batch_size), effort=EFFORT)
    unsplit = [create_placement(table, "table_wise", (index % 8,)) for index, table in enumerate(tables)]
    widths = {placement.widths[0] for placement in plan.placements}
    assert (widths != {128}) == is_split
    assert plan.step_ms <= evaluate_plan(plan.problem, unsplit).step_ms * (0.7 if is_split else 1)


@pytest.mark.parametrize("name", ["criteo-128", "criteo-multi-hot", "histories"])
@pytest.mark.parametrize("local_world_size", [8, 1], ids=["nvlink", "network"])
def test_the_default_plan_is_no_slower_than_any_forced_one(name, local_world_size):
    def plan_with(sharding_types):
        tables = WORKLOADS[name].create_tables(8, constraints=Constraints(sharding_types))
        return plan_tables(
            Problem(tables, create_h100_cluster(8, local_world_size), WORKLOADS[name].batch_size), effort=EFFORT
        )

    default = plan_with(None)
    forced = [plan_with((sharding_type,)) for sharding_type in ("table_wise", "row_wise", "row_exchange")]
    assert default.step_ms <= min(plan.step_ms for plan in forced) * 1.005
    # Where the host binds them all, it still leaves a dense tower the most time on the device.
    assert default.evaluation.device_and_link_ms <= min(plan.evaluation.device_and_link_ms for plan in forced) * 1.05
