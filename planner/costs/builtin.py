"""What the analytic and the calibrated cost model share: memory, links, and how a step is composed.

A batch's kernels and collectives depend on each other, so their times add up. On a GPU the host launches them ahead of
time, and the step is the longer of the host's time and that sum. On a CPU one processor does both.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..inputs.cluster import HBM, HOST
from ..inputs.hardware import BYTES_PER_MS, HIDDEN_SHARE, NS_PER_MS, SORT_BYTES_PER_ID
from ..inputs.problem import Problem
from ..inputs.zch import Zch
from ..schemes.compute_kernels import MODELLED_KERNELS, ComputeKernel
from ..schemes.data_flow import DataFlow, PhaseValues
from ..schemes.request_flows import ENTRY_SORT_BYTES
from ..schemes.scheme import Placement
from ..schemes.work import FLOAT_BYTES, Demand, Work
from ..search import SearchSpace
from .cost_groups import assign_cost_groups
from .fixed import FixedCostModel
from .host_link import count_offloaded_bytes, estimate_fetch_ms, estimate_mean_region_bytes
from .interconnect import Interconnect
from .joins import estimate_plan_join_ms
from .memory import estimate_shard_memory
from .model import COMPONENTS, DISTRIBUTION_COMPONENTS, Estimator, SearchCosts, StepTimes, Times
from .peaks import Temporaries
from .shards import Candidates, sum_by_rank
from .tbe_groups import count_tbes
from .workload import Workload, group_by_table

# FBGEMM's time for each id, as bytes of memory traffic: to find its row in a cache, and to lock that row while it
# is prefetched. They are fitted to kernel times on an H100.
CACHE_LOOKUP_BYTES = 2000
CACHE_LOCK_BYTES = 6000
ADAPTIVE_LOOKUP_BYTES = 1000  # The same for the adaptive cache's slot map. It is assumed, not fitted.
# A replica's gradient is zeroed and written; the dense optimizer reads it, and reads and writes the weights and
# two moments.
DENSE_UPDATE_PASSES = 2 + 1 + 2 * 3
# The search does not balance host regions, so it assumes that a shard's neighbours make up this many average ones.
REGION_MARGIN = 3
_LARGE_MESSAGE_BYTES = 2**30
_CHUNK_SIZE = 32_768  # candidates estimated at once, which keeps the temporaries in cache
_INPUT, _OUTPUT = DISTRIBUTION_COMPONENTS


class ShardTimes(NamedTuple):
    components: Times
    link_ms: np.ndarray  # the part of their sum in which data crosses a link


class BuiltinCostModel(ABC):
    name = "built-in model"
    modelled_kernels: tuple[ComputeKernel, ...] = MODELLED_KERNELS
    prices_other_clusters = True
    hidden_share: float | None = HIDDEN_SHARE
    follows_memory_bandwidth: bool
    is_synchronous: bool  # whether every rank waits for the slowest in each collective

    def __init__(self, problem: Problem, estimator: Estimator | None = None) -> None:
        self.problem = problem
        self.estimator = estimator
        self.workload = Workload(problem)
        self.temporaries = Temporaries(self.workload)
        self.capacities = problem.cluster.get_budgets()
        # Many tables together fill memory finely even in coarse steps; a few need fine ones.
        self.load_factor_step = 1 if len(problem.tables) < 64 else 2 if len(problem.tables) < 4096 else 6
        self._hardware = problem.cluster.hardware
        self._bytes_per_ms = self._hardware.memory_bandwidth * BYTES_PER_MS
        self._links = Interconnect(problem.cluster)
        if problem.replicas:
            self._job_links = Interconnect(replace(problem.replicas.job, hardware=self._hardware))
        self._fixed = FixedCostModel(self.workload, self._links, self._get_fixed_routing_ms)

    @abstractmethod
    def _estimate_lookup_ms(self, shards: Candidates, work: Work) -> tuple[np.ndarray, np.ndarray]:
        """The forward and backward pass of unweighted lookups in device memory."""

    def _estimate_zch_ms(self, zch: Zch, slots: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return zch.estimate_device_ms(slots, ids, self._hardware.device, self._bytes_per_ms)

    def _estimate_copy_ms(self, flow: DataFlow, demand: Demand, work: Work) -> PhaseValues:
        """Routing around the collectives, beyond `flow.estimate_routing_ns`."""
        input_bytes, output_bytes = flow.count_copied_bytes(demand, work)
        return input_bytes / self._bytes_per_ms, output_bytes / self._bytes_per_ms

    def _estimate_requester_ms(self) -> np.ndarray:
        """Per phase and table: a rank sorts its ids, writes its outputs and reads their gradients, under any plan."""
        workload = self.workload
        output_bytes = (1 + workload.gets_gradients) * workload.batch_output_elements * FLOAT_BYTES
        return np.array([workload.batch_ids * ENTRY_SORT_BYTES, output_bytes]) / self._bytes_per_ms

    def _get_fixed_routing_ms(self, flow: DataFlow, sequence: bool) -> float:
        """A collection's measured fixed time under `flow`, beyond the hardware's `CallCosts`."""
        return 0.0

    def estimate_candidates(self, candidates: Candidates, space: SearchSpace) -> SearchCosts:
        workload = self.workload
        distribution_ms = np.zeros(len(candidates))
        is_external = ~candidates.kernel_traits.modelled
        mean_region_bytes = estimate_mean_region_bytes(workload, candidates)
        for start in range(0, len(candidates), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            shards = candidates.take(chunk)
            work = workload.estimate_work(shards)
            miss_rates = workload.estimate_miss_rates(shards, shards.kernel_traits.caches)
            region_bytes = count_offloaded_bytes(workload, shards) + REGION_MARGIN * mean_region_bytes
            times = self.estimate_shard_times(shards, work, miss_rates, region_bytes).components
            space.ms[chunk] = sum(times)
            distribution_ms[chunk] = times.input_dist + times.output_dist
            memory = estimate_shard_memory(workload, shards, work)
            space.use[[HBM, HOST], chunk] = np.where(is_external[chunk], memory.zch, sum(memory))
        if is_external.any():
            assert self.estimator, "only TorchRec's sharders offer other kernels"
            external_ms, external_bytes = self.estimator.estimate_candidates(self.problem, candidates.take(is_external))
            space.ms[is_external] += external_ms
            space.use[:, is_external] += external_bytes

        capacity = list(space.capacity)
        device = self.temporaries.device
        requester_bytes = workload.requester_buffer_bytes.sum() * (space.world_size // len(capacity[device]))
        capacity[device] = (capacity[device] - requester_bytes).clip(0)
        space = replace(space, capacity=tuple(capacity))
        space, cost_groups, host = assign_cost_groups(
            workload, self._fixed, candidates, space, self._sum_requester_ms().sum()
        )
        synchronous_ms = distribution_ms if self.is_synchronous else None
        if self._hardware.device == "cuda":
            return SearchCosts(space, cost_groups, host, synchronous_ms)
        cost_groups = replace(cost_groups, fixed_ms=cost_groups.fixed_ms + host.constant_ms)
        return SearchCosts(host.add_to(space, weight=1), cost_groups, None, synchronous_ms)

    def estimate_step(
        self, placements: Sequence[Placement], shards: Candidates, first_ranks: np.ndarray, miss_rates: np.ndarray
    ) -> StepTimes:
        workload = self.workload
        fixed = self._fixed
        world_size = self.problem.cluster.world_size

        def sum_runs(values: np.ndarray) -> np.ndarray:
            return sum_by_rank(values, first_ranks, shards.span, world_size)

        region_bytes = sum_runs(count_offloaded_bytes(workload, shards))[first_ranks]
        # It is unknown which row shard will get the most frequent ids, so each is timed as the largest.
        max_rows = np.array([max(placement.row_counts) for placement in placements], float)
        largest = replace(shards, rows=max_rows[shards.table])
        times = self.estimate_shard_times(largest, workload.estimate_work(largest), miss_rates, region_bytes)
        rank_ms = sum_runs(np.array(times.components))
        link_ms = sum_runs(times.link_ms)

        schemes = [placement.scheme for placement in placements]
        *latency_ms, fixed_host_ms = fixed.estimate_plan_times(workload.collection.tolist(), schemes)
        has_owners = workload.sum_by_collection(np.array([scheme.traits.saves_shards for scheme in schemes])) > 0
        rank_ms[DISTRIBUTION_COMPONENTS] += (latency_ms + self._sum_requester_ms(has_owners))[:, None]
        rank_ms[_OUTPUT] += estimate_plan_join_ms(workload, placements)
        link_ms += sum(latency_ms)
        if self.is_synchronous:
            slowest = rank_ms[DISTRIBUTION_COMPONENTS].sum(0).argmax()
            rank_ms[DISTRIBUTION_COMPONENTS] = rank_ms[DISTRIBUTION_COMPONENTS, slowest, None]
            link_ms = np.maximum(link_ms, link_ms[slowest])

        tbe_counts = count_tbes(workload.tables, placements, world_size)
        rank_ms[COMPONENTS.index("lookup")] += tbe_counts * fixed.tbe_device_ms
        host_ms = fixed_host_ms + tbe_counts * fixed.tbe_host_ms
        host_ms += sum_runs(fixed.shard_host_ms[shards.table] * (shards.rows > 0))
        if self._hardware.device == "cpu":
            rank_ms[_INPUT] += host_ms
        return StepTimes(rank_ms, host_ms, link_ms, np.sum(times.components, 0))

    def estimate_kernel_ms(self, shards: Candidates, work: Work) -> tuple[np.ndarray, np.ndarray]:
        """The forward and backward pass of the TBE, without host fetches."""
        workload = self.workload
        forward_ms, backward_ms = self._estimate_lookup_ms(shards, work)
        # The gradient of per-id weights reads every row again.
        is_weighted = workload.weighted[shards.table] & ~shards.sends_rows
        weighted_ms = backward_ms * self._hardware.weighted_backward_multiplier + forward_ms
        backward_ms = np.where(is_weighted, weighted_ms, backward_ms) * workload.get_runs_backward(shards)
        bytes_per_id = CACHE_LOOKUP_BYTES + CACHE_LOCK_BYTES * workload.prefetch_pipeline[shards.table]
        bytes_per_id = np.where(shards.kernel_traits.is_adaptive, ADAPTIVE_LOOKUP_BYTES, bytes_per_id)
        cache_bytes = shards.kernel_traits.caches * work.ids * bytes_per_id
        return forward_ms + cache_bytes / self._bytes_per_ms, backward_ms

    def estimate_shard_times(
        self, shards: Candidates, work: Work, miss_rates: np.ndarray, region_bytes: np.ndarray
    ) -> ShardTimes:
        """A shard on a kernel that is left to the estimator gets only its ZCH time."""
        workload = self.workload
        table = shards.table
        traits = shards.kernel_traits
        forward_ms, backward_ms = self.estimate_kernel_ms(shards, work)
        weight_bytes = shards.rows * work.row_bytes
        backward_ms += (
            (traits.dense & workload.trained[table]) * DENSE_UPDATE_PASSES * weight_bytes / self._bytes_per_ms
        )

        zch_ms = np.zeros(len(shards))
        for index, positions in group_by_table(shards, workload.managed[table]):
            zch = workload.tables[index].zch
            assert zch
            zch_ms[positions] = self._estimate_zch_ms(zch, shards.rows[positions], work.ids[positions])

        fetch_ms = estimate_fetch_ms(workload, shards, work, miss_rates, region_bytes)
        input_ms, output_ms, link_ms = workload.query_flows(shards, self._estimate_distribution_ms)
        input_ms += self._estimate_deduplication_ms(shards, work)
        state_bytes = (workload.first_moment + workload.second_moment)[table] * shards.width + workload.row_state[table]
        sync_ms = ~traits.dense * self._estimate_sync_ms(weight_bytes + shards.rows * state_bytes)
        scale = traits.modelled * workload.estimate_row_imbalance(shards)
        input_ms, forward_ms, output_ms, backward_ms, fetch_ms, link_ms = (
            ms * scale for ms in (input_ms, forward_ms, output_ms + sync_ms, backward_ms, fetch_ms, link_ms + sync_ms)
        )
        return ShardTimes(Times(input_ms, zch_ms, forward_ms, output_ms, backward_ms, fetch_ms), link_ms + fetch_ms)

    def _sum_requester_ms(self, is_included: np.ndarray | bool = True) -> np.ndarray:
        """For ids and for outputs, on every rank."""
        return (self._estimate_requester_ms() * (self.workload.is_routed & is_included)).sum(1)

    def _estimate_deduplication_ms(self, shards: Candidates, work: Work) -> np.ndarray:
        """Under `use_index_dedup`, ranks sort their ids, copy each row to its repeats, and sum their gradients."""
        workload = self.workload
        table = shards.table
        copied_bytes = 2 * (1 + workload.gets_gradients[table]) * work.output_bytes
        sorted_bytes = work.ids * SORT_BYTES_PER_ID * shards.width / workload.dim[table]
        size = workload.deduplicated[table] * (copied_bytes + sorted_bytes) / workload.sent_share[table]
        return size / self._bytes_per_ms

    def _estimate_sync_ms(self, size: np.ndarray) -> np.ndarray | float:
        """A step's share of averaging `size` bytes of weights and optimizer state with the other sharding groups."""
        if (replicas := self.problem.replicas) is None:
            return 0.0
        # All of a rank's shards go in one call, which is large enough for the links' full speed.
        ms = self._job_links.estimate_bandwidth_ms(
            "all_reduce", replicas.get_replica_ranks(0), size, _LARGE_MESSAGE_BYTES
        )
        return ms / replicas.groups.sync_interval

    def _estimate_distribution_ms(self, flow: DataFlow, demand: Demand, table: np.ndarray) -> Sequence[np.ndarray]:
        """For ids; for outputs and their gradients; and the part of both that is on the links."""
        work = flow.estimate_work(demand)
        link_ms = np.zeros((2, len(table)))
        for collective, ranks, size, phase, _ in flow.list_transfers(demand, work):
            # A collective carries all of a rank's shards, so their sum sets its bandwidth. Taking the average rank's
            # sum, and not the plan's own, keeps shards' times additive.
            message_bytes = self.workload.input_message_bytes[table] if phase == "input" else demand.message_bytes
            share = {"input": 1 - HIDDEN_SHARE, "forward": 1, "backward": demand.gets_gradients}[phase]
            link_ms[int(phase != "input")] += share * self._links.estimate_bandwidth_ms(
                collective, ranks, size, message_bytes
            )
        phases = zip(link_ms, self._estimate_copy_ms(flow, demand, work), flow.estimate_routing_ns(demand, work))
        return [*(wire_ms + copy_ms + ns / NS_PER_MS for wire_ms, copy_ms, ns in phases), link_ms.sum(0)]
