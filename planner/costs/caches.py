"""Which shards share a cache, and how large it is."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..inputs.hardware import CACHE_WAYS
from ..schemes.compute_kernels import DEFAULT_LOAD_FACTOR
from ..schemes.scheme import Placement, Shard
from .adaptive_cache import SHARD_BYTES
from .memory import count_cache_bytes, count_cache_slots
from .tbe_groups import allocate_rows, get_tbe_key
from .workload import Workload

MAX_LFU_SLOTS = (2**24 - 2) * CACHE_WAYS  # FBGEMM packs an LFU set's number into 24 bits


@dataclass(frozen=True)
class SharedCache:
    rank: int
    members: tuple[tuple[int, Shard], ...]  # table index and shard
    load_factor: float  # the members' average, weighted by their heights, or under TorchRec's sharders by their tables'
    slots: int
    width: int
    bytes: int
    is_adaptive: bool


def list_shared_caches(workload: Workload, placements: Sequence[Placement]) -> list[SharedCache]:
    tables = workload.tables
    keys: dict[Hashable, int] = {}
    groups: dict[tuple[int, int], list[tuple[int, Shard]]] = defaultdict(list)
    for index, (table, placement) in enumerate(zip(tables, allocate_rows(tables, placements))):
        if placement.kernel.caches:
            numbers = {w: keys.setdefault(get_tbe_key(table, placement, w), len(keys)) for w in set(placement.widths)}
            for shard in placement.shards():
                groups[shard.rank, numbers[shard.width]].append((index, shard))

    def get_weight(index: int, shard: Shard) -> int:
        if not workload.uses_runtime[index]:
            return tables[index].rows
        return shard.rows or int(placements[index].has_empty_shards(tables[index]))

    def compute_mean_load_factor(members: list[tuple[int, Shard]]) -> float:
        factors = ((placements[i].load_factor or tables[i].load_factor, get_weight(i, shard)) for i, shard in members)
        weighted_factors = [(factor, rows) for factor, rows in factors if factor and rows]
        return (
            sum(f * rows for f, rows in weighted_factors) / sum(rows for _, rows in weighted_factors)
            if weighted_factors
            else DEFAULT_LOAD_FACTOR
        )

    def count_rows(members: list[tuple[int, Shard]]) -> int:
        return sum(shard.rows for _, shard in members)

    nonempty_groups = [members for members in groups.values() if count_rows(members)]
    first = np.array([members[0][0] for members in nonempty_groups], int)
    factor = np.array([compute_mean_load_factor(members) for members in nonempty_groups])
    rows = np.array([count_rows(members) for members in nonempty_groups], float)
    width = np.array([max(shard.width for _, shard in members) for members in nonempty_groups], int)
    slots = count_cache_slots(workload, first, rows * factor)
    is_adaptive = np.array([placements[index].kernel.is_adaptive for index in first], bool)
    size = count_cache_bytes(workload, first, rows, slots, width, is_adaptive)
    size += is_adaptive * SHARD_BYTES * np.array([len(members) - 1 for members in nonempty_groups])
    return [
        SharedCache(
            members[0][1].rank,
            tuple(members),
            float(factor[i]),
            int(slots[i]),
            int(width[i]),
            int(size[i]),
            bool(is_adaptive[i]),
        )
        for i, members in enumerate(nonempty_groups)
    ]


def is_too_large(cache: SharedCache, workload: Workload) -> bool:
    return bool(workload.lfu[cache.members[0][0]]) and not cache.is_adaptive and cache.slots > MAX_LFU_SLOTS


def separate_caches(workload: Workload, placements: Sequence[Placement]) -> tuple[Placement, ...]:
    """Number caches so that no slot is wider than its rows, which can otherwise cost many times the memory."""
    mixed: set[Hashable] = set()
    too_large: set[Hashable] = set()
    for cache in list_shared_caches(workload, placements):
        first, first_shard = cache.members[0]
        key = get_tbe_key(workload.tables[first], placements[first], first_shard.width)
        if is_too_large(cache, workload):
            too_large.add(key)
        elif any(shard.width != cache.width for _, shard in cache.members):
            mixed.add(key)

    numbers: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)
    separated = []
    for table, placement in zip(workload.tables, placements):
        key = get_tbe_key(table, placement, placement.widths[0]) if placement.kernel.caches else None
        if key in mixed or key in too_large:
            kind = table.name if key in too_large else placement.widths[0]
            placement = replace(placement, cache=numbers[key].setdefault(kind, len(numbers[key])))
        separated.append(placement)
    return tuple(separated)
