"""A job with large plain and ZCH tables, of which a step touches few rows."""

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardedTensor
from torchrec.modules.mc_modules import DistanceLFU_EvictionPolicy

from shardwright.sharders import default_sharders
from shardwright.sharders.checkpoint.directory import Directory
from shardwright.sharders.checkpoint.layout import flatten_state
from support.models import CPU, Model, collection, one_id_each, plan_for, train, zch
from tests.sharders.checkpoint.jobs import PLACEMENTS

ROW_COUNT, EMBEDDING_DIM = 4000, 64
ROW_WISE_ADAGRAD, ADAGRAD = EmbOptimType.EXACT_ROWWISE_ADAGRAD, EmbOptimType.EXACT_ADAGRAD


class SparseJob:
    def __init__(
        self, placement, is_zch=False, optimizer=ADAGRAD, seed=0, row_count=ROW_COUNT, kernel="fused", **options
    ):
        torch.manual_seed(seed)
        sizes, self.id_count = {"a": row_count, "b": row_count}, 10**12 if is_zch else row_count
        zch_options = {"policy": DistanceLFU_EvictionPolicy, "interval": 2} if is_zch else {}
        sparse = (zch if is_zch else collection)(sizes, embedding_dim=EMBEDDING_DIM, **zch_options)
        sharders = default_sharders({"optimizer": optimizer, "learning_rate": 0.1}, **options)
        plan = plan_for(sparse, dict.fromkeys(sizes, PLACEMENTS[placement]), sharders, dist.get_world_size())
        for table in plan.plan["sparse"].values():
            table.compute_kernel = table.compute_kernel.replace("fused", kernel)
        self.model = DistributedModelParallel(Model(sparse), device=CPU, plan=plan, sharders=sharders)
        self.parts = self.model, self.model.fused_optimizer

    def create_batch(self, seed, id_count=20):
        """Both ranks draw from the same ids, so a step touches at most `id_count` rows of each table."""
        ids = torch.randint(self.id_count, (2, id_count), generator=torch.Generator().manual_seed(seed))
        ids = ids[:, dist.get_rank() :]
        return one_id_each(a=ids[0], b=ids[1])

    def train(self, *seeds, id_count=20):
        for seed in seeds:
            train(self.model, self.create_batch(seed, id_count))
        return self

    def gather_state(self):
        state = {"model": self.model.state_dict(), "optimizer": self.model.fused_optimizer.state_dict()}
        return {path: gather_tensor(value) for path, value in flatten_state(state).items()}


def gather_tensor(value):
    if not isinstance(value, ShardedTensor):
        return value.detach().clone()
    whole = torch.zeros(value.size(), dtype=value.dtype)
    for part in value.local_shards():
        box = zip(part.metadata.shard_offsets, part.metadata.shard_sizes)
        whole[tuple(slice(offset, offset + size) for offset, size in box)] = part.tensor.detach()
    return whole


def measure_written_bytes(directory, save):
    """Return the bytes of the files that `save()` created or replaced."""
    before = Directory(directory).list_files()
    dist.barrier()
    save()
    after = Directory(directory).list_files()
    dist.barrier()
    return sum(size for name, size in after.items() if name not in before or name == ".metadata")
