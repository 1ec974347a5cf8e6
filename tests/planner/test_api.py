"""`Planner` as a drop-in: arguments, constraints, and what it refuses."""

import copy
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, CacheAlgorithm
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import DataType, PoolingType
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints
from torchrec.distributed.planner.types import CustomTopologyData, PlannerError
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import KeyValueParams
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

from shardwright.planner import Planner
from shardwright.planner.dense import StatedTower
from shardwright.planner.schemes.compute_kernels import CACHED
from shardwright.sharders import default_sharders
from support.models import CPU, META, collection, zch
from support.rank_lookups import RankLookups
from tests.planner.cases import (
    PowerLawMisses,
    constrain_to,
    create_bags,
    create_model,
    create_planner,
    create_topology,
    plan_collection,
)
from tests.planner.dense.towers import TOWER_SIZES
from tests.planner.problems import DEVICE_BOUND_A100, GIB, MIB

NAN = float("nan")


def test_the_core_imports_no_torch():
    script = "import sys, shardwright.planner.report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_it_plans_with_no_arguments_at_all():
    plan = Planner(quiet=True).plan(create_bags(a=(100, 8)))
    assert plan.plan[""]["a"].ranks == [0]
    assert Planner(quiet=True).plan(nn.Linear(2, 2)).plan == {}


def test_each_stock_argument_is_taken_or_refused_by_name():
    torchrec_variant = set(inspect.signature(EmbeddingShardingPlanner).parameters)
    for name in torchrec_variant - set(inspect.signature(Planner).parameters):
        Planner(**{name: None})
        with pytest.raises(PlannerError, match=f"takes no {name}: .*[a-z]="):
            Planner(**{name: object()})
    with pytest.raises(TypeError, match="constrains"):
        Planner(constrains={})


def test_a_module_used_twice_is_planned_once():
    shared = create_bags(a=(100, 8))
    assert list(create_planner().plan(create_model(first=shared, second=shared)).plan) == ["first"]


def test_the_load_factor_is_the_constraints_then_the_sharders_then_ours():
    constraints = {"a": constrain_to(kernel=CACHED.name, factor=0.5), "b": constrain_to(kernel=CACHED.name)}
    for fused_params, setter in (({"cache_load_factor": 0.1}, "sharder"), ({}, "planner")):
        plan, metrics = plan_collection(zch({"a": 1000, "b": 1000}), fused_params=fused_params, constraints=constraints)
        assert [row["set_by"] for row in metrics["cached_tables"]] == ["constraint", setter]
        assert plan["a"].cache_params.load_factor == 0.5
        assert plan["b"].cache_params.load_factor == fused_params.get(
            "cache_load_factor", pytest.approx(0.5, abs=0.499)
        )


def test_a_plan_reproduces_the_sharders_settings_without_them():
    fused_params = {
        "cache_load_factor": 0.25,
        "cache_algorithm": CacheAlgorithm.LFU,
        "cache_precision": SparseType.FP16,
        "output_dtype": SparseType.FP16,
        "bounds_check_mode": BoundsCheckMode.FATAL,
        "stochastic_rounding": False,
    }
    model = create_model(sparse=zch({"a": 4096}))
    plan = create_planner(create_topology(1), constraints={"a": constrain_to(kernel=CACHED.name)}).plan(
        model, default_sharders(fused_params)
    )
    (tbe,) = RankLookups(model, pickle.loads(pickle.dumps(plan)), default_sharders(), 0, "meta").tbes
    assert tbe.requested_params == fused_params
    assert tbe.lxu_cache_weights.shape[0] == 1024


def test_prefetching_earns_credit_only_where_it_happens():
    """Rows are fetched behind a dense tower. With none, an H100's step was no shorter."""

    def estimate_ms(sparse, sharder, prefetch, **options):
        sharders = [sharder(fused_params={"prefetch_pipeline": prefetch})]
        constraints = {"a": constrain_to(kernel=CACHED.name, factor=0.01)}
        options |= {"sharders": sharders, "constraints": constraints, "hardware": DEVICE_BOUND_A100}
        metrics = plan_collection(sparse, create_topology(1), batch_size=4096, **options)[1]
        return metrics.get("dense", metrics["summary"])["step_ms"]

    pooled = collection({"a": 10**6}, embedding_dim=128), EmbeddingBagCollectionSharder
    managed = zch({"a": 10**6}), ManagedCollisionEmbeddingBagCollectionSharder
    tower = StatedTower(TOWER_SIZES)
    assert estimate_ms(*pooled, True) >= estimate_ms(*pooled, False)
    assert estimate_ms(*pooled, True, dense=tower) < estimate_ms(*pooled, False, dense=tower)
    assert estimate_ms(*managed, True, dense=tower) >= estimate_ms(*managed, False, dense=tower)


