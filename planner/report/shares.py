"""Divides a table's memory among the ranks that hold it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ..costs.evaluation import USES
from ..inputs.cluster import HBM, HOST
from ..inputs.tables import Table
from ..schemes.scheme import Placement

_IS_BUFFERS = np.array(USES) == "buffers"


class RankShare(NamedTuple):
    """A table's memory on each of the ranks `first` to `last`."""

    first: int
    last: int
    hbm_bytes: int
    host_bytes: int
    element_fraction: float


def compute_rank_shares(table: Table, placed: Placement, table_bytes: np.ndarray) -> list[RankShare]:
    """`table_bytes` is by use and resource, over all shards. Column shards on one rank are added up."""
    amounts_by_range: dict[tuple[int, int], np.ndarray] = defaultdict(lambda: np.zeros(2))
    for start, stop, rows, width in placed.iter_runs():
        # A row shard of a pooled table has an output for every bag, whatever its row count.
        amounts_by_range[start, stop] += float(rows) * width, width * (float(rows) if table.is_sequence else 1)
    total = sum((stop - start) * amounts for (start, stop), amounts in amounts_by_range.items())
    shares = []
    for (start, stop), amounts in amounts_by_range.items():
        elements, outputs = (amounts / total).tolist()
        sizes = np.where(_IS_BUFFERS, outputs, elements) @ table_bytes
        shares.append(RankShare(start, stop - 1, round(sizes[HBM]), round(sizes[HOST]), elements))
    return shares
