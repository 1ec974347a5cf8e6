"""Puts our planner and sharders in the place of TorchRec's, inside the tests that TorchRec installs."""

import inspect
import unittest
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import hypothesis
from torchrec.distributed import model_parallel
from torchrec.distributed.test_utils import test_model_parallel, test_model_parallel_base, test_sharding

from shardwright.planner import Planner
from shardwright.sharders import default_sharders
from shardwright.sharders.plain import BagSharder


class OneLayout(BagSharder):
    """Offers one sharding type on one kernel, as TorchRec's test sharders do."""

    def __init__(self, sharding_type, kernel, *args):
        super().__init__(*args)
        # On CPU, FBGEMM builds plain tables for the UVM kernels.
        self._layout = sharding_type, "fused" if "uvm" in kernel else kernel

    def sharding_types(self, compute_device_type):
        return [self._layout[0]]

    def compute_kernels(self, sharding_type, compute_device_type):
        return [self._layout[1]]


def _test_sharder(sharder_type, sharding_type, kernel_type, *args, **options):
    assert sharder_type == "embedding_bag_collection"
    torchrec_sharder = test_sharding.create_test_sharder(sharder_type, sharding_type, kernel_type, *args, **options)
    return OneLayout(sharding_type, kernel_type, torchrec_sharder.fused_params, torchrec_sharder.qcomm_codecs_registry)


@contextmanager
def patch_torchrec_defaults():
    names = {
        "EmbeddingShardingPlanner": partial(Planner, quiet=True, effort=0.05),
        "get_default_sharders": default_sharders,
    }
    with ExitStack() as stack:
        for module in (model_parallel, test_sharding, test_model_parallel_base):
            for name in names.keys() & vars(module).keys():
                stack.enter_context(patch.object(module, name, names[name]))
        for module in (test_model_parallel, test_model_parallel_base):
            stack.enter_context(patch.object(module, "create_test_sharder", _test_sharder))
        yield


def list_test_names(case):
    return unittest.TestLoader().getTestCaseNames(case)


def get_seeded_test(case, name):
    """The test with fixed examples, and without its demand for GPUs."""
    test = getattr(case, name)
    if getattr(test, "__unittest_skip__", False):
        test = inspect.unwrap(test, stop=lambda each: each is not test)
    return hypothesis.seed(0)(test) if hypothesis.is_hypothesis_test(test) else test
