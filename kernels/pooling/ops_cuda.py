"""`PoolingOps` in Triton. Sums have a fixed order, so results are deterministic. Widths are multiples of 4."""

# Triton reads annotations as types of its own.
# mypy: allow-untyped-defs

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..compiling.lanes_cuda import lanes
from ..routing import routes
from ..routing.ops_cuda import (
    BAG,
    RANGE_COUNT,
    READER_ADDRESSES,
    READER_BAGS,
    READER_ENTRIES,
    REQUEST_KIND,
    ROUTE_FIELD_COUNT,
)
from ..routing.routes import RouteTable
from .ops import OutputLayout, PoolingOps, ReplyMap

MAX_COLUMN_BLOCK = 128
POOL_TILE_VALUES = 256  # Output values of a one-warp program.
GATHER_TILE_VALUES = 2048
SUM_TILE_VALUES = 512
CARRY_TILE_VALUES = 4096
TARGET_CHUNK_COUNT = 8192  # About one warp for each that a GPU runs at once.
MIN_CHUNK_SIZE = 16
MAX_CHUNK_SIZE = 128
_WIDTH = tl.constexpr(routes.WIDTH)
_IS_MEAN = tl.constexpr(routes.IS_MEAN)


class CudaPoolingOps(PoolingOps):
    def assemble_outputs(
        self, table: RouteTable, layout: OutputLayout, reply_map: ReplyMap, replies: Tensor, matrices: Sequence[Tensor]
    ) -> None:
        bag_offsets, entry_addresses, sorted_entries, weights, batch_size, entry_count, _, _ = reply_map
        columns, column_blocks = _get_column_blocks(table)
        arrays = matrices[0], replies, table.routes, layout.get_device_addresses(matrices), bag_offsets, entry_addresses
        if table.is_pooled:
            rows = POOL_TILE_VALUES // columns
            grid = -(-batch_size // rows), table.route_count, column_blocks
            _pool_bags_kernel[grid](*arrays, weights, batch_size, rows, columns, num_warps=1)
        elif entry_count:
            rows = GATHER_TILE_VALUES // columns
            grid = -(-entry_count // rows), 1, column_blocks
            _gather_entries_kernel[grid](*arrays, sorted_entries, batch_size, entry_count, rows, columns)

    def sum_gradients(
        self, table: RouteTable, layout: OutputLayout, reply_map: ReplyMap, matrices: Sequence[Tensor], scale: float
    ) -> Tensor:
        bag_offsets, _, sorted_entries, weights, batch_size, _, reader_count, reply_size = reply_map
        assert sorted_entries is not None
        columns, column_blocks = _get_column_blocks(table)
        chunk_size = min(max(reader_count // TARGET_CHUNK_COUNT, MIN_CHUNK_SIZE), MAX_CHUNK_SIZE)
        chunk_count = -(-reader_count // chunk_size)
        sums = matrices[0].new_empty(reply_size + chunk_count * columns * column_blocks)  # Then each chunk's carry.
        sizes = batch_size, sorted_entries.shape[1], reader_count, chunk_size, reply_size // 4
        if chunk_count:
            rows = SUM_TILE_VALUES // columns
            _sum_chunks_kernel[-(-chunk_count // rows), 1, column_blocks](
                *(sums, table.routes, sorted_entries, matrices[0], layout.get_device_addresses(matrices)),
                *(bag_offsets, weights, scale, *sizes),
                *(table.is_pooled, table.has_means, rows, columns),
            )
            _add_carries_kernel[chunk_count, 1, column_blocks](
                sums, table.routes, sorted_entries, *sizes, CARRY_TILE_VALUES // columns, columns
            )
        return sums[:reply_size]

    def compute_weight_gradients(
        self, table: RouteTable, layout: OutputLayout, reply_map: ReplyMap, replies: Tensor, matrices: Sequence[Tensor]
    ) -> Tensor:
        bag_offsets, entry_addresses, sorted_entries, _, batch_size, entry_count, _, _ = reply_map
        columns, _ = _get_column_blocks(table)
        rows = GATHER_TILE_VALUES // columns
        products = replies.new_empty(entry_count)
        _multiply_rows_kernel[(entry_count // rows + 1,)](
            *(matrices[0], replies, table.routes, layout.get_device_addresses(matrices), bag_offsets, entry_addresses),
            *(sorted_entries, products, batch_size, entry_count, rows, columns),
        )
        return products


def _get_column_blocks(table: RouteTable) -> tuple[int, int]:
    """Return the number of columns in a block, and the number of blocks."""
    columns = min(1 << (table.max_width - 1).bit_length(), MAX_COLUMN_BLOCK)
    return columns, -(-table.max_width // columns)


# Specializing on a size would compile during training.
_jit_kernel = triton.jit(
    do_not_specialize=["batch_size", "entry_count", "capacity", "reader_count", "chunk_size", "carry_address"],
    do_not_specialize_on_alignment=["weights_ptr"],
)


@triton.jit
def _load_width(routes_ptr, route):
    """Like every offset below, it is rebuilt as a multiple of 4, so that the compiler vectorizes the access."""
    return (tl.load(routes_ptr + route * ROUTE_FIELD_COUNT + _WIDTH).to(tl.int32) >> 2) * 4


@triton.jit
def _get_output_offset(layout_ptr, route, row):
    return ((tl.load(layout_ptr + 2 * route) + row * tl.load(layout_ptr + 2 * route + 1)) >> 2) * 4


@triton.jit
def _get_divisor(routes_ptr, bag_offsets_ptr, route, bag):
    length = tl.load(bag_offsets_ptr + bag + 1) - tl.load(bag_offsets_ptr + bag)
    is_mean = tl.load(routes_ptr + route * ROUTE_FIELD_COUNT + _IS_MEAN) == 1
    return tl.where(is_mean, tl.maximum(length, 1), 1).to(tl.float32)


@_jit_kernel
def _pool_bags_kernel(
    output_ptr, replies_ptr, routes_ptr, layout_ptr, bag_offsets_ptr, addresses_ptr, weights_ptr, batch_size,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    route = tl.program_id(1)
    sample = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    column_mask = column < _load_width(routes_ptr, route)
    bag = route * batch_size + tl.minimum(sample, batch_size - 1)
    start = tl.load(bag_offsets_ptr + bag)
    length = tl.load(bag_offsets_ptr + bag + 1) - start
    fields_ptr = routes_ptr + route * ROUTE_FIELD_COUNT
    if (tl.load(fields_ptr + REQUEST_KIND) == BAG) & (tl.load(fields_ptr + RANGE_COUNT) == 1):
        length = tl.minimum(length, 1)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, tl.max(length), 4):
        for step in tl.static_range(4):
            entry = start + first + step
            address = tl.load(addresses_ptr + entry, first + step < length, other=-1).to(tl.int64)
            values = tl.load(replies_ptr + (address * 4)[:, None] + column, (address >= 0)[:, None] & column_mask, 0.0)
            if weights_ptr is not None:
                values *= tl.load(weights_ptr + entry, address >= 0, other=0.0)[:, None]
            total += values
    total *= (1 / _get_divisor(routes_ptr, bag_offsets_ptr, route, bag))[:, None]
    output_ptr += _get_output_offset(layout_ptr, route, sample)[:, None]
    tl.store(output_ptr + column, total, (sample < batch_size)[:, None] & column_mask)


@_jit_kernel
def _gather_entries_kernel(
    output_ptr, replies_ptr, routes_ptr, layout_ptr, bag_offsets_ptr, addresses_ptr, entry_bags_ptr, batch_size,
    entry_count, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    entry = lanes(ROWS)
    mask = entry < entry_count
    route = tl.load(entry_bags_ptr + entry, mask, other=0) // batch_size
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    value_mask = mask[:, None] & (column < _load_width(routes_ptr, route)[:, None])
    address = tl.load(addresses_ptr + entry, mask, other=0).to(tl.int64)
    offset = _get_output_offset(layout_ptr, route, entry - tl.load(bag_offsets_ptr + route * batch_size))
    values = tl.load(replies_ptr + (address * 4)[:, None] + column, value_mask)
    tl.store(output_ptr + offset[:, None] + column, values, value_mask)


@_jit_kernel
def _multiply_rows_kernel(
    gradient_ptr, replies_ptr, routes_ptr, layout_ptr, bag_offsets_ptr, addresses_ptr, entry_bags_ptr, products_ptr,
    batch_size, entry_count, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    entry = lanes(ROWS)
    mask = entry < entry_count
    bag = tl.load(entry_bags_ptr + entry, mask, other=0)
    route = bag // batch_size
    address = tl.load(addresses_ptr + entry, mask, other=-1).to(tl.int64)
    width = tl.where(address >= 0, _load_width(routes_ptr, route), 0)
    offset = _get_output_offset(layout_ptr, route, bag % batch_size)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, tl.max(width), COLUMNS):
        column = (first + tl.arange(0, COLUMNS))[None, :]
        values = tl.load(replies_ptr + (address * 4)[:, None] + column, column < width[:, None], other=0.0)
        total += values * tl.load(gradient_ptr + offset[:, None] + column, column < width[:, None], other=0.0)
    tl.store(products_ptr + entry, tl.sum(total, 1) / _get_divisor(routes_ptr, bag_offsets_ptr, route, bag), mask)


@_jit_kernel
def _sum_chunks_kernel(
    sums_ptr, routes_ptr, readers_ptr, gradient_ptr, layout_ptr, bag_offsets_ptr, weights_ptr, scale,
    batch_size, capacity, reader_count, chunk_size, carry_address,
    IS_POOLED: tl.constexpr, HAS_MEANS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each row of a tile sums one chunk of readers, so skewed ids do not unbalance the work.

    The part of a reply's sum that continues from the previous chunk is stored as this chunk's carry.
    """
    chunk = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    first = chunk * chunk_size
    entries_ptr = readers_ptr + READER_ENTRIES * capacity.to(tl.int64)
    bags_ptr = readers_ptr + READER_BAGS * capacity.to(tl.int64)
    addresses_ptr = readers_ptr + READER_ADDRESSES * capacity.to(tl.int64)
    address = tl.load(addresses_ptr + first, first < reader_count, other=-1)
    is_carry = address == tl.load(addresses_ptr + first - 1, (first > 0) & (first < reader_count), other=-1)
    carry_addresses = carry_address + chunk.to(tl.int64) * tl.num_programs(2) * (COLUMNS // 4)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(chunk_size):
        index = first + step
        mask = index < reader_count
        bag = tl.load(bags_ptr + index, mask, other=0)
        next_address = tl.load(addresses_ptr + index + 1, index + 1 < reader_count, other=-1)
        route = bag // batch_size
        row = bag - route * batch_size
        if not IS_POOLED:
            row = tl.load(entries_ptr + index, mask, other=0) - tl.load(bag_offsets_ptr + route * batch_size)
        value_mask = mask[:, None] & (column < _load_width(routes_ptr, route)[:, None])
        values = tl.load(gradient_ptr + _get_output_offset(layout_ptr, route, row)[:, None] + column, value_mask, 0.0)
        if HAS_MEANS:
            values *= (1 / _get_divisor(routes_ptr, bag_offsets_ptr, route, bag))[:, None]
        if weights_ptr is not None:
            values *= tl.load(weights_ptr + tl.load(entries_ptr + index, mask, other=0), mask, other=0.0)[:, None]
        total += values
        is_last = (next_address != address) | (step == chunk_size - 1)
        target = tl.where(is_carry, carry_addresses, address.to(tl.int64)) * 4
        tl.store(sums_ptr + target[:, None] + column, total * scale, is_last[:, None] & value_mask)
        total = tl.where(is_last[:, None], 0.0, total)
        is_carry &= ~is_last
        address = next_address


@_jit_kernel
def _add_carries_kernel(
    sums_ptr, routes_ptr, readers_ptr, batch_size, capacity, reader_count, chunk_size, carry_address,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The program of the chunk in which a reply's readers start adds the later chunks' carries to its sum."""
    chunk = tl.program_id(0)
    addresses_ptr = readers_ptr + READER_ADDRESSES * capacity.to(tl.int64)
    stop = (chunk + 1) * chunk_size
    address = tl.load(addresses_ptr + stop, stop < reader_count, other=-1)
    continues = address == tl.load(addresses_ptr + stop - 1, stop < reader_count, other=-2)
    if continues & (address != tl.load(addresses_ptr + chunk * chunk_size - 1, chunk > 0, other=-1)):
        route = tl.load(readers_ptr + READER_BAGS * capacity.to(tl.int64) + stop) // batch_size
        column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        column_mask = column < _load_width(routes_ptr, route)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        first_chunk = chunk + 1
        while continues:
            later = (first_chunk + tl.arange(0, ROWS)).to(tl.int64)
            is_same = address == tl.load(addresses_ptr + later * chunk_size, later * chunk_size < reader_count, -1)
            carry = (carry_address + later * tl.num_programs(2) * (COLUMNS // 4)) * 4
            total += tl.load(sums_ptr + carry[:, None] + column[None, :], is_same[:, None] & column_mask[None, :], 0.0)
            first_chunk += ROWS
            next_reader = first_chunk.to(tl.int64) * chunk_size
            continues = address == tl.load(addresses_ptr + next_reader, next_reader < reader_count, other=-1)
        target_ptr = sums_ptr + address.to(tl.int64) * 4 + column
        tl.store(target_ptr, tl.load(target_ptr, column_mask) + tl.sum(total, 0), column_mask)
