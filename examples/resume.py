"""Train a model with ZCH and ordinary tables, stop, and resume on any number of ranks. See docs/walkthrough.md.

torchrun --standalone --nproc-per-node 2 examples/resume.py runs/first
torchrun --standalone --nproc-per-node 3 examples/resume.py runs/second --resume runs/first
"""

import argparse
import os
import shutil
from pathlib import Path

from shardwright.planner import Planner, calibrate, load_traffic, profile_traffic
from shardwright.sharders import default_sharders, load_checkpoint, save_checkpoint

# isort: split
import torch
import torch.distributed as dist
from common import META, fit, lfu_remappers, raw_ids, torchrun_job
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

ROWS = {"user": 4_000, "item": 2_000, "city": 50}
POOLING = {"user": 1, "item": 10, "city": 1}
BATCH_SIZE, DIM = 256, 16


class Model(nn.Module):
    """Plain TorchRec. `user` takes raw ids through ZCH."""

    def __init__(self) -> None:
        super().__init__()
        user, *others = (EmbeddingBagConfig(rows, DIM, name, feature_names=[name]) for name, rows in ROWS.items())
        self.managed = ManagedCollisionEmbeddingBagCollection(
            EmbeddingBagCollection([user], device=META), lfu_remappers([user], eviction_interval=2)
        )
        self.plain = EmbeddingBagCollection(others, device=META)
        self.top = nn.Linear(len(ROWS) * DIM, 1)

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        (managed, _), plain = self.managed(features), self.plain(features)
        # By name, since the order of a collection's outputs may change with the plan.
        return self.top(torch.cat([managed["user"], plain["item"], plain["city"]], 1)).squeeze(1)


def synthetic_batch(seed: int) -> tuple[KeyedJaggedTensor, torch.Tensor]:
    """Skewed ids, and clicks that depend on the user and the city."""
    generator = torch.Generator().manual_seed(seed)
    user, item, city = (
        (rows ** torch.rand(BATCH_SIZE * POOLING[name], generator=generator)).long() - 1 for name, rows in ROWS.items()
    )
    ids = torch.cat([raw_ids(user), item, city])
    lengths = torch.tensor(list(POOLING.values())).repeat_interleave(BATCH_SIZE)
    return KeyedJaggedTensor(list(ROWS), ids, lengths=lengths), ((user % 2 == 0) | (city == 0)).float()


def measure(folder: Path, seconds: float) -> None:
    """Once for a model and a kind of machine."""
    machine = calibrate(seconds=seconds)  # on every rank, as it times collectives too
    if dist.get_rank() == 0:
        machine.save(folder / "machine.json")
        profile_traffic(Model(), (synthetic_batch(seed)[0] for seed in range(100))).save(folder / "traffic.json")


def shard(folder: Path, device: torch.device) -> DistributedModelParallel:
    model = Model()
    sharders = default_sharders({"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1})
    planner = Planner(
        batch_size=BATCH_SIZE,
        constraints=load_traffic(folder / "traffic.json"),
        hardware=folder / "machine.json",
    )
    plan = planner.collective_plan(model, sharders)
    if dist.get_rank() == 0:
        planner.save(model, sharders, plan, folder / "plan.json")  # before the model is sharded in place
    return DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)


def run(
    folder: Path, earlier: Path | None, steps: int, seconds: float, device: torch.device
) -> tuple[DistributedModelParallel, CombinedOptimizer]:
    """Train for `steps` more steps, and leave in `folder` all that the next run needs."""
    if dist.get_rank() == 0:
        folder.mkdir(parents=True)
        for name in ("machine.json", "traffic.json") if earlier else ():
            shutil.copy(earlier / name, folder)
    if not earlier:
        measure(folder, seconds)
    dist.barrier()

    model = shard(folder, device)
    dense = KeyedOptimizerWrapper(dict(in_backward_optimizer_filter(model.named_parameters())), torch.optim.Adam)
    optimizer = CombinedOptimizer([model.fused_optimizer, dense])
    done = load_checkpoint(earlier / "checkpoint", model, optimizer)["steps"] if earlier else 0

    def loss_at(step: int) -> torch.Tensor:
        features, clicks = synthetic_batch(seed=(done + step) * 2**16 + dist.get_rank())
        return nn.functional.binary_cross_entropy_with_logits(model(features.to(device)), clicks.to(device))

    fit(loss_at, optimizer, steps)
    save_checkpoint(folder / "checkpoint", model, optimizer, extra={"steps": done + steps})
    return model, optimizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder for this run's files")
    parser.add_argument("--resume", type=Path, help="an earlier run's folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=10, help="spent on calibration")
    arguments = parser.parse_args()
    if arguments.resume and not (arguments.resume / "checkpoint").is_dir():
        parser.error(f"{arguments.resume} holds no checkpoint")
    if os.environ["RANK"] == "0" and arguments.folder.exists():  # That rank creates it.
        parser.error(f"{arguments.folder} exists. Give a new folder for each run.")
    with torchrun_job() as device:
        run(arguments.folder, arguments.resume, arguments.steps, arguments.seconds, device)


if __name__ == "__main__":
    main()
