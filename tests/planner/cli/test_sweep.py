import json
from pathlib import Path

import pytest

from tests.planner.cli.conftest import TABLES
from tests.planner.dense.towers import TOWER_SIZES


def test_sweep_names_the_smallest_cluster(run):
    # 238 GiB: two hosts' shares of 128 GiB hold it, and four H100s or eight small A100s hold it in HBM.
    Path("big.csv").write_text("name,rows,dim\nbig,500000000,128\n")
    sweep = json.loads(
        run("sweep big.csv cluster=h100-80,a100-40 world_size=1,2,4,8,12 batch_size=64,128 --json -").out
    )
    assert len(sweep["points"]) == 20 and len(sweep["smallest"]) == 2
    for job in sweep["smallest"]:
        get_answer = [sweep["points"][job[key]] for key in ("point", "point_without_uvm")]
        assert [(point["hardware"], point["world_size"]) for point in get_answer] == [("a100-40", 2), ("h100-80", 4)]
    single_plan = json.loads(run("plan big.csv world_size=4 batch_size=128 --json -").out)
    assert get_answer[1]["step_ms"] == single_plan["summary"]["step_ms"]
    assert "Smallest that fits: 2 x h100-80" in run("sweep big.csv world_size=1,2").out
    assert run("sweep big.csv world_size=1").code == 3


def test_a_sweep_over_several_processes_gives_each_plans_metrics(run):
    Path("many.json").write_text(json.dumps([{"name": f"t{n}", "rows": 10**n % 9973, "dim": 16} for n in range(80)]))
    points = json.loads(run("sweep many.json world_size=4,12,2 effort=0 --json -").out)["points"]
    assert "not a multiple" in points.pop(1)["error"]
    single_plan = [json.loads(run(f"plan many.json world_size={size} effort=0 --json -").out) for size in (4, 2)]
    assert [point["step_ms"] for point in points] == [metrics["summary"]["step_ms"] for metrics in single_plan]


def test_speed_and_cost_follow_from_each_plans_step(run):
    # Two H100s need the host for this table, and four do not: more GPUs cost less per sample.
    Path("big.csv").write_text("name,rows,dim,pooling\nbig,500000000,128,20\n")
    line = "sweep big.csv cluster=h100-80,a100-40 world_size=1,2,4,16 batch_size=16384 --price 3 --price a100-40=2"
    sweep = json.loads(run(f"{line} --json -").out)
    for point in (point for point in sweep["points"] if point["fits"]):
        ranks = point["world_size"]
        hours = point["step_ms"] / 3_600_000
        price = {"h100-80": 3, "a100-40": 2}[point["hardware"]]
        assert point["samples_per_second"] == pytest.approx(ranks * 16384 / (hours * 3600))
        assert point["gpu_us_per_sample"] == pytest.approx(point["step_ms"] * 1000 / 16384)
        assert point["cost_per_billion_samples"] == pytest.approx(1e9 / (ranks * 16384) * hours * ranks * price)

    def get_answer(options, key="point"):
        sweep = json.loads(run(f"{line} {options} --json -").out)
        point = sweep["points"][sweep["cheapest"][0][key]]
        return point["world_size"], point["hardware"]

    two, four = sweep["points"][1:3]
    assert get_answer("") == (4, "h100-80")
    assert get_answer(f"--target-throughput {four['samples_per_second'] * 1.01}") == (16, "h100-80")
    assert get_answer(f"--target-step-ms {two['step_ms']}", "point_by_hour") == (2, "h100-80")
    assert "Cheapest per sample: 4 x h100-80" in run(line).out
    assert "Least GPU time per sample: 4 x h100-80" in run("sweep big.csv world_size=2,4 batch_size=16384").out
    missed = run(f"{line} --target-step-ms 0.001")
    assert missed.code == 3 and "too slow" in missed.out and "reaches the target" in missed.err


def test_speed_includes_the_dense_tower(run):
    Path("tower.json").write_text(json.dumps({"dense_tower": TOWER_SIZES, "tables": TABLES}))
    (point,) = json.loads(run("sweep tower.json world_size=4 batch_size=256 --json -").out)["points"]
    total_ms = json.loads(run("plan tower.json world_size=4 batch_size=256 --json -").out)["dense"]["step_ms"]
    assert total_ms > point["step_ms"]
    assert point["samples_per_second"] == pytest.approx(4 * 256 / total_ms * 1000)
    text = run("sweep tower.json world_size=4 batch_size=256 --target-step-ms 1e6").out
    assert text.count(f"4 x h100-80, at {total_ms:,.3f} ms") == 2 and f"at {point['step_ms']:,.3f}" not in text


def test_growth_gives_the_metrics_of_a_list_that_has_grown(run):
    def write(name, rows, pooling):
        tables = [
            {"name": "a", "rows": rows * 30_000_000, "dim": 128, "pooling": [pooling * 4, pooling]},
            {"name": "b", "rows": rows * 80_000, "dim": 32, "pooling": pooling * 2, "zch": True},
        ]
        Path(name).write_text(json.dumps(tables))

    write("today.json", 1, 1)
    write("later.json", 3, 2)
    line = "world_size=2 cluster.hbm_gib=16 --json -"
    sweep = json.loads(run(f"sweep today.json growth.rows=1,3 growth.traffic=2 {line}").out)
    (expected,) = json.loads(run(f"sweep later.json {line}").out)["points"]
    assert sweep["points"][1] == expected | {"settings": {"growth.rows": "3"}}
    assert [job["settings"] for job in sweep["cheapest"]] == [{"growth.rows": "1"}, {"growth.rows": "3"}]
    assert "Every table has 3 times the rows" in run("plan today.json growth.rows=3").out


def test_a_sweep_compares_sharding_group_sizes(run):
    def run_sweep(interval):
        line = f"sweep tables.json world_size=32 sharding_group_size=8,32 sync_interval={interval} effort=0 --json -"
        return json.loads(run(line).out)["points"]

    (often, ungrouped), (seldom, same) = run_sweep(1), run_sweep(10**6)
    assert often["step_ms"] > ungrouped["step_ms"] == same["step_ms"] > seldom["step_ms"]
    assert seldom["samples_per_second"] == pytest.approx(1000 * 32 * 512 / seldom["step_ms"])
