"""Hit rates of tables that compete in one cache.

A table's load factor only adds rows to its TBE's cache; what it keeps there depends on the others. LRU evicts by age,
so every table keeps the rows that it used in the last so many steps, and that age is where their sum fills the cache.
LFU does the same with the usual gap between a row's lookups in place of its age. The adaptive cache is divided as
an LRU cache would be, and each table then misses less in its part.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ..inputs.tables import MissCurve
from .adaptive_cache import estimate_adaptive_miss_rates
from .caches import SharedCache
from .overflow import estimate_overflow_miss_rates
from .skew import MIN_MISS_RATE
from .workload import Workload

# Sizes of an LRU cache, in batches of distinct ids, over which its sets stop overflowing.
_OVERFLOW_BATCH_RANGE = (1.1, 1.6)


class CachedTable:
    """A table's curve, from no cache to its whole height."""

    def __init__(self, curve: MissCurve, rows: float, lfu: bool, is_adaptive: bool = False) -> None:
        factors, rates = np.array([(0, 1), *zip(curve.load_factors, curve.miss_rates)]).T
        inside = factors < 1
        self.factors = np.append(factors[inside], 1)
        self.rates = np.append(rates[inside], np.interp(1, factors, rates)).clip(0, 1)
        self.lfu = lfu
        self.is_adaptive = is_adaptive
        self.batch_share = curve.distinct_ids / rows
        if curve.lfu_gaps and lfu:
            gaps = np.array([0, *curve.lfu_gaps])
            self.ages = np.maximum.accumulate(np.append(gaps[inside], 2 * gaps.max()))
        else:
            self.ages = _estimate_ages(self.factors, self.rates * self.batch_share)
        if is_adaptive:
            adaptive_rates = np.append(1, estimate_adaptive_miss_rates(curve, rows))
            self.rates = np.interp(self.factors, factors, adaptive_rates).clip(0, 1)

    def get_miss_rate(self, factor: float) -> float:
        return float(np.interp(factor, self.factors, self.rates))


class SharedCacheSpec(NamedTuple):
    """One cache: its slots, and each of its shards' table and height."""

    slots: float
    shards: tuple[tuple[CachedTable, float], ...]


def _estimate_ages(factors: np.ndarray, misses: np.ndarray) -> np.ndarray:
    """Steps that a table takes to use each share of its rows, given the share that misses a cache of that size."""
    distinct = max(misses[0], MIN_MISS_RATE)
    # One step takes the working set from `factors` to `factors + misses`, so `misses` is its growth half way between.
    middles = (factors[1:] + factors[:-1]) / 2
    growth = np.interp(middles, np.maximum.accumulate(factors + misses / 2), misses)
    growth = np.where(middles < distinct, distinct, np.maximum(growth, MIN_MISS_RATE))
    return np.concatenate([[0], np.cumsum(np.diff(factors) / growth)])


def _estimate_rates_by_age(spec: SharedCacheSpec) -> list[float]:
    tables, row_counts = zip(*spec.shards)
    if len(tables) == 1:
        return [tables[0].get_miss_rate(spec.slots / row_counts[0])]
    ages = np.concatenate([[0], np.geomspace(1e-4, max(1.0, *(table.ages[-1] for table in tables)), 1024)])
    resident_fractions = np.array([np.interp(ages, table.ages, table.factors) for table in tables])
    total = (resident_fractions * np.array(row_counts)[:, None]).sum(0)
    return [
        table.get_miss_rate(np.interp(spec.slots, total, table_resident))
        for table, table_resident in zip(tables, resident_fractions)
    ]


def estimate_shard_miss_rates(caches: Sequence[SharedCacheSpec]) -> np.ndarray:
    """For every shard, cache by cache."""

    @cache
    def estimate_new_id_fractions(table: CachedTable) -> tuple[float, float]:
        # The curve has a corner at one batch. Read there, it is too high, as the sets' uneven loads round it off;
        # extended back from beyond, it is too low, as it is convex.
        at_corner = table.get_miss_rate(table.batch_share)
        half_way, after_two = (table.get_miss_rate(table.batch_share * (1 + steps * at_corner)) for steps in (0.5, 1))
        return (at_corner + 2 * half_way - after_two) / 2, after_two

    estimate_rates = cache(_estimate_rates_by_age)  # the ranks of row-wise tables are all alike
    rates = np.array([rate for spec in caches for rate in estimate_rates(spec)])
    cache_indices = np.repeat(np.arange(len(caches)), [len(spec.shards) for spec in caches])
    shards = [shard for spec in caches for shard in spec.shards]
    slots = np.array([spec.slots for spec in caches], float)
    distinct = np.array([table.batch_share * height for table, height in shards])
    is_adaptive, is_lfu = np.array([(table.is_adaptive, table.lfu) for table, _ in shards]).T
    is_bypassed = is_adaptive & (slots < np.bincount(cache_indices, distinct))[cache_indices]
    rates[is_bypassed] = 1
    distinct *= ~(is_adaptive | is_lfu)  # Only LRU's sets overflow.
    batch_counts = slots / np.maximum(np.bincount(cache_indices, distinct), MIN_MISS_RATE)
    weight = np.interp(batch_counts, _OVERFLOW_BATCH_RANGE, (1, 0))[cache_indices]
    if len(overflow_indices := np.flatnonzero(weight)):
        numbers, table_resident = np.unique(cache_indices[overflow_indices], return_inverse=True)
        moments = np.array([estimate_new_id_fractions(shards[at][0]) for at in overflow_indices]).T
        overflowing = estimate_overflow_miss_rates(slots[numbers], table_resident, distinct[overflow_indices], *moments)
        rates[overflow_indices] += weight[overflow_indices] * (overflowing - rates[overflow_indices])
    return rates


def estimate_table_miss_rates(workload: Workload, caches: Sequence[SharedCache]) -> np.ndarray:
    """Per table, the miss rate over all of its shards; 1 for a table with no cache."""

    @cache
    def get_cached_table(index: int, is_adaptive: bool) -> CachedTable:
        return CachedTable(workload.get_miss_curve(index), workload.rows[index], bool(workload.lfu[index]), is_adaptive)

    count = len(workload.tables)
    caches = [spec for spec in caches if any(shard.rows for _, shard in spec.members)]
    if not caches:
        return np.ones(count)
    members = [[(index, shard.rows) for index, shard in spec.members if shard.rows] for spec in caches]
    rates = estimate_shard_miss_rates(
        [
            SharedCacheSpec(
                spec.slots, tuple((get_cached_table(index, spec.is_adaptive), rows) for index, rows in table_resident)
            )
            for spec, table_resident in zip(caches, members)
        ]
    )
    table, row_counts = np.array([member for table_resident in members for member in table_resident]).T
    missed, height = (np.bincount(table, values, count) for values in (rates * row_counts, row_counts))
    return np.divide(missed, height, out=np.ones(count), where=height > 0)
