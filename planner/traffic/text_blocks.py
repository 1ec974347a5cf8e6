"""Splits delimited text into blocks of complete, validated rows for Arrow's CSV parser.

Arrow lets a stray quote consume the rows after it without an error. Its only hook for invalid rows is a Python
callback, which its I/O thread may release during interpreter shutdown, aborting the process. So rows are validated
here, and Arrow receives no Python object.
"""

import codecs
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ...kernels.compiling.jit import compiled

BLOCK_BYTES = 2**22
MAX_ROW_BYTES = 2**23
_LF, _CR, _SPACE, _QUOTE, _APOSTROPHE, _BRACKET = b"\n\r \"'["
_VALID, _WRONG_CELL_COUNT, _AMBIGUOUS_QUOTE = range(3)


@compiled
def _scan_quoted_cell(data: np.ndarray, start: int, delimiter: int) -> tuple[int, int, int, int]:
    """Scan from the opening quote at `start`.

    Returns the index after the closing quote (-1 if there is none) and three counts within the cell: line breaks,
    non-empty continuation lines, and delimiters that no space follows, unlike the commas of prose.
    """
    line_breaks = continuation_lines = delimiter_count = 0
    index = start + 1
    while index < len(data):
        byte = data[index]
        following = data[index + 1] if index + 1 < len(data) else _LF
        if byte == _QUOTE:
            if following != _QUOTE:
                return index + 1, line_breaks, continuation_lines, delimiter_count
            index += 1
        elif byte == delimiter:
            delimiter_count += following != _SPACE
        elif byte == _LF or (byte == _CR and following != _LF):
            line_breaks += 1
            continuation_lines += following != _LF and following != _CR
        index += 1
    return -1, line_breaks, continuation_lines, delimiter_count


@compiled
def _validate_rows(
    data: np.ndarray, line_number: int, skip_lines: int, delimiter: int, column_count: int, quoted: bool, is_last: bool
) -> tuple[int, int, int, int]:
    """Validate the complete rows of `data`, which starts at `line_number`, and normalize them in place.

    Lines up to `skip_lines`, and whitespace-only lines, become empty lines. A quote that starts a cell and is not
    closed at the end of a cell is text, and becomes an apostrophe.
    Returns a status, then the offset, line number and cell count of the first invalid or incomplete row.
    """
    row_start = 0
    while row_start < len(data):
        index = row_start
        cell_count = line_count = 1
        is_skipped = line_number <= skip_lines
        while index < len(data):
            byte = data[index]
            cell_count += byte == delimiter
            index += 1
            if byte > _QUOTE:
                continue
            if byte in (_LF, _CR):
                index -= 1
                break
            if byte != _QUOTE or not quoted or is_skipped or (index > row_start + 1 and data[index - 2] != delimiter):
                continue
            end, line_breaks, continuation_lines, delimiter_count = _scan_quoted_cell(data, index - 1, delimiter)
            if (end < 0 or end == len(data)) and not is_last and len(data) - index < MAX_ROW_BYTES // 2:
                return _VALID, row_start, line_number, 0
            ends_cell = end == len(data) or data[end] == delimiter or data[end] == _LF or data[end] == _CR
            if end < 0 or (line_breaks and not ends_cell):
                data[index - 1] = _APOSTROPHE
                continue
            # Two stray quotes in one column enclose exactly one row's delimiters per line.
            encloses_rows = delimiter_count == continuation_lines * (column_count - 1)
            if continuation_lines and encloses_rows and data[index] != _BRACKET:
                return _AMBIGUOUS_QUOTE, row_start, line_number + line_count - 1, 0
            index = end
            line_count += line_breaks
        if index + 1 >= len(data) and not is_last:  # The row, or its CRLF, may continue in the next block.
            break
        if is_skipped or cell_count != column_count:
            if not is_skipped and (data[row_start:index] > _SPACE).any():
                return _WRONG_CELL_COUNT, row_start, line_number, cell_count
            data[row_start:index] = _LF
        is_crlf = index + 1 < len(data) and data[index] == _CR and data[index + 1] == _LF
        row_start = min(index + 1 + is_crlf, len(data))
        line_number += line_count
    return _VALID, row_start, line_number, 0


def read_row_blocks(
    stream: pa.NativeFile, skip_lines: int, delimiter: str, column_count: int, quoted: bool
) -> Iterator[pa.Buffer]:
    """Yield Arrow-owned buffers of complete rows. Raises `ValueError` with the line number of an invalid row."""
    remainder = stream.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
    line_number = 1
    is_last = False
    while not is_last:
        buffer = pa.allocate_buffer(len(remainder) + BLOCK_BYTES)
        data = np.frombuffer(buffer, np.uint8)
        data[: len(remainder)] = np.frombuffer(remainder, np.uint8)
        bytes_read = stream.readinto(data[len(remainder) :])
        data = data[: len(remainder) + bytes_read]
        is_last = bytes_read < BLOCK_BYTES
        status, end, line_number, cell_count = _validate_rows(
            data, line_number, skip_lines, ord(delimiter), column_count, quoted, is_last
        )
        remainder = data[end:].tobytes()
        if status == _WRONG_CELL_COUNT:
            line = remainder[:100].splitlines()[0].decode(errors="replace")
            raise ValueError(f"line {line_number}: Expected {column_count} columns, got {cell_count}: {line!r}")
        if status == _AMBIGUOUS_QUOTE:
            raise ValueError(
                f"line {line_number} opens a quote that encloses the following lines, which could be rows or one "
                "multi-line cell. Remove the stray quote, or save the log as Parquet."
            )
        if len(remainder) > MAX_ROW_BYTES:
            raise ValueError(f"line {line_number} is longer than the limit of {MAX_ROW_BYTES:,} bytes")
        if end:
            yield buffer.slice(0, end)
