"""Finds distinct ids with a hash table, which on CPU is several times as fast as sorting."""

import numpy as np
from numpy import ndarray

from .compiling.jit import compiled

GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / the golden ratio: multiplying by it scatters the top bits.


@compiled
def numbered(ids: ndarray) -> tuple[ndarray, ndarray]:
    """The distinct ids as they first appear, and each id's number among them."""
    bits = 4
    while 1 << bits < 2 * len(ids):
        bits += 1
    shift, mask = np.uint64(64 - bits), np.uint64((1 << bits) - 1)
    cells = np.zeros(1 << bits, np.uint32)  # One more than the number of the id in the cell.
    distinct, numbers = np.empty(len(ids) + 1, np.int64), np.empty(len(ids), np.uint32)
    count = 0
    for i in range(len(ids)):
        value = ids[i]
        mixed = np.uint64(value) * GOLDEN
        cell = ((mixed ^ (mixed >> np.uint64(32))) * GOLDEN) >> shift
        distinct[0] = value  # An empty cell points here, so one comparison ends the probe in either case.
        while distinct[cells[cell]] != value:
            cell = (cell + np.uint64(1)) & mask
        number = np.int64(cells[cell])
        count += number == 0
        number += count * (number == 0)
        cells[cell], distinct[np.uint64(number)], numbers[i] = number, value, number - 1
    return distinct[1 : count + 1], numbers
