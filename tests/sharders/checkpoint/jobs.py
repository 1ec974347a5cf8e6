"""A small job with tables and a dense layer, under any placement."""

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as place
from torchrec.distributed.comm import get_local_size
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from shardwright.sharders import default_sharders
from support.models import CPU, META, ROW_EXCHANGE, by_key, collection, plan_for, random_batch

ROWS, DIM = {"a": 50, "b": 3}, 16
PLACEMENTS = {
    "replica": place.data_parallel(),
    "table": place.table_wise(rank=1),
    "rows": place.row_wise(),
    "exchange": ROW_EXCHANGE,
    "two blocks": place.column_wise(ranks=[1, 0]),
    "four blocks": place.column_wise(ranks=[0, 1, 0, 0]),
}
# Pairs that agree.
ADAGRAD = EmbOptimType.EXACT_ADAGRAD, lambda params: torch.optim.Adagrad(params, lr=0.1, eps=1e-8)
ROW_WISE = EmbOptimType.EXACT_ROWWISE_ADAGRAD, lambda params: RowWiseAdagrad(params, lr=0.1, eps=1e-8)
MIXED = EmbOptimType.EXACT_ROWWISE_ADAGRAD, lambda params: torch.optim.Adam(params, lr=0.1, weight_decay=0.1)


class Net(nn.Module):
    def __init__(self, rows, device, dim):
        super().__init__()
        self.sparse = collection(rows, device=device, embedding_dim=dim)
        self.top = nn.Linear(dim, 2, bias=False)

    def forward(self, batch):
        return sum(self.top(values) for values in by_key(self.sparse(batch)).values())


class Job:
    """With no `placement`, the unsharded model."""

    def __init__(self, placement, optimizers=ADAGRAD, rows=ROWS, sharders=default_sharders, dim=DIM, seed=0):
        torch.manual_seed(seed)
        self.rows, self.model, fused = rows, Net(rows, META if placement else CPU, dim), []
        if placement:
            sharders = sharders({"optimizer": optimizers[0], "learning_rate": 0.1, "eps": 1e-8})
            placements = dict.fromkeys(rows, PLACEMENTS.get(placement, placement))
            plan = plan_for(self.model.sparse, placements, sharders, dist.get_world_size(), get_local_size())
            self.model = DistributedModelParallel(self.model, device=CPU, plan=plan, sharders=sharders)
            fused = [self.model.fused_optimizer]
        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        self.dense = KeyedOptimizerWrapper(dense, optimizers[1])
        self.optimizer = CombinedOptimizer([*fused, self.dense])
        self.parts = self.model, self.optimizer

    def train(self, *seeds):
        """Every rank gets the same batch, so the world size does not change the result."""
        for seed in seeds:
            self.optimizer.zero_grad()
            self.outputs(seed).sub(1).square().sum().backward()
            self.optimizer.step()
        return self

    def outputs(self, seed=99):
        batch = random_batch(self.rows, 50, seed, samples=20)
        heights = torch.tensor(list(self.rows.values())).repeat_interleave(torch.tensor(batch.length_per_key()))
        batch.values().remainder_(heights)
        return self.model(batch)

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
