"""Random route tables and batches, with a plain Python model of where each id goes."""

from bisect import bisect_left
from dataclasses import dataclass
from random import Random

import numpy as np
import torch

from shardwright.kernels.pooling.ops import OutputLayout
from shardwright.kernels.routing import routes
from shardwright.kernels.routing.routes import RouteInputs, RouteTable
from shardwright.kernels.seeds import hashed


@dataclass
class RoutingCase:
    table: RouteTable
    inputs: RouteInputs
    layout: OutputLayout
    bags: list  # By route and sample: (owner, stack, id to send) for each entry.

    def create_header(self):
        return self.inputs.ids.new_zeros(self.table.world_size, self.table.header_width, dtype=torch.int32)


def draw_case(
    seed, device, *, is_pooled=True, has_raw_ids=False, world_size=3, batch_size=7, max_length=5, first_row=0
):
    random, batch_random = Random(seed), Random(-seed)  # The routes do not depend on the batch's size.
    stack_widths = random.choice([[8], [4, 16], [132, 8]])
    key_count = 4
    lengths = [[batch_random.randint(0, max_length) for _ in range(batch_size)] for _ in range(key_count)]
    id_pool = [-(2**63), 2**63 - 1, -1, *(random.getrandbits(62) for _ in range(9))] if has_raw_ids else range(-1, 24)
    key_bags = [[[batch_random.choice(id_pool) for _ in range(length)] for length in row] for row in lengths]
    route_rows, range_rows, keys, bags = [], [], [], []
    for stack, width in enumerate(stack_widths):
        for _ in range(3):
            range_count = 1 if world_size == 1 else random.choice([1, 2, 5])
            locator = random.choice([routes.BY_HASH, routes.BY_ROUTING_KEY]) if has_raw_ids else routes.BY_ROW
            candidates = [random.getrandbits(64) - 2**63 for _ in range(9)] if locator == routes.BY_HASH else range(19)
            last_values = sorted(random.sample(candidates, range_count))
            owners = [random.randrange(world_size) for _ in last_values]
            row_offsets = [first_row + 20 * len(range_rows)] * range_count
            kind = random.choice([routes.DISTINCT_ID, routes.EACH_ID, *[routes.BAG] * 2 * is_pooled])
            for key in random.sample(range(key_count), random.randint(1, 2)):
                fields = [kind, stack, len(range_rows), range_count, locator, 20, routes.WARNED_ID, len(route_rows)]
                route_rows.append([*fields, width, is_pooled and random.random() < 0.3])
                keys.append(key)
                bags.append(
                    [
                        [_locate_id(value, locator, last_values, owners, row_offsets, stack) for value in bag]
                        for bag in key_bags[key]
                    ]
                )
            range_rows += zip(last_values, owners, row_offsets)
    arrays = np.array(route_rows, np.int64), np.array(range_rows, np.int64)
    table = RouteTable(*arrays, stack_widths, first_row + 20 * len(range_rows), world_size, is_pooled, device)
    ids = torch.tensor([value for row in key_bags for bag in row for value in bag], dtype=torch.int64, device=device)
    offsets = torch.tensor(np.cumsum([0, *np.ravel(lengths)]), dtype=torch.int32, device=device)
    starts = np.cumsum([0, *(sum(lengths[key]) for key in keys)])
    route_arrays = torch.tensor(keys, device=device), torch.tensor(starts, dtype=torch.int32, device=device)
    inputs = RouteInputs(ids, offsets, batch_size, *route_arrays, int(starts[-1]), ids % 19 if has_raw_ids else None)
    widths = arrays[0][:, routes.WIDTH].tolist()
    layout = OutputLayout(range(len(widths)), [0] * len(widths), widths)
    if is_pooled:
        layout = OutputLayout([0] * len(widths), np.cumsum([0, *widths[:-1]]), [sum(widths)])
    return RoutingCase(table, inputs, layout, bags)


def _locate_id(value, locator, last_values, owners, row_offsets, stack):
    if locator == routes.BY_ROW:
        value = value if 0 <= value < 20 else 0
    search_value = int(hashed(torch.tensor(value))) if locator == routes.BY_HASH else value
    search_value = value % 19 if locator == routes.BY_ROUTING_KEY else search_value
    index = bisect_left(last_values[:-1], search_value)
    return owners[index], stack, value + row_offsets[index] * (locator == routes.BY_ROW)
