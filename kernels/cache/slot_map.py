"""Maps table rows to cache slots, fully associatively. These torch operations are the reference for Triton's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .policy import (
    CLASS_COUNT,
    CLOCK_MASK,
    COUNT_BITS,
    COUNT_MASK,
    MAX_AGE,
    PRIORITY_COUNT,
    PROTECTED_PRIORITY,
    UPDATE_INTERVAL,
    EvictionPolicy,
    count_reuse_classes,
    get_ages,
    get_reuse_classes,
    update_histories,
)

MAX_SLOT_COUNT = 2**31 - 1
# A step takes its victims from a rotating window of the slots, so that its cost does not grow with the cache.
MIN_SCAN_SIZE = 2**22
SCAN_SLOTS_PER_INDEX = 16
SAMPLE_MULTIPLIER = 40503  # Decorrelates the offsets of the sampled rows within their strides.
MAX_SEGMENT_COUNT = 1024
MAX_SCAN_PROGRAMS = 128


class TierPair(NamedTuple):
    """Weights or one optimizer state, as [rows, words] and [slots, words]."""

    host: Tensor
    cache: Tensor


class Admission(NamedTuple):
    """One step's replacements. Only the first `fetch_count` or `evict_count` entries of each list are valid."""

    fetch_rows: Tensor  # Ascending.
    evict_rows: Tensor  # Ascending. Empty slots have none.
    victim_slots: Tensor  # One for each of `fetch_rows`.
    fetch_count: Tensor
    evict_count: Tensor
    overflow: Tensor  # 1 if the misses outnumber the unprotected slots. Nothing is then replaced.


class SlotScan(NamedTuple):
    start: int
    size: int
    protected_age: int  # Slots that were used at most this many steps ago are not evicted.


