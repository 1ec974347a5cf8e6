"""Decides which methods to run on a search space, and for how long."""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from .beam import Beam, BeamSearchConfig
from .exact import count_variables, solve_exactly
from .local import exchange_shards, rebuild_parts
from .packing import UNPLACED, Packing, WorkBudget
from .postprocessing import merge_shards, use_free_memory
from .preassignment import assign_pinned_tables, find_pinned_tables
from .relaxation import Relaxation, compute_fixed_cost_bound, compute_longest_shard_bound, relax
from .space import SearchSpace

OPTIMALITY_GAP_TOLERANCE = 0.004  # gap to the bound
_ROUNDS = (0.3, 0.7)  # shares of the work; the exact solver gets its chance between them
_RESTART_SHARE = 0.5  # of a round; the rest goes to rebuilding parts
_PADDINGS = (0.004, 0.0, 0.015)
_MAX_GAP_SHARE = 0.01
_BEAM_AREA = 1000  # the widest beam, times the tables
_EXACT_VARIABLES = 130
_FALLBACK_VARIABLES = 4000
_NODES = 200
_EXACT_EFFORT = 0.25
# Ever more cautious attempts at a first packing, with targets in multiples of the bound.
_FIRST_CONFIGS = (
    BeamSearchConfig(1, padding=0.004),
    BeamSearchConfig(1, 1, 3, 0.01),
    BeamSearchConfig(2, 2, 10, 0.1),
    BeamSearchConfig(1e3, 8, 1e4, 1),
)


@dataclass(frozen=True)
class Effort:
    scale: float = 1.0  # multiplies the work allowed and divides the gap accepted; 0 takes the first plan found
    deadline: float | None = None  # on time.monotonic()

    def create_budget(self, space: SearchSpace, share: float) -> WorkBudget:
        # A few large tables need a long search. Many small ones balance with little.
        few = 450_000 * min(space.tables / 8, 1, (40 / space.tables) ** 2.5)
        work = few + min(400 * space.tables * space.world_size**0.1, 1_000_000)
        return WorkBudget(work * self.scale * share, self.deadline)


class SearchResult(NamedTuple):
    packing: Packing | None
    bound_ms: float  # no plan from the search space has a shorter step; infinite proves that there is none


def search(
    space: SearchSpace,
    effort: Effort,
    start: Packing | None = None,
    relaxation: Relaxation | None = None,
    *,
    use_mip_fallback: bool = True,
) -> SearchResult:
    """The result is no slower than `start`, which must keep to the search space. A `relaxation` saves working it out.

    With `use_mip_fallback`, a small search space that no quick method can pack goes to the exact solver, which may take
    seconds.
    """
    space = space.keep(space.is_placeable())
    relaxation = relaxation or relax(space)
    if relaxation is None:
        return SearchResult(None, np.inf)
    meter = WorkBudget(0)
    best = _find_first_packing(space, relaxation, meter)
    bound = relaxation.bound_ms
    if start and (best is None or start.step_ms < best.step_ms):
        best = start.reindex_candidates(space)
    if best is None and use_mip_fallback and count_variables(space) <= _FALLBACK_VARIABLES:
        best, bound = solve_exactly(space, max(bound, 1e-9), _NODES)
    if best is None:
        return SearchResult(None, bound)
    if effort.scale:
        best, bound = _Improvement(space, relaxation, best, bound, effort).run(first_pass_work=-meter.remaining)
    best = best.reindex_candidates(space)
    use_free_memory(best)
    merge_shards(best)
    return SearchResult(best, min(bound, best.step_ms))


def _pack(
    beam: Beam, start: Packing, config: BeamSearchConfig, budget: WorkBudget, jitter: np.ndarray | None = None
) -> Packing | None:
    packing = start.reindex_candidates(beam.space)
    tables = np.flatnonzero(start.choice == UNPLACED)
    if not beam.complete(packing, beam.sort_tables(tables, 1.0 if jitter is None else jitter[tables]), config):
        return None
    exchange_shards(packing, budget)
    use_free_memory(packing)
    return packing


def _find_first_packing(space: SearchSpace, relaxation: Relaxation, budget: WorkBudget) -> Packing | None:
    # Each rank ends with a gap that the smallest form of a typical table does not fit into.
    gaps = min(float(np.median(space.compute_table_min(space.pooled_use[0]))) * space.world_size, _MAX_GAP_SHARE)
    starts = [Packing.create_empty(space)]
    if fixed := find_pinned_tables(space):
        starts.insert(0, assign_pinned_tables(space, relaxation, fixed))
    is_cost_ignored = _find_worthwhile_cost_groups(space, relaxation)
    for start, config in product(starts, _FIRST_CONFIGS):
        config = replace(
            config,
            target_ms=config.target_ms * max(relaxation.bound_ms, 1e-12),
            reserved_share=config.reserved_share + gaps,
        )
        config = replace(config, is_cost_ignored=is_cost_ignored)
        if packing := _pack(Beam(space, relaxation, budget, config.target_ms), start, config, budget):
            return packing
    return None


