"""The owner's side of ZCH: maps the raw ids that arrive to TBE rows, and resets the rows that change owner."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.batches import used_here
from ...kernels.seeds import derived_seed
from ...kernels.zch import slots
from ...kernels.zch.arrays import Admissions
from ...kernels.zch.batched import TableBatchedZch
from ...kernels.zch.eviction import Eviction
from ...kernels.zch.reset import ResetTable, RowResetter
from ...planner.inputs.zch import MAX_PASS_ENTRIES
from ..runtime.lookup import ReceivedRequests
from .custom import CustomTable
from .shard import ZchShard

# The arguments are a table's name, rows of its local shard, and their admitted and evicted ids. An evicted id is
# `EMPTY` for a slot that was free. Both are None for a module that runs its own code.
EvictionHook = Callable[[str, Tensor, Tensor | None, Tensor | None], None]


class _PendingReset(NamedTuple):
    batch_number: int
    eviction: Eviction


class Remapper:
    """`shards` are the tables that have rows on this rank. `feature_tables` names the table of each output feature."""

    def __init__(
        self, shards: Sequence[ZchShard], feature_tables: Sequence[str], max_pass_slots: int, device: torch.device
    ) -> None:
        batched = {shard.name: shard for shard in shards if shard.is_batched}
        self.batched: TableBatchedZch | None = None
        if batched:
            self.batched = TableBatchedZch(
                {name: shard.module for name, shard in batched.items()},
                feature_tables,
                {name: shard.stack_offset for name, shard in batched.items()},
                device,
                {name: derived_seed(shard.seed, "admission") for name, shard in batched.items()},
                max_pass_slots,
                MAX_PASS_ENTRIES,
            )
        self.has_counts = any(shard.is_deduplicated for shard in shards)  # Otherwise every count is 1.
        self._custom_tables = [CustomTable(shard) for shard in shards if not shard.is_batched]
        self._batched_count, self._device = len(batched), device
        self._shards = [batched[name] for name in self.batched.names] if self.batched else []
        self._shards += [table.shard for table in self._custom_tables]
        self.resetter = RowResetter(list(map(_describe_reset, self._shards)), device)
        self.eviction_hooks: list[EvictionHook] = []
        self._pending_resets: deque[_PendingReset] = deque()
        self._batch_number = 0
        # Sort keys that put the batched tables' ids first, then each custom table's, feature by feature.
        custom_names = [table.shard.name for table in self._custom_tables]
        is_custom = np.isin(feature_tables, custom_names)
        self._sort_keys = torch.from_numpy(is_custom.cumsum() * is_custom).to(device)
        self._sort_key_count = int(is_custom.sum()) + 1

    def remap(self, received: ReceivedRequests, admits: bool) -> int:
        """Set `received.rows`. Return the batch's number, which `reset_rows` must get before the batch's lookup."""
        self._batch_number += 1
        assert received.feature_indices is not None
        if self._custom_tables:
            self._remap_mixed(received, received.feature_indices, admits)
        else:
            received.rows = self._remap_batched(received.ids, received.feature_indices, received.counts, admits)
        return self._batch_number

    def _remap_batched(self, ids: Tensor, feature_indices: Tensor, counts: Tensor | None, admits: bool) -> Tensor:
        if self.batched is None:
            return ids
        counts = counts if self.has_counts else None
        if admits and (evictions := self.batched.record(ids, feature_indices, counts)):
            self._pending_resets += [_PendingReset(self._batch_number, eviction) for eviction in evictions]
        return self.batched.lookup(ids, feature_indices, counts)

    def _remap_mixed(self, received: ReceivedRequests, feature_indices: Tensor, admits: bool) -> None:
        """Custom modules need their ids apart, which synchronizes with the device."""
        keys, order = self._sort_keys[feature_indices].sort(stable=True)
        ends = torch.searchsorted(keys, torch.arange(self._sort_key_count, device=keys.device), right=True).tolist()
        ids, batched_order = received.ids[order], order[: ends[0]]
        counts = None if received.counts is None else received.counts[batched_order]
        rows, key = [self._remap_batched(ids[: ends[0]], feature_indices[batched_order], counts, admits)], 0
        received.has_missing_rows = False
        for index, table in enumerate(self._custom_tables, self._batched_count):
            offsets = ends[key : key + len(table.shard.feature_names) + 1]
            id_counts, key = np.diff(offsets).tolist(), key + len(offsets) - 1
            table_rows, has_missing_rows, evicted_rows = table.remap(ids[offsets[0] : offsets[-1]], id_counts, admits)
            rows.append(table_rows)
            received.has_missing_rows |= has_missing_rows
            if evicted_rows is not None:
                zeros = torch.zeros_like(evicted_rows)
                admissions = Admissions(evicted_rows, zeros, zeros, zeros, np.array([0, len(zeros)]))
                eviction = Eviction(admissions, index, np.array([table.step]))
                self._pending_resets.append(_PendingReset(self._batch_number, eviction))
        received.rows = torch.empty_like(ids).scatter_(0, order, torch.cat(rows))

    def reset_rows(self, batch_number: int) -> None:
        """Reset the rows that changed owner up to this batch. Later batches may have been prefetched.

        This cannot run during a prefetch, because the previous batch's gradients may still be pending.
        """
        while self._pending_resets and self._pending_resets[0].batch_number <= batch_number:
            (rows, tables, *ids, offsets), first_table, steps = self._pending_resets.popleft().eviction
            self.resetter.reset(used_here(rows), used_here(tables), offsets, first_table, steps)
            if self.eviction_hooks:
                self._call_hooks(rows, ids, offsets.tolist(), first_table)

    def _call_hooks(self, rows: Tensor, ids: Sequence[Tensor], offsets: list[int], first_table: int) -> None:
        for shard, (start, stop) in zip(self._shards[first_table:], pairwise(offsets)):
            if start < stop:
                admitted_ids, evicted_ids = (column[start:stop] if shard.is_batched else None for column in ids)
                for hook in self.eviction_hooks:
                    hook(shard.name, rows[start:stop] - shard.stack_offset, admitted_ids, evicted_ids)

    def reset_all_rows(self) -> None:
        if self._device.type == "cuda":  # A prefetch stream may still be evicting.
            torch.cuda.synchronize(self._device)
        self.reset_rows(self._batch_number)

    def export_histories(self) -> dict[str, Any]:
        histories = self.batched.export_histories() if self.batched else {}
        return histories | {table.shard.name: table.export_history() for table in self._custom_tables}

    def resume(self, histories: Mapping[str, Any]) -> None:
        """Continue from buffers that were just loaded. Tables that `histories` lacks restart their interval."""
        self._pending_resets.clear()
        if self.batched:
            self.batched.import_histories(histories)
        for table in self._custom_tables:
            table.resume(histories.get(table.shard.name))

    def get_statistics(self) -> dict[str, dict[str, int]]:
        """Return each table's totals so far and its occupancy, as far as its module reports them."""
        statistics = self.batched.get_statistics() if self.batched else {}
        statistics |= {table.shard.name: table.get_statistics() for table in self._custom_tables}
        for shard in self._shards:
            if shard.is_movable:
                occupied_count = int((slots.get_columns(shard.module)["ids"] != slots.EMPTY).count_nonzero())
                levels = {"slots": shard.row_count - 1, "occupied": occupied_count}
                statistics[shard.name] = levels | statistics[shard.name] | {"dropped_on_load": shard.dropped_on_load}
        return statistics


def _describe_reset(shard: ZchShard) -> ResetTable:
    shape = shard.table_row_count, shard.config.embedding_dim
    return ResetTable(shard.tbe, shard.stack_offset, shard.init_fn, shape, derived_seed(shard.seed, "rows"))
