import json

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torchrec.distributed.planner.types import PlannerError

from examples.resume import BATCH_SIZE, run, synthetic_batch
from shardwright.planner import Planner
from shardwright.sharders import default_sharders
from support.ranks import run_ranks


def train_and_evaluate(directory, previous_directory, steps):
    model, _ = run(directory, previous_directory, steps, seconds=1, device=torch.device("cpu"))
    with pytest.raises(PlannerError, match="before DistributedModelParallel"):
        Planner().save(model.module, default_sharders(), model.plan, directory / "too_late.json")
    with torch.no_grad():
        return model.eval()(synthetic_batch(seed=7)[0])


def resume_and_continue(root_directory):
    restored = train_and_evaluate(root_directory / "restored", root_directory / "first", 0)
    return restored, train_and_evaluate(root_directory / "second", root_directory / "first", 20)


def get_known_user_mask(steps):
    """The others read the row that their shard reserves, so their outputs depend on the plan."""
    seeds = [7, *(step * 2**16 + rank for step in range(steps) for rank in (0, 1))]
    users, *trained = (synthetic_batch(seed)[0]["user"].values() for seed in seeds)
    is_known = torch.isin(users, torch.cat(trained))
    assert is_known.sum() > 0.8 * BATCH_SIZE
    return is_known


def read_checkpoint(directory):
    dcp_to_torch_save(directory / "checkpoint", directory / "whole.pt")
    return torch.load(directory / "whole.pt")


def get_state_by_id(saved, state):
    """ZCH rows move with their ids."""
    prefix = "managed._managed_collision_collection._managed_collision_modules.user._mch_"
    ids, rows = (saved["model"][prefix + name] for name in ("sorted_raw_ids", "remapped_ids_mapping"))
    return {id_: value for id_, value in zip(ids.tolist(), state["user.momentum1"][rows].tolist()) if id_ != 2**63 - 1}


def test_a_run_resumes_on_more_and_on_fewer_ranks_with_the_same_outputs(tmp_path):
    saved, _ = run_ranks(train_and_evaluate, tmp_path / "first", None, 20)
    loss = torch.nn.functional.binary_cross_entropy_with_logits
    clicks, is_known = synthetic_batch(seed=7)[1], get_known_user_mask(steps=20)
    for restored, trained in run_ranks(resume_and_continue, tmp_path, world=3):
        torch.testing.assert_close(restored[is_known], saved[is_known])
        assert loss(trained, clicks) < loss(saved, clicks)

    (single_rank_outputs,) = run_ranks(train_and_evaluate, tmp_path / "single_rank", tmp_path / "second", 0, world=1)
    torch.testing.assert_close(single_rank_outputs[is_known], trained[is_known])

    states = [read_checkpoint(tmp_path / name)["optimizer"]["state"] for name in ("restored", "first")]
    user = "managed._embedding_module.embedding_bags.user.weight"
    by_id = [
        get_state_by_id(read_checkpoint(tmp_path / name), state.pop(user))
        for name, state in zip(("restored", "first"), states)
    ]
    torch.testing.assert_close(*by_id)
    torch.testing.assert_close(*states)
    assert read_checkpoint(tmp_path / "second")["steps"] == 40
    plans = [json.loads((tmp_path / name / "plan.json").read_text()) for name in ("first", "second")]
    assert [plan["cluster"]["world_size"] for plan in plans] == [2, 3]
    assert "Pooling factor" not in str(plans[0]["assumptions"])  # All were measured, and two are 1.
