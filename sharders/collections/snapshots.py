"""Lets `torch.distributed.checkpoint.async_save` take its snapshot of sharded tensors.

It copies a tensor subclass by calling `new_empty` and then copying each attribute. torch's `ShardedTensor` has no
`new_empty`, and a process group cannot be copied.
"""

from typing import Any

from torchrec.distributed.types import ShardedTensor


def _set_group(tensor: Any, group: Any) -> None:
    tensor.get_group = lambda: group  # A copy shares functions.


def _shell(tensor: Any, size: Any, **_: Any) -> Any:
    found = tensor.metadata().tensor_properties
    properties = {"dtype": found.dtype, "layout": found.layout, "pin_memory": False, "requires_grad": False}
    return ShardedTensor.__new__(type(tensor), tensor.sharding_spec(), size, **properties)


CopyableShardedTensor = type(
    "CopyableShardedTensor",
    (ShardedTensor,),
    {
        "_process_group": property(lambda tensor: tensor.get_group(), _set_group),
        "data_ptr": lambda _: 0,  # Only its shards have memory.
        "new_empty": _shell,
    },
)


def copyable(value: Any) -> Any:
    """Changes a `ShardedTensor` in place, since TorchRec keeps it in several places."""
    if type(value) is ShardedTensor:
        _set_group(value, vars(value).pop("_process_group"))
        value.__class__ = CopyableShardedTensor
    return value
