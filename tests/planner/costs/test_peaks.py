"""Plans fit at the peak of a job's life, and no sum of temporary peaks is held against them."""

import tracemalloc
from dataclasses import replace

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, construct_cache_state
from torchrec import DataType, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError

from shardwright.kernels.tbe.initial import Piece, initialise
from shardwright.planner import Planner
from shardwright.planner.bridge.host_memory import read_host_memory_bytes
from shardwright.planner.common.errors import InfeasiblePlanError
from shardwright.planner.costs.peaks import INITIALIZING
from shardwright.planner.inputs.cluster import HOST, reserve_memory
from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.sharder_support import TORCHREC_CAPABILITIES, SharderSupport
from shardwright.planner.inputs.tables import Constraints, Feature, Table
from shardwright.planner.inputs.tbe import TbeSettings
from shardwright.planner.inputs.zch import Zch, create_shardwright_runtime
from shardwright.planner.planning.choices import SearchInput
from shardwright.planner.planning.core import evaluate_plan, plan_tables
from shardwright.planner.report import Report
from shardwright.sharders import default_sharders
from tests.planner.cases import constrain_to, create_bags, create_model, create_planner, create_topology
from tests.planner.problems import GIB, MIB, create_cluster

CACHED = Constraints(compute_kernels=("fused_uvm_caching",), load_factor=0.01)
FUSED = Constraints(compute_kernels=("fused",))
TORCHREC_OPTIONS = SharderSupport(capabilities=TORCHREC_CAPABILITIES)


def figures(plan):
    return Report.from_plan(plan).as_dict()


def test_building_a_cache_takes_what_fbgemm_allocates():
    rows = [300_000, 100_000]
    tables = tuple(Table(f"t{item}", item, 16, constraints=CACHED) for item in rows)
    planned = plan_tables(Problem(tables, create_cluster(1, GIB), 64)).evaluation.temporary_bytes[HOST, INITIALIZING, 0]
    tracemalloc.start()
    construct_cache_state(rows, [EmbeddingLocation.MANAGED_CACHING] * 2, [0, 1])
    _, real = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert planned == pytest.approx(real, rel=0.01)


def test_a_cached_table_needs_room_to_be_built_beside_the_hosts_reserve():
    def plan_on(host_gib):
        cluster, _ = reserve_memory(create_cluster(1, 80 * GIB, host=host_gib * GIB), 0.15, 0)
        return plan_tables(Problem((Table("t", 1_050_000_000, 128, constraints=CACHED),), cluster, 64), explain=False)

    for host_gib in (504, 545):  # The weights take 500.7 GiB, and building the TBE 23.5 more.
        with pytest.raises(InfeasiblePlanError):
            plan_on(host_gib)
    plan = plan_on(553)
    assert "fullest host 524.1 GiB of 525.3 GiB (host 0, initializing)" in " ".join(str(Report.from_plan(plan)).split())
    assert figures(plan)["hosts"][0]["peak"]["bytes"] == 1_050_000_000 * (512 + 24)


def test_an_fp8_table_needs_room_for_its_fp32_copy():
    def plan_of(rows):
        table = Table("t", rows, 128, dtype="nfp8", settings=TbeSettings(optimizer="exact_row_wise_adagrad"))
        return plan_tables(Problem((table,), create_cluster(2, 78 * GIB, host=256 * GIB), 64))

    with pytest.raises(InfeasiblePlanError, match="HBM runs out while initializing"):
        plan_of(400_000_000)
    peak = figures(plan_of(200_000_000))["ranks"][0]["hbm_peak"]
    assert peak["phase"] == "initializing" and 100_000_000 * 128 * 5 < peak["bytes"] < 78 * GIB


def test_zch_tables_evict_in_bounded_passes_and_load_in_turn():
    slots = 2_000_000
    count = 20
    pass_slots = 2**23
    zch = Zch(slots, runtime=create_shardwright_runtime())
    tables = tuple(Table(f"t{n}", slots, 16, (Feature(),), zch=zch, constraints=FUSED) for n in range(count))
    allocated = count * slots * (64 + 24) / 2

    with pytest.raises(InfeasiblePlanError):
        plan_tables(Problem(tables, create_cluster(2, allocated + 20 * pass_slots), 64), explain=False)
    plan = plan_tables(Problem(tables, create_cluster(2, allocated + 50 * pass_slots), 64))
    for rank in figures(plan)["ranks"]:
        assert rank["hbm_peak"]["by_phase"]["evicting"] - rank["hbm_bytes"] == pytest.approx(40 * pass_slots, rel=0.01)
        assert rank["hbm_peak"]["by_phase"]["loading"] - rank["hbm_bytes"] == pytest.approx(48 * slots / 2, rel=0.02)


