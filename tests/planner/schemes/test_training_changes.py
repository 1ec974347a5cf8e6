"""The planner keeps away from layouts and settings that change what is learned."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import ComputeDevice, EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    CounterBasedRegularizationDefinition,
    CounterWeightDecayMode,
    GlobalWeightDecayDefinition,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import PoolingType
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.planner.types import PlannerError

from shardwright.planner.inputs.tbe import find_ignored_setting
from shardwright.sharders import default_sharders
from tests.planner.cases import (
    constrain_to,
    create_bags,
    create_model,
    create_planner,
    create_topology,
    plan_collection,
)
from tests.planner.cli.conftest import run  # noqa: F401
from tests.planner.problems import DEVICE_BOUND_A100

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")
ROW_WISE = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
BUSY = {"cluster": create_topology(8), "batch_size": 8192, "hardware": DEVICE_BOUND_A100}
TINY, WIDE = (4, 64), (10**6, 256)  # fastest as a replica, and as column shards
TORCHRECS = ["table_wise", "column_wise", "data_parallel"]
NO_ROW_SHARDS = {"constraints": {"a": ParameterConstraints(TORCHRECS)}}  # or row exchange would be fastest


def create_torchrec_sharders(fused_params=None):
    return [EmbeddingBagCollectionSharder(fused_params)]


def plan_table(size, sharders, frozen=False, **options):
    """The table's sharding type and column blocks, and its line of the report."""
    sparse = create_bags(a=size).requires_grad_(not frozen)
    hardware = {"hardware": None} if options.get("cluster", BUSY["cluster"]).compute_device == "cpu" else {}
    plan, metrics = plan_collection(sparse, sharders=sharders, **{**BUSY, **hardware, **options})
    line = metrics["tables"][0]
    return plan["a"].sharding_type, size[1] // line["shard_width"], line


@pytest.mark.parametrize("make", [default_sharders, create_torchrec_sharders])
@pytest.mark.parametrize("fused_params", [None, {"learning_rate": 0.1}])
def test_a_replica_needs_the_flag(make, fused_params):
    assert plan_table(TINY, make(fused_params), **NO_ROW_SHARDS)[0] != "data_parallel"
    with pytest.warns(UserWarning, match="trained by your dense optimizer.*: a"):
        sharding, _, line = plan_table(TINY, make(fused_params), allow_training_changes=True, **NO_ROW_SHARDS)
    assert (sharding, line["training_changes"]) == ("data_parallel", ["dense_optimizer"])


def test_a_rate_of_zero_is_not_handed_to_the_dense_optimizer():
    sparse = create_bags(a=TINY)
    _apply_optimizer_in_backward(torch.optim.SGD, sparse.parameters(), {"lr": 0})
    assert plan_collection(sparse, sharders=create_torchrec_sharders(), **BUSY)[0]["a"].sharding_type != "data_parallel"


@pytest.mark.parametrize("name", ["EXACT_ROWWISE_ADAGRAD", "PARTIAL_ROWWISE_ADAM", "PARTIAL_ROWWISE_LAMB", "LAMB"])
def test_an_optimizer_of_whole_rows_gets_whole_rows(name):
    sharders = default_sharders({"optimizer": EmbOptimType[name]})
    assert plan_table(WIDE, sharders, **NO_ROW_SHARDS)[1] == 1
    with pytest.warns(UserWarning, match="each part of a row as a whole row: a"):
        assert plan_table(WIDE, sharders, allow_training_changes=True, **NO_ROW_SHARDS)[1] > 1


@pytest.mark.parametrize("name", ["EXACT_SGD", "EXACT_ADAGRAD", "ADAM"])
def test_only_torchrecs_sharders_lose_column_shards_under_an_elementwise_optimizer(name):
    fused_params = {"optimizer": EmbOptimType[name]}
    assert plan_table(WIDE, default_sharders(fused_params), **NO_ROW_SHARDS)[1] > 1
    assert plan_table(WIDE, create_torchrec_sharders(fused_params), **NO_ROW_SHARDS)[1] == 1


def test_only_our_sharders_split_clipped_means_by_row():
    hot = {"constraints": {"a": ParameterConstraints(["table_wise", "row_wise"], pooling_factors=[500.0])}}
    size = (10**6, 4, {"pooling": PoolingType.MEAN})
    assert plan_table(size, create_torchrec_sharders(), **hot)[0] == "row_wise"
    assert plan_table(size, create_torchrec_sharders({"gradient_clipping": True}), **hot)[0] == "table_wise"
    assert plan_table(size, default_sharders({"gradient_clipping": True}), **hot)[0] == "row_wise"


def create_limited_sharders(*types):
    class Offers(EmbeddingBagCollectionSharder):
        def sharding_types(self, compute_device_type):
            return list(types)

    return [Offers({"learning_rate": 0.1})]


