"""Migrates the documents of earlier releases when they are read. No other planner module compares a file version."""

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..common.errors import InvalidInputError
from ..common.records import Integer

_VERSION = TypeAdapter(Integer)  # YAML gives scalars as text.
_NO_ROW_EXCHANGE_NOTE = (
    "No row exchange: a table list of version 1 may be for TorchRec's sharders, which lack it. "
    'For default_sharders(), set its "version" to 2.'
)


@dataclass(frozen=True)
class WriterCapabilities:
    """What the release that wrote a file supported. The defaults describe this release."""

    supports_row_exchange: bool = True
    records_training_settings: bool = True  # frozen tables and the sharder, which decide a layout's training changes
    counts_current_buffers: bool = True  # False if its planner estimated the buffers differently
    notes: tuple[str, ...] = ()  # for the report


def _get_version(document: dict[str, Any]) -> int | None:
    """None if the version is absent or malformed; the schema reports the latter."""
    try:
        return _VERSION.validate_python(document.get("version"))
    except ValidationError:
        return None


def require_format(document: object, format_name: str, max_version: int) -> None:
    actual = document.get("format") if isinstance(document, dict) else None
    if not isinstance(document, dict) or actual != format_name:
        cause = (
            f'its "format" is {actual!r:.40}, not {format_name!r}' if actual else f'it lacks "format": "{format_name}"'
        )
        raise InvalidInputError(f"it is some other kind of file: {cause}")
    if (version := _get_version(document) or 0) > max_version:
        raise InvalidInputError(
            f"its format has version {version}, and this release reads up to {max_version}. Upgrade Shardwright."
        )


def _migrate_table_entries(table_list: object) -> None:
    """Version 1 marked the tables of TorchRec's sharders with `may_lose_optimizer`."""
    entries = table_list.get("tables") if isinstance(table_list, dict) else None
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict) and entry.pop("may_lose_optimizer", None) in (True, "true"):
            entry.setdefault("sharder", "torchrec")


def migrate_table_list(document: dict[str, Any]) -> WriterCapabilities:
    """Update `document` in place to the current schema."""
    _migrate_table_entries(document)
    if _get_version(document) == 1:
        return WriterCapabilities(supports_row_exchange=False, notes=(_NO_ROW_EXCHANGE_NOTE,))
    return WriterCapabilities()


def migrate_plan(document: dict[str, Any]) -> WriterCapabilities:
    """Update `document` in place to the current schema."""
    _migrate_table_entries(document.get("model"))
    version = _get_version(document)
    return WriterCapabilities(
        supports_row_exchange=version != 1,
        records_training_settings=version != 1,
        counts_current_buffers=version not in (1, 2),
    )
