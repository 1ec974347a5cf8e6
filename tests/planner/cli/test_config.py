import json

import pytest
import yaml

from shardwright.planner.inputs.hardware import PRESETS


def test_presets_and_overrides_compose(run):
    config = yaml.safe_load(
        run("config cluster=a100-40 world_size=16 cluster.host_gib=64 fused_params.optimizer=adam").out
    )
    assert (config["cluster"]["base"], config["cluster"]["host_gib"], config["world_size"]) == ("a100-40", 64, 16)
    assert config["fused_params"]["optimizer"] == "adam"


def test_a_preset_of_ones_own_builds_on_ours(run, tmp_path):
    (tmp_path / "mine/cluster").mkdir(parents=True)
    (tmp_path / "mine/cluster/lab.yaml").write_text("defaults: [h200, _self_]\nranks_per_host: 2\nhbm_gib: 100\n")
    assert {*PRESETS, "lab"} <= set(run("presets --presets mine").out.split())
    metrics = json.loads(
        run("plan tables.json cluster=lab world_size=4 reserved_share=0.5 --presets mine --json -").out
    )
    assert (metrics["summary"]["hardware"], metrics["summary"]["local_world_size"]) == ("lab", 2)
    assert metrics["ranks"][0]["hbm_budget"] == 50 * 2**30


def test_a_preset_that_hydra_would_miss_is_named(run, tmp_path):
    (tmp_path / "mine/cluster").mkdir(parents=True)
    (tmp_path / "mine/cluster/lab.yml").write_text("base: h200\n")
    assert "rename mine/cluster/lab.yml" in run("config cluster=lab --presets mine").err


@pytest.mark.parametrize("text", ["base: h200\nhbm_gb: 3\n", "base: [", "defaults: [h2]", "base: ${nowhere}", "- 3"])
def test_a_broken_preset_is_bad_input(run, tmp_path, text):
    (tmp_path / "mine/cluster").mkdir(parents=True)
    (tmp_path / "mine/cluster/lab.yaml").write_text(text)
    result = run("config cluster=lab --presets mine")
    assert (result.code, result.out) == (2, "")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("cluster=h100", "'h100-80'"),
        ("wrld_size=4", "'world_size'"),
        ("cache_load_factor=0.1", "'fused_params.cache_load_factor'"),
        ("fused_params.optimiser=adam", "'fused_params.optimizer'"),
        ("fused_params.optimizer=adma", "'adam'"),
        ("fused_params.cache_load_factor=2", "less than or equal to 1, not"),
        ("world_size=100000", "16384"),
        ("world_size=8,16", "'8,16'. `shardwright sweep`"),
        ("world_size=12", "not a multiple of local_world_size 8"),
        ("world_size", "key=value"),
    ],
)
def test_a_wrong_setting_is_named(run, setting, expected):
    result = run(f"plan tables.json {setting}")
    assert (result.code, result.out) == (2, "")
    assert expected in result.err
