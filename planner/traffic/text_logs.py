"""Streams logs of delimited text."""

import csv
import io
from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from .columns import LogChunk, find_column_indices, get_declared_separator, match_columns
from .errors import TrafficError, format_quoted_names
from .tables import ProfiledTable, list_feature_names
from .text_blocks import read_row_blocks

HEADER_SEARCH_LINES = 20
CSV_DELIMITERS = (",", "\t", ";", "|")
DELIMITERS = (*CSV_DELIMITERS, "::", " ")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_NO_HEADER_HINT = (
    "If the log has no header, name its columns with --columns. "
    "If its delimiter is not a comma, tab, ';', '|', '::' or spaces, pass --delimiter."
)


class _TextLayout(NamedTuple):
    skip_lines: int  # the header, and any title above it
    delimiter: str
    names: Sequence[str]


def _is_for_csv_library(delimiter: str) -> bool:
    """Arrow's parser needs a one-byte delimiter. A space means any run of whitespace, which it does not support."""
    return len(delimiter.encode()) == 1 and delimiter != " "


def _split_fields(line: str, delimiter: str) -> list[str]:
    if _is_for_csv_library(delimiter):
        return next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter))
    return [field.strip('"') for field in line.split(None if delimiter == " " else delimiter)]


def _read_first_lines(path: Path) -> dict[int, str]:
    """The non-blank lines at the start of the file, by line number."""
    with pa.input_stream(path, COMPRESSIONS.get(path.suffix.lower())) as stream:
        head = io.TextIOWrapper(io.BytesIO(stream.read(2**20)), "utf-8-sig", errors="replace")
    lines = [line.removesuffix("\n") for line in islice(head, HEADER_SEARCH_LINES)]
    if not "".join(lines).strip():
        raise TrafficError(f"{path} is empty.")
    if "\0" in "".join(lines):
        raise TrafficError(
            f"{path} is not UTF-8 text. Save it as UTF-8, or name it .parquet, .npy or .npz if it is one."
        )
    return {number: line for number, line in enumerate(lines, 1) if line.strip()}


def _detect_header(lines: dict[int, str], delimiters: Sequence[str], features: Collection[str]) -> _TextLayout:
    """The line and delimiter that name the most features. A title has spaces too, so those come last."""

    def score_layout(layout: _TextLayout) -> tuple[int, bool, int, int]:
        return (
            len(find_column_indices(layout.names, features)),
            layout.delimiter != " ",
            -layout.skip_lines,
            len(layout.names),
        )

    return max(
        (
            _TextLayout(line_number, candidate, _split_fields(line, candidate))
            for line_number, line in lines.items()
            for candidate in delimiters
        ),
        key=score_layout,
    )


def _detect_headerless_layout(path: Path, line: str, delimiters: Sequence[str], columns: Sequence[str]) -> _TextLayout:
    """The delimiter is the one that gives the first line a field for each column."""
    fields = {candidate: _split_fields(line, candidate) for candidate in delimiters}
    fitting = [candidate for candidate in delimiters if len(fields[candidate]) == len(columns)]
    if len(fitting) > 1 and " " in fitting:  # White space includes tabs.
        fitting.remove(" ")
    splitting = [candidate for candidate in delimiters if len(fields[candidate]) > 1]
    # One column fits every delimiter that the line lacks.
    if not fitting or (len(columns) == 1 and splitting):
        best_delimiter = max(delimiters, key=lambda candidate: len(fields[candidate]))
        raise TrafficError(
            f"--columns has {len(columns)} names, "
            f"but the first line of {path} has {len(fields[best_delimiter])} cells when "
            f"split at {best_delimiter!r}. Name every column, with a blank for one to skip, or pass --delimiter."
        )
    if len(fitting) > 1 and splitting:
        raise TrafficError(f"The delimiter of {path} could be any of {format_quoted_names(fitting)}. Pass --delimiter.")
    if find_column_indices(fields[fitting[0]], set(filter(None, columns))):
        raise TrafficError(f"The first line of {path} is a header. Leave out --columns, which is for logs with none.")
    return _TextLayout(0, fitting[0], columns)


