"""TorchRec's features around our sharders on CPU ranks, each held to a plain table-wise model."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardingEnv

from shardwright.planner import Planner
from shardwright.sharders import default_sharders
from support.models import CPU, Model, by_key, collection, random_batch, train
from support.ranks import run_ranks
from tests.planner.cases import constrain_to, create_topology

ROWS, RATE = {"a": 40, "b": 23}, {"learning_rate": 0.1}
LAYOUTS = ("table_wise", "row_wise", "row_exchange")


def batch(step):
    return random_batch(ROWS, 23, seed=10 * step + dist.get_rank())


def sharded(layout, env=None, group=None):
    torch.manual_seed(0)
    model, sharders = Model(collection(ROWS)), default_sharders(RATE)
    planner = Planner(
        create_topology(dist.get_world_size(group), "cpu"), constraints=constrain_to(layout), quiet=True, effort=0
    )
    return DistributedModelParallel(model, env, CPU, planner.collective_plan(model, sharders, group), sharders)


def train_and_evaluate(model):
    for step in range(2):
        train(model, batch(step))
    return by_key(model(batch(9)))


def check_compile(layout):
    model = sharded(layout)
    if layout != "row_exchange":  # Tracing TorchRec's own sharding types is slow.
        model.module.sparse.forward = torch.compiler.disable(model.module.sparse.forward)
    compiled = torch.compile(model, backend="eager")
    torch.testing.assert_close(train_and_evaluate(compiled), train_and_evaluate(sharded("table_wise")))


def check_a_group_of_the_first_ranks(layout):
    group = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        env = ShardingEnv.from_local(2, dist.get_rank())  # The usual way makes a mesh, which needs every rank.
        env.process_group = group
        found, expected = (train_and_evaluate(sharded(each, env, group)) for each in (layout, "table_wise"))
        torch.testing.assert_close(found, expected)


def check_dtensor(layout):
    env = ShardingEnv(dist.get_world_size(), dist.get_rank(), dist.group.WORLD, output_dtensor=True)
    source, target = (sharded(layout, env) for _ in range(2))
    expected = train_and_evaluate(source)
    assert all(isinstance(weight, DTensor) for weight in source.state_dict().values())
    target.load_state_dict(source.state_dict())
    torch.testing.assert_close(by_key(target(batch(9))), expected)


def run_each_layout(check):
    for layout in LAYOUTS:
        check(layout)


@pytest.mark.parametrize(
    ("check", "world"), [(check_compile, 2), (check_a_group_of_the_first_ranks, 3), (check_dtensor, 2)]
)
def test_it_trains_as_a_table_wise_model(check, world):
    run_ranks(run_each_layout, check, world=world, quiet=True)
