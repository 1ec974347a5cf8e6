"""A device's speeds: the coefficients of the cost model."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..common.errors import InvalidInputError, require_known, require_number, require_positive

GIB = 2**30
NS_PER_MS = 1e6
BYTES_PER_MS = 1e6  # at 1 GB/s
MAX_COEFFICIENT = 10**18  # far beyond any machine, and keeps times finite

ID_BYTES = 8
CACHE_WAYS = 32  # of FBGEMM's cache, on NVIDIA GPUs
SECTOR_BYTES = 32  # the least that an NVIDIA GPU reads from memory
# Four radix passes over a 32-bit row number, each reading and writing an 8-byte key and an 8-byte value.
SORT_BYTES_PER_ID = 4 * 2 * 16
# A training pipeline sends the next batch's ids beside this batch's kernels, but on the links that its outputs use.
# Likewise a prefetch pipeline moves rows beside a dense tower. The model takes half of either as hidden.
HIDDEN_SHARE = 0.5
# Rows come from further away as an array outgrows the processor's caches. Two sizes cover CPUs' and GPUs' levels.
NEAR_CACHE_BYTES = 2**21
FAR_CACHE_BYTES = 2**25


def estimate_cache_miss_fraction(cache_bytes: int, array_bytes: np.ndarray) -> np.ndarray:
    """From 0 for an array that fits in the cache, to 1 for a far larger one."""
    return array_bytes / (array_bytes + cache_bytes)


class Collective(NamedTuple):
    """time = latency + per_rank x ranks + ramp x sqrt(wire) + wire / efficiency, all in microseconds.

    `wire` is the time at the link's rated bandwidth. The square root is what keeps mid-sized messages below it.
    """

    latency: float
    per_rank: float
    ramp: float
    efficiency: float

    def estimate_latency_ms(self, ranks: int) -> float:
        return (self.latency + self.per_rank * ranks) / 1000 if ranks > 1 else 0.0

    def estimate_slowdown(self, wire_ms: np.ndarray) -> np.ndarray:
        """Time over wire time, latency aside, for a message of this size."""
        return 1 / self.efficiency + self.ramp / np.sqrt(np.maximum(wire_ms * 1000, 1e-9))


class Collectives(NamedTuple):
    all_to_all: Collective
    reduce_scatter: Collective
    all_gather: Collective
    all_reduce: Collective


# Least squares on log time over the nccl-tests runs in NVIDIA's aiconfigurator (A100, H100, H200 and B200;
# 2 to 8 GPUs; 512 B to 512 MiB). The median error is 13 to 20%.
NCCL = Collectives(
    all_to_all=Collective(8.7, 0.21, 4.8, 0.74),
    reduce_scatter=Collective(5.1, 0.91, 4.4, 0.72),
    all_gather=Collective(4.8, 1.02, 5.5, 0.75),
    all_reduce=Collective(3.9, 1.87, 4.8, 0.83),
)


@dataclass(frozen=True)
class CallCosts:
    """Milliseconds per training step that do not depend on the batch size. All but the last are the host's."""

    pipeline_ms: float = 0.0  # the training pipeline and the optimizer's step, with no table
    tbe_ms: float = 0.0  # for each TBE of the rank, forward and backward
    # Under our sharders, for each collection:
    collection_ms: float = 0.0
    routing_ms: float = 0.0  # on several ranks
    collective_ms: float = 0.0  # for each collective
    # Under TorchRec's:
    torchrec_collection_ms: float = 0.0
    torchrec_sharding_ms: float = 0.0  # for each sharding type that a collection uses
    torchrec_collective_ms: float = 0.0  # for each collective, with the Python code around it
    torchrec_sequence_ms: float = 0.0  # for each sharding type of a sequence collection, on several ranks
    tbe_device_ms: float = 0.0  # the device's time in a TBE's kernels for an empty batch

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_number(name, value, 0, MAX_COEFFICIENT)

    def scale_host_times(self, factor: float) -> "CallCosts":
        return replace(self, **{name: ms * factor for name, ms in vars(self).items() if name != "tbe_device_ms"})


class H100:
    """Measured on an H100 80GB HBM3 in a virtual machine. docs/calibration.md has the methods."""

    memory_share = 2916 / 3350  # of the rated bandwidth, when gathering rows of 256 bytes or more
    least_row_bytes = 109.0
    host_link_bandwidth = 52.0  # copying
    host_link_efficiency = 50 / 52  # gathering rows of 512 bytes from 2 GiB
    least_host_row_ns = 9.3
    host_translation_ns = 32.5
    host_translation_bytes = 2 * GIB
    call_costs = CallCosts(
        pipeline_ms=0.57,
        tbe_ms=0.4,
        collection_ms=0.3,
        routing_ms=0.5,
        collective_ms=0.09,
        torchrec_collection_ms=0.76,
        torchrec_sharding_ms=0.2,
        torchrec_collective_ms=0.275,
        torchrec_sequence_ms=1.2,
        tbe_device_ms=0.05,
    )


@dataclass(frozen=True)
class KernelCosts:
    """Nanoseconds for one of each count in `costs.measured`."""

    forward: dict[str, float]
    backward: dict[str, float]

    def __post_init__(self) -> None:
        for name, cost in (*self.forward.items(), *self.backward.items()):
            require_number(f"The cost of {name}", cost, 0)


def is_lookup(kind: str) -> bool:
    """Whether this kind of `KernelCosts` is a TBE's."""
    return not kind.startswith(("zch", "routing"))


