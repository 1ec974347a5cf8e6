"""FBGEMM's CUDA kernels fail on some empty inputs that its CPU kernels take. These mocks fail on them too."""

from unittest import mock

import torch
from torchrec import KeyedJaggedTensor

from support.differential import sharded
from support.differential.cases import Case, Collection, Table
from support.differential.layouts import Trial

from .launch import run_trials, summarize_failures


def run_with_cuda_limits(trial):
    permute, bucketize = KeyedJaggedTensor.permute, torch.ops.fbgemm.block_bucketize_sparse_features

    def permute_nonempty_keys(batch, indices, *args):
        assert indices, "keyed_jagged_index_select_dim1 cannot select no keys"
        return permute(batch, indices, *args)

    def bucketize_nonempty_bags(lengths, *args, **options):
        assert lengths.numel(), "block_bucketize_sparse_features needs a bag"
        return bucketize(lengths, *args, **options)

    with (
        mock.patch.object(KeyedJaggedTensor, "permute", permute_nonempty_keys),
        mock.patch.object(torch.ops.fbgemm, "block_bucketize_sparse_features", bucketize_nonempty_bags),
    ):
        return sharded.run_trial(trial)


def test_no_kernel_receives_an_empty_input_that_cuda_rejects():
    collections = tuple(
        Collection((Table(f"t{index}", 17, 8, (f"f{index}",), init="ramp"),), kind, variable_batch=is_variable)
        for index, (kind, is_variable) in enumerate(
            [("bags", True), ("bags", False), ("zch_bags", False), ("sequences", True)]
        )
    )
    case = Case(0, collections, split="idle", sample_count=1)
    trials = [Trial(case, "2", layout) for layout in ("row_exchange", "row_wise")]
    assert summarize_failures(run_trials(trials, run_trial=run_with_cuda_limits)) == ""
