"""The tables to profile, and the representation of their ids."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from .errors import TrafficError, format_quoted_names

OPEN_ENDED_ROWS = 2**36  # the id range assumed for a ZCH table's raw ids


class FeatureIds(NamedTuple):
    """One feature in a run of samples: `lengths[i]` of the `ids` belong to sample i."""

    ids: np.ndarray
    lengths: np.ndarray
    missing: int = 0
    hashed: bool = False  # the ids are keys to hash into the table, not row numbers
    wrapped: bool = False  # they are taken modulo the table's row count


@dataclass(frozen=True)
class ProfiledTable:
    """The properties of a table that the profiler uses."""

    name: str
    rows: int
    features: tuple[str, ...]
    zch_admission: float | None = None
    eviction_interval: int = 1
    preprocess: Callable[[np.ndarray], np.ndarray] | None = None

    def with_zch(self, policy: str, eviction_interval: int) -> Self:
        return replace(
            self, zch_admission=get_zch_admission_rate(policy, eviction_interval), eviction_interval=eviction_interval
        )

    @property
    def id_range(self) -> int:
        return self.rows if self.zch_admission is None else max(self.rows, OPEN_ENDED_ROWS)

    def map_ids(self, bags: FeatureIds) -> tuple[np.ndarray, int]:
        """The ids as the table sees them, and how many were out of range."""
        if self.zch_admission is not None:
            return self.preprocess(bags.ids) if self.preprocess else bags.ids, 0
        if bags.hashed:
            from .hashing import hash_ids  # which loads numba

            return (hash_ids(bags.ids) % np.uint64(self.rows)).view(np.int64), 0
        if bags.wrapped:
            return bags.ids % self.rows, 0
        # FBGEMM's default bounds check maps these ids to row 0.
        outside = (bags.ids < 0) | (bags.ids >= self.rows)
        count = int(np.count_nonzero(outside))
        return np.where(outside, 0, bags.ids) if count else bags.ids, count


def get_zch_admission_rate(policy: str, eviction_interval: int) -> float:
    """The share of new ids that a full ZCH table gives a slot before their first lookup."""
    return 0.0 if policy == "lfu" else 1 / eviction_interval


def list_feature_names(tables: Sequence[ProfiledTable]) -> Collection[str]:
    return dict.fromkeys(feature for table in tables for feature in table.features)


def select_present_tables(
    tables: Sequence[ProfiledTable], present: Collection[str], source: str, hint: str = ""
) -> list[ProfiledTable]:
    """The tables whose features are `present`. One with only some of them would get a wrong curve."""
    present_tables = [table for table in tables if any(feature in present for feature in table.features)]
    if not present_tables:
        feature_names = list_feature_names(tables)
        cause = (
            f"Nothing in {source} matches a feature. It has: {format_quoted_names(present)}. The features are: "
            f"{format_quoted_names(feature_names)}."
        )
        raise TrafficError(f"{cause} {hint}".strip())
    for table in present_tables:
        if missing_features := [feature for feature in table.features if feature not in present]:
            raise TrafficError(
                f"Table {table.name!r} also reads {format_quoted_names(missing_features)}, "
                f"which {source} does not have."
            )
    return present_tables
