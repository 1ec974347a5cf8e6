"""A copy that is kept current with `iter_embeddings` is compared with a full export of the same model."""

import itertools
import sqlite3
from contextlib import closing

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from examples.publish import train_and_publish
from shardwright.kernels.collectives import all_gather_objects
from shardwright.planner.common.errors import InvalidInputError
from shardwright.sharders import iter_embeddings, load_checkpoint, save_checkpoint
from shardwright.sharders.checkpoint import publishing
from shardwright.sharders.export import export_unsharded
from support.models import CPU, Model, collection, one_id_each, zch
from tests.sharders.checkpoint.incremental_jobs import EMBEDDING_DIM, SparseJob
from tests.sharders.checkpoint.jobs import PLACEMENTS
from tests.sharders.checkpoint.layouts_helpers import read_with_torch
from tests.sharders.checkpoint.rank_checks import create_rank_test


def update_copy(copy, model, changed_only=True):
    """Apply every rank's changes of table "a". Return the updated ids and the evicted ids."""
    embeddings = iter_embeddings(model, "a", changed_only)
    local = [(raw_id, vector.clone()) for ids, vectors in embeddings for raw_id, vector in zip(ids.tolist(), vectors)]
    evicted_ids = torch.cat(all_gather_objects(embeddings.evicted_ids, None)).tolist()
    updates = list(itertools.chain(*all_gather_objects([(raw_id, vector.numpy()) for raw_id, vector in local], None)))
    assert len(dict(updates)) == len(updates)
    for raw_id in evicted_ids:
        copy.pop(raw_id, None)
    copy.update((raw_id, torch.from_numpy(vector)) for raw_id, vector in updates)
    return set(dict(updates)), set(evicted_ids)


def assert_equals_export(copy, model, directory, table="a"):
    save_checkpoint(directory / "checkpoint", model)
    export = export_unsharded(directory / "checkpoint", directory / f"export{dist.get_rank()}")
    exported = read_with_torch(export.folder)["model"]
    state = {key.rpartition(".")[2]: value for key, value in exported.items() if f".{table}." in key}
    ids = state.get("_mch_sorted_raw_ids", torch.arange(len(state["weight"])))
    vectors = state["weight"][state.get("_mch_remapped_ids_mapping", ids)]
    expected = {raw_id: vector for raw_id, vector in zip(ids.tolist(), vectors) if raw_id != 2**63 - 1}
    assert copy.keys() == expected.keys()
    assert_close(torch.stack([copy[raw_id] for raw_id in expected]), torch.stack([*expected.values()]), rtol=0, atol=0)


def check_exactly_the_trained_rows_are_published_under_any_plan(directory):
    publishing.CHUNK_BYTES = 7 * EMBEDDING_DIM * 4
    for placement in PLACEMENTS:
        job, copy = SparseJob(placement, row_count=100), {}
        optimizer = torch.optim.SGD(job.model.parameters(), lr=0.1)
        assert update_copy(copy, job.model) == (set(range(100)), set())
        for step in range(2):
            optimizer.zero_grad()
            job.train(step)
            optimizer.step()
            list(iter_embeddings(job.model, "b"))
            save_checkpoint(directory / "chain", *job.parts, incremental=True)
            trained_ids = all_gather_objects(job.create_batch(step)["a"].values().tolist(), None)[0]
            assert update_copy(copy, job.model) == (set(trained_ids), set()), placement
        assert update_copy(copy, job.model) == (set(), set())
        assert_equals_export(copy, job.model, directory / placement)
        assert update_copy(copy, job.model, changed_only=False)[0] == set(range(100))


def check_zch_copy_follows_admissions_evictions_and_loads(directory):
    for placement in ("rows", "table"):
        job, copy, evicted_count = SparseJob(placement, is_zch=True, row_count=100), {}, 0
        for step in range(12):
            updated_ids, evicted_ids = update_copy(copy, job.train(step, step).model)
            evicted_count += len(evicted_ids)
            assert 0 < len(updated_ids) <= 20
            if step == 3:
                save_checkpoint(directory / "early", job.model)
        assert evicted_count > 50
        assert_equals_export(copy, job.model, directory / placement)
        load_checkpoint(directory / "early", job.model)
        update_copy(copy, job.model)
        assert_equals_export(copy, job.model, directory / f"{placement} loaded")


def check_changes_are_repeated_until_an_iterator_is_exhausted(directory):
    job, copy = SparseJob("rows", is_zch=True, row_count=60).train(0, 1), {}
    update_copy(copy, job.model)
    for step in range(2, 8, 2):
        next(iter_embeddings(job.train(step, step + 1).model, "a", changed_only=True))
    update_copy(copy, job.model)
    assert_equals_export(copy, job.model, directory)


def check_example_keeps_its_database_equal_to_an_export(directory):
    directory.mkdir(exist_ok=True)
    model = train_and_publish(directory / "serving.db", step_count=7, interval=2, device=CPU)
    dist.barrier()
    with closing(sqlite3.connect(directory / "serving.db")) as store:
        rows = store.execute("SELECT id, vector FROM embeddings").fetchall()
    copy = {raw_id: torch.frombuffer(bytearray(vector), dtype=torch.float32) for raw_id, vector in rows}
    assert len(copy) > 100
    assert_equals_export(copy, model, directory, "user")


test_on_ranks = create_rank_test(globals())


def test_unsharded_zch_table_gives_raw_ids():
    model = Model(zch({"a": 20}, device=CPU))
    expected = model(one_id_each(a=[10**12, -5]))[0]["a"].detach()
    ((ids, vectors),) = iter_embeddings(model, "a")
    assert dict(zip(ids.tolist(), vectors.tolist())) == dict(zip([10**12, -5], expected.tolist()))


def test_unknown_and_ambiguous_table_names_are_refused():
    model = torch.nn.ModuleList(collection({"user": 3}, device=CPU) for _ in range(2))
    with pytest.raises(InvalidInputError, match="Did you mean 'user'"):
        iter_embeddings(model, "usr")
    with pytest.raises(InvalidInputError, match=r"Several tables.*1\.embedding_bags\.user\.weight"):
        iter_embeddings(model, "user")
    assert torch.equal(next(iter_embeddings(model, "1.embedding_bags.user.weight"))[1], next(model[1].parameters()))
