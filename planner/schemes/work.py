"""The arrays that a scheme is given, and those that it answers with. Each has an entry per shard, for one step."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ..inputs.cluster import Cluster

LENGTH_BYTES = WEIGHT_BYTES = FLOAT_BYTES = 4
GPU_SCRATCH_BYTES_PER_ID = 64  # FBGEMM's backward pass sorts the ids with their bags, and lists their runs

CollectiveName = Literal["all_to_all", "reduce_scatter", "all_gather", "all_reduce"]
Phase = Literal["input", "forward", "backward"]


class Transfer(NamedTuple):
    """A shard's part in a collective. The cost model takes both latency and bandwidth from these alone."""

    collective: CollectiveName
    ranks: range  # the group that holds rank 0; every other group has the same shape
    bytes: np.ndarray  # of the whole buffer, with the part that stays on the rank
    phase: Phase  # "backward" is left out for a collection that needs no gradient
    calls: int = 1  # among which the bytes are divided


class Work(NamedTuple):
    """What a shard's TBE does."""

    ids: np.ndarray
    distinct_ids: np.ndarray
    bags: np.ndarray
    output_elements: np.ndarray
    input_bytes: np.ndarray
    output_bytes: np.ndarray
    row_bytes: np.ndarray


@dataclass(frozen=True)
class Demand:
    """Shards of one data flow, all of pooled or all of sequence tables."""

    cluster: Cluster
    sequence: bool
    # The shard:
    rows: np.ndarray
    width: np.ndarray
    message_bytes: np.ndarray  # of a rank's forward collective, if the whole collection used this data flow
    # Its whole table, over all ranks' batches:
    table_rows: np.ndarray
    dim: np.ndarray
    ids: np.ndarray
    bags: np.ndarray
    distinct_ids: np.ndarray
    rank_distinct_ids: np.ndarray  # in one rank's batch
    managed: np.ndarray  # by ZCH
    weighted: np.ndarray
    trained: np.ndarray
    gets_gradients: np.ndarray
    sent_share: np.ndarray  # of its ids, which is under 1 where each rank removes the repeats
    row_extra_bytes: np.ndarray  # a quantised row's scale and bias
    row_alignment: np.ndarray
    # Bytes per element:
    element_bytes: np.ndarray
    output_element_bytes: np.ndarray
    wire_element_bytes: np.ndarray
    wire_float_bytes: np.ndarray  # of what is sent as fp32 whatever the output's dtype

    @classmethod
    def create_empty(cls, cluster: Cluster, sequence: bool) -> "Demand":
        """For asking which collectives a scheme calls."""
        return cls(cluster, sequence, *[np.zeros(0, bool)] * (len(cls.__dataclass_fields__) - 2))

    def create_gradient_all_reduce(self, work: Work) -> Transfer:
        """The transfer of a replica's gradient."""
        size = self.rows * work.row_bytes * self.trained
        return Transfer("all_reduce", range(self.cluster.world_size), size, "backward")
