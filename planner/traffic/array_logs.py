"""Streams the NumPy files of TorchRec's Criteo preprocessing, and others laid out like them."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from .columns import CHUNK_IDS, LogChunk, match_columns
from .errors import TrafficError
from .tables import ProfiledTable

_NO_NAMES_HINT = "The file's columns have no names, so name them with --columns."


def _get_column_names(path: Path, stored_names: Sequence[str], columns: Sequence[str] | None) -> Sequence[str]:
    """TorchRec's loaders call column 0 `cat_0`."""
    if not columns:
        return [f"cat_{name}" if name.isdigit() else name for name in stored_names]
    if len(columns) != len(stored_names):
        raise TrafficError(f"--columns has {len(columns)} names, but {path} has {len(stored_names)} columns.")
    return columns


def _require_ids(source: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "iu":
        raise TrafficError(f"{source} holds {dtype}, not integer ids. TorchRec keeps those in the 'sparse' files.")
    if len(shape) not in (1, 2) or 0 in shape[1:]:
        raise TrafficError(f"{source} has shape {shape}, but needs one row of ids per sample.")


def read_npy_chunks(path: Path, tables: Sequence[ProfiledTable], columns: Sequence[str] | None) -> Iterator[LogChunk]:
    """One array of samples by features."""
    array = npy.open_memmap(path, "r")
    _require_ids(str(path), array.shape, array.dtype)
    samples = len(array)
    width = math.prod(array.shape[1:])
    column_indices = match_columns(
        _get_column_names(path, list(map(str, range(width))), columns), tables, path, "" if columns else _NO_NAMES_HINT
    )
    step = max(1, CHUNK_IDS // width)
    for start in range(0, samples, step):
        # Mapped again, since the pages of one mapping would all count as this process's memory.
        rows = npy.open_memmap(path, "r")[start : start + step].reshape(-1, width)
        cells = {feature: pa.array(rows[:, position].astype(np.int64)) for feature, position in column_indices.items()}
        yield LogChunk(cells, (start + len(rows)) / samples, wrapped=True)


class _NpzArrayReader:
    """Streams one array of an archive, which `np.load` would read into memory at once."""

    def __init__(self, stream: IO[bytes], source: str) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran_order, self._dtype = read_header(stream)
        _require_ids(source, shape, self._dtype)
        self._stream = stream
        self.samples = shape[0]
        self.width = math.prod(shape[1:])
        if is_fortran_order and self.width > 1:
            raise TrafficError(f"{source} is stored column by column. Save np.ascontiguousarray of it.")

    def read(self, samples: int) -> pa.Array:
        count = samples * self.width
        ids = np.frombuffer(self._stream.read(count * self._dtype.itemsize), self._dtype, count)
        return pa.FixedSizeListArray.from_arrays(pa.array(ids.astype(np.int64)), self.width)


def read_npz_chunks(path: Path, tables: Sequence[ProfiledTable], columns: Sequence[str] | None) -> Iterator[LogChunk]:
    """An array for each feature, of samples by the ids in a bag."""
    with zipfile.ZipFile(path) as archive, ExitStack() as streams:
        files = archive.namelist()
        names = _get_column_names(path, [file.removesuffix(".npy") for file in files], columns)
        members = {
            feature: _NpzArrayReader(
                streams.enter_context(archive.open(files[position])), f"{files[position]} in {path}"
            )
            for feature, position in match_columns(
                names, tables, path, "" if columns else "Rename them with --columns."
            ).items()
        }
        samples, *others = sorted({member.samples for member in members.values()})
        if others:
            raise TrafficError(
                f"The arrays in {path} must be equally long, but have {samples:,} and {others[0]:,} rows."
            )
        step = max(1, CHUNK_IDS // sum(member.width for member in members.values()))
        for start in range(0, samples, step):
            count = min(step, samples - start)
            yield LogChunk(
                {feature: member.read(count) for feature, member in members.items()}, (start + count) / samples
            )
