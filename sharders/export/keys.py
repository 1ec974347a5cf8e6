"""TorchRec's checkpoint keys for a ZCH table.

They are made of its private attributes' names, so they are read from tiny modules of the installed release.
"""

import warnings
from functools import cache
from typing import Any, NamedTuple

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed import quant_embedding, quant_embeddingbag
from torchrec.distributed.mc_modules import InferManagedCollisionCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingEnv
from torchrec.inference.modules import quantize_embeddings
from torchrec.modules import mc_embedding_modules
from torchrec.modules.mc_modules import (
    DistanceLFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)
from torchrec.quant import embedding_modules as quant

from ...kernels import private
from ...kernels.zch.slots import get_columns

BAGS, SEQUENCES = "embedding_bags", "embeddings"  # What a collection calls its tables.
_TABLE = "{table}"
_META = torch.device("meta")


def _create_module() -> MCHManagedCollisionModule:
    return MCHManagedCollisionModule(4, _META, DistanceLFU_EvictionPolicy(), 1)


@cache
def get_buffer_names() -> dict[str, str]:
    """For "step", "boundaries" and each of `get_columns`."""
    module = _create_module()
    names = {id(buffer): name for name, buffer in module.named_buffers()}
    roles = {"step": private.saved_step(module), "boundaries": private.shard_boundaries(module), **get_columns(module)}
    return {role: names[id(buffer)] for role, buffer in roles.items()}


def _create_collection(kind: str) -> Any:
    config, tables, managed = {
        BAGS: (EmbeddingBagConfig, EmbeddingBagCollection, mc_embedding_modules.ManagedCollisionEmbeddingBagCollection),
        SEQUENCES: (EmbeddingConfig, EmbeddingCollection, mc_embedding_modules.ManagedCollisionEmbeddingCollection),
    }[kind]
    configs = [config(4, 4, _TABLE, feature_names=["feature"])]
    return managed(tables(configs, device=_META), ManagedCollisionCollection({_TABLE: _create_module()}, configs))


def _list_buffer_prefixes(collection: Any) -> list[str]:
    ids = get_buffer_names()["ids"]
    return [key.removesuffix(ids) for key in collection.state_dict() if key.endswith(ids)]


class TrainingKeys(NamedTuple):
    """Templates of a table's name, relative to its collection."""

    weight: str
    buffers: str  # What the buffers' keys begin with.


@cache
def get_training_keys(kind: str) -> TrainingKeys:
    collection = _create_collection(kind)
    ((weight, _),) = collection.named_parameters()
    return TrainingKeys(weight, *_list_buffer_prefixes(collection))


@cache
def get_serving_buffer_prefix(kind: str) -> str:
    """What the keys of one shard's buffers begin with in quantized inference: a template of table and shard."""
    quantized, managed_sharder, sharder = {
        BAGS: (
            quant.QuantManagedCollisionEmbeddingBagCollection,
            quant_embeddingbag.QuantManagedCollisionEmbeddingBagCollectionSharder,
            quant_embeddingbag.QuantEmbeddingBagCollectionSharder,
        ),
        SEQUENCES: (
            quant.QuantManagedCollisionEmbeddingCollection,
            quant_embedding.QuantManagedCollisionEmbeddingCollectionSharder,
            quant_embedding.QuantEmbeddingCollectionSharder,
        ),
    }[kind]
    model = torch.nn.Sequential(_create_collection(kind))
    quant.quant_prep_enable_quant_state_dict_split_scale_bias_for_types(
        model, [EmbeddingBagCollection, EmbeddingCollection]
    )
    with warnings.catch_warnings(action="ignore"):  # torch deprecates the quantization that TorchRec calls.
        (served,) = quantize_embeddings(model, torch.qint8, True, [type(model[0])], {type(model[0]): quantized})
        sharder = managed_sharder(sharder(), InferManagedCollisionCollectionSharder())
        plan = construct_module_sharding_plan(served, {_TABLE: row_wise(compute_kernel="quant")}, sharder, 2, 2, "cpu")
        *_, first, second = _list_buffer_prefixes(sharder.shard(served, plan, ShardingEnv.from_local(2, 0), _META))
    return ".".join(one if one == other else "{shard}" for one, other in zip(first.split("."), second.split(".")))
