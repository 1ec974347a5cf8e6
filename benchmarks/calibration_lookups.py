"""Calibrated lookup times against real ones, and the slowest rank of our plans against TorchRec's.

    shardwright calibrate --out machine.json
    python benchmarks/calibration_lookups.py machine.json

Models are drawn afresh, and their ranks are built from the model and the plan and fed whole global batches, so the
timings share neither shapes nor traffic with calibration. Both planners get the same profiled constraints.
"""

from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from tabulate import tabulate
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator

from shardwright.kernels.timing.timers import STEPS, time_lookups
from shardwright.planner import Planner, profile_traffic
from shardwright.planner.calibration.hardware_profile import HardwareProfile
from shardwright.planner.files.profiles import load_profile
from shardwright.planner.traffic.synthetic import sample_zipf_ranks, scatter_ranks
from shardwright.sharders import default_sharders
from support.harness import Timing, create_parser, print_versions, run_interleaved, suppress_warnings
from support.rank_lookups import RankLookups

OPTIMIZERS = (EmbOptimType.EXACT_ROWWISE_ADAGRAD, EmbOptimType.EXACT_SGD, EmbOptimType.EXACT_ADAGRAD)


class Case:
    """A random model of mixed tables, with its traffic."""

    def __init__(self, seed: int, tables: int, world: int, batch_size: int, max_weights: float, dtype=DataType.FP32):
        self.random = random = np.random.default_rng(1000 + seed)
        self.world = world
        self.batch_size = batch_size
        self.fused_params = {"optimizer": OPTIMIZERS[seed % 3]}
        self.names = [f"t{index}" for index in range(tables)]
        dims = random.choice([8, 16, 24, 32, 64, 80, 128, 160, 256], tables).tolist()
        self.rows = [int(min(10 ** random.uniform(2.5, 7), max_weights / dim)) for dim in dims]
        self.pooling = np.where(random.random(tables) < 0.4, 1, 10 ** random.uniform(0, 1.7, tables))
        self.skews = random.uniform(0.4, 1.3, tables)
        configs = [EmbeddingBagConfig(*shape, name, dtype, [name]) for *shape, name in zip(self.rows, dims, self.names)]
        self.model = torch.nn.Sequential(EmbeddingBagCollection(configs, device=torch.device("meta")))
        self.topology = Topology(world, "cpu", local_world_size=world)
        self.constraints = profile_traffic(self.model, islice(self.draw_batches(world * batch_size), 4))

    def draw_batches(self, size: int):
        while True:
            lengths = [np.ones(size, int) if mean == 1 else self.random.poisson(mean, size) for mean in self.pooling]
            ids = [
                scatter_ranks(sample_zipf_ranks(self.random, rows, skew, item.sum()), rows)
                for rows, skew, item in zip(self.rows, self.skews, lengths)
            ]
            yield KeyedJaggedTensor(
                self.names, torch.tensor(np.concatenate(ids)), lengths=torch.tensor(np.concatenate(lengths))
            )

    def plan_with_shardwright(self, hardware):
        sharders = default_sharders(self.fused_params)
        planner = Planner(self.topology, self.batch_size, constraints=self.constraints, hardware=hardware, quiet=True)
        return planner.plan(self.model, sharders), sharders, planner

    def plan_with_torchrec(self, sharding_types=None):
        sharders = [EmbeddingBagCollectionSharder(fused_params=self.fused_params)]
        constraints = {name: replace(item, sharding_types=sharding_types) for name, item in self.constraints.items()}
        planner = EmbeddingShardingPlanner(self.topology, self.batch_size, constraints=constraints)
        return planner.plan(self.model, sharders), sharders

    def time_rank(self, plan, sharders, rank: int, batches) -> float:
        lookups = RankLookups(self.model, plan, sharders, rank, "cpu")
        return sum(time_lookups(lookups.tbes, map(lookups.create_inputs, batches), torch.device("cpu")))


