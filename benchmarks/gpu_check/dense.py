"""The dense tower under each remat mode: its gradients, and planned against measured memory and time."""

from functools import partial
from itertools import product

import torch

from benchmarks import dense_gpu
from shardwright.planner.calibration.calibrate import find_nearest_preset
from shardwright.planner.dense import REMAT_PRESETS

from .checks import Check, Outcome, rehearse_if

# By precision, as a share of the gradients' norm. Compiled layers round at other places than eager ones.
GRADIENT_GAPS = {"bfloat16": 0.05, "tf32": 0.01}
MEMORY_PERCENT = 10  # The limit on the planned peak's error.
SMALL_SHAPES = {"HSTU": (2, 8, 16), "transformer": (2, 8, 16), "DCN": (8, 16)}


def check_tower(name: str, mode: str, precision: str, device: torch.device) -> Outcome:
    on_gpu = device.type == "cuda"
    size = {} if on_gpu else {"shape": SMALL_SHAPES[name], "layers": 2}
    # On CPU, compiling would take longer than all the other checks together.
    with torch.compiler.set_stance("default" if on_gpu else "force_eager"):
        figures = dense_gpu.run_trial(name, mode, precision, find_nearest_preset(device), device, **size)
    outcome = Outcome(figures)
    if not (gap := figures["gradients' gap"]) <= GRADIENT_GAPS[precision]:
        outcome.errors.append(f"the gradients differ from the plain tower's by {gap:.2g} of their norm")
    outcome.expect("error %", figures["error %"], -MEMORY_PERCENT, MEMORY_PERCENT)
    return outcome


def list_checks(_device: torch.device) -> list[Check]:
    """Modes that compile nothing come first, in case time runs out."""
    found = []
    for mode, precision, name in product(REMAT_PRESETS, GRADIENT_GAPS, dense_gpu.TOWERS):
        on_cpu = rehearse_if((name, precision) == ("DCN", "tf32") or (mode, name) == ("checkpoint", "HSTU"))
        run = partial(check_tower, name, mode, precision)
        found.append(Check(f"{name}, {mode}, {precision}", run, on_cpu, timeout_seconds=180))
    return found
