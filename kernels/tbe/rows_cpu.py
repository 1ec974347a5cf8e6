"""`rows.fill_uniform` in numba."""

import numpy as np
from numpy import ndarray
from torch import Tensor

from ..compiling.jit import compiled
from ..seeds import HASH_MULTIPLIERS
from .rows import COLUMN_MULTIPLIER, MIX_MULTIPLIERS


def fill_uniform(weights: Tensor, targets: Tensor, rows: Tensor, tables: Tensor, keys: Tensor, bounds: Tensor) -> None:
    _fill_uniform(*map(Tensor.numpy, (weights, targets, rows, tables, keys, bounds)))


@compiled
def _fill_uniform(
    weights: ndarray, targets: ndarray, rows: ndarray, tables: ndarray, keys: ndarray, bounds: ndarray
) -> None:
    word = np.uint32
    columns = (np.arange(weights.shape[1]) * COLUMN_MULTIPLIER).astype(word)
    for i in range(len(rows)):
        key, low = keys[tables[i]] + rows[i], bounds[tables[i], 0]
        for multiplier in HASH_MULTIPLIERS:
            key = (key >> 33 & 2**31 - 1 ^ key) * multiplier
        scale = (bounds[tables[i], 1] - low) / np.float32(2**24)
        row, low_key, high_key = weights[targets[i]], word(key), word(key >> 32)
        for column in range(len(row)):  # 32-bit arithmetic, which vectorizes.
            bits = word(low_key + columns[column])
            bits = word(word(bits ^ (bits >> word(16))) * word(MIX_MULTIPLIERS[0]) + high_key)
            bits = word(word(bits ^ (bits >> word(13))) * word(MIX_MULTIPLIERS[1]))
            row[column] = low + scale * np.float32(np.int32(bits >> word(8)))
