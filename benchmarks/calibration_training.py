"""A real training step on two CPU ranks, under our plans and TorchRec's.

    torchrun --standalone --nproc-per-node 2 benchmarks/calibration_training.py [machine.json]

A step is the sharded collection's forward and backward pass, with all of its collectives. The plans take turns step
by step. TorchRec's runs twice, and the gap between the two is the noise. Where it replicates a table, plain SGD trains
that table in place of its own optimizer, so its second plan may not replicate.
"""

import copy
from functools import partial
from itertools import islice

import numpy as np
import torch
import torch.distributed as dist
from tabulate import tabulate
from torchrec.distributed.model_parallel import DistributedModelParallel

from benchmarks.calibration_lookups import Case
from support.harness import Timing, create_parser, print_versions, suppress_warnings, time_interleaved

# Tables, and batch size per rank.
MODELS = [(3, 4096), (5, 512), (8, 2048), (13, 256), (16, 2048), (26, 1024)]


def train_step(model, dense_optimizer, batch) -> None:
    dense_optimizer.zero_grad()
    model(batch).values().mean().backward()
    dense_optimizer.step()
    dist.barrier()


def step_times(case: Case, planners: dict, steps: int) -> dict[str, Timing]:
    made = [{name: plan()[0] for name, plan in planners.items()} if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(made)
    implementations = {}
    for name, plan in made[0].items():
        sharders = planners[name]()[1]
        sharded = DistributedModelParallel(
            copy.deepcopy(case.model), device=torch.device("cpu"), plan=plan, sharders=sharders
        )
        optimizer = torch.optim.SGD([p for p in sharded.parameters() if p.requires_grad] or [torch.zeros(1)], 0.01)
        implementations[name] = partial(train_step, sharded, optimizer)
    case.random = np.random.default_rng(dist.get_rank())
    # A batch caches its offsets, so each plan gets a copy.
    return time_interleaved(
        implementations, islice(case.draw_batches(case.batch_size), steps), warm_up=2, prepare=copy.deepcopy
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("profile", nargs="?", help="from shardwright calibrate, also run under torchrun")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    suppress_warnings()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rows = []
    for seed, (tables, batch_size) in enumerate(MODELS):
        case = Case(900 + seed, tables, dist.get_world_size(), batch_size, 1e7)
        replicas = sum(
            table.sharding_type == "data_parallel" for table in case.plan_with_torchrec()[0].plan["0"].values()
        )
        again = partial(case.plan_with_torchrec, ["table_wise", "column_wise"] if replicas else None)
        planners = {
            "TorchRec": case.plan_with_torchrec,
            "TorchRec again": again,
            "preset": partial(case.plan_with_shardwright, None),
        }
        if arguments.profile:
            planners["calibrated"] = partial(case.plan_with_shardwright, arguments.profile)
        timings = step_times(case, planners, arguments.steps)
        ms = {name: timing.quartiles[0] for name, timing in timings.items()}  # Other work only ever adds time.
        baseline = ms.pop("TorchRec")
        speedups = {f"{name}, speed-up": baseline / item for name, item in ms.items()}
        rows.append({"tables": tables, "batch": batch_size, "replicas": replicas, "TorchRec ms": baseline, **speedups})
        rows[-1]["widest spread"] = max(timings.values(), key=lambda timing: timing.spread or 0).spread_text
    if dist.get_rank() == 0:
        print_versions()
        print(tabulate(rows, "keys", floatfmt=".2f"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
