"""One model with every kind of table, and its loading by TorchRec alone. Nothing here may import Shardwright."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import DistributedModelParallel, quant_embedding, quant_embeddingbag
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.mc_modules import InferManagedCollisionCollectionSharder
from torchrec.distributed.sharding_plan import column_wise, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.inference.modules import quantize_embeddings, shard_quant_model
from torchrec.modules import mc_embedding_modules as managed
from torchrec.modules import mc_modules
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.quant import embedding_modules as quant

from support.models import CPU, META, by_key, collection, one_id_each, plan_for, stock_sharders

SLOTS, HASH_SIZE, DEFAULT_HASH_SIZE = 60, 10_007, 2**63 - 1
POLICIES = {
    "large": mc_modules.LFU_EvictionPolicy,
    "negative": mc_modules.LRU_EvictionPolicy,
    "small": mc_modules.DistanceLFU_EvictionPolicy,
    "hashed": mc_modules.LFU_EvictionPolicy,
}
PLAIN = ("whole", "rows", "columns", "exchanged", "history")
COLLECTIONS = {
    "zch_bags": ("large", "negative"),
    "zch_sequences": ("small", "hashed"),
    "bags": PLAIN[:4],
    "sequences": PLAIN[4:],
}
COUNT = torch.arange(46)
IDS = {
    "large": torch.randint(2**63 - 1, (46,), generator=torch.Generator().manual_seed(0)),
    "negative": (COUNT - 30) * 1_000_003,
    "small": COUNT * 3,
    "hashed": COUNT * 977 - 5_000,
    **dict.fromkeys(PLAIN, COUNT + 14),
}
UNSEEN = {name: torch.tensor([777_777_777]) if name in POLICIES else COUNT[:1] for name in IDS}


def hash_ids(ids, size):
    return (ids * 7_919 + 13) % size


class Model(nn.Module):
    def __init__(self, device=META, slots=None, hash_size=DEFAULT_HASH_SIZE, function=hash_ids, interval=1):
        super().__init__()
        for path, names in COLLECTIONS.items():
            sizes, is_sequence = {name: (slots or {}).get(name, SLOTS) for name in names}, "sequences" in path
            tables = collection(sizes, is_sequence, device=device, embedding_dim=16)
            if "zch" in path:
                hashing = {name: (HASH_SIZE, function) if name == "hashed" else (hash_size, None) for name in names}
                modules = {
                    name: mc_modules.MCHManagedCollisionModule(size, CPU, POLICIES[name](), interval, *hashing[name])
                    for name, size in sizes.items()
                }
                kind, configs = (
                    (managed.ManagedCollisionEmbeddingCollection, tables.embedding_configs())
                    if is_sequence
                    else (managed.ManagedCollisionEmbeddingBagCollection, tables.embedding_bag_configs())
                )
                tables = kind(tables, mc_modules.ManagedCollisionCollection(modules, configs))
            self.add_module(path, tables)
        self.top = nn.Linear(16, 16)

    def forward(self, ids):
        found = {}
        for path, names in COLLECTIONS.items():
            found |= by_key(getattr(self, path)(one_id_each(**{name: ids[name] for name in names})))
        return found | {"top": self.top(torch.ones(1, 16))}


def plan_of(model, placements, sharders, world):
    return ShardingPlan(
        {
            path: plan_for(getattr(model, path), {name: placements[name] for name in names}, sharders, world).plan[
                "sparse"
            ]
            for path, names in COLLECTIONS.items()
        }
    )


def fused_params(optimizer):
    return {"optimizer": EmbOptimType(optimizer), "learning_rate": 0.1}


class Job:
    """Every rank gets the same batches, so the world size does not change the gradients."""

    def __init__(self, model, placements, sharders):
        plan = plan_of(model, placements, sharders, dist.get_world_size())
        self.model = DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)
        dense = KeyedOptimizerWrapper(dict(model.top.named_parameters("top")), torch.optim.Adam)
        dense.init_state()
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, dense])

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict(), "steps": 0}

    def load(self, directory):
        state = self.state()
        dcp.load(state, checkpoint_id=directory)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        return state["steps"]

    def step(self, ids):
        self.optimizer.zero_grad()
        sum((values - torch.arange(16)).square().sum() for values in self.model(ids).values()).backward()
        self.optimizer.step()


@torch.no_grad()
def look_up(model, ids=IDS):
    found = {name: values.clone() for name, values in model.eval()(ids).items()}
    model.train()
    return found


def alone(result):
    assert not [name for name in sys.modules if name.startswith("shardwright")]
    return result


def load_unsharded(directory):
    model = Model(CPU)
    dcp.load({"model": model.state_dict()}, checkpoint_id=directory)
    return look_up(model), look_up(model, UNSEEN)


def go_on_training(directory, optimizer, column_blocks=1, **model):
    params = fused_params(optimizer)
    plain = [kind(fused_params=params) for kind in (EmbeddingBagCollectionSharder, EmbeddingCollectionSharder)]
    placements = dict.fromkeys(IDS, row_wise()) | {"whole": table_wise(0), "exchanged": table_wise(0)}
    if column_blocks > 1:
        placements["columns"] = column_wise([0] * column_blocks)
    interval = 1 if optimizer == "exact_adagrad" else 100  # TorchRec cannot evict under row-wise Adagrad on CPU.
    job = Job(Model(interval=interval, **model), placements, [*plain, *stock_sharders(params)])
    steps, loaded, unseen = job.load(directory), look_up(job.model), look_up(job.model, UNSEEN)
    job.step(IDS)
    return steps, loaded, unseen, look_up(job.model)


def serve(directory, shards, **model):
    """As docs/serving.md does it."""
    set_propogate_device(True)
    mapping = {
        EmbeddingBagCollection: quant.EmbeddingBagCollection,
        EmbeddingCollection: quant.EmbeddingCollection,
        managed.ManagedCollisionEmbeddingBagCollection: quant.QuantManagedCollisionEmbeddingBagCollection,
        managed.ManagedCollisionEmbeddingCollection: quant.QuantManagedCollisionEmbeddingCollection,
    }
    served, remapper = Model(**model), InferManagedCollisionCollectionSharder()
    quant.quant_prep_enable_quant_state_dict_split_scale_bias_for_types(served, list(mapping))
    quantize_embeddings(served, torch.qint8, True, list(mapping), mapping)
    bags, sequences = (
        quant_embeddingbag.QuantEmbeddingBagCollectionSharder,
        quant_embedding.QuantEmbeddingCollectionSharder,
    )
    sharders = [
        bags(),
        sequences(),
        quant_embeddingbag.QuantManagedCollisionEmbeddingBagCollectionSharder(bags(), remapper),
        quant_embedding.QuantManagedCollisionEmbeddingCollectionSharder(sequences(), remapper),
    ]
    plan = plan_of(served, dict.fromkeys(IDS, row_wise()), sharders, shards)
    for table in (table for tables in plan.plan.values() for table in tables.values()):
        table.compute_kernel = "quant"
    served, _ = shard_quant_model(served, shards, "cpu", "cpu", sharders, sharding_plan=plan)
    saved = dcp.FileSystemReader(directory).read_metadata().state_dict_metadata
    state = {key.removeprefix("model."): torch.empty(e.size, dtype=e.properties.dtype) for key, e in saved.items()}
    dcp.load({"model": state}, checkpoint_id=directory, no_dist=True)
    assert served.load_state_dict(state, strict=False).unexpected_keys == []
    hashed = IDS | {"hashed": hash_ids(IDS["hashed"], HASH_SIZE)}
    return look_up(served, IDS if model.get("function", hash_ids) else hashed)


def each(function, calls):
    for name in [name for name in sys.modules if name.startswith("shardwright")]:
        del sys.modules[name]  # The fork server preloads them. Any use would import them again.
    return alone([function(directory, **options) for directory, options in calls])
