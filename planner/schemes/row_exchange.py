"""Rows spread over every rank. A rank asks their owners for its batch's distinct rows, and pools them itself."""

from collections.abc import Sequence
from dataclasses import replace
from zlib import crc32

from ..inputs.cluster import Cluster
from ..inputs.tables import Table
from .block_scheme import fill_shards_in_order
from .compute_kernels import CACHED, FUSED, UVM
from .request_flows import RowExchangeFlow
from .row_wise import ROW_WISE
from .scheme import Placement, Scheme, SchemeTraits, Shard
from .training import TrainingChange


class RowExchange(Scheme):
    traits = SchemeTraits(
        name="row_exchange",
        purpose="exchange for balance",
        collections=("bags", "sequences", "zch"),
        kernels=(FUSED, UVM, CACHED),
        splits_columns=False,
        saves_shards=True,
        needs_one_output_dtype=False,
        divides_means_late=False,
        sends_rows=True,
        optional=True,
        runtime_flow=RowExchangeFlow(),
        torchrec_flow=None,
    )

    def count_row_shards(self, cluster: Cluster) -> int:
        return cluster.world_size

    def get_span(self, cluster: Cluster) -> int:
        return cluster.world_size

    def get_max_span(self, cluster: Cluster) -> int:
        return cluster.world_size

    def split_rows(self, table: Table, parts: int) -> tuple[int, ...]:
        if table.zch:
            return ROW_WISE.split_rows(table, parts)
        even, remainder = divmod(table.rows, parts)
        return (even + 1,) * remainder + (even,) * (parts - remainder)

    def get_max_shard_rows(self, table: Table, parts: int) -> int:
        return ROW_WISE.get_max_shard_rows(table, parts)

    def get_rank_offset(self, table: Table) -> int:
        return 0 if table.zch else crc32(table.name.encode())

    def list_row_ranges(self, placement: Placement) -> tuple[Sequence[int], Sequence[int]]:
        """Bands that double in height, every other one backwards, as in `kernels.routing.bands`."""
        ranks = range(len(placement.row_counts))
        even = min(placement.row_counts)
        start = 0
        row_counts: list[int] = []
        parts: list[int] = []
        while start < even:
            row_counts += [min(max(start, 1), even - start)] * len(ranks)
            parts += reversed(ranks) if start.bit_length() % 2 else ranks
            start += row_counts[-1]
        return [*row_counts, *(row_count - even for row_count in placement.row_counts)], [*parts, *ranks]

    def select_widths(self, table: Table, runnable: list[int], cluster: Cluster, required_blocks: int) -> list[int]:
        return [table.dim]

    def get_unsupported_reason(self, table: Table, cluster: Cluster) -> str | None:
        if not table.zch:
            return "its row shards must be whole buckets" if table.buckets else None
        if table.zch.is_hashed or not table.zch.runtime.slot_tables:
            return "only the built-in MCH policies can take distinct ids with their counts"
        return ROW_WISE.get_unsupported_reason(table, cluster)

    def list_simpler_equivalents(self, cluster: Cluster) -> list[Scheme]:
        return ROW_WISE.list_simpler_equivalents(cluster)  # A single rank has nothing to send.

    def list_training_changes(self, table: Table, blocks: int, device: str) -> list[TrainingChange]:
        return []

    def export_shards(self, placement: Placement) -> list[Shard]:
        """The spec is row-wise's. The sharders work out the real ranges."""
        row_counts = fill_shards_in_order(
            sum(placement.row_counts), max(placement.row_counts), len(placement.row_counts)
        )
        return list(replace(placement, row_counts=row_counts).shards())

    def restore_sizes(self, table: Table, shards: Sequence[Shard]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        row_counts, widths = ROW_WISE.restore_sizes(table, shards)
        is_standard = row_counts == ROW_WISE.split_rows(table, len(row_counts))
        return self.split_rows(table, len(row_counts)) if is_standard else row_counts, widths


ROW_EXCHANGE = RowExchange()
