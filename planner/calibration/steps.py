"""Times whole training steps on CPU ranks, to find what routing adds to lookups, collectives and `CallCosts`."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import numpy as np
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor

from ...kernels.timing.timers import STEPS, time_steps
from ..common.progress import open_progress_bar
from ..costs.kernel_counts import count_requester_events, get_routing_kind
from ..costs.shards import Candidates
from ..inputs.hardware import Hardware, KernelCosts
from ..inputs.tables import Feature, MissCurve, Table
from ..planning.core import Plan
from ..schemes.data_flow import DataFlow
from ..schemes.row_exchange import ROW_EXCHANGE
from ..schemes.row_wise import ROW_WISE
from ..schemes.scheme import Scheme
from ..schemes.table_wise import TABLE_WISE
from ..schemes.work import Demand
from ..traffic.synthetic import estimate_distinct_ids, sample_zipf_ranks, scatter_ranks
from .fit import KernelTiming
from .shapes import BATCHES_PER_MODEL, MIN_ROUNDS, draw_log_uniform
from .sharded_steps import ShardedCase

# The scheme, whether our sharders run it, and whether the tables are sequences.
TIMED_KINDS = (
    *((scheme, False, sequence) for scheme in (TABLE_WISE, ROW_WISE) for sequence in (False, True)),
    *((scheme, True, sequence) for scheme in (TABLE_WISE, ROW_EXCHANGE) for sequence in (False, True)),
    (ROW_WISE, True, False),
)
ROUTING_KINDS = {
    get_routing_kind(scheme.get_data_flow(uses_runtime), sequence) for scheme, uses_runtime, sequence in TIMED_KINDS
}
WIDTHS = (8, 16, 32, 64, 128)
EXPONENTS = (0.0, 0.8, 1.0, 1.2, 1.5, 2.5)
POOLING_FACTORS = (1, 1, 3, 10, 30)
TABLES_PER_RANK = (1, 2, 6, 16)
MAX_TABLES = 64
# Per rank, at a scale of 1:
MAX_WEIGHTS = 24e6
MAX_IDS = 250e3
MAX_OUTPUTS = 8e6


def remove_routing_costs(hardware: Hardware) -> Hardware:
    return replace(hardware, kernel_costs=hardware.kernel_costs | dict.fromkeys(ROUTING_KINDS, KernelCosts({}, {})))


def _count_first_rank_events(plan: Plan) -> dict[str, float]:
    workload = plan.model.workload
    counts = Counter(calls=1)
    shards, first_ranks = Candidates.from_placements(plan.placements, np.zeros(len(plan.placements)))

    def add_events(flow: DataFlow, demand: Demand, _: np.ndarray) -> list[float]:
        events = flow.count_routing_events(demand, flow.estimate_work(demand))
        counts.update({name: values.sum() for name, values in events.items()})
        return [0]

    workload.query_flows(shards.take(first_ranks == 0), add_events)
    if workload.is_routed.any():
        counts.update({name: values.sum() for name, values in count_requester_events(workload).items()})
    return {name: float(total) for name, total in counts.items()}


def _time_random_model(
    random: np.random.Generator, hardware: Hardware, kind: tuple[Scheme, bool, bool], device: torch.device, scale: float
) -> Iterator[KernelTiming]:
    """Every rank draws the same shapes, and ids of its own."""
    scheme, uses_runtime, sequence = kind
    world_size = dist.get_world_size()
    rank_random = np.random.default_rng(dist.get_rank())
    table_count = world_size * min(int(random.choice(TABLES_PER_RANK)), max(MAX_TABLES // world_size, 1))
    width = int(random.choice(WIDTHS))
    rows = world_size * int(draw_log_uniform(random, 200, MAX_WEIGHTS * scale / table_count / width))
    names = [f"table_{index}" for index in range(table_count)]
    tables = [Table(name, rows, width, pooling_mode="none" if sequence else "sum") for name in names]
    case = ShardedCase(tables, [scheme] * table_count, uses_runtime)
    step = case.create_step(device)
    for _ in range(BATCHES_PER_MODEL):
        pooling = int(random.choice(POOLING_FACTORS))
        exponent = float(random.choice(EXPONENTS))
        max_bags = min(MAX_IDS / pooling, MAX_OUTPUTS / width / (pooling if sequence else 1)) * scale / table_count
        batch_size = max(1, int(draw_log_uniform(random, max_bags / 30, max_bags)))
        id_count = batch_size * pooling
        sizes = (id_count * world_size / 2**halvings for halvings in range(world_size.bit_length() + 1))
        distinct, *distinct_in_parts = (estimate_distinct_ids(rows, exponent, size) for size in sizes)
        curve = MissCurve((0.0, 1.0), (1.0, 0.0), distinct, distinct_in_parts=tuple(distinct_in_parts))
        case = replace(case, tables=[replace(t, features=(Feature(pooling),), miss_curve=curve) for t in tables])
        lengths = torch.full((table_count * batch_size,), pooling, dtype=torch.int32, device=device)
        values = (
            scatter_ranks(sample_zipf_ranks(rank_random, rows, exponent, table_count * id_count), rows)
            for _ in range(STEPS)
        )
        batches = [KeyedJaggedTensor(names, torch.from_numpy(ids).to(device), lengths=lengths) for ids in values]
        plan = case.estimate(hardware, batch_size)
        ms = time_steps(step, batches, device)
        routing_kind = get_routing_kind(scheme.get_data_flow(uses_runtime), sequence)
        yield KernelTiming(routing_kind, 0, _count_first_rank_events(plan), ms, explained_ms=plan.step_ms)


def time_whole_steps(hardware: Hardware, device: torch.device, seconds: float, scale: float) -> list[KernelTiming]:
    """Every rank must call it, with the same hardware."""
    hardware = remove_routing_costs(hardware)
    random = np.random.default_rng(0)
    start = time.monotonic()
    timings: list[KernelTiming] = []
    with open_progress_bar("Timing whole steps", seconds) as show_progress:
        for round_index in count():
            is_late = torch.tensor(int(time.monotonic() - start > seconds), device=device)
            dist.all_reduce(is_late)
            if is_late and round_index >= MIN_ROUNDS:
                break
            show_progress(time.monotonic() - start)
            for kind in TIMED_KINDS:
                model_timings = _time_random_model(random, hardware, kind, device, scale)
                timings += [timing._replace(group=round_index) for timing in model_timings]
    return timings
