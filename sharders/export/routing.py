"""Which shard TorchRec sends a ZCH id to. Its own bucketing decides, called as its sharded modules call it."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import bucketize_kjt_before_all2all, bucketize_kjt_inference
from torchrec.distributed.sharding_plan import calculate_shard_sizes_and_offsets

Router = Callable[[Tensor, Sequence[int]], Tensor]  # From ids and each shard's rows, to each id's shard.
_ID_CHUNK_SIZE = 2**18


def compute_shard_sizes(rows: int, shards: int) -> list[int]:
    sizes, _ = calculate_shard_sizes_and_offsets(torch.empty(rows, 1, device="meta"), shards, shards, "row_wise")
    return [row_count for row_count, _ in sizes]


def _compute_owners(ids: Tensor, bucketize: Callable[[KeyedJaggedTensor], Sequence]) -> Tensor:
    owners = torch.empty(len(ids), dtype=torch.int16)
    for start in range(0, len(ids), _ID_CHUNK_SIZE):
        part = ids[start : start + _ID_CHUNK_SIZE]
        bucketed, inverse_indices, *_ = bucketize(KeyedJaggedTensor(["ids"], part, lengths=torch.tensor([len(part)])))
        owners[start : start + len(part)] = torch.repeat_interleave(bucketed.lengths())[inverse_indices]
    return owners


def create_training_router(hash_size: int) -> Router:
    """By equal ranges of `input_hash_size`. Ids outside it go by their remainder."""

    def route(ids: Tensor, sizes: Sequence[int]) -> Tensor:
        count = len(sizes)
        blocks = torch.tensor([-(-hash_size // count)]), torch.tensor([[count]])
        return _compute_owners(
            ids, lambda batch: bucketize_kjt_before_all2all(batch, count, *blocks, True, keep_original_indices=True)
        )

    return route


def create_serving_router(hash_size: int) -> Router:
    """An id below the number of slots goes to the shard with the row of that number, and others by their remainder."""

    def route(ids: Tensor, sizes: Sequence[int]) -> Tensor:
        count, boundaries = len(sizes), [torch.tensor([0, *accumulate(sizes)])]
        blocks = torch.tensor([-(-hash_size // count)]), torch.tensor([count])
        return _compute_owners(
            ids,
            lambda batch: bucketize_kjt_inference(
                batch, count, *blocks, block_bucketize_row_pos=boundaries, is_sequence=True, keep_original_indices=True
            ),
        )

    return route
