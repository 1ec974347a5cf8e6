"""The sender's side of ZCH: applies the modules' `preprocess`, and routes ids of modules with buckets of their own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import bucketize_kjt_before_all2all
from torchrec.distributed.sharding.rw_sharding import RwSparseFeaturesDist
from torchrec.modules.mc_modules import ManagedCollisionCollection

from ...kernels import private
from ...kernels.batches import joined, with_ids
from ...kernels.zch import slots
from ...kernels.zch.history import History
from ...planner.inputs.hardware import ID_BYTES
from ...planner.inputs.zch import COUNT_BYTES, compute_history_share
from .shard import ZchShard


def needs_own_ids(unsharded: ManagedCollisionCollection) -> bool:
    """Whether tables that share a feature may need different ids or owners for it, and so a copy each."""
    modules = list(private.zch_modules(unsharded).values())
    if not all(map(slots.supports_batching, modules)):
        return True
    hash_functions = {
        (function := private.input_hash_func(module), function and module.input_size()) for module in modules
    }
    return unsharded.need_preprocess and len(hash_functions) > 1


class BucketRouter(RwSparseFeaturesDist):
    """Finds the ranks to which TorchRec's ZCH sharder would send the ids of `shards`."""

    def __init__(self, shards: Sequence[ZchShard], group: dist.ProcessGroup) -> None:
        feature_shards = [shard for shard in shards for _ in shard.feature_names]
        super().__init__(
            group,
            num_features=len(feature_shards),
            feature_hash_sizes=[shard.module.input_size() for shard in feature_shards],
            feature_total_num_buckets=[shard.module.buckets() for shard in feature_shards],
            zch_sizes=[shard.table_row_count for shard in feature_shards],
            device=shards[0].device,
        )

    def find_owner_ranks(self, features: KeyedJaggedTensor) -> Tensor:
        bucketized, positions = bucketize_kjt_before_all2all(
            features,
            num_buckets=self._world_size,
            block_sizes=self._feature_block_sizes_tensor,
            total_num_blocks=self._feature_total_num_blocks_tensor,
            output_permute=True,
            keep_original_indices=True,
            block_bucketize_row_pos=self.zch_bucketize_row_pos,
        )
        ends = bucketized.lengths().view(self._world_size, -1).sum(1).cumsum(0)
        return torch.bucketize(positions.long(), ends, right=True)


