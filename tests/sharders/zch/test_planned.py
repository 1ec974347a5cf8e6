"""What the planner says of ZCH tables, against what the sharders then build and do."""

from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import ParameterConstraints, Topology

from shardwright.kernels.zch.history import History
from shardwright.kernels.zch.slots import get_columns
from shardwright.planner import Planner
from shardwright.sharders import default_sharders
from support.models import CPU, Model, one_id_each, stock_sharders, train, zch
from support.ranks import run_ranks
from tests.sharders.zch.planned_helpers import POLICIES, OwnPolicy

BATCH = 2000


def plan_collection(sparse, sharders, device="cuda", world_size=8, **constraints):
    planner = Planner(
        Topology(world_size, device), BATCH, constraints={"a": ParameterConstraints(**constraints)}, quiet=True
    )
    return planner.plan(Model(sparse), sharders), planner.report.as_dict()


def count_state_bytes(tables):
    """The buffers and history of table "a", which is the only one."""
    module, batched = tables.shards["a"].module, tables.remapper.batched
    history = (
        [part for chunk in batched.history.chunks for part in chunk if part is not None]
        if batched
        else [module._history_accumulator]
    )
    return sum(tensor.nbytes for tensor in (*module.buffers(), *history))


def compare_planned_and_real_bytes():
    cases = [*product(POLICIES, (1, 10), ("row_wise", "table_wise")), (OwnPolicy, 10, "table_wise")]
    results = []
    for policy, interval, sharding in cases:
        sparse, sharders = zch({"a": 100_000}, policy=policy, interval=interval), default_sharders()
        plan, report = plan_collection(sparse, sharders, "cpu", 2, sharding_types=[sharding])
        model = DistributedModelParallel(Model(sparse), None, CPU, plan, sharders)
        tables, sizes = model.module.sparse._managed_collision_collection, [0]

        def pop_unique(*args, tables=tables, sizes=sizes, interval=interval, original=History.pop_unique):
            sizes.append(count_state_bytes(tables) * (interval > 1))  # An interval of 1 keeps no copy of the batch.
            return original(*args)

        with mock.patch.object(History, "pop_unique", pop_unique):
            for step in range(interval + 2):
                train(model, one_id_each(a=torch.arange(BATCH) + BATCH * (2 * step + dist.get_rank())))
                sizes.append(count_state_bytes(tables) if tables.shards["a"].row_count else 0)
        real = torch.tensor(max(sizes))
        dist.all_reduce(real)
        results.append((policy.__name__, interval, sharding, report["zch_tables"][0]["state_bytes"], int(real)))
    return results


def test_planned_state_and_history_are_the_real_buffers():
    for *case, estimate, real in run_ranks(compare_planned_and_real_bytes)[0]:
        assert real <= estimate <= 1.01 * real, case


def train_with_a_hot_id():
    """Most lookups are of one id. Under row exchange, a rank sends that id once, so nothing needs to be compacted."""
    results = []
    for policy in POLICIES:
        states, max_bytes = [], 0
        for sharding in ("row_exchange", "row_wise"):
            sparse, sharders = zch({"a": 3000}, policy=policy, interval=10), default_sharders()
            plan, report = plan_collection(sparse, sharders, "cpu", 2, sharding_types=[sharding])
            model = DistributedModelParallel(Model(sparse), None, CPU, plan, sharders)
            tables, max_bytes = model.module.sparse._managed_collision_collection, 0
            generator = torch.Generator().manual_seed(dist.get_rank())
            for step in range(30):
                ids = torch.randint(6000, (BATCH,), generator=generator)
                train(model, one_id_each(a=ids.masked_fill(torch.arange(BATCH) % 10 < (6, 1, 0)[step % 3], 7)))
                max_bytes = max(max_bytes, count_state_bytes(tables))
            states.append([column.tolist() for column in get_columns(tables.shards["a"].module).values()])
        results.append((*states, max_bytes, report["zch_tables"][0]["state_bytes"] / 2))
    return results


def test_the_owner_of_a_hot_id_stays_within_the_plan_and_counts_every_lookup():
    for results in run_ranks(train_with_a_hot_id):
        for exchanged, row_wise, real, estimate in results:
            assert row_wise == exchanged
            assert real <= estimate


def sum_zch_ms(report):
    return sum(rank["ms"]["zch"] for rank in report["ranks"])


@pytest.mark.parametrize("policy", [*POLICIES, OwnPolicy])
def test_time_and_memory_describe_the_given_sharder(policy):
    actual, baseline = (
        plan_collection(zch({"a": 10**7}, policy=policy, interval=10), sharders, sharding_types=["row_wise"])[1]
        for sharders in (default_sharders(), stock_sharders())
    )
    if policy is OwnPolicy:
        assert (sum_zch_ms(actual), actual["zch_tables"]) == (sum_zch_ms(baseline), baseline["zch_tables"])
    else:
        assert sum_zch_ms(actual) < sum_zch_ms(baseline)
        assert actual["zch_tables"][0]["state_bytes"] < baseline["zch_tables"][0]["state_bytes"]


def test_only_torchrecs_sharder_pays_for_launches_table_by_table():
    def estimate_host_ms(sharders, table_count):
        sizes = dict.fromkeys(["a", *(f"t{index}" for index in range(1, table_count))], 1000)
        return max(rank["host_ms"] for rank in plan_collection(zch(sizes), sharders)[1]["ranks"])

    assert estimate_host_ms(default_sharders(), 32) < 1.1 * estimate_host_ms(default_sharders(), 1)
    assert estimate_host_ms(stock_sharders(), 32) > 10 * estimate_host_ms(stock_sharders(), 1)


def test_small_tables_avoid_row_wise_sharding_on_many_ranks():
    sizes = dict.fromkeys(["a", *(f"t{index}" for index in range(63))], 1000)
    for sharders, is_row_wise in [(default_sharders(), False), (stock_sharders(), True)]:
        plan, _ = plan_collection(zch(sizes), sharders, world_size=16)
        assert {table.sharding_type == "row_wise" for table in plan.plan["sparse"].values()} == {is_row_wise}


def test_only_our_sharders_get_credit_for_prefetch():
    params = {"prefetch_pipeline": True, "cache_load_factor": 0.01}
    for sharders, prefetches in [(default_sharders(params), True), (stock_sharders(params), False)]:
        _, report = plan_collection(zch({"a": 10**7}), sharders, compute_kernels=["fused_uvm_caching"])
        assert report["cached_tables"][0]["prefetch"] is prefetches
