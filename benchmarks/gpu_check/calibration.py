"""`calibrate`, and then `measure`: the cost model's error with the new profile, and with the nearest preset."""

from functools import partial
from itertools import product

import torch

from shardwright.planner import calibrate
from shardwright.planner.calibration.calibrate import DEFAULT_SECONDS, find_nearest_preset
from shardwright.planner.calibration.hardware_profile import load_hardware

from .caches import LAYOUTS
from .checks import Check, OnCpu, Outcome, rehearse_if
from .jobs import CACHED, KERNELS, Job, Setup, generate_zipf_batches
from .memory import sample_case

PROFILE = "machine.json"
ERROR_PERCENT = 25  # The limit on a predicted time's error.
WARMING_STEPS = 120  # A cache starts empty, and the lower quartile of the steps counts.


def check_calibration(device: torch.device) -> Outcome:
    profile = calibrate(device, DEFAULT_SECONDS if device.type == "cuda" else 1)
    profile.save(PROFILE)
    outcome = Outcome({"profile": profile.model_dump(mode="json")})
    outcome.expect(
        "median error on unseen lookups, %", 100 * profile.accuracy["all lookups"].median, most=ERROR_PERCENT
    )
    return outcome


def check_prediction(calibrated: bool, kind: str, setup: Setup, device: torch.device) -> Outcome:
    hardware = load_hardware(PROFILE) if calibrated else find_nearest_preset(device)
    case = sample_case(kind, device)
    job, steps = Job(case, setup, device, generate_zipf_batches(case, 32)), 12
    if setup.kernel == CACHED and device.type == "cuda":
        steps = WARMING_STEPS
    (rank,) = job.planner.measure(
        job.module, job.sharders, job.plan, device=device, hardware=hardware, steps=steps
    ).ranks
    outcome = Outcome({"hardware": hardware.name, "predicted ms": rank.predicted_ms, "measured ms": rank.measured_ms})
    outcome.expect("error, %", 100 * (rank.predicted_ms / rank.measured_ms - 1), -ERROR_PERCENT, ERROR_PERCENT)
    return outcome


def list_checks(_device: torch.device) -> list[Check]:
    found = [Check("calibrate", check_calibration, OnCpu.REHEARSES, timeout_seconds=240)]
    for calibrated, kind, layout, kernel in product((True, False), ("bags", "sequences"), LAYOUTS, KERNELS):
        name = f"measure, {'calibrated' if calibrated else 'preset'}, {kind}, {layout}, {kernel}"
        run = partial(check_prediction, calibrated, kind, Setup(layout, kernel, load_factor=0.1))
        found.append(Check(name, run, rehearse_if((kind == "bags") == calibrated and kernel == CACHED)))
    return found
