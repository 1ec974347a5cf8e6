"""The tower's options and figures, from the command line."""

import itertools
import json

import pytest

from shardwright.planner.dense import REMAT_PRESETS, SHARDING_PRESETS, DenseConfig, DenseTower, StatedTower
from support.dense_towers import Tower, Transformer, create_inputs
from tests.planner.cli.conftest import TABLES, run  # noqa: F401
from tests.planner.dense.towers import TOWER_SIZES, plan_for


@pytest.fixture
def command(run, tmp_path):  # noqa: F811
    (tmp_path / "tower.json").write_text(json.dumps({"tables": TABLES, "dense_tower": TOWER_SIZES}))
    return run


def plan_dense_report(command, settings, tables="tower.json"):
    return json.loads(command(f"plan {tables} effort=0 {settings} --json -").out)["dense"]


@pytest.mark.parametrize(("sharding", "remat"), list(itertools.product(SHARDING_PRESETS, REMAT_PRESETS)))
def test_presets_mix(command, sharding, remat):
    expected = DenseConfig.parse({"sharding": sharding, "remat": remat}).model_dump(mode="json")
    assert plan_dense_report(command, f"sharding={sharding} remat={remat}")["options"] == expected


def test_every_option_can_be_set(command):
    options = {
        "module_granularity_threshold": 993,
        "choose": True,
        "pipeline_stages": 2,
        "virtual_stages": 3,
        "microbatches": 16,
        "account_for_embedding_in_pipeline_split": True,
        "account_for_loss_in_pipeline_split": True,
        "pipe_partitioned": False,
        "grad_partitioned": True,
        "layers": "layers",
        "optimizer": "sgd",
        "autocast": "bfloat16",
        "headroom": 0.1,
        "tflops": 300,
    }
    assert {*options, "sharding", "remat"} == set(DenseConfig.model_fields)
    settings = " ".join(f"dense.{key}={str(value).lower()}" for key, value in options.items())
    report = plan_dense_report(
        command, f"{settings} sharding.tensor_parallel=4 remat.activation_checkpoint_layers=Layer"
    )
    assert options.items() <= report["options"].items()
    assert (report["pipe_partitioned"], report["grad_partitioned"]) == (False, True)
    assert report["stages"][0]["layers"] == [[0, 1], [5, 6, 7], [11, 12, 13]]


def test_tower_sizes_may_come_from_the_command_line(command):
    assert plan_dense_report(command, "dense_tower.layers=32")["layers"] == 32
    overrides = " ".join(f"dense_tower.{key}={value}" for key, value in TOWER_SIZES.items())
    assert plan_dense_report(command, overrides, "tables.json") == plan_dense_report(command, "")


@pytest.mark.parametrize(
    ("line", "code", "expected"),
    [
        ("tables.json remat=scan", 2, "give the table list a dense_tower"),
        ("tables.json dense_tower.layers=3", 2, "dense_tower.layer_flops: it is missing"),
        ("tower.json remat=scna", 2, "'scan'"),
        ("tower.json pipeline_stages=2", 2, "'dense.pipeline_stages'"),
        ("tower.json dense.pipeline_stages=4 dense.account_for_loss_in_pipeline_split=true", 2, "17 slots"),
        ("tower.json remat.offload_tensors=layer_input", 2, "needs scan_layers"),
        ("tower.json batch_size=32768 effort=0", 3, "with remat=checkpoint"),
    ],
)
def test_refusals(command, line, code, expected):
    result = command(f"plan {line}")
    assert result.code == code
    assert expected in " ".join(result.err.split())


@pytest.mark.parametrize("remat", ["for_loop", "checkpoint"])
def test_a_modules_stated_sizes_plan_like_its_trace(remat):
    traced = DenseTower(Tower(Transformer, 64, 12), create_inputs(16, 64, 64), remat=remat)
    traced_plan = plan_for(traced, 2, 16)
    stated = plan_for(StatedTower(traced.figures(16, "cpu"), remat=remat), 2, 16)
    assert stated.stages[0].parameters == traced_plan.stages[0].parameters
    assert stated.hbm == pytest.approx(traced_plan.hbm, rel=0.05)
    assert stated.flops == pytest.approx(traced_plan.flops, rel=0.1)
