"""Times memory, the host link, and what sends ids and embeddings between ranks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

import numpy as np
import torch
import torch.distributed as dist
from torchrec.distributed.comm import get_local_size

from ...kernels.timing.timers import (
    time_bucketize,
    time_collective,
    time_copy,
    time_join,
    time_reorder,
)
from ..costs.interconnect import Interconnect
from ..inputs.cluster import Cluster
from ..inputs.hardware import BYTES_PER_MS, H100, NS_PER_MS, Collective, Collectives, Hardware
from ..schemes.work import CollectiveName
from .fit import fit_costs

COPY_BYTES = 2**28  # far above any cache
# Every other size is held out. On CPU they stop at CPU_MESSAGE_BYTES.
MESSAGE_BYTES = [2**power for power in range(10, 29)]
CPU_MESSAGE_BYTES = 2**24
BUCKETIZED_BAGS = 2**17
BUCKETIZED_POOLING = 8
# So large that it gets fresh pages every time, as it does among the rest of a training step.
REORDERED_SAMPLES = 8192
REORDERED_WIDTHS = [16, 32, 64, 128] * 6
JOINED_SAMPLES = 1024  # Whole steps are timed too, and tell what larger outputs add.


def measure_memory(hardware: Hardware, device: torch.device) -> Hardware:
    # A copy reads and writes each byte.
    hardware = replace(hardware, memory_bandwidth=2 * COPY_BYTES / time_copy(COPY_BYTES, device, False) / BYTES_PER_MS)
    if device.type == "cpu":
        return hardware
    if dist.is_initialized():  # With every rank copying at once, their contention for the link is in the timing.
        dist.barrier()
        hardware = replace(hardware, host_link_efficiency=H100.host_link_efficiency)
    return replace(hardware, host_link_bandwidth=COPY_BYTES / time_copy(COPY_BYTES, device, True) / BYTES_PER_MS)


def _create_interconnect(hardware: Hardware, world_size: int) -> Interconnect:
    return Interconnect(Cluster.create_uniform(hardware, world_size, get_local_size(world_size), 0, 0))


def fit_collective(preset: Collective, ranks: int, wire_ms: np.ndarray, times: np.ndarray) -> Collective:
    """One job size cannot tell the fixed latency from that per rank, so they keep the proportion of `usual`."""
    counts = np.column_stack([np.full(len(times), preset.estimate_latency_ms(ranks)), np.sqrt(wire_ms / 1000), wire_ms])
    latency, ramp, slowdown = fit_costs(counts, times).tolist()
    return Collective(preset.latency * latency, preset.per_rank * latency, ramp, 1 / max(slowdown, 0.1))


def _measure_bus_bandwidth(size: int, device: torch.device, group: dist.ProcessGroup, far_share: float) -> float:
    return int(size) * far_share / time_collective("all_to_all", size, device, group) / BYTES_PER_MS


def measure_collectives(hardware: Hardware, device: torch.device) -> tuple[Hardware, Sequence[float]]:
    """Every rank must call it. Also returns the relative errors on the message sizes that were not fitted."""
    world_size = dist.get_world_size()
    world_group = dist.group.WORLD
    assert world_group
    local = get_local_size(world_size)
    sizes = np.array([size for size in MESSAGE_BYTES if device.type == "cuda" or size <= CPU_MESSAGE_BYTES])
    if local > 1:
        host = world_group if local == world_size else dist.new_subgroups(local)[0]
        hardware = replace(
            hardware, intra_host_bandwidth=_measure_bus_bandwidth(sizes[-1], device, host, 1 - 1 / local)
        )
    if local < world_size:
        hardware = replace(
            hardware,
            inter_host_bandwidth=_measure_bus_bandwidth(sizes[-1], device, world_group, 1 - local / world_size),
        )
    elif device.type == "cpu":  # Gloo uses sockets within a host too, so a network can only be slower.
        hardware = replace(hardware, inter_host_bandwidth=hardware.intra_host_bandwidth)
    fitted = []
    errors = []
    for name, preset in zip(get_args(CollectiveName), hardware.collectives, strict=True):
        times = np.array([time_collective(name, size, device, world_group) for size in sizes.tolist()])
        wire_ms = sizes * _create_interconnect(hardware, world_size).estimate_ms_per_byte(name, range(world_size))
        trial = fit_collective(preset, world_size, wire_ms[::2], times[::2])
        errors += np.abs(
            (trial.estimate_latency_ms(world_size) + wire_ms * trial.estimate_slowdown(wire_ms)) / times - 1
        )[1::2].tolist()
        fitted.append(fit_collective(preset, world_size, wire_ms, times))
    return replace(hardware, collectives=Collectives(*fitted)), errors


def measure_routing_operators(hardware: Hardware, device: torch.device) -> Hardware:
    """With the costs of TorchRec's routing operators."""
    world_size = dist.get_world_size()
    ms = time_bucketize(BUCKETIZED_BAGS, BUCKETIZED_POOLING, world_size, device)
    hardware = replace(hardware, bucketize_ns=ms * NS_PER_MS / (BUCKETIZED_BAGS * (BUCKETIZED_POOLING + 1)))
    reorder_ns, join_ns = (
        timer(samples, REORDERED_WIDTHS, device) * NS_PER_MS / (samples * sum(REORDERED_WIDTHS))
        for timer, samples in ((time_reorder, REORDERED_SAMPLES), (time_join, JOINED_SAMPLES))
    )
    return replace(hardware, reorder_ns=reorder_ns, join_ns=join_ns)
