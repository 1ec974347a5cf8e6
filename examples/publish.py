"""Keep a serving copy of a ZCH table current while it trains. See docs/serving.md.

torchrun --standalone --nproc-per-node 2 examples/publish.py serving.db

SQLite stands for the key-value store of a serving system.
"""

import argparse
import sqlite3
from contextlib import closing
from pathlib import Path

from shardwright.planner import Planner
from shardwright.sharders import default_sharders, iter_embeddings

# isort: split
import torch
import torch.distributed as dist
from common import torchrun_job
from resume import BATCH_SIZE, Model, synthetic_batch
from torch import nn
from torchrec.distributed import DistributedModelParallel


def publish_changes(model: nn.Module, table_name: str, store: sqlite3.Connection) -> tuple[int, int]:
    """Apply this rank's changes since the last call. Return the numbers of updated and of evicted ids."""
    changes, updated_count = iter_embeddings(model, table_name, changed_only=True), 0
    with store:
        store.executemany("DELETE FROM embeddings WHERE id = ?", zip(changes.evicted_ids.tolist()))
    dist.barrier()  # After a load, an id that left one rank may have arrived on another.
    for ids, vectors in changes:
        with store:
            store.executemany("REPLACE INTO embeddings VALUES (?, ?)", zip(ids.tolist(), map(bytes, vectors.numpy())))
        updated_count += len(ids)
    return updated_count, len(changes.evicted_ids)


def train_and_publish(database: Path, step_count: int, interval: int, device: torch.device) -> nn.Module:
    model, sharders = Model(), default_sharders({"learning_rate": 0.1})
    plan = Planner(batch_size=BATCH_SIZE, quiet=True).collective_plan(model, sharders)
    model = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with closing(sqlite3.connect(database, timeout=60)) as store:
        store.execute("CREATE TABLE IF NOT EXISTS embeddings (id INTEGER PRIMARY KEY, vector BLOB)")
        for step in range(1, step_count + 1):
            features, clicks = synthetic_batch(seed=step * 2**16 + dist.get_rank())
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(features.to(device)), clicks.to(device)).backward()
            optimizer.step()
            if step % interval == 0 or step == step_count:
                updated_count, evicted_count = publish_changes(model, "user", store)
                print(f"Step {step}, rank {dist.get_rank()}: {updated_count} ids updated, {evicted_count} evicted")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("database", type=Path, help="a new SQLite file")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--interval", type=int, default=20, help="steps between updates of the copy")
    arguments = parser.parse_args()
    with torchrun_job() as device:
        if arguments.database.exists():
            parser.error(f"{arguments.database} exists. Give a new file for each run.")
        dist.barrier()
        train_and_publish(arguments.database, arguments.steps, arguments.interval, device)


if __name__ == "__main__":
    main()
