"""Runs one rank of a distributed job alone on one device, by replaying the messages that it received.

All ranks first run together over gloo, sharing the device, and record their integer messages. Each rank then runs
alone: its host and kernel time is measured, and each collective occupies a stream for its modelled time.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum, auto
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.embedding_types import ShardedEmbeddingModule

from shardwright.kernels.private import keep_gpu_busy, lookups_of
from shardwright.sharders.walk import named_modules

from .links import LINKS, estimate_link_seconds

CALIBRATION_CYCLES = 10**7


class ReplayMode(Enum):
    TRANSPORT = auto()  # Every message travels, so results are right.
    RECORD = auto()  # Only integer messages travel: floating-point values do not affect timing.
    REPLAY = auto()


@dataclass
class Message:
    byte_count: int  # On the busiest rank.
    payload: Tensor | None
    delay_cycles: dict[str, int]  # By link.


class _EventWork(dist.Work):
    def __init__(self, event: torch.cuda.Event | None = None) -> None:
        super().__init__()
        self._event = event

    def wait(self, timeout=None) -> bool:
        if self._event is not None:
            self._event.wait()
        return True


class CollectiveReplay(ExitStack):
    """While it is entered, it replaces the collectives that TorchRec and Shardwright call in a training step."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.mode = ReplayMode.TRANSPORT
        self.link = LINKS[0]
        self.messages: deque[Message] = deque()
        self._stream = torch.cuda.Stream(priority=-1) if device.type == "cuda" else None
        self._cycles_per_second = _measure_clock_rate() if self._stream else 0.0
        self._gloo_all_to_all = dist.all_to_all_single
        self._gloo_all_gather = dist.all_gather_into_tensor
        self._gloo_all_reduce = dist.all_reduce

    def __enter__(self) -> "CollectiveReplay":
        for name in ("all_to_all_single", "reduce_scatter_tensor", "all_gather_into_tensor", "all_reduce"):
            self.enter_context(mock.patch.object(dist, name, getattr(self, name)))
        return self

    def all_to_all_single(
        self, output, input, output_split_sizes=None, input_split_sizes=None, group=None, async_op=False
    ):
        def transport(received: Tensor, sent: Tensor) -> None:
            self._gloo_all_to_all(received, sent, output_split_sizes, input_split_sizes, group)

        return self._run_collective("all_to_all", output, input, transport, async_op)

    def reduce_scatter_tensor(self, output, input, op=None, group=None, async_op=False):
        def transport(received: Tensor, sent: Tensor) -> None:
            parts = torch.empty_like(sent)
            self._gloo_all_to_all(parts, sent, None, None, group)
            received.copy_(parts.view(-1, *received.shape).sum(0))

        return self._run_collective("reduce_scatter", output, input, transport, async_op)

    def all_gather_into_tensor(self, output, input, group=None, async_op=False):
        def transport(received: Tensor, sent: Tensor) -> None:
            self._gloo_all_gather(received.view(-1), sent.view(-1), group)

        return self._run_collective("all_gather", output, input, transport, async_op)

    def all_reduce(self, tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        """Shardwright's replicas call it for their gradients."""
        if self.mode is ReplayMode.TRANSPORT or not tensor.is_floating_point():
            return self._gloo_all_reduce(tensor, op, group, async_op)
        return self._run_collective("all_reduce", tensor, tensor, None, async_op)

    def replace_all_reduce(self, model: nn.Module) -> None:
        """Make the all-reduce of each `DistributedDataParallel` in `model` take its modelled time, and sum nothing."""
        collections = [module for _, module in named_modules(model) if isinstance(module, ShardedEmbeddingModule)]
        for module in {*model.modules(), *(lookup for collection in collections for lookup in lookups_of(collection))}:
            if isinstance(module, DistributedDataParallel):
                module.broadcast_buffers = False
                module.register_comm_hook(None, self._run_all_reduce_hook)

    def _run_all_reduce_hook(self, _state, bucket):
        self._run_collective("all_reduce", bucket.buffer(), bucket.buffer(), None, async_op=False)
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    def _run_collective(self, operation: str, output: Tensor, input: Tensor, transport: Callable | None, async_op):
        if self.mode is ReplayMode.REPLAY:
            work = self._replay_message(output)
            return work if async_op else work.wait()
        is_integer = not output.is_floating_point()
        if transport and (is_integer or self.mode is ReplayMode.TRANSPORT):
            received = torch.empty(output.shape, dtype=output.dtype)
            transport(received, input.detach().cpu().contiguous())
            output.detach().copy_(received)
        if self.mode is ReplayMode.RECORD:
            byte_count = torch.tensor(max(output.nbytes, input.nbytes))
            dist.all_reduce(byte_count, dist.ReduceOp.MAX)
            seconds = {link: estimate_link_seconds(link, operation, int(byte_count)) for link in LINKS}
            delay_cycles = {link: int(delay * self._cycles_per_second) for link, delay in seconds.items()}
            self.messages.append(Message(int(byte_count), output.clone() if is_integer else None, delay_cycles))
        return _EventWork()

    def _replay_message(self, output: Tensor) -> _EventWork:
        message = self.messages[0]
        self.messages.rotate(-1)  # Freeing it here would be timed.
        if message.payload is not None:
            output.copy_(message.payload)
        if self._stream is None:
            return _EventWork()
        current_stream = torch.cuda.current_stream()
        self._stream.wait_stream(current_stream)
        torch.cuda.set_stream(self._stream)
        keep_gpu_busy(message.delay_cycles[self.link])
        torch.cuda.set_stream(current_stream)
        return _EventWork(self._stream.record_event())


def wait_for_turn() -> Iterator[None]:
    """Yields once on each rank, while the other ranks wait."""
    for rank in range(dist.get_world_size()):
        dist.barrier()
        if rank == dist.get_rank():
            yield
    dist.barrier()


def _measure_clock_rate() -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in wait_for_turn():
        keep_gpu_busy(CALIBRATION_CYCLES)
        start.record()
        keep_gpu_busy(CALIBRATION_CYCLES)
        end.record()
        end.synchronize()
    return CALIBRATION_CYCLES / (start.elapsed_time(end) / 1000)
