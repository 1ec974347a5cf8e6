"""Predicted against measured peak memory of a training step, on CPU.

python benchmarks/dense_memory.py remat      three kinds of tower in each remat mode; the goal is 5%
python benchmarks/dense_memory.py parallel   FSDP, tensor parallelism and pipelines, on 4 ranks
"""

import torch
import torch.distributed as dist
from torch.profiler import profile

from shardwright.planner.dense import REMAT_PRESETS
from support.dense_towers import Cross, Hstu, Tower, Transformer, create_inputs, measure_peak_bytes, plan_tower
from support.harness import create_parser, print_versions
from support.ranks import run_benchmark

TOWERS = {"HSTU": (Hstu, (8, 256, 96)), "transformer": (Transformer, (24, 96, 128)), "DCN": (Cross, (4096, 192))}
PAIRS = {"strategy": "fsdp", "tensor_parallel": 2, "tensor_parallel_pairs": [["up", "down"]]}
PARALLEL = {
    "fsdp": {"sharding": "fsdp"},
    "fsdp, checkpoint": {"sharding": "fsdp", "remat": "checkpoint"},
    "fsdp_tp": {"sharding": PAIRS},
    "4 stages": {"pipeline_stages": 4},
    "2 x 2 virtual stages, checkpoint": {"pipeline_stages": 2, "virtual_stages": 2, "remat": "checkpoint"},
    "2 stages, fsdp_tp": {"pipeline_stages": 2, "sharding": PAIRS},
}


def measure_peaks(tower, batch, options):
    """Predicted and measured bytes. Measured is what lasts between steps, plus the peak in the profiler."""
    torch.compiler.reset()
    model, plan = plan_tower(tower, batch, **options)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(*batch).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        batch[0].grad = None

    # DDP replaces its buckets in the third step, and the profiler would miss the old ones being freed.
    for _ in range(3):
        step()
    state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    lasting = [*model.parameters(), *(weight.grad for weight in model.parameters()), *state]
    if plan.setup.config.scheduled:
        # A schedule makes its gradients anew in each step.
        lasting = [*model.parameters(), *state]
        optimizer.zero_grad()
    resting = sum(getattr(tensor, "_local_tensor", tensor).nbytes for tensor in lasting)
    with profile(profile_memory=True) as profiler:
        step()
    return plan.get_budget(dist.get_rank()).hbm, resting + measure_peak_bytes(profiler)


def remat():
    return {
        f"{name}, {mode}": measure_peaks(Tower(layer, shape[-1], 12), create_inputs(*shape), {"remat": mode})
        for name, (layer, shape) in TOWERS.items()
        for mode in REMAT_PRESETS
    }


def parallel():
    return {
        name: measure_peaks(Tower(Transformer, 128, 8), create_inputs(8, 96, 128), options)
        for name, options in PARALLEL.items()
    }


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("part", choices=["remat", "parallel"])
    part = parser.parse_args().part
    print_versions()
    ranks = run_benchmark(remat, world=1) if part == "remat" else run_benchmark(parallel, world=4)
    print(f"{'':34}{'predicted MiB':>14}{'measured MiB':>14}{'error':>8}   (first and last rank)")
    for case in ranks[0]:
        for predicted, measured in dict.fromkeys([ranks[0][case], ranks[-1][case]]):
            print(f"{case:34}{predicted / 2**20:14.1f}{measured / 2**20:14.1f}{predicted / measured - 1:+8.1%}")
