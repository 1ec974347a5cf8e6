"""Schedules the cache's transfers on a side stream, around the batches in flight.

A batch holds a lease on its slots from its prefetch to its backward pass. A lease can be revoked: the batch's rows are
then fetched again when it next runs. So a backward pass that never comes blocks nothing.
"""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .slot_map import SlotMap, TierPair

MAX_LEASES = 8
FLUSH_CHUNK_SIZE = 2**18  # Slots sorted by row at once, which bounds the temporary memory of a flush.


class Batch:
    """`slots` is the slot of each of `rows`, and is valid while `lease` is active."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows
        self.slots = torch.empty(0)
        self.lease: Lease | None = None


@dataclass
class Lease:
    batch: "weakref.ref[Batch]"  # Only a pending prefetch or an autograd graph keeps a batch alive.
    index_count: int
    transfer_event: Any
    overflow: tuple[Tensor, Any] | None  # A flag on the host and the event of its copy; None if the batch must fit.
    compute_event: Any = None  # After the last kernel that used the slots.
    is_active: bool = True

    def has_overflowed(self) -> bool:
        if self.overflow is None:
            return False
        flag, event = self.overflow
        event.synchronize()
        return bool(flag)


class TransferScheduler:
    def __init__(self, slot_map: SlotMap, tiers: Sequence[TierPair]) -> None:
        self.slot_map, self._tiers, self._device = slot_map, tiers, slot_map.device
        self._is_cuda = self._device.type == "cuda"
        self._runtime: Any = torch.cuda if self._is_cuda else torch.cpu
        self._stream: Any = torch.cpu.Stream()
        if self._is_cuda:
            # With a high priority, its few programs start between the blocks of the dense layers.
            self._stream = torch.cuda.Stream(self._device, priority=-1)
            # The allocator does not know that the side stream uses the tiers and the slot map.
            weakref.finalize(self, self._stream.synchronize).atexit = False
        self._leases: deque[Lease] = deque()  # One for each of the slot map's latest steps.
        self._prefetched: deque[Batch] = deque(maxlen=MAX_LEASES)
        self._is_dirty = False
        # After a flush the host tier is authoritative, and this stream may write to it. None once the cache is again.
        self._host_stream: Any = self._get_current_stream()

    def _get_current_stream(self) -> Any:
        return self._runtime.current_stream(self._device)

    def _record_event(self, stream: Any) -> Any:
        event = self._runtime.Event()
        event.record(stream)
        return event

    def _find_prefetched(self, rows: Tensor) -> Batch | None:
        return next((batch for batch in self._prefetched if batch.rows.is_set_to(rows)), None)

    def prefetch_rows(self, rows: Tensor) -> None:
        if rows.numel() and self._find_prefetched(rows) is None:
            self._prefetched.append(Batch(rows))
            self._start_transfers(self._prefetched[-1], keeps_leases=True)

    def create_batch(self, rows: Tensor) -> Batch:
        """The batch that was prefetched with this tensor, or else a new one."""
        if (batch := self._find_prefetched(rows)) is None:
            return Batch(rows)
        self._prefetched.remove(batch)
        return batch

    def acquire_slots(self, batch: Batch) -> bool:
        """Make `batch.slots` valid on the current stream. False if the batch has more distinct rows than the cache."""
        self._reload_cache()
        lease = (
            batch.lease if batch.lease and batch.lease.is_active else self._start_transfers(batch, keeps_leases=True)
        )
        if lease.has_overflowed():
            lease = self._start_transfers(batch, keeps_leases=False)
            if lease.has_overflowed():
                batch.lease = None
                return False
        stream = self._get_current_stream()
        lease.transfer_event.wait(stream)
        if self._is_cuda:
            batch.slots.record_stream(stream)
        return True

    def record_compute(self, batch: Batch, has_updated_rows: bool) -> None:
        """Call after launching kernels that use `batch.slots`."""
        assert batch.lease is not None
        if has_updated_rows:  # Even if another hook of this backward pass has flushed.
            self._is_dirty, self._host_stream = True, None
        batch.lease.compute_event = self._record_event(self._get_current_stream())
        if not batch.lease.is_active:  # Activation checkpointing runs a forward pass inside the backward pass.
            batch.lease.compute_event.wait(self._stream)

    def _revoke_leases(self, keep_count: int) -> None:
        """Keep at most `keep_count` leases, starting from the oldest whose batch is still in flight."""
        while self._leases:
            lease, batch = self._leases[0], self._leases[0].batch()
            if batch is not None and batch.lease is lease and len(self._leases) <= keep_count:
                return
            self._leases.popleft().is_active = False
            if lease.compute_event is not None:
                lease.compute_event.wait(self._stream)

    def _start_transfers(self, batch: Batch, keeps_leases: bool) -> Lease:
        slot_map, rows, is_new = self.slot_map, batch.rows, not batch.slots.numel()
        self._reload_cache()
        self._revoke_leases(MAX_LEASES - 1 if keeps_leases else 0)
        leased_count = sum(lease.index_count for lease in self._leases)
        self._stream.wait_stream(self._get_current_stream())
        if self._is_cuda:
            rows.record_stream(self._stream)
        with self._runtime.stream(self._stream):
            admission = slot_map.select_victims(rows, len(self._leases), leased_count, use_count=int(is_new))
            overflow = None
            if min(leased_count + rows.numel(), slot_map.row_count) > slot_map.slot_count:
                flag = admission.overflow.to("cpu", non_blocking=True, copy=True)
                overflow = flag, self._record_event(self._stream)
            if self._is_dirty:
                slot_map.copy_rows(self._tiers, admission.evict_rows, admission.evict_count, to_host=True)
            slot_map.install_rows(admission)
            slot_map.copy_rows(self._tiers, admission.fetch_rows, admission.fetch_count, to_host=False)
            if is_new:
                batch.slots = torch.empty(rows.numel(), dtype=torch.int32, device=self._device)
            slot_map.translate_rows(rows, batch.slots)
        batch.lease = Lease(weakref.ref(batch), rows.numel(), self._record_event(self._stream), overflow)
        self._leases.append(batch.lease)
        return batch.lease

    @contextmanager
    def pause_transfers(self) -> Iterator[None]:
        """Order the block's kernels, on the current stream, after all earlier transfers and before all later ones."""
        stream = self._get_current_stream()
        stream.wait_stream(self._stream)
        try:
            yield
        finally:
            self._stream.wait_stream(stream)

    def copy_rows(self, rows: Tensor, to_host: bool) -> None:
        """Bring the other tier's copies of `rows` up to date, on the current stream."""
        with self.pause_transfers():
            if self._host_stream is None and (self._is_dirty or not to_host):
                self.slot_map.copy_rows(self._tiers, rows, None, to_host)

    def _copy_all_rows(self, to_host: bool) -> None:
        for rows in self.slot_map.row_of_slot.split(FLUSH_CHUNK_SIZE):
            self.slot_map.copy_rows(self._tiers, rows.sort().values, None, to_host)

    def flush(self) -> None:
        """Make the host tier current. Whatever is written to it before the next batch runs will reach the cache."""
        with self.pause_transfers():
            if self._is_dirty:
                self._copy_all_rows(to_host=True)
        self._is_dirty, self._host_stream = False, self._get_current_stream()

    def _reload_cache(self) -> None:
        if self._host_stream is None:
            return
        stream, self._host_stream = self._host_stream, None
        if self.slot_map.step_count:
            with self._runtime.stream(stream), self.pause_transfers():
                self._copy_all_rows(to_host=False)
        self._stream.wait_stream(stream)
        self._get_current_stream().wait_stream(stream)
