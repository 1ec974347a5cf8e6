"""Each sharding type as a strategy: which rank owns each row, and what a pooled table's requests are."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torchrec import PoolingType
from torchrec.distributed.types import ShardingType

from ...kernels.routing.bands import get_band_ranges
from ...kernels.routing.routes import BAG, DISTINCT_ID, EACH_ID
from ...kernels.tbe.stacked import ROW_EXCHANGE
from .tables import ShardingGroup, TableSpec


class ColumnBlock(NamedTuple):
    """Some columns of a table, cut into ranges of rows. The arrays are by range, in row order."""

    column_offset: int
    width: int
    starts: ndarray
    sizes: ndarray
    owners: ndarray


def _read_planned_shards(table: TableSpec, group: ShardingGroup) -> list[ColumnBlock]:
    ranges = defaultdict(list)
    for shard in table.sharding.sharding_spec.shards:
        (row, column), (row_count, width) = shard.shard_offsets, shard.shard_sizes
        ranges[column, width].append((row, row_count, group.get_group_rank(shard.placement.rank(), table.name)))
    blocks = [
        ColumnBlock(*columns, *np.array(sorted(ranges[columns], key=lambda each: each[:2]), np.int64).T)
        for columns in sorted(ranges)
    ]
    row_count, width = table.shape
    if sum(block.width for block in blocks) != width or any(block.sizes.sum() != row_count for block in blocks):
        raise ValueError(f"The shards of table {table.name!r} do not form a grid of its shape, {table.shape}.")
    return blocks


def _split_into_bands(table: TableSpec, group: ShardingGroup) -> list[ColumnBlock]:
    if table.raw_id_routing:  # The hash of an id already balances the owners.
        return _read_planned_shards(table, group)
    row_count, width = table.shape
    starts, owners = get_band_ranges(table.name, row_count, group.world_size)
    return [ColumnBlock(0, width, starts, np.diff(starts, append=row_count), owners)]


def _replicate_table(table: TableSpec, group: ShardingGroup) -> list[ColumnBlock]:
    row_count, width = table.shape
    return [ColumnBlock(0, width, np.array([0]), np.array([row_count]), np.array([group.rank]))]


@dataclass(frozen=True)
class ShardingStrategy:
    get_column_blocks: Callable[[TableSpec, ShardingGroup], list[ColumnBlock]]
    pooled_request_kind: int
    dtensor_dim: int | None  # The dimension that TorchRec's DTensor declares as sharded.

    def get_request_kind(self, table: TableSpec) -> int:
        kind = DISTINCT_ID if table.config.pooling == PoolingType.NONE else self.pooled_request_kind
        needs_each_id = table.raw_id_routing and not table.raw_id_routing.allows_deduplication
        return EACH_ID if kind == DISTINCT_ID and needs_each_id else kind


STRATEGIES = {
    ShardingType.TABLE_WISE.value: ShardingStrategy(_read_planned_shards, BAG, None),
    ShardingType.COLUMN_WISE.value: ShardingStrategy(_read_planned_shards, BAG, 1),
    ShardingType.TABLE_COLUMN_WISE.value: ShardingStrategy(_read_planned_shards, BAG, 1),
    ShardingType.ROW_WISE.value: ShardingStrategy(_read_planned_shards, BAG, 0),
    ShardingType.TABLE_ROW_WISE.value: ShardingStrategy(_read_planned_shards, BAG, 1),
    ShardingType.GRID_SHARD.value: ShardingStrategy(_read_planned_shards, BAG, 1),
    ShardingType.DATA_PARALLEL.value: ShardingStrategy(_replicate_table, BAG, None),
    ROW_EXCHANGE: ShardingStrategy(_split_into_bands, DISTINCT_ID, 0),
}


def get_strategy(table: TableSpec) -> ShardingStrategy:
    sharding_type = table.sharding.sharding_type
    if sharding_type not in STRATEGIES:
        raise ValueError(
            f"Table {table.name!r} has the sharding type {sharding_type!r}; expected one of {[*STRATEGIES]}."
        )
    if table.is_dense != (sharding_type == ShardingType.DATA_PARALLEL.value):
        raise ValueError(
            f"Table {table.name!r} is planned {sharding_type} on the {table.sharding.compute_kernel} kernel. "
            "The dense kernel runs data_parallel tables, and only those."
        )
    return STRATEGIES[sharding_type]
