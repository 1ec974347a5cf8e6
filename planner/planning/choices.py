"""A problem's candidates with their estimated costs, as the search's input."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ..costs.caches import MAX_LFU_SLOTS
from ..costs.model import CostModel
from ..costs.shards import Candidates
from ..inputs.cluster import RESOURCES
from ..inputs.problem import Problem
from ..schemes.scheme import Placement
from ..search import (
    CostGroups,
    CostGroupSearch,
    Effort,
    HostTimes,
    OverlapSearch,
    Packing,
    SearchResult,
    SearchSpace,
    TableGroup,
    estimate_synchronous_step_ms,
    search,
    search_synchronous,
)
from .candidates import enumerate_candidates
from .memory_constraints import MemoryBoundConfig, linearize_peak_memory


class SearchInput(NamedTuple):
    candidates: Candidates
    space: SearchSpace
    resources: tuple[int, ...]  # those of RESOURCES that the search space tracks
    link_ms: np.ndarray | None  # per candidate, its shard's time in collectives, if ranks wait for each other there
    cost_groups: CostGroups
    host_times: HostTimes | None  # if the host runs beside the device
    accounting: MemoryBoundConfig
    stepping: SearchSpace  # with every resource, and only what the largest shard holds during a step

    def with_memory_bound(self, model: CostModel, accounting: MemoryBoundConfig) -> "SearchInput":
        """The same choices, charged for memory in this way."""
        space = linearize_peak_memory(model, self.candidates, self.stepping, accounting)
        # A resource that no choice can exhaust would only slow the search; the device's own is kept, to be spread.
        max_bytes = -space.compute_table_min(-space.total_use).sum(1) if space.is_complete else np.zeros(len(RESOURCES))
        device = model.temporaries.device
        resources = [
            resource
            for resource, pools in enumerate(space.capacity)
            if resource == device or max_bytes[resource] > pools.min()
        ]
        return self._replace(space=space.with_resources(resources), resources=tuple(resources), accounting=accounting)

    def search(self, effort: Effort, start: Packing | None = None) -> SearchResult:
        return self._create_searcher().run(self.space, effort, start)

    def step_ms(self, packing: Packing) -> float:
        return self._create_searcher().step_ms(packing)

    def _create_searcher(self) -> CostGroupSearch | OverlapSearch:
        if self.link_ms is None:
            device_search = CostGroupSearch(self.cost_groups, search, lambda packing: packing.step_ms)
        else:
            waiting = (
                partial(search_synchronous, link_ms=self.link_ms),
                partial(estimate_synchronous_step_ms, link_ms=self.link_ms),
            )
            device_search = CostGroupSearch(self.cost_groups, *waiting)
        return OverlapSearch(device_search, self.host_times) if self.host_times else device_search

    def create_placements(self, problem: Problem, packing: Packing) -> list[Placement]:
        all_ranks = tuple(range(self.space.world_size))  # shared, as thousands of tables may need it
        return [
            self.candidates.create_placement(
                source,
                table,
                problem.cluster,
                all_ranks if self.candidates.span[source] == len(all_ranks) > 1 else packing.get_ranks(index),
            )
            for index, (table, source) in enumerate(zip(problem.tables, packing.space.source[packing.choice]))
        ]


def create_search_input(model: CostModel, finest: bool = False) -> SearchInput:
    """Short row shards and very narrow column shards seldom help on equal ranks, so there they wait for `finest`."""
    finest = finest or any(pools.min() < pools.max() for pools in model.capacities)
    candidates = enumerate_candidates(model.problem, model.load_factor_step, finest)
    space, cost_groups, host_times, link_ms = model.estimate_candidates(candidates, _create_space(model, candidates))
    too_large = candidates.kernel_traits.caches & (candidates.rows * candidates.load_factor >= MAX_LFU_SLOTS)
    space = space.keep(
        ~(too_large & model.workload.lfu[candidates.table] & ~candidates.kernel_traits.is_adaptive)[space.source]
    )
    accounting = MemoryBoundConfig(exact_row_counts=finest)
    return SearchInput(candidates, space, (), link_ms, cost_groups, host_times, accounting, space).with_memory_bound(
        model, accounting
    )


def _create_space(model: CostModel, candidates: Candidates) -> SearchSpace:
    problem = model.problem
    cluster = model.problem.cluster
    workload = model.workload
    groups = (
        *(TableGroup(problem.get_table_indices(names), 1) for names in problem.together),
        *(TableGroup(tables, cluster.pod_ranks) for tables in problem.list_embedding_towers()),
        *(TableGroup(problem.get_table_indices(names), 0) for names in problem.apart),
    )
    scope = np.full(len(problem.tables), cluster.world_size)
    for group in groups:
        scope[list(group.tables)] = scope[list(group.tables)].clip(max=group.scope or cluster.world_size)
    max_span = candidates.map_schemes(lambda scheme: scheme.get_max_span(cluster))
    return SearchSpace(
        world_size=cluster.world_size,
        tables=len(problem.tables),
        capacity=model.capacities,
        fixed_cost_ms=np.zeros(workload.collection_count * len(candidates.schemes)),
        source=np.arange(len(candidates), dtype=np.int32),
        table=candidates.table,
        scheme=candidates.scheme,
        blocks=candidates.blocks,
        span=candidates.span,
        scope=np.minimum(scope[candidates.table], max_span).astype(np.int16),
        cost_group=workload.collection[candidates.table] * len(candidates.schemes) + candidates.scheme,
        ms=np.zeros(len(candidates)),
        use=np.zeros((len(RESOURCES), len(candidates))),
        limits={
            index: np.isin(np.arange(cluster.world_size), table.constraints.ranks) * np.iinfo(np.int16).max
            for index, table in enumerate(problem.tables)
            if table.constraints.ranks
        },
        groups=groups,
    )
