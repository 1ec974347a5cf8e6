"""A collection's tables and process group, as the runtime reads them from TorchRec's objects."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import SparseType
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.types import ParameterSharding, ShardingEnv, ShardingEnv2D, ShardingStrategy
from torchrec.modules.embedding_configs import EmbeddingTableConfig

from ...kernels.cache.tbe import ADAPTIVE_CACHE
from .frozen import frozen_params

STACKED_KERNELS = ("fused", "fused_uvm", "fused_uvm_caching", "adaptive_cache", "dense")


class RawIdRouting(NamedTuple):
    """How the ids of a ZCH table reach the rank that maps them to rows."""

    is_hashed: bool  # By `seeds.hashed` and the table's hash boundaries. Otherwise the caller names each id's shard.
    allows_deduplication: bool  # The owner accepts distinct ids with their counts.
    reads_output_names: bool = False  # A batch has a key for each output, so tables that share a feature get own ids.


@dataclass(frozen=True, eq=False)
class TableSpec:
    config: EmbeddingTableConfig
    sharding: ParameterSharding
    fused_params: Mapping[str, Any]
    is_frozen: bool
    raw_id_routing: RawIdRouting | None

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def shape(self) -> tuple[int, int]:
        return self.config.num_embeddings, self.config.embedding_dim

    @property
    def is_dense(self) -> bool:
        return self.sharding.compute_kernel == EmbeddingComputeKernel.DENSE.value

    @property
    def is_adaptive(self) -> bool:
        return self.sharding.compute_kernel == ADAPTIVE_CACHE

    @property
    def gradient_limit(self) -> float:
        is_clipped = self.fused_params.get("gradient_clipping") and not self.is_dense
        return self.fused_params.get("max_gradient", 1.0) if is_clipped else torch.inf

    @property
    def output_dtype(self) -> torch.dtype:
        return self.fused_params.get("output_dtype", SparseType.FP32).as_dtype()


def create_table_spec(info: EmbeddingShardingInfo, raw_id_routing: RawIdRouting | None) -> TableSpec:
    """`info.fused_params` has the sharder's parameters, overridden by the table's optimizer and by the plan."""
    is_frozen = not info.param.requires_grad
    fused_params = frozen_params(info.fused_params) if is_frozen else info.fused_params
    config = info.embedding_config
    if raw_id_routing and raw_id_routing.reads_output_names:
        config = replace(config, feature_names=config.embedding_names)
    return TableSpec(config, info.param_sharding, fused_params, is_frozen, raw_id_routing)


def replace_adaptive_kernels(params: Mapping[str, ParameterSharding]) -> dict[str, ParameterSharding]:
    """For TorchRec's functions, which reject a kernel that they do not know."""
    cached = EmbeddingComputeKernel.FUSED_UVM_CACHING.value
    return {
        name: replace(entry, compute_kernel=cached) if entry.compute_kernel == ADAPTIVE_CACHE else entry
        for name, entry in params.items()
    }


def validate_2d_sharding(env: ShardingEnv, params: Mapping[str, ParameterSharding], has_raw_ids: bool) -> None:
    """Reject the features whose rows `DMPCollection.sync` would not average."""
    if not isinstance(env, ShardingEnv2D):
        return
    unsupported_features = {
        "ZCH collections": has_raw_ids,
        "ShardingStrategy.FULLY_SHARDED": env.sharding_strategy == ShardingStrategy.FULLY_SHARDED,
        f"the {ADAPTIVE_CACHE} kernel": any(entry.compute_kernel == ADAPTIVE_CACHE for entry in params.values()),
    }
    for feature, is_used in unsupported_features.items():
        if is_used:
            raise NotImplementedError(f"Shardwright's sharders do not support {feature} under DMPCollection.")


class ShardingGroup:
    """The ranks that share one copy of the tables. Under 2D parallelism, they are one replica's."""

    def __init__(self, env: ShardingEnv) -> None:
        self.env = env
        self.process_group: dist.ProcessGroup | None = getattr(env, "sharding_pg", env.process_group)
        self.rank: int = env.rank
        self.world_size: int = env.world_size
        has_group = self.process_group is not None
        self.global_ranks = dist.get_process_group_ranks(self.process_group) if has_group else range(env.world_size)
        self._group_ranks = {global_rank: rank for rank, global_rank in enumerate(self.global_ranks)}

    def get_group_rank(self, global_rank: int, table_name: str) -> int:
        if global_rank not in self._group_ranks:
            raise ValueError(
                f"Table {table_name!r} has a shard on rank {global_rank}, "
                f"but its process group has the ranks {list(self.global_ranks)}."
            )
        return self._group_ranks[global_rank]
