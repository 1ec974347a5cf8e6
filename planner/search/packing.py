"""A choice of candidates and ranks, with the load that it puts on the cluster."""

import time
from dataclasses import dataclass

import numpy as np

from .space import SearchSpace, compute_pool_bytes

UNPLACED = -1


@dataclass
class Packing:
    space: SearchSpace
    choice: np.ndarray  # per table, its candidate
    counts: np.ndarray  # shards per table and rank
    ms: np.ndarray  # per rank
    free: list[np.ndarray]  # per resource and pool

    @classmethod
    def create_empty(cls, space: SearchSpace) -> "Packing":
        counts = np.zeros((space.tables, space.world_size), np.int16)
        return cls(
            space,
            np.full(space.tables, UNPLACED),
            counts,
            np.zeros(space.world_size),
            [p.copy() for p in space.capacity],
        )

    def reindex_candidates(self, space: SearchSpace) -> "Packing":
        """A copy that numbers its candidates as in `space`, which must hold them all."""
        choice = np.where(
            self.choice == UNPLACED, UNPLACED, np.searchsorted(space.source, self.space.source[self.choice])
        )
        return Packing(space, choice, self.counts.copy(), self.ms.copy(), [free.copy() for free in self.free])

    def repack(self, space: SearchSpace) -> "Packing":
        """The same shards, at `space`'s times and bytes."""
        repacked = Packing.create_empty(space)
        for table, candidate in enumerate(self.reindex_candidates(space).choice):
            repacked.assign_table(table, candidate, self.counts[table])
        return repacked

    def assign_table(self, table: int, candidate: int, counts: np.ndarray) -> None:
        self.choice[table], self.counts[table] = candidate, counts
        self._add_load(candidate, counts)

    def unassign_table(self, table: int) -> tuple[int, int, np.ndarray]:
        """Remove `table` from its ranks. Returns the arguments of `assign_table` that restore it."""
        candidate = int(self.choice[table])
        counts = self.counts[table].copy()
        self._add_load(candidate, -counts)
        self.choice[table], self.counts[table] = UNPLACED, 0
        return table, candidate, counts

    def _add_load(self, candidate: int, counts: np.ndarray) -> None:
        self.ms += self.space.ms[candidate] * counts
        for use, free in zip(self.space.get_bytes_on_ranks(candidate), self.free):
            free -= compute_pool_bytes(use, counts, len(free))

    @property
    def fits(self) -> bool:
        return all((free >= 0).all() for free in self.free)

    @property
    def peak_ms(self) -> float:
        return float(self.ms.max())

    @property
    def cost_groups(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.space.cost_group[self.choice]))

    @property
    def step_ms(self) -> float:
        return self.peak_ms + float(self.space.fixed_cost_ms[self.cost_groups].sum())

    def get_ranks(self, table: int) -> tuple[int, ...]:
        shard_ranks = np.flatnonzero(self.counts[table])
        return tuple(shard_ranks.repeat(self.counts[table, shard_ranks]).tolist())


class WorkBudget:
    """Counts work in rough microseconds, so that the same input stops at the same point on any machine."""

    def __init__(self, work: float, deadline: float | None = None) -> None:
        self.remaining = work
        self._deadline = deadline

    def spend(self, calls: int, elements: int = 0) -> None:
        """Charge for so many NumPy calls, and for so many array elements passing through them."""
        self.remaining -= 2 * calls + elements / 500

    def __bool__(self) -> bool:
        return self.remaining > 0 and (self._deadline is None or time.monotonic() < self._deadline)
