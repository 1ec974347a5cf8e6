"""The sharded `EmbeddingCollection`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec import EmbeddingCollection, JaggedTensor
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.distributed.types import CommOp, ParameterSharding

from .collection import ShardedCollection
from .context import StepContext
from .ragged import get_sample_bags


class ShardedSequenceEmbeddings(ShardedCollection, ShardedEmbeddingCollection):
    table_attribute_name = "embeddings"
    comm_op = CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL
    enable_embedding_update = False  # Only TorchRec's key-value kernels take `write`.

    def __init__(self, module: Any, *args: Any, **options: Any) -> None:
        super().__init__(module, *args, **options)
        self._returns_ids = module.need_indices()
        self._keys = [feature.key for feature in self.layout.features]
        self._settings = [
            (each.name, each.table.gradient_limit, each.table.output_dtype) for each in self.layout.features
        ]

    @property
    def unsharded_module_type(self) -> type[EmbeddingCollection]:
        """`DistributedModelParallel.reshard` finds the sharder by it."""
        return EmbeddingCollection

    @staticmethod
    def get_configs(module: Any) -> Sequence[Any]:
        return module.embedding_configs()

    def _create_sharding_infos(
        self, module: Any, params: Mapping[str, ParameterSharding], fused_params: dict[str, Any] | None
    ) -> Mapping[str, list[EmbeddingShardingInfo]]:
        return self.create_grouped_sharding_infos(module, params, fused_params)

    def _create_output(self, ctx: StepContext, get_matrices: Callable[[], Sequence[Tensor]]) -> dict[str, JaggedTensor]:
        features = ctx.features
        keys = features.keys()
        key_lengths = features.lengths().view(len(keys), -1)
        lengths_by_key = dict(zip(keys, (key_lengths[:, :0] if ctx.has_no_samples else key_lengths).unbind()))
        ids_by_key = dict.fromkeys(keys)
        if self._returns_ids:
            ids_by_key = dict(zip(keys, features.values().split_with_sizes(features.length_per_key())))
        sample_bags = None if ctx.variable_batch is None else get_sample_bags(ctx.variable_batch, self._keys)
        outputs = {}
        for index, (key, values, (name, limit, dtype)) in enumerate(zip(self._keys, get_matrices(), self._settings)):
            lengths, ids = lengths_by_key[key], ids_by_key[key]
            if sample_bags is not None:
                positions = torch.arange(len(values), device=values.device)
                lengths, positions, _ = torch.ops.fbgemm.permute_1D_sparse_data(
                    sample_bags[index].int(), lengths, positions
                )
                values = values.index_select(0, positions)
                ids = None if ids is None else ids[positions]
            if limit < torch.inf:
                self.clip_gradient(values, limit)
            outputs[name] = JaggedTensor(values if dtype == torch.float32 else values.to(dtype), ids, lengths)
        return outputs
