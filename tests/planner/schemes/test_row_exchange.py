"""Row exchange in the planner, against the runtime's own bands, stacks and outputs."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from torchrec import KeyedJaggedTensor, PoolingType
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.sharding_plan import get_default_sharders

from shardwright.kernels.routing.bands import get_band_ranges
from shardwright.planner import profile_traffic
from shardwright.planner.calibration.hardware_profile import load_hardware
from shardwright.planner.common.errors import InvalidInputError
from shardwright.planner.costs.evaluation import USES
from shardwright.planner.costs.sent import count_sent_bytes
from shardwright.planner.files.schema import FusedParams
from shardwright.planner.files.table_list import read_table_list
from shardwright.planner.inputs.cluster import HBM, Cluster
from shardwright.planner.inputs.hardware import PRESETS
from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.tables import Constraints, Feature, MissCurve, Table
from shardwright.planner.inputs.tbe import TbeSettings
from shardwright.planner.inputs.zch import Zch, create_shardwright_runtime
from shardwright.planner.planning.core import evaluate_plan, plan_tables
from shardwright.planner.planning.replanning import count_moved_bytes
from shardwright.planner.schemes.compute_kernels import CACHED, FUSED
from shardwright.planner.schemes.row_exchange import ROW_EXCHANGE
from shardwright.planner.schemes.row_wise import ROW_WISE
from shardwright.planner.schemes.scheme import Placement
from shardwright.planner.schemes.support import list_supported_options
from shardwright.planner.search import Effort
from shardwright.planner.traffic.synthetic import sample_zipf_ranks
from shardwright.sharders import default_sharders
from support.rank_lookups import RankLookups
from tests.planner.cases import (
    constrain_to,
    create_bags,
    create_model,
    create_planner,
    create_topology,
    plan_collection,
)
from tests.planner.costs.memory_helpers import assert_true_memory
from tests.planner.problems import GIB, create_cluster

BATCH = 2048
ROW_WISE_ADAGRAD = TbeSettings("exact_row_wise_adagrad")


def spread(scheme, table, world):
    return Placement(scheme, FUSED, tuple(range(world)), scheme.split_rows(table, world), (table.dim,))


def evaluate_exchanged(table, world=4):
    return evaluate_plan(Problem((table,), create_cluster(world, GIB), BATCH), [spread(ROW_EXCHANGE, table, world)])


def draw_zipf_batch(random, rows, exponent, samples):
    ids = torch.from_numpy(sample_zipf_ranks(random, rows, exponent, samples))
    return KeyedJaggedTensor(["a"], ids, lengths=torch.ones(samples, dtype=torch.int32))


@pytest.mark.parametrize(("rows", "world"), [(1, 2), (3, 8), (64, 4), (1000, 3), (12_517, 7)])
def test_moved_bytes_follow_the_runtimes_bands(rows, world):
    table, (starts, owners) = Table("b", rows, 8), get_band_ranges("b", rows, world)
    before = spread(ROW_WISE, table, world)
    row_ranges = [range(shard.row, shard.row + shard.rows) for shard in before.shards()]
    moving = sum(row not in row_ranges[rank] for row, rank in enumerate(owners.repeat(np.diff(starts, append=rows))))
    assert count_moved_bytes(table, before, spread(ROW_EXCHANGE, table, world)) == moving * 8 * 4


def test_zch_slots_stay_where_row_wise_has_them():
    table = Table("a", 1001, 8, zch=Zch(1001, runtime=create_shardwright_runtime()))
    assert count_moved_bytes(table, spread(ROW_WISE, table, 4), spread(ROW_EXCHANGE, table, 4)) == 0


@pytest.mark.parametrize("zch", [Zch(1000, "hash"), Zch(1000, runtime=create_shardwright_runtime(is_batched=False))])
def test_only_slot_tables_are_exchanged(zch):
    table = Table("a", 1000, 8, zch=zch, constraints=Constraints(("row_exchange",)))
    with pytest.raises(InvalidInputError, match="built-in MCH policies"):
        plan_tables(Problem((table,), create_cluster(4, GIB), BATCH))


@pytest.mark.parametrize(("zch", "request_bytes"), [(None, 4), (Zch(10**5, runtime=create_shardwright_runtime()), 16)])
def test_bytes_on_paper(zch, request_bytes):
    curve = MissCurve((0, 1), (1, 0), 900, distinct_in_parts=(600, 400))
    table = Table("a", 10**5, 32, dtype="fp16", settings=TbeSettings(output_dtype="fp16"), zch=zch, miss_curve=curve)
    for variant, passes in ((table, 2), (replace(table, frozen=True), 1)):
        plan = evaluate_exchanged(variant)
        # Each of four ranks sends three quarters of its ids and fp32 rows.
        assert count_sent_bytes(plan.model.workload, plan.placements) == 3 * 400 * (request_bytes + passes * 128)


@pytest.mark.parametrize("world", [2, 3, 8])
def test_owners_get_the_requests_that_the_profile_predicts(world):
    random = np.random.default_rng(0)
    rows = 50_000
    model = create_model(sparse=create_bags(a=(50_000, 16)))
    (profiled,) = profile_traffic(model, [draw_zipf_batch(random, rows, 1.2, BATCH) for _ in range(24)]).values()
    constraints = {"a": replace(profiled, sharding_types=["row_exchange"])}
    planner = create_planner(create_topology(world, "cpu"), BATCH, constraints=constraints)
    sharders = default_sharders()
    plan = planner.plan(model, sharders)
    batch = draw_zipf_batch(random, rows, 1.2, BATCH * world)
    requests = [
        RankLookups(model, plan, sharders, rank, "cpu").create_inputs(batch)[0].indices for rank in range(world)
    ]
    assert sum(map(len, requests)) == sum(len(variant.unique()) for variant in batch.values().chunk(world))
    expected = planner._job_for(model, sharders).evaluate(plan).model.workload.rank_distinct_ids[0]
    assert np.mean(list(map(len, requests))) == pytest.approx(expected, rel=0.06)


def test_buffers_hold_a_batch_with_no_repeats_whatever_the_profile_says():
    def get_buffer_bytes(rows, distinct):
        curve = MissCurve((0, 1), (1, 0), distinct, distinct_in_parts=(distinct, distinct))
        plan = evaluate_exchanged(Table("a", rows, 128, (Feature(10),), miss_curve=curve))
        return plan.evaluation.rank_bytes[USES.index("buffers"), HBM, 0]

    assert get_buffer_bytes(10**6, 5) == get_buffer_bytes(10**6, 5000) > 4 * BATCH * 10 * 128 * 4
    assert get_buffer_bytes(100, 5) < get_buffer_bytes(10**6, 5) / 5


def test_cached_tables_share_a_cache_as_the_runtime_stacks_them():
    tables = {"a": (5001, 16), "b": (3, 16, {"pooling": PoolingType.MEAN}), "c": (700, 16), "wide": (900, 64)}
    constraints = {name: constrain_to("row_exchange", CACHED.name, 0.3) for name in tables}
    constraints["c"] = replace(constraints["c"], output_dtype=SparseType.FP16)
    model = create_model(sparse=create_bags(**tables))
    sharders = default_sharders()
    planner = create_planner(create_topology(4), constraints=constraints)
    assert_true_memory(model, sharders, planner.plan(model, sharders), planner.report)
    assert [row["shared_with"] for row in planner.report.as_dict()["cached_tables"]] == [2, 2, 2, 0]


def load_first_version_cpu(directory):
    """The preset as a profile from before whole steps were timed."""
    stored = json.loads((Path(__file__).parents[3] / "planner/inputs/cpu_profile.json").read_text())
    hardware = stored["hardware"]
    hardware["kernel_costs"] = {
        kind: costs for kind, costs in hardware["kernel_costs"].items() if "routing" not in kind
    }
    del hardware["join_ns"]
    (directory / "machine.json").write_text(json.dumps(stored | {"version": 1}))
    return load_hardware(directory / "machine.json")


@pytest.mark.parametrize("hardware", ["cpu", "first version", "h100-80"])
def test_repeated_ids_are_exchanged_and_long_bags_of_rare_ids_are_not(hardware, tmp_path):
    hardware = PRESETS.get(hardware) or load_first_version_cpu(tmp_path)
    cluster = Cluster.create_uniform(hardware, 16, 8, 64 * GIB, 64 * GIB)

    def plan_schemes(rows, pooling):
        tables = tuple(Table(f"t{i}", rows, 128, (Feature(pooling),), settings=ROW_WISE_ADAGRAD) for i in range(32))
        return {placed.scheme for placed in plan_tables(Problem(tables, cluster, 8192), effort=Effort(0.1)).placements}

    assert plan_schemes(1000, 1) == {ROW_EXCHANGE}
    assert ROW_EXCHANGE not in plan_schemes(10**7, 30)


def test_the_report_gives_the_bytes_saved():
    _, metrics = plan_collection(create_bags(a=(3, 256)), create_topology(2, "cpu"), batch_size=2048)
    # A sample's id, length, vector and gradient; against three rows with their ids and gradients.
    saving = 2048 * (4 + 4 + 2 * 1024) / (3 * (4 + 2 * 1024))
    assert metrics["tables"][0]["reason"] == f"exchange: {saving:.0f}x fewer bytes"


def test_a_plan_file_carries_it_and_other_sharders_refuse_it(tmp_path):
    model = create_model(sparse=create_bags(a=(1001, 64)))
    path = tmp_path / "plan.json"
    planner = create_planner(create_topology(4), constraints={"a": constrain_to("row_exchange")})
    loader = create_planner(create_topology(4))
    plan = planner.plan(model, default_sharders())
    planner.save(model, default_sharders(), plan, path)
    assert json.loads(path.read_text())["version"] == 3
    entry = loader.load(model, default_sharders(), path).plan["sparse"]["a"]
    assert entry.sharding_type == "row_exchange"
    assert [shard.shard_sizes[0] for shard in entry.sharding_spec.shards] == [251, 251, 251, 248]
    with pytest.raises(PlannerError, match="its sharder does not offer row_exchange"):
        loader.load(model, get_default_sharders(), path)
    replanner = create_planner(create_topology(4), constraints={"a": constrain_to("row_exchange")}, previous=path)
    replanner.plan(model, default_sharders())
    assert replanner.report.as_dict()["summary"]["moved_bytes"] == 0


def test_table_lists_offer_it_only_if_their_sharders_have_it(tmp_path):
    def is_supported(path):
        (table,) = read_table_list(path).build_tables(FusedParams())
        return (ROW_EXCHANGE, FUSED) in list_supported_options(table)

    for sharders, expected in ((default_sharders(), True), (get_default_sharders(), False)):
        create_planner().export_tables(create_model(sparse=create_bags(a=(100, 8))), sharders, tmp_path / "tables.json")
        assert is_supported(tmp_path / "tables.json") == expected
    # Exported by the first release for TorchRec's sharders, which it does not name. Never regenerate it.
    first_version = Path(__file__).parents[1] / "files" / "tables_version_1.json"
    assert not is_supported(first_version)
    assert "No row exchange" in read_table_list(first_version).notes[0]
