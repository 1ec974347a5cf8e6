"""The sharded `EmbeddingBagCollection`."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torchrec import KeyedTensor
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import CommOp, ParameterSharding

from .collection import ShardedCollection
from .context import StepContext
from .ragged import get_sample_bags


class ShardedPooledEmbeddings(ShardedCollection, ShardedEmbeddingBagCollection):
    table_attribute_name = "embedding_bags"
    comm_op = CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL

    def __init__(self, module: Any, *args: Any, **options: Any) -> None:
        super().__init__(module, *args, **options)
        self._embedding_bag_configs = module.embedding_bag_configs()
        features = self.layout.features
        self._output_names = [feature.name for feature in features]
        self._output_widths = [feature.table.config.embedding_dim for feature in features]
        self._output_dtype = reduce(torch.promote_types, (table.output_dtype for table in self.layout.tables))
        self._column_unit = gcd(*self._output_widths)
        widths = torch.tensor(self._output_widths, device="cpu")
        self._unit_features = torch.repeat_interleave(widths // self._column_unit).to(self.device)
        limits = torch.tensor([feature.table.gradient_limit for feature in features], device="cpu")
        self._gradient_limits = limits.repeat_interleave(widths).to(self.device) if limits.isfinite().any() else None

    @staticmethod
    def get_configs(module: Any) -> Sequence[Any]:
        return module.embedding_bag_configs()

    def _create_sharding_infos(
        self, module: Any, params: Mapping[str, ParameterSharding], fused_params: dict[str, Any] | None
    ) -> Mapping[str, list[EmbeddingShardingInfo]]:
        return self.create_grouped_sharding_infos(module, params, f"{self.table_attribute_name}.", fused_params)

    def _create_output(self, ctx: StepContext, get_matrices: Callable[[], Sequence[Tensor]]) -> KeyedTensor:
        (values,) = get_matrices()
        if ctx.variable_batch is not None:
            bags = get_sample_bags(ctx.variable_batch, [feature.key for feature in self.layout.features])
            indices = bags[self._unit_features].T[:, :, None].expand(-1, -1, self._column_unit)
            values = values.unflatten(1, (-1, self._column_unit)).gather(0, indices).flatten(1)
        elif ctx.has_no_samples:
            values = values[:0]
        if self._gradient_limits is not None:
            self.clip_gradient(values, self._gradient_limits)
        if self._output_dtype != torch.float32:
            values = values.to(self._output_dtype)
        return KeyedTensor(self._output_names, self._output_widths, values)
