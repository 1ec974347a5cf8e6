"""How often a step waits for the GPU, and ZCH beside TorchRec's module."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
import torch.distributed as dist

from benchmarks import zch, zch_gpu
from benchmarks.gpu_steps.replay import CollectiveReplay, ReplayMode
from support.differential.cases import Case, Collection, Optimizer, Table

from .checks import Check, OnCpu, Outcome, rehearse_if
from .jobs import Job, Setup, generate_zipf_batches

WARMUP_STEPS = 3
ZCH_GOAL = 2


def list_synchronizations(action: Callable[[], object], device: torch.device) -> list[str]:
    """The source line of each call in `action` that torch reports as waiting for the GPU."""
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda _: None
    with warnings.catch_warnings(record=True, action="always") as caught:
        set_mode("warn")
        try:
            action()
        finally:
            set_mode("default")
    return [f"{entry.filename}:{entry.lineno}" for entry in caught if "called a synchronizing" in str(entry.message)]


def check_synchronizations(kind: str, device: torch.device) -> Outcome:
    """The counted step is replayed, since gloo itself waits for the GPU."""
    row_count, batch_size = (500_000, 8192) if device.type == "cuda" else (500, 16)
    tables = tuple(Table(f"t{index}", row_count, 64, (f"t{index}",), pooling_factor=20) for index in range(6))
    case = Case(0, (Collection(tables, kind),), Optimizer("rowwise_adagrad"), planned_batch_size=batch_size)
    (batch,) = (batch.to(device) for batch in generate_zipf_batches(case, 1, seed=dist.get_rank()))
    job = Job(case, Setup("mixed"), device)
    job.shard()
    with CollectiveReplay(device) as replay:
        replay.replace_all_reduce(job.model)
        for _ in range(WARMUP_STEPS):
            job.step(batch)
        replay.mode = ReplayMode.RECORD
        job.step(batch)
        replay.mode = ReplayMode.REPLAY
        source_lines = list_synchronizations(partial(job.step, batch), device)
    outcome = Outcome({"source lines": source_lines})
    outcome.expect("synchronizations in a step", len(source_lines), most=int(dist.get_world_size() > 1))
    if device.type == "cuda" and not list_synchronizations(torch.ones(1, device=device).item, device):
        outcome.errors.append("torch reports no synchronization for Tensor.item(), so none can be counted")
    return outcome


def check_zch_speed(case: zch.Case, device: torch.device) -> Outcome:
    """It raises an error unless slots, evictions and state are equal."""
    baseline, timing = zch_gpu.time_steps(case, zch.compute_warm_state(case, device), device)
    timings = {"TorchRec": baseline, "Shardwright": timing}
    outcome = Outcome({name: {"median ms": value.median, "spread": value.spread} for name, value in timings.items()})
    outcome.expect("speed-up", timing.speedup_over(baseline), least=ZCH_GOAL)
    return outcome


def list_checks(device: torch.device) -> list[Check]:
    speed_checks = [
        Check(f"synchronizations, world {world_size}, {kind}", run, OnCpu.REHEARSES, world_size, replays=True)
        for world_size, kind in product((2, 1), ("bags", "sequences"))
        for run in [partial(check_synchronizations, kind)]
    ]
    sizes = product((100_000, 1_000_000, 10_000_000), (64, 4096, 16_384)) if device.type == "cuda" else [(500, 8)]
    for (slots, batch), interval, policy in product(sizes, (1, 10), zch.POLICIES):
        name = f"zch, {policy}, {slots} slots, batch {batch}, eviction_interval {interval}"
        run = partial(check_zch_speed, zch.Case(policy, interval, slots=slots, batch=batch, tables=1))
        speed_checks.append(Check(name, run, rehearse_if(interval == 1)))
    return speed_checks
