"""Small models, plans and batches for the sharders' tests."""

import torch
import torch.distributed as dist
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

from shardwright.sharders.walk import fused_tbes

CPU = torch.device("cpu")
META = torch.device("meta")
DIM = 8


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse

    def forward(self, features):
        return self.sparse(features)


def collection(sizes, sequence=False, weighted=False, device=META, features=None, **config):
    """A table for each of `sizes`, read by the feature of the same name unless `features` lists others."""
    kind = EmbeddingConfig if sequence else EmbeddingBagConfig
    config = {"embedding_dim": DIM, **config}
    tables = [
        kind(name=name, num_embeddings=rows, feature_names=(features or {}).get(name, [name]), **config)
        for name, rows in sizes.items()
    ]
    if sequence:
        return EmbeddingCollection(tables, device=device)
    return EmbeddingBagCollection(tables, is_weighted=weighted, device=device)


def zch(sizes, sequence=False, policy=LFU_EvictionPolicy, interval=1, device=META, mch=None, module=None, **config):
    tables = collection(sizes, sequence, device=device, **config)
    module = module or MCHManagedCollisionModule
    modules = {name: module(slots, device, policy(), interval, **(mch or {})) for name, slots in sizes.items()}
    configs = tables.embedding_configs() if sequence else tables.embedding_bag_configs()
    kind = ManagedCollisionEmbeddingCollection if sequence else ManagedCollisionEmbeddingBagCollection
    return kind(tables, ManagedCollisionCollection(modules, configs), return_remapped_features=True)


def retyped(placement, sharding_type):
    def generate(*args):
        entry = placement(*args)
        entry.sharding_type = sharding_type
        return entry

    return generate


ROW_EXCHANGE = retyped(row_wise(), "row_exchange")


def plan_for(sparse, placements, sharders, world, local=None, device_type="cpu"):
    sharder = next(sharder for sharder in sharders if sharder.module_type is type(sparse))
    tables = construct_module_sharding_plan(sparse, placements, sharder, local or world, world, device_type)
    for table in tables.values():  # TorchRec picks the dense kernel for a table with no optimizer of its own.
        table.compute_kernel = "dense" if table.sharding_type == "data_parallel" else "fused"
    return ShardingPlan({"sparse": tables})


def shard(sparse, placements, sharders, group=None):
    """`sparse` under `DistributedModelParallel`, on every rank or on a `group` of the first few."""
    world, env = dist.get_world_size(group), None
    if group is not None:
        env = ShardingEnv.from_local(world, dist.get_rank())  # The usual way makes a mesh, which needs every rank.
        env.process_group = group
    plan = plan_for(sparse, placements, sharders, world, min(world, get_local_size()))
    return DistributedModelParallel(Model(sparse), env, CPU, plan, sharders)


def stock_sharders(fused_params=None):
    kinds = ManagedCollisionEmbeddingBagCollectionSharder, ManagedCollisionEmbeddingCollectionSharder
    return [kind(fused_params=fused_params) for kind in kinds]


def one_id_each(**ids):
    """A batch with one id per sample, padded with empty samples to the longest feature."""
    size = max(1, *map(len, ids.values()))
    return KeyedJaggedTensor(
        keys=list(ids),
        values=torch.cat([torch.as_tensor(each, dtype=torch.int64) for each in ids.values()]),
        lengths=torch.cat([(torch.arange(size) < len(each)).int() for each in ids.values()]),
    )


def random_batch(keys, high, seed, samples=6, weighted=False):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(0, 4, (len(keys) * samples,), generator=generator, dtype=torch.int32)
    values = torch.randint(0, high, (int(lengths.sum()),), generator=generator)
    weights = torch.rand(len(values), generator=generator) if weighted else None
    return KeyedJaggedTensor(keys=list(keys), values=values, lengths=lengths, weights=weights)


def by_key(output):
    """A collection's output as {feature: tensor}."""
    output = output[0] if isinstance(output, tuple) else output
    output = output.wait() if hasattr(output, "wait") else output
    if isinstance(output, dict):
        return {key: jagged.values() for key, jagged in output.items()}
    return output.to_dict()


def tbes(model):
    """The TBEs of a sharded model. Under TorchRec's sharders they are in TorchRec's order."""
    return fused_tbes(model)


def train(model, batch):
    """One step of a loss whose gradient differs from row to row."""
    sum((values - 1).square().sum() for values in by_key(model(batch)).values()).backward()


def look_up(model, **ids):
    """{feature: (embeddings, slots)} in evaluation mode."""
    with torch.no_grad():
        output, slots = model.eval()(one_id_each(**ids))
    model.train()
    embeddings, slots = by_key(output), slots.wait()
    return {key: (embeddings[key][: len(each)], slots[key].values()) for key, each in ids.items()}
