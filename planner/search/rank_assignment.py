"""Picks ranks for a candidate's shards, for many partial packings at once."""

import numpy as np

from .space import SearchSpace, compute_pool_bytes, expand_to_ranks

_MIN_FREE_SHARE = 0.01  # keeps a full rank's cost finite
SCARCE_MEMORY_WEIGHT = 0.05  # the weight from which memory may run out on a rank
_OVERRUN_WEIGHT = 100.0  # going past the target outweighs any gain in balance


def assign_ranks(
    space: SearchSpace,
    candidates: np.ndarray,
    ms: np.ndarray,
    free: list[np.ndarray],
    limit: np.ndarray | None,
    target_ms: float,
    memory_weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Row i places `candidates[i]` on a cluster loaded with `ms[i]` and with `free[resource][i]` bytes left.

    Shards go where they add least to the squared loads in time and memory. When memory is scarce, they also lower
    the sum of (idle time)^2 / (spare memory), which is least when each rank has memory in proportion to the time that
    it can still take: hot small tables go beside cold large ones. Returns the shards per rank, and whether all fit.
    """
    world_size = space.world_size
    rows = len(candidates)
    shards = space.shards[candidates]
    span = space.span[candidates]
    # A slot is the first, second, ... shard of this table on a rank.
    depth = np.arange(1, _count_slots_per_rank(space, candidates, limit) + 1)
    shard_ms = space.ms[candidates][:, None, None] / target_ms
    load = ms[:, :, None] / target_ms + shard_ms * depth
    cost = (shard_ms + 1e-9) * load + _OVERRUN_WEIGHT * np.maximum(load - 1, 0)
    uses = space.get_bytes_on_ranks(candidates)
    for use, free_bytes, capacity, weight in zip(uses, free, space.capacity, memory_weights):
        after = expand_to_ranks(free_bytes, world_size)[:, :, None] - use[:, :, None] * depth
        largest = max(capacity.max(), 1)
        share = use[:, :, None] / largest
        free_share = np.maximum(after, 0) / largest + _MIN_FREE_SHARE
        cost += weight * share * (1 - free_share) * world_size / len(capacity)
        if len(capacity) == world_size and weight > SCARCE_MEMORY_WEIGHT:
            idle = np.maximum(1 - load, 0)
            cost += weight * (idle**2 / free_share - (idle + shard_ms) ** 2 / (free_share + share))
        cost[after < 0] = np.inf
    if limit is not None:
        cost = np.where(depth > limit[..., None], np.inf, cost)

    if shards.max() == 1:
        cost = cost[:, :, 0]
        return (np.arange(world_size) == cost.argmin(1)[:, None]).astype(np.int16), np.isfinite(cost.min(1))

    cost[span > 1, :, 1:] = np.inf
    for use, free_bytes in zip(space.min_use[:, candidates], free):
        if free_bytes.shape[1] < world_size and (use * shards > free_bytes.min(1)).any():
            slots = cost.reshape(rows, free_bytes.shape[1], -1)
            slots[(_compute_sort_positions(slots) + 1) * use[:, None, None] > free_bytes[:, :, None]] = np.inf
    for size in set(span.tolist()) - {1, world_size}:
        # Equal costs keep a block's ranks side by side in the order.
        wide = span == size
        cost[wide, :, 0] = cost[wide, :, 0].reshape(-1, world_size // size, size).mean(2).repeat(size, 1)
    for row in np.flatnonzero(space.scope[candidates] < world_size):
        block_costs = cost[row].reshape(world_size // space.scope[candidates[row]], -1)
        block_costs[np.arange(len(block_costs)) != np.sort(block_costs)[:, : shards[row]].sum(1).argmin()] = np.inf

    cost = cost.reshape(rows, -1)
    taken = (_compute_sort_positions(cost) < shards[:, None]) & np.isfinite(cost)
    counts = taken.reshape(rows, world_size, -1).sum(2, dtype=np.int16)
    fits = taken.sum(1) == shards
    for use, free_bytes in zip(uses, free) if uses.shape[-1] > 1 else ():
        fits &= (compute_pool_bytes(use, counts, free_bytes.shape[1]) <= free_bytes).all(1)
    return counts, fits


def _count_slots_per_rank(space: SearchSpace, candidates: np.ndarray, limit: np.ndarray | None) -> int:
    """On equal ranks, enough that a column split can lean twice as hard on some as an even one would."""
    blocks = space.blocks[candidates]
    is_lopsided = limit is not None or space.short is not None
    return int((blocks if is_lopsided else np.minimum(blocks, -(-2 * blocks // space.scope[candidates]))).max())


def _compute_sort_positions(values: np.ndarray) -> np.ndarray:
    """Each value's place in ascending order along the last axis."""
    flat = values.reshape(-1, values.shape[-1])
    positions = np.empty(flat.shape, np.int32)
    positions[np.arange(len(flat))[:, None], flat.argsort(kind="stable")] = np.arange(flat.shape[1])
    return positions.reshape(values.shape)
