"""A checkpoint's values, each named by its path in the nested state dict."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from ..collections.blocks import Block
from .commit import read_ancestor_manifests, read_manifest
from .directory import Directory
from .layout import NOTES, PATCHES, KeyPath, Notes, set_nested_value
from .patches import open_chain
from .pickles import deserialize_object


class CheckpointReader:
    def __init__(self, directory: Directory) -> None:
        self.manifest = read_manifest(directory)
        self._records = open_chain(directory, [*read_ancestor_manifests(directory, self.manifest), self.manifest])
        self.save_id = self.manifest.save_id or getattr(self.manifest.metadata.storage_meta, "save_id", None)
        self._keys: dict[KeyPath, str] = {path: key for key, path in self._records.paths.items() if path[0] != PATCHES}
        self.entries: dict[KeyPath, Any] = {path: self._records.entries[key] for path, key in self._keys.items()}
        self.is_own = (NOTES,) in self.entries  # Written by `save_checkpoint`, so its chunks are not whole shards.
        try:
            self.notes = Notes(**self.read_value((NOTES,))) if self.is_own else Notes()
        finally:
            self.close()

    def close(self) -> None:
        """Close the open files. A later read reopens them."""
        self._records.close()

    def get_shape(self, path: KeyPath) -> tuple[int, ...] | None:
        """Return None for a value that is not a tensor."""
        entry = self.entries[path]
        return tuple(entry.size) if isinstance(entry, TensorStorageMetadata) else None

    def get_chunk_boundaries(self, path: KeyPath, dim: int) -> list[int]:
        """Return the boundaries of the saved chunks along `dim`."""
        entry = self.entries[path]
        return sorted({entry.size[dim], *(chunk.offsets[dim] for chunk in entry.chunks)})

    def read_bytes(self, path: KeyPath) -> bytes:
        """Return the serialized form of a value that is not a tensor."""
        return self._records.read_bytes(self._keys[path])

    def read_value(self, path: KeyPath) -> Any:
        """Read a whole value into host memory."""
        if (shape := self.get_shape(path)) is None:
            return deserialize_object(self._keys[path], self.read_bytes(path))
        tensor = torch.empty(shape, dtype=self.entries[path].properties.dtype, device="cpu")
        self.read_block(path, Block((0,) * len(shape), tensor))
        return tensor

    def read_nested(self, paths: Sequence[KeyPath]) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for path in paths:
            set_nested_value(state, path, self.read_value(path))
        return state

    def read_block(self, path: KeyPath, block: Block) -> None:
        """Fill the part of `block` that the saved tensor overlaps."""
        self._records.read_block(self._keys[path], block)
