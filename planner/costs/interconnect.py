"""How long the cluster's links take to carry a collective. Tables, the dense tower and calibration all use it."""

from collections import Counter
from functools import cache
from itertools import pairwise
from typing import Any

import networkx as nx
import numpy as np

from ..inputs.cluster import Cluster
from ..inputs.hardware import BYTES_PER_MS, Collective
from ..schemes.work import CollectiveName

NETWORK = "network"


class Interconnect:
    """Every rank has one link to its pod's switch and one to the network. Times are ms per byte at rated speed."""

    def __init__(self, cluster: Cluster) -> None:
        self._graph = nx.Graph()
        hardware = cluster.hardware
        for rank in range(cluster.world_size):
            pod = ("pod", rank // cluster.pod_ranks)
            for switch, bandwidth in ((pod, hardware.intra_host_bandwidth), (NETWORK, hardware.inter_host_bandwidth)):
                if switch != NETWORK or cluster.pod_ranks < cluster.world_size:
                    self._graph.add_edge(rank, switch, ms=1 / (bandwidth * BYTES_PER_MS))
        self._cluster = cluster
        self.estimate_ms_per_byte = cache(self._estimate_ms_per_byte)
        # The graph is symmetric, so rank 0 stands for all.
        self._routes = nx.single_source_dijkstra_path(self._graph, 0, weight="ms")

    def _estimate_ms_per_byte(self, collective: CollectiveName, ranks: range) -> float:
        """An all-reduce is a reduce-scatter and an all-gather, each of which goes round a ring once."""
        if collective == "all_to_all":
            return self.estimate_all_to_all_ms_per_byte(ranks)
        return (
            self.estimate_ring_ms_per_byte(ranks) * {"reduce_scatter": 1, "all_gather": 1, "all_reduce": 2}[collective]
        )

    def estimate_bandwidth_ms(self, collective: CollectiveName, ranks: range, size: Any, beside: Any = 0) -> np.ndarray:
        """For `size` bytes of a message that is at least as large as `beside`, latency aside."""
        per_byte = self.estimate_ms_per_byte(collective, ranks)
        return size * per_byte * self._get_curve(collective).estimate_slowdown(np.maximum(size, beside) * per_byte)

    def estimate_latency_ms(self, collective: CollectiveName, ranks: range) -> float:
        return self._get_curve(collective).estimate_latency_ms(len(ranks))

    def _get_curve(self, collective: CollectiveName) -> Collective:
        return getattr(self._cluster.hardware.collectives, collective)

    def estimate_all_to_all_ms_per_byte(self, ranks: range) -> float:
        """A rank sends an equal part to each of `ranks`; its busiest link sets the pace."""
        peers_behind = Counter(self._routes[peer][1] for peer in ranks[1:])
        times = (self._graph.edges[0, switch]["ms"] * peers / len(ranks) for switch, peers in peers_behind.items())
        return max(times, default=0.0)

    def estimate_ring_ms_per_byte(self, ranks: range) -> float:
        """One pass of a ring. NCCL runs a ring per network link, so a pod's links share the crossing."""
        times = [0.0]
        neighbours = sum(self._routes[peer][1] != NETWORK for peer in ranks[1:]) + 1
        for peer in {*ranks[1:2], *ranks[1:][-1:]}:
            for link in pairwise(self._routes[peer]):
                times.append(self._graph.edges[link]["ms"] / (neighbours if NETWORK in link else 1))
        return max(times) * (len(ranks) - 1) / len(ranks)
