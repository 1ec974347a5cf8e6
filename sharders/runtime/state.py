"""Presents a table's stacked weights and optimizer state under TorchRec's keys, in the table's own row order."""

from collections import UserList
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor import Shard as ShardPlacement
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice
from torchrec.distributed.shards_wrapper import LocalShardsWrapper
from torchrec.distributed.types import Shard, ShardedTensorMetadata, ShardMetadata, TensorProperties
from torchrec.modules.embedding_configs import data_type_to_dtype

from ...kernels.cache.state import FlushingStateDict
from ...kernels.private import sharded_tensor
from ...kernels.tbe.initial import Piece
from ...kernels.tbe.stacked import StackedShard, StackedTbe
from ..collections.snapshots import copyable
from .strategies import ColumnBlock, get_strategy
from .tables import ShardingGroup, TableSpec


class LocalShard(NamedTuple):
    stack: StackedTbe
    shard: StackedShard
    weights: Tensor  # The stack's, as are the tensors of `optimizer_state`.
    optimizer_state: Mapping[str, Tensor]


class _LazyShardList(UserList):
    """Listed on first use. An exchanged table has about 20 shards per rank, and a rank saves and loads only its own."""

    def __init__(self, list_shards: Any) -> None:
        self._list_shards = list_shards

    @cached_property
    def data(self) -> list[ShardMetadata]:  # type: ignore[override]
        return self._list_shards() if callable(self._list_shards) else self._list_shards

    def __reduce__(self) -> Any:
        return list, (self.data,)


