"""`PoolingOps` for the CPU. One loop nest serves the forward and the backward pass."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..compiling.jit import compiled
from ..routing.routes import BAG, IS_MEAN, RANGE_COUNT, REQUEST_KIND, WIDTH, RouteTable
from .ops import OutputLayout, PoolingOps, ReplyMap
from .vectors_cpu import add_row, prefetch_line, set_row

SAMPLE_TILE_SIZE = 32  # The outputs of this many samples stay in the cache while all routes write to them.
_NO_WEIGHTS = np.empty(0, np.float32)
_ONE = np.float32(1)
_VALUE_BYTES = 4
_unsigned = np.uint64  # An unsigned index saves numba the branch for negative indices.


class CpuPoolingOps(PoolingOps):
    def assemble_outputs(
        self, table: RouteTable, layout: OutputLayout, reply_map: ReplyMap, replies: Tensor, matrices: Sequence[Tensor]
    ) -> None:
        _run_loop(False, table, layout, reply_map, replies, matrices, 1.0)

    def sum_gradients(
        self, table: RouteTable, layout: OutputLayout, reply_map: ReplyMap, matrices: Sequence[Tensor], scale: float
    ) -> Tensor:
        sums = matrices[0].new_zeros(reply_map.reply_size)
        _run_loop(True, table, layout, reply_map, sums, matrices, scale)
        return sums

    def compute_weight_gradients(
        self, table: RouteTable, layout: OutputLayout, reply_map: ReplyMap, replies: Tensor, matrices: Sequence[Tensor]
    ) -> Tensor:
        (gradient,) = matrices
        products = _multiply_rows(
            gradient.numpy(force=True),
            replies.numpy(force=True),
            table.host_routes,
            layout.get_addresses(matrices),
            reply_map.bag_offsets.numpy(),
            reply_map.entry_addresses.numpy(),
            table.address_unit,
        )
        return torch.from_numpy(products)


def _run_loop(
    is_backward: bool,
    table: RouteTable,
    layout: OutputLayout,
    reply_map: ReplyMap,
    replies: Tensor,
    matrices: Sequence[Tensor],
    scale: float,
) -> None:
    (_pool_bags if table.is_pooled else _gather_entries)(
        is_backward,
        matrices[0].data_ptr(),
        replies.data_ptr(),
        table.host_routes,
        layout.get_addresses(matrices),
        reply_map.bag_offsets.numpy(),
        reply_map.entry_addresses.numpy(),
        _NO_WEIGHTS if reply_map.weights is None else reply_map.weights.numpy(force=True),
        table.address_unit * _VALUE_BYTES,
        np.float32(scale),
    )


@compiled
def _pool_bags(
    is_backward: bool,
    outputs_ptr: int,
    replies_ptr: int,
    routes: ndarray,
    layout: ndarray,
    bag_offsets: ndarray,
    addresses: ndarray,
    weights: ndarray,
    unit_bytes: int,
    scale: np.float32,
) -> None:
    """Set each bag's output from its replies, or if `is_backward`, add each bag's gradient to its replies'."""
    batch_size, row_bytes = (len(bag_offsets) - 1) // len(routes), layout[0, 1] * _VALUE_BYTES
    is_weighted = len(weights) > 0
    zeros = np.zeros(layout[0, 1], np.float32)
    for tile in range(0, batch_size, SAMPLE_TILE_SIZE):
        for route in range(len(routes)):
            width, is_mean = routes[route, WIDTH], routes[route, IS_MEAN]
            has_one_reply = routes[route, REQUEST_KIND] == BAG and routes[route, RANGE_COUNT] == 1
            output_ptr = outputs_ptr + layout[route, 0] * _VALUE_BYTES + (tile - 1) * row_bytes
            first_bag = route * batch_size
            stop = bag_offsets[first_bag + tile]
            for bag in range(first_bag + tile, first_bag + min(tile + SAMPLE_TILE_SIZE, batch_size)):
                start, stop = stop, bag_offsets[_unsigned(bag + 1)]
                output_ptr += row_bytes
                prefetch_line(output_ptr + SAMPLE_TILE_SIZE * row_bytes)  # The processor does not predict this stride.
                if stop - start == 1 and not is_weighted:  # The most common bag, without the loop's set-up.
                    reply_ptr = replies_ptr + addresses[_unsigned(start)] * unit_bytes
                    if is_backward:
                        add_row(reply_ptr, output_ptr, scale, width)
                    else:
                        set_row(output_ptr, reply_ptr, _ONE, width)
                    continue
                bag_scale = scale / np.float32(max(stop - start, 1)) if is_mean else scale
                if start == stop and not is_backward:
                    set_row(output_ptr, zeros.ctypes.data, _ONE, width)
                for entry in range(start, min(stop, start + 1) if has_one_reply else stop):
                    if addresses[_unsigned(entry)] < 0:
                        continue
                    reply_ptr = replies_ptr + addresses[_unsigned(entry)] * unit_bytes
                    factor = bag_scale * weights[_unsigned(entry)] if is_weighted else bag_scale
                    if is_backward:
                        add_row(reply_ptr, output_ptr, factor, width)
                    elif entry == start:
                        set_row(output_ptr, reply_ptr, factor, width)
                    else:
                        add_row(output_ptr, reply_ptr, factor, width)


@compiled
def _gather_entries(
    is_backward: bool,
    outputs_ptr: int,
    replies_ptr: int,
    routes: ndarray,
    layout: ndarray,
    bag_offsets: ndarray,
    addresses: ndarray,
    _weights: ndarray,
    unit_bytes: int,
    scale: np.float32,
) -> None:
    """`_pool_bags` for sequences."""
    batch_size = (len(bag_offsets) - 1) // len(routes)
    for route in range(len(routes)):
        output_ptr, width = outputs_ptr + layout[route, 0] * _VALUE_BYTES, routes[route, WIDTH]
        for entry in range(bag_offsets[route * batch_size], bag_offsets[(route + 1) * batch_size]):
            reply_ptr = replies_ptr + addresses[_unsigned(entry)] * unit_bytes
            if is_backward:
                add_row(reply_ptr, output_ptr, scale, width)
            else:
                set_row(output_ptr, reply_ptr, _ONE, width)
            output_ptr += layout[route, 1] * _VALUE_BYTES


@compiled
def _multiply_rows(
    gradient: ndarray,
    replies: ndarray,
    routes: ndarray,
    layout: ndarray,
    bag_offsets: ndarray,
    addresses: ndarray,
    unit: int,
) -> ndarray:
    products = np.zeros(bag_offsets[-1], np.float32)
    for bag in range(len(bag_offsets) - 1):
        route, sample = bag // len(gradient), bag % len(gradient)
        row = gradient[sample][layout[route, 0] : layout[route, 0] + routes[route, WIDTH]]
        divisor = bag_offsets[bag + 1] - bag_offsets[bag] if routes[route, IS_MEAN] else 1
        for entry in range(bag_offsets[bag], bag_offsets[bag + 1]):
            if addresses[entry] >= 0:
                reply = replies[addresses[entry] * unit :]
                for index in range(len(row)):
                    products[entry] += reply[index] * row[index]
                products[entry] /= divisor
    return products
