"""Asynchronous saves, the number of metadata entries, and checkpoints at fsspec URLs."""

import os
import threading
from concurrent.futures import wait
from contextlib import contextmanager
from unittest import mock

import fsspec
import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from moto.server import ThreadedMotoServer
from torch.testing import assert_close

from shardwright.planner.common.errors import InvalidInputError
from shardwright.sharders import CheckpointError, load_checkpoint, save_checkpoint
from shardwright.sharders.checkpoint.directory import Directory
from shardwright.sharders.export import export_for_training, export_unsharded
from support.models import one_id_each
from support.ranks import run_ranks
from tests.planner.cli.conftest import run  # noqa: F401
from tests.sharders.checkpoint.durability_helpers import DISK_FULL, count_data_files
from tests.sharders.checkpoint.fault_injection import (
    FailAt,
    ProcessKilled,
    build_model,
    intercept_file_operations,
    load_version,
    save_version,
)
from tests.sharders.checkpoint.incremental_jobs import SparseJob
from tests.sharders.checkpoint.jobs import MIXED, Job
from tests.sharders.checkpoint.rank_checks import create_rank_test
from tests.sharders.export.folders_helpers import build_small_zch


def block_background_thread(event):
    def wait_for_event(_operation):
        assert threading.current_thread() is threading.main_thread() or event.wait(60)

    return intercept_file_operations(wait_for_event)


def check_asynchronous_save_is_a_snapshot_while_training_continues(directory):
    for placement in ("table", "exchange", "four blocks"):
        job, loaded, extra = Job(placement, MIXED).train(0), Job(placement, MIXED, seed=1), {"seen": [0]}
        with block_background_thread(has_trained := threading.Event()):
            future = save_checkpoint(directory, *job.parts, extra=extra, async_save=True)
            job.train(1)
            extra["seen"].append(1)
            assert not future.done()
            has_trained.set()
            job.train(2)
        assert load_checkpoint(directory, *loaded.parts) == {"seen": [0]}  # It waits for the save.
        assert future.done() and future.result() is None
        assert_close(loaded.train(1, 2).outputs(), job.outputs())


def check_asynchronous_failure_reaches_every_rank(directory):
    def fail_in_background(_operation):
        if dist.get_rank() and threading.current_thread() is not threading.main_thread():
            raise DISK_FULL

    job = Job("exchange")
    save_checkpoint(directory, *job.parts, extra={"step": 1})
    with intercept_file_operations(fail_in_background):
        with pytest.raises(CheckpointError, match=r"Rank 1.*No space left"):
            save_checkpoint(directory, *job.parts, async_save=True).result()
        wait([save_checkpoint(directory, *job.parts, async_save=True)])
    with pytest.raises(CheckpointError, match=r"(?s)previous asynchronous save failed.*No space left"):
        save_checkpoint(directory, *job.parts)
    assert (load_checkpoint(directory, *job.parts), count_data_files(directory)) == ({"step": 1}, 2)
    with pytest.raises(CheckpointError, match="same values on every rank"):
        save_checkpoint(directory, *job.parts, async_save=dist.get_rank() == 0)


def check_metadata_does_not_grow_with_row_ranges(directory):
    job = SparseJob("exchange").train(0)
    assert len(job.model.state_dict()["sparse.embedding_bags.a.weight"].local_shards()) >= 5
    save_checkpoint(directory, *job.parts)
    entries = dcp.FileSystemReader(directory).read_metadata().state_dict_metadata
    assert [len(entry.chunks) for entry in entries.values() if hasattr(entry, "chunks")] == [1] * 4
    loaded = SparseJob("exchange", seed=1)
    dcp.load({"model": loaded.model.state_dict(), "optimizer": loaded.parts[1].state_dict()}, checkpoint_id=directory)
    assert_close(loaded.gather_state(), job.gather_state(), rtol=0, atol=0)


test_on_ranks = create_rank_test(globals())


