"""A model with a table of every kind, and the list that a person would write for it."""

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.types import CacheParams
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import LRU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

from shardwright.planner import Planner
from shardwright.sharders import default_sharders

META = torch.device("meta")
CACHED = ["fused_uvm_caching"]
CONSTRAINTS = {
    "wide": ParameterConstraints(
        pooling_factors=[20.0], compute_kernels=CACHED, cache_params=CacheParams(load_factor=0.1)
    ),
    "narrow": ParameterConstraints(pooling_factors=[3.0, 1.5], compute_kernels=CACHED),
    "light": ParameterConstraints(sharding_types=["column_wise"], min_partition=32),
    "history": ParameterConstraints(pooling_factors=[50.0]),
}
RULES = {"pin": {"small": [1]}, "together": [["wide", "narrow"]], "apart": [["small", "wide"]]}
BY_HAND = """
fused_params: {optimizer: row_wise_adagrad, prefetch_pipeline: false}
together: [[wide, narrow]]
apart: [[small, wide]]
tables:
  - {name: wide, rows: 2e7, dim: 256, pooling: 20, compute_kernels: fused_uvm_caching, load_factor: 0.1}
  - {name: narrow, rows: 3e7, dim: 16, pooling: [3, 1.5], compute_kernels: fused_uvm_caching}
  - {name: history, rows: 5e6, dim: 64, pooling: 50, sequence: true}
  - {name: light, rows: 1e6, dim: 128, dtype: fp16, sharding_types: column_wise, min_partition: 32}
  - {name: small, rows: 100, dim: 8, pin: 1}
  - {name: user, rows: 4e6, dim: 32, zch: {policy: lru, eviction_interval: 4}}
"""


def create_bag_config(name, rows, dim, features=1, **others):
    return EmbeddingBagConfig(rows, dim, name, feature_names=[f"{name}{n}" for n in range(features)], **others)


def create_model(small_rows=100):
    bags = [
        create_bag_config("wide", 20_000_000, 256),
        create_bag_config("narrow", 30_000_000, 16, features=2),
        create_bag_config("light", 1_000_000, 128, data_type=DataType.FP16),
        create_bag_config("small", small_rows, 8),
    ]
    managed = [create_bag_config("user", 4_000_000, 32)]
    remappers = {"user": MCHManagedCollisionModule(4_000_000, META, LRU_EvictionPolicy(), eviction_interval=4)}
    return nn.ModuleDict(
        {
            "bags": EmbeddingBagCollection(bags, device=META),
            "events": EmbeddingCollection([EmbeddingConfig(5_000_000, 64, "history")], device=META),
            "ids": ManagedCollisionEmbeddingBagCollection(
                EmbeddingBagCollection(managed, device=META), ManagedCollisionCollection(remappers, managed)
            ),
        }
    )


def create_sharders(**changes):
    return default_sharders({"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "prefetch_pipeline": False, **changes})


def create_topology(world_size=4, hbm_gib=39):
    return Topology(world_size, "cuda", hbm_cap=int(hbm_gib * 2**30), created_by_factory=True)


def create_planner(**changes):
    arguments = {"constraints": CONSTRAINTS, "hardware": "a100-40", "quiet": True, **RULES, **changes}
    return Planner(create_topology(), 2048, **arguments)
