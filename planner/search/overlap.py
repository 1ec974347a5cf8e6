"""Searches for a step that is the longer of the host's time and the device's.

The inner search minimizes a sum. So it runs on the device's time plus a multiple of the host's, and runs again with
another multiple only if the side that binds could still gain. Of two equal steps the one with less device time wins,
since a dense tower adds to that.
"""

from dataclasses import replace

import numpy as np

from .cost_groups import CostGroupSearch
from .host_times import HostTimes
from .packing import Packing
from .relaxation import solve_pooled
from .space import SearchSpace
from .strategy import Effort, SearchResult, search
from .tbe_clustering import cluster_cost_groups, keep_first_cost_groups

_HOST_WEIGHTS = (0.0, 0.4, 2.0)
_MIN_GAIN = 0.02  # of the step, for another search to be run or its result preferred
_MAX_CLUSTERING_ATTEMPTS = 3
_FOLLOW_UP_EFFORT = 0.25


class OverlapSearch:
    def __init__(self, device_search: CostGroupSearch, host_times: HostTimes) -> None:
        self._device_search = device_search
        self._host = host_times

    def estimate_times(self, packing: Packing) -> tuple[float, float]:
        """The host's time that other work does not hide, and the time of the device and the links."""
        return self._host.estimate_ms(packing) - self._host.hidden_ms, self._device_search.step_ms(packing)

    def step_ms(self, packing: Packing) -> float:
        return max(self.estimate_times(packing))

    def run(self, space: SearchSpace, effort: Effort, start: Packing | None) -> SearchResult:
        space = space.keep(space.is_placeable())
        host = self._host
        if not space.is_complete:
            return SearchResult(None, np.inf)
        host_bound_ms = host.compute_bound_ms(space, self._device_search.get_collections(space))
        device_bound_ms = self._estimate_device_bound_ms(space)
        is_host_bound = effort.scale and self._estimate_unsplit_host_ms(space) > device_bound_ms
        level = len(_HOST_WEIGHTS) - 1 if is_host_bound else 0
        visited_levels = set()
        best = None
        current_effort = effort
        while 0 <= level < len(_HOST_WEIGHTS) and level not in visited_levels:
            visited_levels.add(level)
            packing, bound_ms = self._search_weighted(space, _HOST_WEIGHTS[level], current_effort, start)
            if bound_ms == np.inf:
                return SearchResult(None, np.inf)
            device_bound_ms = max(device_bound_ms, 0 if level else bound_ms)
            best = self._select(best, packing)
            current_effort = replace(effort, scale=effort.scale * _FOLLOW_UP_EFFORT)
            if packing is None or not effort.scale:
                break
            host_ms, device_ms = self.estimate_times(packing)
            if max(host_ms, device_ms) <= max(host_bound_ms - host.hidden_ms, device_bound_ms) * (1 + _MIN_GAIN):
                break
            level += 1 if host_ms > device_ms else -1
        if best and effort.scale:
            best = self._reduce_tbes(space, best, host_bound_ms - host.hidden_ms, current_effort)
        return SearchResult(best, max(host_bound_ms, device_bound_ms))

    def _estimate_device_bound_ms(self, space: SearchSpace) -> float:
        relaxation = solve_pooled(space)
        return (relaxation.bound_ms if relaxation else 0.0) + self._device_search.min_fixed_ms

    def _estimate_unsplit_host_ms(self, space: SearchSpace) -> float:
        """If every rank ran the cost group of each table's first candidate."""
        host = self._host
        cost_groups = np.unique(space.cost_group[space.starts[:-1]])
        shard_ms = host.table_ms.sum() / space.world_size
        return float(host.fixed_ms + (host.fixed_cost_ms[cost_groups] + host.tbe_ms).sum() + shard_ms - host.hidden_ms)

    def _search_weighted(
        self, space: SearchSpace, weight: float, effort: Effort, start: Packing | None
    ) -> SearchResult:
        if not weight:
            return self._device_search.run(space, effort, start)
        weighted = self._host.add_to(space, weight)
        packing, bound_ms = self._device_search.run(weighted, effort, start and start.repack(weighted))
        return SearchResult(packing and packing.repack(space), bound_ms)

    def _select(self, best: Packing | None, other: Packing | None) -> Packing | None:
        if best is None or other is None:
            return best or other
        if abs(self.step_ms(other) / self.step_ms(best) - 1) > _MIN_GAIN:
            return min(best, other, key=self.step_ms)
        return min(best, other, key=self._device_search.step_ms)

    def _reduce_tbes(self, space: SearchSpace, best: Packing, host_bound_ms: float, effort: Effort) -> Packing:
        """While the host binds, try unsplit tables with a limit on each rank's TBEs, found by bisection."""
        host, (host_ms, device_ms) = self._host, self.estimate_times(best)
        if not host.tbe_ms or host_ms <= max(device_ms, host_bound_ms) * (1 + _MIN_GAIN):
            return best
        unsplit = keep_first_cost_groups(host.add_to(space, _HOST_WEIGHTS[1]))
        cost_group_count = len(np.unique(unsplit.cost_group))
        base_ms = self._estimate_unsplit_host_ms(space) - host.tbe_ms * cost_group_count
        # A lower limit would shorten the host's time only to below the device's.
        low = min(
            max(-(-cost_group_count // space.world_size), int((device_ms - base_ms) / host.tbe_ms)), cost_group_count
        )
        high = cost_group_count
        for attempt in range(_MAX_CLUSTERING_ATTEMPTS):
            high = min(high, int((self.step_ms(best) / (1 + _MIN_GAIN) - base_ms) / host.tbe_ms))
            if low > high:
                break
            limit = (low + high) // 2 if attempt else low
            target_ms = base_ms + host.tbe_ms * limit
            clustered = cluster_cost_groups(unsplit, limit, target_ms - self._device_search.min_fixed_ms)
            if packing := clustered and search(clustered, effort, use_mip_fallback=False).packing:
                packing = packing.repack(space)
                best = self._select(best, packing) or best
            if packing and self._device_search.step_ms(packing) <= target_ms:
                high = limit - 1
            else:
                low = limit + 1
        return best
