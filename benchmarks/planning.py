"""Plan quality and planning time, beside TorchRec's default, dynamic-programming and cache scale-up proposers.

    python benchmarks/planning.py [--quick]

Every plan is priced twice: by TorchRec's estimators and by the built-in model. Both step times are modelled.
Planning time is measured, on a first call in a process of its own. TorchRec's search is stopped after 60 s.
"""

import io
import logging
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from tabulate import tabulate
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.proposers import DynamicProgrammingProposer, EmbeddingOffloadScaleupProposer
from torchrec.distributed.planner.shard_estimators import EmbeddingPerfEstimator, EmbeddingStorageEstimator
from torchrec.distributed.planner.types import PlannerError

from benchmarks.planning_cases import Case
from shardwright.planner import Planner
from support.harness import create_parser, print_versions

QUICK = [Case(26, 8), Case(26, 8, 0.5), Case(26, 4, 0.5, statistics=True)]
CASES = [*QUICK, Case(26, 64), Case(100, 8), Case(100, 8, 0.7), Case(100, 16, 0.4, statistics=True), Case(300, 32, 0.6)]
DEFAULT = "TorchRec default"
DYNAMIC = "TorchRec dynamic programming"
SCALE_UP = "TorchRec scale-up"
SHARDWRIGHT = "Shardwright"
SHARDWRIGHT_ESTIMATED = "Shardwright, estimators="
PLANNERS = (DEFAULT, DYNAMIC, SCALE_UP, SHARDWRIGHT, SHARDWRIGHT_ESTIMATED)


class Result(NamedTuple):
    seconds: float
    estimated_ms: float  # by TorchRec's estimators
    built_in_ms: float
    fits: bool  # the memory that FBGEMM really allocates


def create_estimators(arguments: dict[str, Any]) -> list[Any]:
    kinds = (EmbeddingPerfEstimator, EmbeddingStorageEstimator)
    return [kind(arguments["topology"], arguments["constraints"]) for kind in kinds]


def make_planner(name: str, case: Case) -> Any:
    model, sharders, arguments = case.build()
    if name in (SHARDWRIGHT, SHARDWRIGHT_ESTIMATED):
        return Planner(**arguments, estimators=create_estimators(arguments) if name == SHARDWRIGHT_ESTIMATED else None)
    if name == SCALE_UP:  # It only grows caches, so it starts from the dynamic program's choices, with small ones.
        for table, entry in make_planner(DYNAMIC, case).plan(model, sharders).plan["sparse"].items():
            constraint = arguments["constraints"][table]
            constraint.sharding_types = [entry.sharding_type]
            constraint.compute_kernels = [entry.compute_kernel]
            constraint.cache_params.load_factor = 0.01
    proposers = {DYNAMIC: DynamicProgrammingProposer(), SCALE_UP: EmbeddingOffloadScaleupProposer()}
    return EmbeddingShardingPlanner(**arguments, proposer=proposers.get(name), timeout_seconds=60)


def attempt(name: str, case: Case) -> Result | None:
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    model, sharders, arguments = case.build()
    try:
        planner = make_planner(name, case)
        start = time.perf_counter()
        with redirect_stdout(io.StringIO()):  # the report is still rendered, and timed
            plan = planner.plan(model, sharders)
    except PlannerError:
        return None
    seconds = time.perf_counter() - start
    estimated, built_in = (
        Planner(**arguments, estimators=item).evaluate(model, sharders, plan).as_dict()["summary"]
        for item in (create_estimators(arguments), None)
    )
    return Result(seconds, estimated["step_ms"], built_in["step_ms"], built_in["fits"])


def summarise(results: dict[Case, dict[str, Result]]) -> None:
    def gain(field: str, shardwright_name: str, rivals: tuple[str, ...], cases: list[Case]) -> str:
        ratios = [
            min(getattr(results[rival], field) for rival in rivals if rival in results)
            / getattr(results[shardwright_name], field)
            for results in map(results.get, cases)
            if results and shardwright_name in results and rivals[0] in results
        ]
        return f"{geometric_mean(ratios):.2f}x (least {min(ratios):.2f}x)" if ratios else "-"

    subsets = [list(results), [c for c in results if c.hbm_share], [c for c in results if c.tables >= 100]]
    measures = {
        "Step with estimators=, over the default's": ("estimated_ms", SHARDWRIGHT_ESTIMATED, (DEFAULT,)),
        "The same, over the best proposer's": ("estimated_ms", SHARDWRIGHT_ESTIMATED, (DEFAULT, DYNAMIC, SCALE_UP)),
        "Step by the built-in model, over the default's": ("built_in_ms", SHARDWRIGHT, (DEFAULT,)),
        "Planning time, over the default's": ("seconds", SHARDWRIGHT, (DEFAULT,)),
    }
    rows = [[label, *(gain(*measure, cases) for cases in subsets)] for label, measure in measures.items()]
    print("\n" + tabulate(rows, ["Gain, geometric mean", "all", "tight", "100 tables or more"]))
    for name in PLANNERS:
        plans = [results[name] for results in results.values() if name in results]
        print(f"{name}: {sum(not plan.fits for plan in plans)} of {len(plans)} plans overflow true memory")


def plot(results: dict[Case, dict[str, Result]], path: Path) -> None:
    figure = Figure((13, 1.5 + 0.55 * len(results)), layout="constrained")
    panels = {
        "estimated_ms": "Step by TorchRec's estimators (modelled ms)",
        "built_in_ms": "Step by the built-in model (modelled ms)",
        "seconds": "Planning time (measured s)",
    }
    for axes, (field, title) in zip(figure.subplots(1, 3, sharey=True), panels.items()):
        for number, (name, marker) in enumerate(zip(PLANNERS, "s^Dox")):
            points = [
                (getattr(f[name], field), row + 0.1 * (number - 2))
                for row, f in enumerate(results.values())
                if name in f
            ]
            axes.plot([x for x, _ in points], [y for _, y in points], marker, label=name)
        axes.set(xscale="log", xlabel=title, yticks=range(len(results)), yticklabels=[case.name for case in results])
        axes.grid(axis="x", alpha=0.3)
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(PLANNERS))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--quick", action="store_true", help="only the smallest cases")
    parser.add_argument("--plot", type=Path, default=Path("results/planning.png"))
    options = parser.parse_args()

    print_versions()
    multiprocessing.set_forkserver_preload(["shardwright.planner.api"])
    results: dict[Case, dict[str, Result]] = {}
    print(f"{'tables x ranks':28} {'planner':30} {'seconds':>8} {'estimators ms':>14} {'built-in ms':>12}  true memory")
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        for case in QUICK if options.quick else CASES:
            for name in (name for name in PLANNERS if case.statistics or name != SCALE_UP):
                line = "no plan"
                if result := pool.submit(attempt, name, case).result():
                    results.setdefault(case, {})[name] = result
                    line = "{:8.2f} {:14.3f} {:12.3f}  ".format(*result) + ("fits" if result.fits else "overflows")
                print(f"{case.name:28} {name:30} {line}", flush=True)
    summarise(results)
    plot(results, options.plot)
    print(f"Plot: {options.plot}")


if __name__ == "__main__":
    main()
