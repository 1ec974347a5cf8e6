"""The compute and communication rates of a cluster, for estimating a tower's time."""

from collections.abc import Sequence
from typing import Literal

from ..costs.interconnect import Interconnect
from ..inputs.cluster import Cluster
from ..inputs.hardware import BYTES_PER_MS, PRESETS
from ..schemes.work import CollectiveName
from .config import DenseConfig
from .footprint import SegmentFootprint

# FLOPs reached per byte of memory bandwidth, for lack of `tflops`. An A100 80 GB peaks at 156 TFLOP/s in TF32;
# this takes half of that peak, and twice as much in 16 bits. For a CPU it is a guess.
ASSUMED_FLOPS_PER_BYTE = {"cuda": 156_000 / PRESETS["a100-80"].memory_bandwidth / 2, "cpu": 1.0}


class DeviceRates:
    """Rates are per rank and millisecond."""

    def __init__(self, cluster: Cluster, config: DenseConfig) -> None:
        hardware = cluster.hardware
        self.device = cluster.device
        self.world_size = cluster.world_size
        assumed = hardware.memory_bandwidth * ASSUMED_FLOPS_PER_BYTE[self.device] * (2 if config.autocast else 1) / 1000
        self.tflops = config.tflops or assumed
        self._flops = self.tflops * 1e9
        self._bandwidth = hardware.memory_bandwidth * BYTES_PER_MS
        self.host_link = hardware.host_link_bandwidth * hardware.host_link_efficiency * BYTES_PER_MS
        self._links = Interconnect(cluster)

    def estimate_compute_ms(self, segments: Sequence[SegmentFootprint], backward: bool) -> float:
        flops = sum(segment.backward_flops if backward else segment.forward_flops for segment in segments)
        traffic = sum(segment.backward_traffic if backward else segment.forward_traffic for segment in segments)
        return flops / self._flops + traffic / self._bandwidth

    def estimate_collective_ms(
        self, kind: CollectiveName | Literal["send"], size: float, ranks: int, stride: int = 1
    ) -> float:
        """An "all_gather", "all_reduce" or "send" of `size` bytes in all, among ranks that are `stride` apart."""
        if kind == "send":  # It carries all of the bytes, where an all-gather of two ranks carries half.
            kind = "all_gather"
            size = 2 * size
        group = range(0, ranks * stride, stride)
        return self._links.estimate_latency_ms(kind, group) + float(
            self._links.estimate_bandwidth_ms(kind, group, size)
        )
