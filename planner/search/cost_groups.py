"""Chooses among sets of cost groups, which moving a few tables at a time cannot do.

A cost group is a set of candidates that share one fixed cost, which a plan pays if it uses any of them. A collection
whose tables all use one group may also save the concatenation of its outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from .packing import Packing
from .relaxation import Relaxation, compute_fixed_cost_bound, relax
from .space import SearchSpace
from .strategy import OPTIMALITY_GAP_TOLERANCE, Effort, SearchResult

_MAX_LIKELY_GAP = 0.1  # between a plan and its bound
_EXTRA_EFFORT = 0.4  # for a search space that is searched as well as a smaller one

Search = Callable[[SearchSpace, Effort, Packing | None, Relaxation | None], SearchResult]


@dataclass(frozen=True)
class CostGroups:
    """Cost groups are numbered collection by collection, with the same count for each."""

    savings_ms: (
        np.ndarray
    )  # per collection and cost group, if it is the only one in use; such a cost group loads ranks alike
    optional: tuple[int, ...]  # the schemes whose availability must never lengthen the step
    fixed_ms: float  # in every step, and no less than the savings

    def compute_savings_ms(self, packing: Packing) -> np.ndarray:
        used = np.isin(np.arange(self.savings_ms.size), packing.cost_groups).reshape(self.savings_ms.shape)
        return (self.savings_ms * used).sum(1) * (used.sum(1) == 1)


class _Variant(NamedTuple):
    """A search space without some optional cost groups."""

    dropped: frozenset[int]
    space: SearchSpace
    relaxation: Relaxation
    bound_ms: float


class CostGroupSearch:
    """Searches the search space without each set of optional cost groups too, unless a bound shows that it cannot win.

    Each of those searches is the very one that would run without those schemes.
    """

    def __init__(self, cost_groups: CostGroups, search: Search, step_ms: Callable[[Packing], float]) -> None:
        """Neither `search` nor `step_ms` includes the savings or the fixed time."""
        self._cost_groups = cost_groups
        self._search = search
        self._estimate_base_ms = step_ms
        self._kinds = cost_groups.savings_ms.shape[1]

    def step_ms(self, packing: Packing) -> float:
        return (
            self._estimate_base_ms(packing)
            + self._cost_groups.fixed_ms
            - float(self._cost_groups.compute_savings_ms(packing).sum())
        )

    @property
    def min_fixed_ms(self) -> float:
        """The least that any packing's step has beyond its search space's times."""
        return self._cost_groups.fixed_ms - float(self._cost_groups.savings_ms.max(1).sum())

    def run(self, space: SearchSpace, effort: Effort, start: Packing | None) -> SearchResult:
        variants = self._list_variants(space.keep(space.is_placeable()))
        if not variants:
            return SearchResult(None, np.inf)
        full = variants[0]
        best = start and start.reindex_candidates(full.space)
        bound_ms = full.bound_ms
        # About half a table. A bound that is this far below a smaller search space's will probably spare that one's
        # search.
        likely_gap = min(space.world_size / space.tables / 2, _MAX_LIKELY_GAP)

        def get_accepted_ms(variant: _Variant) -> float:
            return variant.bound_ms * (1 + OPTIMALITY_GAP_TOLERANCE / max(effort.scale, 1) * (variant is full))

        for variant in sorted(variants, key=get_accepted_ms):
            if best and self.step_ms(best) <= get_accepted_ms(variant):
                continue
            smaller = [other.bound_ms for other in variants if other.dropped > variant.dropped]
            is_extra = variant.bound_ms > (1 - likely_gap) * min(smaller, default=np.inf)
            variant_effort = replace(effort, scale=effort.scale * _EXTRA_EFFORT) if is_extra else effort
            packing, proved_ms = self._search(
                variant.space, variant_effort, _keep_if_contained(start, variant.space), variant.relaxation
            )
            if variant is full:
                bound_ms = max(bound_ms, self._adjust_bound(full.space, full.relaxation, proved_ms))
                if proved_ms == np.inf:
                    return SearchResult(None, np.inf)
            if packing:
                options = (
                    best,
                    packing,
                    self._search_single_groups(variant, packing.reindex_candidates(variant.space), variant_effort),
                )
                best = min(filter(None, options), key=self.step_ms)
        return SearchResult(best, min(bound_ms, self.step_ms(best)) if best else bound_ms)

    def _list_variants(self, space: SearchSpace) -> list[_Variant]:
        """The whole search space first; none if no plan exists. A table that has nothing else keeps its optional cost
        group.
        """
        if not space.is_complete:
            return []
        kind = space.scheme
        variants = []
        available = [scheme for scheme in self._cost_groups.optional if (kind == scheme).any()]
        for dropped in (subset for size in range(len(available) + 1) for subset in combinations(available, size)):
            is_dropped = np.isin(kind, dropped)
            restricted = space.keep(~is_dropped | space.compute_table_min(is_dropped)[space.table])
            if dropped and restricted is space:
                continue
            if relaxation := relax(restricted):
                bound_ms = self._adjust_bound(
                    restricted, relaxation, compute_fixed_cost_bound(restricted, relaxation)[0]
                )
                variants.append(_Variant(frozenset(dropped), restricted, relaxation, bound_ms))
            elif not dropped:
                return []
        return variants

    def _estimate_single_group_ms(self, space: SearchSpace, cost: np.ndarray) -> np.ndarray:
        """Per collection and cost group with savings, the mean rank's net `cost` if all its tables use that one."""
        savings_ms = self._cost_groups.savings_ms
        collection = self.get_collections(space)
        ms = np.zeros(savings_ms.shape)
        for kind in np.flatnonzero(savings_ms.any(0)):
            min_cost = space.compute_table_min(np.where(space.cost_group % self._kinds == kind, cost, np.inf))
            ms[:, kind] = np.bincount(collection, min_cost) / space.world_size
        return np.where(savings_ms > 0, ms - savings_ms, np.inf)

    def get_collections(self, space: SearchSpace) -> np.ndarray:
        return space.cost_group[space.starts[:-1]] // self._kinds

    def _adjust_bound(self, space: SearchSpace, relaxation: Relaxation, bound_ms: float) -> float:
        """Extends `bound_ms` to plans with savings, in which some collection uses a single cost group."""
        cost = relaxation.compute_costs(space)
        free = np.bincount(self.get_collections(space), space.compute_table_min(cost)) / space.world_size
        single = self._estimate_single_group_ms(space, cost)
        change = single.min(1) - free
        pooled = free.sum() - relaxation.prices.sum() / space.world_size + space.min_fixed_cost_ms
        pooled += np.minimum(change, 0).sum() + max(change.min(), 0)
        max_savings_ms = (self._cost_groups.savings_ms * np.isfinite(single)).max(1).sum()
        return float(min(bound_ms, max(pooled, bound_ms - max_savings_ms)) + self._cost_groups.fixed_ms)

    def _search_single_groups(self, variant: _Variant, packing: Packing, effort: Effort) -> Packing | None:
        """A packing in which the collections that would gain by it keep to one cost group each."""
        if not self._cost_groups.savings_ms.any():
            return None
        space = variant.space
        saved_ms = self._cost_groups.compute_savings_ms(packing)
        cost = variant.relaxation.compute_costs(space)
        single = self._estimate_single_group_ms(space, cost) + space.fixed_cost_ms.reshape(-1, self._kinds)
        now = np.bincount(self.get_collections(space), cost[packing.choice]) / space.world_size - saved_ms
        now += np.bincount(packing.cost_groups // self._kinds, space.fixed_cost_ms[packing.cost_groups])
        gain = np.where(saved_ms > 0, -np.inf, now - single.min(1))
        # Such cost groups load all ranks alike, so they may also end the waiting for the busiest.
        idle_ms = self._estimate_base_ms(packing) - packing.step_ms + packing.peak_ms - packing.ms.mean()
        if gain.max() + idle_ms <= 0:
            return None
        chosen = (gain > 0) | (gain == gain.max()) | (saved_ms > 0)
        collection, kind = np.divmod(space.cost_group, self._kinds)
        narrowed = space.keep(~chosen[collection] | (kind == single.argmin(1)[collection]))
        return self._search(narrowed, effort, None, None).packing


def _keep_if_contained(start: Packing | None, space: SearchSpace) -> Packing | None:
    return start if start and np.isin(start.space.source[start.choice], space.source).all() else None
