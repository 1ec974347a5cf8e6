"""Gives the rows that changed owner new weights and initial optimizer state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..seeds import derived_seed, own_random_numbers
from ..tbe.initial import Initializer, drawn_rows, uniform_range
from ..tbe.rows import TbeRowStore, get_row_reset_hooks, get_row_store
from .arrays import copy_to_device
from .backends import get_backend
from .gradients import PendingBackwardTracker

# An eviction may reset most of a table, so weights that are not written in place are drawn in chunks.
CHUNK_ELEMENTS = {"cpu": 2**18, "cuda": 2**24}
STEP_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64  # 2^64 / the golden ratio: its multiples are far apart modulo 2^64.


class ResetTable(NamedTuple):
    tbe: Any  # A TBE of one table, which may stack several shards.
    row_offset: int  # Of this shard in the TBE.
    init_fn: Initializer
    shape: tuple[int, int]  # Of the unsharded table: some initializers scale by it.
    seed: int


class RowResetter:
    """A new row depends only on its table's seed, the step and its index in the shard.

    Tables with TorchRec's default initializer are reset together, once per TBE. Any other `init_fn` runs per table.
    """

    def __init__(self, tables: Sequence[ResetTable], device: torch.device) -> None:
        self._tables, self._device, self._fill_uniform = tables, device, get_backend(device).fill_uniform
        self._chunk_elements = CHUNK_ELEMENTS.get(device.type, CHUNK_ELEMENTS["cuda"])
        self._dims = {table.tbe: table.shape[1] for table in tables}
        self._tbes = list(self._dims)
        self.trackers = {tbe: PendingBackwardTracker(tbe, get_row_store(tbe)) for tbe in self._tbes}
        bounds = [uniform_range(table.init_fn) for table in tables]
        self._bounds = torch.tensor([pair or (0, 0) for pair in bounds], dtype=torch.float32, device=device)
        self._uniform_tbes = np.array([self._tbes.index(t.tbe) if pair else -1 for t, pair in zip(tables, bounds)])
        self._device_uniform_tbes = copy_to_device(self._uniform_tbes, device)
        self._keys = np.array([table.seed - table.row_offset for table in tables], np.int64)

    @torch.no_grad()
    def reset(self, rows: Tensor, tables: Tensor, offsets: np.ndarray, first_table: int, steps: np.ndarray) -> None:
        """Table `first_table + t` is at step `steps[t]` and has `rows[offsets[t]:offsets[t + 1]]`.

        `tables` has each row's t.
        """
        window, has_rows = slice(first_table, first_table + len(steps)), offsets[1:] > offsets[:-1]
        uniform_tbes = self._uniform_tbes[window]
        tbe_indices = set(uniform_tbes[has_rows].tolist())
        keys = copy_to_device(self._keys[window] + steps * STEP_MULTIPLIER, self._device)
        for index in tbe_indices - {-1}:
            selected = rows, tables
            if len(tbe_indices) > 1:
                indices = (self._device_uniform_tbes[window] == index).index_select(0, tables).nonzero().view(-1)
                selected = rows.index_select(0, indices), tables.index_select(0, indices)
            self._reset_uniform(self._tbes[index], *selected, keys, self._bounds[window])
        if -1 in tbe_indices:
            for table in (has_rows & (uniform_tbes < 0)).nonzero()[0].tolist():
                table_rows = rows[offsets[table] : offsets[table + 1]]
                self._reset_custom(self._tables[first_table + table], table_rows, int(steps[table]))

    def _reset_uniform(self, tbe: Any, rows: Tensor, tables: Tensor, keys: Tensor, bounds: Tensor) -> None:
        store = self.trackers[tbe].store
        if isinstance(store, TbeRowStore) and store.is_directly_writable:
            self._fill_uniform(store.weights, rows, rows, tables, keys, bounds)
            store.reset_states(rows)
        else:
            dim = self._dims[tbe]
            chunk_size = max(1, self._chunk_elements // dim)
            for chunk_rows, chunk_tables in zip(rows.split(chunk_size), tables.split(chunk_size)):
                weights = bounds.new_empty(len(chunk_rows), dim)
                targets = torch.arange(len(chunk_rows), device=self._device)
                self._fill_uniform(weights, targets, chunk_rows, chunk_tables, keys, bounds)
                store.write_rows(chunk_rows, weights)
        self._notify(tbe, rows)

    def _reset_custom(self, table: ResetTable, rows: Tensor, step: int) -> None:
        with own_random_numbers(self._device, derived_seed(table.seed, step)):
            for chunk in rows.split(max(1, self._chunk_elements // table.shape[1])):
                weights = drawn_rows(table.init_fn, len(chunk), table.shape, self._device)
                self.trackers[table.tbe].store.write_rows(chunk, weights)
        self._notify(table.tbe, rows)

    def _notify(self, tbe: Any, rows: Tensor) -> None:
        self.trackers[tbe].mark_evicted(rows)
        for hook in get_row_reset_hooks(tbe):
            hook(rows)
