import json
import subprocess
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest

from shardwright.planner.calibration.hardware_profile import HardwareProfile
from shardwright.planner.inputs.hardware import PRESETS, KernelCosts
from shardwright.planner.traffic.synthetic import generate_steady_batches

LIST = """name,rows,dim,feature_names,zch,compute_kernels
users,50000,16,,,fused_uvm_caching
items,{items},16,seen|bought,lru,fused_uvm_caching
"""
CACHED = "world_size=2 batch_size=256 fused_params.cache_load_factor=0.05"


@pytest.fixture
def logged(run):
    users, items = (
        np.concatenate(list(islice(generate_steady_batches(50_000, skew, 1000), 120))) for skew in (1.0, 1.1)
    )
    seen = pa.FixedSizeListArray.from_arrays(pa.array(items[:90_000].astype(str)), 3)
    columns = {"users": users[:30_000], "seen": seen, "bought": items[90_000:].astype(str)}
    parquet.write_table(pa.table(columns), "log.parquet")
    Path("list.csv").write_text(LIST.format(items=40_000))
    return run


def test_plan_reads_a_profile_and_replays_the_log(logged):
    profiled = logged("profile list.csv log.parquet --out traffic.json")
    assert profiled.code == 0 and "30,000 samples" in profiled.out and "3 + 1" in profiled.out
    planned = logged(f"plan list.csv traffic=traffic.json {CACHED} --replay log.parquet --json - --out plan.json")
    assert planned.code == 0, planned.err
    report = json.loads(planned.out)
    assert len(report["cached_tables"]) == 2 and not any(
        "Pooling" in assumption for assumption in report["assumptions"]
    )
    for table in report["cached_tables"]:
        assert table["simulated"]["warm"]
        assert table["hit_rate"] == pytest.approx(table["simulated"]["hit_rate"], abs=0.03)
    assert [3, 1] in [table["pooling"] for table in json.loads(Path("plan.json").read_text())["model"]["tables"]]

    Path("list.csv").write_text(LIST.format(items=80_000))
    assert logged("plan list.csv traffic=traffic.json").code == 0  # a ZCH table may be resized
    Path("list.csv").write_text(LIST.format(items=80_000).replace("50000", "60000"))
    assert "profiled with 50,000 rows, but now has 60,000" in logged("plan list.csv traffic=traffic.json").err
    assert "none of the tables" in logged("plan list.csv traffic=traffic.json".replace("list.csv", "tables.json")).err
    assert "also an input" in logged("plan list.csv traffic=traffic.json --out traffic.json").err


def test_bad_input_leaves_files_alone(logged):
    Path("other.csv").write_text("a,b\n1,2\n")
    Path("traffic.json").write_text("earlier")
    failed = logged("profile list.csv other.csv --out traffic.json")
    assert failed.code == 2 and "'a', 'b'" in failed.err and "'users', 'seen', 'bought'" in failed.err
    assert Path("traffic.json").read_text() == "earlier"
    assert "also an input" in logged("profile list.csv . --out log.parquet").err
    assert "needs 2 feature_names" in logged("profile tables.json log.parquet").err


def test_profile_needs_no_torch_and_measure_says_that_it_does(logged):
    logged("plan list.csv --out plan.json")
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from shardwright.planner.cli import main\n"
        "try: main(['profile', 'list.csv', 'log.parquet'])\n"
        "finally: main(['measure', 'plan.json'])"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "30,000 samples" in process.stdout
    assert process.returncode == 1 and "pip install" in process.stderr and "Traceback" not in process.stderr


def test_plan_and_measure_take_a_hardware_profile(logged):
    costs = {"pooled fp32 sgd": KernelCosts({"ids": 1e6}, {})}  # a millisecond per id
    hardware = replace(PRESETS["cpu"], name="ours", kernel_costs=costs)
    HardwareProfile(hardware=hardware, threads=1, measured=[], preset="cpu", accuracy={}).save("machine.json")
    Path("one.csv").write_text("name,rows,dim,pooling\nonly,1000,16,2\n")
    planned = logged("plan one.csv cluster=machine.json world_size=1 batch_size=64 --json - --out plan.json")
    report = json.loads(planned.out)
    assert (report["summary"]["hardware"], report["ranks"][0]["ms"]["lookup"]) == ("ours", pytest.approx(128))
    (timed,) = json.loads(logged("measure plan.json --device cpu --steps 2 --json -").out)["ranks"]
    assert timed["predicted_ms"] == pytest.approx(128) and timed["measured_ms"] > 0
    assert "other kind of file" in logged("measure plan.json --hardware plan.json").err
    assert "seconds must be" in logged("calibrate --seconds 0").err
