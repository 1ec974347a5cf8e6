"""Runs real kernels, so it checks what is run and priced, and never how long it takes."""

import gc
import weakref
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.types import PlannerError

from shardwright.planner import Planner, calibrate
from shardwright.planner.bridge.topology import read_topology
from shardwright.planner.calibration import tbe_benchmark
from shardwright.planner.calibration.calibrate import calibrate_job
from shardwright.planner.calibration.hardware_profile import load_hardware
from shardwright.planner.calibration.shapes import list_lookup_kinds
from shardwright.planner.inputs.hardware import PRESETS, KernelCosts
from shardwright.sharders import default_sharders
from support.rank_lookups import RankLookups
from support.ranks import run_ranks

SHARDINGS = {"whole": "table_wise", "rows": "row_wise", "columns": "column_wise", "copies": "data_parallel"}
SHARDINGS |= {"asked": "row_exchange", "stacked": "row_exchange"}
CONSTRAINTS = {
    name: ParameterConstraints([sharding], pooling_factors=[6.0], min_partition=16)
    for name, sharding in SHARDINGS.items()
}


def create_test_model(rows=4000):
    meta = torch.device("meta")
    bags = [EmbeddingBagConfig(rows, 32, name, feature_names=[name]) for name in SHARDINGS]
    sequences = [EmbeddingConfig(900, 8, "history", feature_names=["clicks", "views"])]
    return torch.nn.Sequential(EmbeddingBagCollection(bags, device=meta), EmbeddingCollection(sequences, meta))


def calibrate_briefly():
    from shardwright.planner.calibration import links

    links.COPY_BYTES = 2**22
    links.CPU_MESSAGE_BYTES = 2**14
    links.REORDERED_SAMPLES = 64
    return calibrate("cpu", seconds=1)


def test_a_job_frees_its_group_before_python_exits(monkeypatch):
    """The threads of a group that garbage still holds can abort the process."""
    groups = []

    def leave_garbage(*_):
        groups.append(weakref.ref(dist.group.WORLD))
        circle = [dist.group.WORLD]
        circle.append(circle)

    monkeypatch.setenv("WORLD_SIZE", "1")
    init_single_rank = partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
    gc.disable()
    try:
        with (
            mock.patch.dict(calibrate_job.__globals__, calibrate=leave_garbage),
            mock.patch.object(dist, "init_process_group", init_single_rank),
        ):
            calibrate_job("cpu", 1)
        assert groups[0]() is None
    finally:
        gc.enable()


def test_every_rank_gets_a_profile_that_the_planner_takes(tmp_path):
    profile, other = run_ranks(calibrate_briefly)
    assert profile == other
    links = {"collectives", "intra_host_bandwidth", "bucketize_ns", "reorder_ns", "join_ns", "call_costs"}
    assert {*links, "kernel_costs", "memory_bandwidth"} == set(profile.measured)
    flows = ("table_wise", "row_wise", "requests")
    routing = {f"routing {flow} {collection}" for flow in flows for collection in ("bags", "sequences")}
    assert {
        *list_lookup_kinds("cpu"),
        "zch slot_table",
        "zch torchrec",
        *routing,
    } == profile.hardware.kernel_costs.keys()
    assert {"all lookups", "collectives"} < profile.accuracy.keys()
    profile.save(tmp_path / "machine.json")
    assert load_hardware(tmp_path / "machine.json") == profile.hardware
    planner = Planner(Topology(2, "cpu"), 64, hardware=tmp_path / "machine.json", quiet=True)
    planner.plan(create_test_model(), default_sharders())
    assert planner.report.as_dict()["summary"]["hardware"] == profile.hardware.name


@pytest.mark.parametrize("uses_runtime", [True, False])
def test_measure_runs_what_each_rank_would_and_predicts_what_the_report_does(monkeypatch, uses_runtime):
    ran = []
    time_lookups = tbe_benchmark.time_lookups

    def record_lookups(tbes, steps, device):
        steps = list(steps)
        ran.append((tbes, steps[0]))
        return time_lookups(tbes, steps, device)

    monkeypatch.setattr(tbe_benchmark, "time_lookups", record_lookups)
    # One ms per thousand ids, so that predictions count them.
    counting = replace(PRESETS["cpu"], kernel_costs={"pooled fp32 sgd": KernelCosts({"ids": 1000.0}, {})})
    module = create_test_model()
    sharders = default_sharders()
    constraints = CONSTRAINTS
    if not uses_runtime:
        sharders = [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()]
        constraints = CONSTRAINTS | dict.fromkeys(("rows", "asked", "stacked"), CONSTRAINTS["whole"])
    planner = Planner(Topology(4, "cpu"), 512, constraints=constraints, hardware=counting, quiet=True)
    plan = planner.plan(module, sharders)
    measurement = planner.measure(module, sharders, plan, device="cpu", steps=2)

    def list_shapes(tbes):
        return sorted(sorted(tuple(weights.shape) for weights in tbe.split_embedding_weights()) for tbe in tbes)

    for timed, reported, (tbes, inputs) in zip(measurement.ranks, planner.report.as_dict()["ranks"], ran, strict=True):
        assert list_shapes(tbes) == list_shapes(RankLookups(module, plan, sharders, timed.rank, "cpu").tbes)
        assert timed.predicted_ms == pytest.approx(reported["ms"]["lookup"], abs=0.001)  # a whole number of ids
        assert timed.predicted_ms == pytest.approx(sum(len(tbe_input.indices) for tbe_input in inputs) / 1000, rel=0.03)
        assert timed.forward_ms > 0 and timed.backward_ms > 0 and not timed.shrunk


def test_torchrecs_plan_for_many_gpus_is_measured_in_little_memory():
    module = create_test_model(rows=10**6)
    topology = Topology(64, "cuda", local_world_size=8)
    sharders = default_sharders()
    torchrec_constraints = CONSTRAINTS | dict.fromkeys(
        ("asked", "stacked", "history"), ParameterConstraints(["table_wise"])
    )
    plan = EmbeddingShardingPlanner(topology, 32, constraints=torchrec_constraints).plan(module, sharders)
    planner = Planner(topology, 32, constraints=CONSTRAINTS)
    measurement = planner.measure(module, sharders, plan, device="cpu", ranks=[0, 63], steps=2, most_bytes=2**22)
    assert [(timed.rank, timed.shrunk) for timed in measurement.ranks] == [(0, True), (63, True)]
    assert "predicted for cpu" in str(measurement) and "shortened" in str(measurement)
    for options, cause in [({"ranks": [64]}, "0 to 63, not 64"), ({"device": "tpu"}, "tpu"), ({"steps": 1}, "steps")]:
        with pytest.raises(PlannerError, match=cause):
            planner.measure(module, sharders, plan, **options)


def test_a_cpu_topology_changes_only_the_speeds_that_its_user_set():
    def read_hardware(**speeds):
        return read_topology(Topology(2, "cpu", **speeds)).hardware

    assert replace(read_hardware(), hbm_bytes=0) == PRESETS["cpu"]
    assert (read_hardware(intra_host_bw=5e6).intra_host_bandwidth, read_hardware(ddr_mem_bw=9e6).memory_bandwidth) == (
        5,
        9,
    )
    assert read_hardware(intra_host_bw=5e6).kernel_costs and not read_hardware(ddr_mem_bw=9e6).kernel_costs
