"""The base of schemes whose shards are contiguous blocks of rows and columns."""

from collections.abc import Sequence

from ..inputs.cluster import Cluster
from ..inputs.tables import Table
from .scheme import Placement, Scheme, Shard
from .training import TrainingChange


class BlockShardingScheme(Scheme):
    def get_span(self, cluster: Cluster) -> int:
        return self.count_row_shards(cluster)

    def get_max_shard_rows(self, table: Table, parts: int) -> int:
        buckets = table.buckets or table.rows
        return -(-buckets // parts) * (table.rows // buckets)

    def split_rows(self, table: Table, parts: int) -> tuple[int, ...]:
        """The one split that TorchRec's input distribution routes ids by."""
        max_rows = self.get_max_shard_rows(table, parts)
        if table.buckets:
            max_count = table.buckets % parts or parts
            return (max_rows,) * max_count + (max_rows - table.rows // table.buckets,) * (parts - max_count)
        return fill_shards_in_order(table.rows, max_rows, parts)

    def get_rank_offset(self, table: Table) -> int:
        return 0

    def list_row_ranges(self, placement: Placement) -> tuple[Sequence[int], Sequence[int]]:
        return placement.row_counts, range(len(placement.row_counts))

    def list_training_changes(self, table: Table, blocks: int, device: str) -> list[TrainingChange]:
        changes = []
        if blocks > 1 and table.settings.needs_whole_rows:
            changes.append(TrainingChange.OPTIMIZER_PER_BLOCK)
        if blocks > 1 and not table.support.capabilities.initialises_by_position:
            changes.append(TrainingChange.EQUAL_BLOCKS)
        return changes

    def export_shards(self, placement: Placement) -> list[Shard]:
        return list(placement.shards())

    def restore_sizes(self, table: Table, shards: Sequence[Shard]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        row_counts = tuple(shard.rows for shard in shards if shard.column == 0)
        return row_counts, tuple(shard.width for shard in shards[:: len(row_counts)])


def fill_shards_in_order(rows: int, max_rows: int, parts: int) -> tuple[int, ...]:
    full, rest = divmod(rows, max_rows)
    return ((max_rows,) * full + (rest,) + (0,) * parts)[:parts]
