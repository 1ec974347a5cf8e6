"""`Planner(estimators=...)`, checked by pricing its plans again through TorchRec's enumerator."""

import copy

import numpy as np
import pytest
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.shard_estimators import EmbeddingPerfEstimator, EmbeddingStorageEstimator
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import Perf, PlannerError, Shard, ShardEstimator, Storage

from shardwright.planner.costs import shortlist
from tests.planner.cases import (
    constrain_to,
    create_bags,
    create_model,
    create_planner,
    create_topology,
    plan_collection,
)
from tests.planner.problems import MIB

TABLES = {"a": (10**6, 32), "b": (400_000, 16), "c": (90_000, 32), "d": (30, 16)}
CONSTRAINTS = {name: constrain_to(pooling_factors=[ids]) for name, ids in zip(TABLES, (5.0, 40.0, 12.0, 1.0))}


def create_torchrec_estimators(cluster):
    return [EmbeddingPerfEstimator(cluster, CONSTRAINTS), EmbeddingStorageEstimator(cluster, CONSTRAINTS)]


def load_by_torchrec(model, sharders, cluster, plan):
    enumerator = EmbeddingEnumerator(cluster, 64, CONSTRAINTS)
    load = np.zeros((cluster.world_size, 2))
    options = {(o.name, o.sharding_type, o.compute_kernel): o for o in enumerator.enumerate(model, sharders)}
    for name, entry in plan.plan["sparse"].items():
        option = copy.copy(options[name, entry.sharding_type, entry.compute_kernel])
        option.cache_params = entry.cache_params
        if entry.sharding_spec:
            option.shards = [Shard(shard.shard_sizes, shard.shard_offsets) for shard in entry.sharding_spec.shards]
        enumerator.populate_estimates([option])
        np.add.at(load, entry.ranks, [(shard.perf.total, shard.storage.hbm) for shard in option.shards])
    return load.max(0)


@pytest.mark.parametrize("priced_outright", [0, 10**6])
def test_plans_fit_and_win_by_the_estimators_own_figures(priced_outright, monkeypatch):
    monkeypatch.setattr(shortlist, "_PRICED_OUTRIGHT", priced_outright)
    model = create_model(sparse=create_bags(**TABLES))
    sharders = [EmbeddingBagCollectionSharder()]
    cluster = create_topology(hbm_cap=60 * MIB)
    planner = create_planner(cluster, constraints=CONSTRAINTS, estimators=create_torchrec_estimators(cluster))
    step_ms, hbm = load_by_torchrec(model, sharders, cluster, planner.plan(model, sharders))
    assert planner.report.as_dict()["summary"]["step_ms"] == pytest.approx(step_ms)
    assert hbm <= 60 * MIB
    torchrec_variant = EmbeddingShardingPlanner(
        cluster, 64, None, FixedPercentageStorageReservation(0), constraints=CONSTRAINTS
    )
    assert step_ms < load_by_torchrec(model, sharders, cluster, torchrec_variant.plan(model, sharders))[0]


class LikesFourShards(ShardEstimator):
    def __init__(self):
        pass

    def estimate(self, sharding_options, sharder_data_map):
        for option in sharding_options:
            for shard in option.shards:
                shard.perf = Perf(1 if len(option.shards) == 4 else 100, 0, 0, 0)
                shard.storage = Storage(1, 0)


def test_an_estimator_may_look_at_all_the_shards():
    plan, metrics = plan_collection(create_bags(a=(99, 64)), estimators=[LikesFourShards()])
    assert (len(plan["a"].ranks), metrics["summary"]["step_ms"]) == (4, 2)


def test_true_overflow_is_flagged():
    cluster = create_topology(1, hbm_cap=200 * MIB)
    adam = {"optimizer": EmbOptimType.ADAM}
    with pytest.warns(UserWarning, match="HBM overflows its budget on rank 0"):
        _, metrics = plan_collection(
            create_bags(**TABLES),
            cluster,
            adam,
            constraints=CONSTRAINTS,
            estimators=create_torchrec_estimators(cluster),
        )
    assert metrics["ranks"][0]["estimated_hbm_bytes"] < 200 * MIB < metrics["ranks"][0]["hbm_bytes"]


def test_a_missing_estimator_is_named():
    with pytest.raises(PlannerError, match="No estimator set storage"):
        plan_collection(create_bags(a=(99, 8)), estimators=[EmbeddingPerfEstimator(create_topology())])
