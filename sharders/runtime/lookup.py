"""The owner's side of a step: this rank's TBEs, and the requests that arrived for them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import Tensor, nn
from torch.nn.functional import pad
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.embedding_sharding import group_tables

from ...kernels.tbe.stacked import StackedShard, StackedTbe
from ..collections.pretrained import with_peers
from ..tracking import TrackedLookup
from .layout import CollectionLayout, StackedBlock


@dataclass
class ReceivedRequests:
    """The requests for this rank's stacks, stack by stack."""

    ids: Tensor  # Rows of their stacks, or raw ids.
    id_counts: list[int]  # By stack.
    offsets: list[Tensor]  # By stack.
    weights: Tensor | None = None  # For each id.
    feature_indices: Tensor | None = None  # For each raw id: its index in `CollectionLayout.features`,
    counts: Tensor | None = None  # and the number of lookups that it stands for, unless that is always 1.
    rows: Tensor | None = None  # For each raw id, its row in its stack. The ZCH module sets it before the lookup.
    has_missing_rows: bool = False  # Whether `rows` may have -1, for an id that adds nothing to the output.

    def list_stack_inputs(self) -> list[tuple[Tensor, Tensor, Tensor | None]]:
        """Return each stack's rows, offsets and per-sample weights."""
        rows = self.ids if self.rows is None else self.rows
        if len(self.offsets) == 1 and not self.has_missing_rows:
            return [(rows, self.offsets[0], self.weights)]
        weights = [None] * len(self.offsets) if self.weights is None else self.weights.split_with_sizes(self.id_counts)
        inputs = list(zip(rows.split_with_sizes(self.id_counts), self.offsets, weights))
        return [_drop_missing_rows(*each) for each in inputs] if self.has_missing_rows else inputs

    def record_stream(self, stream: torch.Stream) -> None:
        for tensor in (self.ids, *self.offsets, self.weights, self.feature_indices, self.counts, self.rows):
            if tensor is not None:
                tensor.record_stream(stream)


def _drop_missing_rows(rows: Tensor, offsets: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    has_row = rows >= 0
    return rows[has_row], pad(has_row.cumsum(0), (1, 0))[offsets], None if weights is None else weights[has_row]


class UnitOffsets:
    """The offsets of bags with one id each, as views of one tensor."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._offsets = torch.empty(0, dtype=dtype, device=device)

    def get_offsets(self, bag_count: int) -> Tensor:
        if bag_count >= self._offsets.shape[0]:
            with torch.inference_mode(False):  # A later training step reuses the tensor.
                size = bag_count * 5 // 4 + 1
                self._offsets = torch.arange(size, dtype=self._offsets.dtype, device=self._offsets.device)
        return self._offsets[: bag_count + 1]


class StackedLookup(TrackedLookup):
    """`stacks` has the TBEs of the layout's stacks that have shards on this rank; `stack_indices` says which."""

    def __init__(self, layout: CollectionLayout, dense_stacks: Sequence[StackedTbe] = ()) -> None:
        """`dense_stacks` are reused for the layout's replicas."""
        super().__init__()
        rank = layout.group.rank
        local_blocks = [[each for each in blocks if rank in each.block.owners] for blocks in layout.stacks]
        self.stack_indices = [index for index, blocks in enumerate(local_blocks) if blocks]
        reused = {stack.shards[0].table_name: stack for stack in dense_stacks}
        self.stacks = [
            reused.get(blocks[0].table.name) or _build_stack(layout, blocks) for blocks in local_blocks if blocks
        ]
        self.stack_modules = nn.ModuleList(self.stacks)

    def look_up(self, received: ReceivedRequests) -> list[Tensor]:
        return [stack.forward(*inputs) for stack, inputs in zip(self.stacks, received.list_stack_inputs())]

    def prefetch_rows(self, received: ReceivedRequests, forward_stream: Any) -> None:
        for stack, (rows, offsets, _) in zip(self.stacks, received.list_stack_inputs()):
            stack.prefetch(rows, offsets, forward_stream)

    def prefetch_adaptive_caches(self, received: ReceivedRequests) -> None:
        for stack, (rows, _, _) in zip(self.stacks, received.list_stack_inputs()):
            if stack.is_adaptive:
                stack.tbe.prefetch(rows)

    def flush(self) -> None:
        for stack in self.stacks:
            stack.flush()

    def purge(self) -> None:
        for stack in self.stacks:
            stack.purge()


def _build_stack(layout: CollectionLayout, blocks: Sequence[StackedBlock]) -> StackedTbe:
    shards = [_create_shard(stacked, layout.group.rank) for stacked in blocks]
    heights = (max(shard.rows.stop - shard.rows.start, 1) for shard in shards)
    tables = [replace(stacked.tbe_table, num_embeddings=height) for stacked, height in zip(blocks, heights)]
    (config,) = group_tables([tables])[0]  # It weights the cache load factors by `num_embeddings`.
    # Local bags go to the TBE as they are, so that it writes the output's columns itself.
    takes_batch = layout.is_local and layout.is_pooled
    feature_names = [name for each in blocks for name in each.table.config.embedding_names] if takes_batch else ["rows"]
    table = replace(blocks[0].tbe_table, local_rows=max(shards[-1].rows.stop, 1), feature_names=feature_names)
    # Ids are checked before they are routed. On a GPU, invalid lengths in local bags are reported after the lookup.
    bounds_mode = BoundsCheckMode.IGNORE if takes_batch and layout.device.type == "cuda" else BoundsCheckMode.NONE
    config = replace(
        config, embedding_tables=[table], fused_params=config.fused_params | {"bounds_check_mode": bounds_mode}
    )
    stack = StackedTbe(shards, config, blocks[0].table.is_frozen, layout.device, blocks[0].table.is_adaptive)
    if stack.is_dense and not stack.is_frozen and (group := with_peers(layout.group.env.process_group)):
        stack.tbe.weights.register_hook(
            partial(_average_gradient, group, 1 if layout.is_local else layout.group.world_size)
        )
    return stack


def _create_shard(stacked: StackedBlock, rank: int) -> StackedShard:
    column_offset, _, starts, sizes, owners = stacked.block
    starts, sizes = starts[owners == rank], sizes[owners == rank]
    row_ranges = list(map(range, starts.tolist(), (starts + sizes).tolist()))
    rows = slice(stacked.first_row, stacked.first_row + int(sizes.sum()))
    return StackedShard(stacked.table.name, column_offset, row_ranges, rows)


def _average_gradient(group: dist.ProcessGroup, earlier_divisor: int, gradient: Tensor) -> Tensor:
    """Average the replicas' gradients. `earlier_divisor` undoes the division of all replies' gradients."""
    average = gradient * ((earlier_divisor if get_gradient_division() else 1) / group.size())
    dist.all_reduce(average, group=group)
    return average
