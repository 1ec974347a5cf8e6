"""Data flows of `sharders/runtime`: ranks send requests to owners, whose TBEs return one fp32 vector per request."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from ..inputs.hardware import FAR_CACHE_BYTES, ID_BYTES, NEAR_CACHE_BYTES, estimate_cache_miss_fraction
from .data_flow import DataFlow, PhaseValues
from .work import FLOAT_BYTES, GPU_SCRATCH_BYTES_PER_ID, LENGTH_BYTES, WEIGHT_BYTES, Demand, Transfer, Work

WORD_BYTES = 4  # the id message is an array of int32
ZCH_ID_BYTES = ID_BYTES + 2 * WORD_BYTES  # a raw id, its feature index and its count
INPUT_COLLECTIVES = 2  # counts, then ids
ENTRY_BUFFER_BYTES = 60  # temporaries and saved state for each (output, id) entry that a rank routes
# The next two are fitted to kernel times on an H100, as bytes of memory traffic.
ENTRY_SORT_BYTES = 220  # to sort and number one entry
REPEATED_VECTOR_PASSES = 1.5  # to read a reply for one more output, and that output's gradient for the reply


class Requests(NamedTuple):
    """What all ranks together ask of one shard."""

    entry_count: np.ndarray  # ids that fall in the shard, with repeats
    id_count: np.ndarray  # ids that are sent
    request_count: np.ndarray
    read_count: np.ndarray  # reply vectors that are read to assemble the outputs
    distinct_count: np.ndarray  # rows that are looked up


class RequestFlow(DataFlow):
    calibration_name = "requests"

    @abstractmethod
    def get_row_share(self, demand: Demand) -> np.ndarray | float:
        """The fraction of the table's ids that fall in the shard."""

    def get_sender_count(self, demand: Demand) -> int:
        return demand.cluster.world_size

    def uses_row_requests(self, demand: Demand) -> bool:
        """Whether a request is a distinct id. Otherwise it is the part of a bag that falls in the shard."""
        return demand.sequence

    def count_requests(self, demand: Demand, worst_case: bool = False) -> Requests:
        """With `worst_case`, no id repeats in a batch until the table runs out of rows."""
        world_size = demand.cluster.world_size
        row_share = self.get_row_share(demand)
        sender_count = self.get_sender_count(demand)
        batch_ids = demand.ids / world_size
        entries = batch_ids * sender_count * row_share
        distinct = (demand.distinct_ids if sender_count == world_size else demand.rank_distinct_ids) * row_share
        if world_size == 1:  # The TBE takes the batch as it is.
            bags = entries if demand.sequence else demand.bags
            return Requests(entries, entries, bags, bags, distinct)
        if self.uses_row_requests(demand):
            rows = demand.rank_distinct_ids
            if worst_case:
                rows = np.where(demand.managed, batch_ids, np.minimum(batch_ids, demand.table_rows))
            rows = rows * sender_count * row_share
            return Requests(entries, rows, rows, entries, distinct)
        # Bag lengths are taken to be the two integers nearest to the mean.
        length, longer_fraction = np.divmod(demand.ids / np.maximum(demand.bags, 1e-9), 1)
        empty_fraction = (1 - row_share) ** length * (1 - longer_fraction * row_share)
        parts = demand.bags / world_size * sender_count * (1 - empty_fraction)
        return Requests(entries, entries, parts, parts, distinct)

    def estimate_work(self, demand: Demand) -> Work:
        requests = self.count_requests(demand)
        elements = requests.request_count * demand.width
        return Work(
            ids=requests.id_count,
            distinct_ids=requests.distinct_count,
            bags=requests.request_count,
            output_elements=elements,
            input_bytes=self._count_input_bytes(demand, requests),
            output_bytes=elements * FLOAT_BYTES,
            row_bytes=demand.width * demand.element_bytes,
        )

    def _count_input_bytes(self, demand: Demand, requests: Requests) -> np.ndarray:
        id_bytes = np.where(demand.managed, ZCH_ID_BYTES, np.where(demand.rows < 2**31, WORD_BYTES, ID_BYTES))
        if self.uses_row_requests(demand):
            return requests.id_count * id_bytes
        return requests.id_count * (id_bytes + WEIGHT_BYTES * demand.weighted) + requests.request_count * LENGTH_BYTES

    def list_transfers(self, demand: Demand, work: Work) -> list[Transfer]:
        ranks = range(demand.cluster.world_size)
        vector_bytes = work.output_elements * demand.wire_float_bytes
        return [
            Transfer("all_to_all", ranks, work.input_bytes, "input", INPUT_COLLECTIVES),
            Transfer("all_to_all", ranks, vector_bytes, "forward"),
            Transfer("all_to_all", ranks, vector_bytes, "backward"),
        ]

    def estimate_buffer_bytes(self, demand: Demand, work: Work) -> np.ndarray:
        """`count_requester_buffer_bytes` has the part that does not depend on the plan."""
        requests = self.count_requests(demand, worst_case=True)
        # A pipeline holds the next batch's ids beside this one's.
        size = 2 * self._count_input_bytes(demand, requests)
        if demand.cluster.device == "cuda":
            size += demand.trained * requests.id_count * GPU_SCRATCH_BYTES_PER_ID
        size += _count_repeated_entries(demand, requests) * ENTRY_BUFFER_BYTES
        # A row shard's rank also receives as many replies as it sends, which can far outnumber its bags.
        vector_count = requests.request_count * (1 + (self.get_row_share(demand) < 1))
        return size + (1 + demand.gets_gradients) * vector_count * demand.width * FLOAT_BYTES

    def count_copied_bytes(self, demand: Demand, work: Work) -> PhaseValues:
        if demand.cluster.world_size == 1:
            return 0.0, 0.0
        requests = self.count_requests(demand)
        passes = 2 * requests.request_count + REPEATED_VECTOR_PASSES * (requests.read_count - requests.request_count)
        vector_bytes = np.maximum(demand.width * FLOAT_BYTES, demand.cluster.hardware.least_row_bytes)
        sort_bytes = _count_repeated_entries(demand, requests) * ENTRY_SORT_BYTES
        return sort_bytes, passes * vector_bytes * (1 + demand.gets_gradients) / 2

    def count_routing_events(self, demand: Demand, work: Work) -> dict[str, np.ndarray]:
        if demand.cluster.world_size == 1:
            return {}
        requests = self.count_requests(demand)
        gathered = requests.read_count * demand.width
        is_distinct = self.uses_row_requests(demand)
        return {
            "entries": _count_repeated_entries(demand, requests),
            "hashed_entries": requests.entry_count * is_distinct,
            "ids": requests.id_count,
            "rows": requests.request_count * is_distinct,
            "bags": requests.request_count * (not is_distinct),
            "gathered": gathered,
            "far_gathered": gathered * estimate_cache_miss_fraction(NEAR_CACHE_BYTES, demand.message_bytes),
            "replies": work.output_elements,
            "large_replies": work.output_elements * estimate_cache_miss_fraction(FAR_CACHE_BYTES, demand.message_bytes),
        }

    def estimate_message_bytes(self, demand: Demand) -> np.ndarray:
        vector_count = (
            demand.rank_distinct_ids if self.uses_row_requests(demand) else demand.bags / demand.cluster.world_size
        )
        return vector_count * demand.dim * demand.wire_float_bytes


