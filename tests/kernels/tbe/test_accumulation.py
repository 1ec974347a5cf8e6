"""Random sequences of operations on a `GradientAccumulator`, compared with torch's `embedding_bag` and Adagrad."""

import random

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import GlobalWeightDecayDefinition, WeightDecayMode
from torch.nn.functional import embedding_bag
from torch.testing import assert_close

from shardwright.kernels.tbe.accumulation import GradientAccumulator
from support.cache_scenarios import build_tbe_pair, get_row_tensors

CPU = torch.device("cpu")
ROW_COUNT, EMBEDDING_DIM = 200, 8
OPERATIONS = ("forward",) * 4 + ("backward",) * 4 + ("step",) * 3 + ("evaluate", "scale", "clamp", "discard", "evict")


def create_inputs(bag_count, device, is_weighted=False):
    lengths = torch.randint(4, (bag_count,))
    rows = (torch.rand(int(lengths.sum())) ** 2 * ROW_COUNT).int()
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
    return rows.to(device), offsets.to(device), torch.rand(len(rows), device=device) if is_weighted else None


def run_operations(seed, is_adaptive, device=CPU):
    generator, feature_count = random.Random(seed), 1 + seed % 3
    torch.manual_seed(seed)
    params = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "feature_table_map": [0] * feature_count}
    tbe = build_tbe_pair(device, ROW_COUNT, EMBEDDING_DIM, 0.3, **params)[not is_adaptive]
    accumulator, table = GradientAccumulator(tbe, device), get_row_tensors(tbe)[0].to(device, copy=True)
    table.grad = torch.zeros_like(table)
    optimizer = torch.optim.Adagrad([table], lr=0.05, eps=0.1)
    pending_passes = []
    for operation in generator.choices(OPERATIONS, k=60):
        inputs = create_inputs(feature_count * generator.randint(1, 5), device, generator.random() < 0.5)
        rows, offsets, weights = inputs
        if operation == "forward":
            # The gradient of per-sample weights reads the rows, so it is compared only if they have not changed.
            source, is_trained = table.clone().requires_grad_(), torch.ones(ROW_COUNT, 1, device=device)
            weights, expected_weights = (None if weights is None else weights.clone().requires_grad_() for _ in "ab")
            bags = embedding_bag(rows, source, offsets[:-1], mode="sum", per_sample_weights=expected_weights)
            expected = torch.cat(bags.chunk(feature_count), dim=1)
            output = accumulator.look_up(rows, offsets, weights)
            assert_close(output, expected)
            pending_passes.append((output, expected, source, is_trained, weights, expected_weights))
        elif operation == "backward" and pending_passes:
            output, expected, source, is_trained, weights, expected_weights = pending_passes.pop(0)
            torch.autograd.backward([output, expected], [torch.randn_like(output)] * 2)
            table.grad += source.grad * is_trained
            if weights is not None and torch.equal(source, table):
                assert_close(weights.grad, expected_weights.grad)
        elif operation == "step":
            accumulator.apply_gradients()
            optimizer.step()
            table.grad.zero_()
        elif operation == "evaluate":
            with torch.no_grad():
                accumulator.look_up(*inputs)
        elif operation == "scale":
            for gradient in (*accumulator.get_gradient_terms(), table.grad):
                gradient.mul_(0.5)
        elif operation == "clamp" and (sums := accumulator.sum_by_row()) is not None:
            sums.clamp_(-0.5, 0.5)
            table.grad.clamp_(-0.5, 0.5)
        elif operation == "discard":
            accumulator.discard_gradients()
            table.grad.zero_()
        elif operation == "evict":
            evicted_rows = rows.long().unique()
            accumulator.drop_rows(evicted_rows)
            for mask in (table.grad, *(pending[3] for pending in pending_passes)):
                mask[evicted_rows] = 0
    assert_close(get_row_tensors(tbe)[0].to(device), table)


@pytest.mark.parametrize("is_adaptive", [False, True])
def test_any_sequence_of_operations_trains_as_torch(is_adaptive):
    for seed in range(12):
        run_operations(seed, is_adaptive)


def build_accumulator(**params):
    return GradientAccumulator(build_tbe_pair(CPU, ROW_COUNT, EMBEDDING_DIM, 0.5, **params)[1], CPU)


def test_the_step_count_is_the_number_of_updates():
    accumulator = build_accumulator(
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        weight_decay_mode=WeightDecayMode.DECOUPLE_GLOBAL,
        global_weight_decay=GlobalWeightDecayDefinition(start_iter=100),
    )
    for step, micro_batch_count in enumerate((1, 3, 1, 2), start=1):
        for _ in range(micro_batch_count):
            accumulator.look_up(*create_inputs(4, CPU)).sum().backward()
        accumulator.apply_gradients()
        accumulator.apply_gradients()
        with torch.no_grad():
            accumulator.look_up(*create_inputs(4, CPU))
        assert (int(accumulator.tbe.iter), int(accumulator.tbe.iter_cpu)) == (step, step)


def test_one_micro_batch_needs_one_lookup():
    accumulator = build_accumulator()
    accumulator.look_up(*create_inputs(4, CPU)).sum().backward()
    accumulator.apply_gradients()
    assert accumulator.tbe.step == 1


def test_a_retained_graph_adds_its_gradient_again():
    accumulator = build_accumulator(learning_rate=1.0)
    initial_row = get_row_tensors(accumulator.tbe)[0][3].clone()
    loss = accumulator.look_up(torch.tensor([3]), torch.tensor([0, 1])).sum()
    loss.backward(retain_graph=True)
    accumulator.apply_gradients()
    loss.backward(retain_graph=True)
    loss.backward()
    accumulator.apply_gradients()
    assert_close(get_row_tensors(accumulator.tbe)[0][3], initial_row - 3)
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_a_gradient_that_changes_before_the_step_is_an_error():
    accumulator, gradient = build_accumulator(), torch.ones(4, EMBEDDING_DIM)
    accumulator.look_up(*create_inputs(4, CPU)).backward(gradient)
    gradient.zero_()
    with pytest.raises(RuntimeError, match="modified in place"):
        accumulator.apply_gradients()
