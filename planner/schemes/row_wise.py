"""One range of rows on every rank."""

from ..inputs.cluster import Cluster
from ..inputs.tables import Table
from .block_scheme import BlockShardingScheme
from .compute_kernels import CACHED, FUSED, UVM
from .request_flows import BLOCK_REQUEST_FLOW
from .scheme import ONLY_IF_NAMED, Scheme, SchemeTraits
from .table_wise import TABLE_WISE
from .torchrec_flows import RowWiseFlow
from .training import TrainingChange


class RowWise(BlockShardingScheme):
    traits = SchemeTraits(
        name="row_wise",
        purpose="split for balance",
        collections=("bags", "sequences", "zch"),
        kernels=(FUSED, UVM, CACHED),
        splits_columns=False,
        saves_shards=True,
        needs_one_output_dtype=True,
        divides_means_late=True,
        sends_rows=False,
        optional=False,
        runtime_flow=BLOCK_REQUEST_FLOW,
        torchrec_flow=RowWiseFlow(),
    )

    def count_row_shards(self, cluster: Cluster) -> int:
        return cluster.world_size

    def get_max_span(self, cluster: Cluster) -> int:
        return cluster.world_size

    def select_widths(self, table: Table, runnable: list[int], cluster: Cluster, required_blocks: int) -> list[int]:
        return [table.dim]

    def get_unsupported_reason(self, table: Table, cluster: Cluster) -> str | None:
        parts = self.count_row_shards(cluster)
        buckets = table.buckets
        if table.feature_processed and not table.constraints.sharding_types:
            return ONLY_IF_NAMED
        if buckets and (table.rows % buckets or buckets < parts or (table.zch and buckets % parts)):
            return f"its {table.rows:,} rows in {buckets} buckets do not divide among {parts} ranks"
        return None

    def list_simpler_equivalents(self, cluster: Cluster) -> list[Scheme]:
        return [TABLE_WISE] if self.count_row_shards(cluster) == 1 else []

    def list_training_changes(self, table: Table, blocks: int, device: str) -> list[TrainingChange]:
        changes = super().list_training_changes(table, blocks, device)
        if (
            table.pooling_mode == "mean"
            and table.settings.gradient_clipping
            and not table.support.capabilities.uses_runtime
        ):
            changes.append(TrainingChange.CLIPPED_MEANS)
        if device == "cpu" and not (table.is_sequence or table.support.capabilities.trains_any_row_shards):
            changes.append(TrainingChange.EQUAL_BATCHES)
        return changes


ROW_WISE = RowWise()
