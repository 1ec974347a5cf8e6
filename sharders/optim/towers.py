"""Gives an embedding tower the same parameter groups on the hosts that do not store its tables."""

from collections.abc import Mapping
from typing import Any

from torchrec import EmbeddingBagCollection
from torchrec.distributed.embedding_tower_sharding import ShardedEmbeddingTower
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer

from ...planner.bridge.settings import merge_optimizer_params
from .optimizer import CollectionOptimizer, OptimizerTable


def build_remote_optimizer(collection: Any, fused_params: Mapping[str, Any] | None) -> KeyedOptimizer:
    """The optimizer of the unsharded `collection` on a rank that does not shard it."""
    attribute_name = "embedding_bags" if isinstance(collection, EmbeddingBagCollection) else "embeddings"
    tables = [
        OptimizerTable(f"{attribute_name}.{name}.weight", merge_optimizer_params(fused_params or {}, table.weight))
        for name, table in getattr(collection, attribute_name).items()
        if table.weight.requires_grad
    ]
    return CombinedOptimizer([CollectionOptimizer(tables)])


def mark_host_local(optimizer: KeyedOptimizer) -> None:
    """Records that the gradients of a tower's `optimizer` are not known on the other hosts."""
    for _, child in optimizer.optimizers if isinstance(optimizer, CombinedOptimizer) else ():
        mark_host_local(child)
    if isinstance(optimizer, CollectionOptimizer) and optimizer.gradient is not None:
        optimizer.gradient.spans_all_ranks = False


class ShardedTower(ShardedEmbeddingTower):
    def __init__(self, module: Any, *args: Any, fused_params: dict[str, Any] | None, **kwargs: Any) -> None:
        super().__init__(module, *args, fused_params=fused_params, **kwargs)
        self._remote_optimizer = build_remote_optimizer(module.embedding, fused_params)

    @property
    def fused_optimizer(self) -> KeyedOptimizer:
        return super().fused_optimizer if self.embedding else self._remote_optimizer
