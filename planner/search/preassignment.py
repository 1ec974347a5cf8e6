"""Assigns all tables whose ranks are fixed, in one vectorized pass. Replanning fixes thousands of them."""

import numpy as np

from .packing import Packing
from .relaxation import Relaxation
from .space import SearchSpace, sum_by_pool

_MIN_PREASSIGNED_TABLES = 200  # tables; the beam chooses fewer quickly enough, and a little better
_INITIAL_SURCHARGE = 0.02  # on a full pool's bytes, in mean rank times per pool
_SURCHARGE_GROWTH = 1.5
_ROUNDS = 48


def find_pinned_tables(space: SearchSpace) -> list[int]:
    """Those whose limits leave every candidate exactly its shards, and that no other rule touches."""
    if len(space.limits) < _MIN_PREASSIGNED_TABLES:
        return []
    fewest = space.compute_table_min(space.shards)
    scope = space.compute_table_min(space.scope)
    return [
        table
        for table, limit in space.limits.items()
        if limit.sum() == fewest[table] and scope[table] == space.world_size and table not in space.groups_by_table
    ]


def assign_pinned_tables(space: SearchSpace, relaxation: Relaxation, tables: list[int]) -> Packing:
    """Each of `tables` takes its cheapest kernel at the relaxation's prices, raised where a pool overflows. The packing
    is empty if they do not fit.
    """
    packing = Packing.create_empty(space)
    if not tables:
        return packing
    counts = np.zeros_like(packing.counts)
    counts[tables] = [space.limits[table] for table in tables]
    pool_shards = [
        (*np.nonzero(pool_counts), pool_counts[pool_counts > 0])
        for pool_counts in (sum_by_pool(counts, len(pools)) for pools in space.capacity)
    ]
    surcharges = [np.zeros(len(pools)) for pools in space.capacity]
    at_prices = relaxation.compute_costs(space)
    for _ in range(_ROUNDS):
        cost = at_prices.copy()
        for use, pools, surcharge, (table, pool, shards) in zip(space.use, space.capacity, surcharges, pool_shards):
            per_byte = surcharge * relaxation.bound_ms / np.maximum(pools, 1)
            cost += use * np.bincount(table, shards * per_byte[pool], space.tables)[space.table]
        choice = space.select_cheapest(cost)
        fits = True
        for use, pools, surcharge, (table, pool, shards) in zip(space.use, space.capacity, surcharges, pool_shards):
            full = np.bincount(pool, shards * use[choice[table]], len(pools)) > pools
            surcharge[full] = np.maximum(surcharge[full] * _SURCHARGE_GROWTH, _INITIAL_SURCHARGE)
            fits &= not full.any()
        if fits:
            for index in tables:
                packing.assign_table(index, choice[index], counts[index])
            break
    return packing
