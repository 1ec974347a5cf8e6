"""Lays a saved MCH table out as TorchRec's shards expect it.

Each shard lists the ids that are routed to it in ascending order, then its empty slots, then the slot for misses.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torchrec.modules.mc_modules import DistanceLFU_EvictionPolicy

from ...kernels.zch.scores import compute_scores
from ...kernels.zch.slots import COUNTS, EMPTY, LAST_SEEN
from ...planner.common.errors import InvalidInputError
from .keys import get_buffer_names
from .routing import Router, compute_shard_sizes
from .rows import NO_ROW, argsort_stable
from .summary import IdLoss
from .tables import Table


@dataclass(frozen=True)
class Target:
    shards: int
    slots: int
    route: Router
    stored_id: Callable[[Tensor], Tensor] | None = None  # What a shard searches for, if not the id that it was sent.


class Layout:
    """The ids and their scores are in memory, at some tens of bytes a slot. The rows are not."""

    def __init__(self, table: Table, target: Target) -> None:
        self.table, self.target = table, target
        self.sizes = compute_shard_sizes(target.slots, target.shards)
        self.boundaries = [0, *accumulate(self.sizes)]
        _check_buffers(table)
        if target.shards >= (boundary_count := table.get_buffer("boundaries").row_count):
            raise InvalidInputError(
                f"TorchRec runs a ZCH table on at most {boundary_count - 1:,} shards, not {target.shards:,}"
            )
        if not all(self.sizes):
            raise InvalidInputError(
                f"ZCH table {table.name!r} has {target.slots:,} slots, which leaves one of TorchRec's {target.shards} "
                "shards with none. Give it a multiple of that number with `slots`."
            )
        self._ids = table.get_buffer("ids").read()
        self.entries = torch.full((target.slots,), NO_ROW)  # For each new entry, the saved one.
        self.loss = self._choose_entries()
        self.kept = int((self.entries != NO_ROW).count_nonzero())

    def _choose_entries(self) -> IdLoss | None:
        live = argsort_stable(self._ids)[: int((self._ids != EMPTY).count_nonzero())]
        ids = self._ids[live]
        if len(repeated := ids[1:][ids[1:] == ids[:-1]]):
            raise InvalidInputError(
                f"ZCH table {self.table.name!r} is damaged: id {int(repeated[0])} has more than one slot"
            )
        owners = self.target.route(ids, self.sizes)
        id_counts = owners.bincount(minlength=self.target.shards).tolist()
        collided, overflow_ids = [], []
        eviction_scores = (
            self._compute_scores() if self.target.stored_id or not _is_within_capacity(id_counts, self.sizes) else None
        )
        for first, size, shard_entries in zip(
            self.boundaries, self.sizes, live[argsort_stable(owners)].split(id_counts)
        ):
            if eviction_scores is not None:
                shard_entries = shard_entries[eviction_scores[shard_entries].argsort(descending=True, stable=True)]
                is_first = _mask_first_occurrences(self._get_stored_ids(shard_entries))
                collided.append(shard_entries[~is_first])
                shard_entries, extra = shard_entries[is_first].tensor_split([size - 1])
                overflow_ids.append(extra)
                shard_entries = shard_entries[self._get_stored_ids(shard_entries).argsort()]
            self.entries[first : first + len(shard_entries)] = shard_entries
        if not any(map(len, collided + overflow_ids)):
            return None
        fullest_shard = max(range(len(id_counts)), key=lambda shard: id_counts[shard] - self.sizes[shard])
        no_slot, shared = (self._ids[torch.cat(entries)].sort().values for entries in (overflow_ids, collided))
        capacity = self.sizes[fullest_shard] - 1
        return IdLoss(
            self.table.name,
            no_slot,
            shared,
            fullest_shard,
            id_counts[fullest_shard],
            capacity,
            self._find_sufficient_slot_count(ids),
        )

    def _get_stored_ids(self, entries: Tensor) -> Tensor:
        ids = self._ids[entries]
        return self.target.stored_id(ids).long() if self.target.stored_id else ids

    def _compute_scores(self) -> Tensor:
        """Higher is kept first, as in an eviction. A checkpoint lacks the decay exponent, so the default is used."""
        names, buffers = get_buffer_names(), self.table.buffers
        matches = {role: buffers[names[role]].read() for role in (COUNTS, LAST_SEEN) if names[role] in buffers}
        if not matches:
            return torch.zeros(len(self._ids))
        return compute_scores(DistanceLFU_EvictionPolicy(), int(self.table.get_buffer("step").read()), matches)[0]

    def _find_sufficient_slot_count(self, ids: Tensor) -> int:
        slots, shards = self.target.slots, self.target.shards
        while True:  # Serving routes by the shards' sizes, so more slots may move ids.
            sizes = compute_shard_sizes(slots, shards)
            id_counts = self.target.route(ids, sizes).bincount(minlength=shards).tolist()
            if _is_within_capacity(id_counts, sizes):
                return slots
            slots = shards * max(max(id_counts) + 1, sizes[0])

    def assign_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each entry's row; and for each row, the saved row that its weights come from, and its optimizer state."""
        saved_rows, row_count = self.table.get_buffer("slots").read(), self.table.weight.row_count
        if not _is_permutation(saved_rows):
            raise InvalidInputError(f"ZCH table {self.table.name!r} is damaged: its slots do not cover each row once")
        rows, trained = torch.empty_like(self.entries), torch.full_like(self.entries, NO_ROW)
        for first, stop in pairwise(self.boundaries):
            entries = self.entries[first:stop]
            sources = saved_rows[entries[entries != NO_ROW]]
            keeps_row = (sources >= first) & (sources < stop - 1)
            is_free = torch.ones(stop - first, dtype=torch.bool)
            is_free[sources[keeps_row] - first] = False
            assigned_rows, free_rows = (is_free.nonzero().squeeze(1) + first).tensor_split(
                [int((~keeps_row).count_nonzero())]
            )
            shard_entries = sources.masked_scatter(~keeps_row, assigned_rows)
            rows[first:stop] = torch.cat([shard_entries, free_rows])
            trained[shard_entries] = sources
            trained[stop - 1] = row_count - 1  # As when our sharders load: the table's last row serves all misses.
        # An unused row keeps its initial weights, which the unsharded model would not draw again for a new id.
        unused = saved_rows[(self._ids == EMPTY) & (saved_rows < len(rows))]
        unused = unused[trained[unused] == NO_ROW]
        return rows, trained.index_put((unused,), unused), trained

    def iter_buffers(self, rows: Tensor) -> Iterator[tuple[str, Tensor, bool]]:
        """Each buffer's name and values, and whether those are one for each slot."""
        names, is_empty = get_buffer_names(), self.entries == NO_ROW
        for name, saved in self.table.buffers.items():
            if name == names["step"]:
                yield name, saved.read(), False
            elif name == names["boundaries"]:
                boundaries = saved.read().clamp(max=-1)  # Our sharders' record of the hash is below -1, and stays.
                boundaries[: len(self.boundaries)] = torch.tensor(self.boundaries)
                yield name, boundaries, False
            elif name == names["slots"]:
                yield name, rows, True
            elif name == names["ids"]:
                yield (
                    name,
                    torch.full_like(rows, EMPTY).masked_scatter_(
                        ~is_empty, self._get_stored_ids(self.entries[~is_empty])
                    ),
                    True,
                )
            else:
                yield name, saved.read()[self.entries].masked_fill_(is_empty, 0), True


