"""The planner's figures for the adaptive cache, against its real buffers and its real slot map."""

import random
from itertools import islice

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from torchrec import DataType, KeyedJaggedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.shard_estimators import EmbeddingPerfEstimator, EmbeddingStorageEstimator
from torchrec.distributed.planner.types import PlannerError

from shardwright.kernels.cache.tbe import AdaptiveCacheTbe
from shardwright.planner import profile_traffic
from shardwright.planner.traffic.synthetic import generate_steady_batches
from shardwright.sharders import default_sharders
from support.traffic import generate_drifting_batches
from tests.planner.cases import (
    constrain_to,
    create_bags,
    create_model,
    create_planner,
    create_topology,
    plan_collection,
)

ADAPTIVE, CACHED = "adaptive_cache", "fused_uvm_caching"
OPTIMIZERS = "exact_sgd", "exact_adagrad", "exact_row_wise_adagrad", "adam", "partial_row_wise_adam"


def count_tensor_bytes(*owners):
    return sum(value.nbytes for owner in owners for value in vars(owner).values() if isinstance(value, torch.Tensor))


@pytest.mark.parametrize("seed", range(10))
def test_planned_memory_equals_the_buffers(seed):
    generator = random.Random(seed)
    heights = [generator.choice([3, 5001, 10**6 + 7, 2**31]) for _ in range(generator.randint(1, 3))]
    dim, factor, dtype = generator.choice([4, 24]), generator.choice([0.01, 0.25]), generator.choice(["fp32", "fp16"])
    params = {"optimizer": EmbOptimType(OPTIMIZERS[seed % len(OPTIMIZERS)]), "cache_load_factor": factor}
    params |= generator.choice([{}, {"cache_precision": SparseType.FP16}, {"cache_sets": 9}])
    tables = {f"t{index}": (rows, dim, {"data_type": DataType[dtype.upper()]}) for index, rows in enumerate(heights)}
    constraints = {name: constrain_to("table_wise", ADAPTIVE) for name in tables}
    _, report = plan_collection(
        create_bags(**tables), create_topology(1, hbm_cap=2**42, ddr_cap=2**44), params, constraints=constraints
    )

    tbe = AdaptiveCacheTbe(sum(heights), dim, torch.device("meta"), weights_precision=SparseType(dtype), **params)
    tbe.set_table_offsets([0] * len(heights))
    cache_tensors = [*tbe.cache_tbe.split_embedding_weights(), *next(iter(tbe.cache_tbe.split_optimizer_states()), [])]
    weights, *states = tbe.get_row_tensors()
    hbm, host = report["ranks"][0]["hbm"], report["ranks"][0]["host"]
    map_bytes = count_tensor_bytes(tbe.slot_map, tbe.slot_map.policy)
    assert hbm["cache"] == sum(tensor.nbytes for tensor in cache_tensors) + map_bytes
    assert (hbm["weights"], host["weights"]) == (0, weights.nbytes)
    assert hbm["optimizer"] == sum(state.nbytes for state in states if state.dim() == 1)
    assert host["optimizer"] == sum(state.nbytes for state in states if state.dim() == 2)


@pytest.mark.parametrize(
    ("generate_ids", "options"), [(generate_steady_batches, {}), (generate_drifting_batches, {"speed": 0.1})]
)
@pytest.mark.filterwarnings("ignore:The sample")
def test_predicted_hit_rates_match_the_replay_and_beat_lru(generate_ids, options):
    streams = [islice(generate_ids(20_000, exponent, 512, **options), 240) for exponent in (0.9, 1.2)]
    batches = [
        KeyedJaggedTensor(
            ["a", "b"], torch.cat([*map(torch.from_numpy, ids)]), lengths=torch.ones(1024, dtype=torch.long)
        )
        for ids in zip(*streams)
    ]
    model, sharders = (
        create_model(sparse=create_bags(a=(20_000, 16), b=(20_000, 16))),
        default_sharders({"cache_load_factor": 0.1}),
    )
    constraints, fetched_bytes = profile_traffic(model, batches), {}
    for kernel in (CACHED, ADAPTIVE):
        for constraint in constraints.values():
            constraint.compute_kernels = [kernel]
        planner = create_planner(create_topology(1), 512, constraints=constraints)
        report = planner.evaluate(model, sharders, planner.plan(model, sharders), replay=batches)
        tables = report.as_dict()["cached_tables"]
        fetched_bytes[kernel] = sum(table["simulated"]["fetched_bytes"] for table in tables)
    for table in tables:
        assert (table["algorithm"], table["shared_with"], table["prefetch"]) == ("adaptive", 1, True)
        assert table["likely_hit_rate"] == pytest.approx(table["simulated"]["hit_rate"], abs=0.05)
    assert fetched_bytes[CACHED] / fetched_bytes[ADAPTIVE] > (
        1.2 if generate_ids is generate_steady_batches else 1 / 1.05
    )
    assert "adaptive in fp32" in str(report)


@pytest.mark.parametrize(("load_factor", "expected_kernel"), [(0.1, ADAPTIVE), (0.001, CACHED)])
def test_planner_chooses_the_adaptive_cache_unless_a_batch_exceeds_it(load_factor, expected_kernel):
    constraint = constrain_to(factor=load_factor, pooling_factors=[20.0])
    constraint.compute_kernels = [CACHED, ADAPTIVE]
    plan, _ = plan_collection(
        create_bags(a=(10**7, 64)), create_topology(1), batch_size=4096, constraints={"a": constraint}
    )
    assert plan["a"].compute_kernel == expected_kernel


def test_plan_file_keeps_the_kernel(tmp_path):
    model, sharders = create_model(sparse=create_bags(a=(10**5, 8))), default_sharders()
    planner = create_planner(constraints={"a": constrain_to("row_exchange", ADAPTIVE, 0.3)})
    plan = planner.plan(model, sharders)
    planner.save(model, sharders, plan, tmp_path / "plan.json")
    entry = planner.load(model, sharders, tmp_path / "plan.json").plan["sparse"]["a"]
    assert (entry.compute_kernel, entry.cache_params.load_factor) == (ADAPTIVE, 0.3)


def test_torchrecs_sharders_and_estimators_refuse_it():
    model, sharders, constraints = (
        create_model(sparse=create_bags(a=(10**5, 8))),
        default_sharders(),
        {"a": constrain_to(kernel=ADAPTIVE)},
    )
    with pytest.raises(PlannerError, match="its sharder offers"):
        create_planner(constraints=constraints).plan(model, [EmbeddingBagCollectionSharder()])
    estimators = [EmbeddingPerfEstimator(create_topology()), EmbeddingStorageEstimator(create_topology())]
    with pytest.raises(PlannerError, match="estimators know only TorchRec's kernels"):
        create_planner(constraints=constraints, estimators=estimators).plan(model, sharders)
    plan = create_planner(constraints=constraints).plan(model, sharders)
    with pytest.raises(PlannerError, match="estimators do not know"):
        create_planner(estimators=estimators).evaluate(model, sharders, plan)
    assert (
        EmbeddingShardingPlanner(create_topology(), 64).plan(model, sharders).plan["sparse"]["a"].compute_kernel
        != ADAPTIVE
    )


def test_enforce_hbm_is_refused():
    with pytest.raises(PlannerError, match="cannot take enforce_hbm"):
        plan_collection(create_bags(a=(10**5, 8)), constraints={"a": constrain_to(kernel=ADAPTIVE, enforce_hbm=True)})
