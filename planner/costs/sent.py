"""The bytes that a plan's collectives carry in a step."""

from collections.abc import Sequence

import numpy as np

from ..schemes.compute_kernels import FUSED
from ..schemes.data_flow import DataFlow
from ..schemes.registry import BASELINE
from ..schemes.scheme import Placement
from ..schemes.work import Demand
from .shards import Candidates
from .workload import Workload

# Of a buffer, times (ranks - 1) / ranks. Gloo runs a reduce-scatter as an all-reduce.
_NCCL_PASSES = {"all_to_all": 1, "all_gather": 1, "reduce_scatter": 1, "all_reduce": 2}
_PASSES = {"cuda": _NCCL_PASSES, "cpu": _NCCL_PASSES | {"reduce_scatter": 2}}


def _count_outgoing_bytes(flow: DataFlow, demand: Demand, _: np.ndarray) -> list[np.ndarray]:
    total = np.zeros(len(demand.rows))
    for collective, ranks, size, phase, _calls in flow.list_transfers(demand, flow.estimate_work(demand)):
        passes = _PASSES[demand.cluster.device][collective] * (demand.gets_gradients if phase == "backward" else 1)
        total += size * passes * (1 - 1 / len(ranks))
    return [total]


def count_sent_bytes(workload: Workload, placements: Sequence[Placement]) -> np.ndarray:
    """Per table, from all ranks to others: ids, outputs or rows, and gradients."""
    shards, _ = Candidates.from_placements(placements, np.zeros(len(placements)))
    return np.bincount(shards.table, workload.query_flows(shards, _count_outgoing_bytes)[0] * shards.span)


def compute_byte_savings(workload: Workload, placements: Sequence[Placement]) -> np.ndarray:
    """Per table, how many times as much it would send if it were whole on one rank."""
    unsplit = [Placement(BASELINE, FUSED, (0,), (table.rows,), (table.dim,)) for table in workload.tables]
    return count_sent_bytes(workload, unsplit) / np.maximum(count_sent_bytes(workload, placements), 1)
