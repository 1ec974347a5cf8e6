"""Builds a TBE as TorchRec would, with no process group. On "meta" its buffers are those of a CUDA rank."""

from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DEFAULT_ASSOC,
    ComputeDevice,
    DenseTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from torchrec.distributed.embedding_types import (
    EmbeddingComputeKernel,
    GroupedEmbeddingConfig,
    compute_kernel_to_embedding_location,
)
from torchrec.distributed.types import ShardingType
from torchrec.modules.embedding_configs import data_type_to_sparse_type, pooling_type_to_pooling_mode

from ..cache.tbe import DEFAULT_LOAD_FACTOR, AdaptiveCacheTbe
from .empty_shards import allow_empty_shards


def build_tbe(
    config: GroupedEmbeddingConfig, device: torch.device, sharding_type: ShardingType, is_adaptive: bool = False
) -> Any:
    """With `is_adaptive`, the config's one table gets the adaptive cache in place of FBGEMM's."""
    shards, is_dense = config.embedding_tables, config.compute_kernel == EmbeddingComputeKernel.DENSE
    params = dict(config.fused_params or {})
    precision = data_type_to_sparse_type(config.data_type)
    shapes = [(shard.local_rows, shard.local_cols) for shard in shards]
    on_cpu = device.type == "cpu"
    common = {
        "feature_table_map": [index for index, shard in enumerate(shards) for _ in shard.feature_names],
        "pooling_mode": pooling_type_to_pooling_mode(config.pooling, sharding_type),
        "weights_precision": precision,
    }
    if is_dense and device.type == "meta":  # FBGEMM's dense TBE has no meta form.
        size = sum(rows * columns for rows, columns in shapes)
        return nn.ParameterDict({"weights": torch.empty(size, dtype=precision.as_dtype(), device="meta")})
    if is_dense:
        output_dtype = params.get("output_dtype", SparseType.FP32)
        return DenseTableBatchedEmbeddingBagsCodegen(shapes, use_cpu=on_cpu, output_dtype=output_dtype, **common)
    if config.compute_kernel != EmbeddingComputeKernel.FUSED:
        raise ValueError(
            f"Table {shards[0].name!r} uses the {config.compute_kernel.value} kernel; "
            "only the fused and dense kernels can be built on their own."
        )
    names = [shard.name for shard in shards]
    if is_adaptive:
        ((row_count, embedding_dim),) = shapes
        return AdaptiveCacheTbe(row_count, embedding_dim, device, table_names=names, **common, **params)
    locations = [
        EmbeddingLocation.HOST if on_cpu else compute_kernel_to_embedding_location(shard.compute_kernel)
        for shard in shards
    ]
    if device.type == "meta" and params.get("cache_sets", 0) <= 0:
        # Left to itself, FBGEMM works this out the same way and then asks the GPU for its free memory.
        cached = sum(rows for (rows, _), at in zip(shapes, locations) if at == EmbeddingLocation.MANAGED_CACHING)
        cache_rows = int(cached * params.get("cache_load_factor", DEFAULT_LOAD_FACTOR))
        params["cache_sets"] = max(1, -(-cache_rows // DEFAULT_ASSOC))
    compute = ComputeDevice.CPU if on_cpu else ComputeDevice.CUDA
    specs = [(*shape, location, compute) for shape, location in zip(shapes, locations)]
    if precision == SparseType.NFP8:
        params.setdefault("cache_precision", SparseType.FP16)
    tbe = SplitTableBatchedEmbeddingBagsCodegen(specs, device=device, table_names=names, **common, **params)
    allow_empty_shards(tbe)
    return tbe
