"""Streaming, bad input and interruptions, on checkpoints written without ranks."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.testing import assert_close
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

from shardwright.planner.common.errors import InvalidInputError
from shardwright.sharders.export import export_for_serving, export_for_training, export_unsharded, reading
from shardwright.sharders.export.rows import NO_ROW, gather_row_blocks, merge_column_state
from support.models import CPU, Model, zch
from support.ranks import run_ranks
from tests.planner.cli.conftest import run  # noqa: F401
from tests.sharders.export.folders_helpers import build_small_zch
from tests.sharders.export.loading_helpers import RELEASED
from tests.sharders.export.memory import MIB, build_full_zch, measure

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
CHECKPOINT = RELEASED / "checkpoint"
SPREAD = dict.fromkeys(["large", "negative", "small"], 3)


def saved(directory, **state):
    dcp.save(state, checkpoint_id=directory, no_dist=True)
    return directory


def loaded(directory):
    dcp_to_torch_save(directory, file := directory.with_suffix(".pt"))
    return torch.load(file)


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_other_values_are_copied_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_BYTES", 40)
    model = {
        "transposed": torch.randn(7, 5).T,
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 4),
        "no_columns": torch.zeros(4, 0),
        "mask": torch.rand(99) > 0.5,
        "filter": torch.randn(6, 3, 2, 2).to(torch.bfloat16, memory_format=torch.channels_last),
    }
    others = {"steps": 7, "loader": {"file": "a.b", "seeds": [torch.ones(2), torch.zeros(1)]}}
    export = export_for_training(saved(tmp_path / "in", model=model, **others), tmp_path / "out", 2)
    found = loaded(export.folder)
    assert found["loader"].pop("file") == others["loader"].pop("file")
    assert_close(found, {"model": model, **others}, rtol=0, atol=0)


@pytest.mark.parametrize("block_bytes", [1, 100, 10**6])
def test_gathering_in_blocks_equals_indexing(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(reading, "BLOCK_BYTES", block_bytes)
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(50, 3, generator=generator)
    tensor = reading.Checkpoint(saved(tmp_path / "in", table=table)).tensors["table"]
    in_place = torch.arange(50).masked_fill(torch.rand(50, generator=generator) < 0.3, NO_ROW)
    drawn = [torch.randint(NO_ROW, 50, (count,), generator=generator) for count in (1, 50, 333)]
    for sources in (in_place, torch.full((20,), NO_ROW), *drawn):
        expected = table[sources] * (sources != NO_ROW)[:, None]
        assert torch.equal(torch.cat(list(gather_row_blocks(tensor, sources, tmp_path))), expected)


def test_the_block_size_does_not_change_an_export(tmp_path, monkeypatch):
    whole = export_for_training(CHECKPOINT, tmp_path / "whole", 3, input_hash_size=SPREAD, slots=150)
    monkeypatch.setattr(reading, "BLOCK_BYTES", 1_000)
    parts = export_for_training(CHECKPOINT, tmp_path / "parts", 3, input_hash_size=SPREAD, slots=150)
    record_counts = [len(dcp.FileSystemReader(out.folder).read_metadata().storage_data) for out in (parts, whole)]
    assert record_counts[0] > record_counts[1]
    assert_close(loaded(parts.folder), loaded(whole.folder), rtol=0, atol=0)


def test_merged_row_state_is_what_the_whole_row_would_have(tmp_path):
    squares = torch.rand(9, 20)
    by_block = torch.cat([block.mean(1) for block in squares.split([8, 12], dim=1)])
    state = reading.Checkpoint(saved(tmp_path / "in", state=by_block)).tensors["state"]
    assert_close(torch.cat(list(merge_column_state(state, [8, 12]))), squares.mean(1))


def test_a_step_count_is_saved_once_for_each_new_shard(tmp_path):
    model = build_small_zch()
    ((name, _),) = model.named_parameters()
    optimizer = {"state": {name: {"t.iter": torch.tensor([5, 5])}}}
    directory = saved(tmp_path / "in", model=model.state_dict(), optimizer=optimizer)
    export = export_for_training(directory, tmp_path / "out", 3, input_hash_size=3)
    assert loaded(export.folder)["optimizer"]["state"][name]["t.iter"].tolist() == [5, 5, 5]


def test_a_table_can_stay_unquantized(tmp_path):
    model = {f"{module}.embeddings.{name}.weight": torch.randn(5, 8) for module, name in ("aa", "bb")}
    export = export_for_serving(saved(tmp_path / "in", model=model), tmp_path / "out", 2, keep_float=["b"])
    found = loaded(export.folder)["model"]
    assert torch.equal(found["b.embeddings.b.weight"], model["b.embeddings.b.weight"])
    assert (found["a.embeddings.a.weight"].dtype, str(export)) == (torch.uint8, "a: 5 rows, int8")


@pytest.mark.parametrize("target", ["training", "serving"])
def test_no_whole_table_is_in_memory(tmp_path, target):
    directory = saved(tmp_path / "in", model=build_full_zch(2**16, 512).state_dict())  # One chunk of 128 MiB.
    ((before, peak, _),) = run_ranks(measure, target, directory, tmp_path / "out", MIB, world=1)
    assert peak - before < 64 * MIB


def test_hash_zch_is_copied_but_not_served(tmp_path):
    def module(slots, device, *_):
        return HashZchManagedCollisionModule(slots, device, total_num_buckets=2)

    state = Model(zch({"t": 20}, device=CPU, module=module)).state_dict()
    export = export_for_training(saved(tmp_path / "in", model=state), tmp_path / "out", 2)
    assert "copied unchanged" in str(export)
    assert_close(loaded(export.folder)["model"], dict(state), rtol=0, atol=0)
    with pytest.raises(InvalidInputError, match="'t' has no MCHManagedCollisionModule"):
        export_for_serving(tmp_path / "in", tmp_path / "served", 2)


def test_a_killed_export_leaves_nothing_that_loads(tmp_path):
    directory, out = saved(tmp_path / "in", model=build_full_zch(2**14, 64).state_dict()), tmp_path / "out"
    before = contents(directory)
    script = "from shardwright.sharders.export import export_unsharded, reading"
    script += f"; reading.BLOCK_BYTES = 8; export_unsharded({str(directory)!r}, {str(out)!r})"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(tmp_path.glob("out*/*.distcp")):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not out.exists() and not any(tmp_path.glob("out*/.metadata"))
    assert (export_unsharded(directory, out).folder / ".metadata").exists()
    assert contents(directory) == before


def test_nothing_is_overwritten(tmp_path):
    directory = saved(tmp_path / "in", model=build_small_zch().state_dict())
    good = export_unsharded(directory, tmp_path / "good").folder
    (tmp_path / "link").symlink_to(directory)
    before = contents(directory), contents(good)
    for out in (directory, directory / "inner", tmp_path / "link", tmp_path / "link/inner", tmp_path, good):
        with pytest.raises(InvalidInputError, match=r"exists|the checkpoint's folder"):
            export_unsharded(directory, out)
    assert (contents(directory), contents(good)) == before


@pytest.mark.parametrize("damage", ["truncated", "missing", "metadata"])
def test_a_damaged_file_is_named_and_nothing_is_left(tmp_path, damage):
    directory = saved(tmp_path / "in", model={"a": torch.ones(3), "b": torch.ones(5_000)})
    file = directory / (".metadata" if damage == "metadata" else "__0_0.distcp")
    file.unlink() if damage == "missing" else os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(InvalidInputError, match="cannot be read" if damage == "metadata" else file.name):
        export_unsharded(directory, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [directory]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("_mch_sorted_raw_ids", torch.arange(20) // 2, "id 0 has more than one slot"),
        ("_mch_remapped_ids_mapping", torch.arange(20) // 2, "do not cover each row once"),
        ("owners", torch.arange(20), "buffer owners, which the export cannot move"),
    ],
)
def test_a_table_that_cannot_be_moved_is_refused(tmp_path, key, value, message):
    state = build_small_zch().state_dict() | {
        f"sparse._managed_collision_collection._managed_collision_modules.t.{key}": value
    }
    with pytest.raises(InvalidInputError, match=message):
        export_unsharded(saved(tmp_path / "in", model=state), tmp_path / "out")


def test_a_checkpoint_with_no_model_is_refused(tmp_path):
    with pytest.raises(InvalidInputError, match="holds app, but the export needs"):
        export_unsharded(saved(tmp_path / "in", app={"a": torch.ones(1)}), tmp_path / "out")


def test_the_command_says_what_fits_and_then_exports(run, tmp_path):  # noqa: F811
    saved(tmp_path / "in", model=build_small_zch().state_dict())
    refused = run("export in out --to training --ranks 2 --input-hash-size default")
    assert refused.code == 3 and "3 trained ids" in refused.err and "--slots t=26" in refused.err
    done = run("export in out --to training --ranks 2 --input-hash-size default --slots t=26")
    assert (done.code, done.out) == (0, "t: 12 ids in 26 slots\n")
    assert run("export in whole --to unsharded").out == "t: 12 ids in 20 slots\n"
    function = "tests.sharders.export.torchrec_side:hash_ids"
    served = run(f"export {CHECKPOINT} served --to serving --shards 1 --input-hash-func hashed={function}")
    assert "hashed: 46 ids in 60 slots, int8" in served.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("none out --to unsharded", "holds no finished checkpoint"),
        ("in no/out --to unsharded", "there is no folder no"),
        ("in out --to unsharded --ranks 2", "--ranks does not apply"),
        ("in out --to serving", "needs --shards"),
        ("in out --to training --ranks 2", "Give input_hash_size"),
        ("in out --to serving --shards 2 --slots tt=9", "Did you mean 't'"),
        ("in out --to serving --shards 2 --slots t=many", "--slots t=many cannot be used"),
        ("in out --to serving --shards 2 --slots 0", "at least 1"),
        ("in out --to serving --shards 2 --slots 30 --slots t=40", "one value for all tables"),
        ("in out --to serving --shards 8", "leaves one of TorchRec's 8 shards with none"),
        ("in out --to serving --shards 2000", "at most 1,024 shards"),
        ("in out --to serving --shards 2 --input-hash-func math:nothing", "cannot be used"),
    ],
)
def test_bad_input_names_its_cause(run, tmp_path, line, message):  # noqa: F811
    saved(tmp_path / "in", model=build_small_zch().state_dict())
    result = run(f"export {line}")
    assert result.code == 2 and message in result.err
