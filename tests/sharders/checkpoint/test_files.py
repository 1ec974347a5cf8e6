"""Killed saves, files of earlier versions, and a process with no process group."""

import os
import signal
import tarfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.testing import assert_close

from shardwright.sharders import CheckpointError, load_checkpoint, save_checkpoint
from shardwright.sharders.checkpoint import commit, records, writer
from support.ranks import run_ranks
from tests.sharders.checkpoint import first_release, second_release
from tests.sharders.checkpoint.jobs import Job

RELEASES = {"first_release": {}, "second_release": second_release.EXTRA}


def kill_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def save_twice_and_get_killed(directory):
    job = Job("exchange").train(0)
    save_checkpoint(directory, *job.parts, extra={"step": 1})
    job.train(1)
    with mock.patch.object(commit.Transaction, "commit", kill_process):  # Every rank has written its data by then.
        save_checkpoint(directory, *job.parts, extra={"step": 2})


def resume_and_fail_to_save(directory):
    job = Job("table", seed=1)
    assert load_checkpoint(directory, *job.parts) == {"step": 1}
    assert_close(job.outputs(), Job("table").train(0).outputs())
    full_disk = mock.patch.object(os, "fsync", side_effect=OSError("No space left") if dist.get_rank() else None)
    with full_disk, pytest.raises(CheckpointError, match=r"Rank 1.*No space left"):
        save_checkpoint(directory, *job.train(1).parts, extra={"step": 2})
    assert load_checkpoint(directory, *job.parts) == {"step": 1}
    save_checkpoint(directory, *job.parts, extra={"step": 3})
    return load_checkpoint(directory, *job.parts)


def test_a_killed_or_failed_save_leaves_the_last_checkpoint_and_the_next_one_tidies_up(tmp_path):
    with pytest.raises((ProcessExitedException, ProcessRaisedException)):
        run_ranks(save_twice_and_get_killed, tmp_path)
    assert len(list(tmp_path.glob("*.distcp"))) == 4
    assert run_ranks(resume_and_fail_to_save, tmp_path) == [{"step": 3}] * 2
    assert len(list(tmp_path.glob("*.distcp"))) == 2


def resume_earlier_releases(directory):
    for release in RELEASES:
        model, optimizer = first_release.build(first_release.TODAY)
        extra = load_checkpoint(directory / release, model, optimizer)
        assert_close(first_release.outputs(model), extra.pop("outputs"))
        first_release.train(model, optimizer)
        assert_close(first_release.outputs(model), extra.pop("outputs one step later"))
        assert extra == RELEASES[release]
        hashing = first_release.build(first_release.TODAY, input_hash_func=lambda ids, size: ids * 3 % size)
        with pytest.raises(CheckpointError, match=r"'user'.*saved with no input_hash_func"):
            load_checkpoint(directory / release, *hashing)
    return True


def test_checkpoints_of_earlier_releases_resume_on_another_plan_and_world_size(tmp_path):
    for release in RELEASES:
        with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as archive:
            archive.extractall(tmp_path / release, filter="data")
    assert run_ranks(resume_earlier_releases, tmp_path, world=3) == [True] * 3


class Odd(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.table, self.norm, self.note = nn.Embedding(70 + seed, 4).half(), nn.BatchNorm1d(3), {1: seed}
        self.transposed = nn.Parameter(torch.rand(9, 40).t())
        self.wide = nn.Parameter(torch.rand(2, 300).bfloat16())
        self.register_buffer("flags", torch.rand(5) > 0.5)
        self.register_buffer("nothing", torch.empty(0, 3))
        self.norm.num_batches_tracked += 1 + seed

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "save", [save_checkpoint, lambda directory, model: dcp.save({"model": model.state_dict()}, checkpoint_id=directory)]
)
def test_one_process_keeps_tensors_of_any_form(save, tmp_path, monkeypatch):
    for module in (records, writer):
        monkeypatch.setattr(module, "CHUNK_BYTES", 100)
    saved, loaded = Odd(0), Odd(1)
    added = loaded.table.weight[70:].clone()
    save(tmp_path, saved)
    load_checkpoint(tmp_path, loaded, allow_growth=True)
    expected = saved.state_dict() | {"table.weight": torch.cat([saved.table.weight, added])}
    assert_close(loaded.state_dict(), expected, rtol=0, atol=0)
