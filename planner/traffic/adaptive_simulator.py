"""The adaptive cache, step by step. It runs the training kernel's own slot map, so it imports torch."""

from collections.abc import Sequence

import numpy as np
import torch

from ...kernels.cache.slot_map import SlotMap
from .simulator import LookupCounters


class AdaptiveCacheSimulator(LookupCounters):
    """Has the interface of `CacheSimulator`. Each batch is prefetched while the previous one is in flight."""

    def __init__(self, row_counts: Sequence[int], slot_count: int) -> None:
        self._first_rows = np.cumsum(row_counts) - row_counts
        self._slot_map = SlotMap(sum(row_counts), slot_count, torch.device("cpu"))
        self._slot_map.set_table_offsets(self._first_rows.tolist())
        self._previous_row_count = 0
        self.lookups, self.misses = self._slot_map.table_counts.numpy()[:2]

    def step(self, ids: Sequence[np.ndarray]) -> None:
        """Look up one batch, given as each table's row numbers."""
        tables = [np.asarray(table, np.int64) + first for table, first in zip(ids, self._first_rows, strict=True)]
        rows, slot_map = torch.from_numpy(np.concatenate(tables)), self._slot_map
        if not len(rows):
            return
        hits_before = self.lookups - self.misses
        for protected_steps, use_count in ((1, 1), (0, 0)):  # As `TransferScheduler` retries after an overflow.
            admission = slot_map.select_victims(rows, protected_steps, self._previous_row_count, use_count)
            slot_map.install_rows(admission)
            slot_map.translate_rows(rows, torch.empty(len(rows), dtype=torch.int32))
            if not admission.overflow:
                break
        else:  # The batch bypasses the cache, so its cached rows cross the link too.
            self.misses[:] = self.lookups - hits_before
        self._previous_row_count = len(rows)

    @property
    def occupancy(self) -> float:
        return float((self._slot_map.row_of_slot >= 0).float().mean())
