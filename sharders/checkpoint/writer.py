"""Writes data files of `torch.save` records, and builds their `torch.distributed.checkpoint` index."""

import io
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import IO, Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from ..collections.blocks import Block
from .checksums import ChecksumWriter, FileChecksum
from .directory import Directory
from .layout import CHUNK_BYTES, KeyPath, view_as_bytes
from .manifest import Manifest, check_coverage
from .private import StorageInfo

_MAX_BUFFERED_BYTES = 2**18


class EntrySpec(NamedTuple):
    """A flat key's path in the nested state. `get_shape` is None for a pickled object, and `dtype` if it is unknown."""

    path: KeyPath
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None


class RecordInfo(NamedTuple):
    """A record's byte range in its file. `offsets` is None for a pickled object."""

    key: str
    offsets: tuple[int, ...] | None
    sizes: tuple[int, ...]
    start: int
    length: int


@dataclass
class DataFileInfo:
    name: str
    records: list[RecordInfo] = field(default_factory=list)
    checksum: FileChecksum = FileChecksum(0, 1, 0)  # Set when the file is complete.


class DataFileWriter:
    def __init__(self, stream: ChecksumWriter, name: str) -> None:
        self.info, self._stream = DataFileInfo(name), stream
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    def write_bytes(self, key: str, data: bytes) -> None:
        self.info.records.append(RecordInfo(key, None, (), self._stream.position, len(data)))
        self._stream.write(data)
        self._stream.raise_error()

    def write_block(self, key: str, block: Block) -> None:
        """Write `block` as records of at most `CHUNK_BYTES`, or of one row if a row is larger."""
        for offsets, chunk in _split_block(block):
            start = self._stream.position
            if chunk.nbytes <= _MAX_BUFFERED_BYTES:  # `torch.save` calls `write` about 40 times.
                torch.save(self._to_host_storage(chunk), buffer := io.BytesIO())
                self._stream.write(buffer.getbuffer())
            else:
                torch.save(self._to_host_storage(chunk), cast(IO[bytes], self._stream))
            self._stream.raise_error()
            self.info.records.append(RecordInfo(key, offsets, tuple(chunk.shape), start, self._stream.position - start))

    def _to_host_storage(self, chunk: Tensor) -> Tensor:
        """Return `chunk` in a CPU storage of exactly its size, since `torch.save` writes a view's whole storage."""
        if not chunk.numel():
            return torch.empty_like(chunk, device="cpu")
        is_host_contiguous = chunk.is_cpu and chunk.is_contiguous()
        if is_host_contiguous and type(chunk) is Tensor and chunk.untyped_storage().nbytes() == chunk.nbytes:
            return chunk
        if not is_host_contiguous:
            if len(self._buffer) < chunk.nbytes:
                self._buffer = self._buffer.new_empty(max(chunk.nbytes, CHUNK_BYTES))
            chunk = self._buffer[: chunk.nbytes].view(chunk.dtype).view(chunk.shape).copy_(chunk)
        return torch.from_dlpack(view_as_bytes(chunk)).view(chunk.dtype).view(chunk.shape)


def _split_block(block: Block) -> Iterator[Block]:
    if block.tensor.nbytes <= CHUNK_BYTES:
        yield block
        return
    row_count = max(1, CHUNK_BYTES // block.tensor[0].nbytes)
    for index, chunk in enumerate(block.tensor.split(row_count)):
        yield Block((block.offsets[0] + index * row_count, *block.offsets[1:]), chunk)


@contextmanager
def create_data_file(directory: Directory, name: str) -> Iterator[DataFileWriter]:
    with directory.create_file(name) as file:
        writer = DataFileWriter(stream := ChecksumWriter(file), name)
        yield writer
        writer.info.checksum = stream.write_footer()


def build_manifest(save_id: str, specs: Mapping[str, EntrySpec], files: Iterable[DataFileInfo]) -> Manifest:
    """Raise if the records do not cover every tensor in `specs`."""
    entries: dict[str, Any] = {key: _create_entry(spec) for key, spec in specs.items()}
    storage_data, checksums = {}, {}
    for file in files:
        checksums[file.name] = file.checksum
        for key, offsets, sizes, start, length in file.records:
            storage_data[MetadataIndex(key, offsets)] = StorageInfo(file.name, start, length)
            if offsets is not None:
                entries[key].chunks.append(ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
    metadata = Metadata(entries, {key: spec.path for key, spec in specs.items()}, storage_data)
    check_coverage(metadata)
    return Manifest(pickle.dumps(metadata, protocol=4), save_id, checksums)


@cache  # One object for each dtype is pickled once.
def _get_properties(dtype: torch.dtype) -> TensorProperties:
    return TensorProperties(dtype)


def _create_entry(spec: EntrySpec) -> TensorStorageMetadata | BytesStorageMetadata:
    if spec.shape is None:
        return BytesStorageMetadata()
    return TensorStorageMetadata(_get_properties(spec.dtype or torch.float32), torch.Size(spec.shape), [])
