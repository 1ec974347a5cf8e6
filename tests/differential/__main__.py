"""Trains generated models under every plan, and compares each with plain torch."""

import argparse
import logging
import multiprocessing
import sys
import time
from collections import Counter
from pprint import pprint

from support.differential.cases import generate_case
from support.differential.layouts import LAYOUTS, SHARDING_TYPES, TOPOLOGIES, Trial

from .launch import run_trials, summarize_failures

CASES_PER_LAUNCH = 50


def list_trials(seed, topology, layout):
    """Seeds cycle through the topologies. The table-wise trials are the baseline for initial weights."""
    topology = topology or list(TOPOLOGIES)[seed % len(TOPOLOGIES)]
    pairs = [
        ("1", "table_wise"),
        (topology, "table_wise"),
        *((topology, name) for name in ([layout] if layout else LAYOUTS)),
    ]
    if layout and layout.startswith("stock:"):
        pairs = [(topology, layout)]
    return [Trial(generate_case(seed), *pair) for pair in dict.fromkeys(pairs)]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--cases", type=int, default=1, help="one case is printed in full, with its plans and errors")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--world", choices=TOPOLOGIES, help="by default, each seed takes the next")
    parser.add_argument(
        "--layout",
        choices=[*LAYOUTS, *(f"stock:{sharding_type}" for sharding_type in SHARDING_TYPES)],
        help="by default, all",
    )
    options = parser.parse_args()
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    # Every crash costs a launch, which then need not import these again.
    multiprocessing.set_forkserver_preload([f"{__package__}.launch", "shardwright.planner.bridge.traffic"])
    seeds, results, start_time = range(options.first_seed, options.first_seed + options.cases), [], time.monotonic()
    for start in range(0, len(seeds), CASES_PER_LAUNCH):
        launch_seeds = seeds[start : start + CASES_PER_LAUNCH]
        results += run_trials(
            [trial for seed in launch_seeds for trial in list_trials(seed, options.world, options.layout)]
        )
        failure_count = sum(bool(result.problems) for result in results)
        elapsed_seconds = time.monotonic() - start_time
        print(f"To seed {launch_seeds[-1]}: {failure_count} of {len(results)} trials failed, {elapsed_seconds:.0f} s")
        sys.stdout.flush()
    if len(seeds) == 1:
        pprint(generate_case(seeds[0]), width=120)
        for result in results:
            print(result.trial, result.plan, *result.problems.values(), sep="\n    ")
    unconstrained_results = [
        result for result in results if result.trial.layout.removeprefix("stock:") not in (*SHARDING_TYPES, "mixed")
    ]
    print(
        "Chosen by the planner:",
        dict(Counter(sharding_type for result in unconstrained_results for sharding_type, _ in result.plan.values())),
    )
    print(summarize_failures(results) or "No failures.")
    return any(result.problems for result in results)


if __name__ == "__main__":
    sys.exit(main())
