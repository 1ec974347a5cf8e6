"""The cost model against figures derived on paper or by simulation."""

from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest

from shardwright.planner.costs.host_link import estimate_row_transfer_ms
from shardwright.planner.costs.interconnect import Interconnect
from shardwright.planner.costs.model import COMPONENTS, DISTRIBUTION_COMPONENTS
from shardwright.planner.costs.skew import ASSUMED_ZIPF_EXPONENT, compute_zipf_curves
from shardwright.planner.inputs.hardware import HIDDEN_SHARE, NCCL, PRESETS, Collective, Collectives
from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.tables import Feature, Table
from shardwright.planner.planning.core import evaluate_plan
from shardwright.planner.schemes.compute_kernels import DENSE, FUSED, UVM
from shardwright.planner.schemes.data_parallel import DATA_PARALLEL
from shardwright.planner.schemes.row_wise import ROW_WISE
from shardwright.planner.schemes.scheme import Placement
from shardwright.planner.schemes.table_wise import TABLE_WISE
from tests.planner.problems import GIB, create_cluster, use_torchrec_sharders


def test_the_busiest_link_sets_the_pace():
    within, between = 1 / 300e6, 1 / 25e6  # ms per byte
    one_host = Interconnect(create_cluster(8, GIB))
    four_hosts = Interconnect(create_cluster(32, GIB, local=8))
    assert (
        one_host.estimate_all_to_all_ms_per_byte(range(8))
        == one_host.estimate_ring_ms_per_byte(range(8))
        == pytest.approx(within * 7 / 8)
    )
    assert four_hosts.estimate_all_to_all_ms_per_byte(range(32)) == pytest.approx(between * 24 / 32)
    assert four_hosts.estimate_ring_ms_per_byte(range(32)) == pytest.approx(between / 8 * 31 / 32)
    assert Interconnect(create_cluster(1, GIB)).estimate_all_to_all_ms_per_byte(range(1)) == 0


@pytest.mark.parametrize(("link", "measured_ms"), [(300, 2.31), (450, 1.49), (900, 0.834)])
def test_all_to_all_is_near_nccl_tests_at_512_mib_on_8_gpus(link, measured_ms):
    wire_ms = np.array(2**29 * 7 / 8 / (link * 1e6))
    assert NCCL.all_to_all.estimate_latency_ms(8) + wire_ms * NCCL.all_to_all.estimate_slowdown(
        wire_ms
    ) == pytest.approx(measured_ms, rel=0.1)


NONEMPTY_PARTS = 4000 * (1 - 0.75**10)  # of 4,000 bags of 10 ids, on one of four row shards


@pytest.mark.parametrize(
    ("uses_runtime", "sharding", "ranks", "input_bytes", "output_bytes"),
    [
        (False, TABLE_WISE, (0,), 8 * 40_000 + 4 * 4000, 4000 * 256),
        (False, ROW_WISE, (0, 1, 2, 3), 8 * 10_000 + 4 * 4000, 4000 * 256),
        (False, DATA_PARALLEL, (0, 1, 2, 3), 0, 400 * 256),
        (True, TABLE_WISE, (0,), 4 * 40_000 + 4 * 4000, 4000 * 256),
        (True, ROW_WISE, (0, 1, 2, 3), 4 * 10_000 + 4 * NONEMPTY_PARTS, NONEMPTY_PARTS * 256),
        (True, DATA_PARALLEL, (0, 1, 2, 3), 0, 400 * 256),
    ],
)
def test_collectives_carry_the_bytes_that_they_must(uses_runtime, sharding, ranks, input_bytes, output_bytes):
    cluster = create_cluster(4, GIB)
    ideal = Collective(0, 0, 0, 1)
    hardware = replace(cluster.hardware, collectives=Collectives(*[ideal] * 4), memory_bandwidth=1e15)
    table = Table("a", 400, 64, (Feature(10),))
    problem = Problem((table,), replace(cluster, hardware=hardware), 1000)
    row_counts = sharding.split_rows(table, sharding.count_row_shards(cluster))
    placement = Placement(sharding, FUSED if input_bytes else DENSE, ranks, row_counts, (64,))
    evaluation = evaluate_plan(problem if uses_runtime else use_torchrec_sharders(problem), [placement]).evaluation
    ms = dict(zip(COMPONENTS, evaluation.rank_ms[:, 0]))
    ms_per_byte = 3 / 4 / 300e6
    assert ms["input_dist"] == pytest.approx(input_bytes * ms_per_byte * (1 - HIDDEN_SHARE), abs=1e-10)
    assert ms["output_dist"] == pytest.approx(2 * output_bytes * ms_per_byte)
    assert evaluation.rank_link_ms[0] == pytest.approx(ms["input_dist"] + ms["output_dist"])


