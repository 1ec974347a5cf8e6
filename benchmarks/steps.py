"""Training steps on real CPU ranks, under TorchRec's planner and sharders and under Shardwright's defaults.

    python benchmarks/steps.py [workload ...]    # time and bytes of the embeddings' forward and backward pass
    python benchmarks/steps.py --ranks 8         # bytes are exact on any machine; times need a core for each rank
    python benchmarks/steps.py --dlrm            # a whole DLRM step, with its dense layers and their optimizer
    python benchmarks/steps.py --h100            # modelled only: both planners' plans on 8 and 64 H100s

Bytes are what the busiest rank wrote to gloo's sockets, so this needs Linux. "Error" is the largest difference between
the outputs of the two models after three steps from the same weights, as a share of the largest output.
"""

from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from tabulate import tabulate
from torchrec import KeyedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM
from torchrec.optim.optimizers import in_backward_optimizer_filter

from benchmarks.step_model import OPTIMIZER, STEPS, StepWorkload, read_written_bytes
from shardwright.planner import Planner, profile_traffic
from shardwright.planner.inputs.hardware import PRESETS
from shardwright.sharders import default_sharders
from support.harness import create_parser, max_over_ranks, print_versions, suppress_warnings, time_interleaved
from support.ranks import run_benchmark

# The heights of Criteo's Kaggle tables (facebookresearch/dlrm), capped at 200,000. Each Zipf exponent is fitted to the
# table's distinct ids in the first 1,999 samples of that set. The pooling factors are those of MLPerf's DLRM-DCNv2.
CRITEO = [
    *((1460, 1.87, 3), (583, 1.28, 2), (200_000, 1.03, 1), (200_000, 1.08, 2), (305, 2.42, 6), (24, 4.13, 1)),
    *((12_517, 0.88, 1), (633, 2.25, 1), (3, 9.46, 1), (93_145, 1.08, 7), (5683, 0.93, 3), (200_000, 1.04, 8)),
    *((3194, 0.92, 1), (27, 2.56, 6), (14_992, 1.05, 9), (200_000, 1.06, 5), (10, 3.32, 1), (5652, 1.16, 1)),
    *((2173, 1.48, 1), (4, 4.66, 12), (200_000, 1.05, 100), (18, 4.12, 27), (15, 3.07, 10), (200_000, 1.16, 3)),
    *((105, 2.32, 1), (142_572, 1.23, 1)),
]
HISTORIES = [(500_000, 128, 1.05, 100), (20_000, 128, 1.1, 100), (128, 128, 1.0, 100), (500_000, 128, 0.5, 1)]
WORKLOADS = {
    "criteo-128": StepWorkload(2048, [(rows, 128, skew, 1) for rows, skew, _ in CRITEO]),
    "criteo-16": StepWorkload(8192, [(rows, 16, skew, 1) for rows, skew, _ in CRITEO]),
    "histories": StepWorkload(256, HISTORIES, sequence=True),
    "criteo-multi-hot": StepWorkload(1024, [(rows, 64, skew, pooling) for rows, skew, pooling in CRITEO]),
    "uniform": StepWorkload(2048, [(200_000, 64, 0.0, pooling) for pooling in (1, 1, 1, 1, 4, 4, 20, 20)]),
}
TORCHREC, REPLICAS, SHARDWRIGHT, UNPROFILED = "TorchRec", "TorchRec, replicas", "Shardwright", "Shardwright, no profile"
SETTINGS = OPTIMIZER | {"eps": 1e-4}
DENSE_FEATURES = 13


def create_model(workload):
    """Takes a `KeyedJaggedTensor`, and returns the collection's awaitable."""
    return torch.nn.Sequential(*workload.create_model().collections)


def get_outputs(model, batch):
    """A pooled collection's output as one tensor, or a sequence collection's by feature."""
    output = model(batch).wait()
    return [output.values()] if isinstance(output, KeyedTensor) else [output[key].values() for key in batch.keys()]  # noqa: SIM118


