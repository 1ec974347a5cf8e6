"""The slot map on Triton's kernels. Counts stay on the device, so no step synchronizes with the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import slot_kernels_cuda as kernels
from .slot_map import MAX_SCAN_PROGRAMS, MAX_SEGMENT_COUNT, Admission, SlotMap, SlotScan, TierPair

BLOCK = 1024
# A few programs sweep the sorted rows, so that the rows in flight share address translations and most SMs stay free.
TRANSFER_PROGRAMS = 32
TRANSFER_TILE_WORDS = 4096


def _divide_up(dividend: int, divisor: int) -> int:
    """`triton.cdiv` costs the host several times as much."""
    return -(-dividend // divisor)


class TritonSlotMap(SlotMap):
    def __init__(self, row_count: int, slot_count: int, device: torch.device) -> None:
        super().__init__(row_count, slot_count, device)
        self._word_count = self.row_bitmaps.shape[1]
        # One program compacts each segment of a bitmap.
        self._segment_words = _divide_up(self._word_count, MAX_SEGMENT_COUNT * BLOCK) * BLOCK
        self._counts = self.admission_counts.split(1)

    def _select_victims(self, rows: Tensor, scan: SlotScan, use_count: int) -> Admission:
        policy, index_count, table_count = self.policy, rows.numel(), self.table_offsets.numel()
        kernels.record_uses_kernel[(_divide_up(index_count, BLOCK),)](
            rows, self.slot_of_row, self.slot_histories, self.row_bitmaps, self.segment_counts, policy.event_counts,
            policy.decay_steps, self.table_offsets, self.table_counts, index_count, self.row_count, table_count,
            (table_count - 1).bit_length(), self._segment_words, self.clock, use_count, BLOCK,
        )  # fmt: skip
        chunk_size = _divide_up(scan.size, MAX_SCAN_PROGRAMS * BLOCK) * BLOCK
        grid = (_divide_up(scan.size, chunk_size),)
        scan_arguments = (
            self.slot_histories,
            policy.priorities,
            self.priority_counts,
            *scan,
            chunk_size,
            self.slot_count,
        )
        kernels.count_priorities_kernel[grid](*scan_arguments, self.clock, BLOCK)
        lists = self.row_of_slot.new_empty(3, index_count)
        fetch_rows, evict_rows, victim_slots = lists.unbind()
        kernels.select_victims_kernel[grid](
            *scan_arguments, self.clock, self.row_of_slot, self.row_bitmaps, self.segment_counts, victim_slots,
            self.admission_counts, self._word_count, self._segment_words, BLOCK,
        )  # fmt: skip
        kernels.compact_bitmaps_kernel[(_divide_up(self._word_count, self._segment_words), 2)](
            self.row_bitmaps, self.segment_counts, lists, self.admission_counts, index_count, self._word_count,
            self._segment_words, BLOCK,
        )  # fmt: skip
        return Admission(fetch_rows, evict_rows, victim_slots, *self._counts)

    def install_rows(self, admission: Admission) -> None:
        kernels.install_rows_kernel[(_divide_up(admission.fetch_rows.numel(), BLOCK),)](
            admission.fetch_rows, admission.victim_slots, admission.fetch_count, self.slot_of_row, self.row_of_slot,
            self.slot_histories, self.segment_counts, BLOCK,
        )  # fmt: skip

    def translate_rows(self, rows: Tensor, slots: Tensor) -> None:
        policy, index_count = self.policy, rows.numel()
        kernels.translate_rows_kernel[(_divide_up(max(index_count, policy.sample_size), BLOCK),)](
            rows, slots, self.slot_of_row, self.slot_histories, policy.event_counts, index_count, self.row_count,
            policy.sample_size, policy.sample_stride, self.clock, BLOCK,
        )  # fmt: skip

    def copy_rows(self, tiers: Sequence[TierPair], rows: Tensor, count: Tensor | None, to_host: bool) -> None:
        if count is None:
            count = torch.full((1,), rows.numel(), dtype=torch.int32, device=self.device)
        rows = rows.to(self.row_of_slot.dtype).contiguous()
        for host, cache in tiers:
            width = host.shape[1]
            block_width = 1 << (width - 1).bit_length()
            block_rows = min(BLOCK, max(1, TRANSFER_TILE_WORDS // block_width))
            kernels.copy_rows_kernel[(TRANSFER_PROGRAMS,)](
                rows, count, self.slot_of_row, host, cache, to_host, width, block_width, block_rows
            )