class BlockRequestFlow(RequestFlow):
    """A shard is a range of rows and columns."""

    def get_row_share(self, demand: Demand) -> np.ndarray:
        return demand.rows / demand.table_rows


class RowExchangeFlow(RequestFlow):
    def get_row_share(self, demand: Demand) -> float:
        return 1 / demand.cluster.world_size

    def uses_row_requests(self, demand: Demand) -> bool:
        return True


class ReplicaRequestFlow(RequestFlow):
    """A rank sends its requests to itself."""

    def get_row_share(self, demand: Demand) -> float:
        return 1.0

    def get_sender_count(self, demand: Demand) -> int:
        return 1

    def list_transfers(self, demand: Demand, work: Work) -> list[Transfer]:
        return [demand.create_gradient_all_reduce(work)]


def _count_repeated_entries(demand: Demand, requests: Requests) -> np.ndarray:
    """Each column shard after the first adds an entry per id. They are divided equally among the shards."""
    return requests.entry_count * (1 - demand.width / demand.dim)


def count_requester_buffer_bytes(entries: np.ndarray, outputs: np.ndarray, gets_gradients: np.ndarray) -> np.ndarray:
    """Per table, what every rank holds under any plan to route its `entries` ids and assemble `outputs` values."""
    return entries * ENTRY_BUFFER_BYTES + (1 + gets_gradients) * outputs * FLOAT_BYTES


BLOCK_REQUEST_FLOW = BlockRequestFlow()
