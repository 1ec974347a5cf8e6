"""Checks a loaded ZCH table, and makes it fit this job's shards.

A checkpoint's entries (id, row, scores) reach a rank by their index in the saved tensors, whatever rank wrote them.
Every function that takes a `group` is a collective, and works on one column or one chunk of entries at a time.
"""

import torch
from torch import Tensor

from ...kernels.private import eviction_policy, input_hash_func, saved_step
from ...kernels.zch.scores import compute_scores, supports_policy
from ...kernels.zch.slots import EMPTY, get_columns
from .collectives import AllToAllRouter, ChunkedAllToAll, TableProcessGroup
from .reshard import CheckpointError, find_entry_ranks, gather_reserved_entry, is_last_entry
from .routing import find_owner_ranks
from .shard import ZchShard


def is_in_place(shard: ZchShard, group: TableProcessGroup, hash_boundaries: Tensor) -> bool:
    """Whether every rank has exactly what it would save under `hash_boundaries`, as after a load on the same layout."""
    (ids, rows, *scores), reserved_entry = get_columns(shard.module).values(), gather_reserved_entry(shard, group)

    def is_locally_valid() -> bool:
        id_count = int((ids != EMPTY).count_nonzero())
        min_row, max_row = rows.aminmax()
        if min_row != shard.first_row or max_row != reserved_entry[1] or not is_last_entry(shard, reserved_entry):
            return False
        is_covered = torch.zeros_like(rows, dtype=torch.bool)
        for chunk in group.split_chunks(rows):
            is_covered[chunk - shard.first_row] = True
        id_chunks = group.split_chunks(ids[:id_count])
        return bool(
            is_covered.all()
            and (ids[1 : id_count + 1] > ids[:id_count]).all()
            and not any(column[id_count:-1].any() for column in scores)
            and all((find_owner_ranks(chunk, hash_boundaries) == group.rank).all() for chunk in id_chunks)
        )

    return not group.sum_counts(shard.row_count and not is_locally_valid())[0]


def check_hash_range(shard: ZchShard, group: TableProcessGroup) -> None:
    chunks = group.split_chunks(get_columns(shard.module)["ids"])
    if count := group.sum_counts(sum(_count_outside_hash_range(shard, chunk) for chunk in chunks))[0]:
        raise CheckpointError(
            f"{count} ids are outside input_hash_size={shard.module.input_size()}, so input_hash_func would never "
            "produce them again"
        )


def _count_outside_hash_range(shard: ZchShard, ids: Tensor) -> int:
    function, size = input_hash_func(shard.module), shard.module.input_size()
    if function is None or not len(outside_ids := ids[((ids < 0) | (ids >= size)) & (ids != EMPTY)]):
        return 0
    hashed_ids = function(outside_ids, size)  # The function may ignore the size.
    return len(outside_ids) if bool(((hashed_ids >= 0) & (hashed_ids < size)).all()) else 0


def fit_entries(shard: ZchShard, group: TableProcessGroup) -> int:
    """Check the entries, and drop the lowest-scored if the shards now reserve more slots. Return how many."""
    ids = get_columns(shard.module)["ids"]
    if not _covers_all_rows(shard, group):
        raise CheckpointError(f"its slots do not cover rows 0 to {shard.table_row_count - 1} once each")
    all_to_all = ChunkedAllToAll(group, find_entry_ranks(ids, shard.even_boundaries, group))
    owned_ids = all_to_all.send_column(ids).sort().values
    id_count, repeat_count = group.sum_counts(len(owned_ids), int((owned_ids[1:] == owned_ids[:-1]).count_nonzero()))
    del owned_ids, all_to_all
    if repeat_count:
        raise CheckpointError(
            f"{repeat_count} ids hold more than one slot, and only one embedding of each could be kept"
        )
    if shard.is_frozen and (problem := explain_frozen_overflow(shard, id_count)):
        raise CheckpointError(problem)
    excess_count = max(0, id_count - sum(shard.capacities))
    if excess_count:
        _drop_lowest_scored(shard, group, excess_count)
    return excess_count


def explain_frozen_overflow(shard: ZchShard, id_count: int) -> str | None:
    """A table that trains may evict to make room, as in any step. A frozen one would never admit those ids again."""
    if id_count <= (capacity := sum(shard.capacities)):
        return None
    return (
        f"it is frozen and holds {id_count} ids, but only {capacity} fit, since each shard reserves a slot. Plan it "
        f"table_wise, or give it {id_count + len(shard.row_counts)} slots and load it with allow_growth=True"
    )


def _covers_all_rows(shard: ZchShard, group: TableProcessGroup) -> bool:
    is_covered = torch.zeros(shard.row_count, dtype=torch.bool, device=shard.device)
    for chunk in group.split_chunks(get_columns(shard.module)["slots"]):
        rows = chunk[(chunk >= 0) & (chunk < shard.table_row_count)]
        is_covered[AllToAllRouter(group, group.find_row_ranks(rows)).send_items(rows) - shard.first_row] = True
    return not group.sum_counts(not is_covered.all())[0]  # There are as many entries as rows, so none repeats.


def _drop_lowest_scored(shard: ZchShard, group: TableProcessGroup, count: int) -> None:
    policy, columns = eviction_policy(shard.module), get_columns(shard.module)
    if not supports_policy(policy):
        raise CheckpointError(
            f"it holds {count} more ids than fit these shards, each of which reserves a slot, and "
            f"{type(policy).__name__} gives no scores to choose them by"
        )

    def select_lowest(entries: Tensor) -> Tensor:
        """`entries` are (score, id) pairs. As in an eviction, the larger id goes first among equal scores."""
        entries = entries[entries[:, 1].argsort(descending=True)]
        return entries[entries[:, 0].argsort(stable=True)[:count]]

    (scores,) = compute_scores(policy, int(saved_step(shard.module)), columns)
    lowest = columns["ids"].new_full((count, 2), EMPTY)
    for chunk_scores, ids in zip(group.split_chunks(scores), group.split_chunks(columns["ids"])):
        is_candidate = (ids != EMPTY) & (chunk_scores.long() <= lowest[-1, 0])
        candidates = torch.stack([chunk_scores[is_candidate].long(), ids[is_candidate]], dim=1)
        lowest = select_lowest(torch.cat([lowest, candidates]))
    dropped_ids = select_lowest(group.all_gather(lowest).flatten(0, 1))[:, 1]
    is_dropped = torch.cat([torch.isin(ids, dropped_ids) for ids in group.split_chunks(columns["ids"])])
    columns["ids"][is_dropped] = EMPTY
    for name in columns.keys() - {"ids", "slots"}:
        columns[name][is_dropped] = 0