@contextmanager
def use_s3_endpoint(endpoint_url):
    """Only dummy credentials and the loopback server are used, whatever the machine's AWS settings."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_DEFAULT_REGION": "us-east-1",
        "no_proxy": "127.0.0.1",
    }
    options = {"key": "testing", "secret": "testing", "endpoint_url": endpoint_url}
    with mock.patch.dict(os.environ, environment, clear=True), mock.patch.dict(fsspec.config.conf, s3=options):
        yield


@pytest.fixture(scope="module")
def s3_endpoint():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    with use_s3_endpoint(endpoint_url := f"http://127.0.0.1:{server.get_host_and_port()[1]}"):
        fsspec.filesystem("s3").call_s3("create_bucket", Bucket="bucket")
        yield endpoint_url
    server.stop()


@pytest.fixture(params=["memory", "s3"])
def url(request, tmp_path):
    if request.param == "s3":
        request.getfixturevalue("s3_endpoint")
    return f"{request.param}://bucket/{tmp_path.name}"


def save_chain_and_resume(endpoint_url):
    with use_s3_endpoint(endpoint_url):
        job, loaded = SparseJob("exchange"), SparseJob("two blocks", seed=1)
        for step in range(3):
            save_checkpoint("s3://bucket/chain", *job.train(step).parts, incremental=True, async_save=True).result()
        load_checkpoint("s3://bucket/chain", *loaded.parts)
        expected, actual = job.gather_state(), loaded.gather_state()
        for state in (expected, actual):
            for tensor in state.values():
                dist.all_reduce(tensor)
        assert_close(actual, expected, rtol=0, atol=0)
        return count_data_files("s3://bucket/chain")


def test_two_ranks_save_a_chain_to_s3(s3_endpoint):
    assert run_ranks(save_chain_and_resume, s3_endpoint, quiet=True) == [6, 6]


def test_save_to_s3_killed_at_each_operation_leaves_a_whole_checkpoint(s3_endpoint):
    save_version(url := "s3://bucket/killed", version := 0)
    for index in range(1000):
        try:
            with intercept_file_operations(fault := FailAt(index, ProcessKilled())):
                save_version(url, index + 1)
            break
        except ProcessKilled:
            version, previous_version = load_version(url), version
            assert version in (previous_version, index + 1)
    assert not fault.has_fired and (load_version(url), count_data_files(url)) == (index + 1, 1)


def test_mistyped_bucket_is_not_created(s3_endpoint):
    with pytest.raises(CheckpointError, match="bucket does not exist"):
        save_version("s3://bucklet/checkpoint", 1)
    assert fsspec.filesystem("s3").ls("", refresh=True) == ["bucket"]


def test_unknown_protocol_is_named():
    with pytest.raises(CheckpointError, match="nosuchprotocol"):
        save_version("nosuchprotocol://checkpoint", 1)


def test_export_reads_and_writes_urls(url, run):  # noqa: F811
    save_checkpoint(f"{url}/in", model := build_small_zch())
    assert run(f"export {url}/in {url}/out --to unsharded").out == "t: 12 ids in 20 slots\n"
    load_checkpoint(f"{url}/out", loaded := build_small_zch())
    assert_close(*(other.eval()(one_id_each(t=range(14)))[0]["t"].values() for other in (loaded, model)))
    for existing in ("in", "in/inner", "out"):
        with pytest.raises(InvalidInputError, match=r"exists|the checkpoint's folder"):
            export_unsharded(f"{url}/in", f"{url}/{existing}")
    export = export_for_training(f"{url}/in", f"{url}/few", 2, input_hash_size=2**63 - 1, allow_dropping=True)
    lines = Directory(export.folder).read_file("dropped_ids.csv").decode().split()
    assert lines == ["table,id", *(f"t,{raw_id}" for raw_id in export.dropped["t"].tolist())] and len(lines) == 4


def test_killed_export_to_a_url_does_not_load_and_can_be_repeated(url):
    def kill_at_write(operation):
        if operation == "write" or fault.has_fired:
            fault(operation)

    save_version(f"{url}/in", 1)
    fault = FailAt(3, ProcessKilled())
    with intercept_file_operations(kill_at_write), pytest.raises(ProcessKilled):
        export_unsharded(f"{url}/in", f"{url}/out")
    assert count_data_files(f"{url}/out") == 1
    with pytest.raises(CheckpointError, match="no finished checkpoint"):
        load_checkpoint(f"{url}/out", build_model(2))
    export_unsharded(f"{url}/in", f"{url}/out")
    assert (load_version(f"{url}/out"), count_data_files(f"{url}/out")) == (1, 1)
