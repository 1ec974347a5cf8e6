"""A save that returns can be loaded, and a load that returns is whole: under kills, I/O errors and other writers."""

import itertools
import random
import threading
from contextlib import chdir, suppress
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.testing import assert_close

from shardwright.sharders import CheckpointError, load_checkpoint, save_checkpoint
from shardwright.sharders.checkpoint.directory import Directory
from tests.sharders.checkpoint.durability_helpers import DISK_FULL, count_data_files, save_with_torch
from tests.sharders.checkpoint.fault_injection import (
    FailAt,
    ProcessKilled,
    build_model,
    clear_memory_filesystem,
    intercept_file_operations,
    load_version,
    save_version,
)
from tests.sharders.checkpoint.jobs import Job
from tests.sharders.checkpoint.rank_checks import create_rank_test

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Cannot delete", "ignore:Detected an")


@pytest.fixture(params=["", "memory://"], ids=["local", "memory"])
def location(request, tmp_path):
    """fsspec's memory file system shows a file while it is written, so there `.metadata` can be torn."""
    yield f"{request.param}{tmp_path}"
    clear_memory_filesystem()


def load_with_torch(location):
    dcp.load(state := {"model": build_model(10**6).state_dict(), "version": 0}, checkpoint_id=location)
    assert_close(state["model"], build_model(state["version"]).state_dict())
    return state["version"]


@pytest.mark.parametrize("save_previous", [save_version, save_with_torch, None])
@pytest.mark.parametrize("error", [ProcessKilled(), DISK_FULL], ids=["kill", "disk full"])
def test_save_interrupted_at_each_operation_leaves_a_whole_checkpoint(location, error, save_previous):
    versions, failed_operations = [], set()
    for index in itertools.count():
        clear_memory_filesystem()
        directory, fault, allowed_versions = f"{location}/{index}", FailAt(index, error), {2}
        if save_previous:
            save_previous(directory, 1)
        try:
            with intercept_file_operations(fault):
                save_version(directory, 2)
        except (ProcessKilled, CheckpointError) as raised:
            assert error is not DISK_FULL or "No space left on device" in str(raised)
            allowed_versions.add(1 if save_previous else None)
        try:
            versions.append(load_version(directory))
        except CheckpointError as raised:
            assert "no finished checkpoint" in str(raised)
            versions.append(None)
        assert versions[-1] in allowed_versions
        if save_previous and Directory(directory).is_local:
            assert load_with_torch(directory) == versions[-1]
        save_version(directory, 3)
        assert (load_version(directory), count_data_files(directory)) == (3, 1)
        if not fault.has_fired:
            break
        failed_operations.add(fault.failed_operation)
    assert failed_operations > {"open", "write"}
    assert len(list(itertools.groupby(versions))) == 2


@pytest.mark.parametrize("error", [ProcessKilled(), DISK_FULL], ids=["kill", "disk full"])
def test_failures_while_writing_data_do_not_accumulate_files(location, error):
    save_version(location, 1)
    for _ in range(4):
        fault = FailAt(3, error)

        def fail_in_write(operation, fault=fault):
            if operation == "write" or fault.has_fired:
                fault(operation)

        with intercept_file_operations(fail_in_write), pytest.raises((ProcessKilled, CheckpointError)):
            save_version(location, 2)
        assert count_data_files(location) == (1 if error is DISK_FULL else 2)
    assert load_version(location) == 1


class ScheduledWriter(threading.Thread):
    """A save that performs one file operation for each call of `step`."""

    def __init__(self, location, version, fault):
        super().__init__(daemon=True)
        self.location, self.version, self.fault = location, version, fault
        self.resumed, self.paused = threading.Semaphore(0), threading.Semaphore(0)
        self.is_done = self.has_returned = False
        self.start()

    def run(self):
        self.resumed.acquire()
        with suppress(ProcessKilled, CheckpointError):
            save_version(self.location, self.version)
            self.has_returned = True
        self.is_done = True
        self.paused.release()

    def step(self):
        self.resumed.release()
        assert self.paused.acquire(timeout=60)

    @staticmethod
    def pause(operation):
        if isinstance(writer := threading.current_thread(), ScheduledWriter):
            writer.paused.release()
            writer.resumed.acquire()
            writer.fault(operation)


