"""Data flows of TorchRec's own sharders, which run separate collectives for each sharding type."""

import numpy as np

from ..inputs.hardware import FAR_CACHE_BYTES, ID_BYTES, NEAR_CACHE_BYTES, estimate_cache_miss_fraction
from .data_flow import DataFlow, PhaseValues
from .work import FLOAT_BYTES, GPU_SCRATCH_BYTES_PER_ID, LENGTH_BYTES, WEIGHT_BYTES, Demand, Transfer, Work

INPUT_COLLECTIVES = 3  # splits, lengths and ids
COPY_PASSES = 2  # a copy reads and writes each byte


class TableWiseFlow(DataFlow):
    """A shard receives every id that falls in it, and returns a vector for every bag, or for every id of a sequence."""

    calibration_name: str | None = "table_wise"

    def get_batch_share(self, demand: Demand) -> float:
        """The fraction of the global batch that a shard looks up."""
        return 1.0

    def estimate_work(self, demand: Demand) -> Work:
        batch_share, row_share = self.get_batch_share(demand), demand.rows / demand.table_rows
        ids = demand.ids * demand.sent_share * batch_share * row_share
        bags = demand.bags * batch_share  # A row shard receives every bag, most of them shortened or empty.
        outputs, alignment = (ids if demand.sequence else bags) * demand.width, demand.row_alignment
        return Work(
            ids=ids,
            distinct_ids=demand.distinct_ids * batch_share * row_share,
            bags=bags,
            output_elements=outputs,
            input_bytes=ids * (ID_BYTES + WEIGHT_BYTES * demand.weighted) + bags * LENGTH_BYTES,
            output_bytes=outputs * demand.output_element_bytes,
            row_bytes=np.ceil((demand.width * demand.element_bytes + demand.row_extra_bytes) / alignment) * alignment,
        )

    def list_transfers(self, demand: Demand, work: Work) -> list[Transfer]:
        ranks = range(demand.cluster.world_size)
        ids = Transfer("all_to_all", ranks, work.input_bytes, "input", INPUT_COLLECTIVES)
        return [ids, *self._list_output_transfers(demand, work.output_elements * demand.wire_element_bytes)]

    def _list_output_transfers(self, demand: Demand, size: np.ndarray) -> list[Transfer]:
        return _list_all_to_alls(range(demand.cluster.world_size), size)

    def estimate_buffer_bytes(self, demand: Demand, work: Work) -> np.ndarray:
        """A pipeline holds the next batch's ids beside this one's. The output has a gradient of its own size."""
        size = 2 * work.input_bytes + (1 + demand.gets_gradients) * work.output_bytes
        if demand.cluster.device == "cuda":
            size += demand.trained * work.ids * GPU_SCRATCH_BYTES_PER_ID
        return size / demand.sent_share

    def count_output_copies(self, demand: Demand) -> int:
        """In each direction: a sequence is permuted before and after its all-to-all, and a bag is copied once."""
        return 2 if demand.sequence else 1

    def count_copied_bytes(self, demand: Demand, work: Work) -> PhaseValues:
        copy_count = self.count_output_copies(demand) if demand.cluster.world_size > 1 else 0
        return 0.0, copy_count * COPY_PASSES * (1 + demand.gets_gradients) * work.output_bytes

    def count_routing_events(self, demand: Demand, work: Work) -> dict[str, np.ndarray]:
        gathered, row_elements = work.ids * demand.width, work.distinct_ids * demand.width
        return {
            "shards": np.ones(len(demand.rows)),
            "bags": work.bags,
            "ids": work.ids,
            "rows": work.distinct_ids,
            "gathered": gathered,
            "far_gathered": gathered * estimate_cache_miss_fraction(NEAR_CACHE_BYTES, row_elements * FLOAT_BYTES),
            "row_elements": row_elements,
            "outputs": work.output_elements,
            "large_outputs": work.output_elements * estimate_cache_miss_fraction(FAR_CACHE_BYTES, demand.message_bytes),
        }

    def estimate_routing_ns(self, demand: Demand, work: Work) -> PhaseValues:
        """Column shards' outputs are permuted into their table's order."""
        hardware = demand.cluster.hardware
        element_ns = hardware.copy_ns if demand.sequence else hardware.reorder_ns
        return 0.0, (demand.width < demand.dim) * work.output_elements * element_ns

    def estimate_message_bytes(self, demand: Demand) -> np.ndarray:
        vector_count = demand.ids * demand.sent_share if demand.sequence else demand.bags
        return vector_count / demand.cluster.world_size * demand.dim * demand.wire_element_bytes


class RowWiseFlow(TableWiseFlow):
    calibration_name = "row_wise"

    def get_row_shard_count(self, demand: Demand) -> int:
        return demand.cluster.world_size

    def _list_output_transfers(self, demand: Demand, size: np.ndarray) -> list[Transfer]:
        return (_list_all_to_alls if demand.sequence else _list_reductions)(range(demand.cluster.world_size), size)

    def count_output_copies(self, demand: Demand) -> int:
        """An `index_select` also puts a sequence back in the order that it had before bucketizing."""
        return super().count_output_copies(demand) + demand.sequence

    def estimate_routing_ns(self, demand: Demand, work: Work) -> PhaseValues:
        entries = work.ids + work.bags / self.get_row_shard_count(demand)  # Each rank bucketizes its own batch.
        return entries * demand.cluster.hardware.bucketize_ns, super().estimate_routing_ns(demand, work)[1]


class TableRowWiseFlow(RowWiseFlow):
    """Partial sums are reduced within a pod, so only whole bags cross the network."""

    def get_row_shard_count(self, demand: Demand) -> int:
        return demand.cluster.pod_ranks

    def _list_output_transfers(self, demand: Demand, size: np.ndarray) -> list[Transfer]:
        pod_ranks = demand.cluster.pod_ranks
        one_rank_per_pod = range(0, demand.cluster.world_size, pod_ranks)
        return [*_list_reductions(range(pod_ranks), size), *_list_all_to_alls(one_rank_per_pod, size / pod_ranks)]


class ReplicaFlow(TableWiseFlow):
    calibration_name = None

    def get_batch_share(self, demand: Demand) -> float:
        return 1 / demand.cluster.world_size

    def list_transfers(self, demand: Demand, work: Work) -> list[Transfer]:
        return [demand.create_gradient_all_reduce(work)]

    def count_output_copies(self, demand: Demand) -> int:
        return 0


def _list_all_to_alls(ranks: range, size: np.ndarray) -> list[Transfer]:
    return [Transfer("all_to_all", ranks, size, "forward"), Transfer("all_to_all", ranks, size, "backward")]


def _list_reductions(ranks: range, size: np.ndarray) -> list[Transfer]:
    return [Transfer("reduce_scatter", ranks, size, "forward"), Transfer("all_gather", ranks, size, "backward")]
