"""Replaces the per-TBE optimizers of one of TorchRec's sharded collections with a `CollectionOptimizer`."""

from collections.abc import Mapping
from typing import Any

from torchrec.distributed.batched_embedding_kernel import EmbeddingFusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer

from ...kernels.private import get_optimizer_tbe
from .optimizer import CollectionOptimizer, OptimizerTable

_FUSED_KERNELS = ("fused", "fused_uvm", "fused_uvm_caching")


def regroup_optimizers(
    collection: Any,
    table_attribute_name: str,
    fused_params_by_table: Mapping[str, Mapping[str, Any]],
    extra_shards: Mapping[str, Any],
) -> CombinedOptimizer:
    """`fused_params_by_table` lists the trainable tables in config order. Key-value kernels keep their optimizers.

    `extra_shards` maps each table that TorchRec's optimizers lack to its `(parameter, state, tbes)`.
    """
    shards, other_optimizers = dict(extra_shards), []
    for _, optimizer in collection.fused_optimizer.optimizers:
        if type(optimizer) is not EmbeddingFusedOptimizer:
            other_optimizers.append(optimizer)
            continue
        for key, parameter in optimizer.params.items():
            shards[key.split(".")[1]] = parameter, optimizer.state[parameter], [get_optimizer_tbe(optimizer)]
    table_modules: Any = getattr(collection, table_attribute_name, {})  # Absent without a process group.
    tables = []
    for name, fused_params in fused_params_by_table.items():
        parameter, state, tbes = shards.get(name, (None, {}, ()))
        weight = table_modules[name].weight if name in table_modules else None
        is_external = name not in shards and collection.module_sharding_plan[name].compute_kernel not in _FUSED_KERNELS
        key = f"{table_attribute_name}.{name}.weight"
        tables.append(OptimizerTable(key, fused_params, parameter, state, tbes, weight, is_external))
    return CombinedOptimizer([CollectionOptimizer(tables), *other_optimizers])
