from dataclasses import replace

import numpy as np
import pytest

from shardwright.planner.calibration.fit import KernelTiming, compute_validation_errors, fit_costs, fit_kernels
from shardwright.planner.calibration.links import fit_collective
from shardwright.planner.calibration.shapes import draw_tables, draw_traffic, list_lookup_kinds
from shardwright.planner.costs.kernel_counts import get_lookup_kind
from shardwright.planner.inputs.hardware import NCCL, PRESETS, Collective, KernelCosts
from shardwright.planner.schemes.compute_kernels import DENSE
from shardwright.planner.traffic.synthetic import estimate_distinct_ids, fit_zipf_exponent, sample_zipf_ranks

KINDS = {
    "pooled fp32 sgd": KernelCosts({"calls": 1e5, "gathered": 0.1}, {"ids": 10, "updated": 0.5}),
    "pooled fp32 adagrad": KernelCosts({"calls": 1e5, "gathered": 0.1}, {"far_rows": 200, "updated": 4}),
    "dense fp32 sgd": KernelCosts({"outputs": 0.4}, {"dense_elements": 0.3}),
}
MACHINE = replace(PRESETS["cpu"], kernel_costs=KINDS)


def probes(seed, count):
    random = np.random.default_rng(seed)
    for number in range(count):
        for kind in KINDS:
            yield kind, number, draw_traffic(random, draw_tables(random, kind, 1), 1)


def test_fitting_a_known_machine_gives_its_times_through_the_cost_model():
    random = np.random.default_rng(1)
    timings = []
    for kind, number, probe in probes(0, 50):
        counts = probe.count_events()
        costs = KINDS[kind]
        ms = [sum(cost * counts[name] for name, cost in item.items()) / 1e6 for item in vars(costs).values()]
        disturbed = 3 if random.random() < 0.08 else 1
        timings.append(KernelTiming(kind, number, counts, *(item * disturbed * random.normal(1, 0.02) for item in ms)))
    fitted = replace(MACHINE, kernel_costs=fit_kernels(timings))
    errors = [abs(probe.predict_ms(fitted) / probe.predict_ms(MACHINE) - 1) for _, _, probe in probes(2, 15)]
    assert np.quantile(errors, 0.9) < 0.1
    assert all(0.002 < np.median(item) < 0.06 for item in compute_validation_errors(timings).values())


def test_held_out_errors_do_not_reward_memorising():
    counts = [{str(other): float(other == group) for other in range(5)} for group in range(5)]
    errors = compute_validation_errors(
        [KernelTiming("pooled fp32 sgd", group, counts[group], 1.0, 1.0) for group in range(5)]
    )
    assert errors["pooled fp32 sgd"] == pytest.approx([1] * 5)


def test_costs_are_never_negative():
    sizes = np.arange(1.0, 20)
    assert fit_costs(np.column_stack([np.ones(19), sizes]), 30 - sizes)[1] == 0


def test_a_collectives_curve_is_recovered():
    true = Collective(87, 2.1, 9, 0.5)
    wire = np.geomspace(1e-4, 30, 15)
    times = true.estimate_latency_ms(8) + wire * true.estimate_slowdown(wire)
    assert fit_collective(NCCL.all_to_all, 8, wire, times) == pytest.approx(true, rel=0.05)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_probe_is_priced_as_the_kind_that_it_was_drawn_for(device):
    for kind in list_lookup_kinds(device):
        probe = draw_tables(np.random.default_rng(0), kind, 1)
        assert get_lookup_kind(probe.tables[0], probe.kernels[0] == DENSE) == kind


def test_an_unmeasured_kind_is_priced_as_the_nearest():
    random = np.random.default_rng(0)
    probe = draw_traffic(random, draw_tables(random, "shared fp16 adagrad", 1), 1)
    only = replace(MACHINE, kernel_costs={"shared fp16 adagrad": KINDS["pooled fp32 adagrad"]})
    assert probe.predict_ms(MACHINE) == probe.predict_ms(only)


@pytest.mark.parametrize("rows, exponent", [(50, 0.5), (10**4, 0.0), (10**7, 1.0), (10**5, 1.4)])
def test_synthetic_traffic_has_the_distinct_ids_asked_for(rows, exponent):
    expected = estimate_distinct_ids(rows, exponent, 50_000)
    drawn = sample_zipf_ranks(np.random.default_rng(0), rows, fit_zipf_exponent(rows, 50_000, expected), 50_000)
    assert len(np.unique(drawn)) == pytest.approx(expected, rel=0.05)
