"""How the benchmarks measure: contenders take turns, and results come with their spread and the versions.

    def time_steps():  # on each rank
        return time_interleaved({"TorchRec": stock_step, "Shardwright": our_step}, batches, prepare=copy.deepcopy)

    print_versions()
    print(comparison(run_benchmark(time_steps, world=2)[0], baseline="TorchRec"))

Only the standard library is imported up here, since some benchmarks measure the memory of processes without torch.
"""

import argparse
import gc
import logging
import os
import platform
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

PACKAGES = ("torch", "fbgemm-gpu", "fbgemm-gpu-cpu", "torchrec")


class Timing:
    """One contender's milliseconds, a sample for each round."""

    def __init__(self, samples: Iterable[float]) -> None:
        self.samples = list(samples)
        self.median = statistics.median(self.samples)

    @property
    def quartiles(self) -> list[float]:
        return statistics.quantiles(self.samples, method="inclusive") if len(self.samples) > 1 else self.samples * 3

    @property
    def spread(self) -> float | None:
        """The distance between the lower and upper quartiles, as a share of the median. One sample has none."""
        lower, _, upper = self.quartiles
        return (upper - lower) / self.median if len(self.samples) > 1 else None

    @property
    def spread_text(self) -> str:
        return "one run" if self.spread is None else f"{self.spread:.0%}"

    def speedup_over(self, baseline: "Timing") -> float:
        return baseline.median / self.median

    def __str__(self) -> str:
        return f"{self.median:,.{2 if self.median >= 1 else 3}f} ({self.spread_text})"


def run_interleaved(contenders: Mapping[object, Callable], rounds: Iterable, warm_up: int = 1) -> dict[object, list]:
    """Call every contender with each item of `rounds`, and return what they returned after the `warm_up` rounds.

    A change in the machine's speed thus falls on all. The order changes between rounds, and is the same on every rank.
    """
    results = {name: [] for name in contenders}
    for number, item in enumerate(rounds):
        for name in random.Random(number).sample(list(contenders), len(contenders)):
            result = contenders[name](item)
            if number >= warm_up:
                results[name].append(result)
    if not all(results.values()):
        raise ValueError(f"There must be more rounds than the {warm_up} that warm up.")
    return results


def time_interleaved(
    contenders: Mapping[object, Callable], rounds: Iterable, warm_up: int = 1, prepare: Callable = lambda item: item
) -> dict[object, Timing]:
    """As `run_interleaved`, timing each turn with `wall_ms`. A contender gets `prepare(item)`, which is not timed."""

    def turn(contender, item):
        return wall_ms(contender, prepare(item))

    turns = {name: partial(turn, contender) for name, contender in contenders.items()}
    return {name: Timing(samples) for name, samples in run_interleaved(turns, rounds, warm_up).items()}


def wall_ms(action: Callable, *args) -> float:
    """The time of `action(*args)`, with its GPU work. Ranks start together, and all return the slowest one's time."""
    import torch

    def clock():
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() * 1000

    if _has_other_ranks():
        torch.distributed.barrier()
    start = clock()
    action(*args)
    return max_over_ranks(clock() - start)


def max_over_ranks(figure: float) -> float:
    """The largest `figure` of any rank. Every rank must call it."""
    import torch.distributed as dist

    if not _has_other_ranks():
        return figure
    figures = [None] * dist.get_world_size()
    dist.all_gather_object(figures, figure)
    return max(figures)


def _has_other_ranks() -> bool:
    import torch.distributed as dist

    return dist.is_initialized() and dist.get_world_size() > 1


def comparison(timings: Mapping[object, Timing], baseline: object) -> str:
    from tabulate import tabulate

    rows = [
        (name, timing.median, timing.spread_text, timing.speedup_over(timings[baseline]))
        for name, timing in timings.items()
    ]
    return tabulate(rows, ("", "median ms", "spread", f"speed-up over {baseline}"), floatfmt=".2f")


def print_versions(gpu: bool = False) -> None:
    print(versions(gpu), flush=True)


def versions(gpu: bool = False) -> str:
    from importlib.metadata import distributions

    packages = [f"{name} {found.version}" for name in PACKAGES for found in distributions(name=name)]
    if gpu:
        import torch

        device = f"GPU: {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    else:
        device = f"CPU: {platform.machine()}, {os.cpu_count()} cores"
    return f"Python {platform.python_version()}, {', '.join(packages)}; {device}"


def release_memory() -> None:
    import torch

    for _ in range(2):  # Freeing one model's cycles can leave others.
        gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()


class MemoryWatch:
    """Bytes beyond those held at the start: the allocator's on a GPU, and the whole process's on CPU."""

    def __init__(self, device) -> None:
        import torch

        if device.type == "cuda":
            release_memory()
            self._held, self._peak = torch.cuda.memory_allocated, torch.cuda.max_memory_allocated
            self.restart_peak = torch.cuda.reset_peak_memory_stats
        else:
            self._held, self._peak = lambda: resident_mib() * 2**20, lambda: peak_resident_mib() * 2**20
            self.restart_peak = restart_peak
        self.restart_peak()
        self.start = self._held()

    def held(self) -> float:
        return self._held() - self.start

    def peak(self) -> float:
        return self._peak() - self.start


def resident_mib() -> float:
    return _status_mib("VmRSS")


def peak_resident_mib() -> float:
    return _status_mib("VmHWM")


def restart_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _status_mib(field: str) -> float:
    """Linux only."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def create_parser(description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def suppress_warnings() -> None:
    """TorchRec uses calls that torch warns about."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
