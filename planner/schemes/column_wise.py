"""Equal blocks of columns, each of which runs as a table of its own on any rank."""

from dataclasses import replace

from ..inputs.cluster import Cluster
from ..inputs.tables import Table
from .scheme import Scheme
from .table_wise import TABLE_WISE, TableWise

BLOCKS_PER_RANK = 2  # finer splits than this balance no better


class ColumnWise(TableWise):
    traits = replace(
        TableWise.traits,
        name="column_wise",
        purpose="split for balance",
        collections=("bags", "sequences"),
        splits_columns=True,
    )

    def select_widths(self, table: Table, runnable: list[int], cluster: Cluster, required_blocks: int) -> list[int]:
        max_span = self.get_max_span(cluster)
        max_blocks = max(BLOCKS_PER_RANK * max_span if max_span > 1 else 1, required_blocks)
        return [width for width in runnable if table.dim // width <= max_blocks] or runnable[:1]

    def list_simpler_equivalents(self, cluster: Cluster) -> list[Scheme]:
        return [TABLE_WISE]


COLUMN_WISE = ColumnWise()
