"""The search space: candidates' times, bytes and placement rules, as arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np


class TableGroup(NamedTuple):
    """Tables that are within one aligned block of `scope` ranks or, if `scope` is 0, share no rank."""

    tables: tuple[int, ...]
    scope: int


class ShortShards(NamedTuple):
    """A block's first `tall` shards take a candidate's full bytes, and the others less. Indexed by
    `SearchSpace.source`.
    """

    full_count: np.ndarray
    saved: np.ndarray  # bytes by resource and candidate: [0] for the next shard, and [1] for each one after it


@dataclass(frozen=True)
class SearchSpace:
    """Choose one candidate per table, and ranks for its shards, so that the step is shortest.

    A candidate has `blocks` x `span` shards. Each block takes `span` aligned consecutive ranks; only
    blocks of one rank may stack. The step is the busiest rank's time plus the cost of each cost group in use.
    """

    world_size: int
    tables: int
    capacity: tuple[np.ndarray, ...]  # per resource and pool; pools divide the ranks evenly and in order
    fixed_cost_ms: np.ndarray
    # Per candidate, sorted by table:
    source: np.ndarray  # its number before any was dropped
    table: np.ndarray
    scheme: np.ndarray
    blocks: np.ndarray
    span: np.ndarray
    scope: np.ndarray  # all its shards are in one aligned block of this many ranks
    cost_group: np.ndarray
    ms: np.ndarray  # per shard
    use: np.ndarray  # bytes per resource (rows) and shard
    limits: Mapping[int, np.ndarray] = field(default_factory=dict)  # the most shards that a table may put on each rank
    groups: tuple[TableGroup, ...] = ()
    short: ShortShards | None = None  # without it, a candidate's shards all take the same bytes

    def with_resources(self, resources: list[int]) -> "SearchSpace":
        short = self.short and self.short._replace(saved=self.short.saved[:, resources])
        return replace(
            self,
            capacity=tuple(self.capacity[resource] for resource in resources),
            use=self.use[resources],
            short=short,
        )

    def with_resource(self, capacity: np.ndarray, use: np.ndarray) -> "SearchSpace":
        """With one more, of which a candidate's shards all take the same."""
        short = self.short and self.short._replace(saved=np.pad(self.short.saved, ((0, 0), (0, 1), (0, 0))))
        return replace(self, capacity=(*self.capacity, capacity), use=np.vstack([self.use, use]), short=short)

    def get_bytes_on_ranks(self, candidates: np.ndarray | int) -> np.ndarray:
        """Per resource, candidate and rank, the bytes of a shard there. One column stands for all if they are equal."""
        use = self.use[:, candidates, None]
        if self.short is None or not self.has_short_shards[candidates].any():
            return use
        source = self.source[candidates]
        past = np.arange(self.world_size) % self.span[candidates, None] - self.short.full_count[source, None]
        following, rest = self.short.saved[:, :, source, None]
        return use - following * (past == 0) - rest * (past > 0)

    @cached_property
    def has_short_shards(self) -> np.ndarray:
        """Per candidate, whether some of its shards take fewer bytes than others."""
        return np.asarray((self.min_use < self.use).any(0))

    @cached_property
    def min_use(self) -> np.ndarray:
        """Of each candidate's smallest shard."""
        return self.use if self.short is None else self.use - self.short.saved.max(0).take(self.source, -1)

    @cached_property
    def total_use(self) -> np.ndarray:
        """Of all of each candidate's shards."""
        if self.short is None:
            return self.use * self.shards
        short = (self.span - self.short.full_count[self.source]).clip(0)
        following, rest = self.short.saved.take(self.source, -1)
        return self.use * self.shards - self.blocks * (following * (short > 0) + rest * (short - 1).clip(0))

    def keep(self, mask: np.ndarray) -> "SearchSpace":
        if mask.all():
            return self
        columns = ("source", "table", "scheme", "blocks", "span", "scope", "cost_group", "ms", "use")
        return replace(self, **{name: getattr(self, name).compress(mask, -1) for name in columns})

    @cached_property
    def starts(self) -> np.ndarray:
        return np.searchsorted(self.table, np.arange(self.tables + 1))

    @property
    def is_complete(self) -> bool:
        return bool(np.diff(self.starts).all())

    @cached_property
    def shards(self) -> np.ndarray:
        return self.blocks * self.span

    @cached_property
    def total_ms(self) -> np.ndarray:
        return self.ms * self.shards

    @cached_property
    def pooled_capacity(self) -> np.ndarray:
        return np.array([max(pools.sum(), 1.0) for pools in self.capacity])

    @cached_property
    def pooled_use(self) -> np.ndarray:
        """The share of the whole cluster's resources that a candidate takes."""
        return self.total_use / self.pooled_capacity[:, None]

    @cached_property
    def min_fixed_cost_ms(self) -> float:
        return float(self.compute_table_min(self.fixed_cost_ms[self.cost_group]).max())

    @cached_property
    def groups_by_table(self) -> dict[int, list[TableGroup]]:
        groups: dict[int, list[TableGroup]] = {}
        for group in self.groups:
            for table in group.tables:
                groups.setdefault(table, []).append(group)
        return groups

    def compute_table_min(self, values: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(values, self.starts[:-1], axis=-1)

    def select_cheapest(self, cost: np.ndarray) -> np.ndarray:
        """Each table's first candidate of least cost."""
        minima = np.flatnonzero(cost == self.compute_table_min(cost)[self.table])
        return minima[np.searchsorted(minima, self.starts[:-1])]

    def compute_excess_bytes(self) -> Iterator[np.ndarray]:
        """Per resource, the bytes by which each candidate alone must overflow a pool or the whole cluster."""
        is_on_all_ranks = self.span == self.world_size
        for max_bytes, min_bytes, total, pools in zip(self.use, self.min_use, self.total_use, self.capacity):
            in_one_pool = min_bytes * np.minimum(self.span, self.world_size // len(pools))
            excess = np.maximum(in_one_pool - np.where(is_on_all_ranks, pools.min(), pools.max()), total - pools.sum())
            yield (
                np.maximum(excess, max_bytes - np.where(is_on_all_ranks, pools[0], pools.max()))
                if self.short
                else excess
            )

    def is_placeable(self) -> np.ndarray:
        """Whether each candidate could be placed on an empty cluster, as far as simple counting can tell."""
        possible = (self.span == 1) | (self.shards <= self.scope)
        for excess in self.compute_excess_bytes():
            possible &= excess <= 0
        for table, limit in self.limits.items():
            for index in range(*self.starts[table : table + 2]):
                span = self.span[index]
                capacity = limit.sum() if span == 1 else limit.reshape(-1, span).all(1).sum()
                possible[index] &= self.blocks[index] <= capacity
        for group in (group for group in self.groups if not group.scope):
            possible &= ~np.isin(self.table, group.tables) | (self.span <= self.world_size - len(group.tables) + 1)
        return possible


def compute_pool_bytes(use_on_ranks: np.ndarray, counts: np.ndarray, pools: int) -> np.ndarray:
    """What `counts` shards on each rank take from each pool."""
    if use_on_ranks.shape[-1] == 1:
        return use_on_ranks * sum_by_pool(counts, pools)
    return sum_by_pool(use_on_ranks * counts, pools)


def sum_by_pool(per_rank: np.ndarray, pools: int) -> np.ndarray:
    return per_rank if per_rank.shape[-1] == pools else per_rank.reshape(*per_rank.shape[:-1], pools, -1).sum(-1)


def expand_to_ranks(per_pool: np.ndarray, world_size: int) -> np.ndarray:
    return per_pool if per_pool.shape[-1] == world_size else per_pool.repeat(world_size // per_pool.shape[-1], axis=-1)
