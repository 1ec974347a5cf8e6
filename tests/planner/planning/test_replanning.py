from dataclasses import replace

import numpy as np
import pytest

from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.tables import Constraints, Table
from shardwright.planner.inputs.tbe import TbeSettings
from shardwright.planner.planning.core import plan_tables
from shardwright.planner.planning.replanning import count_moved_bytes
from shardwright.planner.schemes.column_wise import COLUMN_WISE
from shardwright.planner.schemes.compute_kernels import DENSE, FUSED
from shardwright.planner.schemes.data_parallel import DATA_PARALLEL
from shardwright.planner.schemes.row_wise import ROW_WISE
from shardwright.planner.schemes.scheme import Placement
from shardwright.planner.schemes.table_wise import TABLE_WISE
from shardwright.planner.search import Effort
from tests.planner.problems import GIB, create_cluster, draw_problem, exclude_row_exchange

QUICK = Effort(0.2)


def map_placements(plan):
    return {table.key: placed for table, placed in zip(plan.problem.tables, plan.placements)}


def list_replicas(plan):
    return {key for key, placed in map_placements(plan).items() if placed.scheme == DATA_PARALLEL}


def test_moved_bytes_match_a_count_of_elements():
    table = Table("a", 10, 8)
    layouts = [
        Placement(TABLE_WISE, FUSED, (1,), (10,), (8,)),
        Placement(COLUMN_WISE, FUSED, (2, 1), (10,), (4, 4)),
        Placement(ROW_WISE, FUSED, (0, 1, 2), (4, 4, 2), (8,)),
        Placement(ROW_WISE, FUSED, (0, 1), (5, 5), (8,)),
        Placement(DATA_PARALLEL, "dense", (0, 1, 2), (10,), (8,)),
    ]

    def get_mask(placed):
        mask = np.zeros((3, 10, 8), bool)
        for rank, row, column, rows, width in placed.shards():
            mask[rank, row : row + rows, column : column + width] = True
        return mask

    for old in layouts:
        assert [count_moved_bytes(table, old, new) for new in layouts] == [
            4 * (get_mask(new) & ~get_mask(old)).sum() for new in layouts
        ]


@pytest.mark.parametrize(("tables", "hbm_share"), [(105, 3), (105, 0.7), (420, 0.5)])
def test_a_few_new_tables_move_little(tables, hbm_share):
    problem = draw_problem(5, tables, 8, hbm_share)
    old = plan_tables(replace(problem, tables=problem.tables[: tables * 20 // 21]))
    assert plan_tables(old.problem, previous=map_placements(old)).moved_bytes == 0
    new = plan_tables(problem, previous=map_placements(old))
    assert new.moved_bytes < 0.1 * sum(table.rows * table.dim * 4 for table in old.problem.tables)
    assert new.step_ms < 1.05 * plan_tables(problem).step_ms


@pytest.mark.parametrize("world", [4, 16])
def test_a_new_world_size_moves_less_than_a_fresh_plan_and_keeps_replicas(world):
    problem = exclude_row_exchange(draw_problem(6, 60, 8, 8, local=4, allow_training_changes=True))
    old = plan_tables(problem, effort=QUICK)
    problem = replace(old.problem, cluster=create_cluster(world, 8 * GIB, local=4))
    new = plan_tables(problem, previous=map_placements(old), effort=QUICK)
    unconstrained = plan_tables(problem, effort=QUICK)
    assert new.moved_bytes < sum(map(count_moved_bytes, problem.tables, old.placements, unconstrained.placements))
    assert list_replicas(new) == list_replicas(old) != set()


def test_a_column_wise_table_of_one_block_stays_on_its_rank():
    tables = tuple(Table(name, 10**6, 64) for name in "abcd")
    budgets = tuple(GIB + rank for rank in range(4))  # unequal, so that ranks cannot just be renamed
    problem = Problem(tables, replace(create_cluster(4, GIB), hbm_budget=budgets), 512)
    single_blocks = (Placement(COLUMN_WISE, FUSED, (rank,), (10**6,), (64,)) for rank in (2, 0, 3, 1))
    assert plan_tables(problem, previous={table.key: next(single_blocks) for table in tables}).moved_bytes == 0


def test_replicas_may_change_when_asked():
    problem = exclude_row_exchange(
        Problem((Table("tiny", 4, 64),), create_cluster(8, GIB), 8192, allow_training_changes=True)
    )
    previous = {("", "tiny"): Placement(TABLE_WISE, FUSED, (0,), (4,), (64,))}
    assert not list_replicas(plan_tables(problem, previous=previous))
    assert list_replicas(plan_tables(problem, previous=previous, keep_data_parallel=False))


@pytest.mark.parametrize(("before", "after"), [(8, 1), (8, 3), (1, 8)])
def test_row_wise_optimizer_state_keeps_its_shape(before, after):
    def count_blocks(plan):
        return [len(placed.widths) for placed in plan.placements]

    by_column = Constraints(("table_wise", "column_wise"))
    table = Table("a", 10**7, 256, settings=TbeSettings("exact_row_wise_adagrad"), constraints=by_column)
    old = plan_tables(
        Problem((table,), create_cluster(before, 40 * GIB), 8192, allow_training_changes=True), effort=QUICK
    )
    problem = replace(old.problem, cluster=create_cluster(after, 40 * GIB))
    assert count_blocks(plan_tables(problem, previous=map_placements(old), effort=QUICK)) == count_blocks(old)
    assert count_blocks(
        plan_tables(problem, previous=map_placements(old), keep_data_parallel=False, effort=QUICK)
    ) != count_blocks(old)


def test_a_constraint_wins_over_the_old_column_blocks():
    table = Table("a", 100, 8, settings=TbeSettings("exact_row_wise_adagrad"), constraints=Constraints(("row_wise",)))
    previous = {table.key: Placement(COLUMN_WISE, FUSED, (0, 1), (100,), (4, 4))}
    assert plan_tables(Problem((table,), create_cluster(2, GIB), 64), previous=previous).placements[0].widths == (8,)


def test_ranks_are_matched_to_the_old_ones(monkeypatch):
    monkeypatch.setattr("shardwright.planner.planning.replanning._SHARES_FREED", ())
    tables = tuple(Table(f"t{i}", 10**6, 64, constraints=Constraints(("table_wise",))) for i in range(4))
    previous = {
        table.key: Placement(TABLE_WISE, FUSED, (rank,), (10**6,), (64,)) for table, rank in zip(tables, (3, 2, 1, 0))
    }
    assert plan_tables(Problem(tables, create_cluster(4, GIB, local=2), 64), previous=previous).moved_bytes == 0


@pytest.mark.parametrize(
    ("limits", "together"),
    [(Constraints(ranks=(1,)), ()), (Constraints(compute_kernels=("fused",)), ()), (Constraints(), (("a", "b"),))],
)
def test_a_new_rule_wins_over_an_old_replica(limits, together):
    tables = Table("a", 4, 8, constraints=limits), Table("b", 4, 8)
    previous = {("", "a"): Placement(DATA_PARALLEL, DENSE, (0, 1), (4,), (8,))}
    assert not list_replicas(plan_tables(Problem(tables, create_cluster(2, GIB), 64, together), previous=previous))
