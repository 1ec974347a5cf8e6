"""Object collectives that use the rank's own GPU.

Under NCCL, torch sends pickled objects through the current CUDA device, which is GPU 0 on every rank of a program
that never calls `torch.cuda.set_device`.
"""

import os
from typing import TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")


def select_rank_device(group: dist.ProcessGroup | None, device: torch.device | None = None) -> None:
    """Make this rank's GPU the current CUDA device, if `group` (None for the default group) uses NCCL.

    The GPU is the first that applies of: `device`, the group's `device_id`, a current device other than 0, and
    `LOCAL_RANK`, which is where TorchRec places the rank's shards. It stays selected, because the constructor of
    `DistributedModelParallel` also runs an object collective.
    """
    if not dist.is_initialized() or "nccl" not in dist.get_backend_config(group):
        return
    for candidate in (device, (group or dist.group.WORLD).bound_device_id):  # type: ignore[union-attr]
        if candidate is not None and candidate.type == "cuda" and candidate.index is not None:
            torch.cuda.set_device(candidate.index)
            return
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    torch.cuda.set_device(torch.cuda.current_device() or local_rank % torch.cuda.device_count())


def all_gather_objects(
    value: Value, group: dist.ProcessGroup | None, device: torch.device | None = None
) -> list[Value]:
    """Return every rank's `value`, in rank order."""
    values = [value] * dist.get_world_size(group)
    select_rank_device(group, device)
    dist.all_gather_object(values, value, group)
    return values


def broadcast_object(value: Value, group: dist.ProcessGroup | None, device: torch.device | None = None) -> Value:
    """Return the `value` of the group's rank 0."""
    values = [value]
    select_rank_device(group, device)
    dist.broadcast_object_list(values, group=group, group_src=0)
    return values[0]
