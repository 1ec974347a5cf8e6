"""The GPU check runs on CPU, notices wrong results, and goes on after whatever happens to a check."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen
from torchrec.distributed.train_pipeline import train_pipelines

from benchmarks.gpu_check import caches, training
from benchmarks.gpu_check.__main__ import PARTS, main
from benchmarks.gpu_check.checks import Check, OnCpu, Outcome
from benchmarks.gpu_check.jobs import CACHED, PREFETCH, Setup
from benchmarks.gpu_check.runner import force_host_mapped_memory, run_checks
from shardwright.kernels.tbe.stacked import StackedTbe
from shardwright.kernels.zch.reset import RowResetter
from support.ranks import run_ranks

pytestmark = pytest.mark.integration
CPU, ROOT = torch.device("cpu"), Path(__file__).parents[2]


def test_every_part_runs_on_cpu_and_passes_nothing_that_needs_a_gpu(tmp_path):
    status = main(["--device", "cpu", "--out", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())
    found = [check | {"part": part} for part in PARTS for check in results["parts"][part]["checks"]]
    assert [check for check in found if check["status"] not in ("passed", "skipped")] == []
    assert (status, results["complete"], sum(results["counts"].values())) == (0, True, len(found))
    assert len({(check["part"], check["name"]) for check in found}) == len(found)
    assert {check["part"] for check in found if "figures" in check} == set(PARTS)
    passed = [check for check in found if check["status"] == "passed"]
    assert {check["name"].split(",")[0] for check in passed} == {"1 rank", "2 ranks", "seed 200", "eviction"}
    assert not [check for check in passed if "uvm" in check["name"] or "prefetch" in check["name"]]


def ends(how, _device):
    if dist.get_rank() == dist.get_world_size() - 1:
        if how == "crashes":
            os.kill(os.getpid(), signal.SIGSEGV)
        if how == "raises":
            raise ValueError("broken")
        if how == "hangs":
            time.sleep(600)
    outcome = Outcome(errors=["not so"] if how == "is wrong" else [])
    outcome.expect("figure", 3 if how == "is slow" else 1, most=2)
    return outcome


def test_a_failure_is_blamed_on_its_check_and_the_rest_go_on():
    def check(how, ranks=1, on_cpu=OnCpu.COUNTS, **options):
        return Check(how, partial(ends, how), on_cpu, ranks, **options)

    expected = [
        (check("crashes", on_cpu=OnCpu.SKIPS), "skipped", "not run"),
        (check("raises"), "failed", "ValueError: broken"),
        (check("is wrong", on_cpu=OnCpu.REHEARSES), "failed", "not so"),
        (check("works", on_cpu=OnCpu.REHEARSES), "skipped", "only a GPU"),
        (check("crashes"), "failed", "SIGSEGV"),
        (check("is slow"), "missed", "figure is 3, and the limit is 2"),
        (check("hangs", timeout_seconds=1), "failed", "in ends"),
        (check("raises", ranks=2), "failed", "ValueError: broken"),
        (check("works", ranks=2), "passed", "'figure': 1"),
    ]
    found = run_checks([each for each, *_ in expected], CPU, seconds=600)
    for ended, (each, status, words) in zip(found, expected, strict=True):
        assert (ended["name"], ended["status"]) == (each.name, status)
        assert words in str(ended)
    late = run_checks([check("hangs"), check("works")], CPU, seconds=0.5)
    assert [ended["status"] for ended in late] == ["unfinished"] * 2


def with_faults():
    forward = StackedTbe.forward
    with mock.patch.object(StackedTbe, "forward", lambda *args: forward(*args) * 1.001):
        scaled = training.check_training("plain", Setup("row_exchange"), CPU)
    with mock.patch.object(training, "load_checkpoint"):
        forgetful = training.check_training("zch", Setup("table_wise"), CPU, resumed=Setup("table_wise"))
    with mock.patch.object(RowResetter, "reset"):
        stale = caches.check_eviction_reset(Setup("table_wise"), CPU)
    return [" ".join(outcome.errors) for outcome in (scaled, forgetful, stale)]


def test_wrong_results_are_noticed(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    scaled, forgetful, stale = run_ranks(with_faults, world=1)[0]
    assert "outputs differ" in scaled
    assert "final weights differ" in forgetful
    assert "found an evicted id's row" in stale
    assert "optimizer state was kept" in stale
    assert caches.compare_hit_rates({"predicted": 0.5, "simulated": 0.5}, measured=0.53).missed == [
        "simulated, error in points is -3, and the limit is -2"
    ]


def run_without_streams(run):
    """TorchRec's prefetch pipeline prefetches nothing unless it has a stream."""
    prefetch = train_pipelines.prefetch_embeddings

    def on_cpu(context, modules, device, *_):
        prefetch(context, modules, device, lambda _: nullcontext(), torch.cpu.Stream(), None)

    with (
        mock.patch.object(train_pipelines, "prefetch_embeddings", on_cpu),
        mock.patch.object(torch.Tensor, "record_stream"),
        mock.patch.object(torch.cuda, "current_stream", torch.cpu.current_stream),
    ):
        return run(CPU)


def prefetching():
    runs = [partial(training.check_training, model, Setup("mixed", CACHED, PREFETCH)) for model in ("plain", "zch")]
    runs.append(partial(caches.check_eviction_reset, Setup("row_exchange", CACHED, PREFETCH)))
    return [run_without_streams(run).errors for run in runs]


def test_the_prefetch_checks_pass_with_a_stand_in_for_streams():
    assert run_ranks(prefetching, world=1)[0] == [[], [], []]


def test_no_tbe_takes_managed_memory():
    spec = 8, 4, EmbeddingLocation.MANAGED, ComputeDevice.CUDA
    allocate = mock.Mock(side_effect=lambda like, size, is_host_mapped: like.new_empty(size))
    with force_host_mapped_memory(), mock.patch.object(torch.ops.fbgemm, "new_unified_tensor", allocate):
        SplitTableBatchedEmbeddingBagsCodegen([spec], device="meta", uvm_host_mapped=False)
    assert [call.kwargs for call in allocate.call_args_list] == [{"is_host_mapped": True}]


def test_the_checkout_needs_no_installing():
    code = "import benchmarks.gpu_check, shardwright.planner as found; print(found.__file__)"
    done = subprocess.run(
        [sys.executable, "-E", "-S", "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert Path(done.stdout.strip()).samefile(ROOT / "planner/__init__.py")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("trainig --device cpu", "no part 'trainig'"),
        ("--device cpu --only (", "not a regular expression"),
        ("--device cpu --seconds nan", "must be above 0"),
        ("--device cpu --out .", "cannot write"),
        ("", "finds no GPU"),
    ],
)
def test_bad_arguments_are_named(arguments, words, capsys):
    with pytest.raises(SystemExit), mock.patch.object(torch.cuda, "is_available", return_value=False):
        main(arguments.split())
    assert words in capsys.readouterr().err
