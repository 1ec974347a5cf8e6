"""Times that a collection costs every rank, whichever ranks hold its tables."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ..schemes.data_flow import DataFlow
from ..schemes.registry import BASELINE
from ..schemes.scheme import Scheme
from ..schemes.work import Demand
from .interconnect import Interconnect
from .workload import Workload

WEIGHT_GRADIENT_COLLECTIVES = 2


class FixedTimes(NamedTuple):
    """Milliseconds. The first two are the collectives' latency."""

    input_ms: float = 0.0
    output_ms: float = 0.0
    host_ms: float = 0.0


class CollectionProfile(NamedTuple):
    """Everything about a collection that its fixed times depend on."""

    sends_requests: bool
    sequence: bool
    gets_gradients: bool
    has_weight_gradients: bool
    inference: bool  # The host's time in serving has not been measured, and is left out.


class FixedCostModel:
    def __init__(
        self, workload: Workload, links: Interconnect, get_routing_ms: Callable[[DataFlow, bool], float]
    ) -> None:
        """`get_routing_ms` gives a flow's measured fixed time in a pooled or sequence collection."""
        self._cluster = workload.cluster
        self._links = links
        self._get_routing_ms = get_routing_ms
        self._costs = workload.cluster.hardware.get_call_costs()
        flags = workload.sends_requests, workload.sequence, workload.gets_gradients
        columns = (*flags, workload.has_weight_gradients, workload.inference)
        by_collection = ((np.bincount(workload.collection, column) > 0).tolist() for column in columns)
        self.profiles = list(map(CollectionProfile, *by_collection))
        self.estimate_scheme_times = cache(self._estimate_scheme_times)

        table_host_ms = [
            table.zch.get_host_ms(self._cluster.device) if table.zch else (0, 0) for table in workload.tables
        ]
        self.shard_host_ms, zch_collection_ms = np.array(table_host_ms, float).T  # per table
        zch_ms = np.zeros(len(self.profiles))
        np.maximum.at(zch_ms, workload.collection, zch_collection_ms)
        is_training = not workload.inference.all()
        self.tbe_host_ms = self._costs.tbe_ms * is_training
        self.tbe_device_ms = self._costs.tbe_device_ms * is_training
        self.estimate_collection_times = cache(self._estimate_collection_times)
        times = [*map(self.estimate_collection_times, self.profiles)]
        times.append(FixedTimes(host_ms=self._costs.pipeline_ms * is_training + zch_ms.sum()))
        self.base_times = FixedTimes(*np.sum(times, 0).tolist())

    def estimate_plan_times(self, collections: Sequence[int], schemes: Sequence[Scheme]) -> FixedTimes:
        """Given each table's collection and scheme."""
        used = dict.fromkeys(zip(collections, schemes))
        times = [self.estimate_scheme_times(scheme, self.profiles[collection]) for collection, scheme in used]
        total = np.sum([self.base_times, *times], 0)
        for collection in set(collections) - {collection for collection, scheme in used if scheme.traits.saves_shards}:
            total -= self.estimate_collection_times(self.profiles[collection])
            total += self.estimate_collection_times(self.profiles[collection], is_replicated=True)
        return FixedTimes(*total.tolist())

    def _estimate_collection_times(self, profile: CollectionProfile, is_replicated: bool = False) -> FixedTimes:
        """With `is_replicated`, all of its tables are on every rank, so our runtime sends no requests."""
        costs, flow = self._costs, BASELINE.get_data_flow(profile.sends_requests)
        routing_ms = self._get_routing_ms(flow, profile.sequence)
        if not profile.sends_requests:
            return FixedTimes(host_ms=routing_ms + costs.torchrec_collection_ms * (not profile.inference))
        if self._cluster.world_size == 1 or is_replicated:
            return FixedTimes(host_ms=costs.collection_ms)
        times, call_count = self._estimate_latency(flow, profile)
        call_count += WEIGHT_GRADIENT_COLLECTIVES * profile.has_weight_gradients
        return times._replace(
            host_ms=costs.collection_ms + costs.routing_ms + routing_ms + call_count * costs.collective_ms
        )

    def _estimate_scheme_times(self, scheme: Scheme, profile: CollectionProfile) -> FixedTimes:
        """What a collection adds if any of its tables uses `scheme`."""
        costs, flow = self._costs, scheme.get_data_flow(profile.sends_requests)
        times, call_count = self._estimate_latency(flow, profile)
        if profile.sends_requests:  # Only the replicas' all-reduce is outside the collection's four all-to-alls.
            return (
                FixedTimes() if scheme.traits.saves_shards else times._replace(host_ms=call_count * costs.collective_ms)
            )
        host_ms = costs.torchrec_sharding_ms + call_count * costs.torchrec_collective_ms
        host_ms += costs.torchrec_sequence_ms * (profile.sequence and call_count > 1)
        baseline_ms = self._get_routing_ms(BASELINE.get_data_flow(uses_runtime=False), profile.sequence)
        routing_ms = max(self._get_routing_ms(flow, profile.sequence) - baseline_ms, 0.0)
        return times._replace(host_ms=host_ms * (not profile.inference) + routing_ms)

    def _estimate_latency(self, flow: DataFlow, profile: CollectionProfile) -> tuple[FixedTimes, int]:
        """Also returns the number of collectives."""
        demand = Demand.create_empty(self._cluster, profile.sequence)
        latency_ms, call_count = [0.0, 0.0], 0
        for transfer in flow.list_transfers(demand, flow.estimate_work(demand)):
            if len(transfer.ranks) > 1 and (profile.gets_gradients or transfer.phase != "backward"):
                call_ms = self._links.estimate_latency_ms(transfer.collective, transfer.ranks)
                latency_ms[transfer.phase != "input"] += transfer.calls * call_ms
                call_count += transfer.calls
        return FixedTimes(*latency_ms), call_count