@pytest.mark.parametrize("seed", range(40))
def test_interleaved_writers_always_leave_a_whole_checkpoint(location, seed):
    generator, has_faults = random.Random(seed), seed % 2
    save_version(location, 0)
    with intercept_file_operations(ScheduledWriter.pause):
        errors = [generator.choice([ProcessKilled(), DISK_FULL]) for _ in range(generator.choice([2, 3]))]
        faults = [FailAt(generator.randrange(70) if has_faults else 10**6, error) for error in errors]
        writers = [ScheduledWriter(location, version, fault) for version, fault in enumerate(faults, 1)]
        while running := [writer for writer in writers if not writer.is_done]:
            writer = generator.choice(running)
            for _ in range(generator.choice([1, 2, 5, 15, 35])):
                if not writer.is_done:
                    writer.step()
            version = load_version(location)
            assert version or not any(writer.has_returned for writer in writers)
    assert has_faults or writers[version - 1].has_returned


def test_torch_can_overwrite_a_checkpoint_and_a_copy_can_restore_it(tmp_path):
    save_version(tmp_path, 1)
    backup = {path: path.read_bytes() for path in tmp_path.iterdir()}
    save_with_torch(tmp_path, 2)
    assert load_version(tmp_path) == 2
    save_version(tmp_path, 3)
    for path, data in backup.items():
        path.write_bytes(data)
    assert load_version(tmp_path) == 1


def check_subset_of_ranks_cannot_replace_a_checkpoint(directory):
    own_group = dist.new_subgroups(1)[0]
    for placement in ("exchange", "table"):
        job = Job(placement).train(0)
        save_checkpoint(directory, *job.parts, extra={"step": 1})
        if dist.get_rank() == 0:
            with pytest.raises(CheckpointError, match="saved only in part"):
                save_checkpoint(directory, job.model, process_group=own_group)
        assert load_checkpoint(directory, *job.parts) == {"step": 1}


def check_missing_mount_is_refused(directory):
    job, mount = Job("rows").train(0), directory / str(dist.get_rank())
    mount.mkdir(parents=True)
    save_checkpoint(directory / "0/checkpoint", *job.parts, extra={"step": 1})
    with chdir(mount), pytest.raises(CheckpointError, match=r"Rank 1.*mount missing"):
        save_checkpoint("checkpoint", *job.parts, extra={"step": 2})
    assert load_checkpoint(directory / "0/checkpoint", *job.parts) == {"step": 1}
    save_checkpoint(directory / "1/checkpoint", *job.parts, extra={"step": 3})
    with chdir(mount), pytest.raises(CheckpointError, match="different checkpoints"):
        load_checkpoint("checkpoint", *job.parts)


def check_failure_of_the_second_rank_at_each_operation_raises_on_both(directory):
    job = Job("rows")
    save_checkpoint(directory, job.model, extra={"step": 1})
    failed_operations = set()
    for index in itertools.count():
        fault = FailAt(index if dist.get_rank() else 10**6, DISK_FULL)
        try:
            with intercept_file_operations(fault):
                save_checkpoint(directory, job.model, extra={"step": 2})
            break
        except CheckpointError as error:
            assert "Rank 1: OSError: [Errno 28] No space left" in str(error)
        assert (count_data_files(directory), load_checkpoint(directory, job.model)) == (2, {"step": 1})
        failed_operations.add(fault.failed_operation)
    assert dist.get_rank() == 0 or failed_operations >= {"open", "write", "fsync"}
    assert load_checkpoint(directory, job.model) == {"step": 2}


def check_the_model_device_is_selected_before_object_collectives(directory):
    job = Job("rows")
    with mock.patch("shardwright.sharders.checkpoint.ranks.select_rank_device") as select_rank_device:
        save_checkpoint(directory, job.model)
        load_checkpoint(directory, job.model)
    assert select_rank_device.call_args_list == [mock.call(None, torch.device("cpu"))] * 2


test_on_ranks = create_rank_test(globals())


def test_numpy_scalars_are_saved_and_loaded(tmp_path):
    extra = {"rate": np.cos(1.0), "step": np.int64(3)}
    save_checkpoint(tmp_path, build_model(1), extra=extra)
    assert load_checkpoint(tmp_path, build_model(2)) == extra


def test_a_failed_save_keeps_a_copy_of_only_torchs_files(tmp_path):
    save_version(tmp_path, 1)
    for path in tmp_path.iterdir():
        if path.name != ".metadata" and path.suffix != ".distcp":
            path.unlink()

    def fail_to_write(operation):
        if operation == "write" and next(write_counts):
            raise DISK_FULL

    write_counts = itertools.count()
    with intercept_file_operations(fail_to_write), pytest.raises(CheckpointError, match="No space"):
        save_version(tmp_path, 2)
    assert load_version(tmp_path) == 1
