"""Assigns the rows of an exchanged table to ranks.

Ids are often numbered by popularity, so equal ranges would give the first rank most of the work. Interleaving single
rows would balance it, but a checkpoint stores ranges. So a table is cut into bands that double in height, within which
popularity varies little, and each band is split evenly among the ranks. Every other band has the reverse rank order,
which cancels most of that variation. The last `row_count % world_size` rows go one to a rank.
"""

from zlib import crc32

import numpy as np
from numpy import ndarray


def get_band_ranges(table_name: str, row_count: int, world_size: int) -> tuple[ndarray, ndarray]:
    """Return the first row and the owner of each range, in row order. Adjacent ranges have different owners.

    `table_name` rotates the ranks. That spreads the tables' hot first rows, and adding a table moves no other's rows.
    """
    rows_per_rank, remainder = divmod(row_count, world_size)
    local_starts = 1 << np.arange(max(rows_per_rank - 1, 0).bit_length() + bool(rows_per_rank)) >> 1
    heights = np.diff(local_starts, append=rows_per_rank)
    slots = np.arange(world_size)
    starts = local_starts[:, None] * world_size + heights[:, None] * slots
    owners = np.where(np.arange(len(heights))[:, None] % 2, slots[::-1], slots)
    starts = np.append(starts, rows_per_rank * world_size + slots[:remainder])
    owners = (np.append(owners, slots[:remainder]) + crc32(table_name.encode())) % world_size
    is_new_owner = np.diff(owners, prepend=-1) != 0
    return starts[is_new_owner], owners[is_new_owner]
