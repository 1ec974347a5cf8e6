"""Reads the ids in one column of a log: single or in lists, integers or text."""

import re
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .columns import SINGLE_ID
from .errors import TrafficError
from .hashing import hash_texts
from .tables import FeatureIds

MISSING_MARKERS = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>", "null", "NULL", "None", "\\N"])
MAX_MISSING_LENGTH = pc.max(pc.binary_length(MISSING_MARKERS))
SEPARATORS = "|;\x02,^"  # Hive writes \x02 between the items of an array
PADDING = " \t\r\n\u00a0'\""
BRACKETS = "[](){}"
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# A cell that could be one number, written with grouped thousands or a decimal comma, as well as a list.
GROUPED = r"^-?(\d{1,3}([, \x{a0}\x{202f}'.]\d{3})*|\d+,00?)$"
# libSVM's and libFM's `index:value`, or libFFM's `field:index:value`.
SPARSE_PAIR = r"^(?:\d+:)?(\d+):[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?$"
CLOCK_TIME = r"^[0-2]?\d:[0-5]\d(:[0-5]\d(\.\d+)?)?$"
TYPE_INFERENCE_IDS = 10_000  # the column's type is inferred from this many leading ids
MAX_EXACT_INTEGER = {16: 2**11, 32: 2**24, 64: 2**53}


def _is_text(data_type: pa.DataType) -> bool:
    checks = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", "fixed_size_binary")
    return any(getattr(pa.types, f"is_{check}")(data_type) for check in checks)


def _to_mask(array: pa.Array) -> np.ndarray:
    return array.fill_null(False).to_numpy(zero_copy_only=False)


def _has_markup(texts: pa.Array) -> bool:
    """Whether any cell could be padded, quoted or a list. Searching the bytes is many times quicker than the cells."""
    data = bytes(texts.buffers()[2] or b"")
    return any(mark.encode()[-1] in data for mark in SEPARATORS + PADDING + BRACKETS)


def _replace_missing_with_null(texts: pa.Array) -> pa.Array:
    short = texts.filter(pc.less_equal(pc.binary_length(texts), MAX_MISSING_LENGTH))  # which avoids hashing the rest
    return (
        pc.if_else(pc.is_in(texts, MISSING_MARKERS), None, texts)
        if pc.is_in(short, MISSING_MARKERS).true_count
        else texts
    )


def _are_numbers(texts: pa.Array) -> bool:
    def count(pattern: str) -> int:
        return pc.match_substring_regex(texts, pattern).true_count

    # Some of Criteo's hexadecimal ids look like numbers, and a column may have only those.
    hexadecimal = count("^[0-9a-f]{8}$") == len(texts) and count("[a-f]")
    return not hexadecimal and count(NUMBER) > 2 / 3 * len(texts)


