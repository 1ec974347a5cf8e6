"""Per-rank module state that a checkpoint stores outside the state dict, such as ZCH's admission history."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import nn
from torchrec.distributed import DistributedModelParallel

from ..walk import named_modules
from .layout import RANK_STATE
from .reader import CheckpointReader


class HasRankState(Protocol):
    """Any submodule that defines these two methods takes part. Neither may call a collective."""

    def get_rank_state(self) -> Any:
        """Return tensors and primitives in dicts, lists and tuples, or None to store nothing."""

    def load_rank_state(self, state: Any) -> None:
        """Called in every load, after `load_state_dict`, with CPU tensors.

        `state` is None if this rank stored none, or if the world size differs. The module must check that it matches
        its shards.
        """


def _find_modules(model: nn.Module) -> dict[str, HasRankState]:
    root = model.module if isinstance(model, DistributedModelParallel) else model
    modules: dict[str, Any] = dict(named_modules(root))
    return {path: module for path, module in modules.items() if hasattr(type(module), "get_rank_state")}


def _get_key(rank: int, world_size: int) -> str:
    return f"{rank}/{world_size}"


def collect_rank_state(model: nn.Module, rank: int, world_size: int) -> dict[str, dict[str, Any]]:
    """Return this rank's entry under `RANK_STATE`, or no entry if no module has state."""
    states = {path: module.get_rank_state() for path, module in _find_modules(model).items()}
    states = {path: state for path, state in states.items() if state is not None}
    return {_get_key(rank, world_size): states} if states else {}


def read_rank_state(reader: CheckpointReader, rank: int, world_size: int) -> dict[str, Any]:
    path = RANK_STATE, _get_key(rank, world_size)
    return reader.read_value(path) if path in reader.entries else {}


def restore_rank_state(model: nn.Module, states: Mapping[str, Any]) -> None:
    for path, module in _find_modules(model).items():
        module.load_rank_state(states.get(path))
