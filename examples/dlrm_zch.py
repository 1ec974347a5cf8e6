"""Plan MLPerf's DLRM-DCNv2 for GPUs too small to hold it, then train a scaled-down copy with ZCH.

torchrun --standalone --nproc-per-node 2 examples/dlrm_zch.py
torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint HOST:29400 examples/dlrm_zch.py
"""

import argparse

from shardwright.planner import Planner
from shardwright.sharders import default_sharders

# isort: split
import torch
import torch.distributed as dist
from common import META, fit, lfu_remappers, raw_ids, torchrun_job
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.modules.crossnet import LowRankCrossNet
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim.optimizers import in_backward_optimizer_filter

# Rows and ids per sample, from torchrec_dlrm/README.MD in facebookresearch/dlrm (Criteo 1TB, capped at 40M rows).
# fmt: off
ROWS = [
    40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10,
    2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36,
]
POOLING = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
# fmt: on
NAMES = [f"cat_{index}" for index in range(len(ROWS))]
MANAGED = [name for name, rows in zip(NAMES, ROWS) if rows == max(ROWS)]
CONSTRAINTS = {name: ParameterConstraints(pooling_factors=[ids]) for name, ids in zip(NAMES, POOLING)}


class Dlrm(nn.Module):
    def __init__(self, most_rows: int, dim: int) -> None:
        super().__init__()
        tables = [
            EmbeddingBagConfig(name=name, num_embeddings=min(rows, most_rows), embedding_dim=dim, feature_names=[name])
            for name, rows in zip(NAMES, ROWS)
        ]
        managed = [table for table in tables if table.name in MANAGED]
        self.plain = EmbeddingBagCollection([table for table in tables if table.name not in MANAGED], device=META)
        self.managed = ManagedCollisionEmbeddingBagCollection(
            EmbeddingBagCollection(managed, device=META), lfu_remappers(managed, eviction_interval=5)
        )
        self.top = nn.Sequential(LowRankCrossNet(len(tables) * dim, 2, dim), nn.Linear(len(tables) * dim, 1))

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        plain, (managed, _) = self.plain(features), self.managed(features)
        pooled = {**plain.to_dict(), **managed.to_dict()}  # by name, as the order of keys depends on the plan
        return self.top(torch.cat([pooled[name] / ids for name, ids in zip(NAMES, POOLING)], 1)).squeeze(1)


def synthetic_batch(size: int, most_rows: int, generator: torch.Generator) -> tuple[KeyedJaggedTensor, torch.Tensor]:
    """Skewed ids, raw 62-bit ones for the ZCH tables, and clicks that depend on tables of both kinds."""
    values, logits = [], torch.zeros(size)
    for name, rows, ids in zip(NAMES, ROWS, POOLING):
        vocabulary = 4 * most_rows if name in MANAGED else min(rows, most_rows)
        drawn = (vocabulary ** torch.rand(size, ids, generator=generator)).long() - 1
        logits += (drawn % 2 * 2.0 - 1).mean(1)
        values.append((raw_ids(drawn) if name in MANAGED else drawn).flatten())
    lengths = torch.tensor(POOLING).repeat_interleave(size)
    return KeyedJaggedTensor(NAMES, torch.cat(values), lengths=lengths), (logits > logits.median()).float()


def plan_full_size() -> None:
    print("\n1. The full model on four A100s with 40 GB: planned, not run.\n")
    topology = Topology(world_size=4, compute_device="cuda", hbm_cap=39 * 2**30, created_by_factory=True)
    sharders = default_sharders({"optimizer": EmbOptimType.EXACT_ADAGRAD, "cache_load_factor": 0.1})
    Planner(topology, 16_384, constraints=CONSTRAINTS, hardware="a100-40").plan(Dlrm(max(ROWS), 128), sharders)
    print("\n2. A scaled-down copy on this job's ranks: planned and trained.\n")


def train(steps: int, batch_size: int, most_rows: int, device: torch.device) -> list[float]:
    model = Dlrm(most_rows, dim=16)
    sharders = default_sharders({"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1})
    plan = Planner(batch_size=batch_size, constraints=CONSTRAINTS).collective_plan(model, sharders)
    model = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)
    optimizer = torch.optim.Adam(dict(in_backward_optimizer_filter(model.named_parameters())).values(), lr=3e-3)

    generator = torch.Generator().manual_seed(dist.get_rank())

    def loss_at(step: int) -> torch.Tensor:
        features, clicks = synthetic_batch(batch_size, most_rows, generator)
        return nn.functional.binary_cross_entropy_with_logits(model(features.to(device)), clicks.to(device))

    return fit(loss_at, optimizer, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=256, help="per rank")
    parser.add_argument("--rows", type=int, default=20_000, help="the most rows of a scaled-down table")
    arguments = parser.parse_args()
    with torchrun_job() as device:
        if dist.get_rank() == 0:
            plan_full_size()
        train(arguments.steps, arguments.batch_size, arguments.rows, device)


if __name__ == "__main__":
    main()