def _is_permutation(rows: Tensor) -> bool:
    in_range = rows.min() >= 0 and rows.max() < len(rows)
    return bool(in_range and torch.zeros(len(rows), dtype=torch.bool).index_fill_(0, rows, True).all())


def _is_within_capacity(id_counts: list[int], sizes: list[int]) -> bool:
    return all(id_count < size for id_count, size in zip(id_counts, sizes))


def _mask_first_occurrences(values: Tensor) -> Tensor:
    ascending, order = values.sort(stable=True)
    is_first = torch.ones_like(values, dtype=torch.bool)
    is_first[order[1:]] = ascending[1:] != ascending[:-1]
    return is_first


def _check_buffers(table: Table) -> None:
    names = get_buffer_names()
    if missing := {names[role] for role in ("slots", "step", "boundaries")} - table.buffers.keys():
        raise InvalidInputError(f"ZCH table {table.name!r} was saved without {min(missing)}")
    for name, saved in table.buffers.items():
        # A policy's scores follow their ids. What else a subclass saves could be in any order.
        is_score = name.startswith(names[COUNTS].removesuffix(COUNTS)) and saved.shape == (table.weight.row_count,)
        if not (is_score or name in (names["step"], names["boundaries"])):
            raise InvalidInputError(
                f"ZCH table {table.name!r} has the buffer {name}, which the export cannot move with its ids"
            )
