"""The job in first_release.tar.xz. Run under 672d48e, this writes the folder `checkpoint` that the archive holds:

torchrun --standalone --nproc-per-node 2 first_release.py
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as place
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from shardwright.sharders import default_sharders

META = torch.device("meta")
THEN = {"user": "row_wise", "item": "column_wise", "city": "data_parallel"}
TODAY = {"user": "row_wise", "item": "row_exchange", "city": "table_wise"}
PLACES = {
    "column_wise": place.column_wise([1, 0]),
    "data_parallel": place.data_parallel(),
    "table_wise": place.table_wise(1),
}
BATCH = KeyedJaggedTensor(
    list(THEN), torch.tensor([10**12, -5, 7, 99, 0, 1, 2, 5, 3, 3, 1, 0]), lengths=torch.ones(12, dtype=torch.int32)
)


class Model(nn.Module):
    def __init__(self, **zch):
        super().__init__()
        user, *others = (
            EmbeddingBagConfig(rows, 8, name, feature_names=[name]) for name, rows in zip(THEN, (18, 6, 4))
        )
        remapper = MCHManagedCollisionModule(18, META, LFU_EvictionPolicy(), 1, **zch)
        self.managed = ManagedCollisionEmbeddingBagCollection(
            EmbeddingBagCollection([user], device=META), ManagedCollisionCollection({"user": remapper}, [user])
        )
        self.plain, self.top = EmbeddingBagCollection(others, device=META), nn.Linear(24, 1)

    def forward(self, batch):
        (managed, _), plain = self.managed(batch), self.plain(batch)
        return self.top(torch.cat([managed["user"], plain["item"], plain["city"]], 1))


def build(layouts, **zch):
    model, world, plan = Model(**zch), dist.get_world_size(), {}
    sharders = default_sharders({"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.1, "eps": 1e-10})
    for path, names in {"managed": ["user"], "plain": ["item", "city"]}.items():
        module, places = getattr(model, path), {name: PLACES.get(layouts[name], place.row_wise()) for name in names}
        sharder = next(each for each in sharders if each.module_type is type(module))
        plan[path] = place.construct_module_sharding_plan(module, places, sharder, world, world, "cpu")
        for name, table in plan[path].items():
            table.sharding_type = layouts[name]
            table.compute_kernel = "dense" if layouts[name] == "data_parallel" else "fused"
    model = DistributedModelParallel(model, device=torch.device("cpu"), plan=ShardingPlan(plan), sharders=sharders)
    parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
    dense = KeyedOptimizerWrapper(parameters, lambda params: torch.optim.Adagrad(params, lr=0.1))
    return model, CombinedOptimizer([model.fused_optimizer, dense])


def train(model, optimizer):
    optimizer.zero_grad()
    model.train()(BATCH).sub(1).square().sum().backward()
    optimizer.step()


@torch.no_grad()
def outputs(model):
    return model.eval()(BATCH)


def trained(steps):
    torch.manual_seed(0)
    model, optimizer = build(THEN)
    for _ in range(steps):
        train(model, optimizer)
    return model, optimizer


if __name__ == "__main__":
    dist.init_process_group("gloo")
    later, (model, optimizer) = outputs(trained(3)[0]), trained(2)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.save({**state, "outputs": outputs(model), "outputs one step later": later}, checkpoint_id="checkpoint")
    dist.destroy_process_group()
