"""How often a profile's range of hit rates holds a replay of the next part of the log, and how wide it is.

python benchmarks/traffic_ranges.py [--seed 2000] [--logs 30] [--algorithm lru]

Each log is drawn at random: its height, skew, length and batch size. The replay is that of `plan --replay`: a cold
cache, scored on the second half. A replay that does not fill its cache is counted apart, as the report marks it too.
The range's constants were chosen on seeds under 100.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
from tabulate import tabulate

from shardwright.planner.costs.sharing import CachedTable, SharedCacheSpec, estimate_shard_miss_rates
from shardwright.planner.inputs.hardware import CACHE_WAYS
from shardwright.planner.traffic.logs import BATCH_SIZE
from shardwright.planner.traffic.profile import CacheCurve
from shardwright.planner.traffic.profiler import TrafficProfiler
from shardwright.planner.traffic.replay import FULL_OCCUPANCY
from shardwright.planner.traffic.simulator import CacheSimulator
from shardwright.planner.traffic.synthetic import sample_zipf_ranks, scatter_ranks
from shardwright.planner.traffic.tables import FeatureIds, ProfiledTable
from support.harness import create_parser

LOAD_FACTORS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)


def generate_steady(random, rows, skew, count):
    return sample_zipf_ranks(random, rows, skew, count)


def generate_widening(random, rows, skew, count):
    """The set of ids in use grows."""
    first = random.uniform(0.03, 0.3)
    active = rows * np.linspace(first, min(1, first * random.uniform(2, 6)), count)
    return sample_zipf_ranks(random, active, skew / 2, count)


def generate_narrowing(random, rows, skew, count):
    return generate_widening(random, rows, skew, count)[::-1]


def generate_changing_skew(random, rows, skew, count):
    return sample_zipf_ranks(random, rows, np.linspace(skew, abs(skew + random.uniform(-0.6, 0.6)), count), count)


def generate_turning_over(random, rows, skew, count):
    """New ids enter at the top, at a speed that changes."""
    entered = np.cumsum(np.linspace(*random.uniform(0, 0.05, 2), count))
    return (sample_zipf_ranks(random, rows, skew, count) - entered.astype(int)) % rows


def generate_wandering(random, rows, skew, count):
    """The skew takes a random walk, which no trend foretells."""
    walk = np.interp(np.linspace(0, 31, count), range(32), np.cumsum(random.normal(0, 0.02, 32)))
    return sample_zipf_ranks(random, rows, np.abs(skew + walk), count)


def generate_sort_key(random, rows, skew, count):
    return np.sort(scatter_ranks(sample_zipf_ranks(random, rows, skew / 2, count), rows))


def generate_sorted_by_user(random, rows, skew, count):
    """Items, and their users in the order in which they joined. Each has a taste, and later ones know more items."""
    user = np.sort(scatter_ranks(sample_zipf_ranks(random, count // 40, 0.5, count), count // 40))
    catalog_sizes = rows * (1 - random.uniform(0, 0.8) * (1 - user / user[-1]))
    taste = random.integers(rows, size=user[-1] + 1)[user] + sample_zipf_ranks(random, 200, 0.5, count)
    return np.where(
        random.random(count) < 0.3, taste % rows, sample_zipf_ranks(random, catalog_sizes, skew, count)
    ), user


def generate_short(random, rows, skew, count):
    """Steady, on some of the rows."""
    return sample_zipf_ranks(random, int(rows * random.uniform(0.3, 1)), skew, count)


def sample_with_uniform_ids(random, rows, skew, fractions):
    return np.where(
        random.random(len(fractions)) < fractions,
        random.integers(rows, size=len(fractions)),
        generate_steady(random, rows, skew, len(fractions)),
    )


def generate_bursty(random, rows, skew, count):
    """Each block has an independent fraction of uniform ids, so there is no trend."""
    fractions = random.uniform(0.05, random.uniform(0.1, 0.3), int(2 ** random.uniform(5, 9)))
    return sample_with_uniform_ids(random, rows, skew, fractions[np.arange(count) * len(fractions) // count])


def generate_periodic(random, rows, skew, count):
    """The fraction of uniform ids has a cycle, of which the sample covers 2 to 10."""
    phases = 2 * np.pi * (random.random() + np.linspace(0, random.uniform(4, 20), count))
    return sample_with_uniform_ids(random, rows, skew, 0.15 + random.uniform(0.02, 0.1) * np.sin(phases))


KINDS = (
    generate_steady,
    generate_widening,
    generate_narrowing,
    generate_changing_skew,
    generate_turning_over,
    generate_wandering,
    generate_sort_key,
    generate_sorted_by_user,
    generate_short,
)
KINDS += (generate_bursty, generate_periodic)


def profile_columns(columns: np.ndarray, rows: int, batch: int, algorithm: str) -> CacheCurve:
    """The first column's curve."""
    named = {str(index): FeatureIds(ids, np.ones(len(ids), int)) for index, ids in enumerate(columns)}
    profiler = TrafficProfiler([ProfiledTable(name, rows if name == "0" else 10**7, (name,)) for name in named])
    profiler.add(named, columns.shape[1], BATCH_SIZE)
    return CacheCurve(profiler.finish().tables["0"], batch, algorithm)


