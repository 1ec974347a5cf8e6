"""The differential suite's odd models and ragged batches, under each sharding type and with drawn kernels."""

from functools import partial
from itertools import product

import torch
import torch.distributed as dist

from support.differential import sharded
from support.differential.cases import generate_case
from support.differential.layouts import LAYOUTS, Trial

from .checks import Check, OnCpu, Outcome
from .training import list_differences

MODELS = 24  # for each number of ranks


def check_training(seed: int, device: torch.device) -> Outcome:
    outcome = Outcome()
    for layout in LAYOUTS:
        trial = Trial(generate_case(seed), str(dist.get_world_size()), layout, str(device))
        print(trial, flush=True)  # The log of a crash then names the layout.
        outcome.errors += [f"{layout}: {each}" for each in list_differences(trial, sharded.run_trial(trial))]
    return outcome


def list_checks(_device: torch.device) -> list[Check]:
    found = []
    for ranks, number in product((1, 2, 3), range(MODELS)):
        seed, on_cpu = ranks * 100 + number, OnCpu.COUNTS if (ranks, number) == (2, 0) else OnCpu.SKIPS
        found.append(Check(f"seed {seed}, world {ranks}", partial(check_training, seed), on_cpu, ranks))
    return found