def test_loading_takes_the_memory_that_buffers_hold_during_a_step():
    def plan_in(hbm):
        rows = Constraints(("row_wise",))
        tables = tuple(
            Table(f"t{n}", 10**6, 64, zch=Zch(10**6), constraints=rows, support=TORCHREC_OPTIONS) for n in range(8)
        )
        return plan_tables(Problem(tables, create_cluster(2, hbm), 8192))

    unconstrained = plan_in(8 * GIB)
    peak = figures(unconstrained)["ranks"][0]["hbm_peak"]
    assert peak["phase"] == "evicting"
    assert plan_in(peak["bytes"] + MIB).placements == unconstrained.placements


def test_torchrecs_sharders_get_room_to_join_column_shards():
    limits = Constraints(("column_wise", "row_wise"), ("fused",))
    table = Table("t", 2**22, 64, (Feature(),), constraints=limits, support=TORCHREC_OPTIONS)  # 1 GiB
    problem = Problem((table,), create_cluster(2, 0.6 * GIB), 64, allow_training_changes=True)
    plan = plan_tables(problem)
    assert plan.placements[0].ranks == (0, 1) and not plan.find_overflows()

    by_column = replace(table, constraints=replace(limits, sharding_types=("column_wise",)))
    stacked = replace(plan_tables(replace(problem, tables=(by_column,))).placements[0], widths=(16,) * 4)
    warning = Report.from_plan(evaluate_plan(problem, [replace(stacked, ranks=(0, 0, 1, 1))])).warnings[0]
    assert "HBM overflows its budget on rank 0" in warning and "while loading" in warning

    unequal = replace(problem.cluster, hbm_budget=(int(0.8 * GIB), int(0.3 * GIB)))
    assert plan_tables(replace(problem, tables=(replace(table, support=SharderSupport()),), cluster=unequal)).placements
    with pytest.raises(InfeasiblePlanError):
        plan_tables(replace(problem, cluster=unequal), explain=False)


def test_a_plan_with_no_room_for_plain_dcp_names_save_checkpoint():
    def report_on(host, support):
        table = Table("t", 2**22, 64, constraints=CACHED, support=support)  # 1 GiB
        return Report.from_plan(plan_tables(Problem((table,), create_cluster(1, GIB, host=host), 64)))

    assert report_on(2.1 * GIB, TORCHREC_OPTIONS).as_dict()["hosts"][0]["peak"]["by_phase"]["saving"] == 2 * GIB
    assert not report_on(1.2 * GIB, SharderSupport()).warnings
    subclass = SharderSupport(capabilities=replace(TORCHREC_CAPABILITIES, keeps_tables_frozen=True))
    assert report_on(2.1 * GIB, subclass).as_dict()["hosts"][0]["peak"]["by_phase"]["saving"] == 2 * GIB

    tables = tuple(Table(f"t{n}", 2**20, 64, constraints=CACHED, support=TORCHREC_OPTIONS) for n in range(4))
    (warning,) = Report.from_plan(plan_tables(Problem(tables, create_cluster(1, GIB, host=1.5 * GIB), 64))).warnings
    assert "while saving" in warning and "save_checkpoint" in warning


def test_room_for_plain_dcp_is_given_up_only_if_no_plan_has_it_and_then_at_once(monkeypatch):
    def overflows(host):
        tables = tuple(Table(f"t{n}", 2**20, 64, support=TORCHREC_OPTIONS) for n in range(5))
        return plan_tables(Problem(tables, create_cluster(1, 1.1 * GIB, host=host), 64)).find_overflows()

    # The fifth table of 256 MiB is on the host, and dcp.save copies all five.
    assert overflows(1.499 * GIB) and not overflows(1.501 * GIB)
    outcomes = []
    search = SearchInput.search
    monkeypatch.setattr(SearchInput, "search", lambda *provided: outcomes.append(search(*provided)) or outcomes[-1])
    assert overflows(1.3 * GIB)
    assert sum(item.packing is not None for item in outcomes) == 1


