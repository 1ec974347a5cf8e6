"""Traffic for table lists: which columns to profile, and what a profile changes in the tables."""

from collections.abc import Sequence
from dataclasses import replace

from ..common.errors import InvalidInputError
from ..files.schema import TableEntry
from ..inputs.tables import Feature, Table
from .profile import CacheCurve, TrafficProfile
from .tables import ProfiledTable


def create_profiled_tables(entries: Sequence[TableEntry]) -> list[ProfiledTable]:
    tables_by_name: dict[str, ProfiledTable] = {}
    for entry in entries:
        features = entry.feature_names or (entry.name,)
        if entry.pooling and len(entry.pooling) != len(features):
            count = len(entry.pooling)
            raise InvalidInputError(
                f"Table {entry.name!r} has {count} pooling factors, so it needs {count} feature_names"
            )
        table = ProfiledTable(entry.name, entry.rows, features)
        if entry.zch:
            table = table.with_zch(entry.zch.policy, entry.zch.eviction_interval)
        if tables_by_name.setdefault(entry.name, table) != table:
            raise InvalidInputError(f"Two different tables are named {entry.name!r}, and a profile needs unique names")
    return list(tables_by_name.values())


def apply_traffic_profile(
    tables: Sequence[Table], profile: TrafficProfile, global_batch_size: int
) -> tuple[Table, ...]:
    """Measured pooling factors and curves replace the list's."""
    if not any(table.name in profile.tables for table in tables):
        raise InvalidInputError("it describes none of the tables in the list")
    return tuple(_apply_table_traffic(table, profile, global_batch_size) for table in tables)


def _apply_table_traffic(table: Table, profile: TrafficProfile, global_batch_size: int) -> Table:
    if (traffic := profile.tables.get(table.name)) is None:
        return table
    curve = CacheCurve(traffic, global_batch_size).adapt_to_table(table)
    features = tuple(Feature(pooling) for pooling in traffic.pooling_factors.values())
    return replace(table, features=features, miss_curve=curve.miss_curve(table.load_factor))