def _decode_dictionary(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


class ColumnReader:
    """Reads a column chunk by chunk. Its first ids decide whether it holds numbers or text."""

    def __init__(self, name: str, separator: str | None, hash_ids: bool) -> None:
        self._name = name
        self._separator = separator
        self._hash_ids = hash_ids
        self._numeric: bool | None = None
        self._has_lists = False
        self._has_pairs = False
        self._chunk_location = ("", 0)
        self._lengths = np.empty(0, np.int64)

    def read(self, cells: pa.Array, file: str, rows_before: int) -> FeatureIds:
        self._chunk_location = (file, rows_before)
        cells = _decode_dictionary(cells)
        self._lengths = np.ones(len(cells), np.int64)
        missing = 0
        if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
            cells = self._try_parse_integers(cells) or self._split_lists(cells)
        if hasattr(cells.type, "value_type"):
            missing = cells.null_count
            self._lengths = pc.list_value_length(cells).fill_null(0).to_numpy().astype(np.int64)
            cells = _decode_dictionary(pc.list_flatten(cells))
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        if cells.null_count:
            missing += cells.null_count
            sample_indices = np.repeat(np.arange(len(self._lengths)), self._lengths)
            self._lengths = np.bincount(sample_indices[_to_mask(cells.is_valid())], minlength=len(self._lengths))
            cells = cells.drop_null()
        ids = self._convert_to_ids(cells) if len(cells) else np.empty(0, np.int64)
        return FeatureIds(ids, self._lengths, missing, self._hash_ids or self._numeric is False)

    def _raise_cell_error(self, values: pa.Array, is_invalid: np.ndarray, problem: str) -> NoReturn:
        index = int(is_invalid.argmax())
        file, rows_before = self._chunk_location
        row = rows_before + 1 + np.searchsorted(np.cumsum(self._lengths), index, "right")
        raise TrafficError(f"{file}, column {self._name!r}, data row {row}: {str(values[index])[:60]!r} {problem}.")

    def _try_parse_integers(self, cells: pa.Array) -> pa.Array | None:
        """Fast path for a numeric column whose cells need no trimming. None if it does not apply."""
        if not self._numeric or self._hash_ids or self._has_pairs:
            return None
        try:
            if self._separator:
                return pc.split_pattern(cells, self._separator).cast(pa.large_list(pa.int64()))
            return cells.cast(pa.int64())
        except pa.ArrowInvalid:
            return None

    def _split_lists(self, cells: pa.Array) -> pa.Array:
        """Cells of text as lists of trimmed ids, or left single if none holds more than one."""
        if not (self._separator or _has_markup(cells)):
            return _replace_missing_with_null(cells)
        cells = _replace_missing_with_null(pc.utf8_trim(cells, PADDING))
        unbracketed = pc.utf8_trim(cells, BRACKETS + PADDING)
        separator = self._separator or self._find_separator(cells, unbracketed)
        if not separator and unbracketed.equals(cells):
            return cells
        lists = (
            pc.utf8_split_whitespace(unbracketed)
            if separator == " "
            else pc.split_pattern(unbracketed, separator or SINGLE_ID)
        )
        items = pc.utf8_trim(lists.values, PADDING)
        # "[]" and "1|2|" leave blank items, which are neither ids nor missing values.
        is_nonempty = _to_mask(pc.not_equal(items, ""))
        offsets = np.concatenate([[0], np.cumsum(is_nonempty)])[lists.offsets.to_numpy()]
        items = _replace_missing_with_null(items).filter(pa.array(is_nonempty))
        return pa.LargeListArray.from_arrays(offsets, items, mask=cells.is_null())

    def _find_separator(self, cells: pa.Array, unbracketed: pa.Array) -> str:
        """The separator between a cell's ids, or "" if each cell is one id."""
        if not self._has_lists and pc.all(pc.match_substring_regex(cells[:TYPE_INFERENCE_IDS], GROUPED)).as_py():
            grouped = _to_mask(pc.match_substring_regex(cells[:TYPE_INFERENCE_IDS], r"\d\D"))
            if grouped.any():
                problem = "could be one number or a list. Save ids without digit grouping, or pass --separator"
                self._raise_cell_error(cells, grouped, problem)
        for mark in SEPARATORS + " ":
            marked = _to_mask(pc.match_substring(unbracketed, mark))
            if not marked.any():
                continue
            if mark in ",^ " and not self._has_lists:
                # These also occur inside names, so it takes brackets or nothing but numbers to make a list.
                is_unambiguous = _to_mask(pc.match_substring_regex(cells, r"^[\[({]|^[\d\s,^:.+-]*$"))
                if (marked & ~is_unambiguous).any():
                    problem = f"could be one id or a list. Pass --separator {mark!r} to split it, or --separator '|'"
                    self._raise_cell_error(cells, marked & ~is_unambiguous, problem + " to read it as one id")
            self._has_lists = True
            self._separator = mark
            return mark
        return ""

    def _convert_to_ids(self, values: pa.Array) -> np.ndarray:
        if pa.types.is_integer(values.type) or pa.types.is_boolean(values.type):
            return values.to_numpy(zero_copy_only=False).astype(np.int64, copy=False)
        if pa.types.is_floating(values.type):
            numbers = values.to_numpy()
            if (is_fractional := numbers != np.floor(numbers)).any():
                self._raise_cell_error(values, is_fractional, "is not an integer")
            if (rounded := np.abs(numbers) > MAX_EXACT_INTEGER[values.type.bit_width]).any():
                self._raise_cell_error(
                    values, rounded, "was saved as a float and has lost digits. Save ids as integers"
                )
            return numbers.astype(np.int64)
        if not _is_text(values.type):
            raise TrafficError(
                f"{self._chunk_location[0]}, column {self._name!r} holds {values.type}, not integers or text."
            )
        if self._numeric is None:
            self._numeric = "string" in str(values.type) and self._detect_numbers(values[:TYPE_INFERENCE_IDS])
        if self._has_pairs:
            values = pc.replace_substring_regex(values, SPARSE_PAIR, r"\1")
        if self._numeric and not self._hash_ids:
            return self._parse_integers(values)
        texts = values.cast(pa.large_binary())
        _, offsets, data = texts.buffers()
        offsets = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
        return hash_texts(np.frombuffer(data or b"", np.uint8), offsets)

    def _detect_numbers(self, texts: pa.Array) -> bool:
        """Whether the column's first ids are numbers. Refuses text that could be numbers in another notation."""
        if not self._hash_ids and self._separator != SINGLE_ID:
            self._has_pairs = self._detect_pairs(texts)
            if not (self._has_pairs or self._separator):
                self._reject_joined_numbers(texts)
        return self._has_pairs or _are_numbers(texts.unique())

    def _detect_pairs(self, texts: pa.Array) -> bool:
        is_pair = _to_mask(pc.match_substring_regex(texts, SPARSE_PAIR))
        if is_pair.mean() <= 2 / 3 or pc.all(pc.match_substring_regex(texts, CLOCK_TIME)).as_py():
            return False
        # An integer other than 1 after the colon could be the second part of a composite key.
        has_integer_value = is_pair & ~_to_mask(pc.match_substring_regex(texts, r":1$|[.eE]"))
        if has_integer_value.any() and not pc.match_substring(texts, ".").true_count:
            self._raise_cell_error(
                texts,
                has_integer_value,
                "could be index:value, a list or one id. Save only the index, pass --separator ':' to split it, "
                "or pass --hash to read it as one id",
            )
        return True

    def _reject_joined_numbers(self, texts: pa.Array) -> None:
        """Integers joined by an unknown separator could be a list if their count varies, unlike that of a date."""
        is_joined = _to_mask(pc.match_substring_regex(texts, r"^\d+([^\pL\d.]{1,2}\d+)+$"))
        if not is_joined.any() or not (is_joined | _to_mask(pc.ascii_is_decimal(texts))).all():
            return
        if len(pc.count_substring_regex(texts, r"\d+").unique()) > 1:
            separator = re.split(r"\d+", texts[int(is_joined.argmax())].as_py())[1]
            problem = (
                f"could be one id or a list. Pass --separator {separator!r} to split it, or --hash to read it as one id"
            )
            self._raise_cell_error(texts, is_joined, problem)

    def _parse_integers(self, texts: pa.Array) -> np.ndarray:
        try:
            return texts.cast(pa.int64()).to_numpy()
        except pa.ArrowInvalid:
            pass
        # pandas writes 12.0 once a column has a missing value, and hashes are often unsigned.
        digits = pc.replace_substring_regex(texts, r"^\+|\.00?$", "")
        if (is_invalid := ~_to_mask(pc.match_substring_regex(digits, r"^-?\d+$"))).any():
            if re.match(NUMBER, texts[int(is_invalid.argmax())].as_py()):
                self._raise_cell_error(texts, is_invalid, "is not an integer in decimal digits. Save ids as integers")
            self._raise_cell_error(
                texts, is_invalid, "is text in a column of numbers. Pass --hash to read every id as text"
            )
        sizes = pc.utf8_ltrim(digits, "-")
        try:
            magnitudes = sizes.cast(pa.uint64()).to_numpy().view(np.int64)
        except pa.ArrowInvalid:
            huge = np.array([len(size) > 20 or int(size) >= 2**64 for size in sizes.to_pylist()])
            self._raise_cell_error(texts, huge, "does not fit in 64 bits. Pass --hash to read every id as text")
        return np.where(_to_mask(pc.starts_with(digits, "-")), -magnitudes, magnitudes)
