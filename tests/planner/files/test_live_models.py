import copy
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, MultiPassPrefetchConfig
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import CacheParams, CacheStatistics, KeyValueParams
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from shardwright.planner import Planner
from shardwright.planner.dense import DenseConfig, DenseTower
from shardwright.sharders import default_sharders
from support.ranks import run_ranks
from tests.planner.files import models

SETTINGS = "cluster=a100-40 world_size=4 batch_size=2048"


def get_sharding_fields(plan):
    """ShardMetadata compares by identity in some releases."""
    return {
        (path, name): {**vars(entry), "sharding_spec": entry.sharding_spec and repr(entry.sharding_spec.shards)}
        for path, entries in plan.plan.items()
        for name, entry in entries.items()
    }


def create_loader(**topology):
    return Planner(models.create_topology(**topology), quiet=True)


@pytest.fixture
def cli_plan(run):
    Path("by_hand.yaml").write_text(models.BY_HAND)
    assert run(f"plan by_hand.yaml {SETTINGS} --out plan.json").code == 0
    return Path("plan.json")


def test_a_list_written_by_hand_gives_the_planners_plan(cli_plan):
    planner = models.create_planner()
    job = create_loader()
    expected = planner.plan(models.create_model(), models.create_sharders())
    assert get_sharding_fields(
        job.load(models.create_model(), models.create_sharders(), cli_plan)
    ) == get_sharding_fields(expected)
    assert job.report.as_dict()["ranks"] == planner.report.as_dict()["ranks"]
    assert [table["shared_with"] for table in job.report.as_dict()["cached_tables"]] == [0, 0]


class Skewed(CacheStatistics):
    expected_lookups = 5000.0
    cacheability = 0.1

    def expected_miss_rate(self, clf):
        return (1 - clf) ** 9


def with_everything():
    model = models.create_model()
    model["top"] = nn.Linear(4096, 4096, device=models.META)
    apply_optimizer_in_backward(RowWiseAdagrad, [model["bags"].embedding_bags["light"].weight], {"lr": 0.3})
    narrow = replace(models.CONSTRAINTS["narrow"], cache_params=CacheParams(stats=Skewed()), batch_sizes=[100, 200])
    sharders = models.create_sharders(
        prefetch_pipeline=True,
        multipass_prefetch_config=MultiPassPrefetchConfig(4),
        cache_precision=SparseType.FP16,
        bounds_check_mode=BoundsCheckMode.FATAL,
        stochastic_rounding=False,
    )
    return model, sharders, models.create_planner(constraints={**models.CONSTRAINTS, "narrow": narrow})


def with_stock_sharders():
    return models.create_model(), get_default_sharders(), models.create_planner()


@pytest.mark.parametrize("build", [with_everything, with_stock_sharders])
def test_an_exported_list_gives_the_planners_plan(run, build):
    model, sharders, planner = build()
    planner.export_tables(model, sharders, "exported.json")
    result = run("plan exported.json cluster=a100-40 world_size=4 --out plan.json --json -")
    expected = planner.plan(model, sharders)
    assert json.loads(result.out)["ranks"] == planner.report.as_dict()["ranks"]
    assert get_sharding_fields(create_loader().load(model, sharders, "plan.json")) == get_sharding_fields(expected)


def test_a_saved_plan_comes_back_whole(tmp_path):
    model, sharders, planner = with_everything()
    plan = planner.plan(model, sharders)
    plan.plan["bags"]["small"].key_value_params = KeyValueParams(ps_hosts=(("store", 1),), l2_cache_size=2)
    planner.save(model, sharders, plan, tmp_path / "plan.json")
    assert get_sharding_fields(create_loader().load(model, sharders, tmp_path / "plan.json")) == get_sharding_fields(
        plan
    )


