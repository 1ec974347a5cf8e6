"""The parts of a state dict's tensor that this rank holds, however it is sharded."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.tensor import DTensor
from torchrec.distributed.types import ShardedTensor

from ...kernels.tbe.initial import Piece


class Block(NamedTuple):
    offsets: tuple[int, ...]  # In the whole tensor.
    tensor: Tensor


def blocks_of(value: Any) -> list[Block]:
    if isinstance(value, ShardedTensor):
        return [Block(tuple(shard.metadata.shard_offsets), shard.tensor.detach()) for shard in value.local_shards()]
    if isinstance(value, DTensor):
        chunks = [] if value.device_mesh.get_coordinate() is None else value.__create_chunk_list__()
        indexes = [MetadataIndex("", chunk.offsets, number) for number, chunk in enumerate(chunks)]
        return [Block(tuple(each.offset or ()), value.__get_tensor_shard__(each).detach()) for each in indexes]
    return [Block((0,) * value.dim(), value.detach())]


@torch.no_grad()
def load_pieces(table: str, shape: tuple[int, int], pieces: Sequence[Piece], given: Any) -> None:
    """Fill a table's `pieces`, one at a time, from this layout's own state or from a whole table."""
    if tuple(given.size()) != shape:
        raise RuntimeError(f"Table {table!r} has the shape {shape}, but the state has {tuple(given.size())}.")
    if isinstance(given, ShardedTensor | DTensor):
        found = dict(blocks_of(given))
        sources = [found.get((row, column)) for _, row, column in pieces]
    else:
        sources = [given[row : row + len(own), column : column + own.shape[1]] for own, row, column in pieces]
    if any(source is None or source.shape != own.shape for source, (own, _, _) in zip(sources, pieces)):
        raise RuntimeError(f"The state of table {table!r} is sharded differently. Load it from a checkpoint.")
    for source, (own, _, _) in zip(sources, pieces):
        if source is not None and source.data_ptr() != own.data_ptr():
            own.copy_(source)
