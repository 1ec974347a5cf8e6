"""Each range is checked against a simulation of the traffic that follows the sample."""

from pathlib import Path

import numpy as np
import pytest

from shardwright.planner.files.profiles import load_profile
from shardwright.planner.inputs.tables import Table
from shardwright.planner.traffic import reuse
from shardwright.planner.traffic.logs import LogReader
from shardwright.planner.traffic.profile import CacheCurve, TrafficProfile
from shardwright.planner.traffic.profiler import TrafficProfiler
from shardwright.planner.traffic.simulator import CacheSimulator
from shardwright.planner.traffic.summary import summarize_profile
from shardwright.planner.traffic.synthetic import sample_zipf_ranks, scatter_ranks
from shardwright.planner.traffic.table_lists import apply_traffic_profile
from shardwright.planner.traffic.tables import FeatureIds, ProfiledTable
from tests.planner.traffic.curves_helpers import profile_batches

ROWS = 10_000
BATCH = 256
LENGTH = 256 * 600
FACTORS = (0.05, 0.1, 0.2, 0.4)
FIRST_VERSION = Path(__file__).with_name("profile_version_1.json")


def sample_zipf_ids(rows, exponent, count=2 * LENGTH):
    return scatter_ranks(sample_zipf_ranks(np.random.default_rng(5), rows, exponent, count), ROWS)


