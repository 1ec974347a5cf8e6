"""Collectives among the ranks that hold one ZCH table, for moving its entries and rows after a load."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from ..runtime.collectives import start_all_to_all
from .shard import ZchShard

ENTRY_CHUNK_SIZE = 2**18
NO_RANK = -1


class TableProcessGroup:
    """A table's members: the whole process group, or this rank alone."""

    def __init__(self, shard: ZchShard, group: dist.ProcessGroup) -> None:
        self.process_group = group if len(shard.row_counts) > 1 else None
        self.rank, self.row_counts, self.device = shard.member_index, shard.row_counts, shard.device

    def all_gather(self, values: Tensor | Sequence[int]) -> Tensor:
        values = torch.as_tensor(values, dtype=torch.int64, device=self.device).contiguous()
        gathered = [torch.empty_like(values) for _ in self.row_counts] if self.process_group else [values]
        if self.process_group:
            dist.all_gather(gathered, values, self.process_group)
        return torch.stack(gathered)

    def sum_counts(self, *counts: int) -> list[int]:
        return self.all_gather(counts).sum(0).tolist()

    def split_chunks(self, column: Tensor) -> list[Tensor]:
        """Return the same number of chunks on every rank, so that each chunk can take part in a collective."""
        return [column[start : start + ENTRY_CHUNK_SIZE] for start in range(0, max(self.row_counts), ENTRY_CHUNK_SIZE)]

    def find_row_ranks(self, rows: Tensor) -> Tensor:
        ends = torch.tensor(list(accumulate(self.row_counts))[:-1], dtype=torch.int64, device=self.device)
        return torch.bucketize(rows, ends, right=True)


class AllToAllRouter:
    """Routes item i to `destination_ranks[i]`, and routes responses back."""

    def __init__(self, group: TableProcessGroup, destination_ranks: Tensor) -> None:
        self._process_group = group.process_group
        self.order = torch.argsort(destination_ranks.short(), stable=True)
        counts = torch.bincount(destination_ranks, minlength=len(group.row_counts))
        self._input_splits, self._output_splits = counts.tolist(), group.all_gather(counts)[:, group.rank].tolist()

    def _exchange_items(self, items: Tensor, input_splits: list[int], output_splits: list[int]) -> Tensor:
        if self._process_group is None:
            return items
        return start_all_to_all(items.contiguous(), input_splits, output_splits, self._process_group)()

    def send_items(self, items: Tensor) -> Tensor:
        return self._exchange_items(items[self.order], self._input_splits, self._output_splits)

    def send_responses(self, responses: Tensor) -> Tensor:
        """Send one response for each received item. They arrive in `order`."""
        return self._exchange_items(responses, self._output_splits, self._input_splits)


class ChunkedAllToAll:
    """Sends whole columns one chunk at a time. `destination_ranks` has each entry's rank, or `NO_RANK`."""

    def __init__(self, group: TableProcessGroup, destination_ranks: Tensor) -> None:
        self._group, self._rank_chunks = group, group.split_chunks(destination_ranks)
        bin_count = len(group.row_counts) + 1
        counts = sum(torch.bincount(chunk - NO_RANK, minlength=bin_count) for chunk in self._rank_chunks)
        self.received_counts: list[int] = group.all_gather(torch.as_tensor(counts)[1:]).sum(0).tolist()  # By rank.

    def send_column(self, column: Tensor) -> Tensor:
        received, offset = column.new_empty(self.received_counts[self._group.rank]), 0
        for ranks, chunk in zip(self._rank_chunks, self._group.split_chunks(column)):
            is_sent = ranks != NO_RANK
            items = AllToAllRouter(self._group, ranks[is_sent]).send_items(chunk[is_sent])
            received[offset : offset + len(items)] = items
            offset += len(items)
        return received
