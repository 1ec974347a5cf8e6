import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from torchrec.distributed.planner.shard_estimators import EmbeddingPerfEstimator, EmbeddingStorageEstimator

from shardwright.planner.inputs.hardware import PRESETS
from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.tables import Constraints, Feature, Table
from shardwright.planner.planning.core import plan_tables
from shardwright.planner.planning.limits import find_limits
from shardwright.planner.report import Report
from shardwright.planner.search import Effort
from shardwright.sharders import default_sharders
from tests.planner.cases import create_bags, create_model, create_planner, create_topology
from tests.planner.cli.conftest import TABLES, run  # noqa: F401
from tests.planner.dense.towers import TOWER_SIZES
from tests.planner.problems import DEVICE_BOUND_A100, GIB, create_cluster

plan_for = partial(plan_tables, effort=Effort(0.1))
TABLE_WISE = Constraints(("table_wise",))


def create_table(name, gib, pooling, constraints=TABLE_WISE):
    return Table(name, int(gib * GIB / 512), 128, (Feature(pooling),), constraints=constraints)


def create_problem(tables, *cluster, **options):
    return Problem(tuple(tables), create_cluster(*cluster, **options), 4096)


ON_HOST = replace(TABLE_WISE, compute_kernels=("fused_uvm",))
CASES = {
    "hbm": create_problem([create_table("a", 12, 20)], 1, 8 * GIB),
    "host_link": create_problem([create_table("a", 12, 20, ON_HOST)], 1, 8 * GIB),
    "host_cpu": Problem(
        (create_table("a", 1, 1),), replace(create_cluster(1, 8 * GIB), hardware=PRESETS["h100-80"]), 4096
    ),
    "network": create_problem([create_table(name, 1, 1) for name in "abcd"], 4, 8 * GIB, local=1),
    "memory_bandwidth": create_problem([create_table(name, 1, 200) for name in "ab"], 2, 8 * GIB),
    "table": create_problem([create_table("small", 0.1, 1), create_table("hot", 1, 20)], 4, 8 * GIB, local=2),
}


@pytest.mark.parametrize("resource", CASES)
def test_the_binding_resource_is_named(resource):
    problem = CASES[resource]
    limits = find_limits(problem, plan_for)
    assert limits.binding.resource == resource
    assert limits.binding.table == ("hot" if resource == "table" else None)
    report = Report.from_plan(plan_for(problem), limits)
    assert f"the step is {limits.binding.step_ms:.{3 if limits.binding.step_ms < 10 else 1}f} ms" in report.summary()
    assert json.loads(json.dumps(report.as_dict()))["limits"]["binding"]["resource"] == resource


def test_host_memory_is_named_where_it_helps_as_much_as_hbm():
    # The host has room for the busy table only, though the idle one would cost nothing there.
    idle = create_table("idle", 7.5, 0, replace(TABLE_WISE, compute_kernels=("fused", "fused_uvm")))
    problem = create_problem([create_table("busy", 3, 20), idle], 1, 8 * GIB, host=4 * GIB)
    report = Report.from_plan(plan_for(problem), find_limits(problem, plan_for))
    gains = {trial["resource"]: trial["gain"] for trial in report.as_dict()["limits"]["trials"]}
    assert gains["hbm"] > 0.5 and gains["host_memory"] == pytest.approx(gains["hbm"])
    assert "twice the host memory gains about as much" in " ".join(report.summary().split())


def test_a_gain_is_that_of_the_plan_for_the_larger_cluster():
    problem = CASES["hbm"]
    trials = {trial.resource: trial.step_ms for trial in find_limits(problem, plan_for).trials}
    assert trials["hbm"] == plan_for(replace(problem, cluster=create_cluster(1, 16 * GIB))).step_ms
    assert trials["host_memory"] == plan_for(problem).step_ms and "network" not in trials


def test_the_planner_finds_limits_only_when_asked():
    model = create_model(sparse=create_bags(a=(3 * 2**20, 128)))
    planner = create_planner(create_topology(1, hbm_cap=GIB), 4096, hardware=DEVICE_BOUND_A100)
    planner.plan(model, default_sharders())
    metrics = planner.find_limits(model, default_sharders()).as_dict()
    assert metrics["limits"]["binding"]["resource"] == "hbm"
    assert metrics["limits"]["step_ms"] == planner.report.as_dict()["summary"]["step_ms"]
    assert "limits" not in planner.report.as_dict() and "Limited by" not in str(planner.report)


def test_estimators_are_not_asked_about_speeds_that_they_cannot_see():
    cluster = create_topology(2)
    planner = create_planner(cluster, estimators=[EmbeddingPerfEstimator(cluster), EmbeddingStorageEstimator(cluster)])
    report = planner.find_limits(create_model(sparse=create_bags(a=(1000, 16))))
    assert {trial["resource"] for trial in report.as_dict()["limits"]["trials"]} == {"hbm", "host_memory"}
    assert "no single resource" in report.summary()


def test_a_slow_tower_is_named_and_not_taken_for_memory_bandwidth(run):  # noqa: F811
    Path("tower.json").write_text(json.dumps({"tables": TABLES, "dense_tower": TOWER_SIZES}))
    metrics = json.loads(run("plan tower.json world_size=2 --limits --json -").out)
    limits = metrics["limits"]
    total_ms = metrics["dense"]["step_ms"]
    assert limits["step_ms"] == total_ms and limits["binding"]["resource"] == "dense_tower"
    (faster,) = (trial["step_ms"] for trial in limits["trials"] if trial["resource"] == "memory_bandwidth")
    assert 0 < total_ms - faster < metrics["summary"]["step_ms"]
