"""Applies the planner's decisions for a dense tower, with PyTorch's public APIs."""

from .tower import shard_tower

__all__ = ["shard_tower"]
