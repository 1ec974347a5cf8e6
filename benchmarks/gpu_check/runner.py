"""Runs checks in processes of their own. After a crash or a hang, new processes take the rest."""

import faulthandler
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from functools import partial, wraps
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException

from support.harness import release_memory
from support.ranks import start_ranks

from .checks import Check, OnCpu, Outcome

PASSED, FAILED, MISSED, SKIPPED, UNFINISHED = "passed", "failed", "missed", "skipped", "unfinished"
LOG_CHARACTERS = 6000


def record(name: str, status: str, *notes: str, **more) -> dict:
    return {"name": name, "status": status, "notes": list(notes), **more}


def run_checks(checks: Sequence[Check], device: torch.device, seconds: float) -> Iterator[dict]:
    """A record for each check, as it ends. Those that `seconds` leave no time for are unfinished."""
    end, runnable = time.monotonic() + seconds, []
    for check in checks:
        if device.type == "cpu" and check.on_cpu is OnCpu.SKIPS:
            yield record(check.name, SKIPPED, "not run on CPU")
        else:
            runnable.append(check)
    with tempfile.TemporaryDirectory() as shared:
        for _, group in groupby(runnable, attrgetter("ranks", "replays")):
            waiting = list(group)
            while waiting and time.monotonic() < end:
                for ended in _launch(tuple(waiting), device, shared, end):
                    waiting.pop(0)
                    yield ended
            yield from (record(check.name, UNFINISHED, "the part ran out of time") for check in waiting)


def _launch(checks: Sequence[Check], device: torch.device, shared: str, end: float) -> Iterator[dict]:
    """Records, up to and including that of the first check to stop the ranks."""
    world, on_gpu = checks[0].ranks, device.type == "cuda"
    backend = "nccl" if on_gpu and world <= torch.cuda.device_count() and not checks[0].replays else "gloo"
    with tempfile.TemporaryDirectory() as directory:
        arguments = checks, device, directory, shared
        job = start_ranks(directory, _rank_main, *arguments, world=world, backend=backend, quiet=True, share_gpu=on_gpu)
        try:
            for number, check in enumerate(checks):
                started, result = time.monotonic(), Path(directory, f"{number}.outcome")
                stopped = _wait_for(result, job, min(started + check.timeout_seconds, end))
                took = {"seconds": round(time.monotonic() - started, 1)}
                if stopped is None:
                    yield _create_record(check, pickle.loads(result.read_bytes()), device) | took
                    continue
                logs = [
                    log.read_text(errors="replace")[-LOG_CHARACTERS:] for log in sorted(Path(directory).glob("*.log"))
                ]
                if time.monotonic() > end:
                    yield record(check.name, UNFINISHED, "the part ran out of time", logs=logs, **took)
                else:
                    yield record(check.name, FAILED, stopped, logs=logs, **took)
                return
            for process in job.processes:  # A rank that is killed leaks its semaphores.
                process.join(timeout=3)
        finally:
            for process in job.processes:
                process.kill()
                process.join(timeout=5)  # One that is stuck in the driver may never end.


def _wait_for(result: Path, job, deadline: float) -> str | None:
    """Why the result did not come, or None."""
    while not result.exists():
        # The result may have come just now, and a later check have ended the ranks.
        if any(process.exitcode is not None for process in job.processes) and not result.exists():
            try:
                job.join(timeout=1, grace_period=1)
            except ProcessException as error:
                return str(error).strip()
            return "a rank ended without a result"
        if time.monotonic() > deadline:
            for process in job.processes:  # Each then logs where it is.
                os.kill(process.pid, signal.SIGUSR1)
            time.sleep(0.5)
            return "it hung, and was stopped"
        time.sleep(0.02)
    return None


def _create_record(check: Check, outcome: Outcome, device: torch.device) -> dict:
    found = partial(record, check.name, figures=outcome.figures)
    if outcome.errors:
        return found(FAILED, *outcome.errors)
    if device.type == "cpu" and check.on_cpu is OnCpu.REHEARSES:
        return found(SKIPPED, "its code ran on CPU, but only a GPU can pass it")
    return found(MISSED if outcome.missed else PASSED, *outcome.missed)


def force_host_mapped_memory():
    """Managed memory can hang a shared GPU. This covers every TBE, whatever its `fused_params`."""
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen as Tbe

    build = Tbe.__init__

    @wraps(build)
    def host_mapped(*args, **options):
        build(*args, **options | {"uvm_host_mapped": True})

    return mock.patch.object(Tbe, "__init__", host_mapped)


def _rank_main(checks: Sequence[Check], device: torch.device, directory: str, shared: str) -> None:
    rank = dist.get_rank()
    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    with open(f"{directory}/{rank}.log", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)
    os.chdir(shared)
    for number, check in enumerate(checks):
        outcome = _run_check(check, device)
        dist.barrier()
        if rank == 0:
            Path(directory, "written").write_bytes(pickle.dumps(outcome))
            Path(directory, "written").rename(f"{directory}/{number}.outcome")
        dist.barrier()  # Or a crash in the next check could be blamed on this one.


def _run_check(check: Check, device: torch.device) -> Outcome:
    try:
        with force_host_mapped_memory():
            outcome = check.run(device)
    except Exception:
        traceback.print_exc()
        if check.ranks > 1:  # The other ranks may be waiting in a collective.
            raise
        outcome = Outcome(errors=[traceback.format_exc()])
    if device.type == "cuda":
        torch.cuda.synchronize()  # A kernel's error shows only now. It spoils the process, and so ends it.
        release_memory()
    return outcome
