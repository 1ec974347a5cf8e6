"""Matches a log's columns to features."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from .errors import TrafficError, format_quoted_names
from .tables import ProfiledTable, list_feature_names, select_present_tables

CHUNK_IDS = 2**21
MAX_COLUMNS = 100_000
SINGLE_ID = "\0"  # the separator of a column with one id per cell, since no text contains it
_RECBOLE_TYPE = re.compile(r":(token|float)(_seq)?$")
_NUMBERED = re.compile(r"(.*?)(\d{1,9})\.\.(\d{1,9})")


class LogChunk(NamedTuple):
    """Consecutive rows of a log file."""

    cells: dict[str, pa.Array]  # by feature
    fraction_read: float
    separators: dict[str, str] = {}  # noqa: RUF012  between a cell's ids, where the header states it
    wrapped: bool = False  # training takes these ids modulo their table's row count


def parse_column_names(text: str) -> tuple[str, ...]:
    """The names in `--columns`, where `cat_0..2` stands for `cat_0,cat_1,cat_2`."""
    names: list[str] = []
    for name in map(str.strip, text.split(",")):
        if not (numbered := _NUMBERED.fullmatch(name)):
            names.append(name)
            continue
        stem, first, last = numbered.groups()
        numbers = range(int(first), int(last) + 1)
        if not 0 < len(numbers) <= MAX_COLUMNS:
            raise TrafficError(f"--columns: {name!r} must count upwards, over at most {MAX_COLUMNS:,} columns.")
        names += [stem + str(number).zfill(len(first)) for number in numbers]
    return tuple(names)


def get_declared_separator(column: str) -> str | None:
    """RecBole's `name:token_seq` has spaces between its ids. Its `name:token` is one id, and is never split."""
    typed = _RECBOLE_TYPE.search(column.strip())
    return None if typed is None else " " if typed[2] else SINGLE_ID


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", _RECBOLE_TYPE.sub("", unicodedata.normalize("NFKC", name).strip().casefold()))


def find_column_indices(columns: Sequence[str], features: Collection[str]) -> dict[str, list[int]]:
    """Each feature's columns: those of exactly its name, or else those that differ only in case, spacing and type."""
    exact: dict[str, list[int]] = {}
    normalized: dict[str, list[int]] = {}
    for index, column in enumerate(columns):
        (
            exact.setdefault(column, []) if column in features else normalized.setdefault(_normalize_name(column), [])
        ).append(index)
    return {
        feature: indices
        for feature in features
        if (indices := exact.get(feature) or normalized.get(_normalize_name(feature)))
    }


def match_columns(
    columns: Sequence[str], tables: Sequence[ProfiledTable], path: Path, hint: str = ""
) -> dict[str, int]:
    """Map each feature to its column index. `hint` is appended to the error if no column matches."""
    indices = find_column_indices(columns, list_feature_names(tables))
    select_present_tables(tables, indices or dict.fromkeys(columns), str(path), hint)
    if repeated := [feature for feature, candidates in indices.items() if len(candidates) > 1]:
        raise TrafficError(f"{path} has more than one column for {format_quoted_names(repeated)}.")
    return {feature: candidates[0] for feature, candidates in indices.items()}
