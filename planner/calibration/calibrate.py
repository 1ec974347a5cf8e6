"""Times this machine and fits the cost model's coefficients to it."""

import gc
import os
import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, TypeVar
from unittest import mock

from ...kernels import stack  # noqa: F401  (says what to install before torch's import can fail)

# isort: split
import numpy as np
import torch
import torch.distributed as dist
from torchrec.modules.mc_modules import LFU_EvictionPolicy, LRU_EvictionPolicy, MCHManagedCollisionModule

from ...kernels.collectives import broadcast_object
from ...kernels.timing.timers import STEPS, time_zch
from ...kernels.zch.slot_table import SlotTable
from ..common.errors import InvalidInputError, require_number
from ..common.progress import open_progress_bar
from ..costs.kernel_counts import count_zch_events
from ..inputs.hardware import PRESETS, Hardware, find_gpu_preset, is_lookup
from ..inputs.zch import Zch
from ..traffic.synthetic import generate_steady_batches
from .calls import measure_call_costs
from .fit import KernelTiming, compute_validation_errors, fit_kernels
from .hardware_profile import Accuracy, HardwareProfile
from .links import measure_collectives, measure_memory, measure_routing_operators
from .shapes import (
    BATCHES_PER_MODEL,
    GPU_SCALE,
    MIN_ROUNDS,
    draw_log_uniform,
    draw_tables,
    draw_traffic,
    list_lookup_kinds,
)
from .steps import time_whole_steps
from .tbe_benchmark import TbeBenchmark

DEFAULT_SECONDS = 130.0
STEPS_SHARE = 0.45  # of the time, for whole steps, given several CPU ranks
ZCH_MODULES = {"zch slot_table": SlotTable, "zch torchrec": MCHManagedCollisionModule}

Errors = Mapping[str, Sequence[float]]
Result = TypeVar("Result")


def select_local_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or else this rank's GPU, or else the CPU."""
    name = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    number = number or os.environ.get("LOCAL_RANK", "0")
    if kind != "cuda" or not number.isdecimal() or int(number) >= torch.cuda.device_count():
        raise InvalidInputError(
            f"The device must be cpu or one of this machine's {torch.cuda.device_count()} GPUs, not {name!r}."
        )
    torch.cuda.set_device(int(number))
    return torch.device(kind, int(number))


def find_nearest_preset(device: torch.device) -> Hardware:
    if device.type == "cpu":
        return PRESETS["cpu"]
    gpu = torch.cuda.get_device_properties(device)
    return find_gpu_preset(gpu.name, gpu.total_memory)


def _time_lookups(random: np.random.Generator, kind: str, device: torch.device, scale: float) -> Iterator[KernelTiming]:
    tables = draw_tables(random, kind, scale)
    benchmark = TbeBenchmark(tables, device)
    for _ in range(BATCHES_PER_MODEL):
        case = draw_traffic(random, tables, scale)
        yield KernelTiming(kind, 0, case.count_events(), *benchmark.time_case(case, STEPS))


def _time_zch(random: np.random.Generator, kind: str, device: torch.device, scale: float) -> Iterator[KernelTiming]:
    for interval in (1, 4):
        slots, ids = (int(draw_log_uniform(random, 1e3, maximum * scale)) for maximum in (3e5, 3e4))
        policy = (LFU_EvictionPolicy, LRU_EvictionPolicy)[random.integers(2)]
        module = ZCH_MODULES[kind](slots, device, policy(), interval)
        stream = generate_steady_batches(20 * slots, 1.0, ids, int(random.integers(2**31)))
        batches = [torch.from_numpy(next(stream)).to(device) for _ in range(4 * interval)]
        fill = torch.arange(0, 20 * slots, 20, device=device)
        counts = count_zch_events(Zch(slots, eviction_interval=interval), np.array([slots]), np.array([ids]))
        ms = time_zch(module, fill, batches, interval)
        yield KernelTiming(kind, 0, {name: float(value[0]) for name, value in counts.items()}, ms)


def _get_shape_scale(device: torch.device, seconds: float) -> float:
    """A short run takes smaller shapes, so that it still sees every kind."""
    return (GPU_SCALE if device.type == "cuda" else 1) * min(1, seconds / 40)


def _time_kernels(device: torch.device, seconds: float, show: Callable[[float], None]) -> list[KernelTiming]:
    random = np.random.default_rng(0)
    start = time.monotonic()
    timings: list[KernelTiming] = []
    scale = _get_shape_scale(device, seconds)
    for number in count():
        for kind in (*list_lookup_kinds(device.type), *ZCH_MODULES):
            elapsed = time.monotonic() - start
            if number >= MIN_ROUNDS and elapsed > seconds:
                return timings
            show(elapsed)
            timer = _time_zch if kind in ZCH_MODULES else _time_lookups
            timings += [timing._replace(group=number) for timing in timer(random, kind, device, scale)]
    return timings


