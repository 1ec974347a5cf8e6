"""The host's time in a step, which on a GPU runs beside the device's and the links'."""

from dataclasses import dataclass, replace

import numpy as np

from .packing import Packing
from .space import SearchSpace


@dataclass(frozen=True)
class HostTimes:
    """Milliseconds. A rank runs one TBE for each cost group in which it holds a shard."""

    fixed_ms: float  # on every rank, under any plan
    fixed_cost_ms: np.ndarray  # per cost group in use, on every rank
    tbe_ms: float
    table_ms: np.ndarray  # per table, for each of its shards on the rank
    is_constant: np.ndarray  # per cost group, whether the search takes its TBE as a constant
    min_tbe_count: int  # over all ranks, under any plan
    hidden_ms: float = 0.0  # other work on the device, such as a dense tower, during which the host runs ahead

    @property
    def constant_ms(self) -> float:
        """The part that `add_to` leaves out."""
        return self.fixed_ms + self.tbe_ms * int(self.is_constant.sum())

    def add_to(self, space: SearchSpace, weight: float) -> SearchSpace:
        """`space` with `weight` times the host's time added, as if every rank ran the TBE of each cost group in use."""
        fixed_cost_ms = space.fixed_cost_ms + weight * (self.fixed_cost_ms + self.tbe_ms * ~self.is_constant)
        return replace(space, ms=space.ms + weight * self.table_ms[space.table], fixed_cost_ms=fixed_cost_ms)

    def count_tbes(self, packing: Packing) -> np.ndarray:
        """Per rank."""
        cost_groups = packing.space.cost_group[packing.choice]
        order = np.argsort(cost_groups, kind="stable")
        starts = np.flatnonzero(np.diff(cost_groups[order], prepend=-1))
        return np.logical_or.reduceat(packing.counts[order] > 0, starts).sum(0)

    def estimate_ms(self, packing: Packing) -> float:
        """On the busiest rank."""
        tables = np.flatnonzero(self.table_ms)
        rank_ms = self.tbe_ms * self.count_tbes(packing) + (self.table_ms[tables, None] * packing.counts[tables]).sum(0)
        return float(self.fixed_ms + self.fixed_cost_ms[packing.cost_groups].sum() + rank_ms.max())

    def compute_bound_ms(self, space: SearchSpace, collections: np.ndarray) -> float:
        """No packing of `space` takes the host less. `collections` has each table's collection."""
        collection_ms = np.zeros(collections.max() + 1)
        np.maximum.at(collection_ms, collections, space.compute_table_min(self.fixed_cost_ms[space.cost_group]))
        shard_ms = max(self.table_ms.sum() / space.world_size, self.table_ms.max())
        tbe_count = self.min_tbe_count / space.world_size
        rank_ms = max(self.tbe_ms * np.ceil(tbe_count), self.tbe_ms * tbe_count + shard_ms)
        return float(self.fixed_ms + collection_ms.sum() + rank_ms)
