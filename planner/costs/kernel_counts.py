"""The kinds of kernel that calibration times, and the counts that their measured costs multiply."""

from collections.abc import Collection, Mapping

import numpy as np

from ..inputs.hardware import FAR_CACHE_BYTES, NEAR_CACHE_BYTES, NS_PER_MS, estimate_cache_miss_fraction, is_lookup
from ..inputs.tables import Table
from ..inputs.tbe import DTYPE_BYTES
from ..inputs.zch import Zch
from ..schemes.data_flow import DataFlow
from ..schemes.work import FLOAT_BYTES, Work
from .shards import Candidates
from .workload import Workload

POOLED_ALLOCATION_BYTES = 2**22  # a larger output no longer sits in cache, and on CPU gets fresh pages


def get_lookup_kind(table: Table, dense: bool = False) -> str:
    """What picks the code that FBGEMM runs: layout, precision and optimizer state."""
    layout = "sequence" if table.is_sequence else "shared" if table.features[1:] else "pooled"
    layout = "dense" if dense else "pooled" if table.support.capabilities.uses_runtime else layout
    first, second, per_row = (0, 0, 0) if dense else table.settings.count_state_bytes()
    state = "adam" if first and (second or per_row) else "adagrad" if first else "row_wise" if per_row else "sgd"
    return f"{layout} {'fp32' if DTYPE_BYTES.get(table.dtype) == 4 else 'fp16'} {state}"


def get_zch_kind(zch: Zch) -> str:
    return f"zch {'hash' if zch.is_hashed else 'slot_table' if zch.runtime.slot_tables else 'torchrec'}"


def get_routing_kind(flow: DataFlow, sequence: bool) -> str:
    return f"routing {flow.calibration_name} {'sequences' if sequence else 'bags'}"


def find_nearest_kind(kind: str, measured: Collection[str]) -> str:
    """Several features on a table matter only to the kinds that were measured that way."""

    def score_similarity(other: str) -> tuple[bool, ...]:
        same_layout, same_precision, same_state = (a == b for a, b in zip(kind.split(), other.split()))
        return same_layout or other.startswith("pooled"), same_precision, same_state, same_layout

    lookups = [other for other in measured if is_lookup(other)]
    same_layout = [other for other in lookups if other.split()[0] == kind.split()[0] != "shared"]
    return max(same_layout or lookups, key=score_similarity)


def count_lookup_events(workload: Workload, shards: Candidates, work: Work) -> dict[str, np.ndarray]:
    table = shards.table
    size = shards.rows * work.row_bytes
    near, far = (
        work.distinct_ids * estimate_cache_miss_fraction(cache, size) for cache in (NEAR_CACHE_BYTES, FAR_CACHE_BYTES)
    )
    pooling = work.ids / np.maximum(work.bags, 1)
    span = shards.map_schemes(lambda scheme: scheme.get_span(workload.cluster))
    # A rank's shards share one call. Counting the average rank's keeps shards' times additive.
    neighbours = np.bincount(workload.collection)[workload.collection[table]] * span / workload.cluster.world_size
    return {
        "calls": 1 / np.maximum(neighbours, 1),
        "shards": 1.0 * ~workload.uses_runtime[table],  # a stack is one table to FBGEMM
        "bags": work.bags,
        # A whole pooling factor is taken as a fixed length, whose loops a CPU predicts.
        "ragged_bags": work.bags * -np.expm1(-pooling) * (np.abs(pooling - pooling.round()) > 1e-6),
        "outputs": work.output_elements,
        "large_outputs": work.output_elements * np.minimum(work.output_bytes / POOLED_ALLOCATION_BYTES, 1),
        "ids": work.ids,
        "sorted_bits": work.ids * np.log2(shards.rows + 1),
        "gathered": work.ids * shards.width,
        "rows": work.distinct_ids,
        "updated": work.distinct_ids * shards.width,
        "far_gradients": work.distinct_ids
        * shards.width
        * estimate_cache_miss_fraction(POOLED_ALLOCATION_BYTES, work.output_bytes),
        "near_rows": near,
        "near_elements": near * shards.width,
        "far_rows": far,
        "far_elements": far * shards.width,
        "dense_elements": shards.rows * shards.width * shards.kernel_traits.dense,
    }


def count_requester_events(workload: Workload) -> dict[str, np.ndarray]:
    """Per table, what a rank does for its own batch under any plan of our sharders."""
    outputs = workload.batch_output_elements
    output_bytes = workload.sum_by_collection(outputs) * FLOAT_BYTES
    return {
        "entries": workload.batch_ids,
        "samples": workload.bags / workload.cluster.world_size,
        "outputs": outputs,
        "large_outputs": outputs * estimate_cache_miss_fraction(FAR_CACHE_BYTES, output_bytes),
    }


def count_zch_events(zch: Zch, slots: np.ndarray, ids: np.ndarray) -> dict[str, np.ndarray]:
    evictions = np.full(len(ids), 1 / zch.eviction_interval)
    return {
        "calls": np.ones(len(ids)),
        "ids": ids,
        "search_steps": ids * np.log2(slots + 1),
        "evictions": evictions,
        "scanned_slots": slots * evictions,
        "sorted_bits": slots * np.log2(slots + 1) * evictions,
    }


def sum_costs_ms(costs: Mapping[str, float], counts: Mapping[str, np.ndarray]) -> np.ndarray:
    return sum((costs.get(name, 0) * count for name, count in counts.items()), np.zeros(1)) / NS_PER_MS
