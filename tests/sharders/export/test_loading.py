"""Checkpoints of our sharders, exported and then loaded in processes that have only TorchRec."""

import csv

import pytest
import torch
from torch.testing import assert_close

from shardwright.planner.common.errors import InvalidInputError
from shardwright.sharders.export import IdsDoNotFit, export_for_serving, export_for_training, export_unsharded
from support.ranks import run_ranks
from tests.sharders.export import torchrec_side as side
from tests.sharders.export.loading_helpers import RELEASED
from tests.sharders.export.torchrec_side import DEFAULT_HASH_SIZE, HASH_SIZE, IDS, POLICIES, hash_ids
from tests.sharders.export.training import FULL_STATE, ROW_STATE, STEPS, resume, train_each

RUNS = {"rows": ("row_wise", ROW_STATE), "tables": ("table_wise", FULL_STATE)}


class Run:
    def __init__(self, directory, optimizer):
        self.checkpoint, self.optimizer = directory / "checkpoint", optimizer
        expected = torch.load(directory / "expected.pt")
        self.saved, self.stepped = expected["saved"], expected["stepped"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    run_ranks(train_each, root, RUNS, world=2)
    found = [*(Run(root / name, optimizer) for name, (_, optimizer) in RUNS.items()), Run(RELEASED, ROW_STATE)]
    for run in found:  # Every id has a row of its own, or the comparisons would show little.
        assert all(len(run.saved[name].unique(dim=0)) == len(ids) for name, ids in IDS.items())
    return found


def with_enough_slots(export, *arguments, **options):
    try:
        export(*arguments, **options)
    except IdsDoNotFit as error:
        export(*arguments, slots=error.slots, **options)
        return error.slots
    return {}


def test_the_unsharded_model_reads_every_trained_row(runs, tmp_path):
    calls = [(export_unsharded(run.checkpoint, tmp_path / str(n)).folder, {}) for n, run in enumerate(runs)]
    (results,) = run_ranks(side.each, side.load_unsharded, [*calls, (runs[0].checkpoint, {})], world=1)
    for run, (found, _) in zip(runs, results):
        assert_close(found, run.saved, rtol=0, atol=0)
    assert not torch.equal(results[-1][0]["large"], runs[0].saved["large"])  # Without the export, it does not.


@pytest.mark.parametrize(("ranks", "hash_size"), [(1, DEFAULT_HASH_SIZE), (2, DEFAULT_HASH_SIZE), (3, 3), (4, 100)])
def test_torchrec_goes_on_training_as_our_sharders_do(runs, tmp_path, ranks, hash_size):
    calls = []
    for number, run in enumerate(runs):
        out, blocks = tmp_path / str(number), 2 if run.optimizer == ROW_STATE else 1
        sizes = dict.fromkeys(POLICIES.keys() - {"hashed"}, hash_size)
        options = {"input_hash_size": sizes, "column_blocks": {"columns": blocks}}
        slots = with_enough_slots(export_for_training, run.checkpoint, out, ranks, **options)
        calls.append(
            (out, {"optimizer": run.optimizer, "column_blocks": blocks, "slots": slots, "hash_size": hash_size})
        )
    for results in run_ranks(side.each, side.go_on_training, calls, world=ranks):
        for run, (steps, loaded, _, stepped) in zip(runs, results):
            assert steps == STEPS
            assert_close(loaded, run.saved, rtol=0, atol=0)
            assert_close(stepped, run.stepped)


def test_dropping_loses_the_weakest_ids_and_only_those_listed(runs, tmp_path):
    run, sizes = runs[0], dict.fromkeys(POLICIES.keys() - {"hashed"}, DEFAULT_HASH_SIZE)
    with pytest.raises(
        IdsDoNotFit, match=r"'small': 17 trained ids.*46 ids to shard 0.*room for 29.*94 slots"
    ) as refusal:
        export_for_training(run.checkpoint, tmp_path / "out", 2, input_hash_size=sizes)
    assert list(tmp_path.iterdir()) == []
    export = export_for_training(run.checkpoint, tmp_path / "out", 2, input_hash_size=sizes, allow_dropping=True)
    assert_close(export.dropped, refusal.value.ids)
    assert set(IDS["small"][:14].tolist()) < set(export.dropped["small"].tolist()) < set(IDS["small"][:21].tolist())
    with open(export.folder / "dropped_ids.csv") as file:
        listed = [(row["table"], int(row["id"])) for row in csv.DictReader(file)]
    assert listed == [(name, each) for name, ids in export.dropped.items() for each in ids.tolist()]
    # Here the column blocks' state is merged, for a row-wise plan.
    ((_, loaded, unseen, _),), _ = run_ranks(
        side.each, side.go_on_training, [(export.folder, {"optimizer": ROW_STATE})]
    )
    for name, ids in IDS.items():
        lost = torch.isin(hash_ids(ids, HASH_SIZE) if name == "hashed" else ids, export.dropped.get(name, ids[:0]))
        assert torch.equal(loaded[name], torch.where(lost[:, None], unseen[name], run.saved[name]))


@pytest.mark.parametrize("shards", [1, 2, 3])
def test_quantized_inference_serves_every_trained_row(runs, tmp_path, shards):
    calls = []
    for number, (run, function) in enumerate(zip(runs, (hash_ids, None, hash_ids))):
        options = {"input_hash_func": {"hashed": function}}
        slots = with_enough_slots(export_for_serving, run.checkpoint, tmp_path / str(number), shards, **options)
        calls.append((tmp_path / str(number), {"shards": shards, "slots": slots, "function": function}))
    (results,) = run_ranks(side.each, side.serve, calls, world=1)
    for run, found in zip(runs, results):
        assert_close(found["top"], run.saved["top"])
        for name in IDS:
            rows = run.saved[name]
            step = (rows.amax(1) - rows.amin(1)) / 255
            assert ((found[name] - rows).abs().amax(1) <= step / 2 + 1e-3).all(), name


def test_hashed_ids_need_their_function_and_size(runs, tmp_path):
    checkpoint, out = runs[0].checkpoint, tmp_path / "out"
    with pytest.raises(InvalidInputError, match=r"'hashed' was trained with an input_hash_func"):
        export_for_serving(checkpoint, out, 1)
    with pytest.raises(InvalidInputError, match=r"hashed with input_hash_size=10007, so it cannot become 2"):
        export_for_training(checkpoint, out, 2, input_hash_size={"large": 2, "negative": 2, "small": 2, "hashed": 2})
    constant = {"hashed": lambda ids, size: ids * 0}
    with pytest.raises(InvalidInputError, match="hashed by another input_hash_func"):
        export_for_serving(checkpoint, out, 1, input_hash_func=constant)
    with pytest.raises(IdsDoNotFit, match=r"'hashed': 45 trained ids .* another id's row"):
        export_for_serving(runs[-1].checkpoint, out, 1, input_hash_func=constant)  # 672d48e recorded only the size.


def test_our_sharders_can_take_the_job_back(runs, tmp_path):
    export_for_training(runs[0].checkpoint, tmp_path / "out", 2, input_hash_size=2, slots=100)
    for found in run_ranks(resume, tmp_path / "out", dict.fromkeys(POLICIES, 100), world=3):
        assert_close(found, runs[0].saved, rtol=0, atol=0)
