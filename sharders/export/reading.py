"""A checkpoint's tensors by their flat keys, each as blocks of rows."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch
from torch import Tensor

from ...planner.common.errors import InvalidInputError
from ...planner.files.storage import AnyPath
from ..checkpoint.directory import Directory
from ..checkpoint.errors import CheckpointError, describe_error
from ..checkpoint.layout import CHUNK_BYTES, RANK_STATE, KeyPath
from ..checkpoint.reader import CheckpointReader
from ..collections.blocks import Block

BLOCK_BYTES = CHUNK_BYTES


class UnreadableCheckpointError(InvalidInputError, CheckpointError):
    """An export's input is missing, incomplete or corrupt."""


class Checkpoint(CheckpointReader):
    def __init__(self, location: AnyPath) -> None:
        self.location = location
        with self._convert_errors():
            super().__init__(Directory(location))
        self.paths = {".".join(map(str, path)): path for path in self.entries if path[0] != RANK_STATE}
        self.tensors = {
            key: SavedTensor(self, key, path) for key, path in self.paths.items() if self.get_shape(path) is not None
        }

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A corrupt pickle can raise any type.
            message = f"The checkpoint {self.location} cannot be read. {describe_error(error)}"
            raise UnreadableCheckpointError(message) from None

    def read_block(self, path: KeyPath, block: Block) -> None:
        with self._convert_errors(), closing(self):
            super().read_block(path, block)

    def read_bytes(self, path: KeyPath) -> bytes:
        with self._convert_errors(), closing(self):
            return super().read_bytes(path)


class SavedTensor:
    """A single number counts as one row."""

    def __init__(self, checkpoint: Checkpoint, key: str, path: KeyPath) -> None:
        self._checkpoint, self._path, entry = checkpoint, path, checkpoint.entries[path]
        self.key, self.shape, self.dtype = key, tuple(entry.size), entry.properties.dtype
        self.row_count = self.shape[0] if self.shape else 1
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.block_rows = max(1, BLOCK_BYTES // max(1, self.row_bytes))

    def get_chunk_boundaries(self, dim: int) -> list[int]:
        return self._checkpoint.get_chunk_boundaries(self._path, dim)

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        stop = self.row_count if stop is None else min(stop, self.row_count)
        rows = torch.empty(stop - start, *self.shape[1:], dtype=self.dtype)
        block = Block((start, *(0 for _ in self.shape[1:])), rows) if self.shape else Block((), rows[0])
        self._checkpoint.read_block(self._path, block)
        return rows

    def iter_blocks(self) -> Iterator[Tensor]:
        for start in range(0, max(1, self.row_count), self.block_rows):
            yield self.read(start, start + self.block_rows)