def simulate_miss_rate(ids, factor):
    cache = CacheSimulator([ROWS], factor * ROWS)
    batches = ids[: len(ids) // BATCH * BATCH].reshape(-1, BATCH)
    for step, batch in enumerate(batches):
        if step == len(batches) // 2:
            cache.reset_counters()
        cache.step([batch])
    return cache.miss_rates[0]


@pytest.mark.parametrize(
    "ids, sampled, cause",
    [
        (lambda: sample_zipf_ids(ROWS, 0), LENGTH, ""),
        (lambda: sample_zipf_ids(ROWS, 0.9), LENGTH, ""),
        (lambda: sample_zipf_ids(np.linspace(1000, 5000, 2 * LENGTH), 0), LENGTH, "the traffic drifts"),
        (lambda: sample_zipf_ids(np.linspace(8000, 2000, 2 * LENGTH), 0.3), LENGTH, "the traffic drifts"),
        (lambda: sample_zipf_ids(ROWS, np.linspace(1.2, 0.7, 2 * LENGTH)), LENGTH, "the traffic drifts"),
        (lambda: np.sort(sample_zipf_ids(ROWS, 0, 2**17)), 2**16, "the log is sorted"),
        (lambda: sample_zipf_ids(ROWS, 0.9), 1500, "the sample is short"),
    ],
)
def test_the_range_holds_the_next_part_and_names_its_cause(ids, sampled, cause):
    sample, following = np.split(ids(), [sampled])
    curve = CacheCurve(profile_batches(np.array_split(sample, max(1, sampled // 4096)), ROWS), BATCH)
    lower, _, upper = curve.get_miss_range(FACTORS)
    actual = np.array([simulate_miss_rate(following, factor) for factor in FACTORS])
    assert np.all(lower <= actual + 1e-3) and np.all(actual <= upper + 1e-3)
    assert curve.range_cause.split(" and ")[0] == cause
    assert ((upper - lower).max() <= 0.03) == (not cause)


@pytest.mark.parametrize("max_uniform_fraction", [0.05, 0.25])
def test_steady_traffic_has_a_narrow_range_and_an_accurate_expected_rate(max_uniform_fraction):
    """Each block has an independent fraction of uniform ids, so there are bursts but no trend."""
    errors = []
    widths = []
    is_covered = []
    for seed in range(10):
        random = np.random.default_rng(seed)
        is_uniform = random.random(2 * LENGTH) < random.uniform(0.05, max_uniform_fraction, 64).repeat(LENGTH // 32)
        ranks = np.where(
            is_uniform, random.integers(ROWS, size=2 * LENGTH), sample_zipf_ranks(random, ROWS, 1.1, 2 * LENGTH)
        )
        sample, following = np.split(scatter_ranks(ranks, ROWS), 2)
        curve = CacheCurve(profile_batches(np.array_split(sample, 32), ROWS), BATCH)
        actual = simulate_miss_rate(following, 0.1)
        lower, _, upper = (rates[0] for rates in curve.get_miss_range([0.1]))
        errors.append(abs(curve.expected_miss_rate(0.1) - actual))
        widths.append(upper - lower)
        is_covered.append(lower <= actual <= upper)
    assert max(widths) <= 0.1 and sum(is_covered) >= 9
    # Under bursts the next period's rate is itself random, with a standard deviation above one point.
    assert (max(errors) if max_uniform_fraction == 0.05 else np.mean(errors)) <= 0.02


def test_planners_get_the_cautious_end_and_the_summary_both():
    traffic = profile_batches([sample_zipf_ids(np.linspace(1000, 3000, LENGTH), 0, LENGTH)], ROWS)
    curve = CacheCurve(traffic, BATCH)
    planned = curve.miss_curve(0.2)
    lower, likely, upper = np.array([planned.least_miss_rates, planned.likely_miss_rates, planned.miss_rates])
    index = planned.load_factors.index(0.2)
    assert np.all(lower <= likely + 1e-9) and np.all(likely <= upper + 1e-9) and np.all(np.diff(upper) <= 1e-9)
    assert upper[index] >= curve.expected_miss_rate(0.2) > likely[index] + 0.2
    text = " ".join(summarize_profile(TrafficProfile(tables={"t": traffic}), BATCH).split())
    assert (
        f"{100 * lower[index]:.1f}-{upper[index]:.1%}" in text
        and "changes over time for 't': the traffic drifts" in text
    )


def test_a_log_sorted_by_one_column_widens_the_ranges_of_the_others():
    def profile(users):
        profiler = TrafficProfiler([ProfiledTable(name, ROWS, (name,)) for name in ("user", "item")])
        ones = np.ones(LENGTH, int)
        profiler.add(
            {"user": FeatureIds(users, ones), "item": FeatureIds(sample_zipf_ids(ROWS, 0.9, LENGTH), ones)},
            LENGTH,
            4096,
        )
        return profiler.finish()

    users = np.random.default_rng(0).integers(ROWS, size=LENGTH)
    shuffled = profile(users)
    in_order = profile(np.sort(users))
    assert [CacheCurve(traffic.tables["item"], BATCH).range_cause for traffic in (shuffled, in_order)] == [
        "",
        "the log is sorted",
    ]
    assert "each id of 'user' in one run" in summarize_profile(in_order) and "sorted" not in summarize_profile(shuffled)


@pytest.mark.parametrize("memory", [2**9, 2**15])
def test_each_part_has_the_curve_of_its_own_time(memory):
    random = np.random.default_rng(0)
    meter = reuse.ReuseMeter(ROWS, memory)
    in_use = (1000, 2000, 4000, 8000)
    for count in in_use:
        for ids in random.integers(count, size=(32, 2048)):
            meter.add(ids, np.array([len(ids)]))
    sizes, _, parts, _ = meter.finish()
    misses = [np.interp(800, sizes, part) for part in parts]
    assert misses == pytest.approx([1 - 800 / count for count in in_use], abs=0.08)


def test_the_range_of_a_zch_hit_rate_holds_a_growing_set_of_ids():
    traffic = profile_batches([sample_zipf_ids(np.linspace(1000, 3000, LENGTH), 0, LENGTH)], 2000, zch_admission=1.0)
    curve = CacheCurve(traffic, BATCH)
    ((low, high),) = curve.estimate_zch_hit_ranges([2000])
    assert low < 2000 / 4500 and 0.8 < curve.estimate_zch_hit_rate(2000) < high


def test_a_profile_of_version_1_still_plans():
    """Written by the first release with --hash, from 20,000 draws of `zipf(ROWS, 0.9)`."""
    profile = load_profile(TrafficProfile, FIRST_VERSION)
    assert profile.version == 1 and LogReader.from_profile(profile, [FIRST_VERSION]).hash_ids
    (table,) = apply_traffic_profile([Table("user", 10**6, 8)], profile, BATCH)
    curve = table.miss_curve
    lower, likely, upper = (
        np.interp(0.001, curve.load_factors, rates)
        for rates in (curve.least_miss_rates, curve.likely_miss_rates, curve.miss_rates)
    )
    assert likely == pytest.approx(simulate_miss_rate(sample_zipf_ids(ROWS, 0.9), 0.1), abs=0.02)
    assert lower < likely < upper < lower + 0.06
    assert "Traffic: 20,000 samples" in summarize_profile(profile)
