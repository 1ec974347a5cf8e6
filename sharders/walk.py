"""Finds the parts of a sharded model that TorchRec hides from `named_modules`."""

from collections.abc import Iterator

from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from torch import nn
from torchrec.distributed.embedding_types import ShardedEmbeddingModule

from ..kernels.private import lookups_of


def named_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield path, module
    for name, child in module.named_children():
        yield from named_modules(child, f"{path}.{name}" if path else name)


def fused_tbes(model: nn.Module) -> list[SplitTableBatchedEmbeddingBagsCodegen]:
    collections = (module for _, module in named_modules(model) if isinstance(module, ShardedEmbeddingModule))
    parts = (part for collection in collections for lookup in lookups_of(collection) for part in lookup.modules())
    return [tbe for tbe in dict.fromkeys(parts) if isinstance(tbe, SplitTableBatchedEmbeddingBagsCodegen)]
