"""Selects the log files in a directory, so that each sample is read once."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from .errors import TrafficError
from .text_logs import COMPRESSIONS

_COMPRESSION = "|".join(map(re.escape, COMPRESSIONS))
# pandas and Spark append Parquet's internal codec to the file name.
_PARQUET = r"\.(?:parquet|parq|pq)(?:\.(?:gzip|snappy|zstd|brotli))?"
# A data set's directory also holds labels, dense features and notes, so only these names count as logs.
_TABULAR_NAME = re.compile(r".*\.(parquet|parq|pq|csv|tsv)(\..+)?")
_READABLE_NAME = re.compile(rf"(.*?)(?:{_PARQUET}|\.[ct]sv)(\.[\d_-]+)?(?:{_COMPRESSION})?")
_PUBLISHED_NAMES = (r"day_\d+(\.gz)?", r".*sparse.*\.npy", r".*\.npz", r".*\.inter")
_IGNORED_PREFIXES = (".", "_", "~$")
# Backups, incomplete writes and checksums.
_IGNORED_NAME = re.compile(
    r".*\.(bak|backup|old|orig|save|swp|tmp|temp|part|partial|crdownload|inprogress|_copying_|lock|crc|md5|sha\d*)"
    rf"(\.\w+)?({_COMPRESSION})?|.*~"
)
_COPY_MARKER = re.compile(r"([ _-]+(copy|backup|bak|old)( ?\d+)?| ?\((\d+|copy)\))+$|^copy of ")


def is_parquet(path: Path) -> bool:
    return re.fullmatch(rf".*{_PARQUET}", path.name.lower()) is not None


def _list_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    """List files recursively, through symbolic links, without hidden, temporary and backup entries."""
    ancestors |= {directory.resolve()}
    files = []
    for path in directory.iterdir():
        if path.name.startswith(_IGNORED_PREFIXES) or _IGNORED_NAME.fullmatch(path.name.lower()):
            continue
        if not path.is_dir():
            files.append(path)
        elif path.resolve() not in ancestors:
            files += _list_files(path, ancestors)
    return files


def _create_duplicate_error(first: Path, second: Path) -> TrafficError:
    return TrafficError(f"{first} and {second} may hold the same samples. Name the files to read.")


def _validate_names(files: Sequence[Path]) -> None:
    """Refuse an unknown suffix, and two files whose paths differ only in format, compression or a copy marker."""
    originals: dict[tuple[str, ...], Path] = {}
    for file in files:
        if not (match := _READABLE_NAME.fullmatch(file.name.lower())):
            raise TrafficError(f"{file} has an unknown suffix, and may be a log or a copy. Name the files to read.")
        parts = (*map(str.lower, file.parent.parts), match[1], match[2] or "")
        key = tuple(_COPY_MARKER.sub("", part) for part in parts)
        if originals.setdefault(key, file) != file:
            raise _create_duplicate_error(originals[key], file)


def _select_logs(directory: Path) -> list[Path]:
    try:
        files = _list_files(directory)
    except OSError as error:
        raise TrafficError(f"{error.filename} could not be read: {error.strerror}") from error
    files.sort(key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))  # day_2 before day_10
    if tabular := [file for file in files if _TABULAR_NAME.fullmatch(file.name.lower())]:
        _validate_names(tabular)
        return tabular
    groups = [[file for file in files if re.fullmatch(pattern, file.name.lower())] for pattern in _PUBLISHED_NAMES]
    groups = list(filter(None, groups))
    if not groups:
        raise TrafficError(f"{directory} holds no Parquet, CSV, Criteo or RecBole files. Name its logs one by one.")
    if len(groups) > 1:
        raise _create_duplicate_error(groups[0][0], groups[1][0])
    names = set(groups[0])
    for file in groups[0]:
        if file.suffix == ".gz" and file.with_suffix("") in names:
            raise _create_duplicate_error(file.with_suffix(""), file)
    return groups[0]


def find_log_files(paths: Sequence[Path]) -> list[Path]:
    """Expand directories. A file that `paths` names itself is always read, as often as it is named."""
    files = []
    seen_paths = {os.path.realpath(path): path for path in paths}
    for path in paths:
        for file in _select_logs(path) if path.is_dir() else [path]:
            if not file.exists():
                raise TrafficError(f"{file} does not exist.")
            if file is not path and (first := seen_paths.setdefault(os.path.realpath(file), file)) is not file:
                raise _create_duplicate_error(first, file)
            files.append(file)
    return files