@dataclass(frozen=True)
class Hardware:
    """Bandwidths are in GB/s per rank and direction."""

    name: str
    device: str  # "cuda" or "cpu"
    hbm_bytes: int
    memory_bandwidth: float  # of the memory that lookups run in
    host_link_bandwidth: float
    intra_host_bandwidth: float
    inter_host_bandwidth: float
    backward_multiplier: float = 2.0  # a row is read once going forward; read and written going back
    weighted_backward_multiplier: float = 1.0
    least_row_bytes: float = H100.least_row_bytes  # narrower rows take as long as this
    # PCIe carries 24 bytes of header per 128-byte read, and two GPUs of a DGX A100 share each switch's uplink.
    host_link_efficiency: float = 128 / (128 + 24) / 2
    least_host_row_ns: float = H100.least_host_row_ns  # no row crosses the host link sooner
    # A GPU caches the address translations of this much host memory. A row outside it takes `host_translation_ns`.
    host_translation_bytes: float = H100.host_translation_bytes
    host_translation_ns: float = H100.host_translation_ns
    bucketize_ns: float = 0.0  # to sort an id or a bag to its row shard
    reorder_ns: float = 0.0  # for TorchRec to put an output of a column shard in its place, and its gradient back
    join_ns: float | None = None  # to copy an output into the collection's, and its gradient out, if it was measured
    sharding_overhead_ms: float = 0.0  # on a CPU without `call_costs`, its `torchrec_sharding_ms`
    call_costs: CallCosts | None = None  # if they were measured
    collectives: Collectives = NCCL
    # By kind of kernel, from calibration. Without them, lookups and ZCH are priced by the bytes that they move.
    kernel_costs: dict[str, KernelCosts] = field(default_factory=dict, hash=False, repr=False)

    def __post_init__(self) -> None:
        require_known("compute device", self.device, ("cuda", "cpu"))
        for name, value in vars(self).items():
            if name.endswith(("_ns", "_ms")):
                require_number(name, value or 0, 0, MAX_COEFFICIENT)
            elif name not in ("name", "device", "hbm_bytes", "collectives", "kernel_costs", "call_costs"):
                require_positive(name, value, MAX_COEFFICIENT)
        for name, (*delays, efficiency) in self.collectives._asdict().items():
            require_positive(f"The efficiency of {name}", efficiency)
            for delay in delays:
                require_number(f"Each latency of {name}", delay, 0, MAX_COEFFICIENT)
        if self.kernel_costs and not any(map(is_lookup, self.kernel_costs)):
            raise InvalidInputError("kernel_costs has the costs of ZCH or routing, but of no lookup")

    def get_call_costs(self) -> CallCosts:
        """`call_costs`, or else an H100 host's for any GPU. A CPU's `kernel_costs` include most of its own."""
        if self.call_costs:
            return self.call_costs
        return H100.call_costs if self.device == "cuda" else CallCosts(torchrec_sharding_ms=self.sharding_overhead_ms)

    @property
    def copy_ns(self) -> float:
        """`join_ns`, or else the time to read and write an fp32 value in each direction."""
        return 4 * 4 / self.memory_bandwidth if self.join_ns is None else self.join_ns


def _load_cpu_preset() -> Hardware:
    """The output of `shardwright calibrate` on two gloo ranks of an AMD EPYC (Zen 5), with one thread each."""
    stored = json.loads(Path(__file__).with_name("cpu_profile.json").read_bytes())["hardware"]
    collectives = Collectives(*(Collective(*coefficients) for coefficients in stored["collectives"]))
    costs = {kind: KernelCosts(**pass_costs) for kind, pass_costs in stored["kernel_costs"].items()}
    calls = CallCosts(**stored["call_costs"]) if stored.get("call_costs") else None
    return Hardware(**{**stored, "name": "cpu", "collectives": collectives, "kernel_costs": costs, "call_costs": calls})


def _create_gpu_preset(name: str, hbm_gib: int, rated_bandwidth: int, pcie: int, nvlink: int, network: int) -> Hardware:
    gpu = Hardware(name, "cuda", hbm_gib * GIB, round(rated_bandwidth * H100.memory_share), 32, nvlink, network)
    if pcie == 4:
        return gpu
    return replace(gpu, host_link_bandwidth=H100.host_link_bandwidth, host_link_efficiency=H100.host_link_efficiency)


# SXM parts, from NVIDIA's aiconfigurator (systems/*.yaml), stas00/ml-engineering and MLPerf system descriptions.
# Usable memory is a little under the label: about 78 GiB on an H100 and 139 on an H200.
PRESETS = {
    hardware.name: hardware
    for hardware in (
        _create_gpu_preset("a100-40", 39, 1555, pcie=4, nvlink=300, network=25),
        _create_gpu_preset("a100-80", 78, 2039, pcie=4, nvlink=300, network=25),
        _create_gpu_preset("h100-80", 78, 3350, pcie=5, nvlink=450, network=50),
        _create_gpu_preset("h200", 139, 4800, pcie=5, nvlink=450, network=50),
        _create_gpu_preset("b200", 178, 7700, pcie=5, nvlink=900, network=50),
        _load_cpu_preset(),
    )
}


def find_gpu_preset(name: str, memory_bytes: int) -> Hardware:
    """For a device such as "NVIDIA H100 80GB HBM3": of the presets that it names, or of all, the nearest in memory."""
    gpus = [preset for preset in PRESETS.values() if preset.device == "cuda"]
    named = [preset for preset in gpus if preset.name.split("-")[0] in name.lower()]
    return min(named or gpus, key=lambda preset: abs(preset.hbm_bytes - memory_bytes))
