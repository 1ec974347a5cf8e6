"""The time that rows in host memory take to reach the GPU, and to return."""

import numpy as np

from ..inputs.cluster import HBM
from ..inputs.hardware import BYTES_PER_MS, NS_PER_MS, Hardware
from ..schemes.work import Work
from .shards import Candidates
from .workload import Workload


def estimate_row_transfer_ms(hardware: Hardware, row_bytes: np.ndarray, region_bytes: np.ndarray) -> np.ndarray:
    """For one random row of a host region of `region_bytes`, in one direction."""
    bandwidth = hardware.host_link_bandwidth * hardware.host_link_efficiency * BYTES_PER_MS
    untranslated_fraction = 1 - hardware.host_translation_bytes / np.maximum(region_bytes, 1)
    min_ns = np.maximum(hardware.least_host_row_ns, untranslated_fraction * hardware.host_translation_ns)
    return np.maximum(row_bytes / bandwidth, (row_bytes > 0) * min_ns / NS_PER_MS)


def is_offloaded(workload: Workload, shards: Candidates) -> np.ndarray:
    return shards.kernel_traits.offloads & ~workload.enforce_hbm[shards.table]


def count_offloaded_bytes(workload: Workload, shards: Candidates) -> np.ndarray:
    """Each shard's weights and element-wise optimizer state in host memory."""
    return shards.rows * shards.width * _count_element_bytes(workload)[shards.table] * is_offloaded(workload, shards)


def estimate_mean_region_bytes(workload: Workload, candidates: Candidates) -> float:
    """Before there is a plan: a rank's share of the tables that must be offloaded, or that HBM cannot hold."""
    sizes = workload.rows * workload.dim * _count_element_bytes(workload)
    may_stay_in_hbm = np.bincount(candidates.table, ~is_offloaded(workload, candidates), len(sizes)) > 0
    excess_bytes = max(sizes[may_stay_in_hbm].sum() - workload.cluster.get_budgets()[HBM].sum(), 0)
    return float(sizes[~may_stay_in_hbm].sum() + excess_bytes) / workload.cluster.world_size


def _count_element_bytes(workload: Workload) -> np.ndarray:
    return workload.element_bytes + workload.first_moment + workload.second_moment


def _uses_cache(shards: Candidates, miss_rates: np.ndarray) -> np.ndarray:
    """An adaptive cache that is smaller than a batch is bypassed, which its miss rate of 1 stands for."""
    return shards.kernel_traits.caches & ~(shards.kernel_traits.is_adaptive & (miss_rates >= 1))


def count_fetched_rows(workload: Workload, shards: Candidates, work: Work, miss_rates: np.ndarray) -> np.ndarray:
    """Rows read from the host in a step. With no cache: every id going forward, and each row again going back."""
    uncached = work.ids + work.distinct_ids * workload.get_runs_backward(shards)
    rows = np.where(_uses_cache(shards, miss_rates), work.distinct_ids * miss_rates, uncached)
    return rows * is_offloaded(workload, shards)


def estimate_fetch_ms(
    workload: Workload, shards: Candidates, work: Work, miss_rates: np.ndarray, region_bytes: np.ndarray
) -> np.ndarray:
    """`region_bytes` is the host memory of all tables on each shard's rank."""
    hardware, table, traits = workload.cluster.hardware, shards.table, shards.kernel_traits
    offloaded = is_offloaded(workload, shards)
    uses_cache, runs_backward = _uses_cache(shards, miss_rates), workload.get_runs_backward(shards)
    is_adaptive = uses_cache & traits.is_adaptive  # It never writes back the rows of a table that does not train.
    written_fraction = np.where(uses_cache, miss_rates, 1) * (runs_backward | (uses_cache & ~is_adaptive))
    row_count = (
        count_fetched_rows(workload, shards, work, miss_rates) + offloaded * work.distinct_ids * written_fraction
    )
    # FBGEMM never caches optimizer state, so it is read and written for each distinct row.
    moment_bytes = (workload.first_moment + workload.second_moment)[table] * shards.width
    moment_count = 2 * work.distinct_ids * (offloaded | (workload.moments_on_host[table] & ~traits.dense))
    moment_count = moment_count * np.where(is_adaptive, miss_rates, 1)
    row_ms, moment_ms = (
        estimate_row_transfer_ms(hardware, size, region_bytes) for size in (work.row_bytes, moment_bytes)
    )
    return row_count * row_ms + moment_count * moment_ms
