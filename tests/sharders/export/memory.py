"""Peak memory of each export of a 1 GiB ZCH table, saved as one chunk: python -m tests.sharders.export.memory"""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from shardwright.kernels.private import zch_modules
from shardwright.kernels.zch.slots import get_columns
from shardwright.sharders.export import export_for_serving, export_for_training, export_unsharded, reading
from support.models import CPU, Model, zch
from support.ranks import run_ranks

MIB = 2**20
EXPORTS = {
    "unsharded": export_unsharded,
    "training": partial(export_for_training, ranks=4, input_hash_size=4),
    "serving": partial(export_for_serving, shards=4),
}


def build_full_zch(slots, dim):
    """Its rows are in random order, so most of them move."""
    model = Model(zch({"t": slots}, device=CPU, embedding_dim=dim))
    table = get_columns(zch_modules(model.sparse._managed_collision_collection)["t"])
    table["ids"][:-100] = torch.arange(slots - 100) + 10**9
    table["slots"][:-1] = torch.randperm(slots - 1, generator=torch.Generator().manual_seed(0))
    return model


def _status(field):
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) * 1024 for line in file if line.startswith(field))


def measure(target, checkpoint, out, block_bytes=reading.BLOCK_BYTES):
    """In a fresh process: resident bytes before the export and at its peak, and its seconds."""
    reading.BLOCK_BYTES = block_bytes
    before, start = _status("VmRSS"), time.perf_counter()
    EXPORTS[target](checkpoint, out)
    return before, _status("VmHWM"), time.perf_counter() - start


def _save(directory, slots, dim):
    model = build_full_zch(slots, dim)
    ((name, _),) = model.named_parameters()
    optimizer = {"state": {name: {"t.momentum1": torch.rand(slots)}}}
    dcp.save({"model": model.state_dict(), "optimizer": optimizer}, checkpoint_id=directory)


def main():
    for slots, dim in (2**19, 512), (2**21, 128), (2**23, 32):
        with tempfile.TemporaryDirectory() as root:
            checkpoint, out = Path(root, "in"), Path(root, "out")
            run_ranks(_save, checkpoint, slots, dim, world=1, quiet=True)
            for target in EXPORTS:
                ((before, peak, seconds),) = run_ranks(measure, target, checkpoint, out, world=1, quiet=True)
                rise = f"{(peak - before) / MIB:.0f} MiB above {before / MIB:.0f}"
                print(f"{slots:,} x {dim}, {target}: {rise}, {seconds:.1f} s", flush=True)
                shutil.rmtree(out)


if __name__ == "__main__":
    main()
