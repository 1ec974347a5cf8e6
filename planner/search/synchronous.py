"""Searches under synchronous collectives, in which every rank waits for the slowest.

The step is the maximum compute time plus the maximum link time. Link time is constrained like memory, at several
limits, and compute time is balanced under each.
"""

from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np

from .packing import Packing, WorkBudget
from .relaxation import Relaxation, relax
from .space import SearchSpace, expand_to_ranks
from .strategy import Effort, SearchResult, search

_LINK_TIME_LIMIT_FACTORS = (1.03, 1.08, 1.16, 1.3, 1.5)  # over the mean link time of the best plan that ignores waiting
_EFFORT_SHARE = 0.25  # for each search
_SHIFTING_SHARE = 0.3  # of a search's work, at most, for `_shift_tables` after it
_GAP_TOLERANCE = 0.02  # gap to the bound
_MIN_GAIN = 1e-6


def _sum_link_ms(packing: Packing, link_ms: np.ndarray) -> np.ndarray:
    sent = np.zeros(packing.space.world_size)
    for source, counts in zip(packing.space.source[packing.choice], packing.counts):
        sent += link_ms[source] * counts
    return sent


def estimate_synchronous_step_ms(packing: Packing, link_ms: np.ndarray) -> float:
    sent = _sum_link_ms(packing, link_ms)
    return float(packing.step_ms - packing.peak_ms + (packing.ms - sent).max() + sent.max())


def search_synchronous(
    space: SearchSpace, effort: Effort, start: Packing | None, relaxation: Relaxation | None, *, link_ms: np.ndarray
) -> SearchResult:
    """`link_ms` is the part of each shard's time that it spends in collectives, by `space.source`."""
    effort = replace(effort, scale=effort.scale * _EFFORT_SHARE)
    best, bound_ms = search(space, effort, start, relaxation)
    if best is None or not effort.scale:
        return SearchResult(best, bound_ms)

    step_ms = partial(estimate_synchronous_step_ms, link_ms=link_ms)
    link = link_ms[space.source]
    mean_link_ms = _sum_link_ms(best, link_ms).mean()
    best = _shift_tables(best.reindex_candidates(space), link_ms, effort.create_budget(space, _SHIFTING_SHARE))
    computing = replace(space, ms=space.ms - link)
    phases = (
        relax(phase_space.keep(phase_space.is_placeable())) for phase_space in (computing, replace(space, ms=link))
    )
    bound_ms = max(bound_ms, sum(phase.bound_ms for phase in phases if phase) + space.min_fixed_cost_ms)
    for factor in _LINK_TIME_LIMIT_FACTORS:
        if step_ms(best) <= bound_ms * (1 + _GAP_TOLERANCE):
            break
        # In whole nanoseconds, as the search expects of bytes.
        capacity = np.full(space.world_size, np.ceil(mean_link_ms * factor * 1e6))
        use = np.floor(link * 1e6)
        limited = computing.with_resource(capacity, use)
        if packing := search(limited, effort, use_mip_fallback=False).packing:
            packing = _shift_tables(packing.repack(space), link_ms, effort.create_budget(space, _SHIFTING_SHARE))
            best = min(best, packing, key=step_ms)
    return SearchResult(best, bound_ms)


def _shift_tables(packing: Packing, link_ms: np.ndarray, budget: WorkBudget) -> Packing:
    """Give one table at a time the rank, or the scheme over all ranks, that most shortens the step with its waiting."""
    space = packing.space
    sent = _sum_link_ms(packing, link_ms)
    has_gained = True
    link = link_ms[space.source]
    computing = space.ms - link
    usable = (
        (space.blocks == 1)
        & np.isin(space.span, (1, space.world_size))
        & np.isin(space.cost_group, packing.cost_groups)
    )
    tables = sorted(set(space.table[usable].tolist()) - {*space.limits, *space.groups_by_table})
    while has_gained and budget:
        has_gained = False
        for table in takewhile(lambda _: budget, tables):
            before, (_, old, counts) = (packing.ms - sent).max() + sent.max(), packing.unassign_table(table)
            sent -= link[old] * counts
            options = space.starts[table] + np.flatnonzero(usable[slice(*space.starts[table : table + 2])])
            is_on_all_ranks = space.span[options, None] > 1
            # By option and rank: the two phases' peaks, if the table went there.
            after = sum(
                np.maximum(load.max(), np.where(is_on_all_ranks, load.max(), load) + shard_ms[options, None])
                for load, shard_ms in ((packing.ms - sent, computing), (sent, link))
            )
            for use, free in zip(space.use[:, options, None], packing.free):
                free_bytes = np.where(
                    is_on_all_ranks,
                    free.min() // (space.world_size // len(free)),
                    expand_to_ranks(free, space.world_size),
                )
                after = np.where(use > free_bytes, np.inf, after)
            option, rank = np.unravel_index(np.argmin(after), np.shape(after))
            if np.min(after) < before * (1 - _MIN_GAIN):
                old = options[option]
                has_gained = True
                counts = (is_on_all_ranks[option] | (np.arange(space.world_size) == rank)).astype(counts.dtype)
            packing.assign_table(table, old, counts)
            sent += link[old] * counts
            budget.spend(40, 12 * np.size(after))
    return packing
