"""Everything that depends only on the plan: every rank's stacks, and the routes to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torchrec import PoolingType
from torchrec.distributed.embedding_sharding import group_tables
from torchrec.distributed.embedding_types import EmbeddingComputeKernel, ShardedEmbeddingTable
from torchrec.distributed.types import ShardingEnv2D

from ...kernels.private import with_tbe_label
from ...kernels.routing import routes
from ...kernels.routing.routes import RouteTable
from ...kernels.tbe.stacked import MAX_CPU_ROWS
from .strategies import ColumnBlock, get_strategy
from .tables import ShardingGroup, TableSpec

# They apply to each sample's output, so the requesting rank applies them.
_OUTPUT_PARAMS = ("gradient_clipping", "max_gradient", "output_dtype", "bounds_check_mode")
_BOUNDS_STATUSES = {"FATAL": routes.FATAL_ID, "WARNING": routes.WARNED_ID}


class OutputFeature(NamedTuple):
    name: str  # In the collection's output.
    key: str  # In a batch.
    table: TableSpec
    column_offset: int  # In a pooled output.


@dataclass(eq=False)
class StackedBlock:
    """A column block, and where each rank stacks its rows."""

    table: TableSpec
    block: ColumnBlock
    tbe_table: ShardedEmbeddingTable  # What TorchRec groups into TBEs.
    stack_index: int = 0
    first_range: int = 0  # In `RouteTable.ranges`.
    first_row: int = 0  # In this rank's stack.


class CollectionLayout:
    """`features` are the outputs in the unsharded order. `route_features` and `route_blocks` are by route."""

    def __init__(self, tables: Sequence[TableSpec], group: ShardingGroup, device: torch.device) -> None:
        if isinstance(group.env, ShardingEnv2D) and (names := [table.name for table in tables if table.is_adaptive]):
            raise ValueError(f"DMPCollection cannot average the tables {names}, whose kernel is adaptive_cache.")
        self.tables = tables
        self.group = group
        self.device = device
        self.is_pooled = tables[0].config.pooling != PoolingType.NONE
        self.is_local = group.world_size == 1 or all(table.is_dense for table in tables)
        pairs = [(table, *names) for table in tables for names in zip(*_get_feature_names(table))]
        offsets = accumulate((table.config.embedding_dim for table, _, _ in pairs), initial=0)
        self.features = [OutputFeature(name, key, table, offset) for (table, name, key), offset in zip(pairs, offsets)]
        self.blocks = {
            table.name: [
                StackedBlock(table, block, _describe_block(table, block))
                for block in get_strategy(table).get_column_blocks(table, group)
            ]
            for table in tables
        }
        self.stacks: list[list[StackedBlock]] = []
        self._stack_heights: list[ndarray] = []  # By stack and rank.
        ranges = self._assign_stacks()
        feature_indices: dict[str, list[int]] = {table.name: [] for table in tables}
        for index, feature in enumerate(self.features):
            feature_indices[feature.table.name].append(index)
        stacked = [block for blocks in self.stacks for block in blocks]
        self.route_blocks = [block for block in stacked for _ in feature_indices[block.table.name]]
        self.route_features = [index for block in stacked for index in feature_indices[block.table.name]]
        self.route_table = RouteTable(
            np.array(list(map(_describe_route, self.route_blocks, self.route_features)), np.int64),
            ranges,
            [blocks[0].block.width for blocks in self.stacks],
            int(np.max(self._stack_heights)),
            group.world_size,
            self.is_pooled,
            device,
        )

    def _assign_stacks(self) -> ndarray:
        """Fill `stacks`, and return the route table's ranges."""
        blocks = {id(block.tbe_table): block for blocks in self.blocks.values() for block in blocks}
        max_rows = MAX_CPU_ROWS if self.device.type == "cpu" else np.inf
        ranges, range_count = [], 0
        for config in group_tables([[block.tbe_table for block in blocks.values()]])[0]:
            heights = None
            for stacked in (blocks[id(table)] for table in config.embedding_tables):
                _, _, starts, sizes, owners = stacked.block
                added_rows = np.bincount(owners, sizes, self.group.world_size).astype(np.int64)
                if heights is None or (heights + added_rows).max() > max_rows:
                    heights = np.zeros_like(added_rows)
                    self._stack_heights.append(heights)
                    self.stacks.append([])
                self.stacks[-1].append(stacked)
                stacked.stack_index = len(self.stacks) - 1
                stacked.first_range = range_count
                stacked.first_row = int(heights[self.group.rank])
                order = owners.argsort(kind="stable")
                local_starts = np.empty_like(starts)
                local_starts[order] = sizes[order].cumsum() - sizes[order]
                local_starts -= (added_rows.cumsum() - added_rows)[owners]
                last_values = np.arange(len(starts)) if stacked.table.raw_id_routing else starts + sizes - 1
                ranges.append(np.stack([last_values, owners, heights[owners] + local_starts - starts], axis=1))
                range_count += len(starts)
                heights += added_rows
        return np.concatenate(ranges)

    def set_hash_boundaries(self, table_name: str, boundaries: Tensor) -> None:
        """Set the highest hash that each of a ZCH table's shards but the last receives, in row order."""
        (stacked,) = self.blocks[table_name]
        rows = slice(stacked.first_range, stacked.first_range + len(stacked.block.starts) - 1)
        self.route_table.ranges[rows, routes.LAST_VALUE] = boundaries  # On CPU, `host_ranges` shares its memory.


def _get_feature_names(table: TableSpec) -> tuple[list[str], list[str]]:
    return table.config.embedding_names, table.config.feature_names


def _describe_block(table: TableSpec, block: ColumnBlock) -> ShardedEmbeddingTable:
    config, kernel = table.config, table.sharding.compute_kernel
    params = {name: value for name, value in table.fused_params.items() if name not in _OUTPUT_PARAMS}
    return ShardedEmbeddingTable(
        name=config.name,
        num_embeddings=config.num_embeddings,
        embedding_dim=block.width,
        data_type=config.data_type,
        feature_names=[config.name],
        pooling=PoolingType.SUM,
        local_rows=config.num_embeddings,
        local_cols=block.width,
        # TorchRec averages the load factors of its own cached kernel. The label keeps the two caches apart.
        compute_kernel=EmbeddingComputeKernel("fused_uvm_caching" if table.is_adaptive else kernel),
        fused_params=with_tbe_label({} if table.is_dense else params, (block.width, kernel, table.is_frozen)),
    )


def _describe_route(stacked: StackedBlock, feature_index: int) -> list[int]:
    table, routing = stacked.table, stacked.table.raw_id_routing
    bounds_mode = getattr(table.fused_params.get("bounds_check_mode"), "name", "WARNING").removeprefix("V2_")
    fields = {
        routes.REQUEST_KIND: get_strategy(table).get_request_kind(table),
        routes.STACK_INDEX: stacked.stack_index,
        routes.FIRST_RANGE: stacked.first_range,
        routes.RANGE_COUNT: len(stacked.block.starts),
        routes.LOCATOR: (routes.BY_HASH if routing.is_hashed else routes.BY_ROUTING_KEY) if routing else routes.BY_ROW,
        routes.ROW_COUNT: table.config.num_embeddings,
        routes.BOUNDS_STATUS: _BOUNDS_STATUSES.get(bounds_mode, routes.IGNORED_ID),
        routes.FEATURE_INDEX: feature_index,
        routes.WIDTH: stacked.block.width,
        routes.IS_MEAN: table.config.pooling == PoolingType.MEAN,
    }
    return [fields[column] for column in range(routes.ROUTE_FIELD_COUNT)]
