"""Memory that a job needs only for a while: to build its tables, to evict from ZCH, to save and to load."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..inputs.cluster import HBM, HOST
from ..inputs.zch import MAX_PASS_ENTRIES, MAX_PASS_SLOTS, limit_pass_size
from .shards import Candidates
from .workload import Workload

PHASES = ("stepping", "evicting", "initializing", "saving", "loading")  # of equal peaks, the first is reported
STEPPING, EVICTING, INITIALIZING, SAVING, LOADING = range(len(PHASES))
BETWEEN_STEPS = [INITIALIZING, SAVING, LOADING]  # when no ids or outputs are in flight
UNAVOIDABLE_PEAKS = [EVICTING, INITIALIZING, LOADING]  # `save_checkpoint` has no peak

_LIST_ENTRY_BYTES = 8


class Temporary(NamedTuple):
    phase: int
    resource: int
    bytes: np.ndarray  # per shard
    adds_up: bool = False  # over a rank's shards; otherwise each frees its bytes before the next takes any


class Temporaries:
    def __init__(self, workload: Workload) -> None:
        tables = workload.tables
        self._workload = workload
        self._on_gpu = workload.cluster.device == "cuda"
        self.device = HBM if self._on_gpu else HOST
        self.uses_dcp = np.array([not table.support.capabilities.streams_checkpoints for table in tables], bool)
        self.uses_dcp &= [not table.inference for table in tables]  # A server saves no checkpoint.
        self._fp8 = np.array([table.dtype == "nfp8" for table in tables], bool)
        # By table: bytes per slot and per history entry in an eviction, entries per slot, and loading bytes per slot.
        self._zch_rates = np.zeros((4, len(tables)))
        is_batched = np.zeros(len(tables), bool)
        for index in np.flatnonzero(workload.managed):
            zch = tables[index].zch
            assert zch
            entries_per_slot = workload.ids[index] * zch.eviction_interval / zch.slots
            evicting = zch.estimate_eviction_bytes(workload.cluster.device)
            self._zch_rates[:, index] = *evicting, entries_per_slot, zch.loading_bytes_per_slot
            is_batched[index] = zch.runtime.slot_tables
        # By table: the slots and the entries of a pass that evicts in several tables of its collection at once.
        slots = workload.rows * is_batched
        world_size = workload.cluster.world_size
        limits = (MAX_PASS_SLOTS[workload.cluster.device], slots), (MAX_PASS_ENTRIES, slots * self._zch_rates[2])
        self._pass_slots, self._pass_entries = (
            limit_pass_size(limit, np.bincount(workload.collection, sizes), world_size)[workload.collection]
            * is_batched
            for limit, sizes in limits
        )

    def count_weight_bytes(self, shards: Candidates) -> np.ndarray:
        return shards.rows * shards.width * self._workload.element_bytes[shards.table] * shards.kernel_traits.modelled

    def list_temporaries(self, shards: Candidates) -> Iterator[Temporary]:
        """Only the kinds that these tables can have."""
        workload = self._workload
        table = shards.table
        traits = shards.kernel_traits
        if self._on_gpu and traits.caches.any():
            # FBGEMM lists a TBE's cached rows in Python. Filling in one table's part takes two more lists.
            list_bytes = _LIST_ENTRY_BYTES * shards.rows * (traits.caches & traits.modelled & ~traits.is_adaptive)
            yield Temporary(INITIALIZING, HOST, list_bytes, adds_up=True)
            yield Temporary(INITIALIZING, HOST, 2 * list_bytes)
        if self._fp8.any():
            # TorchRec draws a shard in fp32 and casts it, and frees that only after it has allocated the next shard's.
            is_only_shard = (self._fp8.sum() == 1) & (shards.width == workload.dim[table])
            copies = self._fp8[table] * np.where(is_only_shard, 4 + 1, 4 + 4)
            yield Temporary(INITIALIZING, self.device, copies * self.count_weight_bytes(shards))
        if workload.managed.any():
            per_slot, per_entry, entries_per_slot, loading_per_slot = self._zch_rates[:, table]
            slots = np.maximum(shards.rows, self._pass_slots[table])
            entries = np.maximum(shards.rows * entries_per_slot, self._pass_entries[table])
            yield Temporary(EVICTING, self.device, np.ceil(per_slot * slots + per_entry * entries))
            yield Temporary(LOADING, self.device, np.ceil(loading_per_slot * shards.rows))
        if self.uses_dcp.any():
            yield from self._list_dcp_temporaries(shards)

    def _list_dcp_temporaries(self, shards: Candidates) -> Iterator[Temporary]:
        """`dcp.save` keeps a host copy of every tensor until its file is written. `dcp.load` reads one at a time."""
        workload = self._workload
        table = shards.table
        uses_dcp = self.uses_dcp[table] & shards.kernel_traits.modelled
        weights = self.count_weight_bytes(shards)
        elements = shards.rows * shards.width
        moments = workload.first_moment[table], workload.second_moment[table]
        saved = weights + elements * sum(moments) + shards.rows * workload.row_state[table]
        yield Temporary(SAVING, HOST, np.ceil(saved) * uses_dcp, adds_up=True)
        yield Temporary(LOADING, HOST, np.maximum(weights, elements * np.maximum(*moments)) * uses_dcp)

    def compute_rank_bytes(self, shards: Candidates, start: np.ndarray) -> np.ndarray:
        """By resource (HBM and host), phase and rank, for runs of shards that begin on the ranks `start`."""
        world_size = self._workload.cluster.world_size
        summed, largest = np.zeros((2, 2, len(PHASES), world_size))
        for phase, resource, sizes, adds_up in self.list_temporaries(shards):
            join, total = (np.add, summed) if adds_up else (np.maximum, largest)
            # Runs on the same ranks are joined first, as thousands of tables may cover them all.
            runs, which = np.unique(start * (world_size + 1) + shards.span, return_inverse=True)
            joined = np.zeros(len(runs))
            join.at(joined, which, sizes)
            for first, span, size in zip(*np.divmod(runs, world_size + 1), joined):
                rank_bytes = total[resource, phase, first : first + span]
                join(rank_bytes, size, out=rank_bytes)
        for _, rank, copied in self.list_concatenated_shards(shards, start):
            largest[self.device, LOADING, rank] = max(largest[self.device, LOADING, rank], copied)
        summed[:, INITIALIZING] += np.array(self._workload.cluster.unsharded_bytes)[:, None]
        return summed + largest

    def list_concatenated_shards(self, shards: Candidates, start: np.ndarray) -> list[tuple[int, int, float]]:
        """Table, rank and bytes, where TorchRec's `load_state_dict` concatenates a table's column shards."""
        world_size = self._workload.cluster.world_size
        cut = self.uses_dcp[shards.table] & (shards.span == 1)
        table_ranks, which, counts = np.unique(
            (shards.table * world_size + start)[cut], return_inverse=True, return_counts=True
        )
        sizes = np.bincount(which, self.count_weight_bytes(shards)[cut])
        return [
            (*divmod(int(table_rank), world_size), size)
            for table_rank, size in zip(table_ranks[counts > 1], sizes[counts > 1])
        ]
