"""Postprocessing that never lengthens the step: faster kernels, larger caches and fewer shards."""

import numpy as np

from .packing import Packing
from .rank_assignment import assign_ranks
from .space import sum_by_pool


def use_free_memory(packing: Packing) -> None:
    """Give tables faster kernels and larger caches without moving them, the best value per byte first."""
    space = packing.space
    current = packing.choice[space.table]
    same_shards = (space.scheme == space.scheme[current]) & (space.blocks == space.blocks[current])
    same_shards &= _find_open_cost_groups(packing)[space.cost_group]
    options = np.flatnonzero(same_shards & (space.ms < space.ms[current]))
    extra = space.use[:, options] - space.use[:, current[options]]
    share = (np.maximum(extra, 0) / space.pooled_capacity[:, None]).sum(0)
    options = options[np.argsort((space.ms[options] - space.ms[current[options]]) / (share + 1e-18), kind="stable")]
    # Free memory only shrinks, so a stale value is sufficient to reject an option.
    max_bytes: dict[int, list[float]] = {}
    for option, table, use in zip(options.tolist(), space.table[options].tolist(), space.use[:, options].T.tolist()):
        if space.ms[option] >= space.ms[packing.choice[table]]:
            continue
        if space.short and space.has_short_shards[[option, packing.choice[table]]].any():
            _swap_if_it_fits(packing, table, option)
        elif _is_within(use, max_bytes.get(table, use)):
            max_bytes[table] = _compute_max_shard_bytes(packing, table)
            if _is_within(use, max_bytes[table]):
                packing.assign_table(table, option, packing.unassign_table(table)[2])


def _find_open_cost_groups(packing: Packing) -> np.ndarray:
    """Per cost group, whether one more table can use it at no fixed cost."""
    fixed_cost_ms = packing.space.fixed_cost_ms
    return np.isin(np.arange(len(fixed_cost_ms)), packing.cost_groups) | (fixed_cost_ms == 0)


def _swap_if_it_fits(packing: Packing, table: int, option: int) -> None:
    entry = packing.unassign_table(table)
    packing.assign_table(table, option, entry[2])
    if not packing.fits:
        packing.unassign_table(table)
        packing.assign_table(*entry)


def _is_within(use: list[float], max_bytes: list[float]) -> bool:
    return all(needed <= limit for needed, limit in zip(use, max_bytes))


def _compute_max_shard_bytes(packing: Packing, table: int) -> list[float]:
    pool_counts = (sum_by_pool(packing.counts[table], len(free)) for free in packing.free)
    free_bytes = [(free[shards > 0] // shards[shards > 0]).min() for free, shards in zip(packing.free, pool_counts)]
    return (packing.space.use[:, packing.choice[table]] + free_bytes).tolist()


def merge_shards(packing: Packing) -> None:
    """Cut each table into as few shards as leaves the step and the total work no longer."""
    space = packing.space
    peak = packing.peak_ms
    is_open = _find_open_cost_groups(packing)
    current = packing.choice[space.table]
    simpler = (space.shards < space.shards[current]) & (space.total_ms <= space.total_ms[current] * (1 + 1e-9))
    simpler &= is_open[space.cost_group] & (space.ms <= peak - packing.ms.min() + space.total_ms[current])
    for table in sorted(set(space.table[simpler].tolist()) - {*space.limits, *space.groups_by_table}):
        options = space.starts[table] + np.flatnonzero(simpler[slice(*space.starts[table : table + 2])])
        options = options[np.lexsort((space.total_ms[options], space.shards[options]))]
        entry = packing.unassign_table(table)
        ms, *free = (np.tile(values, (len(options), 1)) for values in (packing.ms, *packing.free))
        counts, fits = assign_ranks(space, options, ms, free, None, max(peak, 1e-12), np.ones(len(free)))
        fits &= (ms + space.ms[options, None] * counts).max(1) <= peak
        packing.assign_table(*((table, options[fits.argmax()], counts[fits.argmax()]) if fits.any() else entry))
