"""Sharders for managed-collision (ZCH) collections."""

from typing import Any

import torch
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import QuantizedCommCodecs, ShardingType

from ...kernels import private
from ...kernels.cache.tbe import ADAPTIVE_CACHE
from ...kernels.tbe.stacked import ROW_EXCHANGE
from ...kernels.zch.slots import supports_batching
from ...planner.inputs.zch import ZchRuntime, create_shardwright_runtime
from ..optim.options import add_accumulation_params
from ..plain import AndRowExchange, BagSharder, SequenceSharder, ShardwrightSharder
from .modules import ShardedZchPooledEmbeddings, ShardedZchSequenceEmbeddings


class _ZchSharder(ShardwrightSharder):
    sharded_module_type: type
    _embedding_sharder_type: type
    fused_params: dict[str, Any] | None
    qcomm_codecs_registry: dict[str, QuantizedCommCodecs] | None

    def __init__(
        self,
        fused_params: dict[str, Any] | None = None,
        qcomm_codecs_registry: dict[str, QuantizedCommCodecs] | None = None,
        *,
        optimizer_in_backward: bool = True,
        micro_batch_count: int = 1,
    ) -> None:
        fused_params = add_accumulation_params(fused_params, optimizer_in_backward, micro_batch_count)
        embedding_sharder = self._embedding_sharder_type(fused_params, qcomm_codecs_registry)
        super().__init__(embedding_sharder, qcomm_codecs_registry=qcomm_codecs_registry)  # type: ignore[call-arg]

    def zch_runtime(self, module: Any) -> ZchRuntime:
        """Tell the planner how one table's `ManagedCollisionModule` will run."""
        return create_shardwright_runtime(supports_batching(module))

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return AndRowExchange([ShardingType.TABLE_WISE.value, ShardingType.ROW_WISE.value])

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        kernels = [EmbeddingComputeKernel.FUSED]
        if compute_device_type == "cuda":
            kernels += [EmbeddingComputeKernel.FUSED_UVM, EmbeddingComputeKernel.FUSED_UVM_CACHING]
        return [kernel.value for kernel in kernels]

    def shard(
        self, module: Any, params: Any, env: Any, device: torch.device | None = None, module_fqn: str | None = None
    ) -> Any:
        types = self.sharding_types("cuda")
        for name, sharding in params.items():
            kernels = [*self.compute_kernels(sharding.sharding_type, "cuda"), ADAPTIVE_CACHE]
            if sharding.sharding_type not in types or sharding.compute_kernel not in kernels:
                raise ValueError(
                    f"ZCH table {name!r} is planned {sharding.sharding_type} on the {sharding.compute_kernel} kernel, "
                    f"but must be {', '.join(types)} or {ROW_EXCHANGE}, on one of {', '.join(kernels)}."
                )
            table = private.zch_modules_of_collection(module)[name]
            if sharding.sharding_type == ROW_EXCHANGE and not supports_batching(table):
                raise ValueError(
                    f"ZCH table {name!r} is planned {ROW_EXCHANGE}, but its {type(table).__name__} runs its own code, "
                    "which cannot take ids with counts. Only MCHManagedCollisionModule itself can, with the LFU, LRU "
                    "or DistanceLFU policy and no negative decay exponent. Plan the table table_wise or row_wise."
                )
        return self.sharded_module_type(
            module,
            params,
            env,
            seed=self.seeded(env, module_fqn).seed,
            device=device,
            fused_params=self.fused_params,
            qcomm_codecs_registry=self.qcomm_codecs_registry,
        )


class ZchEmbeddingBagCollectionSharder(_ZchSharder, ManagedCollisionEmbeddingBagCollectionSharder):
    """Shards a `ManagedCollisionEmbeddingBagCollection`; `fused_params` reach its TBEs."""

    sharded_module_type = ShardedZchPooledEmbeddings
    _embedding_sharder_type = BagSharder


class ZchEmbeddingCollectionSharder(_ZchSharder, ManagedCollisionEmbeddingCollectionSharder):
    """Shards a `ManagedCollisionEmbeddingCollection`; `fused_params` reach its TBEs."""

    sharded_module_type = ShardedZchSequenceEmbeddings
    _embedding_sharder_type = SequenceSharder