def test_torchrecs_plan_is_imported_priced_and_loaded(run):
    kinds = [
        "table_wise",
        "column_wise",
        "table_column_wise",
        "row_wise",
        "table_row_wise",
        "grid_shard",
        "data_parallel",
    ]
    model = nn.ModuleDict(
        {"bags": EmbeddingBagCollection([models.create_bag_config(k, 10_001, 256) for k in kinds], device=models.META)}
    )
    constraints = {kind: ParameterConstraints(sharding_types=[kind]) for kind in kinds}
    constraints["row_wise"].compute_kernels = models.CACHED
    topology = Topology(4, "cuda", local_world_size=2, created_by_factory=True)
    sharders = [EmbeddingBagCollectionSharder({"learning_rate": 0.1})]
    torchrec_plan = EmbeddingShardingPlanner(topology, constraints=constraints).plan(model, sharders)
    planner = Planner(topology, quiet=True)
    with pytest.warns(match="Data-parallel"):
        planner.save(model, sharders, torchrec_plan, "theirs.json")
        assert get_sharding_fields(planner.load(model, sharders, "theirs.json")) == get_sharding_fields(torchrec_plan)
    metrics = json.loads(run("report theirs.json --json -").out)
    assert metrics["ranks"] == planner.evaluate(model, sharders, torchrec_plan).as_dict()["ranks"]
    assert set(metrics["summary"]["shardings"]) == set(kinds)


def test_loading_names_each_difference(cli_plan):
    model = models.create_model(small_rows=101)
    del model["events"]
    model["more"] = EmbeddingBagCollection([models.create_bag_config("fresh", 10, 8)], device=models.META)
    with pytest.raises(PlannerError) as refused:
        create_loader(world_size=8).load(model, models.create_sharders(optimizer=EmbOptimType.ADAM), cli_plan)
    for difference in (
        "world_size is 4 in the plan but 8 here",
        "'small': rows is 100 in the plan but 101 here",
        "lacks the model's fresh",
        "lacks the plan's history",
        "optimizer is exact_row_wise_adagrad in the plan but adam here",
    ):
        assert difference in str(refused.value)


def test_loading_refuses_what_the_job_cannot_hold_or_run(cli_plan):
    with pytest.raises(PlannerError, match="HBM is short by"):
        create_loader(hbm_gib=2).load(models.create_model(), models.create_sharders(), cli_plan)
    with pytest.raises(PlannerError, match=r"'narrow': its load factor is .* where 0\.123 is required"):
        create_loader().load(models.create_model(), models.create_sharders(cache_load_factor=0.123), cli_plan)


def test_a_plan_may_set_less_aside_but_not_take_the_dense_parameters_room(run):
    Path("t.csv").write_text("name,rows,dim,kernel\nbig,78000000,128,fused\n")  # 37.2 GiB
    assert run("plan t.csv cluster=a100-40 world_size=1 reserved_share=0.02 --out plan.json").code == 0
    model = nn.ModuleDict(
        {"bags": EmbeddingBagCollection([models.create_bag_config("big", 78_000_000, 128)], device=models.META)}
    )
    with pytest.warns(match="overflows its budget"):
        assert "big" in create_loader(world_size=1).load(model, default_sharders(), "plan.json").plan["bags"]
    model["top"] = nn.Linear(2**14, 2**14, device=models.META)
    with pytest.raises(PlannerError, match="HBM is short"):
        create_loader(world_size=1).load(model, default_sharders(), "plan.json")


def test_an_export_carries_the_tower_and_the_feature_names(run):
    model = models.create_model()
    model["top"] = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    tower = DenseTower(model["top"], torch.zeros(2048, 64))
    models.create_planner(dense=tower).export_tables(model, models.create_sharders(), "exported.json")
    assert json.loads(Path("exported.json").read_text())["tables"][1]["feature_names"] == ["narrow0", "narrow1"]
    metrics = json.loads(run(f"plan exported.json {SETTINGS} remat=checkpoint --html page.html --json -").out)
    assert metrics["dense"]["parameters"] == 3 * 65 * 64
    assert "Dense tower" in Path("page.html").read_text()


def test_the_planner_replans_from_a_file(cli_plan):
    planner = models.create_planner(previous=cli_plan)
    planner.plan(models.create_model(), models.create_sharders())
    assert planner.report.as_dict()["summary"]["moved_bytes"] == 0


