"""Runs many trials in each launch of the ranks. After a crash or a hang, a new launch runs the remaining trials."""

import faulthandler
import os
import pickle
import re
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException

from support.differential import checks, sharded
from support.differential.layouts import TOPOLOGIES, Trial
from support.ranks import start_ranks

TIMEOUT_SECONDS = 90  # For one trial, which may have to compile numba's kernels.
TRACEBACK_MARKER = "The trial raised:\n"


@dataclass
class Result:
    trial: Trial
    problems: dict  # {cause: detail}
    plan: dict = field(default_factory=dict)
    fingerprints: dict = field(default_factory=dict)


def run_trials(trials, timeout_seconds=TIMEOUT_SECONDS, run_trial=sharded.run_trial):
    """A result for each trial. Those of one case are also compared with one another."""
    results = []
    for topology in TOPOLOGIES:
        pending_trials = [trial for trial in trials if trial.topology == topology]
        while pending_trials:
            finished = _launch_ranks(pending_trials, timeout_seconds, run_trial)
            results += finished
            pending_trials = pending_trials[len(finished) :]
    first_values = {}
    for result in results:
        for cause, value in result.fingerprints.items():
            other_trial, expected_value = first_values.setdefault(
                (result.trial.generated_case, cause), (result.trial, value)
            )
            if value != expected_value:
                result.problems[cause] = f"against {other_trial}"
    return results


def summarize_failures(results, example_count=3):
    """The failures by cause, with the smallest cases first. It is empty if there are none."""
    by_cause = {}
    for result in sorted(results, key=lambda result: len(result.trial.generated_case.tables)):
        for cause, detail in result.problems.items():
            by_cause.setdefault(cause, []).append((result.trial, detail.strip().splitlines()[-1][:200]))
    lines = []
    for cause, failures in sorted(by_cause.items()):
        by_seed = {}
        for trial, detail in failures:
            by_seed.setdefault(trial.generated_case.seed, f"    {trial}: {detail}")
        lines += [f"{cause}: {len(failures)} trials of {len(by_seed)} cases", *list(by_seed.values())[:example_count]]
    return "\n".join(lines)


def _run_rank(trials, directory, run_trial):
    rank = dist.get_rank()
    with open(f"{directory}/{rank}.log", "w") as log:  # FBGEMM prints a line for each id out of range.
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable(2)
    for trial_index, trial in enumerate(trials):
        try:
            Path(directory, f"{trial_index}.{rank}.record").write_bytes(pickle.dumps(run_trial(trial)))
        except Exception:
            os.write(2, f"{TRACEBACK_MARKER}{traceback.format_exc()}".encode())
            raise
        dist.barrier()
        if rank == 0:
            Path(directory, f"{trial_index}.done").touch()
        dist.barrier()  # Otherwise a crash in the next trial could be attributed to this one.


def _launch_ranks(trials, timeout_seconds, run_trial):
    """The results up to and including the first trial that stops the ranks."""
    world_size, local_world_size = TOPOLOGIES[trials[0].topology]
    results, failure = [], None
    with tempfile.TemporaryDirectory() as directory:
        job = start_ranks(directory, _run_rank, trials, directory, run_trial, world=world_size, local=local_world_size)
        try:
            deadline, has_exited = time.monotonic() + timeout_seconds, False
            while not (has_exited or failure):
                try:
                    has_exited = job.join(timeout=0.1)
                except ProcessException as error:
                    failure = _describe_crash(
                        error, [log.read_text(errors="replace") for log in Path(directory).glob("*.log")]
                    )
                while Path(directory, f"{len(results)}.done").exists():
                    files = [Path(directory, f"{len(results)}.{rank}.record") for rank in range(world_size)]
                    results.append(_check_trial(trials[len(results)], files))
                    deadline = time.monotonic() + timeout_seconds
                if not (has_exited or failure) and time.monotonic() > deadline:
                    failure = {"hang": f"no result in {timeout_seconds} s"}
        finally:
            for process in job.processes:
                process.kill()
                process.join()
    if failure:  # One after the last trial, as the ranks exit, counts against that trial.
        if len(results) < len(trials):
            results.append(Result(trials[len(results)], {}))
        results[-1].problems.update(failure)
    return results


def _describe_crash(error, logs):
    """The cause has no digits in it, so that equal failures are grouped."""
    for log in logs:
        if fatal := re.search(r'Fatal Python error: (.*)(?s:.*?)File ".*/(.*)", line \d+ in (.*)', log):
            return {"{} ({}: {})".format(*fatal.groups()): f"{log[-9000:]}\n{fatal[1]}"}
    tracebacks = [log.partition(TRACEBACK_MARKER)[2] for log in logs if TRACEBACK_MARKER in log]
    if not tracebacks:
        return {"a rank died": str(error)}
    # The other ranks only lose their connection to the one that failed.
    root_traceback = min(tracebacks, key=lambda text: "by peer" in text)
    file, function = re.findall(r'File ".*/(.*)", line \d+, in (.*)', root_traceback)[-1]
    message = re.findall(r"^\w.*", root_traceback.rpartition('  File "')[2], re.MULTILINE)[0]
    cause = re.sub(r"\d+|\[.*?\]", "#", message)[:110]
    return {f"{cause} ({file}: {function})": f"{root_traceback}\n{message}"}


def _check_trial(trial, files):
    records = [pickle.loads(file.read_bytes()) for file in files]
    for file in files:
        file.unlink()
    problems = {}
    for cause, detail in checks.find_problems(trial, records):
        problems.setdefault(cause, detail)
    return Result(trial, problems, records[0].plan, checks.compute_fingerprints(trial, records))
