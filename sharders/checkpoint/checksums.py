"""Data files that end with an XXH3 checksum of each fixed-size block, so that any byte range can be verified."""

import struct
from typing import Any, NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from .directory import Directory
from .errors import CheckpointError
from .layout import CHUNK_BYTES

BLOCK_BYTES = 2**18  # Small enough to be hashed while it is still in the CPU's cache.
_CHECKSUM = struct.Struct("<Q")
_CACHED_BLOCK_COUNT = 3  # For reads that alternate between records, such as a patch's indices and values.


class FileChecksum(NamedTuple):
    """The manifest's entry for a data file, whose block checksums follow `data_bytes` bytes of records."""

    data_bytes: int
    block_bytes: int
    footer_checksum: int

    @property
    def file_bytes(self) -> int:
        return self.data_bytes + -(-self.data_bytes // self.block_bytes) * _CHECKSUM.size


class ChecksumWriter:
    """A stream for `torch.save`, which would mask an exception from `write`. Call `raise_error` after it."""

    def __init__(self, file: Any) -> None:
        self.position = 0
        self._file, self._hash, self._footer = file, xxh3_64(), bytearray()
        self._error: BaseException | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data)
        if self._error is None:
            try:
                self._file.write(view)
                self._update_checksums(view)
            except BaseException as error:
                self._error = error
        return len(view)

    def flush(self) -> None:
        """`torch.save` calls this after each record. The file is flushed once, when it is closed."""

    def _update_checksums(self, view: memoryview) -> None:
        while view:
            byte_count = min(len(view), BLOCK_BYTES - self.position % BLOCK_BYTES)
            self._hash.update(view[:byte_count])
            self.position += byte_count
            view = view[byte_count:]
            if self.position % BLOCK_BYTES == 0:
                self._finish_block()

    def _finish_block(self) -> None:
        self._footer += _CHECKSUM.pack(self._hash.intdigest())
        self._hash.reset()

    def raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def write_footer(self) -> FileChecksum:
        self.raise_error()
        if self.position % BLOCK_BYTES:
            self._finish_block()
        self._file.write(self._footer)
        return FileChecksum(self.position, BLOCK_BYTES, xxh3_64_intdigest(self._footer))


class FileReader:
    """Reads byte ranges without verification. It reopens the file after `close`."""

    def __init__(self, directory: Directory, name: str) -> None:
        self._directory, self.name = directory, name
        self._file: Any = None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self._file is None:
            self._file = self._directory.open_file(self.name)
        self._file.seek(offset)
        if (byte_count := self._file.readinto(buffer)) != len(buffer):
            raise CheckpointError(
                f"Its file {self.name} is truncated: expected {len(buffer)} bytes at {offset}, read {byte_count}."
            )


class VerifyingFileReader(FileReader):
    """Verifies each block that a range overlaps. Whole blocks are read directly into the caller's buffer."""

    def __init__(self, directory: Directory, name: str, checksum: FileChecksum) -> None:
        super().__init__(directory, name)
        self._checksum, self._block_bytes = checksum, checksum.block_bytes
        self._max_block_count = 1 if directory.is_local else max(1, CHUNK_BYTES // checksum.block_bytes)  # Per read.
        self._footer = bytearray()
        self._cached_blocks: dict[int, memoryview] = {}

    def close(self) -> None:
        super().close()
        self._cached_blocks.clear()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            index, start = divmod(offset, self._block_bytes)
            if start == 0 and (block_count := min(len(buffer) // self._block_bytes, self._max_block_count)):
                byte_count = block_count * self._block_bytes
                self._read_blocks(index, buffer[:byte_count])
            else:
                byte_count = min(len(buffer), self._block_bytes - start)
                buffer[:byte_count] = self._get_block(index)[start : start + byte_count]
            offset, buffer = offset + byte_count, buffer[byte_count:]

    def _get_block(self, index: int) -> memoryview:
        if (block := self._cached_blocks.pop(index, None)) is None:
            block = memoryview(bytearray(min(self._block_bytes, self._checksum.data_bytes - index * self._block_bytes)))
            self._read_blocks(index, block)
            if len(self._cached_blocks) == _CACHED_BLOCK_COUNT:
                del self._cached_blocks[next(iter(self._cached_blocks))]
        self._cached_blocks[index] = block
        return block

    def _read_blocks(self, first_index: int, buffer: memoryview) -> None:
        footer = self._footer or self._read_footer()
        super().read_into(first_index * self._block_bytes, buffer)
        for index, start in enumerate(range(0, len(buffer), self._block_bytes), first_index):
            (expected,) = _CHECKSUM.unpack_from(footer, index * _CHECKSUM.size)
            if xxh3_64_intdigest(buffer[start : start + self._block_bytes]) != expected:
                raise CheckpointError(
                    f"Its file {self.name} is corrupt: checksum mismatch in the block at {index * self._block_bytes}."
                )

    def _read_footer(self) -> bytearray:
        footer = bytearray(self._checksum.file_bytes - self._checksum.data_bytes)
        super().read_into(self._checksum.data_bytes, memoryview(footer))
        if xxh3_64_intdigest(footer) != self._checksum.footer_checksum:
            raise CheckpointError(f"Its file {self.name} is corrupt: checksum mismatch in the footer.")
        self._footer = footer
        return footer
