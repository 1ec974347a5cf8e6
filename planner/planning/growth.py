"""The same model with more rows or more traffic."""

import math
from collections.abc import Collection
from dataclasses import replace

from ..costs.skew import estimate_zipf_distinct
from ..costs.workload import Workload
from ..inputs.problem import Problem
from ..inputs.tables import Table


def scale_problem(
    problem: Problem, *, rows: float = 1, pooling: float = 1, bags: float = 1, only: Collection[int] | None = None
) -> Problem:
    """With every table's rows, ids per bag and bags per sample multiplied, or those of `only` some tables.

    A miss curve keeps its shape over the load factors. Its distinct ids change as they would under the assumed skew.
    """
    if rows == pooling == bags == 1:
        return problem
    workload = Workload(problem)
    before = estimate_zipf_distinct(workload.rows, workload.ids)
    more_distinct = estimate_zipf_distinct(workload.rows * rows, workload.ids * pooling * bags) / before

    def scale_table(table: Table, distinct: float) -> Table:
        unit = table.buckets or 1
        row_count = unit * math.ceil(round(table.rows * rows / unit, 6)) or unit
        curve = table.miss_curve
        return replace(
            table,
            rows=row_count,
            features=tuple(replace(f, pooling=f.pooling * pooling, poolings=f.poolings * bags) for f in table.features),
            zch=table.zch and replace(table.zch, slots=row_count),
            miss_curve=curve
            and replace(
                curve,
                distinct_ids=min(curve.distinct_ids * distinct, row_count),
                distinct_in_parts=tuple(count * distinct for count in curve.distinct_in_parts),
            ),
        )

    tables = (
        scale_table(table, distinct) if only is None or index in only else table
        for index, (table, distinct) in enumerate(zip(problem.tables, more_distinct.tolist()))
    )
    return replace(problem, tables=tuple(tables))
