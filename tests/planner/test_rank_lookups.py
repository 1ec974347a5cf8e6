import copy

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as place
from torchrec.distributed.types import CacheParams
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from shardwright.sharders import default_sharders
from support.models import CPU, DIM, Model, collection, plan_for, random_batch, zch
from support.rank_lookups import RankLookups, TbeBytes
from support.ranks import run_ranks

SIZES = {"a": 40, "b": 50, "c": 60, "d": 70, "e": 80}
MIXED = {
    "a": place.table_wise(rank=1),
    "b": place.table_wise(rank=1),
    "c": place.row_wise(),
    "d": place.column_wise(ranks=[0, 0]),
    "e": place.data_parallel(),
}


def describe(tbe):
    shapes = [tuple(weights.shape) for weights in tbe.split_embedding_weights()]
    fused = (tbe.optimizer, tbe.get_learning_rate()) if hasattr(tbe, "optimizer") else None
    return type(tbe).__name__, shapes, tbe.pooling_mode, fused


def compare_with_sharded_model():
    model = Model(collection(SIZES))
    sharders = default_sharders({"learning_rate": 0.5})
    apply_optimizer_in_backward(RowWiseAdagrad, model.sparse.embedding_bags["b"].parameters(), {"lr": 0.25})
    arguments = copy.deepcopy(model.sparse.embedding_bags["b"].weight._optimizer_kwargs)
    plan = plan_for(model.sparse, MIXED, sharders, 2)
    built = [describe(tbe) for tbe in RankLookups(model, plan, sharders, dist.get_rank(), "cpu").tbes]
    assert model.sparse.embedding_bags["b"].weight._optimizer_kwargs == arguments
    sharded = DistributedModelParallel(model, None, CPU, plan, sharders)
    assert built == [describe(stack.tbe) for stack in sharded.module.sparse.lookup.stacks]
    return len(built)


def test_tbes_are_those_of_the_sharded_model():
    assert run_ranks(compare_with_sharded_model) == [3, 3]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_stack_gets_the_nonempty_parts_of_bags_that_fall_in_its_shards(rank):
    sizes = {"c": SIZES["c"]}
    model = Model(collection(sizes, weighted=True))
    sharders = default_sharders()
    lookups = RankLookups(model, plan_for(model.sparse, {"c": MIXED["c"]}, sharders, 2), sharders, rank, "cpu")
    (tbe,), batch = lookups.tbes, random_batch(sizes, 40, seed=0, weighted=True)
    ((rows, offsets, weights),), ids = lookups.create_inputs(batch), batch["c"]
    table = torch.zeros(SIZES["c"], DIM)
    table.chunk(2)[rank].copy_(tbe.split_embedding_weights()[0])
    pooled = torch.nn.functional.embedding_bag(
        ids.values(), table, ids.offsets()[:-1].long(), mode="sum", per_sample_weights=ids.weights()
    )
    torch.testing.assert_close(tbe(rows, offsets, per_sample_weights=weights), pooled[pooled.any(1)])


def measure_cached_bytes(sparse, fused_params, load_factor=None):
    sharders = default_sharders(fused_params)
    plan = plan_for(sparse, {"a": place.row_wise()}, sharders, 2, device_type="cuda")
    plan.plan["sparse"]["a"].compute_kernel = "fused_uvm_caching"
    plan.plan["sparse"]["a"].cache_params = CacheParams(load_factor=load_factor)
    return RankLookups(Model(sparse), plan, sharders, 1, "meta").measure_bytes()


@pytest.mark.parametrize("build", [collection, zch, lambda sizes: zch(sizes, sequence=True)])
def test_cached_table_on_meta_takes_the_plans_load_factor(build):
    rows = 6400
    slots = 640
    params = {"cache_load_factor": 0.5, "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
    assert measure_cached_bytes(build({"a": 2 * rows}), params, load_factor=0.1) == TbeBytes(
        hbm_optimizer=4 * rows,
        cache=4 * DIM * slots,
        cache_bookkeeping=4 * rows + 16 * slots,
        host_weights=4 * DIM * rows,
    )
    assert measure_cached_bytes(build({"a": 2 * rows}), params).cache == 4 * DIM * rows // 2


def test_enforce_hbm_leaves_adams_second_moment_on_the_host():
    memory = measure_cached_bytes(collection({"a": 200}), {"optimizer": EmbOptimType.ADAM, "enforce_hbm": True})
    table = 100 * DIM * 4
    assert (memory.hbm_weights, memory.hbm_optimizer, memory.host) == (table, table, table)


def test_every_sharding_type_fits_on_meta():
    model = Model(collection(SIZES))
    sharders = default_sharders()
    plan = plan_for(model.sparse, MIXED, sharders, 2, device_type="cuda")
    total = sum(RankLookups(model, plan, sharders, rank, "meta").measure_bytes().hbm for rank in range(2))
    assert total == 4 * DIM * (sum(SIZES.values()) + SIZES["e"])
