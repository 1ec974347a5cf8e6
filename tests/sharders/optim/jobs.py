"""A model with three tables at two learning rates and a dense layer, sharded or not."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec.distributed import sharding_plan as place

from shardwright.sharders import default_sharders
from support.differential.sharded import shard_on_device
from support.models import CPU, DIM, ROW_EXCHANGE, by_key, collection, plan_for, random_batch

DEVICE = CPU  # To run the checks on a GPU that all ranks share, set it in each rank.
ROW_COUNT = 20
LEARNING_RATES = {"a": 0.05, "b": 0.2, "c": 0.05}
EPS = 0.1
PLANS = {
    "one_rank": dict.fromkeys("abc", place.table_wise(rank=1)),
    "table_wise": {"a": place.table_wise(rank=1), "b": place.table_wise(rank=0), "c": place.table_wise(rank=0)},
    "row_exchange": dict.fromkeys("abc", ROW_EXCHANGE),
    "mixed": {"a": ROW_EXCHANGE, "b": place.column_wise(ranks=[1, 0]), "c": place.row_wise()},
    "replicated": {"a": place.row_wise(), "b": place.data_parallel(), "c": place.table_wise(rank=0)},
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.sparse = collection(dict.fromkeys(LEARNING_RATES, ROW_COUNT), device=CPU)
        self.head = nn.Linear(DIM, 2)

    def forward(self, batch):
        return sum(self.head(values) for values in by_key(self.sparse(batch)).values())


def build_model(plan_name, optimizer_arguments=None, **sharder_options):
    """The tables use Adagrad. With no `plan_name`, the unsharded model with the same weights."""
    model = Net()
    if plan_name is None:
        return model.to(DEVICE)
    for name, learning_rate in LEARNING_RATES.items():
        if plan_name != "replicated" or name != "b":
            weight = model.sparse.embedding_bags[name].weight
            arguments = {"lr": learning_rate, "eps": EPS, **(optimizer_arguments or {})}
            apply_optimizer_in_backward(torch.optim.Adagrad, [weight], arguments)
    sharders = default_sharders({"learning_rate": LEARNING_RATES["b"]}, **sharder_options)
    plan = plan_for(model.sparse, PLANS[plan_name], sharders, dist.get_world_size())
    model.head.to(DEVICE)
    return shard_on_device(DEVICE, model, plan, sharders)


def build_reference_optimizer(model):
    """Plain torch's equivalent of the sharded model's `fused_optimizer`."""
    groups = [
        {"params": [model.sparse.embedding_bags[name].weight for name in names], "lr": LEARNING_RATES[names[0]]}
        for names in ("ac", "b")
    ]
    return torch.optim.Adagrad(groups, eps=EPS)


def compute_loss(model, seed):
    """Every rank gets the same batch, so the mean gradient of the ranks is the unsharded model's."""
    return (model(random_batch("abc", ROW_COUNT, seed, samples=8).to(DEVICE)) - 1).square().mean()


@torch.no_grad()
def compute_outputs(model):
    return model(random_batch("abc", ROW_COUNT, seed=99, samples=40).to(DEVICE))
