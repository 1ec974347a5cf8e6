from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from shardwright.planner.costs.sharing import CachedTable, SharedCacheSpec, estimate_shard_miss_rates
from shardwright.planner.traffic import synthetic
from shardwright.planner.traffic.profile import CacheCurve
from shardwright.planner.traffic.profiler import TrafficProfiler
from shardwright.planner.traffic.reuse import BACKLOG, BUDGET_BYTES, ReuseMeter, compute_level_capacity
from shardwright.planner.traffic.simulator import CacheSimulator
from shardwright.planner.traffic.tables import FeatureIds, ProfiledTable
from support.traffic import generate_bursty_batches, generate_drifting_batches
from tests.planner.traffic.curves_helpers import BATCH, ROWS, profile_batches

KINDS = [synthetic.generate_steady_batches, generate_drifting_batches, generate_bursty_batches]


def sample(kind, exponent, steps=400, seed=0):
    return list(islice(kind(ROWS, exponent, BATCH, seed), steps))


def predict_likely_rates(curve, factor):
    return curve.get_miss_range([factor]).likely[0]


def simulate_miss_rates(streams, load_factor, algorithm="lru"):
    cache = CacheSimulator([ROWS] * len(streams), ROWS * len(streams) * load_factor, algorithm)
    for step, batch in enumerate(zip(*streams)):
        if step == len(streams[0]) // 2:
            cache.reset_counters()
        cache.step(batch)
    return cache.miss_rates


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("exponent", [0.0, 1.05])
def test_curve_matches_the_simulator(kind, exponent):
    batches = sample(kind, exponent)
    curve = CacheCurve(profile_batches(batches), BATCH)
    for factor in (0.02, 0.1, 0.3):
        assert predict_likely_rates(curve, factor) == pytest.approx(simulate_miss_rates([batches], factor)[0], abs=0.02)
    assert curve.expected_lookups == pytest.approx(np.mean([len(set(ids)) for ids in batches]))
    rates = curve.get_miss_range(np.linspace(0, 1, 101)).upper
    assert (rates[0], rates[-1]) == (1, 0) and np.all(np.diff(rates) < 1e-3)


