"""Column blocks that are all on one host."""

from dataclasses import replace

from ..inputs.cluster import Cluster
from .column_wise import COLUMN_WISE, ColumnWise
from .scheme import Scheme
from .table_wise import TABLE_WISE


class TableColumnWise(ColumnWise):
    traits = replace(ColumnWise.traits, name="table_column_wise", collections=("bags", "towers"))

    def get_max_span(self, cluster: Cluster) -> int:
        return cluster.local_world_size

    def list_simpler_equivalents(self, cluster: Cluster) -> list[Scheme]:
        return [COLUMN_WISE, TABLE_WISE]


TABLE_COLUMN_WISE = TableColumnWise()
