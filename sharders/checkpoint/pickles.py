"""Serializes and deserializes a checkpoint's pickles, without running code from them."""

import io
import pickle
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import metadata

from .errors import CheckpointError
from .private import METADATA_GLOBALS

_METADATA_CLASSES = (
    metadata.BytesStorageMetadata,
    metadata.ChunkStorageMetadata,
    metadata.Metadata,
    metadata.MetadataIndex,
    metadata.StorageMeta,
    metadata.TensorProperties,
    metadata.TensorStorageMetadata,
    torch.Size,
)
_ALLOWED_GLOBALS: dict[tuple[str, str], Any] = {
    **{(value.__module__, value.__name__): value for value in (*_METADATA_CLASSES, *METADATA_GLOBALS)},
    **{("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}
# Numeric NumPy scalars, such as a learning rate that a schedule computed with `np.cos`.
_NUMPY_GLOBALS: list[Any] = [
    np.float64(0).__reduce__()[0],
    np.dtype,
    *{type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]},
]


class _MetadataUnpickler(pickle.Unpickler):
    """`dcp.save` uses a pickle protocol that `torch.load(weights_only=True)` cannot read."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return lambda *_parts: None  # `StorageMeta.checkpoint_id`, which is unused.
        if (module, name) not in _ALLOWED_GLOBALS:
            raise CheckpointError(f"Its metadata refers to {f'{module}.{name}'!r}, which is not allowed.")
        return _ALLOWED_GLOBALS[module, name]


def deserialize_metadata(data: bytes) -> metadata.Metadata:
    value = _MetadataUnpickler(io.BytesIO(data)).load()
    if not isinstance(value, metadata.Metadata):
        raise CheckpointError(f"Its metadata is a {type(value).__name__}, expected torch's Metadata.")
    return value


def deserialize_object(key: str, data: bytes) -> Any:
    # Leaving the context removes its entries, so it must not repeat those that the user has added.
    numpy_globals = [value for value in _NUMPY_GLOBALS if value not in torch.serialization.get_safe_globals()]
    try:
        with torch.serialization.safe_globals(numpy_globals):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        cause = "data that torch.load(weights_only=True) refuses"
        with suppress(pickle.UnpicklingError, ValueError):
            cause = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data)))) or cause
        raise CheckpointError(
            f"The value of {key!r} contains {cause}. A checkpoint may hold tensors and Python primitives, and the "
            "types that you trust and pass to torch.serialization.add_safe_globals before saving and loading."
        ) from error


def serialize_object(key: str, value: Any) -> bytes:
    """Raise if `deserialize_object` would refuse the result."""
    torch.save(value, buffer := io.BytesIO())
    deserialize_object(key, buffer.getvalue())
    return buffer.getvalue()
