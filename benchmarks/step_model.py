"""The cost model against real training steps on two CPU ranks.

    python benchmarks/step_model.py [--profile machine.json] [workload ...]

Each workload trains under the default plan, and under plans that force one sharding type on every table. A step is the
sharded collection's forward and backward pass under `TrainPipelineSparseDist`. No workload was used to fit the model.
Bytes are what all ranks wrote to gloo's sockets, so it needs Linux.
The goals are bytes within 10%, steps within 25%, and a default plan within 5% of the best forced one.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from tabulate import tabulate
from torchrec.distributed.planner import Topology

from shardwright.kernels.timing.steps import EmbeddingOnlyModel, PipelinedStep
from shardwright.planner import Planner, profile_traffic
from shardwright.planner.costs.sent import count_sent_bytes
from shardwright.planner.files.plan_file import read_plan
from shardwright.planner.traffic.synthetic import sample_zipf_ranks, scatter_ranks
from shardwright.sharders import default_sharders
from support.harness import create_parser, print_versions, time_interleaved
from support.ranks import run_benchmark

WORLD, STEPS = 2, 4  # steps in a timed round
FORCED = ("table_wise", "row_wise", "row_exchange")
OPTIMIZER = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.01}


@dataclass(frozen=True)
class StepWorkload:
    batch_size: int
    tables: list[tuple[int, int, float, int]]  # rows, width, Zipf exponent, pooling factor
    sequence: bool = False
    sorted_ids: bool = False  # numbered by popularity

    def create_model(self) -> EmbeddingOnlyModel:
        config = torchrec.EmbeddingConfig if self.sequence else torchrec.EmbeddingBagConfig
        collection = torchrec.EmbeddingCollection if self.sequence else torchrec.EmbeddingBagCollection
        tables = [config(*table[:2], f"t{at}", feature_names=[f"t{at}"]) for at, table in enumerate(self.tables)]
        return EmbeddingOnlyModel([collection(tables, device=torch.device("meta"))])

    def draw_batches(self, count: int, seed: int) -> list[torchrec.KeyedJaggedTensor]:
        random = np.random.default_rng(seed)
        keys = [f"t{at}" for at in range(len(self.tables))]
        lengths = torch.tensor([table[3] for table in self.tables], dtype=torch.int32).repeat_interleave(
            self.batch_size
        )

        def draw_ids(rows, _width, exponent, pooling):
            ranks = sample_zipf_ranks(random, rows, exponent, self.batch_size * pooling)
            return ranks if self.sorted_ids else scatter_ranks(ranks, rows)

        values = (torch.from_numpy(np.concatenate([draw_ids(*table) for table in self.tables])) for _ in range(count))
        return [torchrec.KeyedJaggedTensor(keys, item, lengths=lengths) for item in values]


def draw_tables(seed, count, max_rows=2e5, widths=(64,), exponents=(0.8, 1.4), poolings=(1, 1, 1, 2, 5)):
    random = np.random.default_rng(seed)
    rows = np.exp(random.uniform(np.log(20), np.log(max_rows), count)).astype(int)
    columns = rows, random.choice(widths, count), random.uniform(*exponents, count), random.choice(poolings, count)
    return list(zip(*(column.tolist() for column in columns)))


WORKLOADS = {
    "many-tables": StepWorkload(512, draw_tables(1, 120, 5e4, (32,))),
    "mixed-widths": StepWorkload(2048, draw_tables(2, 20, widths=(8, 16, 48, 96, 192))),
    "sorted-ids": StepWorkload(2048, draw_tables(3, 12, 5e5, (96,)), sorted_ids=True),
    "small-batch": StepWorkload(64, draw_tables(4, 16)),
    "uniform-ids": StepWorkload(1024, [(100_000, 32, 0.0, pooling) for pooling in (1, 2, 3, 5, 8, 13)]),
    "long-bags": StepWorkload(1024, draw_tables(5, 10, 4e5, (48,), (0.5, 1.2), (1, 10, 40))),
    "sequences": StepWorkload(256, draw_tables(6, 5, 4e5, (64,), (0.7, 1.2), (20, 50)), sequence=True),
}


def read_written_bytes() -> int:
    return next(int(line.split()[1]) for line in Path("/proc/self/io").read_text().splitlines() if "wchar" in line)


def train(step: PipelinedStep, batches) -> None:
    for batch in batches:
        step(batch)


def compare(workload: StepWorkload, hardware: str | None, rounds: int) -> dict[str, dict]:
    """By plan, on each rank. A forced plan that is also the default one is run once."""
    profiled = profile_traffic(workload.create_model(), workload.draw_batches(16, seed=WORLD))
    batches = workload.draw_batches(2 * STEPS, seed=dist.get_rank())
    sharders = default_sharders(OPTIMIZER)
    results = {}
    trainers = {}
    for name in ("default", *FORCED):
        types = None if name == "default" else [name]
        model = workload.create_model()
        constraints = {table: replace(item, sharding_types=types) for table, item in profiled.items()}
        planner = Planner(
            Topology(WORLD, "cpu"), workload.batch_size, constraints=constraints, hardware=hardware, quiet=True
        )
        plan = planner.plan(model, sharders)
        with TemporaryDirectory() as directory:
            planner.save(model, sharders, plan, f"{directory}/plan.json")
            priced = read_plan(f"{directory}/plan.json").evaluate()
        results[name] = {
            "layout": tuple((placed.scheme.name, placed.ranks) for placed in priced.placements),
            "predicted_ms": priced.step_ms,
            "predicted_bytes": count_sent_bytes(priced.model.workload, priced.placements).sum(),
        }
        if results[name]["layout"] not in trainers:
            trainers[results[name]["layout"]] = partial(
                train, PipelinedStep(model, plan, sharders, torch.device("cpu"))
            )
    timings = time_interleaved(trainers, (batches[round_index % 2 :: 2] for round_index in range(rounds + 1)))
    for result in results.values():
        dist.barrier()
        before = read_written_bytes()
        trainers[result["layout"]](batches[:STEPS])
        dist.barrier()
        sent = torch.tensor((read_written_bytes() - before) / STEPS)
        dist.all_reduce(sent)
        result.update(bytes=sent.item(), ms=timings[result["layout"]].median / STEPS)
    return results


def report_rows(name: str, results: dict[str, dict]) -> list[dict]:
    best = min(results[forced]["ms"] for forced in FORCED)
    return [
        {
            "workload": name,
            "plan": plan,
            "exchanged": sum(scheme == "row_exchange" for scheme, _ in item["layout"]),
            "ms": f"{item['ms']:.1f}",
            "predicted": f"{item['predicted_ms'] / item['ms'] - 1:+.0%}",
            "MB": f"{item['bytes'] / 1e6:.2f}",
            "predicted ": f"{item['predicted_bytes'] / item['bytes'] - 1:+.0%}",
            "over best forced": f"{item['ms'] / best - 1:+.0%}",
        }
        for plan, item in results.items()
    ]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("workloads", nargs="*", choices=[[], *WORKLOADS])
    parser.add_argument("--profile", help="from shardwright calibrate on two ranks; the default is the cpu preset")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rows = []
    print_versions()
    for name in arguments.workloads or WORKLOADS:
        results = run_benchmark(compare, WORKLOADS[name], arguments.profile, arguments.rounds, world=WORLD)[0]
        rows += report_rows(name, results)
    print(tabulate(rows, "keys", disable_numparse=True, stralign="right"))


if __name__ == "__main__":
    main()