class SlotMap:
    """A step is `select_victims`, `install_rows` and `translate_rows`, in that order."""

    def __init__(self, row_count: int, slot_count: int, device: torch.device) -> None:
        if not 1 <= slot_count <= MAX_SLOT_COUNT:
            raise ValueError(f"slot_count must be between 1 and {MAX_SLOT_COUNT:,}, got {slot_count:,}.")
        self.row_count, self.slot_count, self.device = max(row_count, 1), slot_count, device
        self.policy = EvictionPolicy(self.row_count, slot_count, device)
        self.step_count, self.clock, self._scan_start = 0, 0, 0
        # A cached row's slot, or else the bitwise complement of the row's access history.
        self.slot_of_row = torch.full((self.row_count,), -1, dtype=torch.int32, device=device)
        row_dtype = torch.int32 if self.row_count < 2**31 else torch.int64
        self.row_of_slot = torch.full((slot_count,), -1, dtype=row_dtype, device=device)
        self.slot_histories = torch.zeros(slot_count, dtype=torch.int32, device=device)
        # Workspace of the Triton kernels, allocated here so that a map on the meta device has a GPU's size.
        self.row_bitmaps = torch.zeros(2, -(-self.row_count // 32), dtype=torch.int32, device=device)
        self.segment_counts = torch.zeros(2, MAX_SEGMENT_COUNT, dtype=torch.int32, device=device)
        self.priority_counts = torch.zeros(MAX_SCAN_PROGRAMS, PRIORITY_COUNT, dtype=torch.int32, device=device)
        self.admission_counts = torch.zeros(3, dtype=torch.int32, device=device)
        self.set_table_offsets([0])

    def set_table_offsets(self, first_rows: Sequence[int]) -> None:
        """Restart `table_counts`, with one column for each table. `first_rows` ascends from 0."""
        self.table_offsets = torch.tensor(first_rows, dtype=torch.int64, device=self.device)
        # Distinct rows per step: looked up, missed, and trained in host memory.
        self.table_counts = torch.zeros(3, len(first_rows), dtype=torch.int64, device=self.device)

    def count_rows_by_table(self, rows: Tensor) -> Tensor:
        tables = torch.bucketize(rows.long(), self.table_offsets, right=True) - 1
        return torch.bincount(tables, minlength=len(self.table_offsets))

    def select_victims(self, rows: Tensor, protected_steps: int, protected_rows: int, use_count: int) -> Admission:
        """Record a use of `rows`, and select a slot for each that is not cached.

        The rows of the previous `protected_steps` steps, at most `protected_rows` in all, keep their slots.
        `use_count` is 0 for a batch that was counted before, and otherwise 1.
        """
        if self.step_count and self.step_count % UPDATE_INTERVAL == 0:
            self.policy.update_priorities(self.step_count)
        self.step_count += 1
        self.clock = self.step_count & CLOCK_MASK
        size = min(self.slot_count, max(MIN_SCAN_SIZE, protected_rows + SCAN_SLOTS_PER_INDEX * rows.numel()))
        scan = SlotScan(self._scan_start, size, protected_steps)
        self._scan_start = (scan.start + size) % self.slot_count
        return self._select_victims(rows, scan, use_count)

    def _select_victims(self, rows: Tensor, scan: SlotScan, use_count: int) -> Admission:
        missed_rows = self._record_uses(self.clamp_rows(rows).unique(), use_count)
        slots = (scan.start + torch.arange(scan.size, device=self.device)) % self.slot_count
        priorities = self._get_priorities(slots, scan.protected_age)
        overflow = len(missed_rows) > int((priorities < PROTECTED_PRIORITY).sum())
        fetch_rows = missed_rows[:0] if overflow else missed_rows
        victim_slots = slots[priorities.byte().argsort(stable=True)[: len(fetch_rows)].sort().values]
        evict_rows = self.row_of_slot[victim_slots]
        evict_rows = evict_rows[evict_rows >= 0].sort().values
        self.admission_counts.copy_(torch.tensor([len(fetch_rows), len(evict_rows), overflow]))
        return Admission(fetch_rows, evict_rows, victim_slots, *self.admission_counts.split(1))

    def clamp_rows(self, rows: Tensor) -> Tensor:
        """A row outside the table reads row 0, as after FBGEMM's bounds check."""
        return rows.long().where((rows >= 0) & (rows <= self.row_count - 1), 0)

    def _get_histories(self, rows: Tensor) -> Tensor:
        entries = self.slot_of_row[rows]
        return torch.where(entries >= 0, self.slot_histories[entries.clamp(min=0)], ~entries)

    def _record_uses(self, distinct_rows: Tensor, use_count: int) -> Tensor:
        """Returns the rows that are not cached."""
        entries, histories = self.slot_of_row[distinct_rows], self._get_histories(distinct_rows)
        is_cached, missed_rows = entries >= 0, distinct_rows[entries < 0]
        if use_count:
            self.policy.event_counts[:CLASS_COUNT] += count_reuse_classes(histories, self.clock)
            self.policy.event_counts[-1] += len(missed_rows)
            self.table_counts[0] += self.count_rows_by_table(distinct_rows)
            self.table_counts[1] += self.count_rows_by_table(missed_rows)
        histories = update_histories(histories, self.clock, self.policy.decay_steps, use_count)
        self.slot_histories[entries[is_cached]] = histories[is_cached]
        self.slot_of_row[missed_rows] = ~histories[~is_cached]
        return missed_rows

    def _get_priorities(self, slots: Tensor, protected_age: int) -> Tensor:
        histories = self.slot_histories[slots]
        counts, ages = histories & COUNT_MASK, get_ages(histories, self.clock)
        is_expired = (ages > 2 * MAX_AGE) & (counts > 0)
        self.slot_histories[slots[is_expired]] = (
            counts[is_expired] | ((self.clock - MAX_AGE) & CLOCK_MASK) << COUNT_BITS
        )
        priorities = self.policy.priorities[get_reuse_classes(histories, self.clock)]
        return priorities.masked_fill_(ages <= protected_age, PROTECTED_PRIORITY).masked_fill_(counts == 0, 0)

    def install_rows(self, admission: Admission) -> None:
        """Give the victim slots to their new rows. Write the evicted rows back first, and fetch the new ones after."""
        rows, slots = admission.fetch_rows, admission.victim_slots
        old_rows = self.row_of_slot[slots]
        self.slot_of_row[old_rows[old_rows >= 0]] = ~self.slot_histories[slots[old_rows >= 0]]
        self.slot_histories[slots] = ~self.slot_of_row[rows]
        self.slot_of_row[rows] = slots.int()
        self.row_of_slot[slots] = rows.to(self.row_of_slot.dtype)

    def translate_rows(self, rows: Tensor, slots: Tensor) -> None:
        """Write each row's slot to `slots`, and sample the reuse classes as the next step will find them."""
        slots.data.copy_(self.slot_of_row[self.clamp_rows(rows)])  # Autograd may have saved `slots`.
        strata, stride = torch.arange(self.policy.sample_size, device=self.device), self.policy.sample_stride
        sampled_rows = strata * stride + (strata * SAMPLE_MULTIPLIER + self.clock) % stride
        histories = self._get_histories(sampled_rows[sampled_rows < self.row_count])
        self.policy.event_counts[CLASS_COUNT:-1] += count_reuse_classes(histories, self.clock + 1)

    def copy_rows(self, tiers: Sequence[TierPair], rows: Tensor, count: Tensor | None, to_host: bool) -> None:
        """Copy the cached ones among the first `count` (default: all) of `rows`. Negative rows are skipped."""
        rows = rows if count is None else rows[: int(count)]
        rows = rows[rows >= 0]
        rows = rows[self.slot_of_row[rows] >= 0]
        slots = self.slot_of_row[rows]
        for host, cache in tiers:
            if to_host:
                host[rows] = cache[slots]
            else:
                cache[slots] = host[rows]
