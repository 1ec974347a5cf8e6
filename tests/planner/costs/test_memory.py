"""Planned bytes against the buffers of FBGEMM's and TorchRec's real constructors."""

import random

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import CacheAlgorithm
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import DataType, JaggedTensor, PoolingType
from torchrec import optim as torchrec_optim
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.modules.hash_mc_evictions import HashZchEvictionConfig, HashZchEvictionPolicyName
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import DistanceLFU_EvictionPolicy, LFU_EvictionPolicy, LRU_EvictionPolicy

from shardwright.planner.schemes.compute_kernels import ADAPTIVE, CACHED
from shardwright.sharders import default_sharders
from support.models import CPU, collection, zch
from support.rank_lookups import RankLookups
from tests.planner.cases import (
    constrain_to,
    create_bags,
    create_model,
    create_planner,
    create_topology,
    plan_collection,
)
from tests.planner.costs.memory_helpers import assert_true_memory
from tests.planner.problems import GIB, MIB


def constrain_to_cache(factor=None, **cache):
    return constrain_to("table_wise", CACHED.name, factor, cache)


ROWS = 20_000
FP16 = {"data_type": DataType.FP16}
CASES = {
    "one table": ({"a": (ROWS, 64)}, {"a": constrain_to_cache(0.2)}, {}, None),
    "dims 16 and 256": (
        {"a": (20 * ROWS, 16), "b": (ROWS, 256)},
        {"a": constrain_to_cache(0.2), "b": constrain_to_cache(0.2)},
        {},
        None,
    ),
    "0.9 beside no factor": (
        {"a": (1000, 64), "b": (ROWS, 64)},
        {"a": constrain_to_cache(0.9), "b": constrain_to_cache()},
        {},
        None,
    ),
    "lfu": ({"a": (ROWS, 64)}, {"a": constrain_to_cache(0.01, algorithm=CacheAlgorithm.LFU)}, {}, None),
    "fp32 cache": ({"a": (ROWS, 64, FP16)}, {"a": constrain_to_cache(0.2, precision=DataType.FP32)}, {}, None),
    "row-wise adagrad": ({"a": (ROWS, 64)}, {"a": constrain_to_cache(0.01)}, {}, torchrec_optim.RowWiseAdagrad),
    "fp16 cache": ({"a": (ROWS, 64)}, {"a": constrain_to_cache(0.2, precision=DataType.FP16)}, {}, None),
    "adam": ({"a": (ROWS, 64)}, {"a": constrain_to_cache(0.2)}, {}, torch.optim.Adam),
    "adam in fused_params": ({"a": (ROWS, 64)}, {"a": constrain_to_cache(0.2)}, {"optimizer": EmbOptimType.ADAM}, None),
}


def create_torchrec_sharders(fused_params=None):
    return [EmbeddingBagCollectionSharder(fused_params), EmbeddingCollectionSharder(fused_params)]


SHARDER_FACTORIES = [default_sharders, create_torchrec_sharders]


@pytest.mark.parametrize("create_sharders", SHARDER_FACTORIES)
@pytest.mark.parametrize("case", CASES)
def test_our_plans_and_torchrecs_are_priced_as_allocated(case, create_sharders):
    tables, constraints, fused_params, optimizer = CASES[case]
    model = create_model(sparse=create_bags(**tables))
    sharders = create_sharders(fused_params)
    if optimizer:
        _apply_optimizer_in_backward(optimizer, model.parameters(), {"lr": 0.1})
    planner = create_planner(create_topology(1), constraints=constraints)
    assert_true_memory(model, sharders, planner.plan(model, sharders), planner.report)
    torchrec_variant = EmbeddingShardingPlanner(create_topology(1), 64, constraints=constraints).plan(model, sharders)
    assert_true_memory(model, sharders, torchrec_variant, planner.evaluate(model, sharders, torchrec_variant))


def test_narrow_rows_do_not_pay_for_wide_slots():
    tables, constraints, *_ = CASES["dims 16 and 256"]
    model = create_model(sparse=create_bags(**tables))
    sharders = create_torchrec_sharders()
    cluster = create_topology(1, hbm_cap=20 * MIB)
    planner = create_planner(cluster, constraints=constraints)
    assert RankLookups(model, planner.plan(model, sharders), sharders, 0, "meta").measure_bytes().hbm < 20 * MIB
    torchrec_variant = EmbeddingShardingPlanner(cluster, 64, constraints=constraints).plan(model, sharders)
    assert RankLookups(model, torchrec_variant, sharders, 0, "meta").measure_bytes().hbm > 60 * MIB
    assert "HBM overflows its budget on rank 0" in planner.evaluate(model, sharders, torchrec_variant).warnings[0]
    # Our sharders separate widths under any plan.
    assert RankLookups(model, torchrec_variant, default_sharders(), 0, "meta").measure_bytes().hbm < 20 * MIB


