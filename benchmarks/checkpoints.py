"""Times `save_checkpoint` and `load_checkpoint` beside `dcp.save` and `dcp.load` under TorchRec's sharders.

The goals: saving, and loading on the same layout, take no longer than under TorchRec, and loading on another layout at
most twice as long as TorchRec's loading on the same one. Files are synced to disk, and read from the page cache.
`memory` gives the largest rise in a rank's resident memory instead.
"""

import os
import tempfile
from functools import partial
from pathlib import Path

from support.harness import (
    create_parser,
    max_over_ranks,
    peak_resident_mib,
    print_versions,
    resident_mib,
    restart_peak,
    time_interleaved,
)

# For each model: TorchRec's layout, ours, and the other layouts that we load from.
MODELS = {
    "tables": ("table_wise", "row_exchange", ["table_wise", "column_wise"]),
    "zch": ("row_wise", "row_wise", ["table_wise"]),
}
TABLES = {"tables": 26, "zch": 4}
DIM = 64


def compute_row_counts(kind, largest):
    """Ordinary tables fall evenly on a log scale, from `largest` rows to 100."""
    count = TABLES[kind]
    shrink = 1 if kind == "zch" else (100 / largest) ** (1 / (count - 1))
    return {f"t{index}": int(largest * shrink**index) for index in range(count)}


def build(kind, rows, layout, baseline=False, embedding_dim=DIM):
    import torch
    import torch.distributed as dist
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan
    from torchrec.modules import mc_modules as mc
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

    from shardwright.sharders import default_sharders

    meta, world_size = torch.device("meta"), dist.get_world_size()
    configs = [EmbeddingBagConfig(count, embedding_dim, name, feature_names=[name]) for name, count in rows.items()]
    sparse, params = EmbeddingBagCollection(configs, device=meta), {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
    baseline_sharder = EmbeddingBagCollectionSharder
    if kind == "zch":
        modules = {name: mc.MCHManagedCollisionModule(n, meta, mc.LFU_EvictionPolicy(), 1) for name, n in rows.items()}
        sparse = ManagedCollisionEmbeddingBagCollection(sparse, mc.ManagedCollisionCollection(modules, configs))
        baseline_sharder = ManagedCollisionEmbeddingBagCollectionSharder
        params = {"optimizer": EmbOptimType.EXACT_ADAGRAD}  # TorchRec cannot evict under the row-wise one on CPU.
    sharders = [baseline_sharder(fused_params=params)] if baseline else default_sharders(params)
    placements = {
        name: {
            "table_wise": sharding_plan.table_wise((index + 1) // 2 % world_size),
            "column_wise": sharding_plan.column_wise(list(range(world_size))),
        }.get(layout, sharding_plan.row_wise())
        for index, name in enumerate(rows)
    }
    sharder = next(each for each in sharders if each.module_type is type(sparse))
    plan = sharding_plan.construct_module_sharding_plan(sparse, placements, sharder, world_size, world_size, "cpu")
    for table in plan.values():
        table.sharding_type, table.compute_kernel = layout, "fused"
    model = DistributedModelParallel(
        torch.nn.Sequential(sparse), device=torch.device("cpu"), plan=ShardingPlan({"0": plan}), sharders=sharders
    )
    if kind == "zch":  # Admit ids to 90% of the slots.
        count = len(rows) * (max(rows.values()) * 9 // 10 // world_size)
        ids = torch.randint(2**63 - 1, (count,), generator=torch.Generator().manual_seed(dist.get_rank()))
        lengths = torch.full((len(rows),), count // len(rows), dtype=torch.int32)
        with torch.no_grad():
            model(KeyedJaggedTensor(list(rows), ids, lengths=lengths))[0].wait()
    return model


def get_state(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def save_with_torchrec(directory, model):
    import torch.distributed.checkpoint as dcp

    dcp.save(get_state(model), checkpoint_id=directory)


def load_with_torchrec(directory, model):
    import torch.distributed.checkpoint as dcp

    dcp.load(state := get_state(model), checkpoint_id=directory)
    model.load_state_dict(state["model"])
    model.fused_optimizer.load_state_dict(state["optimizer"])


def create_calls(directory, kind, largest):
    """Saves and loads, each by name. TorchRec's come first."""
    from shardwright.sharders import load_checkpoint, save_checkpoint

    (baseline_layout, layout, others), rows = MODELS[kind], compute_row_counts(kind, largest)
    for other in others:
        model = build(kind, rows, other)
        save_checkpoint(directory / other, model, model.fused_optimizer)
        del model
    baseline, model = build(kind, rows, baseline_layout, baseline=True), build(kind, rows, layout)
    ours = model, model.fused_optimizer
    saves = {
        f"save, TorchRec's {baseline_layout}": partial(save_with_torchrec, directory / "stock", baseline),
        f"save, {layout}": partial(save_checkpoint, directory / "ours", *ours),
    }
    loads = {
        f"load, TorchRec's {baseline_layout}": partial(load_with_torchrec, directory / "stock", baseline),
        f"load, {layout}": partial(load_checkpoint, directory / "ours", *ours),
        **{f"load, {layout} from {other}": partial(load_checkpoint, directory / other, *ours) for other in others},
    }
    return saves, loads


def measure_times(directory, kind, largest, rounds):
    results = []
    for calls in create_calls(directory, kind, largest):
        timings = time_interleaved(
            {name: lambda _, call=call: call() for name, call in calls.items()}, range(rounds + 1)
        )
        baseline = next(iter(timings.values()))
        for name, timing in timings.items():
            ratio, goal = timing.median / baseline.median, 2 if " from " in name else 1
            verdict = "" if timing is baseline else f"at most {goal}: {'met' if ratio <= goal else 'NOT MET'}"
            results.append((kind, name, str(timing), ratio, verdict))
    return results


def measure_memory(directory, kind, largest, _rounds):
    results = []
    for calls in create_calls(directory, kind, largest):
        for name, call in calls.items():
            restart_peak()
            before = resident_mib()
            call()
            results.append((kind, name, max_over_ranks(peak_resident_mib() - before)))
    return results


def main():
    parser = create_parser(__doc__)
    parser.add_argument("suite", nargs="?", default="times", choices=["times", "memory"])
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--rows", type=int, default=2_000_000, help="of the largest ordinary table")
    parser.add_argument("--slots", type=int, default=300_000, help="of each ZCH table")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    args = parser.parse_args()
    if args.suite == "memory":
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # Or memory that was freed earlier would hide a rise.

    from tabulate import tabulate

    from support.ranks import run_benchmark

    print_versions()
    suite, results = {"times": measure_times, "memory": measure_memory}[args.suite], []
    for kind in args.models:
        with tempfile.TemporaryDirectory(dir=args.folder) as directory:
            largest = args.slots if kind == "zch" else args.rows
            results += run_benchmark(suite, Path(directory), kind, largest, args.rounds, world=args.ranks)[0]
    columns = ("median ms (spread)", "over TorchRec's", "goal") if suite is measure_times else ("extra MiB",)
    print(tabulate(results, ("model", "", *columns), floatfmt=".2f" if suite is measure_times else ".0f"))


if __name__ == "__main__":
    main()