def test_tables_that_are_not_on_meta_are_counted_on_every_rank():
    def report_on(device):
        config = EmbeddingConfig(2**18, 64, "t", feature_names=["f"], init_fn=lambda weight: weight)
        planner = Planner(Topology(32, "cuda", local_world_size=8), quiet=True)
        planner.plan(EmbeddingCollection([config], device=torch.device(device)), default_sharders())
        return planner.report.as_dict()

    allocated = report_on("cpu")
    on_meta = report_on("meta")
    assert [host["peak"]["bytes"] for host in allocated["hosts"]] == [8 * 64 * MIB] * 4
    assert '"meta"' in " ".join(allocated["assumptions"]) and "meta" not in " ".join(on_meta["assumptions"])


def test_a_stored_plan_may_use_the_hosts_reserve(tmp_path):
    def create_sized_planner(host):
        topology = Topology(1, "cuda", ddr_cap=int(host))
        return Planner(topology, 64, constraints={"t": constrain_to("table_wise", "fused_uvm")}, quiet=True)

    model = create_model(sparse=create_bags(t=(2**22, 64)))
    sharders = default_sharders()
    unconstrained = create_sized_planner(2 * GIB)
    unconstrained.save(model, sharders, unconstrained.plan(model, sharders), tmp_path / "plan.json")
    with pytest.warns(match="host memory overflows its budget"):
        assert create_sized_planner(1.01 * GIB).load(model, sharders, tmp_path / "plan.json").plan


def test_a_stored_plan_is_refused_if_the_host_cannot_build_its_cache(tmp_path):
    def create_sized_planner(mib):
        constraints = {"t": constrain_to("table_wise", "fused_uvm_caching", 0.01)}
        return Planner(Topology(1, "cuda", ddr_cap=mib * MIB), 64, constraints=constraints, quiet=True)

    model = create_model(sparse=create_bags(t=(2**24, 4)))
    sharders = default_sharders()
    unconstrained = create_sized_planner(1000)
    unconstrained.save(model, sharders, unconstrained.plan(model, sharders), tmp_path / "plan.json")
    # 256 MiB of weights, and 384 MiB of FBGEMM's lists
    with pytest.raises(PlannerError, match=r"host memory is short by 40\.0 MiB on host 0 while initializing"):
        create_sized_planner(600).load(model, sharders, tmp_path / "plan.json")


def test_a_stored_plans_peak_may_use_the_hbm_reserve_but_no_more(tmp_path):
    def create_sized_planner(mib):
        reserved = FixedPercentageStorageReservation(0.15)
        return create_planner(
            create_topology(1, hbm_cap=mib * MIB),
            constraints={"t": constrain_to(kernel="fused")},
            storage_reservation=reserved,
        )

    # 100 MiB of weights take 600 MiB while they are drawn in fp32.
    model = create_model(sparse=create_bags(t=(100 * 2**14, 64, {"data_type": DataType.NFP8})))
    path = tmp_path / "plan.json"
    unconstrained = create_sized_planner(1000)
    sharders = default_sharders()
    unconstrained.save(model, sharders, unconstrained.plan(model, sharders), path)
    with pytest.warns(match="HBM overflows its budget"):
        assert create_sized_planner(610).load(model, sharders, path).plan
    with pytest.raises(PlannerError, match=r"HBM is short by 10\.0 MiB on rank 0 while initializing"):
        create_sized_planner(590).load(model, sharders, path)


@pytest.mark.parametrize(
    "groups, limits",
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "1000"}),
        ("0::/seen/from/outside", {"memory.max": "1000"}),
        (
            "4:cpu,memory:/job\n0::/",
            {"memory/job/memory.limit_in_bytes": "1000", "memory/memory.limit_in_bytes": "9000"},
        ),
    ],
)
def test_cgroup_limits_count(tmp_path, groups, limits):
    unlimited = read_host_memory_bytes(tmp_path)
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in limits.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert read_host_memory_bytes(tmp_path) == 1000 < unlimited


def test_fp8_weights_can_be_initialised_for_timing():
    weights = torch.zeros(100, 16, dtype=torch.float8_e4m3fn)
    config = EmbeddingConfig(100, 16)
    initialise([Piece(weights, 0, 0)], (100, 16), config.init_fn, 0)
    assert weights.float().std() == pytest.approx(0.1 / 3**0.5, rel=0.1)
