"""Runs a test module's `check_*` functions in one launch of two ranks, on two simulated hosts."""

import traceback
from pathlib import Path

import pytest
import torch.distributed as dist

from support.ranks import run_ranks


def collect_checks(module_globals):
    return {name: check for name, check in module_globals.items() if name.startswith("check_")}


def run_checks(checks, directory):
    """The traceback of each check that fails. A check takes a directory that all ranks share."""
    errors = {}
    for name, check in checks.items():
        try:
            check(Path(directory, name))
        except (Exception, pytest.fail.Exception):
            errors[name] = traceback.format_exc()
            print(name, errors[name], flush=True)  # In case the other rank now waits in a collective.
        dist.barrier()
    return errors


def create_rank_test(checks):
    """A fixture, which must be named `errors_by_rank`, and a test with one case for each check."""

    @pytest.fixture(scope="module")
    def errors_by_rank(tmp_path_factory):
        return run_ranks(run_checks, checks, tmp_path_factory.mktemp("checks"), local=1)

    @pytest.mark.parametrize("name", checks)
    def test_check(name, errors_by_rank):
        for errors in errors_by_rank:
            assert name not in errors, errors[name]

    return errors_by_rank, test_check