def test_torchrecs_row_shards_are_avoided_on_cpu():
    hot = {
        "cluster": create_topology(2, "cpu"),
        "batch_size": 512,
        "constraints": {"a": constrain_to(pooling_factors=[500.0])},
    }
    assert plan_table((10**6, 20), create_limited_sharders("table_wise", "row_wise"), **hot)[0] == "table_wise"
    with pytest.warns(UserWarning, match="batches differ in size: a"):
        plan_table((10**6, 20), create_limited_sharders("table_wise", "row_wise"), allow_training_changes=True, **hot)


@pytest.mark.parametrize(
    ("size", "sharders", "options", "change"),
    [
        (WIDE, default_sharders(), {"constraints": {"a": constrain_to("data_parallel")}}, "dense_optimizer"),
        (WIDE, default_sharders(), {"constraints": {"a": constrain_to(kernel="dense")}}, "dense_optimizer"),
        (WIDE, create_limited_sharders("data_parallel"), {}, "dense_optimizer"),
        (WIDE, create_torchrec_sharders(), {"constraints": {"a": constrain_to("column_wise")}}, "equal_blocks"),
    ],
)
def test_the_only_layout_left_is_used_and_reported(size, sharders, options, change):
    with pytest.warns(UserWarning, match="This plan changes training.*: a"):
        assert plan_table(size, sharders, **options)[2]["training_changes"] == [change]


@pytest.mark.parametrize(
    ("dim", "sharders", "device", "cause", "remaining_type"),
    [
        (6, default_sharders(), "cpu", "multiple of 4, not 6", "data_parallel"),
        (4096, default_sharders(ROW_WISE), "cuda", "at most 2048 columns", "column_wise"),
        (4096, create_torchrec_sharders(), "cuda", "at most 2048 columns", "column_wise"),
    ],
)
def test_a_table_that_runs_only_with_a_change_needs_consent(dim, sharders, device, cause, remaining_type):
    cluster = create_topology(2, device)
    with pytest.raises(
        PlannerError, match=rf"'a'.*{cause}.*sharding_types=\['{remaining_type}'\].*allow_training_changes"
    ):
        plan_table((99, dim), sharders, cluster=cluster)
    for consent in ({"allow_training_changes": True}, {"constraints": {"a": constrain_to(remaining_type)}}):
        with pytest.warns(UserWarning, match="changes training.*: a"):
            assert plan_table((99, dim), sharders, cluster=cluster, **consent)[0] == remaining_type


def test_such_a_table_needs_no_consent_where_nothing_changes():
    assert plan_table((99, 4096), default_sharders())[1] > 1
    assert plan_table((99, 6), default_sharders(), frozen=True, cluster=create_topology(2, "cpu"))[0] == "data_parallel"


@pytest.mark.parametrize(
    ("size", "frozen", "sharders"),
    [(WIDE, False, None), (TINY, True, default_sharders()), (WIDE, True, default_sharders(ROW_WISE))],
)
def test_a_stored_layout_that_was_harmless_for_another_job_is_not_used(size, frozen, sharders, tmp_path):
    model = create_model(sparse=create_bags(a=size).requires_grad_(not frozen))
    path = tmp_path / "plan.json"
    planner = create_planner(**BUSY, constraints={"a": ParameterConstraints(TORCHRECS)})
    planned_with = default_sharders()
    planner.save(model, planned_with, planner.plan(model, planned_with), path)
    model.requires_grad_(True)
    with pytest.raises(PlannerError, match=r"(?s)'a' would be trained differently.*allow_training_changes"):
        planner.load(model, sharders, path)
    with pytest.warns(UserWarning, match="changes training"):
        create_planner(**BUSY, allow_training_changes=True).load(model, sharders, path)
    replanner = create_planner(**BUSY, previous=path)
    replanner.plan(model, sharders)
    assert not replanner.report.warnings


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("size", [TINY, WIDE])
def test_a_previous_or_loaded_plan_keeps_its_layout(size, keep, tmp_path):
    model = create_model(sparse=create_bags(a=size))
    path = tmp_path / "plan.json"
    with pytest.warns(UserWarning, match="changes training"):
        old = create_planner(**BUSY, allow_training_changes=True).plan(model, create_torchrec_sharders())
    create_planner(**BUSY).save(model, create_torchrec_sharders(), old, path)
    replanner = create_planner(**BUSY, previous=old, keep_data_parallel=keep)
    for make in (
        lambda: replanner.plan(model, create_torchrec_sharders()),
        lambda: create_planner(**BUSY).load(model, create_torchrec_sharders(), path),
    ):
        with pytest.warns(UserWarning, match="changes training"):
            assert make().plan["sparse"]["a"].ranks == old.plan["sparse"]["a"].ranks


