"""Runs a module's `check_*` functions in one launch of ranks, and reports each as a test of its own."""

import importlib
import traceback

import pytest
import torch.distributed as dist

from support.ranks import run_ranks


def _run_checks(module_name, names, directory, set_up):
    """Stop at the first failure, after which the ranks' collectives may no longer match."""
    module = importlib.import_module(module_name)
    if set_up:
        set_up()
    for name in names:
        try:
            getattr(module, name)(directory / name)
        except BaseException:
            (directory / f"{name}.{dist.get_rank()}.failed").write_text(traceback.format_exc())
            raise
        (directory / f"{name}.{dist.get_rank()}.passed").touch()


def create_rank_test(namespace, world_size=2, set_up=None):
    names, directories = [name for name in namespace if name.startswith("check_")], []

    @pytest.mark.parametrize("name", names)
    def test_on_ranks(name, request, tmp_path):
        if not directories or not list(directories[-1].glob(f"{name}.*")):
            selected = {item.callspec.params["name"] for item in request.session.items if item.obj is test_on_ranks}
            remaining = [other for other in names[names.index(name) :] if other in selected]
            directories.append(tmp_path)
            try:
                run_ranks(_run_checks, namespace["__name__"], remaining, tmp_path, set_up, world=world_size, quiet=True)
            except Exception:
                if not list(tmp_path.glob("*.failed")):
                    raise
        failures = [path.read_text() for path in directories[-1].glob(f"{name}.*.failed")]
        assert not failures, "\n".join(failures)
        assert len(list(directories[-1].glob(f"{name}.*.passed"))) == world_size

    return test_on_ranks
