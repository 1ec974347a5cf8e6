"""How planning time and memory grow with tables and ranks, and how much replanning moves.

    python benchmarks/planning_scale.py [growth | replanning]

Each size is a first call of `Planner.plan` in a process of its own. Peak memory includes torch and the model.
"""

import multiprocessing
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

from benchmarks.planning_cases import Case
from shardwright.planner import Planner
from support.harness import create_parser, print_versions

GROWTH = [
    Case(tables, world, hbm_share, batch_size=65_536 // world)
    for hbm_share in (None, 0.7)
    for tables, world in ((100, 96), (1000, 8), (1000, 96), (1000, 1024), (10_000, 96), (10_000, 1024))
    if not hbm_share or tables > 4 * world
]
REPLANNING = [Case(105, 8), Case(105, 8, 0.6), Case(420, 32), Case(420, 16, 0.8), Case(1050, 64, 0.5, batch_size=512)]


def grow(case: Case) -> str:
    warnings.simplefilter("ignore")
    model, sharders, arguments = case.build()
    planner = Planner(**arguments, quiet=True)
    start = time.perf_counter()
    planner.plan(model, sharders)
    planner.report.summary()
    seconds = time.perf_counter() - start
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    gap = planner.report.as_dict()["summary"]["gap"]
    return f"{case.name:22} {seconds:6.2f} s {peak_mb:6.0f} MiB   {gap:.1%} above the bound"


def replan(case: Case) -> str:
    warnings.simplefilter("ignore")
    model, sharders, arguments = case.build(case.tables * 20 // 21)
    previous = Planner(**arguments, quiet=True).plan(model, sharders)
    existing = sum(weight.nbytes for weight in model.parameters())
    model, sharders, arguments = case.build()
    planners = [Planner(**arguments, previous=previous_plan, quiet=True) for previous_plan in (None, previous)]
    for planner in planners:
        planner.plan(model, sharders)
    unconstrained, replanned = (planner.report.as_dict()["summary"] for planner in planners)
    return (
        f"{case.name:22} {replanned['moved_bytes'] / existing:6.1%} of the bytes move; "
        f"{replanned['step_ms'] / unconstrained['step_ms']:.3f} of a fresh plan's modelled step; "
        f"{replanned['planning_seconds']:.1f} s"
    )


def main() -> None:
    parts = {
        "growth": ("Tables x ranks", grow, GROWTH),
        "replanning": ("After adding 5% more tables", replan, REPLANNING),
    }
    parser = create_parser(__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    print_versions()
    multiprocessing.set_forkserver_preload(["shardwright.planner.api"])
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        for title, measure, cases in [parts[chosen]] if chosen else parts.values():
            print(title)
            for line in pool.map(measure, cases):
                print(line, flush=True)


if __name__ == "__main__":
    main()
