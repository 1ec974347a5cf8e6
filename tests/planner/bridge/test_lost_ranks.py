"""A rank dies without warning. Nothing here stops the others, as torchrun would: they must notice."""

import os
import signal
from unittest.mock import patch

import torch.distributed as dist

from examples.resume import Model
from shardwright.planner import Planner
from shardwright.planner.files.plan_file import read_plan
from shardwright.sharders import default_sharders
from support.ranks import TIMEOUT_SECONDS, start_ranks

WORLD = 3
TIMEOUT_SECONDS = TIMEOUT_SECONDS / 5  # far below the group's timeout, which must not be what ends the wait


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def replan_and_save(directory, failing_rank, fatal_call):
    model = Model()
    sharders = default_sharders()

    def plan_and_save(batch_size):
        planner = Planner(batch_size=batch_size, quiet=True)
        plan = planner.collective_plan(model, sharders)
        if dist.get_rank() == 0:
            planner.save(model, sharders, plan, directory / "plan.json")
        dist.barrier()

    plan_and_save(64)
    if dist.get_rank() == failing_rank:
        patch(fatal_call, die).start()
    try:
        plan_and_save(128)
    except Exception as error:
        (directory / f"{dist.get_rank()}.error").write_text(f"{type(error).__name__}: {error}")
        raise


def collect_survivor_errors(directory, failing_rank, fatal_call):
    processes = start_ranks(directory, replan_and_save, directory, failing_rank, fatal_call, world=WORLD).processes
    try:
        processes[failing_rank].join(TIMEOUT_SECONDS)
        for process in processes:
            process.join(TIMEOUT_SECONDS)
        codes = [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [-signal.SIGKILL if rank == failing_rank else 1 for rank in range(WORLD)]
    return [(directory / f"{rank}.error").read_text() for rank in range(WORLD) if rank != failing_rank]


def test_when_the_planning_rank_dies_the_others_say_so(tmp_path):
    for error in collect_survivor_errors(tmp_path, 0, "shardwright.planner.api.plan_tables"):
        assert error.startswith("PlannerError: The plan could not be shared")
    assert read_plan(tmp_path / "plan.json").problem.batch_size == 64


def test_when_a_waiting_rank_dies_the_others_fail_by_their_next_collective(tmp_path):
    assert all(collect_survivor_errors(tmp_path, 1, "torch.distributed.broadcast_object_list"))
    assert read_plan(tmp_path / "plan.json").evaluate().step_ms > 0


def test_when_a_rank_dies_while_saving_the_earlier_file_survives(tmp_path):
    assert all(collect_survivor_errors(tmp_path, 0, "os.fsync"))
    assert read_plan(tmp_path / "plan.json").problem.batch_size == 64
