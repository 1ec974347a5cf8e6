"""The pooling primitives in torch, for any device. `ops_cpu` and `ops_cuda` are tested against them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..batches import on_device
from ..routing.routes import IS_MEAN, WIDTH, RouteTable, get_entry_bags


class ReplyMap(NamedTuple):
    """Relates a batch's entries to their replies. The tensors are those of `Requests`."""

    bag_offsets: Tensor
    entry_addresses: Tensor
    sorted_entries: Tensor | None
    weights: Tensor | None  # The fp32 factor of each entry's reply.
    batch_size: int
    entry_count: int
    reader_count: int  # The number of entries whose address is not -1.
    reply_size: int  # The number of values in all replies.


class OutputLayout:
    """Each route writes to columns of one contiguous fp32 matrix, with a row for each sample or each entry."""

    def __init__(self, matrix_indices: Sequence[int], columns: Sequence[int], widths: Sequence[int]) -> None:
        """`matrix_indices` and `columns` are by route, and `widths` is by matrix."""
        self.matrix_indices = np.array(matrix_indices, np.int64)
        self.widths = widths
        self._addresses = np.stack([np.array(columns, np.int64), np.array(widths)[self.matrix_indices]], axis=1)
        self._device_addresses: Tensor | None = None

    def get_addresses(self, matrices: Sequence[Tensor]) -> ndarray:
        """Return each route's first value, relative to the memory of `matrices[0]`, and its row stride."""
        if len(matrices) == 1:
            return self._addresses
        pointers = np.array(list(map(Tensor.data_ptr, matrices)))
        addresses = self._addresses.copy()
        addresses[:, 0] += (pointers - pointers[0])[self.matrix_indices] // 4
        return addresses

    def get_device_addresses(self, matrices: Sequence[Tensor]) -> Tensor:
        if self._device_addresses is None or len(matrices) > 1:
            self._device_addresses = on_device(self.get_addresses(matrices), matrices[0].device)
        return self._device_addresses


class PoolingOps:
    """`replies` is a flat fp32 tensor. `matrices` are the outputs or their gradients, as `layout` describes them."""

    def assemble_outputs(
        self, table: RouteTable, layout: OutputLayout, reply_map: ReplyMap, replies: Tensor, matrices: Sequence[Tensor]
    ) -> None:
        """Set each bag's output to the weighted sum or mean of its replies, or each entry's to its reply."""
        entries, reply_indices, output_indices, scales = _list_values(table, layout, reply_map, matrices)
        values = replies[reply_indices] * scales * _get_weights(reply_map, entries)
        sizes = [matrix.numel() for matrix in matrices]
        outputs = replies.new_zeros(sum(sizes)).index_add_(0, output_indices, values)
        for matrix, output in zip(matrices, outputs.split(sizes)):
            matrix.copy_(output.view_as(matrix))

    def sum_gradients(
        self, table: RouteTable, layout: OutputLayout, reply_map: ReplyMap, matrices: Sequence[Tensor], scale: float
    ) -> Tensor:
        """Return the gradient of the replies, times `scale`."""
        entries, reply_indices, output_indices, scales = _list_values(table, layout, reply_map, matrices)
        values = _flatten(matrices)[output_indices] * (scales * scale) * _get_weights(reply_map, entries)
        return values.new_zeros(reply_map.reply_size).index_add_(0, reply_indices, values)

    def compute_weight_gradients(
        self, table: RouteTable, layout: OutputLayout, reply_map: ReplyMap, replies: Tensor, matrices: Sequence[Tensor]
    ) -> Tensor:
        """Return the gradient of `reply_map.weights`."""
        entries, reply_indices, output_indices, scales = _list_values(table, layout, reply_map, matrices)
        products = _flatten(matrices)[output_indices] * replies[reply_indices] * scales
        return products.new_zeros(reply_map.entry_count).index_add_(0, entries, products)


def _flatten(matrices: Sequence[Tensor]) -> Tensor:
    return torch.cat([matrix.view(-1) for matrix in matrices])


def _get_weights(reply_map: ReplyMap, entries: Tensor) -> Tensor | float:
    return 1.0 if reply_map.weights is None else reply_map.weights[entries]


def _list_values(
    table: RouteTable, layout: OutputLayout, reply_map: ReplyMap, matrices: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each value that an entry reads: the entry, its indices in replies and outputs, and the mean's factor."""
    bag_offsets, device = reply_map.bag_offsets, reply_map.bag_offsets.device
    addresses = reply_map.entry_addresses[: reply_map.entry_count].long()
    bags = get_entry_bags(bag_offsets, reply_map.entry_count)
    widths = table.routes[bags // reply_map.batch_size, WIDTH] * (addresses >= 0)
    entries, columns = (torch.arange(table.max_width, device=device) < widths[:, None]).nonzero().unbind(1)
    bags = bags[entries]
    routes = bags // reply_map.batch_size
    rows = bags % reply_map.batch_size if table.is_pooled else entries - bag_offsets[routes * reply_map.batch_size]
    matrix_starts = np.cumsum([0, *(matrix.numel() for matrix in matrices)])[layout.matrix_indices]
    starts, strides = torch.from_numpy(layout.get_addresses(matrices[:1])).to(device).unbind(1)
    output_indices = (starts + torch.from_numpy(matrix_starts).to(device))[routes] + rows * strides[routes] + columns
    scales = torch.where(table.routes[routes, IS_MEAN] == 1, 1 / bag_offsets.diff()[bags], 1)
    return entries, addresses[entries] * table.address_unit + columns, output_indices, scales