def train_steps(model, gradients, batches):
    for batch in batches:
        torch.autograd.backward(get_outputs(model, batch), gradients)


def create_constraints(name, workload, model):
    if name == SHARDWRIGHT:
        return profile_traffic(model, workload.draw_batches(16, seed=10**6))
    constraints = {}
    for index, (rows, _, _, pooling) in enumerate(workload.tables):
        # TorchRec's replicas and column shards would train another model. Replicas by hand are the usual remedy for
        # small tables, and are timed here without their optimizer step.
        types = ["data_parallel"] if name == REPLICAS and is_small(rows, workload) else ["table_wise", "row_wise"]
        constraints[f"t{index}"] = ParameterConstraints(
            None if name == UNPROFILED else types, pooling_factors=[pooling]
        )
    return constraints


def is_small(rows, workload):
    return not workload.sequence and rows <= workload.batch_size // 2


def create_torchrec_sharders():
    return [EmbeddingBagCollectionSharder(SETTINGS), EmbeddingCollectionSharder(SETTINGS)]


def shard_model(name, workload, model):
    planner_type = EmbeddingShardingPlanner if name in (TORCHREC, REPLICAS) else partial(Planner, quiet=True)
    sharders = create_torchrec_sharders() if name in (TORCHREC, REPLICAS) else default_sharders(SETTINGS)
    constraints = create_constraints(name, workload, model)
    planner = planner_type(Topology(dist.get_world_size(), "cpu"), workload.batch_size, constraints=constraints)
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    return DistributedModelParallel(model, device=torch.device("cpu"), plan=plan, sharders=sharders)


def measure_error(models, batches):
    generator, outputs = torch.Generator().manual_seed(0), []
    sizes = {key: saved.size() for key, saved in models[0].state_dict().items()}
    weights = {key: torch.rand(size, generator=generator).sub_(0.5).div_(5) for key, size in sizes.items()}
    for model in models:
        model.load_state_dict(dict(weights))
        for batch in batches[:3]:
            sum(output.mul(3).sin().sum() for output in get_outputs_by_key(model, batch)).backward()
        outputs.append(torch.cat([output.detach().flatten() for output in get_outputs_by_key(model, batches[0])]))
    return max_over_ranks(float((outputs[0] - outputs[1]).abs().max() / outputs[0].abs().max()))


def get_outputs_by_key(model, batch):
    """TorchRec's order follows its plan."""
    output = model(batch).wait()
    return [part if torch.is_tensor(part := output[key]) else part.values() for key in batch.keys()]  # noqa: SIM118


def measure_trainers(trainers, batches, rounds):
    """By contender: its time for a round of steps, and its bytes in a step."""
    timings, results = time_interleaved(trainers, (batches[turn % 2 :: 2] for turn in range(rounds + 1))), {}
    for name, trainer in trainers.items():
        dist.barrier()
        before = read_written_bytes()
        trainer(batches[:STEPS])
        dist.barrier()
        results[name] = timings[name], max_over_ranks((read_written_bytes() - before) / STEPS)
    return results


def measure_embedding_steps(workload, rounds):
    has_small = any(is_small(rows, workload) for rows, *_ in workload.tables)
    names = [name for name in (TORCHREC, REPLICAS, SHARDWRIGHT, UNPROFILED) if has_small or name != REPLICAS]
    models = {name: shard_model(name, workload, create_model(workload)) for name in names}
    batches = workload.draw_batches(2 * STEPS, seed=dist.get_rank())
    error = measure_error([models[TORCHREC], models[SHARDWRIGHT]], batches)
    gradients = [torch.randn_like(output) for output in get_outputs(models[TORCHREC], batches[0])]
    return measure_trainers(
        {name: partial(train_steps, model, gradients) for name, model in models.items()}, batches, rounds
    ), error


