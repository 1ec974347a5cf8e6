"""Column blocks, each of them table-row-wise on a host or pod of its own."""

from dataclasses import replace

from ..inputs.cluster import Cluster
from ..inputs.tables import Table
from .scheme import ONLY_IF_NAMED, Scheme
from .table_row_wise import TABLE_ROW_WISE, TableRowWise
from .table_wise import TABLE_WISE


class Grid(TableRowWise):
    traits = replace(
        TableRowWise.traits, name="grid_shard", collections=("bags",), splits_columns=True, divides_means_late=False
    )

    def select_widths(self, table: Table, runnable: list[int], cluster: Cluster, required_blocks: int) -> list[int]:
        return [width for width in runnable if table.dim // width <= cluster.world_size // cluster.pod_ranks]

    def get_unsupported_reason(self, table: Table, cluster: Cluster) -> str | None:
        if not table.constraints.sharding_types:
            return ONLY_IF_NAMED
        if table.pooling_mode == "mean" and not table.support.capabilities.uses_runtime:
            return "TorchRec's grid sharding averages each row shard separately, which breaks mean pooling"
        return super().get_unsupported_reason(table, cluster)

    def list_simpler_equivalents(self, cluster: Cluster) -> list[Scheme]:
        return [TABLE_ROW_WISE, TABLE_WISE] if cluster.pod_ranks == 1 else [TABLE_ROW_WISE]


GRID = Grid()
