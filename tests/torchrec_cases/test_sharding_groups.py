"""Plans for `DMPCollection`. It needs CUDA, so only its handling of the plan runs here."""

import copy
from types import SimpleNamespace

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.model_parallel import DMPCollection
from torchrec.distributed.planner.types import PlannerError

from shardwright.planner.files.plan_file import read_plan
from shardwright.planner.inputs.cluster import Cluster
from shardwright.planner.inputs.hardware import PRESETS
from shardwright.planner.inputs.replicas import Replicas, ShardingGroups
from shardwright.sharders import default_sharders
from support.models import zch
from tests.planner.cases import (
    constrain_to,
    create_bags,
    create_model,
    create_planner,
    create_topology,
    plan_collection,
)

JOB = create_topology(16, local_world_size=8)


@pytest.mark.parametrize("inter_host", [False, True])
@pytest.mark.parametrize("size", [2, 8])
def test_replicas_lie_where_torchrec_puts_them(size, inter_host, monkeypatch):
    monkeypatch.setattr("torchrec.distributed.model_parallel.get_local_size", lambda: 8)
    options = {"sharding_group_size": size, "use_inter_host_allreduce": inter_host}
    plan = create_planner(JOB, constraints=constrain_to("row_wise"), **options).plan(
        create_bags(a=(999, 8)), default_sharders()
    )
    replicas = Replicas(ShardingGroups(size, 1, inter_host), Cluster.create_uniform(PRESETS["h100-80"], 16, 8, 0, 0))
    groups = set()
    for rank in range(16):
        own, collection = copy.deepcopy(plan), SimpleNamespace(_device=torch.device("cuda"))
        DMPCollection._remap_sharding_plan(collection, own, rank, 16 // size, size, inter_host)
        groups.add(tuple(own.plan[""]["a"].ranks))
    assert [sorted(holders) for holders in zip(*groups)] == [
        list(replicas.get_replica_ranks(rank)) for rank in range(size)
    ]
    assert replicas.create_group_cluster().local_world_size == sum(rank < 8 for rank in min(groups))


def estimate_link_ms(optimizer=EmbOptimType.EXACT_SGD, **options):
    options = {
        "constraints": constrain_to("row_wise", "fused"),
        "hardware": "h100-80",
        "sharding_group_size": 8,
        **options,
    }
    _, metrics = plan_collection(create_bags(a=(8 * 10**6, 128)), JOB, {"optimizer": optimizer}, **options)
    return metrics["summary"]["link_ms"]


def test_averaging_costs_an_all_reduce_of_weights_and_state():
    def sync_ms(**options):
        return 2 * (estimate_link_ms(sync_interval=1, **options) - estimate_link_ms(sync_interval=2, **options))

    # Between two ranks, an all-reduce sends the whole shard once each way.
    at_rated_speed = 10**6 * 128 * 4 / (PRESETS["h100-80"].intra_host_bandwidth * 1e6)
    assert at_rated_speed <= sync_ms() <= 2 * at_rated_speed
    assert sync_ms(optimizer=EmbOptimType.EXACT_ADAGRAD) == pytest.approx(2 * sync_ms())
    assert sync_ms(use_inter_host_allreduce=True) > 5 * sync_ms()


def test_one_group_is_the_plain_plan():
    assert estimate_link_ms(sharding_group_size=16) == estimate_link_ms(sharding_group_size=None)


def test_a_plan_file_keeps_the_groups(tmp_path):
    model, sharders = create_model(sparse=create_bags(a=(10**6, 64))), default_sharders()
    planner = create_planner(JOB, sharding_group_size=4, sync_interval=3)
    planner.save(model, sharders, planner.plan(model, sharders), tmp_path / "plan.json")
    figures = planner.report.as_dict()
    assert "node_group_size=2" in figures["assumptions"][0]
    assert read_plan(tmp_path / "plan.json").evaluate().step_ms == pytest.approx(figures["summary"]["step_ms"])


def test_what_cannot_be_averaged_is_refused():
    for sparse, params, size, reason in (
        (create_bags(a=(99, 8)), {}, 5, "do not divide 16"),
        (create_bags(a=(99, 8)), {"optimizer": EmbOptimType.ADAM}, 8, "not adam"),
        (zch({"a": 99}), {}, 8, "no ZCH"),
    ):
        with pytest.raises(PlannerError, match=reason):
            plan_collection(sparse, JOB, params, sharding_group_size=size)
