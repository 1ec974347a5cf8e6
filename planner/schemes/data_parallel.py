"""A replica on every rank. It looks up its own rank's batch, and sends only the table's gradient."""

from collections.abc import Sequence

from ..inputs.cluster import Cluster
from ..inputs.tables import Table
from .compute_kernels import DENSE
from .request_flows import ReplicaRequestFlow
from .scheme import Placement, Scheme, SchemeTraits, Shard
from .torchrec_flows import ReplicaFlow
from .training import TrainingChange


class DataParallel(Scheme):
    traits = SchemeTraits(
        name="data_parallel",
        purpose="cheap to replicate",
        collections=("bags", "sequences"),
        kernels=(DENSE,),
        splits_columns=False,
        saves_shards=False,
        needs_one_output_dtype=False,
        divides_means_late=False,
        sends_rows=False,
        optional=True,
        runtime_flow=ReplicaRequestFlow(),
        torchrec_flow=ReplicaFlow(),
    )

    def count_row_shards(self, cluster: Cluster) -> int:
        return 1

    def get_span(self, cluster: Cluster) -> int:
        return cluster.world_size

    def get_max_span(self, cluster: Cluster) -> int:
        return cluster.world_size

    def split_rows(self, table: Table, parts: int) -> tuple[int, ...]:
        return (table.rows,)

    def get_max_shard_rows(self, table: Table, parts: int) -> int:
        return table.rows

    def get_rank_offset(self, table: Table) -> int:
        return 0

    def list_row_ranges(self, placement: Placement) -> tuple[Sequence[int], Sequence[int]]:
        return placement.row_counts, (0,)

    def select_widths(self, table: Table, runnable: list[int], cluster: Cluster, required_blocks: int) -> list[int]:
        return [table.dim]

    def get_unsupported_reason(self, table: Table, cluster: Cluster) -> str | None:
        crashes = table.is_sequence and cluster.device == "cpu" and not table.support.capabilities.uses_runtime
        return "FBGEMM's dense sequence kernel crashes on CPU" if crashes else None

    def list_simpler_equivalents(self, cluster: Cluster) -> list[Scheme]:
        return []

    def list_training_changes(self, table: Table, blocks: int, device: str) -> list[TrainingChange]:
        return [TrainingChange.DENSE_OPTIMIZER]

    def export_shards(self, placement: Placement) -> None:
        return None

    def restore_sizes(self, table: Table, shards: Sequence[Shard]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (table.rows,), (table.dim,)


DATA_PARALLEL = DataParallel()
