"""What the dense options gain, each against the same tower without it, on CPU.

python benchmarks/dense_speed.py scan        compile time of 32 layers; the goal is 4x
python benchmarks/dense_speed.py coalesce    step time of 128 tiny layers under FSDP; the goal is 5x
python benchmarks/dense_speed.py partition   bytes sent between stages; the goal is 1 / tensor_parallel
"""

import itertools
import os
import tempfile
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from support.dense_towers import Hstu, Tower, Transformer, create_inputs, plan_tower
from support.harness import (
    Timing,
    comparison,
    create_parser,
    print_versions,
    run_interleaved,
    time_interleaved,
    wall_ms,
)
from support.ranks import run_benchmark


def run_passes(model, batch):
    model(*batch).backward()


def time_first_step(scanned, cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    # Inductor's start-up (imports, probing the C++ compiler, building its headers) is the same for any model.
    run_passes(torch.compile(lambda x: x.sin().sum()), [torch.randn(64, requires_grad=True)])
    batch = create_inputs(4, 32, 64)
    tower = Tower(Hstu, 64, 32)
    remat = {"scan_layers": "auto"} if scanned else "for_loop"
    model, _ = plan_tower(tower, batch, remat=remat)
    if not scanned:
        tower.compile()
    return wall_ms(run_passes, model, batch)


def scan():
    def compile_ms(scanned, _):
        with tempfile.TemporaryDirectory() as cache:
            return run_benchmark(time_first_step, scanned, cache, world=1)[0]

    times = run_interleaved(
        {"for-loop": partial(compile_ms, False), "scan": partial(compile_ms, True)}, range(1), warm_up=0
    )
    print("32 HSTU layers, empty cache")
    print(comparison({name: Timing(durations) for name, durations in times.items()}, "for-loop"))


class Tiny(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(width, width) for _ in range(16))

    def forward(self, x):
        for linear in self.linears:
            x = x + linear(x).tanh()
        return x


def time_fsdp_steps():
    """Timings by the number of FSDP units, the most first."""
    implementations = {}
    for threshold in 0, 993:
        batch = create_inputs(64, 32)
        tower = Tower(Tiny, 32, 8)
        # A wide head keeps the root above the threshold, so that the blocks are chosen.
        tower.head = nn.Sequential(nn.Linear(32, 4096), nn.AdaptiveAvgPool1d(1))
        model, plan = plan_tower(tower, batch, sharding="fsdp", module_granularity_threshold=threshold)
        implementations[len(plan.units)] = lambda _, model=model, batch=batch: run_passes(model, batch)
    return time_interleaved(implementations, range(12), warm_up=2)


def coalesce():
    timings = run_benchmark(time_fsdp_steps, world=2)[0]
    print("2 ranks, by the number of units")
    print(comparison(timings, max(timings)))
    (many, slow), (few, fast) = run_benchmark(time_fsdp_steps, world=1)[0].items()
    print(
        f"1 rank, so no traffic: {(slow.median - fast.median) / (many - few) / 2 * 1e3:.0f} us for each unit and pass"
    )


def count_sent_bytes(tensor_parallel):
    sent = {}
    for pipe, grad in itertools.product((False, True), repeat=2):
        batch = create_inputs(4, 128, 64)
        sharding = {"tensor_parallel": tensor_parallel}
        options = {"pipeline_stages": 2, "pipe_partitioned": pipe, "grad_partitioned": grad}
        model, plan = plan_tower(Tower(Transformer, 64, 2), batch, sharding=sharding, **options)
        with mock.patch.object(dist, "isend", wraps=dist.isend) as isend:
            run_passes(model, batch)
        counted = sum(call.args[0].nbytes for call in isend.call_args_list)
        sent[pipe, grad] = counted, plan.get_budget(dist.get_rank()).sent_bytes
    return sent


def partition():
    for tensor_parallel in 2, 4:
        ranks = run_benchmark(count_sent_bytes, tensor_parallel, world=2 * tensor_parallel)
        for pipe, grad in ranks[0]:
            line = f"tensor_parallel={tensor_parallel} pipe={pipe!s:5} grad={grad!s:5}"
            for name, rank in ("activations", ranks[0]), ("gradients", ranks[-1]):
                (counted, planned_bytes), (unpartitioned, _) = rank[pipe, grad], rank[False, False]
                line += f"  {name} {counted:>9,} B (planned {planned_bytes:>9,}), 1/{unpartitioned / counted:.2f}"
            print(line)


if __name__ == "__main__":
    parts = {"scan": scan, "coalesce": coalesce, "partition": partition}
    parser = create_parser(__doc__)
    parser.add_argument("part", choices=parts)
    part = parser.parse_args().part
    print_versions()
    parts[part]()
