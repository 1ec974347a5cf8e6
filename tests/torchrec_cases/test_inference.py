"""Quantised models: each plan runs under TorchRec's inference sharders, and its memory is FBGEMM's."""

import json
from itertools import product

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import nbit_construct_split_state
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingEnv
from torchrec.quant import embedding_modules as quant

from shardwright.planner.cli.composition import compose_config
from shardwright.planner.cli.make_plan import make_plan
from shardwright.planner.files.table_list import read_table_list
from shardwright.planner.report import Report
from shardwright.sharders import default_sharders
from support.models import CPU, META
from tests.planner.cases import constrain_to, create_model, create_planner, create_topology

DTYPES = {"int8": torch.qint8, "int4": torch.quint4x2, "fp16": torch.float16}


def quantised(dtype, splits=True, sequence=False, rows=1001, device=CPU, **config):
    kind, holder, served = (
        (EmbeddingConfig, EmbeddingCollection, quant.EmbeddingCollection)
        if sequence
        else (EmbeddingBagConfig, EmbeddingBagCollection, quant.EmbeddingBagCollection)
    )
    tables = holder([kind(rows, 64, name, feature_names=[name], **config) for name in "ab"], device=device)
    observer = torch.quantization.PlaceholderObserver.with_args
    tables.qconfig = torch.quantization.QConfig(observer(dtype=torch.float), observer(dtype=DTYPES[dtype]))
    setattr(tables, quant.MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS, splits)
    setattr(tables, quant.MODULE_ATTR_ROW_ALIGNMENT_INT, 1 if device == CPU else 16)
    return create_model(sparse=served.from_float(tables))


def weight_bytes(report, resource):
    return sum(rank[resource]["weights"] for rank in report.as_dict()["ranks"])


@pytest.fixture
def served_on_cpu():
    set_propogate_device(True)  # Otherwise TorchRec builds the shards on CUDA.
    yield
    set_propogate_device(False)


LAYOUTS = [
    *product(["int8", "int4"], ["table_wise", "row_wise", "column_wise"], [True], [False]),
    *product(DTYPES, [None], [False], [False, True]),
    ("fp16", None, True, False),
    ("int8", "row_wise", True, True),
]


@pytest.mark.usefixtures("served_on_cpu")
@pytest.mark.parametrize(("dtype", "sharding", "splits", "sequence"), LAYOUTS)
def test_the_plan_serves_the_unsharded_models_outputs_in_its_memory(dtype, sharding, splits, sequence):
    model, sharders = quantised(dtype, splits, sequence), default_sharders()
    batch = KeyedJaggedTensor(["a", "b"], torch.tensor([1, 1000, 600, 7, 900]), lengths=torch.tensor([2, 1, 0, 2]))
    expected, state = model["sparse"](batch), model.state_dict()
    planner = create_planner(create_topology(2, "cpu"), constraints=constrain_to(sharding, min_partition=32))
    plan = planner.plan(model, sharders)
    sharded = DistributedModelParallel(model, ShardingEnv.from_local(2, 0), CPU, plan, sharders, False).module
    if dtype == "int4" and not splits:  # TorchRec's shards then take only the packed bytes.
        state = {key: weight.elem for key, weight in state.items()}
    sharded.load_state_dict(state, strict=dtype != "fp16")  # which has no scale and bias
    found = sharded["sparse"](batch)
    for name in "ab":
        torch.testing.assert_close(*(each[name].values() if sequence else each[name] for each in (found, expected)))
    held = sum(tbe.weights_host.nbytes for tbe in sharded["sparse"].tbes_configs())
    assert weight_bytes(planner.report, "host") == held
    assert {table["optimizer"] for table in planner.report.as_dict()["tables"]} == {"none"}


@pytest.mark.parametrize(("dtype", "kernel"), list(product(DTYPES, ["quant", "quant_uvm"])))
def test_memory_on_cuda_is_what_fbgemm_lays_out(dtype, kernel):
    planner = create_planner(constraints=constrain_to("column_wise", kernel, min_partition=16))
    plan = planner.plan(quantised(dtype, device=META), default_sharders())
    shards = [shard.shard_sizes for entry in plan.plan["sparse"].values() for shard in entry.sharding_spec.shards]
    place = EmbeddingLocation.DEVICE if kernel == "quant" else EmbeddingLocation.MANAGED
    split = nbit_construct_split_state([("", *size, SparseType(dtype), place) for size in shards], True, 16)
    assert [weight_bytes(planner.report, each) for each in ("hbm", "host")] == [split.dev_size, split.uvm_size]
    assert not any(rank["ms"]["backward"] or rank["hbm"]["optimizer"] for rank in planner.report.as_dict()["ranks"])


def test_only_layouts_that_serve_the_right_outputs_are_used():
    for model, reason in (
        (quantised("int8", splits=False), "quant_state_dict_split_scale_bias"),
        (quantised("int8", pooling=PoolingType.MEAN), "add up the row shards' means"),
    ):
        with pytest.raises(PlannerError, match=reason):
            create_planner(constraints=constrain_to("row_wise")).plan(model, default_sharders())


def test_torchrecs_own_plan_is_priced_at_the_true_width():
    model, sharders, constraints = (
        quantised("int8", splits=False, device=META),
        default_sharders(),
        constrain_to("table_wise"),
    )
    plan = EmbeddingShardingPlanner(create_topology(), constraints=dict.fromkeys("ab", constraints)).plan(
        model, sharders
    )
    report = create_planner().evaluate(model, sharders, plan)
    assert [table["dim"] for table in report.as_dict()["tables"]] == [64, 64]
    assert weight_bytes(report, "hbm") == 2 * 80_128  # 1,001 rows of 80 bytes, padded to 128


def test_a_table_list_plans_for_inference_and_the_model_loads_its_plan(tmp_path):
    model, sharders, planner = quantised("int4"), default_sharders(), create_planner()
    written = {"inference": True, "tables": [{"name": name, "rows": 1001, "dim": 64, "dtype": "int4"} for name in "ab"]}
    (tmp_path / "written.json").write_text(json.dumps(written))
    planner.export_tables(model, sharders, tmp_path / "exported.json")
    for name in ("written.json", "exported.json"):
        found = make_plan(read_table_list(tmp_path / name), compose_config(["world_size=1"], None))
        assert {placed.kernel.name for placed in found.placements} == {"quant"}
        assert weight_bytes(Report.from_plan(found), "hbm") == 2 * 48_128
    plan = planner.plan(model, sharders)
    planner.save(model, sharders, plan, tmp_path / "plan.json")
    assert str(planner.load(model, sharders, tmp_path / "plan.json")) == str(plan)