@pytest.mark.parametrize("size", [BATCH // 4, BATCH * 8])
def test_curve_scales_to_another_batch_size(size):
    batches = sample(synthetic.generate_steady_batches, 1.05)
    curve = CacheCurve(profile_batches(batches), BATCH).at_batch_size(size)
    recut = list(np.concatenate(batches).reshape(-1, size))
    assert curve.expected_lookups == pytest.approx(np.mean([len(set(ids)) for ids in recut]), rel=0.02)
    assert predict_likely_rates(curve, 0.1) == pytest.approx(simulate_miss_rates([recut], 0.1)[0], abs=0.02)


def test_a_short_sample_says_so_and_still_describes_the_steady_state():
    batches = sample(synthetic.generate_steady_batches, 1.05, 800)
    curve = CacheCurve(profile_batches(batches[:20]), BATCH)
    assert curve.judged_load_factor == pytest.approx(len(set(np.concatenate(batches[:20]))) / ROWS, rel=0.01)
    assert predict_likely_rates(curve, 0.4) == pytest.approx(simulate_miss_rates([batches], 0.4)[0], abs=0.04)


def test_a_few_active_ids_in_a_tall_table_need_no_longer_sample():
    curve = CacheCurve(profile_batches(np.random.default_rng(0).integers(1000, size=(50, BATCH)), rows=10**9), BATCH)
    assert curve.judged_load_factor == 1
    assert curve.expected_miss_rate(1e-5) < 0.005


def predict_shared_miss_rates(streams, factor, algorithm="lru"):
    curves = [CacheCurve(profile_batches(batches), BATCH, algorithm).miss_curve() for batches in streams]
    shards = tuple(
        (CachedTable(replace(curve, miss_rates=curve.likely_miss_rates), ROWS, algorithm == "lfu"), ROWS)
        for curve in curves
    )
    return estimate_shard_miss_rates([SharedCacheSpec(factor * len(streams) * ROWS, shards)])


def test_tables_in_one_cache_match_the_simulator():
    streams = [sample(kind, exponent) for kind, exponent in zip(KINDS, (0.0, 1.2, 0.9))]
    truth = simulate_miss_rates(streams, 0.08)
    assert predict_shared_miss_rates(streams, 0.08) == pytest.approx(truth, abs=0.02)
    assert [predict_shared_miss_rates([batches], 0.08)[0] for batches in streams] != pytest.approx(truth, abs=0.05)


def test_the_first_table_gets_the_ways_of_a_cache_that_one_batch_overflows():
    streams = [sample(synthetic.generate_steady_batches, 1.1)] * 3
    factor = 0.5 * len(set(streams[0][0])) / ROWS
    truth = simulate_miss_rates(streams, factor)
    assert truth[0] < truth[2] - 0.05
    assert predict_shared_miss_rates(streams, factor) == pytest.approx(truth, abs=0.03)


@pytest.mark.parametrize("kinds", [[synthetic.generate_steady_batches], [generate_drifting_batches], KINDS])
def test_lfu_curves_match_the_simulator(kinds):
    streams = [sample(kind, 1.1) for kind in kinds]
    truth = simulate_miss_rates(streams, 0.02, "lfu")
    assert predict_shared_miss_rates(streams, 0.02, "lfu") == pytest.approx(truth, abs=0.04)
    assert predict_shared_miss_rates(streams, 0.02) != pytest.approx(truth, abs=0.04)


def test_an_lfu_curve_scales_to_a_larger_batch():
    batches = sample(synthetic.generate_steady_batches, 1.1)
    joined = [np.concatenate(batches[start : start + 8]) for start in range(0, len(batches), 8)]
    curve = CacheCurve(profile_batches(batches), 8 * BATCH, "lfu")
    assert predict_likely_rates(curve, 0.02) == pytest.approx(simulate_miss_rates([joined], 0.02, "lfu")[0], abs=0.03)


def test_sampled_levels_agree_with_exact_distances_in_bounded_memory():
    batches = sample(synthetic.generate_steady_batches, 0.9)
    exact = ReuseMeter(ROWS, 2**16)
    small = ReuseMeter(ROWS, 2**10)
    for ids in batches:
        exact.add(ids, np.array([BATCH]))
        small.add(ids, np.array([BATCH]))
        assert all(len(level.recent) + level.backlog <= (1 + BACKLOG) * 2**10 for level in small._levels)
        assert len(small.popularity._keys) <= 2**10
    sizes = [100, 3000, 20_000]
    small_sizes, *small_curves, _ = small.finish()
    exact_sizes, *exact_curves, _ = exact.finish()
    for actual, other, tolerance in zip(
        np.vstack(small_curves), np.vstack(exact_curves), (0.02, 0.03, 0.03, 0.03, 0.03), strict=True
    ):
        assert np.interp(sizes, small_sizes, actual) == pytest.approx(
            np.interp(sizes, exact_sizes, other), abs=tolerance
        )
    assert small.distinct == exact.distinct
    assert compute_level_capacity([10**8] * 5000) * 5000 * 8 < BUDGET_BYTES


@pytest.mark.parametrize("rows", [3, 40, 1000, 500_000])
@pytest.mark.parametrize("exponent", [0, 0.5, 1.05, 2, 4])
@pytest.mark.parametrize("batch, pooling", [(1024, 1), (256, 20)])
def test_distinct_ids_in_parts_of_a_larger_batch_match_direct_counts(rows, exponent, batch, pooling):
    random = np.random.default_rng(0)
    mass = np.cumsum(np.arange(1.0, rows + 1) ** -exponent)

    def draw(count, samples):
        return np.searchsorted(mass, random.random((count, samples * pooling)) * mass[-1])

    profiler = TrafficProfiler([ProfiledTable("t", rows, ("f",))])
    for ids in draw(16, batch):
        profiler.add({"f": FeatureIds(ids, np.full(batch, pooling))}, batch)
    traffic = profiler.finish().tables["t"]
    sizes = (batch << 5 >> halvings for halvings in range(11))
    counted = {
        size: np.mean([len(np.unique(ids)) for ids in draw(max(10, 16 * batch // size), size)]) for size in sizes
    }
    for ranks in (2, 8, 64):
        parts = CacheCurve(traffic, ranks * batch).miss_curve().distinct_in_parts[:6]
        for part, predicted in enumerate(parts, 1):
            count = counted[ranks * batch >> part]
            # In a part as long as the whole sample, the sample's own count is off by chance, as a Poisson one is.
            chance = 2 * count**0.5 if ranks >> part >= 16 else 1
            assert predicted == pytest.approx(count, rel=0.1, abs=chance)


@pytest.mark.parametrize("values", [1, 2, 7, 30])
@pytest.mark.parametrize("samples", [3000, 100_000])
def test_a_column_with_few_values_hardly_misses(values, samples):
    traffic = profile_batches([np.random.default_rng(0).integers(values, size=samples)], rows=10**6)
    for size in (32, 4096, 65_536):
        curve = CacheCurve(traffic, size)
        assert curve.expected_miss_rate(0.001) < 0.002
        assert curve.expected_lookups <= 1.5 * values + 1
