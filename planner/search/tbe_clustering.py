"""Confines each cost group's tables to some of the ranks, so that a rank runs few TBEs."""

from dataclasses import replace

import numpy as np

from .space import SearchSpace

_NO_LIMIT = np.iinfo(np.int16).max


def keep_first_cost_groups(space: SearchSpace) -> SearchSpace:
    """Each table keeps only the candidates in the cost group of its first one."""
    return space.keep(space.cost_group == space.cost_group[space.starts[:-1]][space.table])


def cluster_cost_groups(space: SearchSpace, max_tbes_per_rank: int, max_shard_ms: float) -> SearchSpace | None:
    """`space` has one cost group for each table. None if the ranks cannot hold that many cost groups.

    A table that takes longer than `max_shard_ms` on one rank keeps its cost group on all ranks, where it can be split.
    """
    world_size = space.world_size
    first = space.starts[:-1]
    _, cost_group = np.unique(space.cost_group[first], return_inverse=True)
    time_shares = space.compute_table_min(space.total_ms)
    time_shares = time_shares / max(time_shares.sum(), 1e-12)
    loads = (
        np.maximum(np.bincount(cost_group, time_shares), np.bincount(cost_group, space.pooled_use[0, first])) + 1e-12
    )
    rank_counts = np.ones(len(loads), int)
    needs_all_ranks = (space.span > 1) | (space.ms > max_shard_ms)
    np.maximum.at(rank_counts, cost_group, space.compute_table_min(np.where(needs_all_ranks, world_size, space.blocks)))
    rank_counts = rank_counts.clip(max=world_size)
    free_count = min(max_tbes_per_rank, len(loads)) * world_size - rank_counts.sum()
    if free_count < 0:
        return None
    for _ in range(free_count):
        rank_counts[np.where(rank_counts < world_size, loads / rank_counts, 0).argmax()] += 1

    limits = np.zeros((len(loads), world_size), np.int16)
    rank_loads = np.zeros(world_size)
    tbe_counts = np.zeros(world_size, int)
    for index in np.lexsort((-loads / rank_counts, rank_counts < world_size)):
        available = np.flatnonzero(tbe_counts < max_tbes_per_rank)
        ranks = available[np.argsort(rank_loads[available], kind="stable")[: rank_counts[index]]]
        limits[index, ranks] = _NO_LIMIT
        rank_loads[ranks] += loads[index] / len(ranks)
        tbe_counts[ranks] += 1
    is_confined = limits.min(1)[cost_group] == 0
    confined = np.flatnonzero(is_confined).tolist()
    table_limits = {
        table: np.minimum(limits[cost_group[table]], space.limits.get(table, _NO_LIMIT)) for table in confined
    }
    # Only a cost group on all ranks has room for row shards.
    space = space.keep((space.span == 1) | ~is_confined[space.table])
    return replace(space, limits={**space.limits, **table_limits})
