"""What a step asks of the host: collectives, Python calls and profiler ranges."""

import sys
from itertools import cycle

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import sharding_plan

from shardwright.sharders import default_sharders
from support.models import ROW_EXCHANGE, collection, random_batch, shard, train
from support.ranks import run_ranks


def count_calls(function):
    function()
    events = []
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    function()
    sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def profile_step(table_count, **options):
    """Return a step's profiler events, and its number of calls."""
    last_rank = dist.get_world_size() - 1
    placements = [sharding_plan.table_wise(last_rank), sharding_plan.row_wise(), ROW_EXCHANGE]
    placements.append(sharding_plan.column_wise([last_rank, 0]))
    layout = dict(zip((f"t{index}" for index in range(table_count)), cycle(placements)))
    model = shard(collection(dict.fromkeys(layout, 50), **options), layout, default_sharders())
    batch = random_batch(layout, 50, seed=dist.get_rank(), weighted=options.get("weighted", False))
    train(model, batch)
    with torch.profiler.profile() as profile:
        train(model, batch)
    call_count = 0 if options.get("sequence") else count_calls(lambda: model(batch).values().sum().backward())
    return [event.name for event in profile.events()], call_count


def profile_steps():
    cases = {"few": (4, {}), "many": (40, {}), "weighted": (4, {"weighted": True}), "sequence": (4, {"sequence": True})}
    return {name: profile_step(table_count, **options) for name, (table_count, options) in cases.items()}


@pytest.fixture(scope="module", params=[1, 2])
def profiles(request):
    return run_ranks(profile_steps, world=request.param)


def test_collective_count_is_four_or_zero_for_any_mix(profiles):
    expected = ["c10d::alltoall_base_"] * (4 if len(profiles) > 1 else 0)
    for rank_profiles in profiles:
        for events, _ in rank_profiles.values():
            assert [name for name in events if name.startswith("c10d::")] == expected


def test_call_count_does_not_grow_with_tables(profiles):
    for rank_profiles in profiles:
        assert rank_profiles["many"][1] <= rank_profiles["few"][1]


def test_each_phase_has_a_profiler_range(profiles):
    phases = {"build_requests", "look_up", "send_replies", "assemble_outputs"}
    if len(profiles) > 1:
        phases |= {"send_ids", "receive_ids", "sum_gradients", "receive_gradients"}
    events, _ = profiles[0]["few"]
    assert {name.removeprefix("shardwright::") for name in events if name.startswith("shardwright::")} == phases
