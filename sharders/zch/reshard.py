"""Sends each id of a loaded ZCH table, with its row, to the rank that now owns it.

Every function that takes a `group` is a collective, and works on one column or one chunk of entries at a time.
"""

from itertools import accumulate

import torch
from torch import Tensor

from ...kernels.seeds import hashed
from ...kernels.zch.slots import EMPTY, get_columns
from .collectives import NO_RANK, AllToAllRouter, ChunkedAllToAll, TableProcessGroup
from .routing import find_owner_ranks
from .shard import ZchShard

ELEMENT_CHUNK_SIZE = 2**24  # Rows move a few columns at a time, so that a move needs little temporary memory.


class CheckpointError(RuntimeError):
    """A checkpoint cannot be saved, or cannot be loaded without losing something that was trained."""


class RowMove:
    """Copies rows from any rank's shard into this rank's."""

    def __init__(self, shard: ZchShard, group: TableProcessGroup) -> None:
        self._shard, self._group = shard, group
        self._parts: list[tuple[AllToAllRouter, Tensor, Tensor]] = []  # With the local source and target rows.
        self._state_checksums: list[int] = []

    def add_rows(self, source_rows: Tensor, target_rows: Tensor) -> None:
        router, first_row = AllToAllRouter(self._group, self._group.find_row_ranks(source_rows)), self._shard.first_row
        self._parts.append((router, router.send_items(source_rows) - first_row, target_rows[router.order] - first_row))
        del router.order

    def move_rows(self) -> bool:
        """Return whether any row moved."""
        has_rows = self._group.sum_counts(sum(len(targets) for _, _, targets in self._parts))[0] > 0
        if has_rows:
            self._copy_rows(self._shard.get_row_tensors())
            self._state_checksums = self._compute_state_checksums()
        return has_rows

    def _copy_rows(self, tensors: list[Tensor]) -> None:
        if tracker := getattr(self._shard.tbe, "row_tracker", None):  # Of incremental saves.
            tracker.flag_all_rows()
        width = max(1, ELEMENT_CHUNK_SIZE // max(self._group.row_counts))
        for tensor in tensors:
            for block in (tensor.data if tensor.dim() == 2 else tensor.data[:, None]).split(width, dim=1):
                # All parts are fetched first, since one part's target may be another's source.
                fetched = [router.send_responses(block[sources]) for router, sources, _ in self._parts]
                for _, _, targets in reversed(self._parts):
                    block[targets] = fetched.pop()

    def _compute_state_checksums(self) -> list[int]:
        """Hash the optimizer state of the rows that moved."""
        states = self._shard.get_row_tensors()[1:]
        row_sums = ((state.sum(1) if state.dim() == 2 else state).float().view(torch.int32) for state in states)
        moved_rows = [rows for _, *row_lists in self._parts for rows in row_lists]
        return [int(hashed(sums[rows] + (rows << 32)).sum()) for sums in row_sums for rows in moved_rows]

    def has_stale_state(self) -> bool:
        """Whether this rank's optimizer state was loaded after the rows had moved."""
        return self._state_checksums != self._compute_state_checksums()

    def move_stale_state(self) -> None:
        if self._group.sum_counts(self.has_stale_state())[0]:
            assert self._shard.store is not None
            self._shard.store.invalidate_cache()  # No row has trained since the move.
            self._copy_rows(self._shard.get_row_tensors()[1:])


def find_entry_ranks(ids: Tensor, hash_boundaries: Tensor, group: TableProcessGroup) -> Tensor:
    ranks = torch.empty_like(ids, dtype=torch.int16)
    for id_chunk, rank_chunk in zip(group.split_chunks(ids), group.split_chunks(ranks)):
        rank_chunk.copy_(find_owner_ranks(id_chunk, hash_boundaries)).masked_fill_(id_chunk == EMPTY, NO_RANK)
    return ranks


def gather_reserved_entry(shard: ZchShard, group: TableProcessGroup) -> Tensor:
    """Return what the shard's last entry must be: its own last row, with the scores of the table's last entry."""
    columns = get_columns(shard.module).values()
    last_entries = group.all_gather([int(column[-1]) if shard.row_count else 0 for column in columns])
    entry = last_entries[max(rank for rank, count in enumerate(group.row_counts) if count)]
    entry[0], entry[1] = EMPTY, shard.first_row + shard.row_count - 1
    return entry


def is_last_entry(shard: ZchShard, entry: Tensor) -> bool:
    return [int(column[-1]) for column in get_columns(shard.module).values()] == entry.tolist()


def _compute_fitting_boundaries(shard: ZchShard, group: TableProcessGroup) -> Tensor:
    """Return the hash boundaries nearest the even ones that give no rank more ids than it has slots."""
    ids, boundaries = get_columns(shard.module)["ids"], shard.even_boundaries.clone()
    all_to_all = ChunkedAllToAll(group, find_entry_ranks(ids, boundaries, group))
    even_ends, ends = list(accumulate(all_to_all.received_counts)), [0]
    for rank, even_end in enumerate(even_ends[:-1]):
        min_end = max(ends[-1], even_ends[-1] - sum(shard.capacities[rank + 1 :]))
        ends.append(min(max(even_end, min_end), ends[-1] + shard.capacities[rank]))
    is_moved = [end != even_end for end, even_end in zip(ends[1:], even_ends)]
    if not any(is_moved):
        return boundaries
    hashes, local_boundaries = all_to_all.send_column(ids), torch.zeros_like(boundaries)
    for chunk in hashes.tensor_split(len(group.split_chunks(ids))):
        chunk.copy_(hashed(chunk))
    hashes, start = hashes.sort().values, even_ends[group.rank] - len(hashes)
    for rank, end in enumerate(ends[1:]):
        if start < end <= start + len(hashes):
            local_boundaries[rank] = hashes[end - 1 - start]
    moved_boundaries = group.all_gather(local_boundaries).sum(0)
    return torch.where(torch.tensor(is_moved, device=ids.device), moved_boundaries, boundaries).cummax(0).values


def relocate_entries(shard: ZchShard, group: TableProcessGroup) -> RowMove | None:
    """Set the hash boundaries and send every id to its rank. An id whose row is already there keeps that row."""
    shard.set_hash_boundaries(_compute_fitting_boundaries(shard, group))
    reserved_entry, move = gather_reserved_entry(shard, group), RowMove(shard, group)
    # The table's last row serves misses on any number of shards. New shards start from its trained embedding.
    is_new_shard = bool(shard.row_count) and not is_last_entry(shard, reserved_entry)
    miss_rows = reserved_entry[1:2] if is_new_shard else reserved_entry[:0]
    move.add_rows(torch.full_like(miss_rows, shard.table_row_count - 1), miss_rows)
    _assign_rows(shard, group, _send_entries(shard, group), move)
    for column, value in zip(get_columns(shard.module).values(), reserved_entry):
        column[-1:] = value
    return move if move.move_rows() else None


def _send_entries(shard: ZchShard, group: TableProcessGroup) -> int:
    """Leave the rank's own entries first, sorted by id, and empty ones after them. Return how many it has."""
    ids, *other_columns = get_columns(shard.module).values()
    all_to_all = ChunkedAllToAll(group, find_entry_ranks(ids, shard.hash_boundaries, group))
    id_count = all_to_all.received_counts[group.rank]
    ids[:id_count], ids[id_count:] = all_to_all.send_column(ids), EMPTY
    ids[:id_count], order = ids[:id_count].sort()
    for column in other_columns:
        torch.index_select(all_to_all.send_column(column), 0, order, out=column[:id_count])
        column[id_count:] = 0
    return id_count


def _assign_rows(shard: ZchShard, group: TableProcessGroup, id_count: int, move: RowMove) -> None:
    """Give an unused row to each entry whose row is on another rank, and add that copy to `move`."""
    rows, capacity = get_columns(shard.module)["slots"], shard.capacities[group.rank]
    chunks = group.split_chunks(rows[:id_count])
    local_masks = [(chunk >= shard.first_row) & (chunk < shard.first_row + capacity) for chunk in chunks]
    is_unused = torch.ones(capacity, dtype=torch.bool, device=shard.device)
    for chunk, is_local in zip(chunks, local_masks):
        is_unused[chunk[is_local] - shard.first_row] = False
    free_rows = is_unused.nonzero().squeeze(1).add_(shard.first_row)
    for chunk, is_local in zip(chunks, local_masks):
        source_rows = chunk[~is_local]
        target_rows, free_rows = free_rows[: len(source_rows)], free_rows[len(source_rows) :]
        chunk[~is_local] = target_rows
        move.add_rows(source_rows, target_rows)
    rows[id_count:capacity] = free_rows
