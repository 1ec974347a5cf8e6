"""Runs a function on several local ranks, for the benchmarks and the tests."""

import math
import multiprocessing
import os
import pickle
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from support.harness import suppress_warnings

multiprocessing.set_forkserver_preload(["torchrec", "pytest", "support.rank_preload"])

TIMEOUT_SECONDS = 600


def _rank_main(rank, world, local, backend, gpus, quiet, folder, function, args):
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(world),
        LOCAL_RANK=str(rank % local),
        LOCAL_WORLD_SIZE=str(local),
        GROUP_RANK=str(rank // local),
        GROUP_WORLD_SIZE=str(world // local),
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    if quiet:
        suppress_warnings()
    torch.set_num_threads(1)
    if gpus:
        torch.cuda.set_device(rank % gpus)
    dist.init_process_group(
        backend, f"file://{folder}/store", rank=rank, world_size=world, timeout=timedelta(seconds=TIMEOUT_SECONDS)
    )
    Path(folder, f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
    dist.barrier()
    dist.destroy_process_group()


def start_ranks(folder, function, *args, world=2, local=None, backend="gloo", quiet=False, share_gpu=False):
    """For a caller that watches the processes itself. Each rank's result appears in `folder`.

    With `share_gpu`, gloo ranks all use the first GPU.
    """
    local = local or world
    if backend == "nccl" and local != world:
        raise ValueError("NCCL ranks cannot simulate several hosts, since two ranks would share a GPU.")
    if backend == "nccl" and world > torch.cuda.device_count():
        raise ValueError(f"{world} NCCL ranks need a GPU each, and this machine has {torch.cuda.device_count()}.")
    gpus = world if backend == "nccl" else int(share_gpu)
    arguments = world, local, backend, gpus, quiet, folder, function, args
    method = "spawn" if gpus else "forkserver"  # CUDA does not survive a fork.
    return mp.start_processes(_rank_main, arguments, world, join=False, start_method=method)


def run_ranks(
    function, *args, world=2, local=None, backend="gloo", quiet=False, share_gpu=False, timeout_seconds=TIMEOUT_SECONDS
):
    """Call the module-level `function(*args)` on `world` ranks, `local` to a host; return each rank's result.

    Each rank is a fresh process of one thread. Under NCCL, its GPU is the current CUDA device.
    """
    with tempfile.TemporaryDirectory() as folder:
        job = start_ranks(
            folder, function, *args, world=world, local=local, backend=backend, quiet=quiet, share_gpu=share_gpu
        )
        deadline = time.monotonic() + timeout_seconds
        while not job.join(timeout=1):
            if time.monotonic() > deadline:
                for process in job.processes:
                    process.kill()
                raise TimeoutError(f"{function.__name__} hung")
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(world)]


def run_benchmark(function, *args, **options):
    """As `run_ranks`, without warnings, and for as long as it takes."""
    return run_ranks(function, *args, quiet=True, timeout_seconds=math.inf, **options)
