"""A chain of incremental saves is compared with the live model, and with a full save of the same model."""

import itertools
import random
import sys
from contextlib import suppress
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.testing import assert_close

from shardwright.sharders import CheckpointError, default_sharders, load_checkpoint, save_checkpoint
from shardwright.sharders.checkpoint import coordinator, patches
from shardwright.sharders.checkpoint.commit import read_manifest
from shardwright.sharders.checkpoint.directory import Directory
from shardwright.sharders.checkpoint.increments import _diff_entries
from shardwright.sharders.export import export_unsharded
from support.models import by_key, collection, one_id_each, shard, train
from tests.sharders.checkpoint.durability_helpers import DISK_FULL
from tests.sharders.checkpoint.fault_injection import (
    FailAt,
    ProcessKilled,
    clear_memory_filesystem,
    intercept_file_operations,
)
from tests.sharders.checkpoint.incremental_jobs import ROW_WISE_ADAGRAD, SparseJob, measure_written_bytes
from tests.sharders.checkpoint.jobs import PLACEMENTS
from tests.sharders.checkpoint.layouts_helpers import read_with_torch
from tests.sharders.checkpoint.rank_checks import create_rank_test

assert_equal = partial(assert_close, rtol=0, atol=0)


def save_increment(directory, job, **options):
    """Return the number of increments in the directory's chain."""
    if future := save_checkpoint(directory, *job.parts, incremental=True, **options):
        future.result()
    return len(read_manifest(Directory(directory)).ancestor_ids)


def assert_loads_as(directory, job, *args, **options):
    loaded = SparseJob(*args, seed=9, **options)
    load_checkpoint(directory, *loaded.parts)
    assert_equal(loaded.gather_state(), job.gather_state())


def check_chain_equals_a_full_save_under_any_plan(directory):
    placements = ["exchange", "table", "rows", "two blocks", "four blocks"]
    targets = {name: SparseJob(name, optimizer=ROW_WISE_ADAGRAD, seed=1) for name in placements}
    for source in placements:
        job = SparseJob(source, optimizer=ROW_WISE_ADAGRAD)
        assert [save_increment(directory / source, job.train(step)) for step in range(4)] == [0, 1, 2, 3]
        save_checkpoint(directory / "full", *job.parts)
        for name, target in targets.items():
            load_checkpoint(directory / "full", *target.parts)
            expected = target.gather_state()
            load_checkpoint(directory / source, *target.train(7).parts)
            assert_equal(target.gather_state(), expected, msg=f"{source} to {name}")
        load_checkpoint(directory / source, *targets[source].train(7).parts)
        assert_equal(targets[source].gather_state(), job.gather_state())


def check_one_percent_of_rows_writes_under_three_percent_of_the_bytes(directory):
    for is_zch in (False, True):
        job = SparseJob("rows" if is_zch else "exchange", is_zch, row_count=20_000).train(0, 1, id_count=30_000)
        full_bytes = measure_written_bytes(directory, partial(save_checkpoint, directory, *job.parts))
        job.train(2, 3, id_count=100)
        assert 0.005 < measure_written_bytes(directory, partial(save_increment, directory, job)) / full_bytes < 0.03


def check_zch_chain_resumes_exactly_and_loads_on_another_layout(directory):
    job, target = (
        SparseJob("rows", True, row_count=600).train(0, 1, id_count=500),
        SparseJob("table", True, row_count=600),
    )
    with mock.patch.object(patches, "MAX_TEMPORARY_BYTES", 300):
        assert [save_increment(directory / "chain", job.train(step)) for step in range(2, 7)] == [0, 1, 2, 3, 4]
        save_checkpoint(directory / "full", *job.parts)
        states = []
        for name in ("full", "chain"):
            load_checkpoint(directory / name, *target.parts)
            states.append(target.gather_state())
            export_unsharded(directory / name, directory / f"{name}{dist.get_rank()}")
        assert_equal(*states)
        assert_equal(*(read_with_torch(directory / f"{name}{dist.get_rank()}")["model"] for name in ("full", "chain")))
        resumed = SparseJob("rows", True, row_count=600)
        load_checkpoint(directory / "chain", *resumed.parts)
    assert_equal(resumed.train(7, 8).gather_state(), job.train(7, 8).gather_state())
    with mock.patch.object(coordinator, "MAX_INCREMENT_FRACTION", 0.9):
        assert save_increment(directory / "chain", resumed) == 5
    assert_loads_as(directory / "chain", job, "rows", True, row_count=600)


