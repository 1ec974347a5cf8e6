"""Runs a plan under TorchRec."""

from .defaults import default_sharders

# isort: split
from .checkpoint.api import load_checkpoint, save_checkpoint
from .checkpoint.publishing import iter_embeddings
from .dense import shard_tower
from .statistics import LiveStatistics
from .zch.reshard import CheckpointError
from .zch.sharders import ZchEmbeddingBagCollectionSharder, ZchEmbeddingCollectionSharder

__all__ = [
    "CheckpointError",
    "LiveStatistics",
    "ZchEmbeddingBagCollectionSharder",
    "ZchEmbeddingCollectionSharder",
    "default_sharders",
    "iter_embeddings",
    "load_checkpoint",
    "save_checkpoint",
    "shard_tower",
]