def _parse_rows(
    stream: pa.NativeFile, skip_lines: int, delimiter: str, column_count: int, selected: list[str], quoted: bool
) -> Iterator[pa.RecordBatch]:
    """Parse the `selected` columns as text. Columns are named by their index."""
    names = [str(index) for index in range(column_count)]
    parse_options = arrow_csv.ParseOptions(delimiter=delimiter, quote_char=quoted and '"', newlines_in_values=quoted)
    convert_options = arrow_csv.ConvertOptions(
        column_types=dict.fromkeys(selected, pa.string()),
        include_columns=selected,
        strings_can_be_null=True,
        null_values=[""],
    )
    for block in read_row_blocks(stream, skip_lines, delimiter, column_count, quoted):
        read_options = arrow_csv.ReadOptions(use_threads=False, block_size=block.size + 1, column_names=names)
        table = arrow_csv.read_csv(pa.BufferReader(block), read_options, parse_options, convert_options)
        yield from table.to_batches()


def _split_lines(stream: pa.NativeFile, layout: _TextLayout, selected: list[str]) -> Iterator[pa.RecordBatch]:
    """Read lines and split them, for delimiters that Arrow's CSV parser does not support."""
    for batch in _parse_rows(stream, layout.skip_lines, "\x1f", 1, ["0"], quoted=False):
        lines = pc.utf8_trim_whitespace(batch["0"])
        lines = lines.filter(pc.not_equal(lines, ""))
        spaced = layout.delimiter == " "
        rows = pc.ascii_split_whitespace(lines) if spaced else pc.split_pattern(lines, layout.delimiter)
        if len(invalid_rows := pc.indices_nonzero(pc.not_equal(pc.list_value_length(rows), len(layout.names)))):
            row_index = invalid_rows[0].as_py()
            raise pa.ArrowInvalid(
                f"Expected {len(layout.names)} columns, got {len(rows[row_index])}: {lines[row_index]!s:.100}"
            )
        cells = [pc.list_element(rows, int(position)) for position in selected]
        yield pa.record_batch([pc.if_else(pc.equal(column, ""), None, column) for column in cells], selected)


def read_text_chunks(
    path: Path, tables: Sequence[ProfiledTable], columns: Sequence[str] | None, delimiter: str | None
) -> Iterator[LogChunk]:
    lines = _read_first_lines(path)
    delimiters = [delimiter] if delimiter else DELIMITERS
    if columns:
        layout = _detect_headerless_layout(path, lines[min(lines)], delimiters, columns)
    else:
        layout = _detect_header(lines, delimiters, list_feature_names(tables))
    column_indices = match_columns(layout.names, tables, path, "" if columns else _NO_HEADER_HINT)
    separators = {
        feature: mark
        for feature, index in column_indices.items()
        if (mark := get_declared_separator(layout.names[index]))
    }
    # A column that is no feature tells a spreadsheet's blank row from a sample whose ids are all missing.
    non_feature_column = [
        str(position) for position in range(len(layout.names)) if position not in column_indices.values()
    ][:1]
    selected = [*dict.fromkeys(str(position) for position in column_indices.values()), *non_feature_column]
    compression = COMPRESSIONS.get(path.suffix.lower())
    with pa.OSFile(str(path)) as raw:
        stream = pa.input_stream(raw, compression)
        if _is_for_csv_library(layout.delimiter):
            batches = _parse_rows(stream, layout.skip_lines, layout.delimiter, len(layout.names), selected, quoted=True)
        else:
            batches = _split_lines(stream, layout, selected)
        size = path.stat().st_size
        for batch in batches:
            if non_feature_column and batch[non_feature_column[0]].null_count:
                batch = batch.filter(reduce(pc.or_, (column.is_valid() for column in batch.columns)))
            cells = {feature: batch[str(position)] for feature, position in column_indices.items()}
            yield LogChunk(cells, raw.tell() / size, separators)
