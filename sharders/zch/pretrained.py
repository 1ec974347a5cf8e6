"""Copies the ids that an unsharded collection has admitted into its shards."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from ...kernels import private
from ...kernels.tbe.initial import Piece
from ...kernels.zch import slots
from ..collections.pretrained import FirstCopies
from .shard import ZchShard, get_per_slot_state

_STEP_KEY = "step"


def copy_pretrained_ids(unsharded: Mapping[str, Any], shards: Mapping[str, ZchShard], group: dist.ProcessGroup) -> bool:
    """Fill the shards' buffers as a checkpoint of `unsharded` would. Return whether it had any ids. A collective."""
    matrices = {
        f"{name}.{key}": matrix
        for name in shards
        if _may_hold_ids(unsharded[name])
        for key, matrix in _get_state_matrices(unsharded[name]).items()
    }
    copies = FirstCopies(matrices, group, next(iter(shards.values())).device)
    for label in copies.names:
        name, _, key = label.partition(".")
        shard = shards[name]
        if shard.is_mch and not shard.is_movable and len(shard.row_counts) > 1:
            raise ValueError(
                f"ZCH table {name!r} already holds ids, and its {type(shard.module).__name__} has buffers of its own, "
                "which cannot move to other ranks with them. Plan the table table_wise."
            )
        first_row = 0 if key == _STEP_KEY else shard.first_row
        copies.fill(label, [Piece(_get_state_matrices(shard.module)[key], first_row, 0)])
    return bool(copies.names)


def _may_hold_ids(module: Any) -> bool:
    if not isinstance(module, MCHManagedCollisionModule):
        return True
    ids = slots.get_columns(module)["ids"]
    return not ids.is_meta and bool(ids.min() != slots.EMPTY)


def _get_state_matrices(module: Any) -> dict[str, Tensor]:
    state = get_per_slot_state(module)
    if isinstance(module, MCHManagedCollisionModule):
        state[_STEP_KEY] = private.saved_step(module)
    return {key: tensor.data.view(len(tensor), tensor.shape[1:].numel()) for key, tensor in state.items()}
