"""Places tables one after another, keeping the most promising partial packings.

A partial packing is scored by its busiest rank and by the pooled relaxation of the tables still to come,
given the memory that it leaves. So a choice that wastes memory is charged for what it will cost later.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .packing import UNPLACED, Packing, WorkBudget
from .rank_assignment import SCARCE_MEMORY_WEIGHT, assign_ranks
from .relaxation import Relaxation, compute_priced_costs
from .space import SearchSpace, TableGroup, compute_pool_bytes, sum_by_pool

_MEAN_WEIGHT = 0.1  # of two packings with the same busiest rank, prefer the one with less work in all
_SHARD_PENALTY = 1e-7  # and then the one with fewer shards
_TRIALS_PER_SURVIVOR = 3
_RETRIES = 2
_RETRY_GROWTH = 6
_MAX_RETRIED_SLOTS = 1000
_MAX_PADDING = 0.5  # of the memory that later tables' preferred candidates use
_SMALL_SHARE = 0.1  # of a rank's time and memory
_DENSITIES = np.array([1.5, 3, 8, 25, 100, 1000])  # time per byte, over the whole cluster's


@dataclass(frozen=True)
class BeamSearchConfig:
    """The parameters of one beam search pass, which restarts vary."""

    target_ms: float  # per-rank time below which a placement adds no penalty
    width: int = 1
    memory_scale: float = 1.0
    reserved_share: float = 0.0  # the share of memory not counted on for later tables, as it may end up in small gaps
    padding: float = 0.0  # and a further share, which shrinks to nothing over the last tables
    is_cost_ignored: np.ndarray | bool = True  # per cost group, whether to use it without weighing its cost


class _CostToGo(NamedTuple):
    """Lower bounds for the tables that are not yet placed."""

    priced_ms: np.ndarray  # their minimum cost at each of the nearby prices
    absorbed_ms: np.ndarray  # the time that they bring beyond what their memory is worth at each of _DENSITIES
    shares: np.ndarray  # of each resource, that their preferred candidates use


class _Layer(NamedTuple):
    """One row per partial packing."""

    parent: np.ndarray
    candidate: np.ndarray
    counts: np.ndarray
    opening_ms: np.ndarray  # per cost group, what it would cost to start using it
    unfillable_ms: np.ndarray
    ms: np.ndarray
    free: list[np.ndarray]


class Beam:
    def __init__(self, space: SearchSpace, relaxation: Relaxation, budget: WorkBudget, longest_ms: float) -> None:
        """Later tables are expected to keep their shards within `longest_ms`."""
        self.space = space
        self._budget = budget
        self._ladder = relaxation.list_nearby_prices(space.world_size)
        overrun = np.maximum(space.ms - longest_ms, 0) * space.world_size
        self._floors = np.array(
            [space.compute_table_min(compute_priced_costs(space, prices) + overrun) for prices in self._ladder]
        )
        budget.spend(200, 8 * len(self._ladder) * len(space.table))

        preferred = space.select_cheapest(relaxation.compute_costs(space) + overrun)
        self._shares = shares = space.pooled_use[:, preferred]
        # Memory steers placement as it gets scarce; when ample, it only breaks ties.
        self._memory_weights = np.where(relaxation.prices > 0, 1, np.minimum(shares.sum(1), 1) ** 4) + 1e-3
        time_share = space.total_ms[preferred] / max(relaxation.bound_ms * space.world_size, 1e-12)
        self.sizes = space.world_size * (time_share + (self._memory_weights[:, None] * shares).sum(0))
        self._slopes = _DENSITIES * relaxation.bound_ms * space.world_size / space.pooled_capacity[0]
        worth = self._slopes[:, None] * space.total_use[0, preferred]
        self._absorbed = np.maximum(space.total_ms[preferred] - worth, 0)
        self._is_on_all_ranks = space.span[preferred] == space.world_size
        self._is_base_load = self._is_on_all_ranks & (self.sizes < _SMALL_SHARE * space.world_size)
        self._rule = np.full(space.tables, len(space.groups))
        for number, group in enumerate(space.groups):
            self._rule[list(group.tables)] = number
        self._rule[list(space.limits)] = -1

    def sort_tables(self, tables: np.ndarray, jitter: np.ndarray | float = 1.0) -> np.ndarray:
        """Tables with rules first, as they have the fewest places; then those that need every rank; then by size."""
        classes = (~self._is_base_load, ~self._is_on_all_ranks, self._rule)
        return tables[np.lexsort((-self.sizes[tables] * jitter, *(sort_key[tables] for sort_key in classes)))]

    def complete(self, packing: Packing, tables: np.ndarray, config: BeamSearchConfig) -> bool:
        """Add `tables` to `packing` in this order, or return False and leave it as it was."""
        space = self.space
        ahead = (values[:, tables] for values in (self._floors, self._absorbed, self._shares))
        costs_to_go = map(_CostToGo, *((values[:, ::-1].cumsum(1)[:, ::-1] - values).T for values in ahead))
        opening_ms = np.where(config.is_cost_ignored, 0, space.fixed_cost_ms)
        opening_ms[space.cost_group[packing.choice[packing.choice != UNPLACED]]] = 0
        start = np.zeros(1, int)
        layer = _Layer(
            start, start, start, opening_ms[None], start, packing.ms[None], [free[None] for free in packing.free]
        )
        groups = {group for table in tables.tolist() for group in space.groups_by_table.get(table, ())}
        group_ranks = {group: packing.counts[list(group.tables)].sum(0, keepdims=True) > 0 for group in groups}
        history = []
        for table, cost_to_go in zip(tables.tolist(), costs_to_go):
            extended = self._extend(
                layer, table, self._compute_shard_limit(table, group_ranks, len(layer.ms)), cost_to_go, config
            )
            if extended is None:
                return False
            layer = extended
            group_ranks = {
                g: ranks[layer.parent] | ((layer.counts > 0) & (table in g.tables)) for g, ranks in group_ranks.items()
            }
            history.append(layer[:3])
        row = 0
        for table, (parent, candidate, counts) in zip(tables[::-1].tolist(), reversed(history)):
            packing.assign_table(table, candidate[row], counts[row])
            row = parent[row]
        return True

    def _compute_shard_limit(
        self, table: int, group_ranks: dict[TableGroup, np.ndarray], rows: int
    ) -> np.ndarray | None:
        space = self.space
        if table not in space.limits and table not in space.groups_by_table:
            return None
        limit = np.broadcast_to(space.limits.get(table, np.iinfo(np.int16).max), (rows, space.world_size))
        for group in space.groups_by_table.get(table, ()):
            if group.scope:
                is_used_block = sum_by_pool(group_ranks[group], space.world_size // group.scope) > 0
                limit = limit * (is_used_block | ~is_used_block.any(1, keepdims=True)).repeat(group.scope, 1)
            else:
                limit = limit * ~group_ranks[group]
        return limit

    def _extend(
        self, layer: _Layer, table: int, limit: np.ndarray | None, cost_to_go: _CostToGo, config: BeamSearchConfig
    ) -> _Layer | None:
        space = self.space
        options = slice(*self.space.starts[table : table + 2])
        shards = space.shards[options]
        width = 1 if self._is_base_load[table] and len(layer.ms) == 1 else config.width
        mean_ms = self._estimate_mean_ms(layer, options, cost_to_go, config)
        floor = np.maximum(mean_ms, np.maximum(layer.ms.max(1), config.target_ms)[:, None])
        fixed_ms = (
            layer.opening_ms[:, space.cost_group[options]]
            - layer.opening_ms.sum(1)[:, None]
            + space.fixed_cost_ms.sum()
        )
        extra = mean_ms * (_MEAN_WEIGHT + _SHARD_PENALTY * shards) + fixed_ms

        # Choosing ranks is the slow part, so it is tried only for the pairs that look best without it.
        lightest_ms = np.sort(layer.ms)[:, np.minimum(shards, space.world_size) - 1]
        estimate = np.maximum(floor, lightest_ms + space.ms[options] * -(-shards // space.world_size)) + extra
        estimate += layer.unfillable_ms[:, None]
        is_on_all_ranks = space.span[options] == space.world_size
        for use, pools in zip(space.min_use[:, options], layer.free):
            estimate[use > np.where(is_on_all_ranks, pools.min(1)[:, None], pools.max(1)[:, None])] = np.inf
        self._budget.spend(45, estimate.size * (2 * len(self._ladder) + 30))
        pairs = estimate.ravel().argsort(kind="stable")[: np.isfinite(estimate).sum()]
        if not len(pairs):
            return None

        trials = _TRIALS_PER_SURVIVOR * width if width > 1 else 1
        retries = 0
        while True:
            parent, option = np.divmod(pairs[:trials], estimate.shape[1])
            tried, fits = self._assign_shards(layer, parent, option + options.start, limit, config)
            tried.unfillable_ms[:] = self._estimate_unfillable_ms(tried, mean_ms[parent, option], cost_to_go)
            key = np.maximum(floor[parent, option], tried.ms.max(1)) + extra[parent, option] + tried.unfillable_ms
            key[~fits] = np.inf
            is_costly = retries >= _RETRIES or (retries and trials * space.world_size > _MAX_RETRIED_SLOTS)
            is_done = fits.any() and (is_costly or key.min() <= estimate.flat[pairs[trials % len(pairs)]] * 1.001)
            if is_done or trials >= len(pairs):
                break
            trials = trials * _RETRY_GROWTH
            retries = retries + 1
        if len(key) == 1 or not fits.any():
            return tried if fits.any() else None
        # Equal keys are the same packing up to the names of ranks or of identical tables.
        distinct = np.unique(key, return_index=True)[1] if width > 1 else key.argmin(0, keepdims=True)
        rows = distinct[fits[distinct]][:width]
        return _Layer(*(column[rows] for column in tried[:-1]), [free[rows] for free in tried.free])  # type: ignore[call-arg]

    def _assign_shards(
        self,
        layer: _Layer,
        parent: np.ndarray,
        candidate: np.ndarray,
        limit: np.ndarray | None,
        config: BeamSearchConfig,
    ) -> tuple[_Layer, np.ndarray]:
        space = self.space
        weights = self._memory_weights * config.memory_scale
        opening_ms = layer.opening_ms[parent]
        ms = layer.ms[parent]
        free = [pools[parent] for pools in layer.free]
        counts, fits = assign_ranks(
            space, candidate, ms, free, None if limit is None else limit[parent], config.target_ms, weights
        )
        self._budget.spend(60, counts.size * (40 if space.shards[candidate].max() == 1 else 150))
        opening_ms[np.arange(len(parent)), space.cost_group[candidate]] = 0
        ms += space.ms[candidate][:, None] * counts
        for use, pools in zip(space.get_bytes_on_ranks(candidate), free):
            pools -= compute_pool_bytes(use, counts, pools.shape[1])
        return _Layer(parent, candidate, counts, opening_ms, np.zeros(len(ms)), ms, free), fits

    def _estimate_mean_ms(
        self, layer: _Layer, options: slice, cost_to_go: _CostToGo, config: BeamSearchConfig
    ) -> np.ndarray:
        """Per packing and candidate, the least mean time per rank that the finished packing could have."""
        space = self.space
        by_packing = cost_to_go.priced_ms[:, None]
        by_candidate = np.zeros((1, 1))
        unusable = config.reserved_share + np.minimum(config.padding, cost_to_go.shares * _MAX_PADDING)
        resources = zip(self._ladder.T, layer.free, space.pooled_capacity, space.pooled_use, unusable)
        for prices, free, total, use, reserved_share in resources:
            by_packing = by_packing - prices[:, None] * (free.sum(1) / total - reserved_share)
            by_candidate = by_candidate + prices[:, None] * use[options]
        rest = (by_packing[:, :, None] + by_candidate[:, None, :]).max(0)
        return (layer.ms.sum(1)[:, None] + space.total_ms[options] + rest) / space.world_size

    def _estimate_unfillable_ms(self, layer: _Layer, level_ms: np.ndarray, cost_to_go: _CostToGo) -> np.ndarray | float:
        """Idle time per rank that later tables cannot fill, for want of memory on the ranks that have it."""
        if self._memory_weights[0] < SCARCE_MEMORY_WEIGHT or layer.free[0].shape != layer.ms.shape:
            return 0.0
        self._budget.spend(10, 3 * layer.ms.size * len(_DENSITIES))
        unserved = np.maximum((level_ms[:, None] - layer.ms) - self._slopes[:, None, None] * layer.free[0], 0).sum(2)
        return np.maximum((unserved - cost_to_go.absorbed_ms[:, None]).max(0), 0) / self.space.world_size