def measure_dlrm_steps(workload, rounds):
    """With the layers of the DLRM paper's Kaggle model."""
    width, size = workload.tables[0][1], workload.batch_size
    dense, labels = torch.randn(size, DENSE_FEATURES), torch.randint(2, (size, 1)).float()

    def create_trainer(name):
        model = shard_model(
            name, workload, DLRM(create_model(workload)[0], DENSE_FEATURES, [512, 256, 64, width], [512, 256, 1])
        )
        optimizer = torch.optim.SGD(dict(in_backward_optimizer_filter(model.named_parameters())).values(), 0.01)

        def run_steps(batches):
            for batch in batches:
                torch.nn.functional.binary_cross_entropy_with_logits(model(dense, batch), labels).backward()
                optimizer.step()
                optimizer.zero_grad()

        return run_steps

    trainers = {name: create_trainer(name) for name in (TORCHREC, SHARDWRIGHT)}
    return measure_trainers(trainers, workload.draw_batches(2 * STEPS, seed=dist.get_rank()), rounds), None


def format_measured_rows(workload, results, error):
    stock_time, stock_bytes = results[TORCHREC]
    return [
        {
            "workload": workload,
            "plan": name,
            "ms a step": f"{timing.median / STEPS:.1f}",
            "spread": timing.spread_text,
            "faster": f"{timing.speedup_over(stock_time):.2f}x",
            "MB a step": f"{sent / 1e6:.2f}",
            "fewer bytes": f"{stock_bytes / max(sent, 1):.2f}x",
            "error": f"{error:.0e}" if name == SHARDWRIGHT and error is not None else "",
        }
        for name, (timing, sent) in results.items()
    ]


def format_modelled_row(name, workload, world):
    """TorchRec's planner may use every layout here, those that change training too."""
    model, gpu, sharders = create_model(workload), PRESETS["h100-80"], default_sharders(SETTINGS)
    speeds = {"hbm_mem_bw": gpu.memory_bandwidth, "intra_host_bw": gpu.intra_host_bandwidth}
    speeds = {key: value * 1e6 for key, value in (speeds | {"inter_host_bw": gpu.inter_host_bandwidth}).items()}
    topology = Topology(world, "cuda", gpu.hbm_bytes, local_world_size=8, **speeds)
    profiled = create_constraints(SHARDWRIGHT, workload, model)
    pooling = {table: replace(constraint, cache_params=None) for table, constraint in profiled.items()}
    stock = EmbeddingShardingPlanner(topology, workload.batch_size, constraints=pooling).plan(
        model, create_torchrec_sharders()
    )
    planner = Planner(topology, workload.batch_size, constraints=profiled, hardware=gpu.name, quiet=True)
    reports = (planner.evaluate(model, sharders, plan) for plan in (stock, planner.plan(model, sharders)))
    baseline_ms, step_ms = (report.as_dict()["summary"]["step_ms"] for report in reports)
    return {
        "workload": name,
        "H100s": world,
        TORCHREC: f"{baseline_ms:.3f}",
        SHARDWRIGHT: f"{step_ms:.3f}",
        "faster": f"{baseline_ms / step_ms:.2f}x",
    }


def main():
    parser = create_parser(__doc__)
    parser.add_argument("workloads", nargs="*", choices=[[], *WORKLOADS])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--dlrm", action="store_true")
    modes.add_argument("--h100", action="store_true")
    options, rows = parser.parse_args(), []
    suppress_warnings()
    print_versions()
    for name in options.workloads or (name for name, spec in WORKLOADS.items() if not (options.dlrm and spec.sequence)):
        if options.dlrm and WORKLOADS[name].sequence:
            parser.error(f"DLRM takes pooled tables, which {name} does not have")
        if options.h100:
            rows += [format_modelled_row(name, WORKLOADS[name], world) for world in (8, 64)]
            continue
        steps = measure_dlrm_steps if options.dlrm else measure_embedding_steps
        rows += format_measured_rows(
            name, *run_benchmark(steps, WORKLOADS[name], options.rounds, world=options.ranks)[0]
        )
    print("Modelled milliseconds" if options.h100 else f"Measured on {options.ranks} ranks")
    print(tabulate(rows, "keys", disable_numparse=True, stralign="right"))


if __name__ == "__main__":
    main()
