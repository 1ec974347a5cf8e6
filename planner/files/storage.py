"""Reads files within a size limit, and replaces them atomically."""

import glob
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from ..common.errors import InvalidInputError
from ..common.formatting import escape_controls, format_bytes

MAX_FILE_BYTES = 2**28  # the plan for 10,000 tables with measured miss curves takes about 20 MB
_STALE_FILE_SECONDS = 120

AnyPath = str | os.PathLike[str]


@contextmanager
def add_error_context(context: object) -> Iterator[None]:
    """Prefix the message of an input error with `context`."""
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"{escape_controls(str(context))}: {error}") from None


def read_text(path: AnyPath) -> str:
    try:
        with open(path, "rb") as file:
            # A pipe has no size, so the read is limited too.
            if (
                os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
                or len(data := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES
            ):
                raise InvalidInputError(f"it is larger than the limit of {format_bytes(MAX_FILE_BYTES)}")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise InvalidInputError(f"it cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(f'line {line} is not UTF-8 text. Save it as UTF-8 (in Excel, "CSV UTF-8").') from None


def reject_duplicate_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise InvalidInputError(
            f"the key {key!r} is given twice, as {' and '.join(f'{v!r:.40}' for k, v in pairs if k == key)}"
        )
    return mapping


def parse_json(text: str) -> Any:
    if not text.strip():
        raise InvalidInputError("it is empty")
    try:
        return json.loads(text, object_pairs_hook=reject_duplicate_keys)
    except json.JSONDecodeError as error:
        rest = text[error.pos :].strip()
        if error.msg.startswith("Unterminated") or (len(rest) < 6 and not rest.endswith(("}", "]"))):
            raise InvalidInputError(f"it is truncated: its JSON breaks off at line {error.lineno}") from None
        raise InvalidInputError(
            f"line {error.lineno}, column {error.colno} is not JSON: {error.msg}, at {rest[:30]!r}"
        ) from None
    except (RecursionError, ValueError) as error:
        raise InvalidInputError(f"its JSON cannot be read: {error}") from None


def format_json(value: object, indent: str = "") -> str:
    """One line per table, so that people can read it and `git diff` can compare it."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = (f"{inner}{_dumps(key)}: {format_json(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}" + ("" if indent else "\n")
    if isinstance(value, list | tuple) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _dumps(item) for item in value) + f"\n{indent}]"
    return _dumps(value)


_dumps = json.JSONEncoder(ensure_ascii=False).encode


def _create_temporary_path(target: Path) -> Path:
    """Also removes stale temporary files of `target`. A recent one may belong to a concurrent writer."""
    prefix = f".{target.name[:50]}."
    for stale_path in target.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 32}.tmp"):
        with suppress(OSError):
            if time.time() - stale_path.stat().st_mtime > _STALE_FILE_SECONDS:
                stale_path.unlink()
    return target.with_name(f"{prefix}{uuid4().hex}.tmp")


def write_files(contents: Mapping[AnyPath, str]) -> None:
    """Write and fsync every file before replacing any."""
    staged: dict[Path, Path] = {}
    try:
        for path, text in contents.items():
            if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device, which must stay one
                Path(path).write_text(text, encoding="utf-8")
                continue
            target = Path(path).resolve()
            temporary_path = staged[target] = _create_temporary_path(target)
            with open(temporary_path, "x", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary_path)
        for path, temporary_path in staged.items():
            temporary_path.replace(path)
    except OSError as error:
        raise InvalidInputError(f"{escape_controls(str(path))} cannot be written: {error.strerror}") from None
    finally:
        for temporary_path in filter(Path.exists, staged.values()):
            temporary_path.unlink()
