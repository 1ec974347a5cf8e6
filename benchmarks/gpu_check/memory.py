"""A plan's GPU memory against the allocator's figures. The checks of UVM caches run in this part too."""

from collections import deque
from functools import partial
from itertools import product

import torch

from support.differential.cases import Case, Collection, Optimizer, Table
from support.harness import MemoryWatch

from . import caches
from .checks import Check, Outcome, rehearse_if
from .jobs import CACHED, KERNELS, PREFETCH, SPARSE_DIST, Job, Setup, generate_zipf_batches

MIB = 2**20
KINDS = "bags", "sequences", "zch_bags"
STEPS = 6
HELD_PERCENT, PEAK_PERCENT = 2, 10  # The limits on how far the allocator's figures may exceed the plan's.
BUILDING_MIB = 32  # Weights are drawn in blocks of a fixed size, which a plan leaves to the reserve.


def sample_case(kind: str, device: torch.device) -> Case:
    """On a GPU, 1.1 to 1.3 GiB of weights."""
    rows, samples = (2_000_000, 4096) if device.type == "cuda" else (2000, 32)
    shapes = (rows, 128, 20, "fp32"), (rows, 32, 1, "fp32"), (rows // 2, 64, 5, "fp16"), (rows // 1000, 128, 2, "fp32")
    tables = tuple(
        Table(
            f"t{at}",
            row_count=height // 4 if kind.startswith("zch") else height,  # A ZCH table has four slots for each id.
            embedding_dim=64 if kind == "sequences" else width,
            features=(f"t{at}",),
            dtype=dtype,
            pooling_factor=pooling,
        )
        for at, (height, width, pooling, dtype) in enumerate(shapes)
    )
    return Case(0, (Collection(tables, kind),), Optimizer("rowwise_adagrad"), planned_batch_size=samples)


def check_planned_memory(kind: str, setup: Setup, device: torch.device) -> Outcome:
    case = sample_case(kind, device)
    batches = generate_zipf_batches(case, STEPS)
    job = Job(case, setup, device, batches)
    (rank,) = job.planner.report.as_dict()["ranks"]
    planned, phases = rank["hbm"], rank["hbm_peak"]["by_phase"]
    watch = MemoryWatch(device)
    job.shard()
    held, building = watch.held(), watch.peak()
    watch.restart_peak()
    deque(job.train(batches), maxlen=0)
    peak, total = watch.peak(), max(phases["stepping"], phases["evicting"])
    sizes = {f"planned {use}": size for use, size in planned.items()}
    sizes |= {"planned peak": total, "held once built": held, "peak while building": building, "peak in training": peak}
    outcome = Outcome({f"{name}, MiB": size / MIB for name, size in sizes.items()})
    # The allocator rounds each tensor up, and a plan leaves out FBGEMM's small tensors.
    lasting = sum(planned.values()) - planned["buffers"]
    outcome.expect("held over plan, %", 100 * (held / (lasting + 4 * MIB) - 1), most=HELD_PERCENT)
    outcome.expect("building over plan, MiB", (building - phases["initializing"]) / MIB, most=BUILDING_MIB)
    outcome.expect("peak over plan, %", 100 * (peak / total - 1), most=PEAK_PERCENT)
    return outcome


def list_checks(_device: torch.device) -> list[Check]:
    found = []
    for kind, layout, kernel in product(KINDS, caches.LAYOUTS, KERNELS):
        setup = Setup(layout, kernel, PREFETCH if kernel == CACHED else SPARSE_DIST, load_factor=0.1)
        on_cpu = rehearse_if(kernel == "fused")
        found.append(Check(f"memory, {kind}, {setup}", partial(check_planned_memory, kind, setup), on_cpu))
    return [*found, *caches.list_checks()]
