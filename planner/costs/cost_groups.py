"""Groups candidates by the fixed cost that the first of them brings, for the search.

Under TorchRec's sharders a cost group is a collection's sharding type, with its collectives and its TBE. Under ours it
is a collection's TBE: one shard width on one compute kernel.
"""

from dataclasses import replace

import numpy as np

from ..search import CostGroups, HostTimes, SearchSpace
from .fixed import FixedCostModel
from .joins import estimate_join_ms, estimate_join_savings_ms
from .shards import Candidates
from .workload import Workload


def assign_cost_groups(
    workload: Workload, fixed: FixedCostModel, candidates: Candidates, space: SearchSpace, requester_ms: float
) -> tuple[SearchSpace, CostGroups, HostTimes]:
    """The search space's and the cost groups' times are the device's and the links'. `requester_ms` is in every plan's
    step.
    """
    table = candidates.table
    collection = workload.collection[table]
    sends_requests = workload.sends_requests[table]
    kinds = np.where(sends_requests, _number_tbe_kinds(workload, candidates), candidates.scheme)
    kind_count = max(int(kinds.max()) + 1, len(candidates.schemes))
    cost_group = collection * kind_count + kinds

    # Any one candidate stands for its cost group.
    example = np.full(workload.collection_count * kind_count, -1)
    example[cost_group] = np.arange(len(cost_group))
    latency_ms, host_ms = np.zeros((2, len(example)))
    for number, index in zip(np.flatnonzero(example >= 0).tolist(), example[example >= 0].tolist()):
        scheme = candidates.schemes[candidates.scheme[index]]
        times = fixed.estimate_scheme_times(scheme, fixed.profiles[collection[index]])
        latency_ms[number], host_ms[number] = times.input_ms + times.output_ms, times.host_ms

    # Nearly every plan has the TBE of each table's first candidate, so the search takes those as given.
    first = space.starts[:-1]
    is_constant = np.zeros(len(example), bool)
    is_constant[cost_group[first][sends_requests[first] & ~candidates.kernel_traits.dense[first]]] = True

    is_modelled = np.bincount(table, ~candidates.kernel_traits.modelled) == 0
    savings_ms = np.zeros((workload.collection_count, kind_count))
    savings_ms[:, : len(candidates.schemes)] = estimate_join_savings_ms(workload, candidates.schemes, is_modelled)
    constant = fixed.base_times
    fixed_ms = constant.input_ms + constant.output_ms + requester_ms + estimate_join_ms(workload, is_modelled).sum()
    cost_groups = CostGroups(
        savings_ms, candidates.optional_schemes, fixed_ms + fixed.tbe_device_ms * is_constant.sum()
    )
    host_times = HostTimes(
        fixed_ms=constant.host_ms,
        fixed_cost_ms=host_ms,
        tbe_ms=fixed.tbe_host_ms,
        table_ms=fixed.shard_host_ms,
        is_constant=is_constant,
        min_tbe_count=_count_required_tbes(workload, candidates, space),
        hidden_ms=workload.tower_step_ms,
    )
    return (
        replace(space, cost_group=cost_group, fixed_cost_ms=latency_ms + fixed.tbe_device_ms * ~is_constant),
        cost_groups,
        host_times,
    )


def _number_tbe_kinds(workload: Workload, candidates: Candidates) -> np.ndarray:
    """Per candidate, the index of its width and kernel among those of its collection."""
    is_used = np.bincount(candidates.width) > 0
    width_index = (is_used.cumsum() - 1)[candidates.width]
    pair = width_index * len(candidates.kernels) + candidates.kernel
    collection = workload.collection[candidates.table]
    has_pair = np.zeros((workload.collection_count, pair.max() + 1), bool)
    has_pair[collection, pair] = True
    return (has_pair.cumsum(1) - 1)[collection, pair]


def _count_required_tbes(workload: Workload, candidates: Candidates, space: SearchSpace) -> int:
    """Over all ranks: one for each collection, or for each width that one of its tables cannot avoid."""
    min_width = space.compute_table_min(candidates.width)
    max_width = -space.compute_table_min(-candidates.width)
    has_one_width = workload.sends_requests & (min_width == max_width)
    required = set(zip(workload.collection[has_one_width].tolist(), min_width[has_one_width].tolist()))
    return len(required) + workload.collection_count - len({collection for collection, _ in required})