class BatchPreprocessor:
    """With `needs_own_ids`, the returned batch has one key for each output feature, named as that output."""

    def __init__(
        self, unsharded: ManagedCollisionCollection, shards: Mapping[str, ZchShard], group: dist.ProcessGroup
    ) -> None:
        self._applies_preprocess, self._needs_own_ids = unsharded.need_preprocess, needs_own_ids(unsharded)
        self._bucketed = [shard for shard in shards.values() if not shard.is_movable and len(shard.row_counts) > 1]
        self._shards = [*self._bucketed, *(shard for shard in shards.values() if shard not in self._bucketed)]
        self._router = BucketRouter(self._bucketed, group) if self._bucketed else None
        self._keys = [key for shard in self._shards for key in shard.feature_names]
        self._output_names = [name for shard in self._shards for name in shard.config.embedding_names]
        module = self._shards[0].module
        is_hashed = unsharded.need_preprocess and not self._needs_own_ids
        self._hash_function = private.input_hash_func(module) if is_hashed else None
        self._hash_size = module.input_size()

    def preprocess(self, features: KeyedJaggedTensor) -> tuple[KeyedJaggedTensor, Tensor | None]:
        """Return the batch to route, and the owner rank of each id of the tables with their own buckets."""
        if self._needs_own_ids:
            return self._preprocess_tables(features)
        if self._hash_function is None:
            return features, None
        return with_ids(features, self._hash_function(features.values(), self._hash_size).long()), None

    def _preprocess_tables(self, features: KeyedJaggedTensor) -> tuple[KeyedJaggedTensor, Tensor | None]:
        indices = find_key_indices(features, self._keys)
        id_counts, bag_counts, weights = (
            features.length_per_key(),
            features.stride_per_key(),
            features.weights_or_none(),
        )

        def select_parts(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
            parts = tensor.split_with_sizes(sizes)
            return [parts[index] for index in indices]

        ids, lengths = select_parts(features.values(), id_counts), select_parts(features.lengths(), bag_counts)
        weight_parts = None if weights is None else select_parts(weights, id_counts)
        table_ids, start = [], 0
        for shard in self._shards:
            keys = slice(start, start := start + len(shard.feature_names))
            values = joined(ids[keys])
            if self._applies_preprocess:
                jagged = JaggedTensor(values, weight_parts and joined(weight_parts[keys]), joined(lengths[keys]))
                values = shard.module.preprocess({shard.name: jagged})[shard.name].values()
            table_ids.append(values.long())

        def build_batch(table_count: int, batch_weights: Tensor | None) -> KeyedJaggedTensor:
            key_count = sum(len(shard.feature_names) for shard in self._shards[:table_count])
            names, options = self._output_names[:key_count], _describe_bags(features, indices[:key_count])
            if inverse := features.inverse_indices_or_none():
                options["inverse_indices"] = (
                    names,
                    inverse[1][[inverse[0].index(key) for key in self._keys[:key_count]]],
                )
            values = joined(table_ids[:table_count])
            return KeyedJaggedTensor(names, values, batch_weights, joined(lengths[:key_count]), **options)

        batch = build_batch(len(self._shards), joined(weight_parts) if weight_parts else None)
        if self._router is None or not len(batch.values()):
            return batch, None
        ranks = self._router.find_owner_ranks(build_batch(len(self._bucketed), None))
        return batch, torch.nn.functional.pad(ranks, (0, len(batch.values()) - len(ranks)))


def find_key_indices(features: KeyedJaggedTensor, keys: Sequence[str]) -> list[int]:
    indices = dict(zip(features.keys(), range(len(features.keys()))))
    if missing_keys := [key for key in keys if key not in indices]:
        raise KeyError(f"The batch lacks the feature {missing_keys[0]!r}. Its keys are {features.keys()}.")
    return [indices[key] for key in keys]


def _describe_bags(features: KeyedJaggedTensor, indices: Sequence[int]) -> dict[str, Any]:
    """Return the `KeyedJaggedTensor` arguments for the keys of `features` at `indices`."""
    options: dict[str, Any] = {"length_per_key": [features.length_per_key()[index] for index in indices]}
    if not features.variable_stride_per_key():
        return options | {"stride": features.stride()}
    strides = features.stride_per_key_per_rank()
    return options | {"stride_per_key_per_rank": [strides[index] for index in indices]}


class HistoryLimit:
    """Keeps `history` within the plan, which assumes that every rank sends about as many ids as this one."""

    def __init__(self, history: History, shards: Sequence[ZchShard], world_size: int, has_counts: bool) -> None:
        self._history, self._world_size = history, world_size
        self._keys = [key for shard in shards for key in shard.config.feature_names]
        self._key_tables = np.repeat(np.arange(len(shards)), [len(shard.config.feature_names) for shard in shards])
        self._fractions = np.array([shard.row_count / shard.table_row_count for shard in shards])
        intervals = np.array([private.eviction_interval(shard.module) for shard in shards])
        entry_bytes = ID_BYTES + history.tag_dtype.itemsize + COUNT_BYTES * has_counts
        self._bytes_per_id = entry_bytes * intervals * (intervals > 1)
        self._batch_keys: list[str] = []
        history.max_bytes = 0

    def update(self, features: KeyedJaggedTensor) -> None:
        if features.keys() != self._batch_keys:
            self._batch_keys, self._key_indices = list(features.keys()), find_key_indices(features, self._keys)
        sent_counts = np.bincount(self._key_tables, np.array(features.length_per_key())[self._key_indices])
        shares = compute_history_share(sent_counts * self._world_size * self._fractions, self._fractions)
        self._history.max_bytes = max(self._history.max_bytes, shares @ self._bytes_per_id)
