import re
from dataclasses import replace

import pytest

from shardwright.planner.common.errors import InfeasiblePlanError
from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.tables import Constraints, Feature, Table
from shardwright.planner.planning.core import plan_tables
from shardwright.planner.schemes.compute_kernels import CACHED
from shardwright.planner.search import Effort, strategy
from tests.planner.problems import GIB, MIB, create_cluster

ROWS_IN_A_GIB = GIB // (64 * 4)
IN_HBM = Constraints(("table_wise",), ("fused",))


def get_failure_message(problem):
    with pytest.raises(InfeasiblePlanError) as caught:
        plan_tables(problem)
    return str(caught.value)


def is_feasible(problem, **changes):
    try:
        return bool(plan_tables(replace(problem, **changes), effort=Effort(0), explain=False))
    except InfeasiblePlanError:
        return False


def create_gib_tables(*sizes, **fields):
    return tuple(Table(f"t{i}", int(size * ROWS_IN_A_GIB), 64, **fields) for i, size in enumerate(sizes))


def test_a_table_too_large_for_any_rank():
    message = get_failure_message(
        Problem(create_gib_tables(3, 0.1, constraints=IN_HBM), create_cluster(4, 2 * GIB), 64)
    )
    assert "(proved). Table 't0' does not fit even alone" in message
    assert "HBM is short by 1.0 GiB" in message
    assert "removing the sharding_types constraint of t0" in message
    assert "removing the compute_kernels constraint of t0" in message
    assert "ranks instead" not in message


def test_the_suggested_world_size_is_the_smallest_that_fits():
    problem = Problem(create_gib_tables(*[0.95] * 9, constraints=IN_HBM), create_cluster(2, GIB, local=2), 64)
    message = get_failure_message(problem)
    assert "HBM is short by 6.6 GiB" in message
    assert "10 ranks instead of 2" in message
    assert is_feasible(problem, cluster=create_cluster(10, GIB, local=2))
    assert not is_feasible(problem, cluster=create_cluster(8, GIB, local=2))


def test_both_memories_short_together():
    assert re.search(
        r"HBM and host memory together are short by 2\.\d GiB",
        get_failure_message(Problem(create_gib_tables(*[0.5] * 12), create_cluster(2, GIB, host=GIB), 64)),
    )


def test_a_lower_load_factor_is_suggested_and_works():
    problem = Problem(
        create_gib_tables(4, constraints=Constraints(None, (CACHED.name,), load_factor=0.9)), create_cluster(2, GIB), 64
    )
    factor = float(re.search(r"at most ([\d.]+) instead of 0.9", get_failure_message(problem))[1])
    assert 0.4 < factor < 0.5
    assert is_feasible(
        problem, tables=create_gib_tables(4, constraints=Constraints(None, (CACHED.name,), load_factor=factor))
    )


def test_a_smaller_batch_is_suggested_and_works():
    problem = Problem((Table("hot", 1000, 64, (Feature(500),)),), create_cluster(2, 20 * MIB), 8192)
    assert "a batch size of 512 instead of 8192" in get_failure_message(problem)
    assert is_feasible(problem, batch_size=512) and not is_feasible(problem, batch_size=1024)


def test_impossible_is_told_from_not_found(monkeypatch):
    problem = Problem(create_gib_tables(0.6, 0.6, 0.6, constraints=IN_HBM), create_cluster(2, GIB), 64)
    assert "(proved)" in get_failure_message(problem)
    monkeypatch.setattr(strategy, "_FALLBACK_VARIABLES", 0)
    assert "No plan was found, though one may exist" in get_failure_message(problem)


def test_a_placement_rule_is_blamed():
    message = get_failure_message(
        Problem(create_gib_tables(0.6, 0.6, constraints=IN_HBM), create_cluster(2, GIB), 64, together=(("t0", "t1"),))
    )
    assert "under the rules on t0, t1" in message
    assert "no longer keeping t0, t1 together" in message
