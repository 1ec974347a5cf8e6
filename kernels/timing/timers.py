"""Times lookups, ZCH, host transfers, routing and collectives on the local device, in milliseconds."""

import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.permute_pooled_embedding_modules_split import PermutePooledEmbeddingsSplit
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import bucketize_kjt_before_all2all

from ..private import keep_gpu_busy
from .lookups import TbeInput

STEPS = 6  # the first is a warm-up
_PIPELINE_WARMUP_STEPS = 3  # until the pipeline holds only the new batches
HEAD_START_CYCLES = 6 * 10**6  # about 3 ms, which is more than the host takes to launch a TBE's kernels


class LookupTime(NamedTuple):
    forward: float
    backward: float


def _read_wall_clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() * 1000


def _read_clock(device: torch.device) -> float:
    """Work on one thread is timed by that thread's own clock, which stops while other processes have the core."""
    return (
        time.thread_time() * 1000 if device.type == "cpu" and torch.get_num_threads() == 1 else _read_wall_clock(device)
    )


def _get_lower_quartile(times: Sequence[float]) -> float:
    """The lower quartile after the warm-up: other work on the machine only ever adds time."""
    return float(np.quantile(times[1:], 0.25))


def _start_stopwatch(device: torch.device, tbe_count: int) -> Callable[[], float]:
    """Starts it, and gives the function that reads it.

    A GPU is held back until the host is ahead of it, as in training. Otherwise it would time the host's launches.
    """
    if device.type != "cuda":
        started = _read_clock(device)
        return lambda: _read_clock(device) - started
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    keep_gpu_busy(tbe_count * HEAD_START_CYCLES)
    start.record()

    def read() -> float:
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    return read


def time_lookups(tbes: Sequence[Any], steps: Iterable[Sequence[TbeInput]], device: torch.device) -> LookupTime:
    """Each step runs once, the first as a warm-up: a repeated one would find its rows in the processor's cache."""
    if not tbes:
        return LookupTime(0.0, 0.0)
    forward = []
    backward = []
    for inputs in steps:
        elapsed = _start_stopwatch(device, len(tbes))
        outputs = [
            tbe(ids, offsets, per_sample_weights=weights)
            for tbe, (ids, offsets, weights) in zip(tbes, inputs, strict=True)
        ]
        forward.append(elapsed())
        gradients = [torch.full_like(output, 1e-3) for output in outputs]
        for tbe in tbes:
            tbe.zero_grad()
        elapsed = _start_stopwatch(device, len(tbes))
        with warnings.catch_warnings():  # FBGEMM's dense kernel has a harmless deprecation notice.
            warnings.filterwarnings("ignore", "fbgemm::dense_embedding")
            torch.autograd.backward(outputs, gradients)
        backward.append(elapsed())
    return LookupTime(_get_lower_quartile(forward), _get_lower_quartile(backward))


def time_zch(module: Any, fill: torch.Tensor, batches: Sequence[torch.Tensor], interval: int) -> float:
    """An average step of a managed-collision module that holds the ids in `fill`, over whole eviction intervals."""

    def run(steps: Iterable[torch.Tensor]) -> float:
        start = _read_clock(fill.device)
        for ids in steps:
            module({"ids": JaggedTensor(ids, lengths=ids.new_full((1,), len(ids)))})
            module.evict()
        return (_read_clock(fill.device) - start) / interval

    # TorchRec sizes its history by the first batch, which therefore must not be the smallest.
    run([torch.cat([fill, batches[0]]), *batches[1:interval]])
    return _get_lower_quartile([run(batches[first : first + interval]) for first in range(0, len(batches), interval)])


def _time_action(
    action: Callable[[], object], clock: Callable[[], float], before: Callable[[], object] = tuple
) -> float:
    times = []
    for _ in range(STEPS):
        before()
        start = clock()
        action()
        times.append(clock() - start)
    return _get_lower_quartile(times)


def time_copy(size: int, device: torch.device, from_host: bool) -> float:
    """Copying `size` bytes into the device's memory, from there or from pinned host memory."""
    target = torch.empty(size, dtype=torch.uint8, device=device)
    pinned = from_host and device.type == "cuda"
    source = torch.ones(size, dtype=torch.uint8, device="cpu" if from_host else device, pin_memory=pinned)
    return _time_action(lambda: target.copy_(source, non_blocking=True), lambda: _read_clock(device))


def time_collective(name: str, size: int, device: torch.device, group: dist.ProcessGroup) -> float:
    """The slowest rank's time, when each rank's whole buffer has `size` bytes. Every rank of `group` must call it."""
    part = torch.ones(max(1, size // 4 // group.size()), device=device)
    buffer, other = (part.repeat(group.size()) for _ in range(2))
    warnings.filterwarnings("ignore", "`torch.distributed.*_tensor` is deprecated")  # TorchRec calls these too
    actions: dict[str, Callable[[], object]] = {
        "all_to_all": lambda: dist.all_to_all_single(other, buffer, group=group),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, buffer, group=group),
        "all_gather": lambda: dist.all_gather_into_tensor(buffer, part, group=group),
        "all_reduce": lambda: dist.all_reduce(buffer, group=group),
    }
    return _time_together(actions[name], device, group)


def _time_together(action: Callable[[], object], device: torch.device, group: dist.ProcessGroup) -> float:
    return _reduce_max_ms(
        _time_action(action, lambda: _read_wall_clock(device), lambda: dist.barrier(group)), device, group
    )


def _reduce_max_ms(ms: float, device: torch.device, group: dist.ProcessGroup | None) -> float:
    slowest = torch.tensor(ms, device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
    return float(slowest)


def time_bucketize(bags: int, pooling: int, shards: int, device: torch.device) -> float:
    """Sorting one feature's ids to the row shards that hold them."""
    rows = 2**20
    ids = torch.randint(rows * shards, (bags * pooling,), device=device)
    batch = KeyedJaggedTensor(["ids"], ids, lengths=ids.new_full((bags,), pooling))
    block_sizes = ids.new_tensor([rows])
    return _time_action(lambda: bucketize_kjt_before_all2all(batch, shards, block_sizes), lambda: _read_clock(device))


def time_reorder(samples: int, widths: list[int], device: torch.device) -> float:
    """Putting column shards' outputs in order, and their gradients back."""
    reorder = PermutePooledEmbeddingsSplit(widths, list(reversed(range(len(widths)))), device)
    outputs = torch.ones(samples, sum(widths), device=device, requires_grad=True)
    return _time_action(lambda: torch.autograd.grad(reorder(outputs), outputs, outputs), lambda: _read_clock(device))


def time_join(samples: int, widths: list[int], device: torch.device) -> float:
    """Copying outputs' columns into another order, and their gradients back."""
    outputs = torch.ones(samples, sum(widths), device=device)
    return 2 * _time_action(
        lambda: torch.cat(outputs.split_with_sizes(widths, 1)[::-1], 1), lambda: _read_clock(device)
    )


def time_steps(
    step: Callable[[KeyedJaggedTensor], None], batches: Sequence[KeyedJaggedTensor], device: torch.device
) -> float:
    """The mean of consecutive steps under a training pipeline. Every rank must call it.

    Ranks delay each other in some steps and not in others, so the fastest steps would be too optimistic.
    """
    for batch in batches[:_PIPELINE_WARMUP_STEPS]:
        step(batch)
    dist.barrier()
    start = _read_wall_clock(device)
    for batch in batches:
        step(batch)
    return _reduce_max_ms((_read_wall_clock(device) - start) / len(batches), device, dist.group.WORLD)
