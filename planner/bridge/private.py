"""Every private torch and TorchRec name that reading a model uses. Each fails loudly if it is gone."""

from functools import cache
from typing import Any

import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed.embedding import EmbeddingCollectionSharder, get_ec_index_dedup
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import (
    DistanceLFU_EvictionPolicy,
    LFU_EvictionPolicy,
    LRU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

from ..inputs.zch import Zch, ZchRuntime

_POLICIES = {LFU_EvictionPolicy: "lfu", LRU_EvictionPolicy: "lru", DistanceLFU_EvictionPolicy: "distance_lfu"}


BATCH_KEY = "_batch_key"  # a fused param that TorchRec takes out before it builds a TBE


@cache
def _require_optimizer_marks() -> None:
    """A table without these attributes has no optimizer, so a release that renamed them would go unnoticed."""
    probe: Any = nn.Parameter(torch.zeros(1))
    _apply_optimizer_in_backward(torch.optim.SGD, [probe], {"lr": 1.0}, register_hook=False)
    if (probe._optimizer_classes, probe._optimizer_kwargs) != ([torch.optim.SGD], [{"lr": 1.0}]):
        raise RuntimeError(f"Shardwright cannot read the optimizers that torch {torch.__version__} attaches to tables")


def get_attached_optimizers(weight: torch.Tensor) -> list[tuple[type, dict[str, Any]]]:
    """What `apply_optimizer_in_backward` left on a table."""
    _require_optimizer_marks()
    return list(zip(getattr(weight, "_optimizer_classes", ()), getattr(weight, "_optimizer_kwargs", ())))


def uses_index_dedup(sharder: Any) -> bool:
    return isinstance(sharder, EmbeddingCollectionSharder) and (sharder._use_index_dedup or get_ec_index_dedup())


def find_remappers(collection: nn.Module) -> dict[str, Any]:
    """A managed-collision collection's ZCH modules by table; empty for any other module."""
    managed = (child for child in collection.children() if isinstance(child, ManagedCollisionCollection))
    return {name: module for collection in managed for name, module in collection._managed_collision_modules.items()}


def describe_remapper(remapper: Any, runtime: ZchRuntime) -> tuple[Zch, int | None]:
    """Also the buckets that its row shards must keep whole."""
    slots = remapper.output_size()
    training = remapper.training
    if isinstance(remapper, MCHManagedCollisionModule):
        policy = remapper._eviction_policy
        per_slot = 8 * (2 + sum(entry.is_mch_metadata for entry in policy.metadata_info))
        per_entry = 8 * (1 + sum(entry.is_history_metadata for entry in policy.metadata_info))
        name = _POLICIES.get(type(policy), type(policy).__name__)
        return Zch(slots, name, remapper._eviction_interval, (per_slot, per_entry), training, runtime), None
    state = (*remapper.parameters(), *remapper.buffers())
    per_slot = sum(tensor.nbytes for tensor in state if tensor.shape[:1] == (slots,)) // slots
    if isinstance(remapper, HashZchManagedCollisionModule):
        training = training and not remapper._is_inference
        return Zch(slots, "hash", 1, (per_slot, 0), training, runtime), remapper.buckets()
    return Zch(slots, type(remapper).__name__, 1, (per_slot, 0), training, runtime), None