def _find_worthwhile_cost_groups(space: SearchSpace, relaxation: Relaxation) -> np.ndarray:
    """Per cost group, whether it saves more than it costs, or serves a table that has no free cost group."""
    lacks_free_cost_group = space.compute_table_min(space.fixed_cost_ms[space.cost_group]) > 0
    is_needed = np.bincount(space.cost_group, lacks_free_cost_group[space.table], len(space.fixed_cost_ms)) > 0
    if lacks_free_cost_group.all():
        return is_needed
    is_cheap = space.fixed_cost_ms < OPTIMALITY_GAP_TOLERANCE * relaxation.bound_ms / 4
    return is_needed | is_cheap | (compute_fixed_cost_bound(space, relaxation)[1] > space.fixed_cost_ms)


class _Improvement:
    def __init__(
        self, space: SearchSpace, relaxation: Relaxation, best: Packing, bound_ms: float, effort: Effort
    ) -> None:
        self._space = space
        self._relaxation = relaxation
        self._best = best
        self._effort = effort
        self._rng = np.random.default_rng(0)
        self._restarts = 0
        with_cost_groups, self._savings = compute_fixed_cost_bound(self._prune_space(), relaxation)
        self._bound_ms = max(bound_ms, with_cost_groups, compute_longest_shard_bound(space))

    def run(self, first_pass_work: float) -> tuple[Packing, float]:
        debt = 0.0
        for number, share in enumerate(_ROUNDS):
            budget = self._effort.create_budget(self._space, share)
            budget.remaining += debt
            rebuild_budget = budget.remaining * (1 - _RESTART_SHARE)
            can_restart = budget.remaining > first_pass_work / 2
            while can_restart and budget and budget.remaining > rebuild_budget and not self._is_within_tolerance():
                self._restart(budget)
            if budget and not self._is_within_tolerance():
                beam = Beam(self._prune_space(), self._relaxation, budget, self._best.peak_ms)
                self._best = rebuild_parts(beam, self._best, self._get_accepted_ms(), budget, self._rng)
            debt = min(budget.remaining, 0)
            if number == 0 and not self._is_within_tolerance() and self._solve_if_small():
                break
        return self._best, self._bound_ms

    def _get_accepted_ms(self) -> float:
        return self._bound_ms * (1 + OPTIMALITY_GAP_TOLERANCE / self._effort.scale)

    def _is_within_tolerance(self) -> bool:
        return self._best.step_ms <= self._get_accepted_ms()

    def _restart(self, budget: WorkBudget) -> None:
        """Pack again, each time with a wider beam and more randomness in its order and its aim."""
        space = self._prune_space()
        rng = self._rng
        count = self._restarts
        self._restarts += 1
        noise = min(count / 4, 1)
        is_cost_ignored = self._savings > space.fixed_cost_ms
        if count:
            is_cost_ignored = np.where(
                rng.random(len(is_cost_ignored)) < 0.5, is_cost_ignored, rng.random(len(is_cost_ignored)) < 0.5
            )
        is_cost_ignored |= space.fixed_cost_ms < OPTIMALITY_GAP_TOLERANCE * self._best.step_ms / 4
        # Steps of the golden ratio cover the range between bound and best evenly.
        low = self._relaxation.bound_ms
        high = self._best.step_ms - max(space.fixed_cost_ms[is_cost_ignored].sum(), space.min_fixed_cost_ms)
        target = low + (max(high, self._best.peak_ms) - low) * ((0.5 + 0.618 * count) % 1)
        width = min(3 ** (count + 1), max(_BEAM_AREA // space.tables, 8))
        config = BeamSearchConfig(
            target,
            width,
            rng.lognormal(0, noise),
            padding=_PADDINGS[count % len(_PADDINGS)],
            is_cost_ignored=is_cost_ignored,
        )
        beam = Beam(space, self._relaxation, budget, target)
        jitter = rng.lognormal(0, 0.3 * noise, space.tables)
        packing = _pack(
            beam, assign_pinned_tables(space, self._relaxation, find_pinned_tables(space)), config, budget, jitter
        )
        if packing and packing.step_ms < self._best.step_ms:
            self._best = packing

    def _solve_if_small(self) -> bool:
        """Whether the exact solver has closed the gap."""
        space = self._prune_space()
        step_ms = self._best.step_ms
        # The solver's time does not follow the budget, so a search with little effort gives it only smaller search
        # spaces.
        size = max(self._effort.scale, min(self._effort.scale / _EXACT_EFFORT, 1))
        if count_variables(space) > _EXACT_VARIABLES * size**0.5:
            return False
        better, bound_ms = solve_exactly(
            space, step_ms, _NODES, step_ms * (1 - OPTIMALITY_GAP_TOLERANCE / max(self._effort.scale, 1))
        )
        self._best = better or self._best
        self._bound_ms = max(self._bound_ms, bound_ms)
        return self._best.step_ms <= self._bound_ms * (1 + 2 * OPTIMALITY_GAP_TOLERANCE / max(self._effort.scale, 1))

    def _prune_space(self) -> SearchSpace:
        """Without the candidates that the prices prove to be in no plan better than the best."""
        space = self._space
        best = self._best
        cost = self._relaxation.compute_costs(space)
        longest = best.step_ms - space.min_fixed_cost_ms
        min_cost = space.compute_table_min(cost)
        slack = longest * space.world_size - (min_cost.sum() - self._relaxation.prices.sum())
        is_possible = (cost - min_cost[space.table] <= slack) & (space.ms <= longest)
        is_possible[np.searchsorted(space.source, best.space.source[best.choice])] = True
        return space.keep(is_possible)
