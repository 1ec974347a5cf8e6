"""`RoutingOps` for CUDA: one sort of all entries, between three Triton kernels. None synchronizes with the host."""

# Triton reads annotations as types of its own.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..compiling.lanes_cuda import lanes
from ..seeds import HASH_MULTIPLIERS
from . import routes
from .ops import RoutingOps
from .routes import LocalEntries, Requests, RouteInputs, RouteTable

BLOCK_SIZE = 1024
# Rows of `Requests.sorted_entries`. The last three list the entries that read a reply, in order of its address.
ENTRY_BAGS, READER_ENTRIES, READER_BAGS, READER_ADDRESSES = map(tl.constexpr, range(4))

_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, HASH_MULTIPLIERS)
ROUTE_FIELD_COUNT = tl.constexpr(routes.ROUTE_FIELD_COUNT)
REQUEST_KIND = tl.constexpr(routes.REQUEST_KIND)
RANGE_COUNT = tl.constexpr(routes.RANGE_COUNT)
BAG = tl.constexpr(routes.BAG)
_STACK_INDEX = tl.constexpr(routes.STACK_INDEX)
_FIRST_RANGE = tl.constexpr(routes.FIRST_RANGE)
_LOCATOR = tl.constexpr(routes.LOCATOR)
_ROW_COUNT = tl.constexpr(routes.ROW_COUNT)
_BOUNDS_STATUS = tl.constexpr(routes.BOUNDS_STATUS)
_FEATURE_INDEX = tl.constexpr(routes.FEATURE_INDEX)
_DISTINCT_ID = tl.constexpr(routes.DISTINCT_ID)
_BY_HASH = tl.constexpr(routes.BY_HASH)
_RANGE_FIELD_COUNT = tl.constexpr(routes.RANGE_FIELD_COUNT)
_LAST_VALUE = tl.constexpr(routes.LAST_VALUE)
_OWNER_RANK = tl.constexpr(routes.OWNER_RANK)
_ROW_OFFSET = tl.constexpr(routes.ROW_OFFSET)
_NEGATIVE_LENGTH = tl.constexpr(routes.NEGATIVE_LENGTH)
_LENGTH_MISMATCH = tl.constexpr(routes.LENGTH_MISMATCH)
_STATUS_COUNT = tl.constexpr(routes.STATUS_COUNT)


