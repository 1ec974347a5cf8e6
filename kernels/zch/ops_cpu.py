"""`ZchOps` for the CPU: numba loops that neither sort nor copy a whole table."""

import numpy as np
import torch
from torch import Tensor

from .arrays import Admissions, Candidates, HistoryEntries, SlotArrays, UniqueIds, get_table_bits
from .eviction_cpu import admit_candidates, count_unique_ids, match_ids
from .ops import ZchOps
from .search_cpu import lookup_rows

_NO_COUNTS = np.empty(0, np.int32)


class CpuZchOps(ZchOps):
    def lookup(
        self, arrays: SlotArrays, feature_tables: Tensor, ids: Tensor, feature_indices: Tensor, counts: Tensor | None
    ) -> Tensor:
        rows = torch.empty_like(ids)
        lookup_rows(
            arrays.ids.numpy(),
            arrays.slots.numpy(),
            arrays.offsets,
            arrays.row_shifts.numpy(),
            arrays.miss_rows.numpy(),
            arrays.statistics.numpy(),
            feature_tables.numpy(),
            _view_as_array(ids),
            _view_as_array(feature_indices),
            _NO_COUNTS if counts is None else _view_as_array(counts),
            rows.numpy(),
        )
        return rows

    def count_unique(self, entries: HistoryEntries, table_count: int) -> UniqueIds:
        counts = _NO_COUNTS if entries.counts is None else _view_as_array(entries.counts)
        tags = entries.tags.to(torch.promote_types(entries.tags.dtype, torch.int32))  # Each dtype would compile again.
        *columns, offsets = count_unique_ids(
            _view_as_array(entries.ids), tags.numpy(), counts, table_count, get_table_bits(table_count)
        )
        unique_ids, unique_counts, ages = map(torch.from_numpy, columns)
        return UniqueIds(unique_ids, unique_counts, ages, offsets)

    def match(
        self, arrays: SlotArrays, unique: UniqueIds, start_steps: np.ndarray, due_steps: np.ndarray
    ) -> Candidates:
        *columns, offsets = match_ids(
            arrays.ids.numpy(),
            arrays.counts.numpy(),
            arrays.last_steps.numpy(),
            arrays.offsets,
            unique.ids.numpy(),
            unique.counts.numpy(),
            unique.ages.numpy(),
            unique.offsets,
            start_steps,
            due_steps,
        )
        last_steps, insert_indices, ranking = map(torch.from_numpy, columns)
        return Candidates(unique.ids, unique.counts, last_steps, insert_indices, ranking, offsets)

    def admit(
        self, arrays: SlotArrays, scores: Tensor, candidates: Candidates, candidate_scores: Tensor, is_ranked: bool
    ) -> Admissions | None:
        outputs, offsets = admit_candidates(
            *map(Tensor.numpy, (*arrays[:4], arrays.row_shifts, arrays.statistics, scores)),
            arrays.offsets,
            *map(Tensor.numpy, (*candidates[:5], candidate_scores.long())),
            candidates.offsets,
            is_ranked,
        )
        rows, tables, admitted_ids, evicted_ids = map(torch.from_numpy, outputs[:, : offsets[-1]])
        return Admissions(rows, tables, admitted_ids, evicted_ids, offsets) if offsets[-1] else None


def _view_as_array(tensor: Tensor) -> np.ndarray:
    """`Tensor.numpy` would forbid resizing the storage, which is how a TorchRec pipeline frees a batch."""
    return np.from_dlpack(tensor)