def test_the_error_offers_the_flag_only_where_it_helps():
    def plan_in(mib, **options):
        constraints = {"a": constrain_to(kernel="fused")}
        cluster = create_topology(4, hbm_cap=mib * 2**20)
        return plan_table(
            WIDE,
            create_torchrec_sharders(),
            cluster=cluster,
            batch_size=1,
            constraints=constraints,
            pin={"a": [0, 1]},
            **options,
        )

    with pytest.raises(PlannerError, match="allow_training_changes=True"):
        plan_in(600)
    with pytest.warns(UserWarning, match="changes training"):
        plan_in(600, allow_training_changes=True)
    with pytest.raises(PlannerError) as error:
        plan_in(300)
    assert "allow_training_changes" not in str(error.value)


def test_every_rendering_names_every_table(run):  # noqa: F811
    names = [f"small_{index}" for index in range(100)]
    Path("small.json").write_text(
        json.dumps([{"name": name, "rows": 4, "dim": 64, "sharder": "torchrec"} for name in names])
    )
    assert "WARNING" not in run("plan small.json batch_size=8192 effort=0").out
    command = "plan small.json batch_size=8192 effort=0 allow_training_changes=true"
    assert "which the full report names" in " ".join(run(command).out.split())
    text = run(f"{command} --full --json r.json --html r.html").out
    (warning,) = json.loads(Path("r.json").read_text())["warnings"]
    assert warning.endswith(", ".join(names) + ".")
    assert warning in " ".join(text.split())
    assert warning in Path("r.html").read_text().split("<script")[0]


ADAM = {"optimizer": EmbOptimType.ADAM}


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "data_parallel"])
def test_a_frozen_table_has_no_state_and_no_backward_pass(sharding):
    def plan_first_rank(frozen):
        sparse = create_bags(a=WIDE).requires_grad_(not frozen)
        planner = create_planner(**BUSY, constraints={"a": constrain_to(sharding)})
        with pytest.warns() if sharding == "data_parallel" and not frozen else torch.no_grad():
            plan = planner.plan(create_model(sparse=sparse), default_sharders(ADAM))
        return planner.report.as_dict()["ranks"][plan.plan["sparse"]["a"].ranks[0]]

    frozen = plan_first_rank(True)
    trained = plan_first_rank(False)
    assert frozen["hbm"]["optimizer"] == frozen["ms"]["backward"] == 0
    assert min(trained["hbm"]["optimizer"], trained["ms"]["backward"]) > 0
    share, tolerance = (0, 0.01 * trained["ms"]["output_dist"]) if sharding == "data_parallel" else (0.5, 0)
    assert frozen["ms"]["output_dist"] == pytest.approx(share * trained["ms"]["output_dist"], rel=0.05, abs=tolerance)


def test_a_frozen_table_may_be_a_replica():
    assert plan_table(TINY, default_sharders(ADAM), frozen=True, **NO_ROW_SHARDS)[0] == "data_parallel"


@pytest.mark.parametrize("sharders", [None, create_torchrec_sharders()])
def test_sharders_that_would_train_a_frozen_table_need_consent(sharders, tmp_path):
    model = create_model(sparse=create_bags(a=WIDE).requires_grad_(False))
    path = tmp_path / "plan.json"
    planner = create_planner(allow_training_changes=True)
    with pytest.warns(UserWarning, match="requires_grad=False.*: a"):
        planner.save(model, sharders, planner.plan(model, sharders), path)
    (line,) = planner.report.as_dict()["tables"]
    assert (line["optimizer"], line["frozen"]) == ("exact_sgd", True)
    for call in (create_planner().plan, partial(create_planner().load, path=path)):
        with pytest.raises(PlannerError, match=r"would train a although requires_grad=False.*default_sharders"):
            call(model, sharders)


def test_a_frozen_table_has_its_own_cache():
    sparse = create_bags(a=WIDE, b=WIDE, c=WIDE)
    sparse.embedding_bags["a"].requires_grad_(False)
    _, metrics = plan_collection(
        sparse, create_topology(1), constraints=dict.fromkeys("abc", constrain_to("table_wise", "fused_uvm_caching"))
    )
    assert [line["shared_with"] for line in metrics["cached_tables"]] == [0, 1, 1]


