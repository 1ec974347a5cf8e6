"""A case as TorchRec's modules and batches."""

from functools import partial
from random import Random

import numpy as np
import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from .cases import EPS, MAX_BAG_LENGTH, Feature, create_position_weights, create_ramp

CPU, META = torch.device("cpu"), torch.device("meta")
MAX_WORLD_SIZE = 4
OPTIMIZERS = {
    "sgd": (EmbOptimType.EXACT_SGD, torch.optim.SGD),
    "adagrad": (EmbOptimType.EXACT_ADAGRAD, torch.optim.Adagrad),
    "rowwise_adagrad": (EmbOptimType.EXACT_ROWWISE_ADAGRAD, RowWiseAdagrad),
    "adam": (EmbOptimType.ADAM, torch.optim.Adam),
}


@torch.no_grad()
def _fill_with_ramp(weight):
    return weight.copy_(torch.from_numpy(create_ramp(weight.shape[-1])))  # TorchRec passes `empty(0)` for no shard.


INIT_FNS = {"default": None, "kaiming": nn.init.kaiming_uniform_, "ramp": _fill_with_ramp}


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.sparse = nn.ModuleList(map(_build_module, case.collections))

    def forward(self, inputs):
        outputs = [module(features) for module, features in zip(self.sparse, inputs)]
        outputs = [output[0] if isinstance(output, tuple) else output for output in outputs]
        return [output.wait() if hasattr(output, "wait") else output for output in outputs]


def _build_config(collection, table):
    config_class = torchrec.EmbeddingConfig
    if collection.pooled:
        config_class = partial(torchrec.EmbeddingBagConfig, pooling=torchrec.PoolingType[table.pooling.upper()])
    return config_class(
        name=table.name,
        # Each ZCH shard has a slot for every id, and a row for misses.
        num_embeddings=MAX_WORLD_SIZE * (table.row_count + 2) if collection.zch else table.row_count,
        embedding_dim=table.embedding_dim,
        feature_names=list(table.features),
        data_type=torchrec.DataType[table.dtype.upper()],
        init_fn=INIT_FNS[table.init],
    )


def _build_module(collection):
    configs = [_build_config(collection, table) for table in collection.tables]
    if collection.pooled:
        module = torchrec.EmbeddingBagCollection(configs, collection.weighted, META)
    else:
        module = torchrec.EmbeddingCollection(configs, META)
    for table, weight in zip(collection.tables, module.parameters(), strict=True):
        if optimizer := table.table_optimizer:
            arguments = (
                {"lr": optimizer.learning_rate}
                if optimizer.name == "sgd"
                else {"lr": optimizer.learning_rate, "eps": EPS}
            )
            apply_optimizer_in_backward(OPTIMIZERS[optimizer.name][1], [weight], arguments)
        weight.requires_grad_(not table.frozen)
    if collection.kind == "processed":
        positions = PositionWeightedModuleCollection(dict.fromkeys(collection.features, MAX_BAG_LENGTH), CPU)
        for name, weights in positions.position_weights.items():
            weights.data.copy_(torch.from_numpy(create_position_weights(name)))
        return FeatureProcessedEmbeddingBagCollection(module, positions)
    if collection.zch:
        zch_modules = {
            config.name: mc_modules.MCHManagedCollisionModule(
                config.num_embeddings, META, mc_modules.LFU_EvictionPolicy(), eviction_interval=1
            )
            for config in configs
        }
        remapper = mc_modules.ManagedCollisionCollection(zch_modules, configs)
        if collection.pooled:
            return mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(module, remapper)
        return mc_embedding_modules.ManagedCollisionEmbeddingCollection(module, remapper)
    return module


def get_fused_params(case):
    params = {}
    if any(table.dtype == "fp16" for table in case.tables):
        params["stochastic_rounding"] = False
    if optimizer := case.fused_optimizer:
        params.update(optimizer=OPTIMIZERS[optimizer.name][0], learning_rate=optimizer.learning_rate, eps=EPS)
        if optimizer.weight_decay:
            params.update(weight_decay=optimizer.weight_decay, weight_decay_mode=WeightDecayMode.L2)
    return params


def compute_raw_ids(case, ids):
    """The raw ids of a ZCH table: `ids`, spread over the range of their dtype."""
    return (ids + 1) * 0x1E3779B97F4A7C15 & np.iinfo(case.id_dtype).max


def build_features(case, collection, batch, samples, sample_weights=None):
    """The collection's input for a slice of the samples. `sample_weights` replace the features' weights."""
    features = {name: batch.features[name] for name in collection.features}
    keys = list(features)
    if case.shuffled_keys:
        features["unread"] = Feature([[7, 0]], [0] * case.sample_count, np.ones((1, MAX_BAG_LENGTH), np.float32))
        keys = Random(case.seed).sample(list(features), len(features))
    ids, lengths, weights, strides, inverse_indices = [], [], [], [], []
    for key in keys:
        feature = features[key]
        bag_indices = feature.bag_indices[samples]
        if collection.variable_batch:
            bag_indices, inverse = np.unique(np.int64(bag_indices), return_inverse=True)
            inverse_indices.append(inverse)
        bags, positions, values = feature.get_entries(bag_indices)
        ids.append(compute_raw_ids(case, values) if collection.zch else values)
        weights.append((sample_weights or {}).get(key, torch.from_numpy(feature.weights))[bags, positions])
        lengths += feature.get_lengths(bag_indices)
        strides.append([len(bag_indices)])
    variable_batch_arguments = {}
    if collection.variable_batch:
        variable_batch_arguments = {
            "stride_per_key_per_rank": strides,
            "inverse_indices": (keys, torch.tensor(np.stack(inverse_indices))),
        }
    return torchrec.KeyedJaggedTensor(
        keys=keys,
        values=torch.from_numpy(np.concatenate(ids).astype(case.id_dtype)),
        lengths=torch.tensor(lengths, dtype=torch.int32),
        weights=torch.cat(weights) if collection.weighted and collection.kind != "processed" else None,
        **variable_batch_arguments,
    )
