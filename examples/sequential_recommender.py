"""Train a small next-item recommender: a ZCH item table under a deep HSTU-like tower, planned together.

torchrun --standalone --nproc-per-node 2 examples/sequential_recommender.py --sharding fsdp --remat checkpoint
torchrun --standalone --nproc-per-node 4 examples/sequential_recommender.py --sharding fsdp_tp --pipeline-stages 2
"""

import argparse

from shardwright.planner import Planner
from shardwright.planner.dense import REMAT_PRESETS, SHARDING_PRESETS, DenseError, DenseTower
from shardwright.sharders import default_sharders, shard_tower

# isort: split
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import META, fit, lfu_remappers, raw_ids, torchrun_job
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.planner.types import PlannerError
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection

ITEMS, SLOTS, GENRES, HISTORY, WIDTH = 5_000, 2_048, 16, 16, 32


class Block(nn.Module):
    """Gated causal attention without a softmax, after arXiv:2402.17152."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.gate_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.project, self.out = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, query, key, value = F.silu(self.project(self.norm(x))).chunk(4, dim=-1)
        weights = F.silu(query @ key.transpose(1, 2)).tril() / HISTORY
        return x + self.out(self.gate_norm(weights @ value) * gate)


class Tower(nn.Module):
    """Takes looked-up embeddings and labels, and returns the mean loss, as a pipeline needs."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(HISTORY, WIDTH))
        self.layers = nn.ModuleList(Block() for _ in range(layers))
        self.head = nn.Linear(WIDTH, GENRES)

    def forward(self, history: torch.Tensor, next_genres: torch.Tensor) -> torch.Tensor:
        x = history + self.positions
        for layer in self.layers:
            x = layer(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), next_genres.flatten())


class Recommender(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        tables = [EmbeddingConfig(name="item", num_embeddings=SLOTS, embedding_dim=WIDTH, feature_names=["item"])]
        self.items = ManagedCollisionEmbeddingCollection(
            EmbeddingCollection(tables, device=META), lfu_remappers(tables, eviction_interval=2)
        )
        self.tower = Tower(layers)

    def forward(self, history: KeyedJaggedTensor, next_genres: torch.Tensor) -> torch.Tensor:
        embeddings, _ = self.items(history)
        return self.tower(embeddings["item"].values().view(-1, HISTORY, WIDTH), next_genres)


def synthetic_batch(size: int, generator: torch.Generator) -> tuple[KeyedJaggedTensor, torch.Tensor]:
    """Raw 62-bit ids of popular items. Each user mostly keeps to one genre, which only the item table can tell."""
    shape = (size, HISTORY + 1)
    genres = torch.randint(GENRES, (size, 1), generator=generator).expand(shape)
    genres = genres.where(
        torch.rand(shape, generator=generator) < 0.8, torch.randint(GENRES, shape, generator=generator)
    )
    items = ((ITEMS // GENRES) ** torch.rand(shape, generator=generator)).long() * GENRES + genres
    ids = raw_ids(items[:, :-1].flatten())
    return KeyedJaggedTensor(["item"], ids, lengths=torch.full((size,), HISTORY)), genres[:, 1:]


def train(steps: int, batch_size: int, layers: int, device: torch.device, **options: object) -> list[float]:
    model = Recommender(layers)
    examples = (
        torch.empty(batch_size, HISTORY, WIDTH, device=META),
        torch.empty(batch_size, HISTORY, device=META).long(),
    )
    planner = Planner(
        batch_size=batch_size,
        constraints={"item": ParameterConstraints(pooling_factors=[HISTORY])},
        dense=DenseTower(model.tower, examples, optimizer="adam", **options),
    )
    sharders = default_sharders({"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.3})
    plan = planner.collective_plan(model, sharders)
    model = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders, init_data_parallel=False)
    shard_tower(model, planner.dense_plan)
    # A group, unlike a plain list, may be empty, as it is on a stage without layers.
    optimizer = torch.optim.Adam([{"params": list(model.module.tower.parameters())}], lr=3e-3)

    generator = torch.Generator().manual_seed(dist.get_rank())

    def loss_at(step: int) -> torch.Tensor:
        history, next_genres = synthetic_batch(batch_size, generator)
        return model(history.to(device), next_genres.to(device))

    return fit(loss_at, optimizer, steps)


def parse_arguments() -> dict:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=32, help="per rank")
    parser.add_argument("--layers", type=int, default=8)
    tower = parser.add_argument_group("the tower's options (docs/dense.md)", argument_default=argparse.SUPPRESS)
    tower.add_argument("--sharding", choices=SHARDING_PRESETS)
    tower.add_argument("--remat", choices=REMAT_PRESETS)
    for name in "module-granularity-threshold", "pipeline-stages", "virtual-stages", "microbatches":
        tower.add_argument(f"--{name}", type=int, metavar="N")
    for name in "pipe-partitioned", "grad-partitioned":
        tower.add_argument(f"--{name}", choices=["true", "false", "auto"])
    for name in "account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split", "choose":
        tower.add_argument(f"--{name}", action="store_true")
    return vars(parser.parse_args())


def main() -> None:
    arguments = parse_arguments()
    with torchrun_job() as device:
        try:
            train(device=device, **arguments)
        except (DenseError, PlannerError) as error:
            raise SystemExit(str(error) if dist.get_rank() == 0 else 1) from None


if __name__ == "__main__":
    main()