def _measure_kernels(hardware: Hardware, device: torch.device, seconds: float) -> tuple[Hardware, Errors]:
    with open_progress_bar("Timing kernels", seconds) as show:
        timings = _time_kernels(device, seconds, show)
    by_kind = compute_validation_errors(timings)
    lookups = [error for kind, kind_errors in by_kind.items() if is_lookup(kind) for error in kind_errors]
    return replace(hardware, kernel_costs=fit_kernels(timings)), {"all lookups": lookups, **by_kind}


def _create_profile(hardware: Hardware, device: torch.device, errors: Errors) -> HardwareProfile:
    preset = find_nearest_preset(device)
    measured = [name for name, value in vars(hardware).items() if value != getattr(preset, name)]
    if hardware.inter_host_bandwidth == hardware.intra_host_bandwidth and "inter_host_bandwidth" in measured:
        measured.remove("inter_host_bandwidth")  # only copied
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware = replace(hardware, name=f"calibrated {gpu.name}", hbm_bytes=gpu.total_memory)
    else:
        hardware = replace(hardware, name=f"calibrated {platform.machine()}")
    return HardwareProfile(
        hardware=hardware,
        threads=torch.get_num_threads(),
        measured=measured,
        preset=preset.name,
        accuracy={name: Accuracy.from_errors(kind_errors) for name, kind_errors in errors.items()},
    )


def _broadcast_from_first_rank(make: Callable[[], Result]) -> Result:
    result: Any = make() if dist.get_rank() == 0 else None
    return broadcast_object(result, None)


def calibrate(device: str | torch.device | None = None, seconds: float = DEFAULT_SECONDS) -> HardwareProfile:
    """Time FBGEMM's lookups, ZCH, memory and the host's calls on `device` for about `seconds`.

    In a process group every rank must call it: collectives and whole steps are timed too, and all get one profile.
    """
    # The other ranks wait meanwhile, and NCCL gives up after ten minutes.
    require_number("seconds", seconds, 1, 480 if dist.is_initialized() else 3600)
    started = time.monotonic()
    local = select_local_device(device)
    hardware = measure_memory(find_nearest_preset(local), local)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        hardware, errors = _measure_kernels(hardware, local, seconds)
        with _ensure_process_group(local):
            hardware, errors = _measure_calls(hardware, local, errors)
        return _create_profile(hardware, local, errors)
    hardware, link_errors = measure_collectives(hardware, local)
    hardware = measure_routing_operators(hardware, local)
    # On a GPU the host's time would hide routing in steps of this size, so routing keeps its analytic formulas.
    steps_share = STEPS_SHARE if local.type == "cpu" else 0
    kernel_seconds = max(seconds - (time.monotonic() - started), seconds / 2) * (1 - steps_share)
    hardware, errors = _broadcast_from_first_rank(partial(_measure_kernels, hardware, local, kernel_seconds))
    hardware, errors = _measure_calls(hardware, local, {**errors, "collectives": link_errors})
    if steps_share:
        timings = time_whole_steps(hardware, local, seconds * steps_share, _get_shape_scale(local, seconds))
        hardware = replace(hardware, kernel_costs=hardware.kernel_costs | fit_kernels(timings))
        errors = {**errors, **compute_validation_errors(timings)}
    return _broadcast_from_first_rank(partial(_create_profile, hardware, local, errors))


def _measure_calls(hardware: Hardware, device: torch.device, errors: Errors) -> tuple[Hardware, Errors]:
    call_costs, call_errors = measure_call_costs(hardware, device)
    return replace(hardware, call_costs=call_costs), {**errors, "host calls (as fitted)": call_errors}


def _get_backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


@contextmanager
def _ensure_process_group(device: torch.device) -> Iterator[None]:
    """Outside a job, a group of this process alone."""
    if dist.is_initialized():
        yield
        return
    # TorchRec logs a warning for each collection unless it finds this variable.
    environment = mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="1")
    with environment, _open_process_group(device, store=dist.HashStore(), rank=0, world_size=1):
        yield


@contextmanager
def _open_process_group(device: torch.device, **options: Any) -> Iterator[None]:
    dist.init_process_group(_get_backend(device), **options)
    try:
        yield
    finally:
        gc.collect()  # The timed modules hold the group, whose threads can abort the process as Python exits.
        dist.destroy_process_group()


def calibrate_job(device: str | None, seconds: float) -> HardwareProfile:
    """As `calibrate`, in a process group of its own if torchrun started this process."""
    if "WORLD_SIZE" not in os.environ:
        return calibrate(device, seconds)
    with _open_process_group(select_local_device(device)):
        return calibrate(device, seconds)
