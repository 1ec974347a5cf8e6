"""Streams logs that have one row per sample and one column per feature."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as parquet

from ..common.progress import open_progress_bar
from .array_logs import read_npy_chunks, read_npz_chunks
from .cells import ColumnReader
from .columns import CHUNK_IDS, LogChunk, match_columns
from .errors import TrafficError, format_quoted_names
from .log_files import find_log_files, is_parquet
from .profile import TrafficProfile
from .profiler import TrafficProfiler, create_profile
from .tables import FeatureIds, ProfiledTable, select_present_tables
from .text_logs import read_text_chunks

BATCH_SIZE = 4096  # where distinct ids are counted; the profile scales from it to any other size
TABLES_PER_PASS = 50
_OPTIONS = ("separator", "hash_ids", "columns", "delimiter")


def _read_parquet_chunks(path: Path, tables: Sequence[ProfiledTable]) -> Iterator[LogChunk]:
    # A buffer size makes Arrow read page by page, however large the row groups are.
    with parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
        names = file.schema_arrow.names
        columns = {feature: names[position] for feature, position in match_columns(names, tables, path).items()}
        rows_read = 0
        selected_names = set(columns.values())
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            leaves = [group.column(leaf) for leaf in range(group.num_columns)]
            values = sum(leaf.num_values for leaf in leaves if {leaf.path_in_schema.split(".")[0]} & selected_names)
            rows = max(1, CHUNK_IDS * group.num_rows // max(values, group.num_rows * len(selected_names), 1))
            for batch in file.iter_batches(rows, [index], list(selected_names), use_threads=False):
                rows_read += batch.num_rows
                yield LogChunk(
                    {feature: batch[name] for feature, name in columns.items()}, rows_read / file.metadata.num_rows
                )


@contextmanager
def _convert_read_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except TrafficError:
        raise
    except (pa.ArrowException, OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise TrafficError(f"{file} could not be read: {error}") from error


@dataclass(frozen=True)
class LogReader:
    """Files, or directories of files, read in order as one stream of samples."""

    paths: Sequence[Path]
    separator: str | None = None  # between the ids of one cell of text; detected if unambiguous
    hash_ids: bool = False  # hash integers into their table too, as text always is
    columns: tuple[str, ...] | None = None  # the names in files that have none
    delimiter: str | None = None  # between the cells of a line of text

    def __post_init__(self) -> None:
        if self.delimiter is not None and (not self.delimiter or set(self.delimiter) & set('\r\n\0"')):
            raise TrafficError(f"{self.delimiter!r} cannot be a delimiter.")

    @classmethod
    def from_profile(cls, profile: TrafficProfile, paths: Sequence[Path]) -> Self:
        """A reader for `paths` with the options stored in `profile`. Raises at once if a file is missing."""
        return cls(cls(paths).list_files(), **{name: getattr(profile, name) for name in _OPTIONS})

    def list_files(self) -> list[Path]:
        return find_log_files(self.paths)

    def _read_chunks(self, file: Path, tables: Sequence[ProfiledTable]) -> Iterator[LogChunk]:
        suffix = file.suffix.lower()
        with _convert_read_errors(file):
            if is_parquet(file):
                yield from _read_parquet_chunks(file, tables)
            elif suffix == ".npy":
                yield from read_npy_chunks(file, tables, self.columns)
            elif suffix == ".npz":
                yield from read_npz_chunks(file, tables, self.columns)
            else:
                yield from read_text_chunks(file, tables, self.columns, self.delimiter)

    def read(self, tables: Sequence[ProfiledTable]) -> Iterator[tuple[dict[str, FeatureIds], int]]:
        """Yield chunks of samples, each with its sample count."""
        files = self.list_files()
        readers: dict[str, ColumnReader] = {}
        with open_progress_bar("Reading the log", sum(file.stat().st_size for file in files)) as set_progress:
            bytes_before = 0
            for file in files:
                rows = 0
                for columns, fraction_read, separators, wrapped in self._read_chunks(file, tables):
                    readers = readers or {
                        name: ColumnReader(name, self.separator or separators.get(name), self.hash_ids)
                        for name in columns
                    }
                    if differing := readers.keys() ^ columns.keys():
                        raise TrafficError(
                            f"Only one of {files[0]} and {file} has {format_quoted_names(sorted(differing))}."
                        )
                    with _convert_read_errors(file):
                        run = {name: readers[name].read(cells, str(file), rows) for name, cells in columns.items()}
                    samples = len(next(iter(columns.values())))
                    yield {name: bags._replace(wrapped=wrapped) for name, bags in run.items()}, samples
                    rows += samples
                    set_progress(bytes_before + fraction_read * file.stat().st_size)
                bytes_before += file.stat().st_size

    def _split_into_passes(self, tables: Sequence[ProfiledTable]) -> list[Sequence[ProfiledTable]]:
        """Arrow holds megabytes for each open Parquet column, so a wide log is read a few tables at a time."""
        files = self.list_files()
        if len(tables) <= TABLES_PER_PASS or not all(map(is_parquet, files)):
            return [tables]
        with _convert_read_errors(files[0]):
            present_tables = select_present_tables(
                tables, match_columns(parquet.read_schema(files[0]).names, tables, files[0]), str(files[0])
            )
        return [
            present_tables[start : start + TABLES_PER_PASS] for start in range(0, len(present_tables), TABLES_PER_PASS)
        ]

    def profile(self, tables: Sequence[ProfiledTable]) -> TrafficProfile:
        measured = {}
        for pass_tables in self._split_into_passes(tables):
            profiler = TrafficProfiler(pass_tables, ", ".join(map(str, self.paths)))
            for features, samples in self.read(pass_tables):
                profiler.add(features, samples, BATCH_SIZE)
            measured.update(profiler.finish().tables)
        return create_profile(measured, tables).model_copy(update={name: getattr(self, name) for name in _OPTIONS})
