"""Planned models train as the unsharded ones do."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_modules import DistanceLFU_EvictionPolicy, LFU_EvictionPolicy, LRU_EvictionPolicy
from torchrec.optim.optimizers import in_backward_optimizer_filter

from shardwright.planner import Planner
from shardwright.sharders import default_sharders
from support.models import CPU, Model, by_key, collection, random_batch, zch
from support.ranks import run_ranks
from tests.planner.cases import constrain_to, create_planner, create_topology

ROWS = {"a": 40, "b": 23}
FEATURES = {"a": ["a", "a_history"]}
KEYS = ["a", "a_history", "b"]
RATE = 0.1
POOLED = ["table_wise", "column_wise", "row_wise", "table_row_wise", "table_column_wise", "data_parallel", "grid_shard"]


class Flatten(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))  # TorchRec wraps this module in DDP, which wants a parameter

    def forward(self, pooled):
        return torch.cat([pooled[key] for key in sorted(pooled.keys())], 1) + 0 * self.unused


def create_tables(rows=ROWS, **options):
    return collection(rows, device=CPU, features=FEATURES, embedding_dim=16, **options)


def create_processed_bags():
    positions = PositionWeightedModuleCollection(dict.fromkeys(KEYS, 4), device=CPU)
    for weights in positions.parameters():
        nn.init.uniform_(weights)
    return FeatureProcessedEmbeddingBagCollection(create_tables(weighted=True), positions)


def create_towers():
    return EmbeddingTowerCollection([EmbeddingTower(create_tables(), Flatten(), device=CPU)], device=CPU)


def compute_outputs(result):
    result = result.wait() if hasattr(result, "wait") else result
    return {"all": result} if isinstance(result, torch.Tensor) else by_key(result)


def compute_loss(result):
    return sum(value.sin().sum() for value in result.values())


def list_local_shards(sharded, unsharded):
    """Pairs of this rank's pieces of a state-dict entry, and the same pieces of the unsharded one."""
    if not isinstance(sharded, ShardedTensor):
        return [(sharded, unsharded)]
    regions = [(shard.tensor, shard.metadata) for shard in sharded.local_shards()]
    return [
        (tensor, unsharded[tuple(slice(start, start + size) for start, size in zip(at.shard_offsets, at.shard_sizes))])
        for tensor, at in regions
    ]


def select_tables(named_parameters):
    return [parameter for name, parameter in named_parameters if name.endswith(".weight")]


def check_against_unsharded(build, sharders, constraints, optimizer=torch.optim.SGD, attach=False, weighted=False):
    world = dist.get_world_size()
    rank = dist.get_rank()
    torch.manual_seed(0)
    reference = Model(build())
    model = copy.deepcopy(reference)
    if attach:
        _apply_optimizer_in_backward(optimizer, model.parameters(), {"lr": RATE, "eps": 1e-8})
    cluster = create_topology(world, "cpu", local_world_size=get_local_size())
    plan = create_planner(cluster, 6, constraints=constraints).collective_plan(model, sharders)
    chosen = {name: entry.sharding_type for name, entry in plan.plan["sparse"].items()}
    model = DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)
    with torch.no_grad():
        for key, value in model.state_dict().items():
            for part, expected in list_local_shards(value, reference.state_dict()[key]):
                part.copy_(expected)

    replicas = select_tables(in_backward_optimizer_filter(model.named_parameters()))
    settings = {} if optimizer is torch.optim.SGD else {"eps": 1e-8}
    steppers = [optimizer(select_tables(reference.named_parameters()), RATE, **settings)]
    steppers += [torch.optim.SGD(replicas, RATE)] if replicas else []
    for step in range(3):
        batches = [random_batch(KEYS, 23, seed=100 * step + item, weighted=weighted) for item in range(world)]
        result = compute_outputs(model(batches[rank]))
        expected = [compute_outputs(reference(batch)) for batch in batches]
        torch.testing.assert_close(result, expected[rank], msg=lambda text: f"{chosen}: {text}")
        compute_loss(result).backward()
        (sum(map(compute_loss, expected)) / world).backward()
        for stepper in steppers:
            stepper.step()
            stepper.zero_grad(set_to_none=False)
    for key, value in model.state_dict().items():
        for part, expected in list_local_shards(value, reference.state_dict()[key]):
            torch.testing.assert_close(part, expected, msg=lambda text, key=key: f"{chosen} {key}: {text}")
    return set(chosen.values())


