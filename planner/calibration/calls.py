"""Measures the host's time for each collection, TBE and collective, on steps too small to take any other time."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor

from ...kernels.timing.timers import time_steps
from ..inputs.hardware import H100, CallCosts, Hardware
from ..inputs.tables import Table
from ..schemes.row_wise import ROW_WISE
from ..schemes.scheme import Scheme
from ..schemes.table_wise import TABLE_WISE
from .fit import fit_costs
from .sharded_steps import ShardedCase
from .steps import remove_routing_costs

BATCH_SIZE = 4
STEPS_PER_ROUND = 6
ROUNDS = 3
# One job size cannot tell the costs of a group apart, so they keep the proportions that they have on an H100's host.
_COST_GROUPS = (
    ("pipeline_ms",),
    ("tbe_ms",),
    ("collection_ms", "routing_ms", "collective_ms"),
    ("torchrec_collection_ms",),
    ("torchrec_sharding_ms", "torchrec_collective_ms"),
    ("torchrec_sequence_ms",),
)


def _create_case(
    uses_runtime: bool,
    collection_count: int = 1,
    widths: Sequence[int] = (8,),
    schemes: Sequence[Scheme] = (TABLE_WISE,),
    pooling_mode: str = "sum",
) -> ShardedCase:
    """Each rank gets a table for each collection, width and scheme."""
    world_size = dist.get_world_size()
    combinations = list(product(range(collection_count), widths, schemes, range(world_size)))
    tables = [
        Table(f"table_{index}", 16 * world_size, width, collection=str(collection), pooling_mode=pooling_mode)
        for index, (collection, width, _, _) in enumerate(combinations)
    ]
    return ShardedCase(tables, [scheme for _, _, scheme, _ in combinations], uses_runtime)


def _time_case(case: ShardedCase, device: torch.device) -> float:
    names = [table.name for table in case.tables]
    step = case.create_step(device)
    lengths = torch.ones(len(names) * BATCH_SIZE, dtype=torch.int32, device=device)
    batch = KeyedJaggedTensor(names, torch.arange(len(lengths), device=device) % 16, lengths=lengths)
    return min(time_steps(step, [batch] * STEPS_PER_ROUND, device) for _ in range(ROUNDS))


def measure_call_costs(hardware: Hardware, device: torch.device) -> tuple[CallCosts, list[float]]:
    """Every rank must call it, with the same hardware. Also returns the fit's relative error on each case."""
    cases = [_create_case(uses_runtime, count) for uses_runtime in (True, False) for count in (1, 2)]
    cases += [_create_case(True, widths=(4, 8, 12, 16)), _create_case(False, schemes=(TABLE_WISE, ROW_WISE))]
    if dist.get_world_size() > 1:
        cases.append(_create_case(False, schemes=(ROW_WISE,), pooling_mode="none"))
    measured_ms = np.array([_time_case(case, device) for case in cases])

    hardware = remove_routing_costs(hardware)
    groups = [{name: getattr(H100.call_costs, name) for name in names} for names in _COST_GROUPS]
    counts = np.zeros((len(cases), len(groups)))
    explained_ms = np.zeros(len(cases))
    for row, case in enumerate(cases):
        for column, group in enumerate(groups):
            evaluation = case.estimate(replace(hardware, call_costs=CallCosts(**group)), BATCH_SIZE).evaluation
            counts[row, column] = evaluation.rank_host_ms.max()
        if device.type == "cpu":  # There the kernels and the collectives' latency are not hidden behind the host.
            explained_ms[row] = evaluation.step_ms - counts[row, -1]
    scales = fit_costs(counts, measured_ms, explained_ms)
    fitted = {name: round(ms * float(scale), 4) for group, scale in zip(groups, scales) for name, ms in group.items()}
    return CallCosts(**fitted), np.abs((counts @ scales + explained_ms) / measured_ms - 1).tolist()
