from unittest import mock

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode, construct_cache_state
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen

from shardwright.kernels.tbe.rows import TbeRowStore
from tests.kernels.tbe.rows_helpers import build_cpu_tbe

CACHED = EmbeddingLocation.MANAGED_CACHING
needs_cuda_build = pytest.mark.skipif(
    not (
        torch.cuda.is_available() and torch._C._dispatch_has_kernel_for_dispatch_key("fbgemm::lxu_cache_flush", "CUDA")
    ),
    reason="needs a GPU and FBGEMM's CUDA build",
)


@pytest.mark.parametrize("precision", [SparseType.FP32, SparseType.FP16])
@pytest.mark.parametrize("initial_value", [None, 0.5])
@pytest.mark.parametrize(
    "optimizer", [EmbOptimType.EXACT_SGD, EmbOptimType.EXACT_ADAGRAD, EmbOptimType.EXACT_ROWWISE_ADAGRAD]
)
def test_write_rows_changes_only_its_rows(precision, initial_value, optimizer):
    tbe = build_cpu_tbe(6, 4, optimizer=optimizer, weights_precision=precision)
    if initial_value:
        tbe.initial_accumulator_value = initial_value
    states = [state.fill_(1) for table in tbe.split_optimizer_states() for state in table]
    TbeRowStore(tbe).write_rows(torch.tensor([4, 1]), torch.full((2, 4), 3.0))
    assert tbe.split_embedding_weights()[0].tolist() == [[value] * 4 for value in (0, 3, 0, 0, 3, 0)]
    for state in states:
        assert state.reshape(6, -1).mean(1).tolist() == [1, initial_value or 0, 1, 1, initial_value or 0, 1]


def test_cached_copies_are_rewritten_where_fbgemm_would_read_them():
    # The cache's shape and numbering come from FBGEMM's constructor. The lookup replaces its CUDA kernel, which returns
    # set x ways + way for the entry of lxu_cache_state that equals the row's number, or -1.
    specs = [(11, 4, CACHED, ComputeDevice.CUDA)]
    cuda_tbe, tbe = SplitTableBatchedEmbeddingBagsCodegen(specs, device="meta", cache_sets=2), build_cpu_tbe(11, 4)
    first = construct_cache_state([11], [CACHED], [0]).cache_hash_size_cumsum[0]
    tbe.embedding_specs = specs
    tbe.lxu_cache_weights, tbe.lxu_cache_state = torch.zeros(cuda_tbe.lxu_cache_weights.shape), torch.full((2, 32), -1)
    tbe.lxu_cache_state[1, 3], tbe.lxu_cache_state[0, 5] = first + 2, first + 4

    def lookup_lines(numbers, state, _invalid):
        matches = state.flatten() == numbers[:, None]
        return torch.where(matches.any(1), matches.int().argmax(1), -1).int()

    store, rows = TbeRowStore(tbe), torch.tensor([2, 9])
    with mock.patch.object(torch.ops.fbgemm, "lxu_cache_lookup", lookup_lines):
        store.write_rows(rows, torch.ones(2, 4))
        restore_rows = store.snapshot_rows(rows)
        store.write_rows(rows, torch.zeros(2, 4))
        assert not tbe.lxu_cache_weights.any()
        restore_rows()
    assert tbe.lxu_cache_weights.nonzero().tolist() == [[35, column] for column in range(4)]
    assert tbe.split_embedding_weights()[0].any(1).nonzero().flatten().tolist() == [2, 9]


@needs_cuda_build
@pytest.mark.parametrize("optimizer", [EmbOptimType.EXACT_SGD, EmbOptimType.EXACT_ROWWISE_ADAGRAD, EmbOptimType.ADAM])
def test_a_written_row_is_new_in_the_uvm_cache(optimizer):
    tbe = SplitTableBatchedEmbeddingBagsCodegen(
        [(1000, 8, CACHED, ComputeDevice.CUDA)],
        optimizer=optimizer,
        pooling_mode=PoolingMode.NONE,
        uvm_host_mapped=True,
    )
    ids, offsets = torch.tensor([5, 6], device="cuda"), torch.tensor([0, 2], device="cuda")
    tbe(ids, offsets).sum().backward()
    expected = tbe(ids, offsets).detach()
    tbe.split_embedding_weights()[0][5] = 3  # All that TorchRec's eviction does.
    assert torch.equal(tbe(ids, offsets), expected)
    store = TbeRowStore(tbe)
    store.write_rows(ids[:1], torch.full((1, 8), 3.0, device="cuda"))
    expected[0] = 3
    assert torch.equal(tbe(ids, offsets), expected)
    assert all(not state[5].any() and state[6].any() for state in store.get_row_tensors()[1:])