def train_every_kind():
    shardwright_variant = default_sharders({"learning_rate": RATE})
    ran = set()
    for sharding in POOLED:
        both = dict.fromkeys(ROWS, constrain_to(sharding))
        ran |= check_against_unsharded(create_tables, shardwright_variant, both)
        check_against_unsharded(lambda: create_tables(weighted=True), shardwright_variant, both, weighted=True)
    for sharding in ("table_wise", "column_wise", "row_wise"):
        split = dict.fromkeys(ROWS, constrain_to(sharding, min_partition=4))
        assert check_against_unsharded(lambda: create_tables(sequence=True), shardwright_variant, split) == {sharding}
    for sharding in ("table_row_wise", "table_column_wise"):
        check_against_unsharded(create_towers, shardwright_variant, dict.fromkeys(ROWS, constrain_to(sharding)))
    check_against_unsharded(create_processed_bags, shardwright_variant, {})
    mixed = {"a": constrain_to("table_wise"), "b": constrain_to("row_wise")}
    check_against_unsharded(lambda: create_tables(pooling=PoolingType.MEAN), shardwright_variant, mixed)
    # Left to choose, the planner keeps each table's optimizer, however it was set.
    adagrad = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": RATE}
    check_against_unsharded(create_tables, default_sharders(adagrad), {}, torch.optim.Adagrad)
    check_against_unsharded(create_tables, default_sharders(), {}, torch.optim.Adagrad, attach=True)
    torchrec_variant = [type(sharder)(fused_params=adagrad) for sharder in get_default_sharders()[:1]]
    check_against_unsharded(create_tables, torchrec_variant, {}, torch.optim.Adagrad)
    return ran


def check_zch():
    """Slots differ from the unsharded model's, so rows start equal and the two are compared id by id."""
    world = dist.get_world_size()
    rank = dist.get_rank()
    for sequence, policy in (
        (False, LFU_EvictionPolicy),
        (True, LRU_EvictionPolicy),
        (False, DistanceLFU_EvictionPolicy),
    ):
        reference, model = (
            Model(zch({"a": 200}, sequence, policy, device=CPU, init_fn=partial(nn.init.constant_, val=0.5)))
            for _ in range(2)
        )
        sharders = default_sharders({"learning_rate": RATE})
        plan = Planner(batch_size=6, constraints={"a": constrain_to("row_wise")}, quiet=True).collective_plan(
            model, sharders
        )
        model = DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)
        stepper = torch.optim.SGD(reference.parameters(), RATE)
        all_ranks = random_batch(["a"], 12, seed=0, samples=200)
        all_ranks.values().mul_(2**63 // 12)
        with torch.no_grad():
            model(all_ranks), reference(all_ranks)  # admits all twelve ids
        for step in range(3):
            batches = [random_batch(["a"], 12, seed=100 * step + item) for item in range(world)]
            for batch in batches:
                batch.values().mul_(2**63 // 12)
            result = compute_outputs(model(batches[rank]))
            expected = [compute_outputs(reference(batch)) for batch in batches]
            torch.testing.assert_close(result, expected[rank])
            compute_loss(result).backward()
            (sum(map(compute_loss, expected)) / world).backward()
            stepper.step()
            stepper.zero_grad()
        assert (result["a"] % 0.5 != 0).any()


def check_collective_plan():
    """Returns the plan, and what a failure on the planning rank raised here."""
    model = Model(create_tables())
    rank = dist.get_rank()
    planner = Planner(batch_size=6 + 1000 * rank, quiet=True)
    plan = planner.collective_plan(model, default_sharders())
    with pytest.raises(PlannerError, match="Did you mean 'a'"):
        Planner(constraints={"aa": constrain_to()}).collective_plan(model, default_sharders())
    with pytest.raises(AttributeError if rank == 0 else PlannerError, match="module_type"):
        Planner().collective_plan(model, ["not a sharder"])
    return str(plan), str(planner.report)


def run_all_checks():
    return train_every_kind(), check_zch(), check_collective_plan()


@pytest.mark.parametrize(("world", "local"), [(2, 2), (4, 2)])
def test_planned_models_match_the_unsharded_ones(world, local):
    results = run_ranks(run_all_checks, world=world, local=local)
    assert results[0][0] == set(POOLED)
    assert all(result == results[0] for result in results)
