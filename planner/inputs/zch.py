"""What remapping ids to slots (ZCH) costs in memory and time."""

from dataclasses import dataclass

import numpy as np

from ..common.errors import require_known, require_number
from .hardware import ID_BYTES, SECTOR_BYTES, SORT_BYTES_PER_ID

# Bytes per slot and per history entry, from the buffers of TorchRec's MCHManagedCollisionModule and
# HashZchManagedCollisionModule. The latter's per-slot figure grows with its options.
POLICY_BYTES = {"lfu": (24, 8), "lru": (24, 16), "distance_lfu": (32, 16), "hash": (8, 0)}
MAX_MCH_SHARDS = 1024
SEGMENT_BYTES = 8 * (MAX_MCH_SHARDS + 1) + 32  # every MCH shard holds all shards' boundaries and four scalars
# An eviction in a slot table moves these bytes per slot, and these per byte of a slot's state. On CPU it scans the
# scores once and shifts each column in place. On CUDA it scans the scores once and makes 4 passes over a running
# sum of the changes; and it copies each column out and back.
SELECTION_BYTES = {"cpu": (8, 2.0), "cuda": (5 * 8, 4.0)}
# The host's time to launch CUDA kernels and wait for their results, in each step and for each eviction, by
# `slot_tables`. From the smallest tables of benchmarks/zch_gpu.py, on an H100.
LAUNCH_MS = {False: (0.26, 1.4), True: (0.14, 0.74)}
# TorchRec's eviction holds every slot's score, its sorted copy and position, the sort's two spare arrays, and a column
# twice while it is put in order again.
SORTING_BYTES_PER_SLOT = 7 * 8
# By `slot_tables`: the arrays that are alive at once while a history's distinct ids are counted and ranked.
COUNTING_BYTES_PER_ID = {False: 8 * 8, True: 12 * 8}
LOADING_BYTES_PER_SLOT = {False: 136, True: 48}  # by `slot_tables`, for a checkpoint of another layout
COUNT_BYTES = 4
# Batched tables evict in passes over at most this many slots and history entries, or over one table. On CPU a small
# pass also stays in cache.
MAX_PASS_SLOTS = {"cpu": 2**19, "cuda": 2**23}
MAX_PASS_ENTRIES = 2**22
SPREAD_DEVIATIONS = 4  # a row shard's share of a batch is binomial


@dataclass(frozen=True)
class ZchRuntime:
    """How a sharder runs ZCH; the defaults describe TorchRec's.

    A sharder that differs has a method `zch_runtime(module)`, given one table's `ManagedCollisionModule`.
    """

    prefetches: bool = False
    resets_row_wise_adagrad_on_cpu: bool = False
    slot_tables: bool = False  # `kernels.zch.batched.TableBatchedZch` runs in place of the module


def create_shardwright_runtime(is_batched: bool = True) -> ZchRuntime:
    """Describe our sharders. A module or policy that they cannot batch runs its own code."""
    return ZchRuntime(prefetches=True, resets_row_wise_adagrad_on_cpu=True, slot_tables=is_batched)


def compute_history_share(ids: np.ndarray | float, fraction: np.ndarray | float) -> np.ndarray:
    """A step's entries in the history of a shard that has `fraction` of the slots, and receives `ids` on average."""
    return np.ceil(ids + SPREAD_DEVIATIONS * np.sqrt(ids * (1 - fraction)))


def compute_tag_bytes(table_count: np.ndarray, max_interval: np.ndarray) -> np.ndarray:
    """Return the size of the integer that holds a history entry's table and step, among `table_count` tables."""
    tag_count = (max_interval + 1) * 2 ** np.ceil(np.log2(table_count + 1))
    return 2 ** np.searchsorted([2**8, 2**15, 2**31], tag_count)


def limit_pass_size(max_size: float, collection_size: np.ndarray | int, world_size: int) -> np.ndarray:
    """Return the slots or entries of one eviction pass, on a rank that may have twice its share of the collection."""
    return np.ceil(np.minimum(max_size, collection_size * min(1, 2 / world_size)))