def test_traffic_fields_scale_the_work():
    def lookup_ms(sharders=None, **fields):
        sparse = create_bags(a=(1000, 64, {"feature_names": ["x", "y"]}))
        options = {"constraints": {"a": constrain_to("table_wise", **fields)}, "hardware": DEVICE_BOUND_A100}
        ms = plan_collection(sparse, create_topology(1), sharders=sharders, **options)[1]["ranks"][0]["ms"]
        return ms["lookup"] + ms["backward"]

    assert lookup_ms(pooling_factors=[1.0, 50.0]) > 5 * lookup_ms()
    assert lookup_ms(batch_sizes=[64, 192]) == pytest.approx(2 * lookup_ms())
    assert lookup_ms(num_poolings=[3.0, 1.0], feature_names=["x", "y"]) == pytest.approx(2 * lookup_ms())
    assert lookup_ms(is_weighted=True) > lookup_ms()
    torchrec_sharders = [EmbeddingBagCollectionSharder()]  # Our TBEs always write fp32.
    assert lookup_ms(torchrec_sharders) > lookup_ms(torchrec_sharders, output_dtype=DataType.FP16)


def test_min_partition_bounds_the_column_width():
    def plan_widths(**fields):
        constraints = {"a": constrain_to("column_wise", pooling_factors=[100.0], **fields)}
        plan, _ = plan_collection(
            create_bags(a=(1000, 256)), create_topology(8), constraints=constraints, batch_size=4096
        )
        return {shard.shard_sizes[1] for shard in plan["a"].sharding_spec.shards}

    assert (plan_widths(), plan_widths(min_partition=50), plan_widths(min_partition=999)) == ({32}, {64}, {256})


def test_statistics_steer_the_cache_to_the_table_that_needs_it():
    constraints = {
        name: constrain_to("table_wise", CACHED.name, cache={"stats": PowerLawMisses(exponent)})
        for name, exponent in (("skewed", 0.01), ("flat", 0.9))
    }
    sparse = create_bags(skewed=(10**6, 64), flat=(10**6, 64))
    plan, metrics = plan_collection(sparse, create_topology(1, hbm_cap=200 * MIB), constraints=constraints)
    assert plan["flat"].cache_params.load_factor > 10 * plan["skewed"].cache_params.load_factor
    assert [row["hit_rate_source"] for row in metrics["cached_tables"]] == ["measured"] * 2


def test_per_rank_capacities_hold():
    data = CustomTopologyData({"hbm_cap": [MIB, MIB, GIB, MIB]}, 4)
    plan, _ = plan_collection(create_bags(a=(10**6, 64), b=(10**6, 64)), create_topology(4, custom_topology_data=data))
    assert [(entry.compute_kernel, set(entry.ranks)) for entry in plan.values()] == [("fused", {2})] * 2


def test_host_memory_is_one_pool_per_host():
    arguments = {"sparse": create_bags(a=(10**6, 64)), "constraints": {"a": constrain_to("table_wise", "fused_uvm")}}
    assert (
        plan_collection(cluster=create_topology(2, ddr_cap=150 * MIB), **arguments)[1]["hosts"][0]["bytes"]
        == 256 * 10**6
    )
    with pytest.raises(PlannerError, match="host memory is short"):
        plan_collection(cluster=create_topology(2, local_world_size=1, ddr_cap=150 * MIB), **arguments)


def test_a_pod_is_one_fast_domain():
    def plan_on(sharding, pod_size):
        cluster = create_topology(8, local_world_size=2, pod_size=pod_size)
        return plan_collection(
            create_bags(a=(1000, 64)), cluster, constraints={"a": constrain_to(sharding)}, batch_size=8192
        )

    assert len(plan_on("table_row_wise", 2)[0]["a"].ranks) == 4
    assert plan_on("table_wise", 4)[1]["summary"]["link_ms"] < plan_on("table_wise", 1)[1]["summary"]["link_ms"] / 2


def test_grid_is_used_only_where_named():
    arguments = {
        "sparse": create_bags(a=(10**6, 64)),
        "cluster": create_topology(4, local_world_size=2, hbm_cap=70 * MIB),
    }
    assert plan_collection(**arguments)[0]["a"].sharding_type != "grid_shard"
    assert plan_collection(**arguments, constraints={"a": constrain_to("grid_shard", "fused")})[0]["a"].ranks == [
        0,
        1,
        2,
        3,
    ]


