"""Bytes that FBGEMM and TorchRec allocate for a shard."""

from typing import NamedTuple

import numpy as np

from ..inputs.hardware import CACHE_WAYS
from ..schemes.work import Work
from .accumulation import estimate_accumulation_bytes
from .adaptive_cache import BUFFER_BYTES_PER_ID, FIXED_BYTES, count_adaptive_cache_bytes
from .shards import Candidates
from .workload import Workload, group_by_table

DENSE_MOMENT_BYTES = 2 * 4  # the dense optimizer is unknown, so a replica gets room for Adam


class ShardBytes(NamedTuple):
    """Each field has a row for HBM and one for host memory."""

    weights: np.ndarray
    optimizer: np.ndarray
    cache: np.ndarray
    zch: np.ndarray
    buffers: np.ndarray


def count_cache_slots(workload: Workload, table: np.ndarray, requested_rows: np.ndarray) -> np.ndarray:
    sets = np.maximum(np.ceil(np.floor(requested_rows) / CACHE_WAYS), 1)
    return np.where(workload.cache_sets[table] > 0, workload.cache_sets[table], sets) * CACHE_WAYS


def count_cache_bytes(
    workload: Workload,
    table: np.ndarray,
    rows: np.ndarray,
    slots: np.ndarray,
    width: np.ndarray,
    is_adaptive: np.ndarray,
) -> np.ndarray:
    """A cache with `table`'s settings over `rows` rows. FBGEMM's follows its `_apply_cache_state`."""
    lfu = workload.lfu[table]
    tag_age_and_lock = 8 + 8 * ~lfu + 4 * workload.prefetch_pipeline[table]
    table_map_and_counts = 4 * rows + 8 * lfu * (rows + 1)
    size = slots * (width * workload.cache_element_bytes[table] + tag_age_and_lock) + table_map_and_counts
    if not is_adaptive.any():
        return size
    element_bytes = (workload.element_bytes + workload.first_moment + workload.second_moment)[table]
    row_bytes = width * element_bytes + workload.row_state[table]
    return np.where(is_adaptive, count_adaptive_cache_bytes(rows, slots, row_bytes), size)


def _count_max_slots(workload: Workload, shards: Candidates) -> np.ndarray:
    # Row shards are rounded up, which can raise a group's averaged factor by a row per shard.
    return count_cache_slots(workload, shards.table, shards.rows * shards.load_factor + 2)


def estimate_cache_rounding_bytes(workload: Workload, shards: Candidates) -> np.ndarray:
    """The most by which `estimate_shard_memory` overstates a shard's part of a shared cache."""
    table = shards.table
    traits = shards.kernel_traits
    min_slots = (np.floor(shards.rows * shards.load_factor) - 2).clip(0) * (workload.cache_sets[table] == 0)
    max_bytes = count_cache_bytes(
        workload, table, shards.rows, _count_max_slots(workload, shards), shards.width, traits.is_adaptive
    )
    min_bytes = count_cache_bytes(
        workload, table, (shards.rows - 1).clip(0), min_slots, shards.width, traits.is_adaptive
    )
    min_bytes -= np.where(traits.is_adaptive, FIXED_BYTES + 8, 8 * workload.lfu[table])  # Paid once for each cache.
    return (max_bytes - min_bytes) * (traits.caches & traits.modelled)


def estimate_buffer_bytes(workload: Workload, shards: Candidates) -> np.ndarray:
    (sizes,) = workload.query_flows(
        shards, lambda flow, demand, _: [flow.estimate_buffer_bytes(demand, flow.estimate_work(demand))]
    )
    if shards.kernel_traits.is_adaptive.any():
        sizes += shards.kernel_traits.is_adaptive * BUFFER_BYTES_PER_ID * workload.estimate_work(shards).ids
    return np.ceil(sizes)


def estimate_shard_memory(workload: Workload, shards: Candidates, work: Work) -> ShardBytes:
    """The cache term is a ceiling on what the shard adds to a shared cache of its own width.

    `caches.list_shared_caches` has the exact figure once it is known which shards share.
    """
    table = shards.table
    on_cpu = workload.cluster.device == "cpu"
    _, dense, uvm, cached, is_adaptive = shards.kernel_traits
    elements = shards.rows * shards.width
    alignment = workload.shard_alignment[table]

    def split_by_resource(size: np.ndarray, on_host: np.ndarray | bool = False) -> np.ndarray:
        on_host = np.asarray(on_host | on_cpu)
        return np.ceil(np.stack([size * ~on_host, size * on_host]))

    # enforce_hbm brings back the weights and the first moment, but FBGEMM leaves the second on the host.
    pinned = workload.enforce_hbm[table]
    moments_on_host = uvm | workload.moments_on_host[table]
    fused_state = (
        split_by_resource(elements * workload.first_moment[table], moments_on_host & ~pinned)
        + split_by_resource(elements * workload.second_moment[table], moments_on_host)
        + split_by_resource(shards.rows * workload.row_state[table])
    )
    gradient_and_moments = split_by_resource(
        elements * (workload.element_bytes[table] + DENSE_MOMENT_BYTES) * workload.trained[table]
    )

    slots = _count_max_slots(workload, shards)
    zch = np.zeros(len(shards))
    for index, rows in group_by_table(shards, workload.managed[table]):
        module = workload.tables[index].zch
        assert module
        # The worst batch repeats no id, so a shard is sent all that fall in it.
        ids = workload.ids[index] * (shards.rows[rows] / module.slots)
        zch[rows] = module.estimate_state_bytes(shards.rows[rows], ids, workload.zch_extra_entry_bytes[index])
    return ShardBytes(
        weights=split_by_resource(np.ceil(shards.rows * work.row_bytes / alignment) * alignment, uvm & ~pinned),
        optimizer=np.where(dense, gradient_and_moments, fused_state),
        cache=split_by_resource(
            cached * count_cache_bytes(workload, table, shards.rows, slots, shards.width, is_adaptive)
        ),
        zch=split_by_resource(zch),
        buffers=split_by_resource(
            estimate_buffer_bytes(workload, shards) + estimate_accumulation_bytes(workload, shards, work)
        ),
    )
