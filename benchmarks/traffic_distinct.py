"""Predicted distinct ids in a half to a 64th of the global batch, against their exact mean. Row exchange sends these.

python benchmarks/traffic_distinct.py [--seed 1000]

Each profile has 16 batches of one rank's size, and the global batch is 2 to 64 times as large.
"""

from collections import defaultdict
from itertools import product

import numpy as np
from tabulate import tabulate

from shardwright.planner.traffic.profile import CacheCurve
from shardwright.planner.traffic.profiler import TrafficProfiler
from shardwright.planner.traffic.tables import FeatureIds, ProfiledTable
from support.harness import create_parser

ROW_COUNTS = (3, 40, 1000, 100_000, 2_000_000)
SKEWS = (0, 0.5, 0.9, 1.05, 1.2, 1.5, 2, 3, 4)
SHAPES = ((256, 1), (2048, 1), (8192, 1), (512, 20))  # samples in a batch, and ids in a bag
BATCHES = 16
HALVINGS = 6
MANY = 100


def measure_errors(seed: int) -> dict[tuple[str, str], list[float]]:
    random = np.random.default_rng(seed)
    errors_by_case = defaultdict(list)
    for rows, skew, (batch, pooling) in product(ROW_COUNTS, SKEWS, SHAPES):
        shares = np.arange(1.0, rows + 1) ** -skew
        shares /= shares.sum()
        profiler = TrafficProfiler([ProfiledTable("table", rows, ("ids",))])
        for ids in random.choice(rows, (BATCHES, batch * pooling), p=shares):
            profiler.add({"ids": FeatureIds(ids, np.full(batch, pooling))}, batch)
        traffic = profiler.finish().tables["table"]
        absent = np.log1p(-shares)
        exact = {2.0**power: -np.expm1(2.0**power * batch * pooling * absent).sum() for power in range(-5, 6)}
        for ranks in (2, 4, 8, 16, 32, 64):
            parts = CacheCurve(traffic, ranks * batch).miss_curve().distinct_in_parts[:HALVINGS]
            for halvings, predicted in enumerate(parts, 1):
                batches = ranks / 2**halvings
                part = "one rank's batch" if batches == 1 else "smaller" if batches < 1 else "larger"
                count = f"{MANY} or more" if exact[batches] >= MANY else f"under {MANY}"
                errors_by_case[count, part].append(predicted / exact[batches] - 1)
    return errors_by_case


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--seed", type=int, default=1000)
    lines = [
        (
            *case,
            len(case_errors),
            f"{np.mean(case_errors):+.1%}",
            f"{np.mean(np.abs(case_errors) <= 0.1):.1%}",
            f"{max(case_errors, key=abs):+.1%}",
        )
        for case, case_errors in sorted(measure_errors(parser.parse_args().seed).items())
    ]
    print(tabulate(lines, ("distinct ids", "part", "cases", "mean error", "within 10%", "worst")))


if __name__ == "__main__":
    main()