class TableState:
    """One table on this rank. `local_shards` are in column order, and `get_placement` takes a rank and a device."""

    def __init__(
        self,
        table: TableSpec,
        blocks: Sequence[ColumnBlock],
        local_shards: Sequence[LocalShard],
        group: ShardingGroup,
        get_placement: Callable[[int, torch.device | None], Any],
    ) -> None:
        self.table = table
        self.local_shards = local_shards
        self._blocks = blocks
        self._group = group
        self._get_placement = get_placement
        self.weight = self._create_parameter()

    def _create_parameter(self) -> nn.Parameter:
        """As in TorchRec, it has this rank's column blocks one below the other."""
        if not self.local_shards:
            return nn.Parameter(torch.empty(0), requires_grad=not self.table.is_frozen)
        stack, first_shard, weights, _ = self.local_shards[0]
        start = first_shard.rows.start
        stop = max(local.shard.rows.stop for local in self.local_shards if local.stack is stack)
        if stack.is_dense and not self.table.is_frozen:  # It shares the gradient of the TBE's parameter.
            width = stack.width
            return TableBatchedEmbeddingSlice(stack.tbe.weights, start * width, stop * width, stop - start, width)
        return nn.Parameter(weights[start:stop], requires_grad=not self.table.is_frozen)

    def list_pieces(self) -> list[Piece]:
        return [
            Piece(part, rows.start, shard.column_offset)
            for _, shard, weights, _ in self.local_shards
            for rows, part in zip(shard.row_ranges, _split_rows(weights, shard))
        ]

    @cached_property
    def saved_weight(self) -> Tensor:
        """The table's entry in the state dict."""
        if self.table.is_dense or self._group.process_group is None:
            return self.weight.data
        parts = [piece.weights for piece in self.list_pieces()]
        return self._wrap_parts(parts, self._blocks, self.table.shape, get_strategy(self.table).dtensor_dim)

    @cached_property
    def optimizer_state(self) -> dict[str, Tensor]:
        if not self.local_shards or self._group.process_group is None:
            return {}
        names = list(self.local_shards[0].optimizer_state)
        # TorchRec calls any optimizer's first state "momentum1".
        state = {
            f"{self.table.name}.{name if index else 'momentum1'}": self._wrap_state(name, is_first=not index)
            for index, name in enumerate(names)
        }
        tbes = [local.stack.tbe for local in self.local_shards]
        return FlushingStateDict(state, tbes) if self.table.is_adaptive else state

    def _wrap_state(self, name: str, is_first: bool) -> Tensor:
        states = [local.optimizer_state[name] for local in self.local_shards]
        if states[0].numel() == 1 and not is_first:  # A step count, which TorchRec saves once for each shard.
            owners = np.concatenate([np.unique(block.owners) for block in self._blocks])
            block = ColumnBlock(0, 1, np.arange(len(owners)), np.ones_like(owners), owners)
            return self._wrap_parts(states, [block], (len(owners),), 0)
        parts = [part for state, local in zip(states, self.local_shards) for part in _split_rows(state, local.shard)]
        if states[0].dim() == 2:
            return self._wrap_parts(parts, self._blocks, self.table.shape, get_strategy(self.table).dtensor_dim)
        row_count = self.table.shape[0]  # Row-wise state lists one column block after another.
        blocks = [block._replace(starts=block.starts + index * row_count) for index, block in enumerate(self._blocks)]
        merged = ColumnBlock(0, 1, *(np.concatenate(arrays) for arrays in list(zip(*blocks))[2:]))
        return self._wrap_parts(parts, [merged], (len(blocks) * row_count,), 0)

    def _wrap_parts(
        self, parts: Sequence[Tensor], blocks: Sequence[ColumnBlock], shape: Sequence[int], dtensor_dim: int | None
    ) -> Tensor:
        """`parts` are this rank's ranges of `blocks`, which cover a tensor of `shape`."""
        rank, env = self._group.rank, self._group.env
        device = parts[0].device if parts else torch.device("cpu")
        dtype = parts[0].dtype if parts else data_type_to_dtype(self.table.config.data_type)

        def list_shards(blocks: Sequence[ColumnBlock], is_local: bool) -> list[ShardMetadata]:
            return [
                ShardMetadata(
                    [start, column][: len(shape)],
                    [size, width][: len(shape)],
                    self._get_placement(owner, device if is_local else None),
                )
                for column, width, *arrays in blocks
                for start, size, owner in np.stack(arrays, axis=1)[(arrays[2] == rank) == is_local].tolist()
            ]

        local_metadata = list_shards(blocks, is_local=True)
        if env.output_dtensor:
            placements: list[Placement] = [Replicate()] * env.device_mesh.ndim
            if dtensor_dim is not None and parts:
                placements[-1] = ShardPlacement(dtensor_dim)
            wrapper = LocalShardsWrapper(list(parts), [metadata.shard_offsets for metadata in local_metadata])
            stride = (*shape[1:], 1)
            return DTensor.from_local(wrapper, env.device_mesh, placements, shape=torch.Size(shape), stride=stride)
        if not parts:
            # `torch.distributed.checkpoint` takes a rank without a shard for the reader of an old format.
            parts = [torch.empty(0, shape[1], dtype=dtype, device=device)]
            local_metadata = [ShardMetadata([shape[0], 0], [0, shape[1]], self._get_placement(rank, device))]
        is_lazy = any(len(block.starts) > self._group.world_size for block in blocks)
        # The constructor needs the whole tensor covered, which takes few shards once adjacent remote ones are merged.
        remote_metadata = list_shards([_merge_remote(block, rank) for block in blocks] if is_lazy else blocks, False)
        metadata = ShardedTensorMetadata(
            _sort_shards(local_metadata + remote_metadata), torch.Size(shape), TensorProperties(dtype)
        )
        tensor = sharded_tensor(
            list(map(Shard, parts, local_metadata)), metadata, process_group=self._group.process_group
        )
        if is_lazy:
            tensor.metadata().shards_metadata = _LazyShardList(lambda: local_metadata + list_shards(blocks, False))
        return copyable(tensor)


def _split_rows(stacked: Tensor, shard: StackedShard) -> Sequence[Tensor]:
    return stacked[shard.rows].split_with_sizes(list(map(len, shard.row_ranges)))


def _sort_shards(shards: list[ShardMetadata]) -> list[ShardMetadata]:
    """In the order of a plan's shards: by column, and then by row."""
    return sorted(shards, key=lambda shard: (*reversed(shard.shard_offsets), shard.placement.rank()))


def _merge_remote(block: ColumnBlock, rank: int) -> ColumnBlock:
    is_local = block.owners == rank
    firsts = np.flatnonzero(is_local | np.append(True, is_local[:-1]))
    sizes = np.add.reduceat(block.sizes, firsts)
    return block._replace(starts=block.starts[firsts], sizes=sizes, owners=block.owners[firsts])
