"""Each backend's requests, outputs and gradients against plain Python and autograd."""

from collections import Counter
from itertools import islice

import pytest
import torch

from shardwright.kernels.pooling.ops import ReplyMap
from shardwright.kernels.routing import routes
from shardwright.kernels.routing.routes import STATUS_COUNT

from .cases import draw_case

OPTIONS = {
    "pooled": {},
    "sequences": {"is_pooled": False},
    "raw_ids": {"has_raw_ids": True},
    "raw_sequences": {"has_raw_ids": True, "is_pooled": False},
    "rows_past_int32": {"first_row": 2**33},
    "no_ids": {"max_length": 0},
    "no_sequence_ids": {"max_length": 0, "is_pooled": False},
    "many_blocks": {"batch_size": 40, "max_length": 12, "world_size": 2},
}


def list_requests(case, requests):
    """Return (owner, stack, ids) for each request, as an owner would read the arrays."""
    stack_count, ids = case.table.stack_count, iter(requests.ids.tolist())
    lengths = iter([1] * len(requests.ids) if requests.lengths is None else requests.lengths.tolist())
    listed = []
    for owner, row in enumerate(requests.header[:, STATUS_COUNT:].tolist()):
        for stack in range(stack_count):
            group = [(owner, stack, list(islice(ids, next(lengths)))) for _ in range(row[stack_count + stack])]
            assert sum(len(request_ids) for _, _, request_ids in group) == row[stack]
            listed += group
    return listed


def list_expected_requests(case):
    expected, distinct = [], set()
    for fields, bags in zip(case.table.host_routes, case.bags):
        for bag in bags:
            if fields[routes.REQUEST_KIND] == routes.BAG:
                groups = {entry[:2] for entry in bag}
                expected += [(*group, [entry[2] for entry in bag if entry[:2] == group]) for group in groups]
            elif fields[routes.REQUEST_KIND] == routes.EACH_ID:
                expected += [(owner, stack, [value]) for owner, stack, value in bag]
            else:
                distinct |= {(fields[routes.FIRST_RANGE], *entry) for entry in bag}
    return expected + [(owner, stack, [value]) for _, owner, stack, value in distinct]


def get_row(value, width):
    return torch.arange(1, width + 1).mul(value % 1009 + 1).sin()


def assemble_with_autograd(case, requests, replies, weights):
    entries, outputs = iter(enumerate(requests.entry_addresses.tolist())), []
    for fields, bags in zip(case.table.host_routes, case.bags):
        width, rows = fields[routes.WIDTH], []
        for bag in bags:
            parts = [weights[e] * replies[4 * a : 4 * a + width] for e, a in islice(entries, len(bag)) if a >= 0]
            divisor = max(len(bag), 1) if fields[routes.IS_MEAN] else 1
            rows += [sum(parts, torch.zeros(width)) / divisor] if case.table.is_pooled else parts
        outputs.append(torch.stack(rows) if rows else torch.zeros(0, width))
    return [torch.cat(outputs, 1)] if case.table.is_pooled else outputs


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", OPTIONS)
def test_requests_and_outputs(backend, options, seed):
    routing_ops, pooling_ops, device = backend
    case = draw_case(seed, device, **OPTIONS[options])
    table, entry_count = case.table, case.inputs.entry_count
    requests = routing_ops.build_requests(table, case.inputs, case.create_header())
    listed = list_requests(case, requests)
    assert sorted(listed) == sorted(list_expected_requests(case))
    entries = [(route, entry) for route, bags in enumerate(case.bags) for bag in bags for entry in bag]
    sent = [(owner, stack, value) for owner, stack, ids in listed for value in ids]
    id_entries = requests.id_entries[: len(sent)].tolist()
    assert [entries[index][1] for index in id_entries] == sent
    if table.has_raw_ids:
        id_indices = requests.entry_id_indices[:entry_count].tolist()
        assert [sent[index] for index in id_indices] == [entry for _, entry in entries]
        assert dict(enumerate(requests.counts[: len(sent)].tolist())) == Counter(id_indices)
        assert requests.feature_indices[: len(sent)].tolist() == [entries[index][0] for index in id_entries]

    widths = table.host_stack_widths
    parts = [sum(get_row(value, widths[stack]) for value in ids) for _, stack, ids in listed]
    replies = torch.cat([torch.zeros(0), *parts]).requires_grad_()
    weights = torch.rand(entry_count, generator=torch.Generator().manual_seed(seed)).requires_grad_()
    for entry_weights in (None, weights) if table.is_pooled else (None,):
        reader_count = entry_count - len(sent) + len(listed)
        reply_map = ReplyMap(
            *(requests.bag_offsets, requests.entry_addresses, requests.sorted_entries),
            None if entry_weights is None else weights.detach().to(device),
            *(case.inputs.batch_size, entry_count, reader_count, len(replies)),
        )
        factors = torch.ones(entry_count) if entry_weights is None else weights
        expected = assemble_with_autograd(case, requests, replies, factors)
        actual = [torch.full_like(matrix, torch.nan, device=device) for matrix in expected]
        device_replies = replies.detach().to(device)
        pooling_ops.assemble_outputs(table, case.layout, reply_map, device_replies, actual)
        torch.testing.assert_close(actual, expected, check_device=False)
        if entry_weights is None and table.is_pooled:
            assert_sums_of_rows(case, expected[0])
        gradients = [torch.rand_like(matrix) for matrix in expected]
        loss = sum((matrix * gradient).sum() for matrix, gradient in zip(expected, gradients))
        expected_sums, expected_products = torch.autograd.grad(
            loss + 0 * (replies.sum() + weights.sum()), [replies, weights]
        )
        gradients = [gradient.to(device) for gradient in gradients]
        sums = pooling_ops.sum_gradients(table, case.layout, reply_map, gradients, 0.5)
        torch.testing.assert_close(sums.cpu() * 2, expected_sums, atol=1e-4, rtol=1e-5)
        if entry_weights is not None:
            products = pooling_ops.compute_weight_gradients(table, case.layout, reply_map, device_replies, gradients)
            torch.testing.assert_close(products.cpu(), expected_products, atol=1e-4, rtol=1e-5)


