"""Bytes fetched from the host per step by our plan and TorchRec's, in the same true HBM.

    python benchmarks/traffic_fetches.py

Both planners get the same profiled constraints. TorchRec plans first. Each of our ranks then gets the HBM that its
fullest rank really allocates, which is the device that its plan needs; and in a stricter run, that of its average rank.
Caches are simulated on traffic that the profiler did not see. A table on the host
without a cache counts as fetching each distinct row of a batch once, which is the least that it could.
"""

from itertools import islice

import numpy as np
import torch
from tabulate import tabulate
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.proposers import EmbeddingOffloadScaleupProposer
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation

from shardwright.planner import Planner, profile_traffic
from shardwright.planner.traffic.synthetic import generate_steady_batches
from shardwright.sharders import default_sharders
from support.harness import create_parser, print_versions, suppress_warnings
from support.traffic import generate_bursty_batches, generate_drifting_batches

TABLES = 12
WORLD = 4
BATCH_SIZE = 256
PROFILED_STEPS = 200
REPLAYED_STEPS = 512
HBM_SHARES = (0.3, 0.45, 0.6)  # of the weights


class Case:
    def __init__(self, seed: int) -> None:
        random = np.random.default_rng(seed)
        self.names = [f"t{index}" for index in range(TABLES)]
        self.rows = (10 ** random.uniform(4.3, 5.6, TABLES)).astype(int).tolist()
        dims = random.choice([32, 64, 128], TABLES).tolist()
        self.pooling = random.choice([1, 2, 4, 8], TABLES).tolist()
        self.skews = random.uniform(0.5, 1.3, TABLES)
        configs = [
            EmbeddingBagConfig(*shape, name, feature_names=[name]) for *shape, name in zip(self.rows, dims, self.names)
        ]
        self.model = torch.nn.Sequential(EmbeddingBagCollection(configs, device=torch.device("meta")))
        self.weight_bytes = 4 * int(np.dot(self.rows, dims))
        self.constraints = self.profile()

    def profile(self):
        return profile_traffic(self.model, self.generate_batches(0, PROFILED_STEPS))

    def generate_batches(self, seed: int, steps: int):
        size = WORLD * BATCH_SIZE
        kinds = (
            generate_steady_batches,
            generate_steady_batches,
            generate_drifting_batches,
            generate_bursty_batches,
        ) * TABLES
        tables = enumerate(zip(kinds, self.rows, self.skews, self.pooling))
        streams = [kind(rows, skew, size * pooling, 100 * seed + 2 * n) for n, (kind, rows, skew, pooling) in tables]
        lengths = torch.tensor(self.pooling).repeat_interleave(size)
        for ids in islice(zip(*streams), steps):
            yield KeyedJaggedTensor(self.names, torch.tensor(np.concatenate(ids)), lengths=lengths)

    def get_planner_arguments(self, hbm: float) -> dict:
        return {
            "topology": Topology(WORLD, "cuda", hbm_cap=int(hbm), local_world_size=WORLD),
            "batch_size": BATCH_SIZE,
            "constraints": self.constraints,
            "storage_reservation": FixedPercentageStorageReservation(0),
        }

    def simulate_plan(self, plan, sharders) -> tuple[float, list[int]]:
        """Bytes fetched per step, and each rank's HBM."""
        report = (
            Planner(**self.get_planner_arguments(2**40))
            .evaluate(self.model, sharders, plan, self.generate_batches(1, REPLAYED_STEPS))
            .as_dict()
        )
        fetched = sum(table["simulated"]["fetched_bytes"] for table in report["cached_tables"])
        for table in report["tables"]:
            if table["kernel"] == "fused_uvm":
                fetched += self.constraints[table["name"]].cache_params.stats.expected_lookups * table["dim"] * 4
        return fetched, [rank["hbm_bytes"] for rank in report["ranks"]]


def compare(case: Case, share: float, scale_up: bool) -> list[float]:
    sharders = [EmbeddingBagCollectionSharder()]
    arguments = case.get_planner_arguments(share * case.weight_bytes / WORLD)
    if scale_up:  # It grows caches from a least size, and only those that have one.
        arguments["constraints"] = case.profile()
        for constraint in arguments["constraints"].values():
            constraint.compute_kernels = ["fused", "fused_uvm_caching"]
            constraint.cache_params.load_factor = 0.05
        arguments["proposer"] = EmbeddingOffloadScaleupProposer()
    baseline_bytes, hbm = case.simulate_plan(EmbeddingShardingPlanner(**arguments).plan(case.model, sharders), sharders)
    sharders = default_sharders()
    ratios = []
    for budget in (max(hbm), np.mean(hbm)):
        plan = Planner(**case.get_planner_arguments(budget), quiet=True).plan(case.model, sharders)
        actual_bytes, our_hbm = case.simulate_plan(plan, sharders)
        assert max(our_hbm) <= budget
        ratios.append(actual_bytes / baseline_bytes)
    return [max(hbm) * WORLD / case.weight_bytes, baseline_bytes / 1e3, *ratios]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--models", type=int, default=24)
    cases = [Case(seed) for seed in range(parser.parse_args().models)]
    print_versions()
    for proposer in ("default", "scale-up"):
        rows = []
        for number, case in enumerate(cases):
            share = HBM_SHARES[number % len(HBM_SHARES)]
            rows.append((number, share, *compare(case, share, proposer == "scale-up")))
        headings = ("model", "HBM / weights", "really needed", "TorchRec kB", "ours, same device", "ours, same total")
        print(tabulate(rows, headings, floatfmt=".2f"))
        # A model that we fit wholly in HBM would make the geometric mean 0, so it is left out.
        device, total = (np.exp(np.log(ratios[ratios > 0]).mean()) for ratios in np.array(rows)[:, -2:].T)
        print(f"Against TorchRec's {proposer} proposers (goal 0.5): {device:.2f} and {total:.2f}\n", flush=True)


if __name__ == "__main__":
    suppress_warnings()
    torch.set_num_threads(1)
    main()
