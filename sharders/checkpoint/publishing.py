"""`iter_embeddings`: a table's vectors by raw id, whole or changed only."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_parallel import DMPCollection
from torchrec.distributed.types import ShardedTensor

from ...kernels.collectives import all_gather_objects
from ...kernels.zch.slots import EMPTY
from ...planner.common.errors import InvalidInputError, require_known
from ..collections.blocks import Block, blocks_of
from ..walk import named_modules
from .layout import CHUNK_BYTES, get_table_name, get_tensor_shape, get_zch_table
from .private import ZCH_IDS, ZCH_ROWS
from .ranks import Ranks, get_model_device
from .tracking import PUBLISH_BIT, ModelTrackers, gather_rows
from .weights import find_zch_tables


def _create_empty_ids() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass
class _PublishedTable:
    """What this rank has yielded of one table. The `pending` fields are emptied when an iterator is exhausted."""

    has_started: bool = False
    pending_rows: np.ndarray = field(default_factory=_create_empty_ids)
    pending_evicted_ids: np.ndarray = field(default_factory=_create_empty_ids)
    ids_by_row: np.ndarray | None = None  # Of a ZCH table.
    row_hashes: dict[tuple[int, ...], Tensor] = field(default_factory=dict)  # Of untracked blocks, by offsets.
    iterator_count: int = 0


_published_tables = WeakKeyDictionary[nn.Module, dict[str, _PublishedTable]]()


class EmbeddingIterator(Iterator[tuple[Tensor, Tensor]]):
    """Chunks of `(ids, vectors)` on the CPU. `evicted_ids` were yielded by earlier calls, and no longer have a row."""

    def __init__(self, chunks: Iterator[tuple[Tensor, Tensor]], evicted_ids: Tensor) -> None:
        self._chunks, self.evicted_ids = chunks, evicted_ids

    def __next__(self) -> tuple[Tensor, Tensor]:
        return next(self._chunks)


@torch.no_grad()
def iter_embeddings(
    model: nn.Module, table_name: str, changed_only: bool = False, *, process_group: dist.ProcessGroup | None = None
) -> EmbeddingIterator:
    """Yield this rank's share of a table as chunks of `(ids, vectors)`, by raw id for ZCH. Ranks' shares are disjoint.

    Call it on every rank, and exhaust it before the next training step. `changed_only` skips the rows that have not
    changed since the last exhausted call for this table. `table_name` may also be the table's state-dict key.
    """
    if isinstance(model, DMPCollection) and process_group is None:
        raise InvalidInputError("Under DMPCollection, pass one replica's sharding group as process_group.")
    for tables in find_zch_tables(model):
        tables.finalize_load()
    state = model.state_dict()  # This also writes cached rows back.
    key = _find_weight_key(state, table_name)
    zch_buffers = _find_zch_buffers(state, key)
    blocks_by_key = {name: blocks_of(value) for name, value in state.items() if _is_weight(name, value)}
    blocks = blocks_by_key[key] = sorted((b for b in blocks_by_key[key] if b.tensor.numel()), key=lambda b: b.offsets)
    ranks = Ranks(process_group, f"Cannot read table {table_name!r}.", get_model_device(model))
    if not isinstance(state[key], ShardedTensor | DTensor) and ranks.rank > 0 and _is_sharded(model):
        blocks.clear()  # The first rank yields a replicated table.
    root = model.module if isinstance(model, DistributedModelParallel) else model
    published = _published_tables.setdefault(root, {}).setdefault(key, _PublishedTable())
    rows = _take_changed_rows(published, ModelTrackers(model, blocks_by_key), key, blocks)
    if not (changed_only and published.has_started):
        rows = _join_rows(np.arange(offsets[0], offsets[0] + len(tensor)) for offsets, tensor in blocks)
    published.pending_rows, published.has_started = _join_rows([published.pending_rows, rows]), True
    if zch_buffers and blocks:
        _update_zch_ids(published, *zch_buffers, blocks[0].offsets[0])
    published.iterator_count += 1
    is_split = ranks.world_size > 1 and _has_column_shards(model, key)
    chunks = _iter_chunks(published, blocks, state[key], ranks if is_split else None, published.iterator_count)
    return EmbeddingIterator(chunks, torch.from_numpy(published.pending_evicted_ids.copy()))


def _is_weight(key: str, value: Any) -> bool:
    return isinstance(value, Tensor) and get_table_name(key) is not None


def _is_sharded(model: nn.Module) -> bool:
    return any(hasattr(module, "module_sharding_plan") for _, module in named_modules(model))


def _find_weight_key(state: dict[str, Any], name: str) -> str:
    names = {key: get_table_name(key) or "" for key, value in state.items() if _is_weight(key, value)}
    keys = [key for key in names if name in (key, names[key])]
    if not keys:
        require_known("table_name", name, list(names.values()))
    if len(keys) > 1:
        raise InvalidInputError(f"Several tables are named {name!r}. Pass one of these keys as table_name: {keys}.")
    return keys[0]


def _find_zch_buffers(state: dict[str, Any], key: str) -> tuple[Any, Any] | None:
    """Return a ZCH table's raw ids and their rows, or None for a plain table."""
    table = get_zch_table(key)
    buffers = {
        name.rpartition(".")[2]: value for name, value in state.items() if table and get_zch_table(name) == table
    }
    if not buffers:
        return None
    if ZCH_IDS in buffers:
        return buffers[ZCH_IDS], buffers[ZCH_ROWS]
    raise InvalidInputError(
        f"ZCH table {get_table_name(key)!r} has no MCHManagedCollisionModule, so it stores no raw ids."
    )