def assert_sums_of_rows(case, output):
    widths = case.table.host_routes[:, routes.WIDTH].tolist()
    for fields, bags, width, columns in zip(case.table.host_routes, case.bags, widths, output.split(widths, 1)):
        for bag, actual in zip(bags, columns):
            total = sum((get_row(value, width) for _, _, value in bag), torch.zeros(width))
            torch.testing.assert_close(actual, total / (max(len(bag), 1) if fields[routes.IS_MEAN] else 1))


def create_status(device):
    return torch.zeros(STATUS_COUNT, dtype=torch.int32, pin_memory=torch.device(device).type == "cuda")


@pytest.mark.parametrize("options", ["pooled", "raw_ids", "rows_past_int32", "no_ids"])
def test_local_ids_become_rows_of_their_stacks(backend, options):
    routing_ops, _, device = backend
    case, status = draw_case(0, device, **OPTIONS[options], world_size=1), create_status(device)
    ids, bag_offsets, feature_indices = routing_ops.translate_ids(case.table, case.inputs, status)
    assert ids.tolist() == [value for bags in case.bags for bag in bags for _, _, value in bag]
    assert bag_offsets.diff().tolist() == [len(bag) for bags in case.bags for bag in bags]
    assert ids.dtype == bag_offsets.dtype == case.table.id_dtype
    assert status.nonzero().flatten().tolist() == [routes.WARNED_ID] * (options in ("pooled", "rows_past_int32"))
    if case.table.has_raw_ids:
        assert feature_indices.tolist() == [route for route, bags in enumerate(case.bags) for bag in bags for _ in bag]


@pytest.mark.parametrize("column", [routes.NEGATIVE_LENGTH, routes.LENGTH_MISMATCH])
def test_invalid_lengths_set_the_status_for_every_owner(backend, column):
    routing_ops, _, device = backend
    case = draw_case(1, device)
    inputs, key = case.inputs, int(case.inputs.route_keys[0])
    if column == routes.NEGATIVE_LENGTH:
        inputs.offsets[key * inputs.batch_size + 3] = inputs.offsets[key * inputs.batch_size + 2] - 1
    else:
        inputs = inputs._replace(ids=inputs.ids[:1])
    header = routing_ops.build_requests(case.table, inputs, case.create_header()).header
    assert header[:, column].all()
    if column == routes.NEGATIVE_LENGTH:
        assert (inputs.route_keys[header[:, column] - 1] == key).all()
