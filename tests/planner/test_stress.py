"""Random models, clusters and constraints end in a plan that holds, or in a PlannerError that says why not."""

import random

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from torch import nn
from torchrec import DataType, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner.types import CustomTopologyData, PlannerError, PlannerErrorType
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.modules.embedding_tower import EmbeddingTower

from shardwright.planner.schemes.compute_kernels import MODELLED_KERNELS
from shardwright.planner.schemes.registry import SCHEMES
from shardwright.sharders import default_sharders
from support.models import CPU, META, by_key, collection, random_batch, zch
from support.ranks import run_ranks
from tests.planner.cases import PowerLawMisses, constrain_to, create_bags, create_planner, create_topology


class Chance(random.Random):
    def some(self, odds, **choices):
        return {name: self.choice(values) for name, values in choices.items() if self.random() < odds}


def draw_job(rng, row_counts):
    """A model, its table names, and arguments for the planner."""

    def draw_sizes(prefix):
        return {f"{prefix}{index}": rng.choice(row_counts) for index in range(rng.randint(1, 4))}

    def draw_bags():
        return rng.choice([4, 8, 24, 128]), rng.some(0.25, data_type=[DataType.FP16], pooling=[PoolingType.MEAN])

    model = nn.ModuleDict(
        {"bags": create_bags(**{name: (rows, *draw_bags()) for name, rows in draw_sizes("bag").items()})}
    )
    if rng.random() < 0.4:
        model["sequences"] = collection(draw_sizes("sequence"), sequence=True, embedding_dim=rng.choice([8, 256]))
    if rng.random() < 0.4:
        model["managed"] = zch(draw_sizes("managed"), sequence=rng.random() < 0.5, interval=rng.choice([1, 3]))
    names = [name.split(".")[-2] for name, _ in model.named_parameters()]
    fields = {
        "sharding": list(SCHEMES),
        "factor": [0.001, 0.3, 1.0],
        "cache": [{"stats": PowerLawMisses(0.3)}, {"prefetch_pipeline": True}],
        "min_partition": [4, 10, 64],
        "enforce_hbm": [True],
        "stochastic_rounding": [False],
        "output_dtype": [DataType.FP16, DataType.BF16],
    }
    constraints = {
        name: constrain_to(pooling_factors=[rng.choice([0.0, 1.0, 40.0])], **rng.some(0.12, **fields)) for name in names
    }
    return model, names, {"constraints": constraints, "batch_size": rng.choice([1, 64, 4096])}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(60))
def test_planning_ends_in_a_plan_or_a_reason(seed):
    rng = Chance(seed)
    model, names, arguments = draw_job(rng, [1, 5, 1000, 10**5, 10**7])
    if rng.random() < 0.2:
        model["tower"] = EmbeddingTower(collection({"left": 10**5, "right": 9}), nn.Identity(), META)
    local = rng.choice([1, 2, 3, 8])
    pods = rng.choice([1, 1, 2])
    groups = rng.choice([1, 1, 2, 3])
    world = local * pods * groups
    device = rng.choice(["cuda", "cuda", "cpu"])
    capacities = [rng.choice([0, 2**24, 2**30, 2**35]) for _ in range(world)]
    memory = rng.some(0.15, custom_topology_data=[CustomTopologyData({"hbm_cap": capacities}, world)])
    memory |= rng.some(0.7, hbm_cap=[2**24, 2**28, 2**32], ddr_cap=[2**28, 2**33])
    cluster = create_topology(world, device, local_world_size=local, pod_size=pods, **memory)
    pair = [rng.sample(names, min(2, len(names)))]
    arguments |= rng.some(
        0.15, together=[pair], apart=[pair], pin=[{names[0]: rng.sample(range(world), -(-world // 2))}]
    )
    if rng.random() < 0.2:
        arguments["constraints"][names[-1]].compute_kernels = [rng.choice(MODELLED_KERNELS).name]
    sharders = rng.choice(
        [get_default_sharders(), default_sharders(rng.some(0.4, optimizer=[EmbOptimType.EXACT_ADAGRAD]))]
    )

    planner = create_planner(cluster, effort=0.02, **arguments)
    try:
        plan = planner.plan(model, sharders)
    except PlannerError as error:
        assert error.error_type != PlannerErrorType.OTHER, error  # which a failed validation would be
        assert any(name in str(error) for name in [*names, "left", "right"])
        return
    assert max(map(len, str(planner.report).splitlines())) <= 120
    assert planner.report.as_dict()["summary"]["fits"]
    again = planner.evaluate(model, sharders, plan).as_dict()
    assert again["summary"]["step_ms"] == pytest.approx(planner.report.as_dict()["summary"]["step_ms"])
    replanner = create_planner(cluster, effort=0.02, previous=plan, **arguments)
    assert replanner.plan(model, sharders).plan.keys() == plan.plan.keys()


class Everything(nn.Module):
    def __init__(self, collections):
        super().__init__()
        self.collections = collections

    def forward(self, batch):
        return sum(value.float().sum() for item in self.collections.values() for value in by_key(item(batch)).values())


def run_random_plans(seeds):
    ran = 0
    for seed in seeds:
        rng = Chance(seed)
        collections, names, arguments = draw_job(rng, [1, 5, 50, 1000])
        fused_params = rng.some(0.3, optimizer=[EmbOptimType.EXACT_ROWWISE_ADAGRAD], output_dtype=[SparseType.FP16])
        model = Everything(collections)
        sharders = rng.choice([default_sharders(fused_params), get_default_sharders()])
        try:
            plan = create_planner(create_topology(dist.get_world_size(), "cpu"), **arguments).collective_plan(
                model, sharders
            )
        except PlannerError:
            continue
        model = DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)
        for step in range(2):
            loss = model(random_batch(names, 1, seed=10 * step + dist.get_rank()))
            assert torch.isfinite(loss), seed
            loss.backward()
        ran += 1
    return ran


def test_every_plan_that_is_returned_runs():
    assert run_ranks(run_random_plans, range(30))[0] > 12
