"""The arrays that the routing and pooling primitives share.

A *route* is one column block of one output feature. An *entry* is one id on one route; entries are numbered route by
route. A *request* is a bag of ids for which the owner returns one vector, its *reply*.
"""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

# Columns of `RouteTable.routes`.
REQUEST_KIND = 0
STACK_INDEX = 1
FIRST_RANGE = 2  # Routes with the same first range read the same column block, and are adjacent.
RANGE_COUNT = 3
LOCATOR = 4
ROW_COUNT = 5
BOUNDS_STATUS = 6  # The status column that reports an id outside [0, ROW_COUNT).
FEATURE_INDEX = 7
WIDTH = 8
IS_MEAN = 9
ROUTE_FIELD_COUNT = 10

# Values of REQUEST_KIND.
BAG = 0  # One request for each non-empty part of a bag that has one owner.
DISTINCT_ID = 1
EACH_ID = 2

# Values of LOCATOR: the value that selects an id's range.
BY_ROW = 0
BY_HASH = 1
BY_ROUTING_KEY = 2

# Columns of `RouteTable.ranges`. A value belongs to its route's first range whose LAST_VALUE is not below it.
LAST_VALUE = 0
OWNER_RANK = 1
ROW_OFFSET = 2  # The row in the owner's stack, minus the id.
RANGE_FIELD_COUNT = 3

# Columns of a status row. A status is 0, or 1 + the index of a route that it applies to.
NEGATIVE_LENGTH = 0
LENGTH_MISMATCH = 1
FATAL_ID = 2
WARNED_ID = 3
IGNORED_ID = 4
WEIGHTS_REQUIRE_GRAD = 5
STATUS_COUNT = 6


class RouteTable:
    """A collection's routes and row ranges, which depend only on the plan."""

    def __init__(
        self,
        routes: ndarray,
        ranges: ndarray,
        stack_widths: Sequence[int],
        max_stack_rows: int,
        world_size: int,
        is_pooled: bool,
        device: torch.device,
    ) -> None:
        self.host_routes = routes
        self.host_ranges = ranges
        self.routes = torch.from_numpy(routes).to(device)
        self.ranges = torch.from_numpy(ranges).to(device)
        self.route_count = len(routes)
        self.world_size = world_size
        self.is_pooled = is_pooled
        self.max_stack_rows = max_stack_rows
        self.max_range_count = int(routes[:, RANGE_COUNT].max())
        self.has_raw_ids = bool((routes[:, LOCATOR] != BY_ROW).any())
        self.has_bag_requests = bool((routes[:, REQUEST_KIND] == BAG).any())
        self.has_id_requests = bool((routes[:, REQUEST_KIND] != BAG).any())
        self.has_means = bool(routes[:, IS_MEAN].any())
        self.id_dtype = torch.int64 if self.has_raw_ids or max_stack_rows >= 2**31 else torch.int32
        self.stack_count = len(stack_widths)
        self.max_width = max(stack_widths)
        self.address_unit = gcd(4, *stack_widths)  # Replies are addressed in units of this many values.
        self.host_stack_widths = np.array(stack_widths, np.int64)
        self.stack_widths = torch.from_numpy(self.host_stack_widths).to(device)
        self.header_width = STATUS_COUNT + 2 * self.stack_count


class RouteInputs(NamedTuple):
    """A batch with `batch_size` bags for each key."""

    ids: Tensor
    offsets: Tensor
    batch_size: int
    route_keys: Tensor  # The index of each route's key in the batch.
    route_starts: Tensor  # Each route's first entry, and then the number of entries. It may be strided.
    entry_count: int
    routing_keys: Tensor | None  # One for each id. Only BY_ROUTING_KEY routes read them.


class LocalEntries(NamedTuple):
    """The entries of a collection whose rows are all on this rank."""

    ids: Tensor  # Rows of their stacks, or raw ids.
    bag_offsets: Tensor  # By route and sample, in the dtype of `ids`.
    feature_indices: Tensor | None  # With raw ids only.


class Requests(NamedTuple):
    """Requests in order of owner and then stack. Arrays are int32, and may be longer than the counts in `header`."""

    header: Tensor  # A row for each owner: the status, each stack's id count, and each stack's request count.
    ids: Tensor  # Rows of the owners' stacks, or raw ids, as `RouteTable.id_dtype`.
    id_entries: Tensor  # For each of `ids`, an entry that it stands for.
    lengths: Tensor | None  # The number of ids in each request, if any route has BAG requests.
    feature_indices: Tensor | None  # With raw ids: for each of `ids`, its FEATURE_INDEX,
    counts: Tensor | None  # the number of entries that it stands for,
    entry_id_indices: Tensor | None  # and for each entry, its index in `ids`.
    bag_offsets: Tensor  # The first entry of each bag, by route and sample.
    entry_addresses: Tensor  # The address of each entry's reply, or -1 if an earlier entry of its bag has it.
    sorted_entries: Tensor | None = None  # The layout is the backend's own. Its backward pass reads it.


def get_entry_bags(bag_offsets: Tensor, entry_count: int) -> Tensor:
    """Return `route * batch_size + sample` for each entry."""
    entries = torch.arange(entry_count, dtype=bag_offsets.dtype, device=bag_offsets.device)
    return torch.searchsorted(bag_offsets[1:-1], entries, right=True)


def get_entry_positions(inputs: RouteInputs, entry_routes: Tensor) -> Tensor:
    """Return each entry's index in `inputs.ids`."""
    shifts = inputs.offsets[inputs.route_keys * inputs.batch_size] - inputs.route_starts[:-1]
    positions = torch.arange(inputs.entry_count, device=entry_routes.device) + shifts[entry_routes]
    return positions.clamp_(0, max(len(inputs.ids) - 1, 0))