def check_chain_compacts_by_length_and_by_bytes(directory):
    job = SparseJob("exchange")
    with mock.patch.object(coordinator, "MAX_INCREMENT_COUNT", 2):
        assert [save_increment(directory, job.train(step)) for step in range(5)] == [0, 1, 2, 0, 1]
    assert len(list(directory.glob("*.distcp"))) == 4
    assert [save_increment(directory, job.train(step, id_count=900)) for step in range(3)] == [2, 3, 0]
    assert len(list(directory.glob("*.distcp"))) == 2
    assert_loads_as(directory, job, "exchange")


def check_each_directory_has_its_own_baseline(directory):
    job, generator = SparseJob("table"), random.Random(0)
    for step in range(20):
        target = directory / str(step if step < 8 else generator.randrange(8))
        save_increment(target, job.train(step))
        if step % 4 == 3:
            assert_loads_as(target, job, "table")


def check_save_is_full_when_the_baseline_is_unknown(directory):
    job, other = SparseJob("exchange"), SparseJob("rows", seed=1)
    assert [save_increment(directory, saver.train(0)) for saver in (job, job, other, job)] == [0, 1, 0, 0]
    load_checkpoint(directory, *other.parts)
    assert save_increment(directory, other.train(1)) == 0  # Another plan.
    load_checkpoint(directory, other.train(2).model)
    assert save_increment(directory, other) == 0  # The optimizer's state was not loaded.
    save_checkpoint(directory / "elsewhere", *job.parts)
    load_checkpoint(directory / "elsewhere", *other.parts)
    assert save_increment(directory, other) == 0
    assert_loads_as(directory, other, "rows")


def check_writes_outside_training_are_saved(directory):
    def overwrite_row(job):
        for part in job.model.state_dict()["sparse.embedding_bags.a.weight"].local_shards():
            part.tensor.detach()[-1] = 7

    def overwrite_row_of_parameter(job):
        with torch.no_grad():
            next(job.model.parameters())[13] = 8

    def scale_data(job):
        for parameter in job.model.parameters():
            parameter.data.mul_(2)

    job, other = SparseJob("exchange"), SparseJob("exchange", seed=1)
    writes = overwrite_row, overwrite_row_of_parameter, scale_data
    for write in (*writes, lambda job: job.model.load_state_dict(other.model.state_dict())):
        save_increment(directory, job)
        write(job.train(0))
        save_increment(directory, job)
        assert_loads_as(directory, job, "exchange")


def check_save_between_forward_and_backward_loses_no_row(directory):
    job = SparseJob("exchange")
    loss = sum(values.sum() for values in by_key(job.model(job.create_batch(0))).values())
    save_increment(directory, job)  # The first save, which starts the tracking.
    loss.backward()
    assert save_increment(directory, job) == 1
    assert_loads_as(directory, job, "exchange")


def check_accumulated_gradients_and_cached_rows_are_saved(directory):
    job = SparseJob("exchange", optimizer_in_backward=False)
    save_increment(directory, job.train(0, 1))
    job.train(2).parts[1].step()
    assert save_increment(directory, job) == 1
    assert_loads_as(directory, job, "exchange")
    job = SparseJob("exchange", kernel="adaptive_cache")
    assert [save_increment(directory, job.train(step, step)) for step in range(3)] == [0, 1, 2]
    assert_loads_as(directory, SparseJob("exchange").train(0, 0, 1, 1, 2, 2), "exchange")


def check_tracking_adds_few_python_calls_to_a_step(directory):
    def count_calls():
        batch, calls = job.create_batch(0), []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
        train(job.model, batch)
        sys.setprofile(None)
        return len(calls)

    job = SparseJob("exchange").train(0, 0)
    untracked_count = count_calls()
    save_increment(directory, job)
    assert 0 < count_calls() - untracked_count <= 8


