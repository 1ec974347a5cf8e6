"""`RoutingOps` for the CPU, with a hash table and a counting sort in place of a comparison sort."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..compiling.jit import compiled
from ..distinct_cpu import numbered
from ..seeds import HASH_MULTIPLIERS
from .ops import RoutingOps
from .routes import (
    BAG,
    BOUNDS_STATUS,
    BY_HASH,
    BY_ROW,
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
    LocalEntries,
    Requests,
    RouteInputs,
    RouteTable,
)

_NO_IDS = {torch.int32: np.empty(0, np.int32), torch.int64: np.empty(0, np.int64)}
_unsigned: Any = np.uint64  # An unsigned index saves numba the branch for negative indices.


class CpuRoutingOps(RoutingOps):
    def translate_ids(self, table: RouteTable, inputs: RouteInputs, status: Tensor) -> LocalEntries:
        ids, bag_offsets = _read_entries(table, inputs, inputs.ids, status.numpy())
        rows, feature_indices = _translate_ids(table.host_routes, table.host_ranges, ids, bag_offsets)
        return LocalEntries(
            torch.from_numpy(rows).to(table.id_dtype),
            torch.from_numpy(bag_offsets).to(table.id_dtype),
            torch.from_numpy(feature_indices) if table.has_raw_ids else None,
        )

    def build_requests(self, table: RouteTable, inputs: RouteInputs, header: Tensor) -> Requests:
        host_header = header.numpy()
        ids, bag_offsets = _read_entries(table, inputs, inputs.ids, host_header[0])
        routing_keys = ids
        if inputs.routing_keys is not None:
            routing_keys, _ = _read_entries(table, inputs, inputs.routing_keys, host_header[0])
        items, entry_items = _list_items(
            table.host_routes, table.host_ranges, ids, routing_keys, bag_offsets, table.stack_count, table.world_size
        )
        reply_sizes = table.host_stack_widths // table.address_unit
        arrays = _sort_items(
            items, ids, entry_items, reply_sizes, _NO_IDS[table.id_dtype], table.has_raw_ids, host_header
        )
        sent_ids, id_entries, lengths, feature_indices, counts, id_indices, addresses = map(torch.from_numpy, arrays)
        return Requests(
            header,
            sent_ids,
            id_entries,
            lengths if table.has_bag_requests else None,
            feature_indices if table.has_raw_ids else None,
            counts if table.has_raw_ids else None,
            id_indices if table.has_raw_ids else None,
            torch.from_numpy(bag_offsets),
            addresses,
        )


def _read_entries(table: RouteTable, inputs: RouteInputs, values: Tensor, status: ndarray) -> tuple[ndarray, ndarray]:
    offsets = inputs.offsets.numpy()
    keys = inputs.route_keys.numpy()
    return _copy_entries(
        table.host_routes, values.numpy(), offsets, keys, inputs.batch_size, inputs.entry_count, status
    )


@compiled
def _copy_entries(
    routes: ndarray, ids: ndarray, offsets: ndarray, keys: ndarray, batch_size: int, entry_count: int, status: ndarray
) -> tuple[ndarray, ndarray]:
    """Return each entry's id and the bag offsets. Invalid lengths give a batch of empty bags."""
    bag_offsets = np.zeros(len(routes) * batch_size + 1, np.int32)
    entry_ids = np.empty(entry_count, np.int64)
    total = 0
    for route, key in enumerate(keys):
        key_offsets = offsets[key * batch_size : (key + 1) * batch_size + 1]
        route_offsets = bag_offsets[route * batch_size + 1 : (route + 1) * batch_size + 1]
        shift = total - key_offsets[0]
        min_length = 0
        for sample in range(batch_size):
            min_length = min(min_length, key_offsets[sample + 1] - key_offsets[sample])
            route_offsets[sample] = key_offsets[sample + 1] + shift
        if min_length < 0:
            status[NEGATIVE_LENGTH] = route + 1
            return entry_ids[:0], np.zeros_like(bag_offsets)
        if key_offsets[0] < 0 or key_offsets[-1] > len(ids):
            status[LENGTH_MISMATCH] = route + 1
        total = key_offsets[-1] + shift
    if total != entry_count or status[LENGTH_MISMATCH]:
        status[LENGTH_MISMATCH] = max(status[LENGTH_MISMATCH], 1)
        return entry_ids[:0], np.zeros_like(bag_offsets)
    for route, key in enumerate(keys):
        source = ids[offsets[key * batch_size] : offsets[(key + 1) * batch_size]]
        target = entry_ids[bag_offsets[route * batch_size] :]
        # As unsigned integers, negative ids are too large.
        limit = _unsigned(routes[route, ROW_COUNT] - 1 if routes[route, LOCATOR] == BY_ROW else -1)
        outside_count = 0
        for index in range(len(source)):
            is_outside = _unsigned(np.int64(source[index])) > limit
            target[index] = 0 if is_outside else source[index]
            outside_count += is_outside
        if outside_count:
            status[routes[route, BOUNDS_STATUS]] = route + 1
    return entry_ids, bag_offsets


