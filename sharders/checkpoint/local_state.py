"""One rank's share of a checkpoint, by flat key."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.distributed.tensor import DTensor
from torchrec.distributed.types import ShardedTensor

from ..collections.blocks import Block, blocks_of
from .errors import CheckpointError
from .layout import Notes, flatten_state, get_tensor_shape
from .pickles import serialize_object
from .writer import EntrySpec


@dataclass
class OpaqueValue:
    """A value to pickle whole. A flattened dict would lose its empty containers and the types of its keys."""

    value: Any


@dataclass
class LocalState:
    """`blocks` are views of the live tensors. A block is empty only if its whole tensor is."""

    notes: Notes = field(default_factory=Notes)
    specs: dict[str, EntrySpec] = field(default_factory=dict)
    blocks: dict[str, list[Block]] = field(default_factory=dict)
    objects: dict[str, bytes] = field(default_factory=dict)
    sharded_keys: list[str] = field(default_factory=list)

    def add_state(self, state: dict[str, Any], includes_objects: bool = True) -> None:
        for path, value in flatten_state(state).items():
            key = ".".join(map(str, path))
            if isinstance(value, Tensor):
                self._add_tensor(key, path, value)
            elif includes_objects:
                self.specs[key] = EntrySpec(path)
                value = value.value if isinstance(value, OpaqueValue) else value
                self.objects[key] = serialize_object(key, convert_numpy_scalars(value))

    def _add_tensor(self, key: str, path: tuple[Any, ...], value: Tensor) -> None:
        shape = get_tensor_shape(value)
        blocks = blocks_of(value)
        self.specs[key] = EntrySpec(path, shape, blocks[0].tensor.dtype if blocks else None)
        self.blocks[key] = [block for block in blocks if block.tensor.numel() or 0 in shape]
        if any(block.tensor.is_meta for block in self.blocks[key][:1]):
            raise CheckpointError(f"{key} is on the meta device. Shard the model before saving it.")
        if isinstance(value, ShardedTensor | DTensor):
            self.sharded_keys.append(key)


def convert_numpy_scalars(value: Any) -> Any:
    """Metrics and scheduled learning rates are often NumPy scalars, which `torch.load(weights_only=True)` refuses."""
    if type(value) is dict:
        return {key: convert_numpy_scalars(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(convert_numpy_scalars, value))
    return value.item() if isinstance(value, np.number | np.bool_) else value
