"""Parses a spreadsheet's CSV into a table list document."""

import csv
import difflib
import io
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from ..common.errors import InvalidInputError
from ..common.formatting import format_truncated_list
from ..inputs.problem import MAX_TABLES
from .schema import FusedParams, TableEntry, expand_zch_shorthand

_REQUIRED = ("name", "rows", "dim")
_HEADER_SEARCH_ROWS = 100  # rows
_ALIASES = {
    **dict.fromkeys(("table", "table_name"), "name"),
    **dict.fromkeys(("num_embeddings", "num_rows"), "rows"),
    **dict.fromkeys(("embedding_dim", "dimension"), "dim"),
    **dict.fromkeys(("pooling_factor", "pooling_factors"), "pooling"),
    **dict.fromkeys(("cache_load_factor", "load_factor"), "load_factor"),
    "data_type": "dtype",
    "is_weighted": "weighted",
    "sharding": "sharding_types",
    "kernel": "compute_kernels",
    "ranks": "pin",
    "zch_policy": "zch",
}
_NESTED = {"fused_params", "miss_curve", "offers", "multipass_prefetch_config", "moment_bytes"}
_COLUMNS = {*TableEntry.model_fields, *FusedParams.model_fields, "eviction_interval", "together", "apart"} - _NESTED
_SPELLINGS = {name.replace("_", ""): _ALIASES.get(name, name) for name in (*sorted(_COLUMNS), *_ALIASES)}
_INTEGER_COLUMNS = {"rows", "dim", "batch_sizes", "buckets", "min_partition", "eviction_interval", "cache_sets"}
_FLOAT_COLUMNS = {"pooling", "num_poolings", "load_factor", "learning_rate", "cache_reserved_memory", "wire_bytes"}
_PER_FEATURE = {"pooling", "num_poolings", "batch_sizes"}
_WORD_LISTS = {"feature_names", "sharding_types", "compute_kernels", "pin", "together", "apart"}
# By decimal mark. Digits may be grouped by the other mark, a space or an apostrophe, in threes or in lakhs.
_NUMBERS = {
    mark: re.compile(
        rf"([+-]?)([0-9]*|[1-9][0-9]{{0,2}}(?:[{other}\s'\u2019_][0-9]{{2,3}})*[{other}\s'\u2019_][0-9]{{3}})"
        rf"(?:[{mark}]([0-9]*))?([eE][+-]?[0-9]{{1,3}})?\s*(%?)"
    )
    for mark, other in (".,", ",.")
}


class Spreadsheet(NamedTuple):
    document: dict[str, Any]
    row_numbers: list[int]  # of each table
    notes: tuple[str, ...]


def parse_spreadsheet(text: str) -> Spreadsheet:
    delimiter, header_row, headings = _find_header(text)
    columns = _resolve_columns(headings)
    records: list[tuple[int, dict[str, str]]] = []
    for number, cells in islice(_iter_rows(text, delimiter), header_row, None):
        if not any(cells) or cells == headings or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        _reject_enclosed_rows(cells, delimiter, number)
        if len(records) == MAX_TABLES:
            raise InvalidInputError(f"it lists more than the limit of {MAX_TABLES:,} tables")
        # A first column of row numbers, as pandas writes, has no heading either.
        if stray := [
            cell for index, cell in enumerate(cells) if index and cell and not any(headings[index : index + 1])
        ]:
            raise InvalidInputError(
                f"row {number} has the value {stray[-1]!r:.40} under no heading. "
                f"Is there an unquoted {delimiter!r} in a cell?"
            )
        records.append((number, {column: cell for column, cell in zip(columns, cells) if column and cell}))

    numbers = _NumberParser(records, delimiter)
    records = _drop_total_row(records, numbers)
    groups: dict[str, dict[str, list[str]]] = {"together": {}, "apart": {}}
    tables = []
    for number, record in records:
        entry = {column: _parse_cell(column, cell, numbers, number) for column, cell in record.items()}
        for rule, members in groups.items():
            for label in entry.pop(rule, ()):
                members.setdefault(label, []).append(entry.get("name", "?"))
        if interval := entry.pop("eviction_interval", None):
            entry["zch"] = _with_interval(entry.get("zch"), interval, number)
        entry["fused_params"] = {key: entry.pop(key) for key in list(entry) if key in FusedParams.model_fields}
        tables.append(entry)
    ignored = [heading for heading, column in zip(headings, columns) if heading and not column]
    return Spreadsheet(
        {"tables": tables, **{rule: list(members.values()) for rule, members in groups.items()}},
        [number for number, _ in records],
        (
            (f"These columns of the table list mean nothing to the planner: {format_truncated_list(ignored)}.",)
            if ignored
            else ()
        ),
    )