def test_files_carry_frozen_tables_and_the_kind_of_sharder(run):  # noqa: F811
    model = create_model(sparse=create_bags(a=WIDE, b=WIDE))
    create_planner(**BUSY).save(
        model, default_sharders(ADAM), create_planner(**BUSY).plan(model, create_torchrec_sharders()), "before.json"
    )
    model["sparse"].embedding_bags["a"].requires_grad_(False)
    create_planner(**BUSY).load(model, default_sharders(ADAM), "before.json")
    for sharders, optimizer in ((default_sharders(ADAM), "frozen"), (create_torchrec_sharders(ADAM), "adam")):
        create_planner(**BUSY).export_tables(model, sharders, "list.json")
        assert run("plan list.json").code == (0 if optimizer == "frozen" else 2)
        assert run("plan list.json allow_training_changes=true --out plan.json").code == 0
        assert run("report plan.json --json r.json").code == 0
        lines = json.loads(Path("r.json").read_text())["tables"]
        assert [(line["frozen"], line["optimizer"]) for line in lines] == [(True, optimizer), (False, "adam")]


@pytest.mark.parametrize("value", [True, False])
def test_files_with_may_lose_optimizer_load(run, value):  # noqa: F811
    table = {"name": "a", "rows": WIDE[0], "dim": WIDE[1], "may_lose_optimizer": value, "sharding_types": TORCHRECS}
    Path("old.json").write_text(json.dumps({"version": 1, "tables": [table]}))
    assert run("plan old.json batch_size=262144 --out plan.json").code == 0
    document = json.loads(Path("plan.json").read_text())
    assert (document["tables"][0]["shard_columns"] == [WIDE[1]]) == value
    document["model"]["tables"] = [{**table, "collection": "pooled"}]
    Path("plan.json").write_text(json.dumps(document))
    assert run("report plan.json").code == 0


def create_decay_settings(mode, **more):
    return {"weight_decay_mode": WeightDecayMode[mode], **more}, {"weight_decay": 0.5}


def create_counter_settings(mode):
    definition = CounterBasedRegularizationDefinition(CounterWeightDecayMode[mode], counter_halflife=2)
    return create_decay_settings("COUNTER", counter_based_regularization=definition)


# What is set in both runs, and what is set in one.
SETTINGS = [
    *map(create_decay_settings, ("NONE", "L2", "DECOUPLE")),
    *map(create_counter_settings, ("NONE", "L2")),
    ({}, {"max_norm": 0.1}),
    ({}, {"momentum": 0.1}),
    ({}, {"max_gradient": 0.01}),
    ({}, {"max_gradient": 0.01, "gradient_clipping": True}),
]


def train_weights(fused_params, dtype, pooling):
    torch.manual_seed(0)
    specs = [(10, 8, EmbeddingLocation.HOST, ComputeDevice.CPU)]
    tbe = SplitTableBatchedEmbeddingBagsCodegen(
        specs, weights_precision=dtype, pooling_mode=pooling, stochastic_rounding=False, **fused_params
    )
    tbe.split_embedding_weights()[0].copy_(torch.randn(10, 8))
    for step in range(4):
        output = tbe(torch.tensor([1, 2, 3, step]), torch.tensor([0, 2, 4]))
        output.backward(torch.randn(output.shape))
    return tbe.split_embedding_weights()[0]


@pytest.mark.parametrize("name", ["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD", "EMAINPLACE_ROWWISE_ADAGRAD"])
@pytest.mark.parametrize("dtype", [SparseType.FP32, SparseType.FP16])
@pytest.mark.parametrize("pooling", [PoolingMode.SUM, PoolingMode.NONE])
def test_exactly_the_settings_that_fbgemm_ignores_on_cpu_are_refused(name, dtype, pooling):
    for common, setting in SETTINGS:
        without = {"optimizer": EmbOptimType[name], **common}
        is_ignored = torch.equal(*(train_weights(item, dtype, pooling) for item in (without, without | setting)))
        fp32_bags = (dtype, pooling) == (SparseType.FP32, PoolingMode.SUM)
        assert bool(find_ignored_setting(without | setting, "cpu", fp32_bags)) == is_ignored, without | setting


def test_the_optimizer_that_replaces_momentum_can_be_planned():
    with pytest.raises(PlannerError, match=r"ignores momentum.*use adam"):
        plan_table(WIDE, default_sharders({"momentum": 0.9}))
    assert plan_table(WIDE, default_sharders(ADAM | {"beta1": 0.9}))[2]["optimizer"] == "adam"


def test_an_ignored_setting_stops_planning_and_no_replica_hides_it():
    common, setting = create_decay_settings("DECOUPLE_GLOBAL", global_weight_decay=GlobalWeightDecayDefinition())
    sharders = default_sharders(ROW_WISE | common | setting)
    assert plan_table(WIDE, sharders, **NO_ROW_SHARDS)[1] == 1
    for allowed in (False, True):
        with pytest.raises(PlannerError, match=r"(?s)'a'.*ignores this weight_decay.*on CPU"):
            plan_table(TINY, sharders, cluster=create_topology(2, "cpu"), allow_training_changes=allowed)
