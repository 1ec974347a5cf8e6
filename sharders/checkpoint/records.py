"""Reads the records of one save: any block of any tensor, a few rows at a time.

torch's reader loads a whole saved shard into host memory for each block that overlaps it, and verifies nothing.
"""

import io
import math
import os
import struct
from collections.abc import Sequence
from typing import Any
from zipfile import ZipFile

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

from ..collections.blocks import Block
from .checksums import FileReader, VerifyingFileReader
from .directory import Directory
from .errors import CheckpointError
from .layout import CHUNK_BYTES, view_as_bytes
from .manifest import Manifest

_ZIP_HEADER = struct.Struct("<26x2H")  # It ends with the lengths of the two fields that precede a member's data.
_ZIP_SIGNATURE = b"PK\x03\x04"
_MAX_HEAD_BYTES = 2**13  # A tensor's pickle, and the members that precede its data.
_MAX_OPEN_FILES = 8
_MAX_UNINDEXED_CHUNKS = 4


class _Record(io.RawIOBase):
    """One saved value: a byte range of a data file, as `torch.save` wrote it."""

    def __init__(self, file: FileReader, start: int, length: int) -> None:
        self.file, self.start, self._length, self._position = file, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._length)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._length - self._position)]
        self.file.read_into(self.start + self._position, view)
        self._position += len(view)
        return len(view)

    def readall(self) -> bytes:
        return self.read(max(0, self._length - self._position))

    def find_data_offset(self) -> int:
        """Return the file offset of a tensor's first element."""
        self.seek(0)
        head = self.read(_MAX_HEAD_BYTES)  # Parsing the zip directory would take longer than reading a small tensor.
        header_offset = head.rindex(_ZIP_SIGNATURE, 0, head.index(b"/data/0"))
        return self.start + header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(head, header_offset))

    def verify_crc(self, key: str) -> None:
        """Check the CRC-32 of each zip member. torch writes zeros after `set_crc32_options(False)`."""
        try:
            archive = ZipFile(self)
            is_corrupt = any(member.CRC for member in archive.infolist()) and archive.testzip() is not None
        except Exception as error:  # zipfile has many exception types for a corrupt header.
            raise CheckpointError(f"Its file {self.file.name} cannot be read at {key}: {error!r}") from error
        if is_corrupt:
            raise CheckpointError(f"Its file {self.file.name} is corrupt: CRC-32 mismatch in {key}.")
        self.seek(0)


