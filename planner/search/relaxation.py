"""A lower bound on the busiest rank's time, and the prices of memory that prove it.

Pool all ranks' time and memory. For any prices >= 0, no plan has less total time than

    sum over tables of min over candidates (time + prices . memory)  -  prices . capacity

and a plan whose busiest rank takes T uses no shard longer than T and has total time at most T x ranks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .space import SearchSpace

_TOLERANCE = 1e-5
_MAX_CUTS = 60
_BISECTION_RATIO = 1.001
_PROHIBITIVE = 1e4  # times the slowest plan: at such a price, only memory counts
_NEARBY = (0, 0.25, 0.5, 0.7, 0.85, 0.93, 0.97, 1.03, 1.07, 1.15, 1.4, 2, 4, 16, 256, 1e5)
_WHEN_FREE = (0.1, 1, 10, 100, 1e5)


class _Point(NamedTuple):
    value: float
    prices: np.ndarray
    excess: np.ndarray  # use over capacity, which is also the slope of `value`


@dataclass(frozen=True)
class Relaxation:
    bound_ms: float
    prices: np.ndarray  # total ms for the whole of each resource

    def compute_costs(self, space: SearchSpace) -> np.ndarray:
        return compute_priced_costs(space, self.prices)

    def list_nearby_prices(self, world_size: int) -> np.ndarray:
        """Prices around these, which cover what memory may come to be worth as a packing fills up."""
        ladder = [self.prices]
        for resource, price in enumerate(self.prices):
            for step in np.multiply(_NEARBY, price) if price else np.multiply(_WHEN_FREE, self.bound_ms * world_size):
                ladder.append(np.where(np.arange(len(self.prices)) == resource, step, self.prices))
        return np.array(ladder)


def compute_priced_costs(space: SearchSpace, prices: np.ndarray) -> np.ndarray:
    # No matrix product: a BLAS may round differently with the number of cores.
    return sum((price * use for price, use in zip(prices, space.pooled_use) if price), space.total_ms)


def relax(space: SearchSpace) -> Relaxation | None:
    """None proves that no plan exists."""
    best = solve_pooled(space)
    if best is None:
        return None
    low = max(best.bound_ms, float(space.compute_table_min(space.ms).max()))
    capped = solve_pooled(space.keep(space.ms <= low))
    high = max(low, capped.bound_ms if capped else float(space.ms.max()))
    best = capped or best
    while high > low * _BISECTION_RATIO:
        longest = float(np.sqrt(low * high))
        capped = solve_pooled(space.keep(space.ms <= longest))
        if capped and capped.bound_ms <= longest:
            best = capped
            high = longest
            low = max(low, capped.bound_ms)
        else:
            low = longest
            high = min(high, capped.bound_ms if capped else high)
    return Relaxation(low, best.prices)


def compute_fixed_cost_bound(space: SearchSpace, relaxation: Relaxation) -> tuple[float, np.ndarray]:
    """A bound on the whole step, and the least time per rank that each cost group saves.

    A plan either pays for a cost group, or every table that favours it takes its best candidate in another.
    """
    cost = relaxation.compute_costs(space)
    preferred = space.select_cheapest(cost)
    elsewhere = space.compute_table_min(
        np.where(space.cost_group == space.cost_group[preferred][space.table], np.inf, cost)
    )
    savings = (
        np.bincount(space.cost_group[preferred], elsewhere - cost[preferred], len(space.fixed_cost_ms))
        / space.world_size
    )
    pooled = (cost[preferred].sum() - relaxation.prices.sum()) / space.world_size + np.minimum(
        savings, space.fixed_cost_ms
    ).sum()
    return max(float(pooled), relaxation.bound_ms + space.min_fixed_cost_ms), savings


def compute_longest_shard_bound(space: SearchSpace) -> float:
    """A bound on the whole step where a few tables are too slow for one rank.

    Take the tables by their shortest shard, longest first. The first one that is not on every rank shares a rank with
    all before it.
    """
    uneven = space.span < space.world_size
    # The sum below counts a cost group of each kind, so one that has both kinds of candidate is left out.
    has_uneven, has_even = (
        np.bincount(space.cost_group, kind, len(space.fixed_cost_ms)) > 0 for kind in (uneven, ~uneven)
    )
    fixed_ms = (space.fixed_cost_ms * (has_uneven != has_even))[space.cost_group]
    uneven_ms = space.compute_table_min(np.where(uneven, space.ms + fixed_ms, np.inf))
    order = np.argsort(-uneven_ms, kind="stable")
    shared, shared_fixed_ms = (
        space.compute_table_min(np.where(uneven, np.inf, values))[order] for values in (space.ms, fixed_ms)
    )
    before = shared.cumsum() + np.maximum.accumulate(shared_fixed_ms)
    return float((np.append(0, before) + np.append(uneven_ms[order], 0)).min())


def solve_pooled(space: SearchSpace) -> Relaxation | None:
    if not space.is_complete:
        return None

    def respond(prices: np.ndarray) -> _Point:
        chosen = space.select_cheapest(compute_priced_costs(space, prices))
        excess = space.pooled_use[:, chosen].sum(1) - 1
        return _Point(float(space.total_ms[chosen].sum() + (prices * excess).sum()), prices, excess)

    slowest = -space.compute_table_min(-space.total_ms).sum()
    best = _maximize(respond, np.zeros(len(space.use)), len(space.use) - 1, _PROHIBITIVE * (slowest + 1))
    return Relaxation(best.value / space.world_size, best.prices) if best.value <= slowest * (1 + 1e-9) else None


def _maximize(respond: Callable[[np.ndarray], _Point], prices: np.ndarray, axis: int, ceiling: float) -> _Point:
    """Kelley's cutting planes on one price, with the earlier prices optimised inside. Slack resources cost one call."""
    if axis < 0:
        return respond(prices)

    def maximize_at(price: float) -> _Point:
        return _maximize(respond, np.where(np.arange(len(prices)) == axis, price, prices), axis - 1, ceiling)

    low = maximize_at(0)
    if low.excess[axis] <= 0:
        return low
    high = maximize_at(ceiling)
    if high.excess[axis] > 0:
        return high
    for _ in range(_MAX_CUTS):
        rise = low.excess[axis]
        fall = high.excess[axis]
        start = low.prices[axis]
        step = max((high.value - low.value - fall * (high.prices[axis] - start)) / (rise - fall), 0)
        middle = maximize_at(start + step)
        reached = middle.value >= (low.value + rise * step) * (1 - _TOLERANCE)
        low, high = (middle, high) if middle.excess[axis] > 0 else (low, middle)
        if reached:
            break
    # The optimum mixes the two sides so as to use this resource exactly.
    share = low.excess[axis] / (low.excess[axis] - high.excess[axis])
    return max(low, high, key=lambda point: point.value)._replace(
        excess=low.excess + share * (high.excess - low.excess)
    )