def estimate_with_torchrec(case: Case) -> float:
    enumerator = EmbeddingEnumerator(case.topology, case.batch_size, case.constraints)
    options = enumerator.enumerate(case.model, [EmbeddingBagCollectionSharder(fused_params=case.fused_params)])
    chosen = [option for option in options if (option.sharding_type, option.compute_kernel) == ("table_wise", "fused")]
    return sum(option.shards[0].perf.fwd_compute + option.shards[0].perf.bwd_compute for option in chosen)


def report_accuracy(hardware, count: int) -> None:
    rows = []
    for seed in range(count):
        dtype = DataType.FP16 if seed % 4 == 3 else DataType.FP32
        case = Case(seed, 1 + seed % 5, 1, (700, 1500, 3000, 6000)[seed // 4 % 4], 3e7, dtype)
        plan, sharders, planner = case.plan_with_shardwright(hardware)
        ms = planner.report.as_dict()["ranks"][0]["ms"]
        measured = case.time_rank(plan, sharders, 0, islice(case.draw_batches(case.batch_size), STEPS))
        rows.append((measured, ms["lookup"] + ms["backward"], estimate_with_torchrec(case)))
    measured, shardwright_ms, torchrec_ms = np.array(rows).T
    scale = min(measured / torchrec_ms, key=lambda scale: np.median(np.abs(torchrec_ms * scale / measured - 1)))
    errors = {
        "Shardwright, calibrated": shardwright_ms / measured,
        f"TorchRec x {scale:.1f}": torchrec_ms * scale / measured,
    }
    table = [(name, *(f"{e:.1%}" for e in np.quantile(np.abs(item - 1), [0.5, 0.9]))) for name, item in errors.items()]
    print(
        f"Error on {count} unseen TBEs (goal: 10% and 25%). Predicted / measured: "
        f"{np.median(shardwright_ms / measured):.2f}"
    )
    print(tabulate(table, ("estimator", "median", "90th percentile")), end="\n\n", flush=True)


def report_slowest_rank(hardware, count: int, rounds: int = 3) -> None:
    """The slowest of 8 ranks is often just the most disturbed, so each counts at its best of a few rounds."""
    rows = []
    for seed in range(count):
        case = Case(500 + seed, (12, 20, 32, 48)[seed % 4], 8, 512, 1.5e7)
        batches = list(islice(case.draw_batches(case.world * case.batch_size), STEPS))
        plans = {"theirs": case.plan_with_torchrec(), "ours": case.plan_with_shardwright(hardware)[:2]}
        timers = {name: partial(case.time_rank, *plan, batches=batches) for name, plan in plans.items()}
        times = run_interleaved(timers, [*range(case.world)] * rounds, warm_up=0)
        by_round = [np.reshape(times[name], (rounds, case.world)) for name in plans]
        torchrec_ms, shardwright_ms = (item.min(0).max() for item in by_round)
        spreads = (Timing(item.max(1)).spread_text for item in by_round)
        rows.append(
            (len(case.names), case.fused_params["optimizer"].value, torchrec_ms, *spreads, torchrec_ms / shardwright_ms)
        )
    ratios = np.array([row[-1] for row in rows])
    print("The slowest of 8 ranks' lookups")
    print(
        tabulate(rows, ("tables", "optimizer", "TorchRec ms", "its spread", "our spread", "speed-up"), floatfmt=".2f")
    )
    print(f"Geometric mean {np.exp(np.log(ratios).mean()):.2f} (goal 1.25); least {ratios.min():.2f}")


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("profile", help="from shardwright calibrate")
    parser.add_argument("--shapes", type=int, default=60)
    parser.add_argument("--models", type=int, default=8)
    arguments = parser.parse_args()
    suppress_warnings()
    print_versions()
    profile = load_profile(HardwareProfile, arguments.profile)
    torch.set_num_threads(profile.threads)
    if arguments.shapes:
        report_accuracy(profile.hardware, arguments.shapes)
    if arguments.models:
        report_slowest_rank(profile.hardware, arguments.models)