def train_from_file(path):
    torch.manual_seed(0)
    unsharded = EmbeddingBagCollection([models.create_bag_config(name, 50, 16) for name in "abc"])
    model = nn.Sequential(copy.deepcopy(unsharded))
    sharders = default_sharders({"learning_rate": 0.5})
    plan = Planner(quiet=True).load(model, sharders, path)
    sharded = DistributedModelParallel(model, plan=plan, sharders=sharders, device=torch.device("cpu"))
    assert [entry.sharding_type for entry in plan.plan["0"].values()] == ["row_wise", "column_wise", "table_wise"]
    for name, weight in unsharded.state_dict().items():
        for shard in sharded.state_dict()[f"0.{name}"].local_shards():
            (row, column), (rows, width) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            shard.tensor.copy_(weight[row : row + rows, column : column + width])
    batch = KeyedJaggedTensor(["a0", "b0", "c0"], torch.arange(12) * 4, lengths=torch.full((6,), 2))
    optimizer = torch.optim.SGD(unsharded.parameters(), lr=0.5)
    for _ in range(2):
        actual = sharded(batch).to_dict()
        expected = unsharded(batch).to_dict()
        torch.testing.assert_close(actual, expected)
        for outputs in (actual, expected):
            sum(output.square().mean() for output in outputs.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()


def test_a_plan_from_a_spreadsheet_trains_like_the_whole_model(run, tmp_path):
    Path("t.csv").write_text("name,rows,dim,sharding\na,50,16,row_wise\nb,50,16,column_wise\nc,50,16,table_wise\n")
    assert run("plan t.csv cluster=cpu world_size=2 --out plan.json").code == 0
    run_ranks(train_from_file, tmp_path / "plan.json")


def with_tower(**options):
    model = models.create_model()
    model["top"] = nn.Sequential(*(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)) for _ in range(4)))
    return model, models.create_planner(dense=DenseTower(model["top"], torch.zeros(2048, 64), **options))


def test_a_plan_file_carries_the_towers_options_to_the_job(run):
    model, planner = with_tower()
    planner.export_tables(model, models.create_sharders(), "exported.json")
    run(f"plan exported.json {SETTINGS} --out plain.json")
    run(f"plan exported.json {SETTINGS} sharding=fsdp remat=checkpoint dense.optimizer=sgd --out plan.json")
    options = "sharding=fsdp, remat=checkpoint, optimizer=sgd"
    assert options in run("report plan.json").out and f"to {options}" in run("diff plain.json plan.json").out

    plan = planner.load(model, models.create_sharders(), "plan.json")
    expected = DenseConfig.parse({"sharding": "fsdp", "remat": "checkpoint", "optimizer": "sgd"})
    assert planner.dense_plan.setup.config == expected
    planner.save(model, models.create_sharders(), plan, "again.json")
    assert options in run("report again.json").out

    model, planner = with_tower(remat="for_loop")
    planner.load(model, models.create_sharders(), "plan.json")
    assert planner.dense_plan.units and not planner.dense_plan.setup.checkpointed
    assert "remat is checkpoint in the plan but for_loop here" in str(planner.report.as_dict()["assumptions"])
    planner = create_loader()
    planner.load(model, models.create_sharders(), "plan.json")
    assert "has no dense=" in str(planner.report.as_dict()["assumptions"])


def test_a_plan_file_keeps_the_options_that_the_planner_chose(tmp_path):
    model, planner = with_tower(choose=True, remat="scan")
    planner.save(model, models.create_sharders(), planner.plan(model, models.create_sharders()), tmp_path / "plan.json")
    model, job = with_tower()
    job.load(model, models.create_sharders(), tmp_path / "plan.json")
    assert job.dense_plan.setup.config.remat == planner.dense_plan.setup.config.remat
    assert job.dense_plan.stages == planner.dense_plan.stages


def test_a_first_release_plan_that_filled_its_budget_still_loads():
    """That release did not count FBGEMM's sorting buffers."""
    names = [f"t{number}" for number in range(4)]
    path = Path(__file__).with_name("full_plan_version_1.json")
    tables = [EmbeddingBagConfig(30_000_000, 128, name, feature_names=[name]) for name in names]
    model = nn.Sequential(EmbeddingBagCollection(tables, device=torch.device("meta")))

    def load(hbm_gib, reserved):
        return Planner(
            Topology(2, "cuda", hbm_gib * 2**30),
            8192,
            constraints={name: ParameterConstraints(pooling_factors=[50.0]) for name in names},
            storage_reservation=FixedPercentageStorageReservation(reserved),
            quiet=True,
        ).load(model, default_sharders(), path)

    with pytest.warns(UserWarning, match="HBM overflows its budget"):
        assert set(load(20, 0.15).plan["0"]) == set(names)
    for smaller in ((19, 0.15), (20, 0.16)):
        with pytest.raises(PlannerError, match="HBM is short"):
            load(*smaller)
