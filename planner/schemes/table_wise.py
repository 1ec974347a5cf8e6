"""The whole table on one rank."""

from ..inputs.cluster import Cluster
from ..inputs.tables import Table
from .block_scheme import BlockShardingScheme
from .compute_kernels import CACHED, FUSED, UVM
from .request_flows import BLOCK_REQUEST_FLOW
from .scheme import Scheme, SchemeTraits
from .torchrec_flows import TableWiseFlow


class TableWise(BlockShardingScheme):
    traits = SchemeTraits(
        name="table_wise",
        purpose="fits on one rank",
        collections=("bags", "sequences", "zch"),
        kernels=(FUSED, UVM, CACHED),
        splits_columns=False,
        saves_shards=True,
        needs_one_output_dtype=True,
        divides_means_late=False,
        sends_rows=False,
        optional=False,
        runtime_flow=BLOCK_REQUEST_FLOW,
        torchrec_flow=TableWiseFlow(),
    )

    def count_row_shards(self, cluster: Cluster) -> int:
        return 1

    def get_max_span(self, cluster: Cluster) -> int:
        return cluster.world_size

    def select_widths(self, table: Table, runnable: list[int], cluster: Cluster, required_blocks: int) -> list[int]:
        return [table.dim]

    def get_unsupported_reason(self, table: Table, cluster: Cluster) -> str | None:
        return None

    def list_simpler_equivalents(self, cluster: Cluster) -> list[Scheme]:
        return []


TABLE_WISE = TableWise()