def check_asynchronous_increment_is_a_snapshot(directory):
    job, twin = SparseJob("exchange"), SparseJob("exchange").train(0)
    save_increment(directory, job)
    future = save_checkpoint(directory, *job.train(0).parts, incremental=True, async_save=True)
    job.train(0, 1)
    future.result()
    assert_loads_as(directory, twin, "exchange")
    assert save_increment(directory, job, async_save=True) == 2
    assert_loads_as(directory, job, "exchange")


def check_torch_refuses_a_chain_and_a_missing_or_corrupt_link_is_refused(directory):
    job = SparseJob("rows")
    assert [save_increment(directory, job.train(step)) for step in range(3)] == [0, 1, 2]
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"model": job.model.state_dict()}, checkpoint_id=directory)
    for pattern, message in [
        ("__0_0000000002*", "is corrupt"),
        ("__0000000001*.manifest", "is corrupt"),
        ("", "missing"),
    ]:
        (path,) = directory.glob(pattern or "__1_0000000001*")
        original = path.read_bytes()
        dist.barrier()
        if dist.get_rank() == 0:
            path.write_bytes(original[:-99] + bytes([original[-99] ^ 1]) + original[-98:] if pattern else b"")
        dist.barrier()
        with pytest.raises(CheckpointError, match=message):
            load_checkpoint(directory, *job.parts)
        if dist.get_rank() == 0 and pattern:
            path.write_bytes(original)
    assert save_increment(directory, job) == 0
    assert_loads_as(directory, job, "rows")


def check_increment_interrupted_at_each_operation_loses_nothing(directory):
    """On the first rank alone, so that a kill can be simulated."""
    group = dist.new_group([0])
    if dist.get_rank():
        return
    model, loaded = (shard(collection({"a": 4000}), {"a": PLACEMENTS["rows"]}, default_sharders(), group) for _ in "ab")
    save = partial(save_checkpoint, model=model, incremental=True, process_group=group)

    def get_weights(source):
        return source.state_dict()["sparse.embedding_bags.a.weight"].local_shards()[0].tensor.detach().clone()

    for error, max_count in itertools.product([ProcessKilled(), DISK_FULL], [9, 1]):  # The second compacts.
        failed_operations = set()
        for index in itertools.count():
            clear_memory_filesystem()
            target, fault, versions = f"memory://{directory}/{error!r}/{max_count}/{index}", FailAt(index, error), []
            for version in range(4):
                train(model, one_id_each(a=[version, 100 + index]))
                versions.append(get_weights(model))
                with (
                    mock.patch.object(coordinator, "MAX_INCREMENT_COUNT", max_count),
                    intercept_file_operations(fault if version == 2 else id),
                    suppress(*((ProcessKilled, CheckpointError) if version == 2 else ())),
                ):
                    save(target, extra={"version": version})
                if version >= 2:
                    loaded_version = load_checkpoint(target, loaded, process_group=group)["version"]
                    assert loaded_version in ((1, 2) if version == 2 and fault.has_fired else (version,))
                    assert_equal(get_weights(loaded), versions[loaded_version])
            if not fault.has_fired:
                break
            failed_operations.add(fault.failed_operation)
        assert failed_operations > {"open", "write"}


test_on_ranks = create_rank_test(globals())


@pytest.mark.parametrize("seed", range(20))
def test_splice_of_any_two_buffers_reproduces_the_second(seed):
    generator = torch.Generator().manual_seed(seed)
    previous = {"rows": torch.randperm(30, generator=generator), "ids": torch.randint(2, (30,), generator=generator)}
    order = (torch.arange(30) + torch.randn(30, generator=generator) * seed / 4).argsort()
    current = {key: buffer[order] for key, buffer in previous.items()}
    current["ids"][seed] += 1
    inserted, removed = _diff_entries(previous, current, "rows", 0)
    for key in previous:
        assert np.array_equal(np.delete(previous[key].numpy(), removed), np.delete(current[key].numpy(), inserted))
    assert seed or (inserted.tolist(), removed.tolist()) == ([0], [0])
