"""`ZchOps` for CUDA. The host's launches bound the time, so each kernel replaces a long series of torch operations."""

import numpy as np
import torch
from torch import Tensor

from . import kernels_cuda as kernels
from .arrays import Admissions, Candidates, SlotArrays, UniqueIds, copy_to_device, get_offsets
from .ops import COUNT_BITS, ZchOps, rank_candidates

SEARCH_BLOCK_SIZE = 128
SCAN_BLOCK_SIZE = 1024


class CudaZchOps(ZchOps):
    def lookup(
        self, arrays: SlotArrays, feature_tables: Tensor, ids: Tensor, feature_indices: Tensor, counts: Tensor | None
    ) -> Tensor:
        rows, id_count = torch.empty_like(ids), ids.shape[0]
        with torch.cuda.device_of(ids):
            kernels.lookup_kernel[(-(-id_count // SEARCH_BLOCK_SIZE),)](
                arrays.ids,
                arrays.slots,
                arrays.device_offsets,
                arrays.row_shifts,
                arrays.miss_rows,
                arrays.statistics,
                feature_tables,
                ids,
                feature_indices,
                counts,
                rows,
                id_count,
                arrays.search_depth,
                SEARCH_BLOCK_SIZE,
            )
        return rows

    def match(
        self, arrays: SlotArrays, unique: UniqueIds, start_steps: np.ndarray, due_steps: np.ndarray
    ) -> Candidates:
        id_count, table_count = unique.ids.shape[0], len(due_steps)
        parameters = np.concatenate([np.arange(table_count + 1) << COUNT_BITS, unique.offsets, start_steps, due_steps])
        key_offsets, *per_table = copy_to_device(parameters, unique.ids.device).split_with_sizes(
            [table_count + 1, table_count + 1, table_count, table_count]
        )
        last_steps, insert_indices, keys = unique.ids.new_empty(3, id_count).unbind()
        with torch.cuda.device_of(keys):
            kernels.match_kernel[(-(-max(id_count, table_count) // SEARCH_BLOCK_SIZE),)](
                arrays.ids,
                arrays.counts,
                arrays.last_steps,
                arrays.device_offsets,
                unique.ids,
                unique.counts,
                unique.ages,
                *per_table,
                last_steps,
                insert_indices,
                keys,
                id_count,
                table_count,
                arrays.counts.shape[0],
                arrays.last_steps_start,
                arrays.search_depth,
                SEARCH_BLOCK_SIZE,
            )
        return Candidates(unique.ids, unique.counts, last_steps, insert_indices, *rank_candidates(keys, key_offsets))

    def mark_lowest(self, scores: Tensor, offsets: Tensor, sample: Tensor, stride: int, bounds: Tensor) -> Tensor:
        mask, size = torch.empty_like(scores, dtype=torch.bool), scores.shape[0]
        with torch.cuda.device_of(scores):
            kernels.mark_lowest_kernel[(-(-size // SCAN_BLOCK_SIZE),)](
                scores, offsets, sample, bounds, mask, size, bounds.shape[0], stride, SCAN_BLOCK_SIZE
            )
        return mask

    def _replace_entries(
        self,
        arrays: SlotArrays,
        scores: Tensor,
        lowest: Tensor,
        lowest_offsets: np.ndarray,
        candidates: Candidates,
        candidate_scores: Tensor,
    ) -> Admissions | None:
        size, table_count, device = scores.shape[0], len(lowest_offsets) - 1, scores.device
        columns = arrays.ids, arrays.slots, arrays.counts, arrays.last_steps
        count_stop, step_start, candidate_count = columns[2].shape[0], arrays.last_steps_start, len(candidate_scores)
        parameters = np.array([candidates.offsets, lowest_offsets, np.zeros_like(lowest_offsets)])
        candidate_offsets, lowest_bounds, winner_counts = copy_to_device(parameters, device).unbind()
        marks = arrays.ids.new_zeros(size + candidates.ids.shape[0])
        copies = arrays.ids.new_empty(3 * size + count_stop - step_start)
        with torch.cuda.device_of(scores):
            kernels.mark_changes_kernel[(-(-max(size, candidate_count) // SCAN_BLOCK_SIZE),)](
                *columns,
                copies,
                marks,
                scores,
                lowest,
                lowest_bounds,
                candidate_scores,
                candidates.ranking,
                candidates.insert_indices,
                candidate_offsets,
                winner_counts,
                size,
                count_stop,
                step_start,
                candidate_count,
                table_count,
                SCAN_BLOCK_SIZE,
            )
            marks.cumsum_(0)
            offsets = get_offsets(np.array(winner_counts.tolist()[:-1]))
            if not (winner_count := int(offsets[-1])):
                return None
            outputs = arrays.ids.new_empty(4, winner_count).unbind()
            kernels.move_entries_kernel[(-(-size // SCAN_BLOCK_SIZE),)](
                *columns,
                arrays.row_shifts,
                arrays.statistics,
                copies,
                marks,
                lowest,
                lowest_bounds,
                *candidates[:5],
                candidate_offsets,
                copy_to_device(offsets, device),
                *outputs,
                size,
                count_stop,
                step_start,
                winner_count,
                table_count,
                SCAN_BLOCK_SIZE,
            )
        rows, tables, admitted_ids, evicted_ids = outputs
        return Admissions(rows, tables, admitted_ids, evicted_ids, offsets)