def _iter_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for number, cells in enumerate(reader, 1):
            yield number, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InvalidInputError(f"line {reader.line_num} is not CSV: {error}") from None


def _reject_enclosed_rows(cells: list[str], delimiter: str, row_number: int) -> None:
    """A stray quote makes the following rows part of one cell, which in an ignored column would drop their tables."""
    for cell in cells:
        lines = cell.splitlines()[1:]
        if any(_matches_table_row(line, delimiter) for line in lines):
            raise InvalidInputError(f"row {row_number} opens a quote that encloses the following rows: {cell!r:.60}")


def _matches_table_row(line: str, delimiter: str) -> bool:
    """Whether `line` has a name and two integers, as a table's name, rows and dim."""
    cells = [cell.strip() for cell in line.split(delimiter)]
    return len(cells) >= len(_REQUIRED) and sum(bool(re.fullmatch(r"\d[\d.eE+_ ]*", cell)) for cell in cells) >= 2


def _resolve_column(heading: str) -> str | None:
    return _SPELLINGS.get(_normalize_heading(heading)) or _SPELLINGS.get(_normalize_heading(heading) + "s")


def _normalize_heading(heading: str) -> str:
    """Lowercase letters and digits only, without a unit in parentheses."""
    return re.sub(r"\([^()]*\)|[\W_]", "", heading.lower()).removeprefix("fusedparams")


def _find_header(text: str) -> tuple[str, int, list[str]]:
    """The first row that names the required columns, under whichever delimiter makes it do so."""
    rows = [
        (
            len(missing := [name for name in _REQUIRED if name not in map(_resolve_column, cells)]),
            number,
            candidate,
            cells,
            missing,
        )
        for candidate in ",;\t|"
        for number, cells in islice(_iter_rows(text[: 2**16], candidate), _HEADER_SEARCH_ROWS)
    ]
    if not rows:
        raise InvalidInputError("it is empty")
    _, number, delimiter, cells, missing = min(rows)
    if missing == list(_REQUIRED):
        raise InvalidInputError(
            f"none of its first {_HEADER_SEARCH_ROWS} rows is a header such as name,rows,dim,pooling"
        )
    if missing:
        raise InvalidInputError(
            f"the header in row {number} lacks {' and '.join(missing)}; it has {format_truncated_list(cells, 12)}"
        )
    return delimiter, number, cells


def _resolve_columns(headings: list[str]) -> list[str | None]:
    columns = [_resolve_column(heading) for heading in headings]
    for heading, column in zip(headings, columns):
        if column and columns.count(column) > 1:
            raise InvalidInputError(f"the header has {columns.count(column)} columns for {column}")
        if column in _INTEGER_COLUMNS and re.search(r"\(.*(\b[kmb]\b|mn|bn|thousand|illion|000).*\)", heading.lower()):
            raise InvalidInputError(f"the column {heading!r} has a unit; give unscaled counts")
        alike = [
            spelling for spelling in _SPELLINGS if spelling[0] == _normalize_heading(heading)[:1]
        ]  # "owner" is no "tower"
        near = [] if column else difflib.get_close_matches(_normalize_heading(heading), alike, n=1, cutoff=0.8)
        if near and _SPELLINGS[near[0]] not in columns:
            raise InvalidInputError(f"the column {heading!r} is unknown. Did you mean {_SPELLINGS[near[0]]!r}?")
    return columns


