"""What the examples share. None of it is particular to Shardwright."""

import logging
import os
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule
from tqdm import trange

META = torch.device("meta")


@contextmanager
def torchrun_job() -> Iterator[torch.device]:
    """Joins the job's other ranks, and gives this one's device."""
    # TorchRec's own use of deprecated torch calls would bury the report.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    yield device
    dist.destroy_process_group()


def lfu_remappers(tables: Sequence[BaseEmbeddingConfig], eviction_interval: int) -> ManagedCollisionCollection:
    modules = {
        table.name: MCHManagedCollisionModule(table.num_embeddings, META, LFU_EvictionPolicy(), eviction_interval)
        for table in tables
    }
    return ManagedCollisionCollection(modules, tables)


def raw_ids(numbers: torch.Tensor) -> torch.Tensor:
    """Spread over 62 bits, as a log's hashed ids are."""
    return numbers * 0x2545F4914F6CDD1D % 2**62


def fit(loss_at: Callable[[int], torch.Tensor], optimizer: torch.optim.Optimizer, steps: int) -> list[float]:
    """Train for `steps`, with a progress bar, and return each one's loss."""
    losses = []
    progress = trange(steps, desc="training", disable=dist.get_rank() != 0)
    for step in progress:
        optimizer.zero_grad()
        loss = loss_at(step)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    if losses and dist.get_rank() == 0:
        first, last = statistics.mean(losses[:5]), statistics.mean(losses[-5:])
        print(f"Loss went from {first:.3f} to {last:.3f} in {steps} steps.")
    return losses