class CudaRoutingOps(RoutingOps):
    def translate_ids(self, table: RouteTable, inputs: RouteInputs, status: Tensor) -> LocalEntries:
        ids, offsets, batch_size, route_keys, route_starts, entry_count, _ = inputs
        bag_count = table.route_count * batch_size
        entry_ids = ids.new_empty(entry_count, dtype=table.id_dtype)
        bag_offsets = entry_ids.new_empty(bag_count + 1)
        feature_indices = ids.new_empty(entry_count, dtype=torch.int32) if table.has_raw_ids else None
        _translate_ids_kernel[(max(entry_count, bag_count) // BLOCK_SIZE + 1,)](
            *(ids, offsets, route_keys, route_starts, table.routes, table.ranges),
            *(status, entry_ids, bag_offsets, feature_indices),
            *(route_starts.stride(0), table.route_count, batch_size, ids.shape[0], entry_count),
            BLOCK_SIZE,
            num_warps=8,
        )
        return LocalEntries(entry_ids, bag_offsets, feature_indices)

    def build_requests(self, table: RouteTable, inputs: RouteInputs, header: Tensor) -> Requests:
        ids, offsets, batch_size, route_keys, route_starts, entry_count, routing_keys = inputs
        bag_count = table.route_count * batch_size
        block_count = entry_count // BLOCK_SIZE + 1
        capacity = block_count * BLOCK_SIZE
        group_bits = (table.world_size * table.stack_count - 1).bit_length()
        payload_bits = 62 - group_bits if table.has_raw_ids else max(table.max_stack_rows, entry_count).bit_length()
        keys = ids.new_empty(entry_count, dtype=torch.int32 if group_bits + payload_bits < 31 else torch.int64)
        entry_ids, sent_ids = ids.new_empty(2, capacity, dtype=table.id_dtype).unbind()
        buffers = header.new_empty(7 if table.has_raw_ids else 4, capacity).unbind()
        block_sums, id_entries, entry_addresses, lengths, *raw_id_buffers = buffers
        feature_indices, counts, entry_id_indices = raw_id_buffers or (None, None, None)
        request_lengths = lengths if table.has_bag_requests else None
        sorted_entries = header.new_empty(4, capacity)
        bag_offsets = header.new_empty(bag_count + 1)
        _compute_keys_kernel[(max(entry_count, bag_count) // BLOCK_SIZE + 1,)](
            *(ids, offsets, routing_keys, route_keys, route_starts, table.routes, table.ranges),
            *(header, keys, entry_ids, sorted_entries, bag_offsets, request_lengths, counts),
            *(route_starts.stride(0), table.route_count, batch_size, ids.shape[0], entry_count),
            *(table.stack_count, table.max_range_count, payload_bits),
            BLOCK_SIZE,
            num_warps=8,
        )
        keys, order = keys.sort(stable=True)
        sizes = entry_count, table.stack_count, payload_bits
        _sum_blocks_kernel[(block_count,)](
            *(keys, order, entry_ids, table.stack_widths, header, block_sums),
            *(*sizes, table.world_size),
            table.has_raw_ids,
            BLOCK_SIZE,
        )
        _write_requests_kernel[(block_count,)](
            *(keys, order, entry_ids, table.stack_widths, header, block_sums, table.routes),
            *(sent_ids, id_entries, request_lengths, feature_indices, counts, entry_id_indices),
            *(entry_addresses, sorted_entries),
            *(*sizes, batch_size),
            BLOCK_SIZE,
            num_warps=8,
        )
        return Requests(
            *(header, sent_ids, id_entries, request_lengths, feature_indices, counts, entry_id_indices),
            *(bag_offsets, entry_addresses, sorted_entries),
        )


# Specializing on a size or on the alignment of a slice would compile during training.
_jit_kernel = triton.jit(
    do_not_specialize=[
        *("route_stride", "route_count", "batch_size", "id_count", "entry_count"),
        *("stack_count", "max_range_count", "payload_bits", "world_size"),
    ],
    do_not_specialize_on_alignment=["ids_ptr", "offsets_ptr", "routing_keys_ptr", "route_starts_ptr", "header_ptr"],
)


@triton.jit
def _search_offsets(offsets_ptr, stride, count, value, mask):
    """Return the last index below `count` whose offset is at most `value`."""
    low = tl.zeros(value.shape, tl.int32)
    while count > 1:
        half = count >> 1
        low += tl.where(tl.load(offsets_ptr + (low + half) * stride, mask, other=0) <= value, half, 0)
        count -= half
    return low


@triton.jit
def _write_bag_offsets(
    bag, offsets_ptr, route_keys_ptr, route_starts_ptr, status_ptr, bag_offsets_ptr, route_stride, route_count,
    batch_size, id_count, entry_count,
):  # fmt: skip
    mask = bag <= route_count * batch_size
    route = tl.minimum(bag.to(tl.int32) // batch_size, route_count - 1)
    sample = bag - route * batch_size
    key_offsets_ptr = offsets_ptr + tl.load(route_keys_ptr + route) * batch_size
    start = tl.load(key_offsets_ptr + sample, mask, other=0)
    stop = tl.load(key_offsets_ptr + tl.minimum(sample + 1, batch_size), mask, other=0)
    offset = tl.load(route_starts_ptr + route * route_stride) + start - tl.load(key_offsets_ptr)
    tl.store(bag_offsets_ptr + bag, tl.minimum(tl.maximum(offset, 0), entry_count), mask)
    is_outside = (start < 0) | (stop > id_count) | ((sample == batch_size) & (offset != entry_count))
    is_outside |= (bag == 0) & (offset != 0)
    column = tl.where(stop < start, _NEGATIVE_LENGTH, _LENGTH_MISMATCH)
    tl.store(status_ptr + column, route + 1, mask & ((stop < start) | is_outside))


@triton.jit
def _read_entries(
    entry, ids_ptr, offsets_ptr, route_keys_ptr, route_starts_ptr, routes_ptr, status_ptr, route_stride, route_count,
    batch_size, id_count, entry_count, HAS_RAW_IDS: tl.constexpr,
):  # fmt: skip
    """Return each entry's route, a pointer to its key's offsets, its position in the batch, and its id."""
    mask = entry < entry_count
    route = _search_offsets(route_starts_ptr, route_stride, route_count, entry, mask)
    key_offsets_ptr = offsets_ptr + tl.load(route_keys_ptr + route) * batch_size
    position = entry - tl.load(route_starts_ptr + route * route_stride) + tl.load(key_offsets_ptr)
    value = tl.load(ids_ptr + position, mask & (position >= 0) & (position < id_count), other=0).to(tl.int64)
    if not HAS_RAW_IDS:
        fields_ptr = routes_ptr + route * ROUTE_FIELD_COUNT
        is_outside = (value < 0) | (value >= tl.load(fields_ptr + _ROW_COUNT))
        tl.store(status_ptr + tl.load(fields_ptr + _BOUNDS_STATUS, is_outside, other=0), route + 1, mask & is_outside)
        value = tl.where(is_outside, 0, value)
    return route, key_offsets_ptr, position, value


@_jit_kernel
def _translate_ids_kernel(
    ids_ptr, offsets_ptr, route_keys_ptr, route_starts_ptr, routes_ptr, ranges_ptr,
    status_ptr, entry_ids_ptr, bag_offsets_ptr, feature_indices_ptr,
    route_stride, route_count, batch_size, id_count, entry_count, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    index = lanes(BLOCK_SIZE)
    _write_bag_offsets(
        index, offsets_ptr, route_keys_ptr, route_starts_ptr, status_ptr, bag_offsets_ptr, route_stride, route_count,
        batch_size, id_count, entry_count,
    )  # fmt: skip
    route, _, _, value = _read_entries(
        index, ids_ptr, offsets_ptr, route_keys_ptr, route_starts_ptr, routes_ptr, status_ptr, route_stride,
        route_count, batch_size, id_count, entry_count, feature_indices_ptr is not None,
    )  # fmt: skip
    fields_ptr = routes_ptr + route * ROUTE_FIELD_COUNT
    if feature_indices_ptr is not None:
        tl.store(feature_indices_ptr + index, tl.load(fields_ptr + _FEATURE_INDEX), index < entry_count)
    else:
        value += tl.load(ranges_ptr + tl.load(fields_ptr + _FIRST_RANGE) * _RANGE_FIELD_COUNT + _ROW_OFFSET)
    tl.store(entry_ids_ptr + index, value, index < entry_count)


@triton.jit
def _hash_ids(value):
    """`seeds.hashed`."""
    value = (((value >> 33) & 0x7FFFFFFF) ^ value) * _FIRST_MULTIPLIER
    return (((value >> 33) & 0x7FFFFFFF) ^ value) * _SECOND_MULTIPLIER


@_jit_kernel
def _compute_keys_kernel(
    ids_ptr, offsets_ptr, routing_keys_ptr, route_keys_ptr, route_starts_ptr, routes_ptr, ranges_ptr,
    header_ptr, keys_ptr, entry_ids_ptr, entry_bags_ptr, bag_offsets_ptr, lengths_ptr, counts_ptr,
    route_stride, route_count, batch_size, id_count, entry_count, stack_count, max_range_count, payload_bits,
    BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """A key has the group (owner and stack), a bit that is 0 for DISTINCT_ID, and the request's identity."""
    entry = lanes(BLOCK_SIZE)
    mask = entry < entry_count
    _write_bag_offsets(
        entry, offsets_ptr, route_keys_ptr, route_starts_ptr, header_ptr, bag_offsets_ptr, route_stride, route_count,
        batch_size, id_count, entry_count,
    )  # fmt: skip
    route, key_offsets_ptr, position, value = _read_entries(
        entry, ids_ptr, offsets_ptr, route_keys_ptr, route_starts_ptr, routes_ptr, header_ptr, route_stride,
        route_count, batch_size, id_count, entry_count, counts_ptr is not None,
    )  # fmt: skip
    sample = _search_offsets(key_offsets_ptr, 1, batch_size, position, mask)
    fields_ptr = routes_ptr + route * ROUTE_FIELD_COUNT
    first_range = tl.load(fields_ptr + _FIRST_RANGE)
    search_value = value
    if counts_ptr is not None:
        search_value = _hash_ids(value)
        # Ids whose truncated hashes collide are told apart after the sort.
        identity = (search_value + first_range) & ((tl.full([], 1, tl.int64) << payload_bits) - 1)
        if routing_keys_ptr is not None:
            routing_key = tl.load(routing_keys_ptr + position, mask & (position >= 0) & (position < id_count), other=0)
            search_value = tl.where(tl.load(fields_ptr + _LOCATOR) == _BY_HASH, search_value, routing_key)
        tl.store(counts_ptr + entry, 0, mask)
    range_ptr = ranges_ptr + first_range * _RANGE_FIELD_COUNT
    remaining = tl.load(fields_ptr + RANGE_COUNT).to(tl.int32)
    while max_range_count > 1:
        half = remaining >> 1
        last_value = tl.load(range_ptr + (half - 1) * _RANGE_FIELD_COUNT + _LAST_VALUE, half > 0, other=0)
        range_ptr += tl.where(last_value < search_value, half * _RANGE_FIELD_COUNT, 0)
        remaining -= half
        max_range_count -= max_range_count >> 1
    if counts_ptr is None:
        value += tl.load(range_ptr + _ROW_OFFSET)
        identity = value
    kind = tl.load(fields_ptr + REQUEST_KIND)
    first_entry = tl.minimum(tl.maximum(entry - position + tl.load(key_offsets_ptr + sample), 0), entry)
    identity = tl.where(kind == _DISTINCT_ID, identity, tl.where(kind == BAG, first_entry, entry))
    group = tl.load(range_ptr + _OWNER_RANK) * stack_count + tl.load(fields_ptr + _STACK_INDEX)
    tl.store(keys_ptr + entry, ((group * 2 + (kind != _DISTINCT_ID)) << payload_bits) | identity, mask)
    tl.store(entry_ids_ptr + entry, value, mask)
    tl.store(entry_bags_ptr + entry, route * batch_size + sample, mask)
    if lengths_ptr is not None:
        tl.store(lengths_ptr + entry, 0, mask)


@triton.jit
def _is_request_start(index, keys_ptr, order_ptr, entry_ids_ptr, entry_count, payload_bits, HAS_RAW_IDS: tl.constexpr):
    """It is true for `index == entry_count`."""
    is_inner = (index > 0) & (index < entry_count)
    key = tl.load(keys_ptr + index, is_inner, other=0)
    is_start = key != tl.load(keys_ptr + index - 1, is_inner, other=1)
    if HAS_RAW_IDS:
        may_collide = ~is_start & (((key >> payload_bits) & 1) == 0)
        value = tl.load(entry_ids_ptr + tl.load(order_ptr + index, may_collide, other=0), may_collide, other=0)
        previous = tl.load(entry_ids_ptr + tl.load(order_ptr + index - 1, may_collide, other=0), may_collide, other=0)
        is_start |= value != previous
    return is_start


@triton.jit
def _classify_entries(
    index, keys_ptr, order_ptr, entry_ids_ptr, stack_widths_ptr, entry_count, stack_count, payload_bits,
    HAS_RAW_IDS: tl.constexpr,
):  # fmt: skip
    """Return each sorted entry's group, whether it is in a bag, starts a request or is sent, and its reply size."""
    mask = index < entry_count
    prefix = (tl.load(keys_ptr + index, mask, other=0) >> payload_bits).to(tl.int32)
    is_bag = (prefix & 1) == 1
    is_first = mask & _is_request_start(
        index, keys_ptr, order_ptr, entry_ids_ptr, entry_count, payload_bits, HAS_RAW_IDS
    )
    reply_size = (tl.load(stack_widths_ptr + (prefix >> 1) % stack_count) // 4).to(tl.int32)
    return prefix >> 1, is_bag, is_first, is_first | is_bag, reply_size


@_jit_kernel
def _sum_blocks_kernel(
    keys_ptr, order_ptr, entry_ids_ptr, stack_widths_ptr, header_ptr, block_sums_ptr,
    entry_count, stack_count, payload_bits, world_size, HAS_RAW_IDS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Count each block's requests, sent ids and reply sizes, and copy the status to every owner's header."""
    _, _, is_first, is_sent, reply_size = _classify_entries(
        lanes(BLOCK_SIZE), keys_ptr, order_ptr, entry_ids_ptr, stack_widths_ptr, entry_count, stack_count,
        payload_bits, HAS_RAW_IDS,
    )  # fmt: skip
    block, block_count = tl.program_id(0), tl.num_programs(0)
    tl.store(block_sums_ptr + block, tl.sum(is_first.to(tl.int32)))
    tl.store(block_sums_ptr + block_count + block, tl.sum(is_sent.to(tl.int32)))
    tl.store(block_sums_ptr + 2 * block_count + block, tl.sum(tl.where(is_first, reply_size, 0)))
    column = tl.arange(0, 8)
    status = tl.load(header_ptr + column, column < _STATUS_COUNT)
    for owner in range(block + 1, world_size, block_count):
        tl.store(header_ptr + owner * (_STATUS_COUNT + 2 * stack_count) + column, status, column < _STATUS_COUNT)


@triton.jit
def _sum_prefix(block_sums_ptr, values, BLOCK_SIZE: tl.constexpr):
    """Return the inclusive prefix sums of `values` over all blocks."""
    earlier = tl.zeros([BLOCK_SIZE], tl.int32)
    for start in range(0, tl.program_id(0), BLOCK_SIZE):
        block = start + tl.arange(0, BLOCK_SIZE)
        earlier += tl.load(block_sums_ptr + block, block < tl.program_id(0), other=0)
    return tl.sum(earlier) + tl.cumsum(values.to(tl.int32), 0)


@triton.jit
def _store_run_length(target_ptr, start, stop, is_first, is_last):
    """Set a zeroed target to the last entry's `stop` minus the first entry's `start`. Integer sums are exact."""
    tl.store(target_ptr, stop - start, is_first & is_last)
    tl.atomic_add(target_ptr, tl.where(is_first, -start, stop), is_first != is_last, sem="relaxed")


@_jit_kernel
def _write_requests_kernel(
    keys_ptr, order_ptr, entry_ids_ptr, stack_widths_ptr, header_ptr, block_sums_ptr, routes_ptr,
    sent_ids_ptr, id_entries_ptr, lengths_ptr, feature_indices_ptr, counts_ptr, entry_id_indices_ptr,
    entry_addresses_ptr, sorted_entries_ptr,
    entry_count, stack_count, payload_bits, batch_size, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    index = lanes(BLOCK_SIZE).to(tl.int32)
    mask = index < entry_count
    group, is_bag, is_first, is_sent, reply_size = _classify_entries(
        index, keys_ptr, order_ptr, entry_ids_ptr, stack_widths_ptr, entry_count, stack_count, payload_bits,
        counts_ptr is not None,
    )  # fmt: skip
    is_last = mask & _is_request_start(
        index + 1, keys_ptr, order_ptr, entry_ids_ptr, entry_count, payload_bits, counts_ptr is not None
    )
    block_count = tl.num_programs(0)
    request_total = _sum_prefix(block_sums_ptr, is_first, BLOCK_SIZE)
    id_total = _sum_prefix(block_sums_ptr + block_count, is_sent, BLOCK_SIZE)
    address = _sum_prefix(block_sums_ptr + 2 * block_count, tl.where(is_first, reply_size, 0), BLOCK_SIZE) - reply_size
    entry = tl.load(order_ptr + index, mask, other=0)
    bag = tl.load(sorted_entries_ptr + entry, mask, other=0)
    tl.store(sent_ids_ptr + id_total - 1, tl.load(entry_ids_ptr + entry, is_sent), is_sent)
    tl.store(id_entries_ptr + id_total - 1, entry, is_sent)

    is_reader = mask & (is_first | ~is_bag)
    tl.store(entry_addresses_ptr + entry, tl.where(is_reader, address, -1), mask)
    capacity = block_count.to(tl.int64) * BLOCK_SIZE
    reader_ptr = sorted_entries_ptr + (index + request_total - id_total)
    tl.store(reader_ptr + READER_ENTRIES * capacity, entry, is_reader)
    tl.store(reader_ptr + READER_BAGS * capacity, bag, is_reader)
    tl.store(reader_ptr + READER_ADDRESSES * capacity, address, is_reader)

    if lengths_ptr is not None:
        _store_run_length(
            lengths_ptr + request_total - 1, index, index + 1, is_first, tl.where(is_bag, is_last, is_first)
        )
    if counts_ptr is not None:
        _store_run_length(counts_ptr + id_total - 1, index, index + 1, is_sent, is_last | is_bag)
        feature_index = tl.load(routes_ptr + bag // batch_size * ROUTE_FIELD_COUNT + _FEATURE_INDEX)
        tl.store(feature_indices_ptr + id_total - 1, feature_index, is_sent)
        tl.store(entry_id_indices_ptr + entry, id_total - 1, mask)

    group_shift = payload_bits + 1
    starts_group = mask & (group != tl.load(keys_ptr + index - 1, mask & (index > 0), other=-1) >> group_shift)
    ends_group = mask & (group != tl.load(keys_ptr + index + 1, index + 1 < entry_count, other=-1) >> group_shift)
    cell_ptr = header_ptr + group // stack_count * (_STATUS_COUNT + 2 * stack_count) + _STATUS_COUNT
    cell_ptr += group % stack_count
    _store_run_length(cell_ptr, id_total - 1, id_total, starts_group, ends_group)
    _store_run_length(cell_ptr + stack_count, request_total - 1, request_total, starts_group, ends_group)
