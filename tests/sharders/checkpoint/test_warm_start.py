"""`strict=False` loads what matches, leaves the rest unchanged, and reports it."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchrec.modules.mc_modules import LRU_EvictionPolicy

from shardwright.sharders import CheckpointError, default_sharders, load_checkpoint, save_checkpoint
from support.models import look_up, one_id_each, shard, train, zch
from tests.sharders.checkpoint.jobs import ADAGRAD, MIXED, PLACEMENTS, Job
from tests.sharders.checkpoint.layouts_helpers import save_and_read
from tests.sharders.checkpoint.rank_checks import create_rank_test


def get_key(table):
    return f"sparse.embedding_bags.{table}.weight"


def load_and_check_report(directory, *parts, **options):
    with pytest.warns(UserWarning, match="were not loaded") as caught:
        result = load_checkpoint(directory, *parts, strict=False, **options)
    assert all(any(f"{key}: {reason}" in str(w.message) for w in caught) for key, reason in result.skipped.items())
    return result


def check_dropped_new_and_resized_tables_are_skipped(directory):
    source = Job("table", MIXED, {"kept": 50, "dropped": 9, "shrunk": 20, "grown": 20}).train(0, 1)
    save_checkpoint(directory / "source", *source.parts, extra={"step": 2})
    saved = save_and_read(source, directory / "saved")
    for allow_growth in (False, True):
        job = Job("exchange", MIXED, {"kept": 50, "new": 9, "shrunk": 10, "grown": 30}, seed=1).train(5)
        expected = save_and_read(job, directory / f"before{allow_growth}")
        result = load_and_check_report(directory / "source", *job.parts, allow_growth=allow_growth)
        skipped_tables = ["dropped", "shrunk"] + ["grown"] * (not allow_growth)
        expected_keys = {f"{part}.{get_key(table)}" for part in ("model", "optimizer") for table in skipped_tables}
        assert (result, result.skipped.keys()) == ({"step": 2}, expected_keys | {f"model.{get_key('new')}"})
        for key in (get_key("kept"), "top.weight"):
            expected["model"][key] = saved["model"][key]
            expected["optimizer"]["state"][key] = saved["optimizer"]["state"][key]
        if allow_growth:
            key, name = get_key("grown"), "grown.momentum1"
            expected["model"][key][:20] = saved["model"][key]
            expected["optimizer"]["state"][key][name][:20] = saved["optimizer"]["state"][key][name]
        assert_close(save_and_read(job, directory / f"after{allow_growth}"), expected, rtol=0, atol=0)
        job.train(2)


def check_state_of_another_optimizer_is_skipped_on_every_rank(directory):
    """Only the second rank holds the tables, so only it finds the mismatch."""
    source, job = Job("rows", MIXED).train(0), Job("table", ADAGRAD, seed=1).train(5)
    save_checkpoint(directory / "source", *source.parts)
    expected = save_and_read(job, directory / "before") | {"model": save_and_read(source, directory / "saved")["model"]}
    result = load_and_check_report(directory / "source", *job.parts)
    assert result.skipped.keys() == {f"optimizer.{key}" for key in (get_key("a"), get_key("b"), "top.weight")}
    assert_close(save_and_read(job, directory / "after"), expected, rtol=0, atol=0)


def check_zch_table_is_skipped_whole(directory):
    def build_model(sizes, **options):
        model = shard(zch(sizes, **options), dict.fromkeys(sizes, PLACEMENTS["rows"]), default_sharders())
        first_id = 100 * sum(sizes.values())
        train(model, one_id_each(**dict.fromkeys(sizes, range(first_id, first_id + 5))))
        return model, dict.fromkeys(sizes, range(first_id, first_id + 5))

    source, source_ids = build_model({"a": 40, "b": 40})
    save_checkpoint(directory, source)
    for sizes, options, loaded_tables in [
        ({"a": 40, "b": 30}, {}, "a"),
        ({"a": 42, "b": 40}, {}, "b"),
        ({"a": 40, "b": 40}, {"embedding_dim": 16}, ""),
        ({"a": 40, "b": 40}, {"policy": LRU_EvictionPolicy}, ""),
        ({"a": 40, "b": 40}, {"mch": {"input_hash_func": lambda ids, size: ids * 3 % size}}, ""),
    ]:
        model, own_ids = build_model(sizes, **options)
        before = look_up(model, **own_ids)
        skipped = load_and_check_report(directory, model).skipped
        for table in "ab":
            ids, expected = (source_ids, look_up(source, **source_ids)) if table in loaded_tables else (own_ids, before)
            assert_close(look_up(model, **ids)[table], expected[table])
            assert any(f".{table}." in key for key in skipped) == (table not in loaded_tables)


test_on_ranks = create_rank_test(globals())


def test_widened_dense_layer_keeps_its_initial_weights_and_optimizer_state(tmp_path):
    models = [nn.Sequential(nn.Linear(width, 3), nn.Linear(3, 1)) for width in (4, 6)]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    models[0](torch.ones(4)).backward()
    optimizers[0].step()
    save_checkpoint(tmp_path, models[0], optimizers[0])
    expected = models[0].state_dict() | {"0.weight": models[1][0].weight.detach().clone()}
    with pytest.raises(CheckpointError, match=r"(?s)\(3, 4\).*strict=False"):
        load_checkpoint(tmp_path, models[1], optimizers[1])
    skipped = load_and_check_report(tmp_path, models[1], optimizers[1]).skipped
    assert list(skipped) == ["model.0.weight", "optimizer.0.weight"] and "(3, 6)" in skipped["model.0.weight"]
    assert_close(models[1].state_dict(), expected)
    assert models[1][0].weight not in optimizers[1].state
    assert_close(optimizers[1].state[models[1][1].weight], optimizers[0].state[models[0][1].weight])


@pytest.mark.filterwarnings("error:These entries")
def test_matching_checkpoint_skips_nothing(tmp_path):
    save_checkpoint(tmp_path, nn.Linear(2, 2))
    assert load_checkpoint(tmp_path, nn.Linear(2, 2), strict=False).skipped == {}
