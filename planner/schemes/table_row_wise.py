"""One range of rows on each rank of one host, or of one pod."""

from dataclasses import replace

from ..inputs.cluster import Cluster
from .row_wise import ROW_WISE, RowWise
from .scheme import Scheme
from .torchrec_flows import TableRowWiseFlow


class TableRowWise(RowWise):
    traits = replace(
        RowWise.traits, name="table_row_wise", collections=("bags", "towers"), torchrec_flow=TableRowWiseFlow()
    )

    def count_row_shards(self, cluster: Cluster) -> int:
        return cluster.pod_ranks

    def list_simpler_equivalents(self, cluster: Cluster) -> list[Scheme]:
        equivalents = super().list_simpler_equivalents(cluster)
        return [*equivalents, ROW_WISE] if cluster.pod_ranks == cluster.world_size else equivalents


TABLE_ROW_WISE = TableRowWise()
