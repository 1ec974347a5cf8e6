"""TorchRec's own model tests, on CPU ranks, with our planner and sharders. Those that it keeps for GPUs run too."""

import contextlib
import copy
import io
import traceback
from collections import defaultdict
from functools import cache
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed.test_utils import test_model_parallel as several_ranks
from torchrec.distributed.test_utils import test_model_parallel_base as one_rank
from torchrec.distributed.test_utils import test_sharding as sharding

from support.ranks import run_ranks
from tests.torchrec_cases.swap import get_seeded_test, list_test_names, patch_torchrec_defaults

NEEDS_UVM = "it asks for the UVM caching kernel, which needs a GPU"
EXCEPTIONS = {
    "test_sharding_multiple_kernels": NEEDS_UVM,
    "test_sharding_multiple_kernels_concat_merge": NEEDS_UVM,
    "test_numerical_equivalence_between_kernel_types": NEEDS_UVM,
    "test_rowwise_adagrad_numerical_equivalence": NEEDS_UVM,
    "test_load_state_dict_cw_multiple_shards": "it asserts the plan: one shard for every min_partition columns",
    "test_initialize_torch_state_error_includes_table_name": "it calls a private method of TorchRec's module",
    "test_sharding_ebc_validate_input_only_once": "it expects TorchRec's log line; every batch is validated here",
    "test_sharding_grid_8gpu": "eight ranks take too long; test_sharding_grid runs the same on four",
}
ONE_RANK = (one_rank.ModelParallelSparseOnlyBase, one_rank.ModelParallelStateDictBase)
CASES = (*ONE_RANK, several_ranks._ModelParallelBase)


def _capture_traceback(run):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            run()
    except Exception:
        return traceback.format_exc()
    return None


def _list_included_tests(case):
    return [name for name in list_test_names(case) if name not in EXCEPTIONS]


def _run_on_one_rank():
    def run(case, name):
        instance = case(name)
        instance.backend = "gloo"
        instance.setUp()
        get_seeded_test(case, name)(instance)

    with patch_torchrec_defaults(), patch.object(dist, "init_process_group"):  # The rank has its group already.
        return {
            name: _capture_traceback(lambda: run(case, name))  # noqa: B023
            for case in ONE_RANK
            for name in _list_included_tests(case)
        }


def _record_jobs():
    """By cluster shape, each test's examples. TorchRec would start new ranks for each one."""
    jobs, case = defaultdict(list), CASES[-1]
    for name in _list_included_tests(case):

        def record(callable, world_size, backend, name=name, **arguments):
            jobs[world_size, arguments["local_size"] or world_size].append((name, copy.deepcopy(arguments)))

        instance = case(name)
        instance.backend = "cpu"  # Under the name "gloo", TorchRec skips row shards and variable batches.
        instance._run_multi_process_test = record
        instance.setUp()
        with patch_torchrec_defaults(), contextlib.redirect_stdout(io.StringIO()):
            get_seeded_test(case, name)(instance)
    return jobs


def _run_jobs(jobs):
    place = dist.group.WORLD, torch.device("cpu"), dist.get_rank(), dist.get_world_size()
    failures = {}
    with patch_torchrec_defaults():
        for name, arguments in jobs:
            failure = _capture_traceback(lambda: sharding.sharding_single_rank_test_single_process(*place, **arguments))  # noqa: B023
            failures[name] = failures.get(name) or (failure and f"{arguments}\n{failure}")
    return failures


@cache
def _collect_failures():
    (failures,) = run_ranks(_run_on_one_rank, world=1)  # One of them reads the log.
    (jobs,) = run_ranks(_record_jobs, world=1, quiet=True)  # TorchRec's setUp changes its process.
    for (world, local), some in jobs.items():
        for found in run_ranks(_run_jobs, some, world=world, local=local, quiet=True, timeout_seconds=240):
            failures |= {name: failures.get(name) or failure for name, failure in found.items()}
    return failures


@pytest.mark.parametrize("name", [name for case in CASES for name in _list_included_tests(case)])
def test_torchrecs_test_passes_with_ours(name):
    assert _collect_failures()[name] is None, _collect_failures()[name]


def test_each_exception_is_one_of_torchrecs_tests():
    assert EXCEPTIONS.keys() <= {name for case in CASES for name in list_test_names(case)}
