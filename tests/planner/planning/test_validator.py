from dataclasses import replace

import pytest

from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.tables import Constraints, Table
from shardwright.planner.planning.validator import list_violations
from shardwright.planner.schemes.compute_kernels import CACHED, DENSE, FUSED
from shardwright.planner.schemes.scheme import Placement
from shardwright.planner.schemes.table_column_wise import TABLE_COLUMN_WISE
from shardwright.planner.schemes.table_row_wise import TABLE_ROW_WISE
from shardwright.planner.schemes.table_wise import TABLE_WISE
from tests.planner.problems import GIB, create_cluster

UNSPLIT = Placement(TABLE_WISE, FUSED, (0,), (10,), (8,))
HALVES = Placement(TABLE_ROW_WISE, FUSED, (2, 3), (5, 5), (8,))
COLUMNS = Placement(TABLE_COLUMN_WISE, FUSED, (0, 1), (10,), (4, 4))


def validate(placed, limits=None, **rules):
    tables = (Table("a", 10, 8, constraints=limits or Constraints()), Table("b", 10, 8))
    return " ".join(list_violations(Problem(tables, create_cluster(4, GIB, local=2), 64, **rules), [placed, UNSPLIT]))


@pytest.mark.parametrize("placed", [UNSPLIT, HALVES, COLUMNS])
def test_sound_placements_pass(placed):
    assert validate(placed) == ""


@pytest.mark.parametrize(
    ("expected", "placed", "options"),
    [
        ("cover 9 x 8", replace(UNSPLIT, row_counts=(9,)), {}),
        ("exactly one shard", replace(HALVES, row_counts=(11, -1)), {}),
        ("cannot cut", replace(UNSPLIT, widths=(4, 4)), {}),
        ("do not match", replace(UNSPLIT, ranks=(4,)), {}),
        ("consecutive", replace(HALVES, ranks=(1, 2)), {}),
        ("as the sharder routes", replace(HALVES, row_counts=(3, 7)), {}),
        ("span hosts", replace(COLUMNS, ranks=(1, 2)), {}),
        ("multiple of 4", replace(COLUMNS, widths=(2, 6)), {}),
        ("does not offer", replace(UNSPLIT, kernel=DENSE), {}),
        ("explicit", replace(UNSPLIT, kernel=CACHED), {}),
        ("0.5 is required", replace(UNSPLIT, kernel=CACHED, load_factor=0.1), {"limits": Constraints(load_factor=0.5)}),
        ("sharding_types", UNSPLIT, {"limits": Constraints(("row_wise",))}),
        ("pinned", UNSPLIT, {"limits": Constraints(ranks=(1,))}),
        ("share a rank", UNSPLIT, {"apart": (("a", "b"),)}),
        ("not on one rank", COLUMNS, {"together": (("a", "b"),)}),
    ],
)
def test_each_fault_is_named(expected, placed, options):
    assert expected in validate(placed, **options)
