"""The owners' replies on their way to the outputs, and their gradients on the way back.

The two autograd functions are separate, so that other work overlaps the all-to-all between them in both directions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.types import QuantizedCommCodecs

from ...kernels.pooling.ops import OutputLayout, PoolingOps, ReplyMap
from ...kernels.private import create_profiler_range
from ...kernels.routing.routes import RouteTable
from .collectives import start_all_to_all


@dataclass(frozen=True)
class ReplyChannel:
    """What all batches of a collection share."""

    table: RouteTable
    output_layout: OutputLayout
    ops: PoolingOps
    group: dist.ProcessGroup | None
    codecs: QuantizedCommCodecs | None

    def get_gradient_divisor(self) -> int:
        """As in TorchRec, the tables get the average of the ranks' gradients, unless that is turned off."""
        return self.table.world_size if get_gradient_division() else 1


@dataclass
class ReplyTransfer:
    """One batch's replies. The splits count values, by rank."""

    channel: ReplyChannel
    owner_splits: list[int]
    requester_splits: list[int]
    wait_for_output: Callable[[], Tensor] | None = None  # Of the all-to-all in flight.

    def finish(self) -> Tensor:
        assert self.wait_for_output is not None
        wait_for_output, self.wait_for_output = self.wait_for_output, None
        return wait_for_output()


class SendReplies(torch.autograd.Function):
    """Returns an empty token for `AssembleOutputs`.

    `dependency` makes a rank whose own `replies` need no gradient join the collectives of the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, transfer: ReplyTransfer, replies: Tensor, dependency: Tensor | None) -> Tensor:
        ctx.transfer = transfer
        channel = transfer.channel
        codec = channel.codecs and channel.codecs.forward
        transfer.wait_for_output = start_all_to_all(
            replies, transfer.owner_splits, transfer.requester_splits, channel.group, codec
        )
        return replies.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _token: Tensor) -> tuple[None, Tensor, None]:
        with create_profiler_range("shardwright::receive_gradients"):
            return None, ctx.transfer.finish(), None


class AssembleOutputs(torch.autograd.Function):
    """Returns a matrix for each of `shapes`. `weights` is `reply_map.weights`, repeated for autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        token: Tensor,
        weights: Tensor | None,
        transfer: ReplyTransfer,
        reply_map: ReplyMap,
        shapes: Sequence[tuple[int, int]],
    ) -> tuple[Tensor, ...]:
        channel, replies = transfer.channel, transfer.finish()
        matrices = tuple(map(replies.new_empty, shapes))
        channel.ops.assemble_outputs(channel.table, channel.output_layout, reply_map, replies, matrices)
        ctx.transfer = transfer
        ctx.sizes = reply_map[4:]
        ctx.save_for_backward(replies if ctx.needs_input_grad[1] else None, *reply_map[:4])
        return matrices

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with create_profiler_range("shardwright::sum_gradients"):
            transfer, (replies, *tensors) = ctx.transfer, ctx.saved_tensors
            channel, reply_map = transfer.channel, ReplyMap(*tensors, *ctx.sizes)
            arguments = channel.table, channel.output_layout, reply_map
            matrices = list(map(_align_matrix, gradients))
            if ctx.needs_input_grad[0]:
                sums = channel.ops.sum_gradients(*arguments, matrices, 1 / channel.get_gradient_divisor())
                codec = channel.codecs and channel.codecs.backward
                transfer.wait_for_output = start_all_to_all(
                    sums, transfer.requester_splits, transfer.owner_splits, channel.group, codec
                )
            weight_gradients = (
                None if replies is None else channel.ops.compute_weight_gradients(*arguments, replies, matrices)
            )
            return matrices[0].new_empty(0), weight_gradients, None, None, None


def _align_matrix(matrix: Tensor) -> Tensor:
    """The primitives read contiguous rows, in vectors of four values."""
    if matrix.is_contiguous() and not matrix.data_ptr() % 16:
        return matrix.detach()
    return matrix.detach().clone(memory_format=torch.contiguous_format)
