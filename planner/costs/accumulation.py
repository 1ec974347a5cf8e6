"""Bytes of the gradients that a shard keeps until `step()`, under `optimizer_in_backward=False`."""

import numpy as np

from ..schemes.work import FLOAT_BYTES, Work
from .shards import Candidates
from .workload import Workload

INDEX_BYTES_PER_ROW = 64  # The row's index, with the temporaries of sorting and merging.


def estimate_accumulation_bytes(workload: Workload, shards: Candidates, work: Work) -> np.ndarray:
    """Micro-batches are taken to share no rows. Without a profile, no id repeats within one either."""
    tables = workload.tables
    micro_batch_counts = np.array([table.settings.micro_batch_count * table.is_trained for table in tables])
    if not micro_batch_counts.any():
        return np.zeros(len(shards))
    is_profiled = np.array([table.miss_curve is not None for table in tables])[shards.table]
    micro_batch_count = micro_batch_counts[shards.table] * ~shards.kernel_traits.dense
    batch_rows = np.minimum(np.where(is_profiled, work.distinct_ids, work.ids), shards.rows)
    step_rows = np.minimum(micro_batch_count * batch_rows, shards.rows)
    # A merge holds the old sums, the new sums and one micro-batch's. An update holds the sums and the rows.
    row_count = 2 * step_rows + batch_rows * (micro_batch_count > 1)
    latest_gradient_bytes = work.output_elements * FLOAT_BYTES * (micro_batch_count > 0)
    return np.ceil(row_count * (shards.width * FLOAT_BYTES + INDEX_BYTES_PER_ROW) + latest_gradient_bytes)