def _has_column_shards(model: nn.Module, key: str) -> bool:
    """The plan gives the same answer on every rank, also on those without a shard."""
    plans = (getattr(module, "module_sharding_plan", {}).get(get_table_name(key)) for _, module in named_modules(model))
    shards = (shard for plan in plans if plan and plan.sharding_spec for shard in plan.sharding_spec.shards)
    return any(shard.shard_offsets[1] > 0 for shard in shards)


def _join_rows(parts: Any) -> np.ndarray:
    """Return the sorted union. A stable sort merges sorted parts in linear time."""
    rows = np.sort(np.concatenate([_create_empty_ids(), *parts]), kind="stable")
    return rows[np.append(True, rows[1:] != rows[:-1])[: len(rows)]]


def _take_changed_rows(
    published: _PublishedTable, trackers: ModelTrackers, key: str, blocks: list[Block]
) -> np.ndarray:
    """Return the table's rows that changed on this rank since the last call."""
    parts, located = [], trackers.locate_blocks(key)
    for tracker, ((offsets, tensor), _, first_row) in located or ():
        bit_and_range = PUBLISH_BIT, first_row, first_row + len(tensor)
        parts.append(tracker.find_changed_rows(*bit_and_range) + (offsets[0] - first_row))
        tracker.clear_bit(*bit_and_range)
    for offsets, tensor in () if located else blocks:
        hashes = _hash_rows(tensor)
        is_changed = hashes != published.row_hashes.get(offsets, ~hashes)
        parts.append(np.flatnonzero(is_changed.numpy()) + offsets[0])
        published.row_hashes[offsets] = hashes
    return _join_rows(parts)


def _hash_rows(weights: Tensor) -> Tensor:
    """Return the dot product, modulo 2^64, of each row's 16-bit words with fixed random numbers."""
    words = weights.contiguous().view(torch.int16)
    multipliers = torch.from_numpy(np.random.default_rng(0).integers(-(2**63), 2**63, words.shape[1])).to(words.device)
    chunks = words.split(max(1, CHUNK_BYTES // multipliers.nbytes))
    return torch.cat([(chunk * multipliers).sum(1).cpu() for chunk in chunks])


def _update_zch_ids(published: _PublishedTable, ids: Any, rows: Any, first_row: int) -> None:
    """Add the rows that have a new id, and the ids that have lost their row, to the pending ones."""
    local_ids, local_rows = (
        torch.cat([block.tensor for block in blocks_of(value)]).cpu().numpy() for value in (ids, rows)
    )
    ids_by_row = np.full(len(local_ids), EMPTY)
    ids_by_row[local_rows - first_row] = local_ids
    previous = np.full_like(ids_by_row, EMPTY) if published.ids_by_row is None else published.ids_by_row
    reassigned = np.flatnonzero(previous != ids_by_row)
    replaced_ids = np.concatenate([published.pending_evicted_ids, previous[reassigned]])
    published.pending_evicted_ids = np.setdiff1d(replaced_ids, np.append(ids_by_row[reassigned], EMPTY))
    published.pending_rows = _join_rows([published.pending_rows, reassigned + first_row])
    published.ids_by_row = ids_by_row


def _iter_chunks(
    published: _PublishedTable, blocks: list[Block], weight: Any, ranks: Ranks | None, iterator_count: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """`ranks` is given if a row's columns may be on several ranks. They then take turns to yield a chunk."""
    rows, embedding_dim, dtype = published.pending_rows, get_tensor_shape(weight)[1], weight.dtype
    if ranks:
        rows = _join_rows(all_gather_objects(rows, ranks.group))
    chunk_size = max(1, CHUNK_BYTES // (embedding_dim * dtype.itemsize))
    for chunk_index, start in enumerate(range(0, len(rows), chunk_size)):
        chunk_rows = rows[start : start + chunk_size]
        ids = chunk_rows if published.ids_by_row is None else published.ids_by_row[chunk_rows - blocks[0].offsets[0]]
        chunk_rows, ids = chunk_rows[ids != EMPTY], ids[ids != EMPTY]
        vectors = torch.zeros(len(ids), embedding_dim, dtype=dtype, device="cpu")
        for (first_row, first_column), tensor in blocks:
            first, last = chunk_rows.searchsorted((first_row, first_row + len(tensor)))
            local_rows = torch.from_numpy(chunk_rows[first:last] - first_row)
            vectors[first:last, first_column : first_column + tensor.shape[1]] = gather_rows(tensor, local_rows)
        if ranks:
            vectors, owner = vectors.to(ranks.get_collective_device()), chunk_index % ranks.world_size
            dist.reduce(vectors, group=ranks.group, group_dst=owner)
        if len(ids) and (not ranks or owner == ranks.rank):
            yield torch.from_numpy(ids), vectors.cpu()
    if published.iterator_count == iterator_count:
        published.pending_rows, published.pending_evicted_ids = _create_empty_ids(), _create_empty_ids()
