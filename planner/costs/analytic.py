"""The cost model of the GPU presets: kernel times follow from the bytes that they move."""

import numpy as np

from ..inputs.hardware import ID_BYTES, SECTOR_BYTES, SORT_BYTES_PER_ID
from ..schemes.work import Work
from .builtin import BuiltinCostModel
from .shards import Candidates

DENSE_KERNEL_SLOWDOWN = 2  # against the fused kernel, from TorchRec's kernel_bw_lookup


class AnalyticCostModel(BuiltinCostModel):
    follows_memory_bandwidth = True
    is_synchronous = False  # NCCL may overlap the wait for other ranks.

    def _estimate_lookup_ms(self, shards: Candidates, work: Work) -> tuple[np.ndarray, np.ndarray]:
        workload, table, is_dense = self.workload, shards.table, shards.kernel_traits.dense
        bag_bytes = work.bags * ID_BYTES + work.output_bytes
        forward_bytes = work.ids * (ID_BYTES + np.maximum(work.row_bytes, self._hardware.least_row_bytes)) + bag_bytes
        # Ids arrive sorted by row, so each one's bag and offset are scattered reads of a sector each.
        scattered_bytes = work.ids * (ID_BYTES + work.row_bytes + 2 * SECTOR_BYTES) + bag_bytes
        state_bytes = (workload.first_moment + workload.second_moment)[table] * shards.width + workload.row_state[table]
        update_bytes = work.ids * SORT_BYTES_PER_ID + work.distinct_ids * 2 * state_bytes * ~is_dense
        backward_bytes = scattered_bytes * self._hardware.backward_multiplier + update_bytes
        ms_per_byte = np.where(is_dense, DENSE_KERNEL_SLOWDOWN, 1) / self._bytes_per_ms
        return forward_bytes * ms_per_byte, backward_bytes * ms_per_byte
