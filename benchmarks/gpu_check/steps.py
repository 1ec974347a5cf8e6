"""Training steps beside TorchRec's: on one rank, on 8 replayed ranks, and over NCCL if there are several GPUs."""

from functools import partial

import torch

from benchmarks.gpu_steps.comparison import ROUND_STEPS, compare_variants
from benchmarks.gpu_steps.variants import Variant
from benchmarks.gpu_steps.workloads import WORKLOADS

from .checks import Check, OnCpu, Outcome

MAX_ERROR = 1e-3
REPLAYED_WORLD_SIZE = 8
TIMEOUT_SECONDS = 300
# A workload, options for both libraries, and further options for each of TorchRec's variants and for Shardwright's.
ONE_RANK_CASES = (
    ("criteo-128", "", [""], ""),
    ("criteo-128", "+dlrm", [""], ""),
    ("criteo-ragged", "", [""], ""),
    ("criteo-mixed-widths", "", [""], ""),
    ("histories-ragged", "", ["", "+dedup"], ""),
    ("zch", "", [""], ""),
    ("cached", "", [""], ""),
    ("cached", "", ["", "+prefetch"], "+adaptive+prefetch"),
    ("cached", "+adam", [""], ""),
    ("cached", "+adam", [""], "+adaptive+prefetch"),
)
MULTI_RANK_CASES = (
    ("criteo-128", "", [""], ""),
    ("criteo-multi-hot", "", [""], ""),
    ("histories", "", ["", "+dedup"], ""),
    ("criteo-128", "+dlrm", [""], ""),
    ("criteo-ragged", "", [""], ""),
    ("criteo-mixed-widths", "", [""], ""),
    ("zch", "", [""], ""),
)
NETWORK_CASES = tuple((name, "+network", *options) for name, _, *options in MULTI_RANK_CASES[:3])


def check_step(name: str, variants: list[Variant], replays: bool, device: torch.device) -> Outcome:
    """The last of `variants` must learn what TorchRec does, and be as fast as the best of the others."""
    on_gpu = device.type == "cuda"
    workload = WORKLOADS[name] if on_gpu else WORKLOADS[name].scale(0.0002)
    *baselines, result = compare_variants(workload, variants, device, replays, ROUND_STEPS if on_gpu else 1)
    outcome = Outcome({"results": [*baselines, result]})
    if not result.get("error", 0) < MAX_ERROR:
        outcome.errors.append(f"the outputs after two steps differ from TorchRec's by {result['error']:.2g}")
    link = "measured" if not replays else "network" if "network" in variants[-1].options else "nvlink"
    baseline_ms = min(baseline["step_ms"][link] for baseline in baselines)
    outcome.expect(f"speed-up ({link})", baseline_ms / result["step_ms"][link], least=1)
    return outcome


def list_checks(device: torch.device) -> list[Check]:
    gpu_count = torch.cuda.device_count() if device.type == "cuda" else 0
    replayed_world_size = REPLAYED_WORLD_SIZE if gpu_count else 2
    groups = [("1 rank", 1, False, ONE_RANK_CASES)]
    if gpu_count > 1:
        groups.append((f"{gpu_count} NCCL ranks", gpu_count, False, MULTI_RANK_CASES))
    groups.append(
        (f"{replayed_world_size} replayed ranks", replayed_world_size, True, MULTI_RANK_CASES + NETWORK_CASES)
    )
    step_checks = []
    for label, world_size, replays, cases in groups:
        for index, (name, shared_options, baseline_options, options) in enumerate(cases):
            variants = [Variant.parse(f"torchrec{shared_options}{baseline}") for baseline in baseline_options]
            variants.append(Variant.parse(f"shardwright{shared_options}{options}"))
            step_checks.append(
                Check(
                    f"{label}, {name}, {variants[-1]}",
                    partial(check_step, name, variants, replays),
                    OnCpu.REHEARSES if index == 0 else OnCpu.SKIPS,
                    world_size,
                    TIMEOUT_SECONDS,
                    replays,
                )
            )
    return step_checks