def draw_case(rng, create_sharders):
    def draw_options(**choices):
        return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}

    optimizers = ["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD", "ADAM", "LAMB"]
    optimizers += ["PARTIAL_ROWWISE_LAMB", "PARTIAL_ROWWISE_ADAM"]
    fused_params = draw_options(
        optimizer=[EmbOptimType[name] for name in optimizers],
        cache_load_factor=[0.01, 0.3, 1.0],
        cache_precision=[SparseType.FP16, SparseType.FP32],
        uvm_non_rowwise_momentum=[True],
    )
    fused_params |= rng.choice([{}, {"prefetch_pipeline": True}, {"cache_algorithm": CacheAlgorithm.LFU}])
    fused_params |= rng.choice([{}, {}, {}, {"use_one_tbe_per_table": True}, {"cache_sets": 7}])
    tables = {}
    constraints = {}
    own_cache = ADAPTIVE if create_sharders is default_sharders else CACHED
    for name in "abcdef"[: rng.randint(2, 6)]:
        config = draw_options(data_type=[DataType.FP16], pooling=[PoolingType.MEAN])
        tables[name] = (rng.choice([3, 700, 5001, 9999]), rng.choice([8, 24, 64]), config)
        sharding = rng.choice(
            [None, "table_wise", "column_wise"]
            + ["row_exchange"] * 2 * (create_sharders is default_sharders)
            + ["row_wise", "table_row_wise"] * ("pooling" not in config)
        )
        kernel = rng.choice([None, CACHED.name, CACHED.name, own_cache.name, "fused_uvm"])
        options = draw_options(factor=[0.05, 0.9], stochastic_rounding=[True, False], enforce_hbm=[True, False])
        if kernel == ADAPTIVE.name:
            options["enforce_hbm"] = False
        constraints[name] = constrain_to(sharding, kernel, **options)
    model = create_model(sparse=create_bags(**tables), sequence=collection({"s": 4000, "u": 10}, sequence=True))
    constraints["s"] = constrain_to(kernel=CACHED.name)
    if rng.random() < 0.5:
        optimizer = rng.choice([torch.optim.Adam, torchrec_optim.RowWiseAdagrad])
        _apply_optimizer_in_backward(optimizer, list(model.parameters())[:2], {"lr": 0.1})
    return model, create_sharders(fused_params), constraints


@pytest.mark.parametrize("create_sharders", SHARDER_FACTORIES)
@pytest.mark.parametrize("seed", range(40))
def test_random_models_are_priced_as_allocated(seed, create_sharders):
    rng = random.Random(seed)
    model, sharders, constraints = draw_case(rng, create_sharders)
    planner = create_planner(
        create_topology(4, local_world_size=2, hbm_cap=rng.choice([8 * MIB, GIB])), constraints=constraints
    )
    assert_true_memory(model, sharders, planner.plan(model, sharders), planner.report)


def count_tensor_bytes(module):
    tensors = [
        *module.buffers(),
        *module.parameters(),
        *(v for v in vars(module).values() if isinstance(v, torch.Tensor)),
    ]
    return sum(tensor.nbytes for tensor in {id(tensor): tensor for tensor in tensors}.values())


def create_hash_zch_factory(**options):
    return lambda slots, device, *_: HashZchManagedCollisionModule(slots, device, total_num_buckets=4, **options)


EVICTING = {
    "eviction_policy_name": HashZchEvictionPolicyName.SINGLE_TTL_EVICTION,
    "eviction_config": HashZchEvictionConfig(features=["a"], single_ttl=1),
}


@pytest.mark.parametrize(
    "options",
    [
        *({"policy": policy} for policy in (LFU_EvictionPolicy, LRU_EvictionPolicy, DistanceLFU_EvictionPolicy)),
        *({"module": create_hash_zch_factory(**options)} for options in ({}, EVICTING, {"track_id_freq": True})),
    ],
)
def test_zch_state_matches_torchrecs_module(options):
    slots = 200_000
    ids = 64 * 10
    sparse = zch({"a": slots}, interval=20, device=CPU, **options)
    torchrec_variant = [ManagedCollisionEmbeddingBagCollectionSharder()]
    _, metrics = plan_collection(
        sparse, create_topology(1), sharders=torchrec_variant, constraints={"a": constrain_to(pooling_factors=[10.0])}
    )
    module = sparse._managed_collision_collection._managed_collision_modules["a"]
    if "policy" in options:  # the first batch allocates the history
        module({"a": JaggedTensor(torch.arange(ids), lengths=torch.full((64,), 10))})
    assert 1 <= metrics["zch_tables"][0]["state_bytes"] / count_tensor_bytes(module) <= 1.01
