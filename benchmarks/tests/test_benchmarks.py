"""The harness and the rank launcher work, and the benchmarks still run. Nothing here judges a speed."""

import re
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from support.harness import Timing, comparison, run_interleaved, time_interleaved
from support.ranks import run_ranks

pytestmark = pytest.mark.integration
BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "benchmarks"
NAP_MS = 30


def test_contenders_take_turns_on_the_same_items_in_changing_order():
    calls = []
    contenders = {name: lambda item, name=name: calls.append((item, name)) or f"{name}{item}" for name in "ab"}
    results = run_interleaved(contenders, range(8), warm_up=6)
    assert results == {"a": ["a6", "a7"], "b": ["b6", "b7"]}
    assert [item for item, _ in calls] == sorted([*range(8)] * 2)
    assert {name for _, name in calls[::2]} == {"a", "b"}


def test_rounds_that_only_warm_up_are_refused():
    with pytest.raises(ValueError, match="more rounds than the 2"):
        run_interleaved({"a": str}, range(2), warm_up=2)


def test_median_spread_and_speed_up():
    samples = np.random.default_rng(0).uniform(1, 9, 10)
    lower, median, upper = np.quantile(samples, [0.25, 0.5, 0.75])
    assert (Timing(samples).median, Timing(samples).spread) == pytest.approx((median, (upper - lower) / median))
    table = comparison({"slow": Timing([8.0]), "fast": Timing([1.0, 2.0, 3.0])}, baseline="slow").splitlines()
    assert [row.split() for row in table[2:]] == [
        ["slow", "8.00", "one", "run", "1.00"],
        ["fast", "2.00", "50%", "4.00"],
    ]


def naps():
    order = []

    def nap(name):
        order.append(name)
        time.sleep(NAP_MS / 1000 * dist.get_rank())

    timings = time_interleaved({name: lambda _, name=name: nap(name) for name in "abc"}, range(3))
    return order, [timing.samples for timing in timings.values()]


def test_ranks_agree_on_the_order_and_on_the_slowest_time():
    first, second = run_ranks(naps)
    assert first == second
    assert np.shape(first[1]) == (3, 2)
    assert np.min(first[1]) >= NAP_MS


def test_ranks_that_hang_are_stopped():
    with pytest.raises(TimeoutError, match="sleep hung"):
        run_ranks(time.sleep, 600, world=1, timeout_seconds=0)


def test_nccl_ranks_need_a_gpu_each():
    with pytest.raises(ValueError, match="need a GPU each"):
        run_ranks(dist.get_rank, world=torch.cuda.device_count() + 1, backend="nccl")


def sum_on_gpus():
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total)
    return total.device.index, total.item()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nccl_ranks_each_get_their_own_gpu():
    world = torch.cuda.device_count()
    assert run_ranks(sum_on_gpus, world=world, backend="nccl") == [(rank, world) for rank in range(world)]


@pytest.mark.parametrize("name", sorted(path.stem for path in BENCHMARK_DIRECTORY.glob("[a-z]*.py")))
def test_every_benchmark_imports_and_says_what_it_is(name, monkeypatch):
    if name == "device":
        pytest.importorskip("triton")
    assert import_module(f"benchmarks.{name}").__doc__


def test_a_benchmark_runs_as_a_script_from_any_folder_without_loading_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", BENCHMARK_DIRECTORY / "interfaces.py", "--help"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "--repeats" in done.stdout
    assert "support.harness" in done.stderr
    assert not re.search(r"\| +(torch|numpy)$", done.stderr, re.MULTILINE)


def test_zch_at_a_tiny_size(monkeypatch, capsys):
    monkeypatch.setattr(
        sys,
        "argv",
        ["zch", "sizes", "--policies", "LFU", "--intervals", "1", "--ranks", "2", "--slots", "500", "--batches", "8"],
    )
    import_module("benchmarks.zch").main()
    versions, _, row = capsys.readouterr().out.splitlines()
    assert re.match(r"Python 3.*, torch 2.*, fbgemm-gpu.*, torchrec .*; CPU", versions)
    assert len(re.findall(r"[\d.]+ \(\d+%\)", row)) == 4


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_traffic_speed_at_a_tiny_size(name, tmp_path):
    traffic_speed = import_module("benchmarks.traffic_speed")
    traffic_speed.write_log(tmp_path / name, tables=2, pooling=2, text=False, samples=500)
    assert traffic_speed.profile_log(tmp_path / name, tables=2, passes=1) > 0


def test_lookups_are_predicted_for_one_shape(capsys):
    import_module("benchmarks.calibration_lookups").report_accuracy(hardware=None, count=1)
    assert re.search(r"Shardwright, calibrated +[\d.]+%", capsys.readouterr().out)