def simulate_miss_rate(ids: np.ndarray, rows: int, batch: int, slots: int, algorithm: str) -> tuple[float, bool]:
    cache = CacheSimulator([rows], slots, algorithm)
    batches = ids[: len(ids) // batch * batch].reshape(-1, batch)
    for step, batch_ids in enumerate(batches):
        if step == len(batches) // 2:
            filled = cache.occupancy >= FULL_OCCUPANCY
            cache.reset_counters()
        cache.step([batch_ids])
    return cache.miss_rates[0], filled or cache.miss_rates[0] < 0.01


def evaluate_load_factors(sample: np.ndarray, following: np.ndarray, rows: int, batch: int, algorithm: str):
    """Per load factor: the least, likely and most misses, the replay's, if it was warm and roomy, the cause."""
    statistics = profile_columns(sample, rows, batch, algorithm)
    curve = statistics.miss_curve()
    ends = (curve.least_miss_rates, curve.likely_miss_rates, curve.miss_rates)
    tenants = [CachedTable(replace(curve, miss_rates=rates), rows, algorithm == "lfu") for rates in ends]
    for factor in LOAD_FACTORS:
        slots = CACHE_WAYS * int(np.ceil(factor * rows / CACHE_WAYS))
        predicted = np.sort(
            estimate_shard_miss_rates([SharedCacheSpec(slots, ((tenant, rows),)) for tenant in tenants])
        )
        is_large = slots >= 1.5 * curve.distinct_ids
        expected = statistics.expected_miss_rate(slots / rows)
        yield (
            *predicted,
            expected,
            *simulate_miss_rate(following, rows, batch, slots, algorithm),
            is_large,
            curve.range_cause,
        )


def evaluate_random_log(kind, seed: int, algorithm: str):
    random = np.random.default_rng([seed, KINDS.index(kind)])
    rows = int(10 ** random.uniform(3.7, 4.7))
    batch = 2 ** int(random.integers(7, 12))
    length = int(random.uniform(150_000, 400_000))
    sampled = int(rows * random.uniform(0.05, 0.5)) if kind is generate_short else length
    columns = np.atleast_2d(kind(random, rows, random.uniform(0.3, 1.3), sampled + length))
    columns[0] = scatter_ranks(columns[0], rows)
    return evaluate_load_factors(columns[:, :sampled], columns[0, sampled:], rows, batch, algorithm)


def summarize_results(results: list[tuple]) -> list:
    *columns, causes = zip(*results)
    lower, likely, upper, expected, actual, warm, is_large = map(np.array, columns)
    # The report shows tenths of a point.
    is_covered = (lower - 0.0005 <= actual) & (actual <= upper + 0.0005)
    width = 100 * (upper - lower)[warm]
    named = Counter(cause.split(" and ")[0] or "none" for cause in causes).most_common(1)[0]
    return [
        warm.sum(),
        f"{is_covered[warm].mean():.0%}",
        f"{is_covered[warm & is_large].sum()} of {(warm & is_large).sum()}",
        f"{(actual > upper + 0.0005)[warm].mean():.0%}",
        f"{100 * np.abs(likely - actual)[warm].mean():.1f}",
        f"{np.median(width):.1f}",
        f"{np.mean(width <= 10):.0%}",
        f"{np.mean(np.abs(expected - actual)[warm & is_large] <= 0.02):.0%}",
        f"{is_covered[~warm].sum()} of {(~warm).sum()}",
        f"{named[0]} ({named[1] / len(causes):.0%})",
    ]


HEADINGS = ("log", "cases", "held", "held, over\n1.5 batches", "missed\nmore", "error of\nthe middle")
HEADINGS += ("median\nwidth", "at most\n10 wide", "expected rate\nwithin 2", "unfilled,\nheld", "usual cause")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--seed", type=int, default=2000, help="the first")
    parser.add_argument("--logs", type=int, default=30, help="of each kind")
    parser.add_argument("--algorithm", choices=("lru", "lfu"), default="lru")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.logs)
    lines = []
    for kind in KINDS:
        results = [case for seed in seeds for case in evaluate_random_log(kind, seed, options.algorithm)]
        lines.append([kind.__name__.removeprefix("generate_").replace("_", " "), *summarize_results(results)])
    print("Goals: 90% held, and on steady logs 10 points wide, and expected_miss_rate within 2. Simulated.")
    print(tabulate(lines, HEADINGS, disable_numparse=True))


if __name__ == "__main__":
    main()