def test_each_tower_stays_on_one_host():
    towers = [
        EmbeddingTower(create_bags(**{f"{t}{i}": (999, 64) for i in range(3)}), nn.Identity(), META) for t in "abcd"
    ]
    plan, _ = plan_collection(
        EmbeddingTowerCollection(towers, META), create_topology(8, local_world_size=2), batch_size=4096
    )
    hosts = [{rank // 2 for i in range(3) for rank in plan[f"{tower}{i}"].ranks} for tower in "abcd"]
    assert sorted(map(tuple, hosts)) == [(0,), (1,), (2,), (3,)]


def test_a_device_group_leaves_a_whole_collection_to_another_planner():
    model = create_model(here=create_bags(a=(99, 8)), there=create_bags(b=(99, 8)))
    constraints = {"b": constrain_to(device_group="cpu")}
    assert list(create_planner(constraints=constraints).plan(model).plan) == ["here"]
    with pytest.raises(PlannerError, match="device_group of b"):
        plan_collection(create_bags(a=(99, 8), b=(99, 8)), constraints=constraints)


def test_other_kernels_are_priced_by_torchrec():
    constraints = {
        "a": constrain_to(kernel="key_value", key_value_params=KeyValueParams(max_l1_cache_size=1, l2_cache_size=1))
    }
    plan, metrics = plan_collection(
        create_bags(a=(10**9, 64), b=(99, 8)), create_topology(2, hbm_cap=GIB), constraints=constraints
    )
    assert (plan["a"].compute_kernel, plan["a"].key_value_params.max_l1_cache_size) == ("key_value", 1)
    assert metrics["tables"][0]["ms"] > metrics["tables"][1]["ms"] > 0

    virtual = create_bags(a=(2**40, 64, {"use_virtual_table": True, "total_num_buckets": 4}))
    plan, _ = plan_collection(virtual, constraints={"a": constrain_to("row_wise", use_virtual_table=True)})
    assert plan["a"].compute_kernel.endswith("virtual_table")

    quantised = quantize_inference_model(create_model(sparse=collection({"a": 99, "b": 50}, device=CPU)))
    planner = create_planner(constraints={"a": constrain_to(kernel="quant_uvm_caching")})
    shardwright_variant = planner.plan(quantised, get_default_sharders()).plan["sparse"]
    assert [entry.compute_kernel for entry in shardwright_variant.values()] == ["quant_uvm_caching", "quant"]
    assert planner.report.as_dict()["tables"][0]["ms"] > 0


@pytest.mark.filterwarnings("ignore:This plan changes training")
def test_what_would_fail_later_is_avoided():
    assert (
        max(
            s.shard_sizes[1]
            for s in plan_collection(create_bags(a=(9999, 8192)), create_topology(1))[0]["a"].sharding_spec.shards
        )
        == 2048
    )
    sequences = collection({"a": 2}, sequence=True)
    assert (
        plan_collection(sequences, create_topology(4, "cpu"), sharders=[EmbeddingCollectionSharder()])[0][
            "a"
        ].sharding_type
        == "table_wise"
    )
    mean = create_bags(a=(10**6, 4, {"pooling": PoolingType.MEAN}), b=(99, 8))
    torchrec_variant = [EmbeddingBagCollectionSharder()]
    hot = {"a": constrain_to(pooling_factors=[500.0])}
    assert plan_collection(mean, create_topology(8), sharders=torchrec_variant, constraints=hot)[0][
        "a"
    ].sharding_type in (
        "table_wise",
        "data_parallel",
    )


def test_narrow_outputs_never_meet_a_rank_that_sends_fp32():
    def plan_shardings(count):
        sparse = create_bags(**{f"t{index}": (10**5, 4) for index in range(count)})
        sharders = [EmbeddingBagCollectionSharder({"output_dtype": SparseType.FP16, "learning_rate": 0.1})]
        plan, _ = plan_collection(sparse, create_topology(4), sharders=sharders)
        return {entry.sharding_type for entry in plan.values()}

    assert (plan_shardings(3), plan_shardings(8)) == ({"row_wise"}, {"table_wise"})


def create_resized_zch():
    sparse = zch({"a": 100})
    sparse._managed_collision_collection._managed_collision_modules["a"]._zch_size = 64
    return sparse


def with_optimizer(optimizer, **arguments):
    sparse = create_bags(a=(99, 8))
    _apply_optimizer_in_backward(optimizer, sparse.parameters(), arguments)
    return sparse


def hash_zch(buckets):
    return zch({"a": 120}, module=lambda slots, device, *_: HashZchManagedCollisionModule(slots, device, buckets))


ON_CPU = {"cluster": create_topology(2, "cpu")}
REFUSALS = {
    "'a'.*multiple of 4, not 6": {"sparse": create_bags(a=(99, 6))},
    "'a'.*no adam optimizer on cpu": {**ON_CPU, "fused_params": {"optimizer": EmbOptimType.ADAM}},
    "'a'.*bf16 weights": {"sparse": create_bags(a=(99, 8, {"data_type": DataType.BF16}))},
    "'a'.*needs the lru": {
        "fused_params": {"prefetch_pipeline": True, "cache_algorithm": CacheAlgorithm.LFU, "eps": 1}
    },
    "'a'.*Did you mean 'learning_rate'": {"fused_params": {"learning_rat": 0.1, "eps": 1e-8}},
    "'a'.*optimizer must be.*'adam'": {"fused_params": {"optimizer": "adam"}},
    "'a'.*no fused form of its optimizer, RMSprop": {"sparse": with_optimizer(torch.optim.RMSprop)},
    "'a'.*'dampening' is unknown": {"sparse": with_optimizer(torch.optim.SGD, dampening=0.5)},
    "'a'.*64 slots but the table has 100": {"sparse": create_resized_zch()},
    "'a'.*HashZch has no CPU training": {**ON_CPU, "sparse": hash_zch(4)},
    "'a'.*3 buckets do not divide among 2": {"sparse": hash_zch(3), "constraints": {"a": constrain_to("row_wise")}},
    "'a'.*default_sharders": {**ON_CPU, "sparse": zch({"a": 99}), "sharders": get_default_sharders()},
    "'a'.*fused_uvm_caching.*its sharder offers": {**ON_CPU, "constraints": {"a": constrain_to(kernel=CACHED.name)}},
    "table 'aa' is unknown. Did you mean 'a'": {"constraints": {"aa": constrain_to()}},
    "'rowwise' is unknown. Did you mean 'row_wise'": {"constraints": {"a": constrain_to("rowwise")}},
    "'fuzed' is unknown. Did you mean 'fused'": {"constraints": {"a": constrain_to(kernel="fuzed")}},
    "sharding_types must be a list": {"constraints": {"a": ParameterConstraints("row_wise")}},
    "'a'.*pooling factor.*not -1": {"constraints": {"a": constrain_to(pooling_factors=[-1.0])}},
    "'a'.*pooling factor.*not nan": {"constraints": {"a": constrain_to(pooling_factors=[NAN])}},
    r"'a'.*pooling_factors is \[1.0, 2.0\]": {"constraints": {"a": constrain_to(pooling_factors=[1.0, 2.0])}},
    r"'a'.*feature_names \['z'\]": {"constraints": {"a": constrain_to(feature_names=["z"])}},
    "'a'.*batch size.*not 0": {"constraints": {"a": constrain_to(batch_sizes=[0])}},
    "'a'.*load factor.*not 1.5": {"constraints": {"a": constrain_to(factor=1.5)}},
    "'a'.*load factor.*not 0": {"fused_params": {"cache_load_factor": 0}},
    "'a'.*miss rate.*not nan": {"constraints": {"a": constrain_to(cache={"stats": PowerLawMisses(NAN)})}},
    "'a'.*min_partition.*not -4": {"constraints": {"a": constrain_to(min_partition=-4)}},
    "batch_size.*not -8": {"batch_size": -8},
    "HBM.*not -1": {"cluster": create_topology(hbm_cap=-1)},
    "memory_bandwidth.*not nan": {"cluster": create_topology(hbm_mem_bw=NAN)},
    "world_size 3 is not a multiple of local_world_size 2": {"cluster": create_topology(3, local_world_size=2)},
    "pinned rank.*not 2": {"pin": {"a": [2]}},
    "together takes lists": {"together": ["a", "b"]},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_the_cause(message):
    with pytest.raises(PlannerError, match=f"(?s){message}"):
        plan_collection(**{"sparse": create_bags(a=(99, 8)), **REFUSALS[message]})


def test_the_users_objects_are_left_alone():
    sparse = with_optimizer(torch.optim.Adagrad, lr=0.1)
    constraints = {"a": constrain_to(kernel=CACHED.name, cache={"reserved_memory": 1.0})}
    fused_params = {"eps": 1e-3}
    cluster = create_topology()
    state = (constraints, fused_params, cluster.devices, sparse.embedding_bag_configs()[0].feature_names)
    before = copy.deepcopy(state)
    plan, _ = plan_collection(sparse, cluster, fused_params, constraints=constraints, storage_reservation=None)
    plan["a"].cache_params.reserved_memory = 2.0
    assert state == before
    assert next(sparse.parameters())._optimizer_kwargs == [{"lr": 0.1}]
