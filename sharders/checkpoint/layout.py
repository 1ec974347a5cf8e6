"""A checkpoint's top-level keys and notes, and the parsing of TorchRec's state-dict keys."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner
from torchrec.distributed.types import ShardedTensor

from ...kernels import private
from .private import ZCH_EMBEDDINGS

MODEL, OPTIMIZER, NOTES = "model", "optimizer", "shardwright"
RANK_STATE, PATCHES = "shardwright_rank_state", "shardwright_patches"
RESERVED_KEYS = MODEL, OPTIMIZER, NOTES, RANK_STATE, PATCHES  # Any other top-level key is the user's.
CHUNK_BYTES = 2**24  # The maximum size of one read or write.
_TABLE = re.compile(r"(?:.*\.)?(?:embedding_bags|embeddings)\.([^.]+)\.weight")
_ZCH_KEY = re.compile(
    rf"(?P<collection>(?:.*\.)?)(?:[^.]+\.{private.ZCH_MODULES}\.(?P<buffer_table>[^.]+)\..+"
    rf"|{ZCH_EMBEDDINGS}\.(?:embedding_bags|embeddings)\.(?P<weight_table>[^.]+)\.weight)"
)

KeyPath = tuple[Any, ...]


@dataclass
class Notes:
    """Values that TorchRec's state dict lacks or stores per plan, by state-dict key. The field names are stored."""

    steps: dict[str, int] = field(default_factory=dict)  # Of fused optimizers.
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # Of parameter groups.
    hashes: dict[str, list[int]] = field(default_factory=dict)  # Of MCH modules, which `hash_record` describes.


def get_tensor_shape(value: Tensor) -> tuple[int, ...]:
    """`ShardedTensor.size()` goes through `__torch_function__`, which is slow."""
    return tuple(value.metadata().size if isinstance(value, ShardedTensor) else value.shape)


def view_as_bytes(tensor: Tensor) -> Tensor:
    """Return a 1-D uint8 view of a contiguous tensor. `view(-1)` keeps any stride of a single element."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def get_table_name(key: str) -> str | None:
    return match[1] if (match := _TABLE.fullmatch(key)) else None


def get_zch_table(key: str) -> tuple[str, str] | None:
    """For a key of a ZCH module's buffer or of its table's weights, return the collection's prefix and the table."""
    match = _ZCH_KEY.fullmatch(key)
    return (match["collection"], match["buffer_table"] or match["weight_table"]) if match else None


def describe_key(key: str) -> str:
    return f"Table {name!r} ({key})" if (name := get_table_name(key)) else repr(key)


def flatten_state(state: dict[str, Any]) -> dict[KeyPath, Any]:
    """The values that `torch.distributed.checkpoint` stores one by one."""
    planner = DefaultSavePlanner(flatten_sharded_tensors=False)
    planner.set_up_planner(state)
    return {planner.mappings[key]: value for key, value in planner.state_dict.items()}


def set_nested_value(state: Any, path: KeyPath, value: Any) -> None:
    """Set a value in nested dicts and lists, creating those that are missing."""
    key, *rest = path
    if isinstance(state, list):
        state += [None] * (key + 1 - len(state))
    else:
        key = key if key in state else next((candidate for candidate in state if str(candidate) == key), key)
        state.setdefault(key, None)
    if not rest:
        state[key] = value
        return
    if state[key] is None:
        state[key] = [] if isinstance(rest[0], int) else {}
    set_nested_value(state[key], tuple(rest), value)