def _split_items(column: str, cell: str) -> list[str]:
    if column not in _PER_FEATURE:
        return [cell]
    bracketed = cell.startswith("[") and cell.endswith("]")
    return [
        item.strip() for item in re.split(r"[|;]|,\s" + ("|," if bracketed else ""), cell[1:-1] if bracketed else cell)
    ]


def _parse_number_candidates(column: str, item: str) -> dict[str, Decimal]:
    """The value of `item` under each decimal mark for which it is valid."""
    values_by_mark = {}
    for mark, pattern in _NUMBERS.items():
        match = pattern.fullmatch(item)
        if match and (match[2] or match[3]):
            sign, integer_part, fraction, exponent, percent = match.groups("")
            value = Decimal(f"{sign}0{re.sub('[^0-9]', '', integer_part)}.{fraction}{exponent}") / (
                100 if percent else 1
            )
            if column not in _INTEGER_COLUMNS or value == value.to_integral_value():
                values_by_mark[mark] = value
    return values_by_mark


class _NumberParser:
    """1.234 and 1,234 are read by the decimal mark that the file's other numbers show."""

    def __init__(self, records: list[tuple[int, dict[str, str]]], delimiter: str) -> None:
        self._candidates = {
            (column, item): _parse_number_candidates(column, item)
            for column, cell in {pair for _, record in records for pair in record.items()}
            if column in _INTEGER_COLUMNS or column in _FLOAT_COLUMNS
            for item in _split_items(column, cell)
        }
        shown = {next(iter(candidates)) for candidates in self._candidates.values() if len(candidates) == 1}
        self._marks = shown or ({"."} if delimiter == "," else set())

    def read(self, column: str, item: str, row: int) -> int | float | str:
        candidates = self._candidates[column, item]
        if len(set(candidates.values())) > 1:
            if len(self._marks) != 1:
                either = " or ".join(f"{value.normalize():f}" for value in sorted(candidates.values()))
                raise InvalidInputError(
                    f"row {row}, {column}: {item!r} could be {either}, as the file shows no one decimal mark. "
                    "Leave out the thousands separator, or add a decimal place."
                )
            candidates = {mark: candidates[mark] for mark in self._marks}
        for value in candidates.values():
            return int(value) if column in _INTEGER_COLUMNS else float(value)
        return item  # for the schema to refuse


def _drop_total_row(
    records: list[tuple[int, dict[str, str]]], numbers: _NumberParser
) -> list[tuple[int, dict[str, str]]]:
    """Drop the last row if it is labelled as a total and its `rows` is the sum of the others."""
    if not (records and re.match(r"(grand )?(totals?|sum)\b", records[-1][1].get("name", "total").lower())):
        return records
    *row_counts, last = (
        numbers.read("rows", record["rows"], row) if "rows" in record else "" for row, record in records
    )
    return (
        records[:-1] if row_counts and last == sum(count for count in row_counts if isinstance(count, int)) else records
    )


def _parse_cell(column: str, cell: str, numbers: _NumberParser, row: int) -> Any:
    if column in _INTEGER_COLUMNS or column in _FLOAT_COLUMNS:
        values = [numbers.read(column, item, row) for item in _split_items(column, cell)]
        return values if len(values) > 1 else values[0]
    if column in _WORD_LISTS:
        words = re.split(r"[|;,\s]+" if column == "pin" else "[|;,]", cell.strip("[]"))
        return [word for word in (item.strip(" '\"") for item in words) if word]
    return cell


def _with_interval(zch: str | None, interval: object, row: int) -> dict[str, Any] | None:
    policy = expand_zch_shorthand(zch or "no")
    if policy is None and zch is None:
        raise InvalidInputError(f"row {row} has an eviction_interval but no zch")
    return policy if policy is None else policy | {"eviction_interval": interval}
