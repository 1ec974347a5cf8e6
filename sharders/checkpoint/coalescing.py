"""Sends small row ranges to the ranks that write them as whole records.

A row-exchanged table has many small ranges on each rank, and torch's format needs a metadata entry and a record for
each contiguous one. Coalescing makes their number depend on the table's bytes, and not on its ranges.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..collections.blocks import Block
from .layout import CHUNK_BYTES, view_as_bytes
from .writer import EntrySpec

MIN_RECORD_BYTES = 2**20


class _Segment(NamedTuple):
    """Consecutive rows of one tensor. Bucket `b` is written by rank `b % world_size` in round `b // world_size`."""

    key: str
    row_bytes: int
    bucket: int


def partition_blocks(blocks: list[Block], spec: EntrySpec) -> tuple[list[Block], list[Block]]:
    """Return the blocks that this rank writes itself, and the blocks of whole rows to coalesce."""
    direct: list[Block] = []
    small: list[Block] = []
    for block in blocks:
        is_small = len(blocks) > 1 and 0 < block.tensor.nbytes < MIN_RECORD_BYTES
        (small if is_small and block.tensor.shape[1:] == (spec.shape or ())[1:] else direct).append(block)
    return direct, small


class Coalescer:
    """`specs` has the keys of which any rank has small blocks, in the same order on every rank."""

    def __init__(
        self, specs: Mapping[str, EntrySpec], group: dist.ProcessGroup | None, world_size: int, device: torch.device
    ) -> None:
        self._specs, self._group, self._world_size, self._device = specs, group, world_size, device
        self._segments: list[_Segment] = []
        self._first_segments: dict[str, tuple[int, int]] = {}  # By key: a segment's index, and its rows per segment.
        total_bytes = sum(math.prod(shape) * dtype.itemsize for _, shape, dtype in specs.values() if shape and dtype)
        max_bucket_bytes = min(CHUNK_BYTES, total_bytes // world_size)  # So that every rank writes.
        bucket = bucket_bytes = 0
        for key, (_, shape, dtype) in specs.items():
            assert shape and dtype
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            segment_rows = max(1, CHUNK_BYTES // row_bytes)
            self._first_segments[key] = len(self._segments), segment_rows
            for first_row in range(0, shape[0], segment_rows):
                segment_bytes = min(segment_rows, shape[0] - first_row) * row_bytes
                if bucket_bytes and bucket_bytes + segment_bytes > max_bucket_bytes:
                    bucket, bucket_bytes = bucket + 1, 0
                bucket_bytes += segment_bytes
                self._segments.append(_Segment(key, row_bytes, bucket))
        self._round_count = bucket // world_size + 1 if specs else 0

    def exchange_blocks(self, blocks: Mapping[str, Sequence[Block]]) -> Iterator[tuple[str, Block]]:
        """Yield the blocks that this rank must write. Every rank must exhaust the iterator, which runs collectives."""
        outgoing: list[list[tuple[int, int, Tensor]]] = [[] for _ in range(self._round_count * self._world_size)]
        for key, key_blocks in blocks.items():
            for (first_row, *_), rows in key_blocks:
                first_segment, segment_rows = self._first_segments[key]
                stop_row = first_row + rows.shape[0]
                for index in range(first_row // segment_rows, (stop_row - 1) // segment_rows + 1):
                    start, stop = max(first_row, index * segment_rows), min(stop_row, (index + 1) * segment_rows)
                    piece = (
                        rows if (start, stop) == (first_row, stop_row) else rows[start - first_row : stop - first_row]
                    )
                    outgoing[self._segments[first_segment + index].bucket].append((first_segment + index, start, piece))
        for start in range(0, len(outgoing), self._world_size):
            yield from self._assemble(*self._run_round(outgoing[start : start + self._world_size]))

    def _run_round(self, outgoing: list[list[tuple[int, int, Tensor]]]) -> tuple[np.ndarray, np.ndarray]:
        """Return a (segment index, first row, byte count) for each received piece, and their concatenated bytes."""
        pieces = [piece for rank_pieces in outgoing for piece in rank_pieces]
        headers = torch.tensor([(index, row, rows.nbytes) for index, row, rows in pieces], dtype=torch.int64).view(
            -1, 3
        )
        payload = _concatenate_bytes([rows for _, _, rows in pieces], self._device)
        sizes = [(len(rank_pieces), sum(piece[2].nbytes for piece in rank_pieces)) for rank_pieces in outgoing]
        ones = [1] * self._world_size
        input_splits, output_splits = np.array(sizes).T, self._all_to_all(torch.tensor(sizes), ones, ones).T
        return (
            self._all_to_all(headers, input_splits[0].tolist(), output_splits[0].tolist()),
            self._all_to_all(payload, input_splits[1].tolist(), output_splits[1].tolist()),
        )

    def _all_to_all(self, tensor: Tensor, input_splits: list[int], output_splits: list[int]) -> np.ndarray:
        if self._world_size == 1:
            return tensor.cpu().numpy()
        output = tensor.new_empty(sum(output_splits), *tensor.shape[1:], device=self._device)
        dist.all_to_all_single(output, tensor.to(self._device), output_splits, input_splits, self._group)
        return output.cpu().numpy()

    def _assemble(self, headers: np.ndarray, payload: np.ndarray) -> Iterator[tuple[str, Block]]:
        """Join adjacent pieces. Replicas send the same piece more than once."""
        ends = headers[:, 2].cumsum().tolist()
        pieces = {(index, row): payload[end - size : end] for (index, row, size), end in zip(headers.tolist(), ends)}
        runs: list[tuple[int, int, list[np.ndarray]]] = []
        next_position = None
        for index, row in sorted(pieces):
            if (index, row) != next_position:
                runs.append((index, row, []))
            runs[-1][2].append(pieces[index, row])
            next_position = index, row + len(pieces[index, row]) // self._segments[index].row_bytes
        for index, row, parts in runs:
            _, shape, dtype = self._specs[key := self._segments[index].key]
            assert shape and dtype
            rows = torch.from_numpy(np.concatenate(parts)).view(dtype).view(-1, *shape[1:])
            yield key, Block((row, *(0 for _ in shape[1:])), rows)


def _concatenate_bytes(tensors: list[Tensor], device: torch.device) -> Tensor:
    """Consecutive tensors of one kind are concatenated first, which avoids a byte view of each."""
    runs = groupby(tensors, lambda tensor: (tensor.dtype, tensor.device, tensor.shape[1:]))
    parts = [view_as_bytes(torch.cat(list(run)).contiguous()).to(device) for _, run in runs]
    return torch.cat(parts) if parts else torch.empty(0, dtype=torch.uint8, device=device)
