"""The tower and the tables, planned together."""

import json

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.types import PlannerError

from shardwright.planner import Planner
from shardwright.planner.common.errors import InfeasiblePlanError
from shardwright.planner.dense import REMAT_PRESETS, DenseReservation, DenseTower, StatedTower
from shardwright.planner.inputs.cluster import Cluster
from shardwright.planner.inputs.hardware import GIB, PRESETS
from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.tables import Feature, Table
from shardwright.planner.inputs.tbe import TbeSettings
from shardwright.planner.planning.core import plan_tables
from shardwright.planner.planning.joint import plan_with_tower
from shardwright.planner.report import Report
from shardwright.sharders import default_sharders
from support.dense_towers import Cross, Tower, create_inputs
from tests.planner.dense.towers import TOWER_SIZES, plan_for


def plan_jointly(hbm_gib, host_gib=256, tower_sizes=TOWER_SIZES, settings=TbeSettings(), **options):  # noqa: B008
    tables = tuple(Table(f"t{n}", 16 * 10**6, 128, (Feature(100),), settings=settings) for n in range(4))
    cluster = Cluster.create_uniform(PRESETS["a100-40"], 2, 2, int(hbm_gib * GIB), int(host_gib * GIB))
    return plan_with_tower(Problem(tables, cluster, 4096), StatedTower(tower_sizes, **options), plan_tables)


def test_the_choice_is_no_worse_than_the_fixed_settings():
    fixed = {mode: plan_jointly(20, remat=mode).dense.chosen.step_ms for mode in REMAT_PRESETS}
    chosen = plan_jointly(20, choose=True).dense.chosen
    assert chosen.step_ms <= min(fixed.values()) * 1.01
    assert chosen.step_ms < fixed["for_loop"]


def test_recomputing_half_of_the_layers_costs_half_as_much():
    modes = "for_loop", {"activation_checkpoint_layers": "auto", "checkpoint_every": 2}, "checkpoint"
    none, half, full = (
        plan_for(StatedTower(TOWER_SIZES, sharding={"tensor_parallel": 2}, remat=mode), 2, 64).step_ms for mode in modes
    )
    assert none < full
    assert half == pytest.approx((none + full) / 2)


def test_nothing_is_recomputed_when_memory_is_ample():
    assert plan_jointly(80, choose=True).dense.chosen.dense.setup.config.remat.mode == "for_loop"


def test_the_choice_coalesces_fine_modules_under_fsdp():
    chosen = plan_jointly(80, choose=True, sharding="fsdp").dense.chosen
    assert chosen.dense.setup.config.module_granularity_threshold
    assert chosen.step_ms < plan_jointly(80, sharding="fsdp").dense.chosen.step_ms


def test_each_rank_s_tables_get_what_its_stage_leaves():
    plan = plan_jointly(40, pipeline_stages=2, remat="scan_offload")
    dense = plan.dense.chosen.dense
    cluster = plan.problem.cluster
    assert cluster.hbm_budget[0] != cluster.hbm_budget[1]
    for rank in range(2):
        assert cluster.hbm_budget[rank] + dense.get_budget(rank).hbm == 40 * GIB
        assert cluster.host_budget[rank] + dense.get_budget(rank).host == 256 * GIB


def test_offloading_shares_the_host_with_cached_tables():
    with pytest.raises(InfeasiblePlanError, match=r"4\.0 GiB of memory on host 0, which is 2\.0 GiB more"):
        plan_jointly(40, host_gib=1, remat="scan_offload")
    prefetched = TbeSettings(prefetch_pipeline=True)
    assert plan_jointly(8, settings=prefetched, remat="scan_offload").dense.chosen.contention_ms > 0
    assert plan_jointly(8, settings=prefetched, remat="scan").dense.chosen.contention_ms == 0


def test_a_tower_that_does_not_fit_gets_a_verified_remedy():
    with pytest.raises(
        InfeasiblePlanError, match=r"(?s)needs 16\.\d GiB of HBM on rank 0.*has 12\.0 GiB.*with remat=checkpoint"
    ):
        plan_jointly(12)
    with pytest.raises(InfeasiblePlanError, match="No remat mode fits"):
        plan_jointly(0.1, choose=True)


def test_the_report_shows_every_option():
    options = {"pipeline_stages": 2, "account_for_loss_in_pipeline_split": True, "pipe_partitioned": True}
    tower_sizes = TOWER_SIZES | {"layers": 15}
    report = Report.from_plan(
        plan_jointly(
            30,
            tower_sizes=tower_sizes,
            sharding="fsdp",
            remat="scan_offload",
            module_granularity_threshold=5,
            **options,
        )
    )
    text = " ".join(report.summary().split())
    for expected in (
        "Sharding fsdp",
        "offloads layer_input",
        "the loss counts as a layer",
        "pipe_partitioned off, grad_partitioned off, as there is no tensor parallelism",
        "the smallest that picks a module is 110294",
        "111,111 Layer",
        "8-14",
    ):
        assert expected in text
    assert max(map(len, str(report).splitlines())) <= 120
    assert json.loads(json.dumps(report.as_dict()))["dense"]["stages"][1]["layers"] == [list(range(8, 15))]
    alternatives = Report.from_plan(plan_jointly(12, choose=True)).summary().partition("Dense alternatives")[2]
    assert all(word in alternatives for word in ("chosen", "does not fit", *REMAT_PRESETS))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        table = EmbeddingBagConfig(name="t", embedding_dim=64, num_embeddings=10**6, feature_names=["t"])
        self.tables = EmbeddingBagCollection([table], device=torch.device("meta"))
        self.tower = Tower(Cross, 64, 4)


def create_topology():
    return Topology(world_size=2, compute_device="cuda", hbm_cap=GIB)


def test_the_reservation_gives_torchrec_s_planner_the_same_budgets():
    model = Model()
    tower = DenseTower(model.tower, create_inputs(4096, 64, device="meta"), pipeline_stages=2)
    planner = Planner(create_topology(), 4096, dense=tower, quiet=True)
    reservation = DenseReservation(tower)
    planner.plan(model, default_sharders())
    torchrec_planner = EmbeddingShardingPlanner(create_topology(), 4096, storage_reservation=reservation).plan(
        model, default_sharders()
    )
    assert "t" in torchrec_planner.plan["tables"]
    budgets = [rank["hbm_budget"] for rank in planner.report.as_dict()["ranks"]]
    assert budgets == [device.storage.hbm for device in reservation.last_reserved_topology.devices]
    assert budgets == [int(0.95 * GIB) - stage.hbm for stage in planner.dense_plan.stages]
    assert reservation.plan(create_topology(), 4096, model) == planner.dense_plan


def test_without_a_tower_the_report_has_none():
    planner = Planner(create_topology(), 4096, quiet=True)
    planner.plan(Model(), default_sharders())
    assert "dense" not in planner.report.as_dict()
    assert "tower" not in str(planner.report)
    with pytest.raises(PlannerError, match="pass dense="):
        _ = planner.dense_plan


def test_the_tower_must_be_a_dense_part_of_the_model():
    model = Model()
    examples = create_inputs(4096, 64, device="meta")
    for module, message in (model, "holds the tables 'tables'"), (Model().tower, "not a submodule"):
        with pytest.raises(PlannerError, match=message):
            Planner(create_topology(), 4096, dense=DenseTower(module, examples)).plan(model, default_sharders())