@compiled
def _translate_ids(routes: ndarray, ranges: ndarray, ids: ndarray, bag_offsets: ndarray) -> tuple[ndarray, ndarray]:
    route_starts = bag_offsets[:: len(bag_offsets[1:]) // len(routes)]
    feature_indices = np.empty(len(ids), np.int32)
    for route in range(len(routes)):
        row_offset = ranges[routes[route, FIRST_RANGE], ROW_OFFSET] * (routes[route, LOCATOR] == BY_ROW)
        for entry in range(route_starts[route], route_starts[route + 1]):
            ids[_unsigned(entry)] += row_offset
            feature_indices[_unsigned(entry)] = routes[route, FEATURE_INDEX]
    return ids, feature_indices


@compiled
def _hash_id(value: int) -> int:
    """`seeds.hashed` for one id."""
    for multiplier in HASH_MULTIPLIERS:
        value = (((value >> 33) & 0x7FFFFFFF) ^ value) * multiplier
    return value


# An item is one id that will be sent, and its group is `owner * stack_count + stack`. The rows of `items`:
_ENTRY, _GROUP, _IS_FIRST, _FEATURE = range(4)


@compiled
def _list_items(
    routes: ndarray,
    ranges: ndarray,
    ids: ndarray,
    routing_keys: ndarray,
    bag_offsets: ndarray,
    stack_count: int,
    world_size: int,
) -> tuple[ndarray, ndarray]:
    """Return the items and each entry's item. The items' `ids` become rows of their stacks, in place."""
    batch_size = (len(bag_offsets) - 1) // len(routes)
    items = np.empty((4, len(ids) + 1), np.int32)
    item_entries, item_groups, item_is_first = items[_ENTRY], items[_GROUP], items[_IS_FIRST]
    entry_items = np.empty(len(ids), np.int32)
    previous_bags = np.full(world_size * stack_count, -1, np.int64)  # By group.
    item_count = route = 0
    while route < len(routes):
        fields = routes[route]
        first_range, range_count, locator = fields[FIRST_RANGE], fields[RANGE_COUNT], fields[LOCATOR]
        stack = fields[STACK_INDEX]
        route_stop = route + 1
        while route_stop < len(routes) and routes[route_stop, FIRST_RANGE] == first_range:
            route_stop += 1
        start, stop = bag_offsets[route * batch_size], bag_offsets[route_stop * batch_size]
        first_item = item_count
        if fields[REQUEST_KIND] == DISTINCT_ID:
            distinct_ids, inverse_indices = numbered(ids[start:stop])
            for index in range(stop - start):
                item = first_item + inverse_indices[index]
                entry_items[_unsigned(start + index)] = item
                item_entries[_unsigned(item)] = start + index
            item_count += len(distinct_ids)
        else:
            for index in range(stop - start):
                entry_items[_unsigned(start + index)] = first_item + index
                item_entries[_unsigned(first_item + index)] = start + index
            item_count += stop - start
        block_ranges = ranges[first_range : first_range + range_count]
        for item in range(first_item, item_count):
            entry = _unsigned(item_entries[_unsigned(item)])
            low, remaining = 0, range_count
            if range_count > 1:
                value = ids[entry]
                if locator != BY_ROW:
                    value = _hash_id(value) if locator == BY_HASH else routing_keys[entry]
                while remaining > 1:
                    half = remaining >> 1
                    low += half * (block_ranges[_unsigned(low + half - 1), LAST_VALUE] < value)
                    remaining -= half
            if locator == BY_ROW:
                ids[entry] += block_ranges[_unsigned(low), ROW_OFFSET]
            item_groups[_unsigned(item)] = block_ranges[_unsigned(low), OWNER_RANK] * stack_count + stack
            item_is_first[_unsigned(item)] = 1
        if fields[REQUEST_KIND] == BAG:
            for bag in range(route * batch_size, route_stop * batch_size):
                for entry in range(bag_offsets[_unsigned(bag)], bag_offsets[_unsigned(bag + 1)]):
                    item = _unsigned(first_item + entry - start)
                    group = _unsigned(item_groups[item])
                    item_is_first[item] = previous_bags[group] != bag
                    previous_bags[group] = bag
        if locator != BY_ROW:
            for index in range(route, route_stop):
                for entry in range(bag_offsets[index * batch_size], bag_offsets[(index + 1) * batch_size]):
                    items[_FEATURE, _unsigned(entry_items[_unsigned(entry)])] = routes[index, FEATURE_INDEX]
        route = route_stop
    return items[:, :item_count], entry_items


@compiled
def _sort_items(
    items: ndarray,
    ids: ndarray,
    entry_items: ndarray,
    reply_sizes: ndarray,
    no_ids: ndarray,
    has_raw_ids: bool,
    header: ndarray,
) -> tuple[ndarray, ...]:
    """Sort the items by group. `no_ids` has the dtype of the sorted ids."""
    item_count, stack_count = items.shape[1], len(reply_sizes)
    cursors = np.zeros((len(header) * stack_count, 4), np.int64)  # The next id, request and address; the reply size.
    for item in range(item_count):
        group = _unsigned(items[_GROUP, item])
        cursors[group, 0] += 1
        cursors[group, 1] += items[_IS_FIRST, item]
    id_total = request_total = address_total = 0
    for group in range(len(cursors)):
        owner, stack = divmod(group, stack_count)
        id_count, request_count = cursors[group, 0], cursors[group, 1]
        for column in range(STATUS_COUNT):
            header[owner, column] = header[0, column]
        header[owner, STATUS_COUNT + stack] = id_count
        header[owner, STATUS_COUNT + stack_count + stack] = request_count
        cursors[group, 0] = id_total
        cursors[group, 1] = request_total
        cursors[group, 2] = address_total
        cursors[group, 3] = reply_sizes[stack]
        id_total += id_count
        request_total += request_count
        address_total += request_count * reply_sizes[stack]
    sent_ids = np.empty(item_count, no_ids.dtype)
    id_entries = np.empty(item_count, np.int32)
    lengths = np.zeros(request_total, np.int32)
    item_id_indices = np.empty(item_count, np.int32)
    item_addresses = np.empty(item_count, np.int32)
    for item in range(item_count):
        group, entry, is_first = _unsigned(items[_GROUP, item]), items[_ENTRY, item], items[_IS_FIRST, item]
        id_index = cursors[group, 0]
        sent_ids[_unsigned(id_index)] = ids[_unsigned(entry)]
        id_entries[_unsigned(id_index)] = entry
        item_id_indices[item] = id_index
        item_addresses[item] = (cursors[group, 2] + 1) * is_first - 1
        cursors[group, 0] += 1
        cursors[group, 1] += is_first
        cursors[group, 2] += cursors[group, 3] * is_first
        lengths[_unsigned(cursors[group, 1] - 1)] += 1
    entry_addresses = np.empty(len(ids), np.int32)
    for entry in range(len(ids)):
        entry_addresses[entry] = item_addresses[_unsigned(entry_items[entry])]
    feature_indices = np.empty(item_count * has_raw_ids, np.int32)
    counts = np.zeros(item_count * has_raw_ids, np.int32)
    entry_id_indices = np.empty(len(ids) * has_raw_ids, np.int32)
    for item in range(len(feature_indices)):
        feature_indices[_unsigned(item_id_indices[item])] = items[_FEATURE, item]
    for entry in range(len(entry_id_indices)):
        entry_id_indices[entry] = item_id_indices[_unsigned(entry_items[entry])]
        counts[_unsigned(entry_id_indices[entry])] += 1
    return sent_ids, id_entries, lengths, feature_indices, counts, entry_id_indices, entry_addresses
