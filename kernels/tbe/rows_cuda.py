"""`rows.fill_uniform` in Triton."""

# Triton reads annotations as types of its own.
# mypy: allow-untyped-defs

import torch
import triton.language as tl
from torch import Tensor

from .. import seeds
from ..compiling.jit_cuda import jit_unspecialized
from ..compiling.lanes_cuda import lanes
from . import rows as reference

ROW_BLOCK_SIZE, COLUMN_BLOCK_SIZE = 16, 64
FIRST_HASH, SECOND_HASH = map(tl.constexpr, seeds.HASH_MULTIPLIERS)
FIRST_MIX, SECOND_MIX = map(tl.constexpr, reference.MIX_MULTIPLIERS)
COLUMN_MULTIPLIER = tl.constexpr(reference.COLUMN_MULTIPLIER)


def fill_uniform(weights: Tensor, targets: Tensor, rows: Tensor, tables: Tensor, keys: Tensor, bounds: Tensor) -> None:
    row_count, dim = rows.shape[0], weights.shape[1]
    with torch.cuda.device_of(rows):
        fill_uniform_kernel[(-(-row_count // ROW_BLOCK_SIZE), -(-dim // COLUMN_BLOCK_SIZE))](
            weights, targets, rows, tables, keys, bounds, row_count, dim, ROW_BLOCK_SIZE, COLUMN_BLOCK_SIZE
        )


@jit_unspecialized
def fill_uniform_kernel(
    weights_ptr,
    targets_ptr,
    rows_ptr,
    tables_ptr,
    keys_ptr,
    bounds_ptr,
    row_count,
    dim,
    ROW_BLOCK_SIZE: tl.constexpr,
    COLUMN_BLOCK_SIZE: tl.constexpr,
):
    i = lanes(ROW_BLOCK_SIZE)[:, None]
    column = (tl.program_id(1) * COLUMN_BLOCK_SIZE + tl.arange(0, COLUMN_BLOCK_SIZE))[None, :]
    table = tl.load(tables_ptr + i, i < row_count, other=0)
    key = tl.load(keys_ptr + table) + tl.load(rows_ptr + i, i < row_count, other=0)
    key = (((key >> 33) & 0x7FFFFFFF) ^ key) * FIRST_HASH
    key = (((key >> 33) & 0x7FFFFFFF) ^ key) * SECOND_HASH
    bits = key.to(tl.uint32) + column.to(tl.uint32) * COLUMN_MULTIPLIER
    bits = (bits ^ (bits >> 16)) * FIRST_MIX + (key >> 32).to(tl.uint32)
    bits = (bits ^ (bits >> 13)) * SECOND_MIX
    low, high = tl.load(bounds_ptr + 2 * table), tl.load(bounds_ptr + 2 * table + 1)
    values = low + (high - low) * (1.0 / 16777216) * (bits >> 8).to(tl.float32)
    target = tl.load(targets_ptr + i, i < row_count, other=0)
    tl.store(weights_ptr + target * dim + column, values, (i < row_count) & (column < dim))
