"""Which of a rank's shards share a TBE."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from ..inputs.tables import Table
from ..schemes.scheme import Placement


def get_tbe_key(table: Table, placement: Placement, width: int) -> Hashable:
    """Shards of `width` columns with equal keys on one rank share a TBE, and its cache."""
    settings = replace(table.settings, cache_load_factor=None)
    kernel = placement.kernel
    common = table.collection, table.embedding_tower, table.dtype, table.is_trained, placement.cache
    if table.support.capabilities.uses_runtime and kernel.dense:
        return *common, kernel, width
    if table.support.capabilities.uses_runtime:
        # The requesting rank applies the output settings, so they do not reach the TBE.
        return *common, replace(settings, gradient_clipping=False, output_dtype="fp32", output_group=""), kernel, width
    # As in TorchRec's `group_tables`, which separates only prefetched caches by kernel and width.
    prefetched_width = width if kernel.caches and settings.prefetch_pipeline else None
    return *common, settings, placement.scheme, table.pooling_mode, prefetched_width


def allocate_rows(tables: Sequence[Table], placements: Sequence[Placement]) -> list[Placement]:
    """The placements with the rows that each rank allocates. A stack of empty shards still has one row."""
    allocated = [placement.as_allocated(table) for table, placement in zip(tables, placements)]
    pairs = [
        (index, table, placement)
        for index, (table, placement) in enumerate(zip(tables, allocated))
        if table.support.capabilities.uses_runtime
    ]
    if not any(placement.has_empty_shards(table) for _, table, placement in pairs):
        return allocated
    keys = [get_tbe_key(table, placement, placement.widths[0]) for _, table, placement in pairs]
    has_rows: dict[Hashable, set[int]] = {key: set() for key in keys}
    for key, (_, _, placement) in zip(keys, pairs):
        has_rows[key].update(*(range(start, stop) for start, stop, rows, _ in placement.iter_runs() if rows))
    for key, (index, table, placement) in zip(keys, pairs):
        if not placement.has_empty_shards(table):
            continue
        row_counts = tuple(
            rows or int(rank not in has_rows[key]) for rank, rows in zip(placement.ranks, placement.row_counts)
        )
        has_rows[key].update(placement.ranks)
        allocated[index] = replace(placement, row_counts=row_counts)
    return allocated


def count_tbes(tables: Sequence[Table], placements: Sequence[Placement], world_size: int) -> np.ndarray:
    """The number of TBEs on each rank."""
    ranges: dict[Hashable, set[tuple[int, int]]] = {}
    for table, placement in zip(tables, placements):
        for start, stop, _, width in placement.iter_runs():
            ranges.setdefault(get_tbe_key(table, placement, width), set()).add((start, stop))
    counts = np.zeros(world_size, int)
    for rank_ranges in ranges.values():
        has_tbe = np.zeros(world_size, bool)
        for start, stop in rank_ranges:
            has_tbe[start:stop] = True
        counts += has_tbe
    return counts
