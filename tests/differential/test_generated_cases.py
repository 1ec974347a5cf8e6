"""The quick set. `python -m tests.differential --cases 1000` runs more cases, each under every layout."""

import os
import signal
import time

import torch.distributed as dist

from support.differential import sharded
from support.differential.cases import Case, Collection, Table, generate_case
from support.differential.layouts import SHARDING_TYPES, TOPOLOGIES, UNCONSTRAINED_LAYOUTS, Trial

from .launch import run_trials, summarize_failures

CASE_COUNT = 35


def test_every_plan_trains_the_same_model():
    trials = []
    for seed in range(CASE_COUNT):
        case, (round_index, topology_index) = generate_case(seed), divmod(seed, len(TOPOLOGIES))
        layouts = (
            UNCONSTRAINED_LAYOUTS[(round_index + topology_index) % len(UNCONSTRAINED_LAYOUTS)],
            SHARDING_TYPES[seed % len(SHARDING_TYPES)],
            "mixed",
        )
        trials += [
            Trial(case, "1", "table_wise"),
            *(Trial(case, list(TOPOLOGIES)[topology_index], layout) for layout in layouts),
        ]
    results = run_trials(trials)
    assert not (failures := summarize_failures(results)), failures
    assert {sharding_type for result in results for sharding_type, _ in result.plan.values()} == set(SHARDING_TYPES)


def run_with_injected_fault(trial):
    if dist.get_rank() == 1:
        if trial.generated_case.seed == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        if trial.generated_case.seed == 2:
            raise ValueError("broken")
    record = sharded.run_trial(trial)
    if trial.generated_case.seed == 3:
        for _, shard in (pair for shards in record.final_state.values() for pair in shards):
            shard += 1e-4
    return record


def sleep_forever(_trial):
    time.sleep(600)


def test_a_failure_is_attributed_to_its_trial_and_later_trials_run():
    collections = (Collection((Table("t", 9, 8, ("f",)),)),)
    trials = [Trial(Case(seed, collections), "2", "table_wise") for seed in range(5)]
    causes = [
        [cause.split(" (")[0] for cause in result.problems]
        for result in run_trials(trials, run_trial=run_with_injected_fault)
    ]
    assert causes == [[], ["Segmentation fault"], ["ValueError: broken"], ["final weights differ"], []]
    assert [
        list(result.problems) for result in run_trials(trials[:2], timeout_seconds=0.5, run_trial=sleep_forever)
    ] == [["hang"]] * 2