@dataclass(frozen=True)
class Zch:
    slots: int
    policy: str = "lfu"
    eviction_interval: int = 1
    entry_bytes: tuple[int, int] | None = None  # per slot and per history entry, if not the policy's usual
    training: bool = True
    runtime: ZchRuntime = ZchRuntime()

    def __post_init__(self) -> None:
        if self.entry_bytes is None:
            require_known("ZCH policy", self.policy, POLICY_BYTES)
        require_number("eviction_interval", self.eviction_interval, 1, integer=True)

    @property
    def is_hashed(self) -> bool:
        return self.policy == "hash"

    @property
    def _bytes_per_slot_and_entry(self) -> tuple[int, int]:
        return self.entry_bytes or POLICY_BYTES[self.policy]

    def estimate_state_bytes(self, slots: np.ndarray, ids: np.ndarray, extra_entry_bytes: int) -> np.ndarray:
        """For shards of `slots` rows that receive `ids` ids a step. `extra_entry_bytes` is a tag and any count."""
        per_slot, per_entry = self._bytes_per_slot_and_entry
        if not self.runtime.slot_tables:  # TorchRec sizes its history as 1.25 first batches a step.
            return slots * per_slot + np.ceil(ids * self.eviction_interval * 1.25) * per_entry + SEGMENT_BYTES
        # A slot table keeps what it receives, and nothing if it evicts at every step.
        history = compute_history_share(ids, slots / self.slots) * self.eviction_interval * (self.eviction_interval > 1)
        return slots * per_slot + history * (ID_BYTES + extra_entry_bytes) + SEGMENT_BYTES

    def estimate_eviction_bytes(self, device: str) -> tuple[int, int]:
        """Return an eviction's temporary bytes for each slot and for each history entry of a pass."""
        if self.is_hashed:
            return 0, 0
        per_slot = SORTING_BYTES_PER_SLOT
        if self.runtime.slot_tables:
            # Scores, or marks. On CPU the columns shift in place. On CUDA they are copied, after a sort of the scores.
            per_slot = 8 + (8 + self._bytes_per_slot_and_entry[0]) * (device == "cuda")
        return per_slot, COUNTING_BYTES_PER_ID[self.runtime.slot_tables]

    @property
    def loading_bytes_per_slot(self) -> int:
        return 0 if self.is_hashed else LOADING_BYTES_PER_SLOT[self.runtime.slot_tables]

    def estimate_device_ms(self, slots: np.ndarray, ids: np.ndarray, device: str, bytes_per_ms: float) -> np.ndarray:
        """The device's time in an average step of shards of `slots` rows that receive `ids` ids."""
        return self._estimate_traffic_bytes(slots, ids, device) / bytes_per_ms

    def get_host_ms(self, device: str) -> tuple[float, float]:
        """The host's time in an average step: for each shard of a rank, and for the collection on every rank."""
        if device != "cuda" or self.is_hashed:
            return 0.0, 0.0
        per_step, per_eviction = LAUNCH_MS[self.runtime.slot_tables]
        ms = per_step + per_eviction / self.eviction_interval
        return (0.0, ms) if self.runtime.slot_tables else (ms, 0.0)  # Slot tables are batched.

    def _estimate_traffic_bytes(self, slots: np.ndarray, ids: np.ndarray, device: str) -> np.ndarray:
        """Bytes moved through device memory in an average step."""
        if self.is_hashed:
            return ids * 2 * SECTOR_BYTES  # one probe of the identities, one of their metadata
        binary_search = ids * np.log2(slots + 1) * SECTOR_BYTES
        sort_bytes = 2 * SORT_BYTES_PER_ID  # raw ids are twice as long as row numbers
        eviction: float = 2 * sort_bytes  # TorchRec sorts the table by score, and then by id
        if self.runtime.slot_tables:
            fixed, per_state_byte = SELECTION_BYTES[device]
            eviction = fixed + per_state_byte * self._bytes_per_slot_and_entry[0]
        return binary_search + ids * sort_bytes + slots * eviction / self.eviction_interval
