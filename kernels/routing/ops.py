"""The routing primitives in torch, for any device. `ops_cpu` and `ops_cuda` are tested against them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..seeds import hashed
from .routes import (
    BAG,
    BOUNDS_STATUS,
    BY_HASH,
    BY_ROUTING_KEY,
    DISTINCT_ID,
    FEATURE_INDEX,
    FIRST_RANGE,
    LAST_VALUE,
    LENGTH_MISMATCH,
    LOCATOR,
    NEGATIVE_LENGTH,
    OWNER_RANK,
    RANGE_COUNT,
    REQUEST_KIND,
    ROW_COUNT,
    ROW_OFFSET,
    STACK_INDEX,
    STATUS_COUNT,
    WIDTH,
    LocalEntries,
    Requests,
    RouteInputs,
    RouteTable,
    get_entry_bags,
    get_entry_positions,
)


class RoutingOps:
    """An id outside its table reads row 0. Invalid lengths set a status, and leave the other results undefined."""

    def translate_ids(self, table: RouteTable, inputs: RouteInputs, status: Tensor) -> LocalEntries:
        """Convert ids to rows of their stacks, for routes that have one range each. `status` is on the host."""
        device_status = torch.zeros_like(status, device=inputs.ids.device)
        bag_offsets = _get_bag_offsets(inputs, device_status)
        entry_routes = get_entry_bags(bag_offsets, inputs.entry_count) // inputs.batch_size
        ids, _ = _locate_entries(table, inputs, entry_routes, device_status)
        status.copy_(device_status)
        feature_indices = table.routes[entry_routes, FEATURE_INDEX].int() if table.has_raw_ids else None
        return LocalEntries(ids.to(table.id_dtype), bag_offsets.to(table.id_dtype), feature_indices)

    def build_requests(self, table: RouteTable, inputs: RouteInputs, header: Tensor) -> Requests:
        """Group the entries into requests, and count them in `header`, which must be zero."""
        bag_offsets = _get_bag_offsets(inputs, header[0])
        entry_bags = get_entry_bags(bag_offsets, inputs.entry_count)
        entry_routes = entry_bags // inputs.batch_size
        ids, owners = _locate_entries(table, inputs, entry_routes, header[0])
        header[1:] = header[0]
        routes = table.routes[entry_routes]
        entries = torch.arange(inputs.entry_count, device=ids.device)
        is_distinct = routes[:, REQUEST_KIND] == DISTINCT_ID
        identities = torch.where(is_distinct, ids, torch.where(routes[:, REQUEST_KIND] == BAG, entry_bags, entries))
        keys = torch.stack([owners, routes[:, STACK_INDEX], routes[:, FIRST_RANGE], identities])
        order = entries
        for key in keys.flip(0):
            order = order[key[order].argsort(stable=True)]
        is_first = pad((keys[:, order].diff() != 0).any(0), (1, 0), value=True)[: len(order)]
        is_sent = is_first | ~is_distinct[order]
        request_indices = is_first.cumsum(0) - 1
        id_indices = is_sent.cumsum(0) - 1
        reply_sizes = routes[order, WIDTH] // table.address_unit
        addresses = (reply_sizes * is_first).cumsum(0) - reply_sizes
        addresses = torch.where(is_first | is_distinct[order], addresses, -1)
        cells = (owners * table.header_width + STATUS_COUNT + routes[:, STACK_INDEX])[order]
        header.view(-1).index_add_(0, cells, is_sent.int()).index_add_(0, cells + table.stack_count, is_first.int())
        id_entries = order[is_sent]
        inverse_order = order.argsort()
        raw_id_fields = routes[id_entries, FEATURE_INDEX], id_indices.bincount(), id_indices[inverse_order]
        feature_indices, counts, entry_id_indices = (
            field.int() if table.has_raw_ids else None for field in raw_id_fields
        )
        return Requests(
            header,
            ids[id_entries].to(table.id_dtype),
            id_entries.int(),
            request_indices[is_sent].bincount().int() if table.has_bag_requests else None,
            feature_indices,
            counts,
            entry_id_indices,
            bag_offsets.int(),
            addresses[inverse_order].int(),
        )


def _set_status(status: Tensor, columns: Tensor, routes: Tensor, is_invalid: Tensor) -> None:
    status.scatter_reduce_(0, columns, ((routes + 1) * is_invalid).to(status.dtype), "amax")


def _get_bag_offsets(inputs: RouteInputs, status: Tensor) -> Tensor:
    samples = torch.arange(inputs.batch_size + 1, device=inputs.offsets.device)
    offsets = inputs.offsets[inputs.route_keys[:, None] * inputs.batch_size + samples]
    lengths = offsets.diff()
    routes = torch.arange(len(offsets), device=offsets.device)
    is_outside = (offsets[:, 0] < 0) | (offsets[:, -1] > len(inputs.ids)) | (lengths.sum() != inputs.entry_count)
    _set_status(status, torch.full_like(routes, NEGATIVE_LENGTH), routes, (lengths < 0).any(1))
    _set_status(status, torch.full_like(routes, LENGTH_MISMATCH), routes, is_outside)
    return pad(lengths.flatten().cumsum(0), (1, 0)).clamp_(0, inputs.entry_count)


def _locate_entries(
    table: RouteTable, inputs: RouteInputs, entry_routes: Tensor, status: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each entry's raw id or its row in the owner's stack, and the owner."""
    routes = table.routes[entry_routes]
    positions = get_entry_positions(inputs, entry_routes)
    values = ids = inputs.ids[positions].long()
    if table.has_raw_ids:
        values = torch.where(routes[:, LOCATOR] == BY_HASH, hashed(ids), 0)
        if inputs.routing_keys is not None:
            values = torch.where(routes[:, LOCATOR] == BY_ROUTING_KEY, inputs.routing_keys[positions], values)
    else:
        is_outside = (ids < 0) | (ids >= routes[:, ROW_COUNT])
        _set_status(status, routes[:, BOUNDS_STATUS], entry_routes, is_outside)
        values = ids = ids.masked_fill(is_outside, 0)
    low = routes[:, FIRST_RANGE]
    high = low + routes[:, RANGE_COUNT] - 1
    for _ in range(table.max_range_count.bit_length()):
        middle = (low + high) // 2
        is_above = (table.ranges[middle, LAST_VALUE] < values) & (low < high)
        low = torch.where(is_above, middle + 1, low)
        high = torch.where(is_above, high, middle)
    return ids if table.has_raw_ids else ids + table.ranges[low, ROW_OFFSET], table.ranges[low, OWNER_RANK]