class RecordReader:
    """Verifies all that it reads: by block checksums if the manifest has them, and otherwise by each record's CRC."""

    def __init__(self, directory: Directory, manifest: Manifest, buffer: Tensor | None = None) -> None:
        self._directory, self._checksums = directory, manifest.checksums
        self.entries: dict[str, Any] = dict(manifest.metadata.state_dict_metadata)
        self.paths = {key: tuple(path) for key, path in manifest.metadata.planner_data.items() if key in self.entries}
        self._storage_data = manifest.metadata.storage_data
        self._files: dict[str, FileReader] = {}
        self._open_files: dict[str, FileReader] = {}
        self._data_locations: dict[tuple[str, torch.Size], tuple[str, int | None]] = {}  # File name and offset.
        self._bounds: dict[str, np.ndarray] = {}
        self.buffer = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu") if buffer is None else buffer

    def close(self) -> None:
        while self._open_files:
            self._open_files.popitem()[1].close()

    def _open_file(self, name: str) -> FileReader:
        if name not in self._open_files:
            if len(self._open_files) == _MAX_OPEN_FILES:
                self.close()
            if name not in self._files:
                self._files[name] = (
                    VerifyingFileReader(self._directory, name, self._checksums[name])
                    if self._checksums
                    else FileReader(self._directory, name)
                )
            self._open_files[name] = self._files[name]
        return self._files[name]

    def _open_record(self, key: str, offsets: torch.Size | None = None) -> Any:
        location = self._storage_data[MetadataIndex(key, offsets)]
        return _Record(self._open_file(location.relative_path), location.offset, location.length)

    def read_bytes(self, key: str) -> bytes:
        record = self._open_record(key)
        if not self._checksums:
            record.verify_crc(key)
        return record.readall()

    def read_block(self, key: str, block: Block) -> None:
        """Fill the part of `block` that the saved tensor overlaps."""
        if not block.tensor.numel():
            return
        entry = self.entries[key]
        block_stops = [offset + size for offset, size in zip(block.offsets, block.tensor.shape)]
        for chunk in self._find_candidate_chunks(key, block.offsets, block_stops):
            box = [
                (max(start, offset), min(stop, offset + size))
                for start, stop, offset, size in zip(block.offsets, block_stops, chunk.offsets, chunk.sizes)
            ]
            if all(start < stop for start, stop in box):
                is_whole_block = box == list(zip(block.offsets, block_stops))
                target = block.tensor if is_whole_block else block.tensor[_to_slices(box, block.offsets)]
                self._read_chunk(key, chunk, entry.properties.dtype, _to_slices(box, chunk.offsets), target)

    def _find_candidate_chunks(self, key: str, starts: Sequence[int], stops: Sequence[int]) -> list[Any]:
        """Return at least the chunks that overlap the box from `starts` to `stops`."""
        chunks = self.entries[key].chunks
        if len(chunks) <= _MAX_UNINDEXED_CHUNKS:
            return chunks
        if key not in self._bounds:
            self._bounds[key] = np.array([(chunk.offsets, chunk.sizes) for chunk in chunks], np.int64).cumsum(1)
        overlaps = (self._bounds[key][:, 0] < stops) & (self._bounds[key][:, 1] > starts)
        return [chunks[index] for index in np.flatnonzero(overlaps.all(1))]

    def _read_chunk(
        self, key: str, chunk: ChunkStorageMetadata, dtype: torch.dtype, slices: tuple[slice, ...], target: Tensor
    ) -> None:
        if (key, chunk.offsets) not in self._data_locations:
            record = self._open_record(key, chunk.offsets)
            is_row_major = bool(self._checksums) or _verify_plain_record(record, key, chunk, dtype).is_contiguous()
            data_offset = record.find_data_offset() if is_row_major and slices else None
            self._data_locations[key, chunk.offsets] = record.file.name, data_offset
        (file_name, offset), row_shape = self._data_locations[key, chunk.offsets], tuple(chunk.sizes)[1:]
        row_bytes = math.prod(row_shape) * dtype.itemsize
        if offset is None or row_bytes > CHUNK_BYTES:
            data = io.BytesIO(self._open_record(key, chunk.offsets).readall())
            target.copy_(torch.load(data, map_location="cpu", weights_only=True)[slices])
            return
        file, offset = self._open_file(file_name), offset + slices[0].start * row_bytes
        if target.is_cpu and target.is_contiguous() and target.dtype == dtype and target.shape[1:] == row_shape:
            file.read_into(offset, view_as_bytes(target).numpy().data)
            return
        for rows in target.split(CHUNK_BYTES // row_bytes):
            buffer = self.buffer[: len(rows) * row_bytes]
            file.read_into(offset, buffer.numpy().data)
            rows.copy_(buffer.view(dtype).view(len(rows), *row_shape)[(slice(None), *slices[1:])])
            offset += len(buffer)


def _verify_plain_record(record: Any, key: str, chunk: ChunkStorageMetadata, dtype: torch.dtype) -> Tensor:
    """Return the record's tensor on the meta device. A plain `.metadata` has no checksum, so compare the two."""
    record.verify_crc(key)
    tensor = torch.load(record, map_location="meta", weights_only=True)
    if (tensor.shape, tensor.dtype) != (chunk.sizes, dtype):
        raise CheckpointError(
            f"Its metadata is corrupt: it lists a chunk of {key} as {dtype} {tuple(chunk.sizes)}, but "
            f"{record.file.name} holds {tensor.dtype} {tuple(tensor.shape)}."
        )
    return tensor


def _to_slices(box: list[tuple[int, int]], offsets: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start - offset, stop - offset) for (start, stop), offset in zip(box, offsets))
