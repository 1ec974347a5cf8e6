"""Reads a table list from JSON, YAML or CSV."""

import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.errors import InvalidInputError
from ..common.formatting import format_truncated_list
from ..common.records import Location, format_location
from ..inputs.problem import MAX_TABLES
from ..inputs.tables import Table
from .entries import get_collection_name, to_table
from .migrations import WriterCapabilities, migrate_table_list, require_format
from .schema import FORMAT, VERSION, FusedParams, TableEntry, TableList
from .spreadsheet import parse_spreadsheet
from .storage import AnyPath, add_error_context, parse_json, read_text

_ROWS_KEY = re.compile(r"""rows["']?\s*:""")


@dataclass(frozen=True)
class StoredTableList:
    content: TableList
    origin: str = "The table list"
    notes: tuple[str, ...] = ()  # for the report
    writer: WriterCapabilities = WriterCapabilities()

    def resolve_fused_params(self, overrides: FusedParams) -> dict[tuple[str, str], FusedParams]:
        """By collection and name. As in TorchRec, a table's parameters override its sharder's."""
        shared = self.content.fused_params.with_overrides(overrides)
        return {_get_table_key(entry): shared.with_overrides(entry.fused_params) for entry in self.content.tables}

    def build_tables(self, overrides: FusedParams) -> tuple[Table, ...]:
        """The tables grouped by collection, in the order in which a model lists them."""
        params = self.resolve_fused_params(overrides)
        collections: dict[str, list[Table]] = {}
        with add_error_context(self.origin):
            for entry in self.content.tables:
                entry = entry.model_copy(update={"inference": True}) if self.content.inference else entry
                table = to_table(entry, params[_get_table_key(entry)], exchanges_rows=self.writer.supports_row_exchange)
                collections.setdefault(table.collection, []).append(table)
        return tuple(table for members in collections.values() for table in members)


def _get_table_key(entry: TableEntry) -> tuple[str, str]:
    return get_collection_name(entry), entry.name


def read_table_list(path: AnyPath) -> StoredTableList:
    suffix = Path(path).suffix.lower()
    with add_error_context(path):
        if suffix in (".csv", ".tsv", ".txt"):
            sheet = parse_spreadsheet(read_text(path))
            content = _validate_table_list(sheet.document, lambda index: f"row {sheet.row_numbers[index]}")
            return StoredTableList(content, str(path), sheet.notes)
        if suffix not in (".json", ".yaml", ".yml"):
            if "=" in Path(path).name:
                raise InvalidInputError("the table list comes first, before the settings")
            raise InvalidInputError("a table list's name ends in .json, .yaml or .csv. Save a spreadsheet as CSV.")
        text = read_text(path)
        if text.count("rows") > MAX_TABLES and len(_ROWS_KEY.findall(text)) > MAX_TABLES:  # before the slow parse
            raise InvalidInputError(f"it lists more than the limit of {MAX_TABLES:,} tables")
        if suffix == ".json":
            document = parse_json(text)
        else:
            from .yaml_data import parse_yaml

            document = parse_yaml(text)
        if document is None:
            raise InvalidInputError("it is empty")
        document = {"tables": document} if isinstance(document, list) else document
        if isinstance(document, dict):
            require_format({"format": FORMAT} | document, FORMAT, VERSION)
        _require_table_list(document)
        writer = migrate_table_list(document)
        content = _validate_table_list(document, lambda index: f"tables[{index}]")
        return StoredTableList(content, str(path), writer.notes, writer)


def _require_table_list(document: object) -> None:
    """Refuse another tool's file with a description of the format, rather than with an error for each key."""
    if not isinstance(document, dict):
        cause = f"it holds only the value {document!r:.40}"
    elif not isinstance(tables := document.get("tables"), list):
        cause = f'it has no list under "tables". Its keys are: {format_truncated_list(document, 8) or "none"}'
    elif tables and not any(isinstance(entry, dict) and entry.keys() & {"rows", "dim"} for entry in tables):
        cause = f'no entry has "rows" or "dim". The first is {reprlib.repr(tables[0])}'
    else:
        return
    raise InvalidInputError(
        f"it is not a table list: {cause}. A table list gives each table's name, rows and dim, as in "
        '{"tables": [{"name": "item", "rows": 1000000, "dim": 64}]}.'
    )


def _validate_table_list(document: Any, describe_index: Callable[[int], str]) -> TableList:
    def format_entry_location(location: Location) -> str:
        if len(location) < 2 or location[0] != "tables":
            return format_location(location)
        index = int(location[1])
        entry = document["tables"][index]
        name = f" ({entry['name']!r:.60})" if isinstance(entry, dict) and isinstance(entry.get("name"), str) else ""
        return ", ".join(filter(None, (describe_index(index) + name, format_location(location[2:]))))

    content = TableList.parse(document, format_entry_location)
    if not content.tables:
        raise InvalidInputError("it lists no table")
    if content.batch_size and content.batch_size_global:
        raise InvalidInputError("it gives both batch_size and batch_size_global; keep one")
    seen: dict[str, dict[str | None, int]] = {}
    for index, entry in enumerate(content.tables):
        index_by_collection = seen.setdefault(entry.name, {})
        # A name may come again only in another collection that is spelled out, as in a model.
        if index_by_collection and (entry.collection is None or index_by_collection.keys() & {None, entry.collection}):
            first = index_by_collection.get(entry.collection, next(iter(index_by_collection.values())))
            raise InvalidInputError(
                f"the name {entry.name!r} is a duplicate: {describe_index(first)} and {describe_index(index)} have it"
            )
        index_by_collection[entry.collection] = index
    return content