@pytest.mark.parametrize(("sharding", "ranks", "copy_count"), [(TABLE_WISE, (0,), 2), (ROW_WISE, (0, 1, 2, 3), 3)])
def test_torchrecs_copies_of_a_sequence_are_charged(sharding, ranks, copy_count):
    """Two permutes, and for row shards an `index_select`, each read and write the output and its gradient."""
    table = Table("a", 400, 64, (Feature(10),), pooling_mode="none")
    cluster = create_cluster(4, GIB)
    placement = Placement(sharding, FUSED, ranks, sharding.split_rows(table, len(ranks)), (64,))
    evaluation = evaluate_plan(use_torchrec_sharders(Problem((table,), cluster, 1000)), [placement]).evaluation
    copy_ms = evaluation.rank_ms[DISTRIBUTION_COMPONENTS, 0].sum() - evaluation.rank_link_ms[0]
    output_bytes = 40_000 * 256 / len(ranks)
    assert copy_ms == pytest.approx(copy_count * 4 * output_bytes / (cluster.hardware.memory_bandwidth * 1e6))


@pytest.mark.parametrize(
    ("row_bytes", "region_gib", "measured_gb_per_s"), [(512, 0.25, 54), (512, 2, 50), (512, 16, 16), (128, 16, 5.1)]
)
def test_host_rows_move_at_the_rates_measured_on_an_h100(row_bytes, region_gib, measured_gb_per_s):
    """The figures are for 65,536 random rows that a kernel reads from pinned memory, over PCIe 5."""
    row_ms = estimate_row_transfer_ms(PRESETS["h100-80"], np.array(row_bytes), np.array(region_gib * GIB))
    assert row_bytes / row_ms / 1e6 == pytest.approx(measured_gb_per_s, rel=0.15)


def test_a_ranks_offloaded_tables_make_one_host_region():
    cluster = replace(create_cluster(2, GIB), hardware=PRESETS["h100-80"])
    tables = tuple(Table(f"t{index}", 2 * GIB // 512, 128) for index in range(8))

    def estimate_first_table_ms(other_rank):
        ranks = [0] + [other_rank] * 7
        placements = [Placement(TABLE_WISE, UVM, (rank,), (t.rows,), (128,)) for rank, t in zip(ranks, tables)]
        return evaluate_plan(Problem(tables, cluster, 1000), placements).evaluation.table_ms[0]

    assert estimate_first_table_ms(other_rank=0) > 2 * estimate_first_table_ms(other_rank=1)


def test_narrow_rows_cross_the_host_link_no_sooner_than_the_floor():
    cluster = create_cluster(1, GIB)

    def fetch_ms(dim):
        placed = Placement(TABLE_WISE, UVM, (0,), (10**5,), (dim,))
        plan = evaluate_plan(Problem((Table("a", 10**5, dim),), cluster, 1000), [placed])
        return plan.evaluation.rank_ms[COMPONENTS.index("cache_fetch"), 0]

    link = cluster.hardware.host_link_bandwidth * cluster.hardware.host_link_efficiency
    assert fetch_ms(4) == fetch_ms(16)
    assert fetch_ms(512) / fetch_ms(4) == pytest.approx(2048 / link / cluster.hardware.least_host_row_ns)


def test_the_assumed_miss_curve_matches_a_simulated_lru():
    rows = 20_000
    ids = 500
    factor = 0.2
    weights = np.diff(np.arange(1, rows + 2) ** (1 - ASSUMED_ZIPF_EXPONENT))
    batches = np.random.default_rng(0).choice(rows, (200, ids), p=weights / weights.sum())
    cache = OrderedDict()
    counts = []
    for batch in map(set, batches.tolist()):
        counts.append((len(batch), len(batch - cache.keys())))
        for row in batch:
            cache[row] = cache.pop(row, None)
        while len(cache) > rows * factor:
            cache.popitem(last=False)
    distinct, missed = np.mean(counts[50:], 0)
    predicted, factors, rates = compute_zipf_curves(np.array([rows]), np.array([ids]))
    assert predicted[0] == pytest.approx(distinct, rel=0.02)
    assert np.interp(factor, factors[0], rates[0]) == pytest.approx(missed / distinct, abs=0.02)
