"""What must hold for every registered scheme. A new one joins these tests by being registered."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

from shardwright.planner.bridge.plans import read_placements, to_sharding_plan
from shardwright.planner.costs.evaluation import COMPONENTS
from shardwright.planner.costs.interconnect import Interconnect
from shardwright.planner.costs.workload import Workload
from shardwright.planner.inputs.hardware import HIDDEN_SHARE, Collective, Collectives, Hardware
from shardwright.planner.inputs.tables import MissCurve
from shardwright.planner.planning.candidates import enumerate_candidates
from shardwright.planner.planning.core import evaluate_plan
from shardwright.planner.schemes.registry import SCHEMES
from shardwright.sharders import default_sharders
from support.models import CPU, Model, by_key, collection
from support.ranks import run_ranks
from tests.planner.cases import constrain_to, create_planner, create_topology

WORLD = 4
ROWS = 40_000
DIM = 16
BATCH = 4096
STEPS = 2
POOLING = 6  # ids and outputs then weigh about the same, so neither hides a mistake in the other
# Of a buffer, times (ranks - 1) / ranks. Gloo runs a reduce-scatter as an all-reduce.
GLOO_PASSES = {"all_to_all": 1, "all_gather": 1, "reduce_scatter": 2, "all_reduce": 2}
CASES = [
    (name, kind == "sequences")
    for name, scheme in SCHEMES.items()
    for kind in ("bags", "sequences")
    if kind in scheme.traits.collections
]


def create_finest_placement(name, sequence, local):
    """The model, what was read from it, and the scheme's candidate with most shards, on the first ranks."""
    model = Model(collection({"a": ROWS}, sequence=sequence, embedding_dim=DIM))
    constraints = {"a": constrain_to(name, pooling_factors=[float(POOLING)], min_partition=DIM // 2)}
    planner = create_planner(create_topology(WORLD, "cpu", local_world_size=local), BATCH, constraints=constraints)
    sources, problem = planner._job_for(model, default_sharders()).read_problem()
    # The ranks draw their ids uniformly.
    global_distinct, *parts = (-ROWS * np.expm1(-ranks * BATCH * POOLING / ROWS) for ranks in (WORLD, WORLD // 2, 1))
    curve = MissCurve((0, 1), (1, 0), global_distinct, distinct_in_parts=tuple(parts))
    problem = replace(problem, tables=(replace(problem.tables[0], miss_curve=curve),))
    candidates = enumerate_candidates(problem)
    index = int(candidates.blocks.argmax())
    ranks = tuple(range(candidates.blocks[index] * candidates.span[index]))
    placed = candidates.create_placement(index, problem.tables[0], problem.cluster, ranks)
    return model, sources, problem, candidates.take(slice(index, index + 1)), placed


def list_declared_transfers(problem, shard):
    """The transfers of one shard."""
    transfers = []

    def note(flow, demand, _):
        transfers.extend(flow.list_transfers(demand, flow.estimate_work(demand)))
        return [0]

    Workload(problem).query_flows(shard, note)
    return transfers


def read_written_bytes():
    """In a training step, a process writes only what gloo sends."""
    return next(int(line.split()[1]) for line in Path("/proc/self/io").read_text().splitlines() if "wchar" in line)


def measure_sent_bytes(name, sequence, local):
    """Per step: going forward, with the ids, and going back."""
    model, sources, problem, _, placed = create_finest_placement(name, sequence, local)
    plan = to_sharding_plan(sources, [placed], problem.cluster)
    model = DistributedModelParallel(model, device=CPU, plan=plan, sharders=default_sharders())
    torch.manual_seed(dist.get_rank())
    sent = np.zeros((1 + STEPS, 2))
    for step in sent:
        lengths = torch.full((BATCH,), POOLING, dtype=torch.int32)
        batch = KeyedJaggedTensor.from_lengths_sync(["a"], torch.randint(ROWS, (BATCH * POOLING,)), lengths)
        dist.barrier()
        start = read_written_bytes()
        loss = by_key(model(batch))["a"].sum()
        dist.barrier()
        middle = read_written_bytes()
        loss.backward()
        dist.barrier()
        step[:] = middle - start, read_written_bytes() - middle
    return sent[1:].mean(0)  # The first step also sets the distributions up.


def measure_all_cases(local):
    return [measure_sent_bytes(*case, local) for case in CASES]


@pytest.fixture(scope="module", params=[WORLD, 2], ids=["one host", "two hosts"])
def traffic(request):
    """The ranks of a host, and each case's bytes over all ranks."""
    local = request.param
    return local, dict(zip(CASES, np.sum(run_ranks(measure_all_cases, local, world=WORLD, local=local), 0)))


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of written bytes")
@pytest.mark.parametrize(("name", "sequence"), CASES)
def test_declared_transfers_are_what_gloo_sends(traffic, name, sequence):
    local, sent = traffic
    _, _, problem, shard, placed = create_finest_placement(name, sequence, local)
    expected = np.zeros(2)
    for collective, ranks, size, phase, _ in list_declared_transfers(problem, shard):
        outgoing = size[0] * GLOO_PASSES[collective] * (len(ranks) - 1) / len(ranks)
        expected[int(phase == "backward")] += len(placed.ranks) * outgoing
    # A phase that declares nothing still holds the test's own barrier.
    assert sent[name, sequence] == pytest.approx(expected, rel=0.05, abs=8192)


@pytest.mark.parametrize(("name", "sequence"), CASES)
def test_every_transfer_is_charged_its_latency_and_bandwidth(name, sequence):
    _, _, problem, shard, placed = create_finest_placement(name, sequence, local=2)
    ideal = Collective(latency=0, per_rank=1000, ramp=0, efficiency=1)  # 1 ms for each rank, and the rated speed
    # Memory is so fast that a rank's own work on ids and outputs takes no time.
    hardware = Hardware("plain", "cpu", 0, 1e15, 1, 10, 1, collectives=Collectives(*[ideal] * 4))
    problem = replace(problem, cluster=replace(problem.cluster, hardware=hardware))
    links = Interconnect(problem.cluster)
    expected = 0
    for collective, ranks, size, phase, calls in list_declared_transfers(problem, shard):
        exposed = 1 - HIDDEN_SHARE if phase == "input" else 1
        expected += calls * len(ranks) + exposed * size[0] * links.estimate_ms_per_byte(collective, ranks)
    ms = dict(zip(COMPONENTS, evaluate_plan(problem, [placed]).evaluation.rank_ms[:, 0]))
    assert ms["input_dist"] + ms["output_dist"] == pytest.approx(expected)


@pytest.mark.parametrize(("name", "sequence"), CASES)
def test_an_exported_plan_covers_the_table_once_and_reads_back(name, sequence):
    _, sources, problem, _, placed = create_finest_placement(name, sequence, local=2)
    plan = to_sharding_plan(sources, [placed], problem.cluster)
    assert list(read_placements(plan, sources).values()) == [placed]
    spec = plan.plan["sparse"]["a"].sharding_spec
    covered = np.zeros((ROWS, DIM))
    for shard in spec.shards if spec else ():
        covered[tuple(slice(at, at + size) for at, size in zip(shard.shard_offsets, shard.shard_sizes))] += 1
    assert (covered == placed.scheme.traits.saves_shards).all()
