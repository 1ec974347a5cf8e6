"""The all-to-all that carries every message between ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad
from torchrec.distributed.types import QuantizedCommCodec

from ...kernels.batches import used_here


def start_all_to_all(
    tensor: Tensor,
    input_splits: list[int],
    output_splits: list[int],
    group: dist.ProcessGroup | None,
    codec: QuantizedCommCodec | None = None,
) -> Callable[[], Tensor]:
    """Send `input_splits[rank]` rows of `tensor` to each rank. The returned function waits for the rows received."""
    if codec is not None:
        return _start_quantized_all_to_all(tensor, input_splits, output_splits, group, codec)
    output = tensor.new_empty(sum(output_splits), *tensor.shape[1:])
    work = dist.all_to_all_single(output, tensor, output_splits, input_splits, group, async_op=True)

    def wait_for_output() -> Tensor:
        work.wait()
        return used_here(output)

    return wait_for_output


def _start_quantized_all_to_all(
    tensor: Tensor,
    input_splits: list[int],
    output_splits: list[int],
    group: dist.ProcessGroup | None,
    codec: QuantizedCommCodec,
) -> Callable[[], Tensor]:
    """Some codecs quantize a fixed number of values together, so each message is padded to a non-zero multiple."""
    context = codec.create_context()
    multiple = max(getattr(context, "row_dim", None) or 1, 1)
    padded_input_splits, padded_output_splits = (
        [max(size + -size % multiple, multiple) for size in splits] for splits in (input_splits, output_splits)
    )
    if padded_input_splits != input_splits:
        messages = zip(tensor.split_with_sizes(input_splits), padded_input_splits)
        tensor = torch.cat([pad(message, (0, size - len(message))) for message, size in messages])
    wait_for_encoded = start_all_to_all(
        codec.encode(tensor, context).view(-1),
        [codec.calc_quantized_size(size, context) for size in padded_input_splits],
        [codec.calc_quantized_size(size, context) for size in padded_output_splits],
        group,
    )

    def wait_for_output() -> Tensor:
        output = codec.decode(wait_for_encoded(), context).view(-1).float()
        if padded_output_splits == output_splits:
            return output
        messages = zip(output.split_with_sizes(padded_output_splits), output_splits)
        return torch.cat([message[:size] for message, size in messages])

    return wait_for_output


class DifferentiableAllToAll(torch.autograd.Function):
    """A blocking all-to-all, whose gradient is multiplied by `gradient_scale`."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, input_splits: list[int], output_splits: list[int], group: Any, gradient_scale: float
    ) -> Tensor:
        ctx.arguments = output_splits, input_splits, group
        ctx.gradient_scale = gradient_scale
        return start_all_to_all(tensor, input_splits, output_splits, group)()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return start_all_to_all(gradient * ctx.gradient_scale, *ctx.arguments)(), None, None, None, None
