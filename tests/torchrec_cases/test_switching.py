"""Models, sharders and constraints that TorchRec's planner takes."""

import os
import pickle
from collections import defaultdict

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder, EmbeddingBagSharder
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.inference.modules import quantize_embeddings
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from shardwright.planner import Planner
from shardwright.planner.common.errors import InvalidInputError
from shardwright.planner.inputs.cluster import Cluster
from shardwright.planner.inputs.hardware import PRESETS
from shardwright.planner.inputs.problem import Problem
from shardwright.planner.inputs.tables import Table
from shardwright.sharders import default_sharders
from support.models import CPU, META
from support.ranks import run_ranks
from tests.planner.cases import (
    constrain_to,
    create_bags,
    create_model,
    create_planner,
    create_topology,
    plan_collection,
)


def fused(rows, optimizer=torch.optim.SGD):
    tables = [EmbeddingBagConfig(rows, 16, "t", feature_names=["f"])]
    return FusedEmbeddingBagCollection(tables, optimizer, {"lr": 0.5}, device=META)


def assumed(planner):
    return " ".join(planner.report.as_dict()["assumptions"])


def test_default_sharders_take_each_module_that_torchrecs_do_once():
    ours = [sharder.module_type for sharder in default_sharders()]
    assert len(set(ours)) == len(ours)
    assert set(ours) >= {sharder.module_type for sharder in get_default_sharders()}


def test_a_fused_collection_is_planned_with_its_own_optimizer():
    _, figures = plan_collection(fused(1000, torch.optim.Adagrad), fused_params={"optimizer": EmbOptimType.ADAM})
    assert figures["tables"][0]["optimizer"] == "exact_adagrad"


def _step_of_a_fused_collection():
    model, sharders = fused(30), default_sharders()
    plan = Planner(quiet=True, allow_training_changes=True).collective_plan(model, sharders)
    sharded = DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)
    batch = KeyedJaggedTensor(["f"], torch.tensor([3]), lengths=torch.tensor([1]))
    before = sharded(batch).values()
    before.sum().backward()
    return (sharded(batch).values() - before).detach()


def test_a_small_fused_collection_shards_and_trains_on_cpu():
    (moved,) = run_ranks(_step_of_a_fused_collection, world=1, quiet=True)
    torch.testing.assert_close(moved, torch.full((1, 16), -0.5))


def test_tables_that_no_sharder_takes_are_named_and_counted():
    served = quantize_embeddings(create_model(ebc=create_bags(big=(10**6, 60))), torch.qint8, inplace=True)
    model, sharders = create_model(sparse=create_bags(a=(100, 8)), served=served), [EmbeddingBagCollectionSharder()]
    planner = Planner(create_topology(hbm_cap=10**8), quiet=True)
    planner.plan(model, sharders)
    assert "No sharder takes served.ebc (EmbeddingBagCollection)" in assumed(planner)
    with pytest.raises(PlannerError, match=r"served\.ebc.*61\.0 MiB"):
        Planner(create_topology(hbm_cap=6 * 10**7), quiet=True).plan(model, sharders)


def test_a_lone_bag_is_refused_with_its_remedy():
    with pytest.raises(PlannerError, match=r"'words' is a lone nn\.EmbeddingBag.*EmbeddingBagCollection"):
        create_planner().plan(create_model(words=nn.EmbeddingBag(10, 4, device=META)), [EmbeddingBagSharder()])


def test_training_never_gets_an_inference_kernel():
    class OffersQuant(EmbeddingBagCollectionSharder):
        def compute_kernels(self, sharding_type, compute_device_type):
            return ["quant", "quant_uvm", "fused"]

    assert plan_collection(create_bags(a=(100, 64)), sharders=[OffersQuant()])[0]["a"].compute_kernel == "fused"


def test_a_sharder_that_only_replicates_does_so_with_a_warning():
    class Replicates(EmbeddingBagCollectionSharder):
        def sharding_types(self, compute_device_type):
            return ["data_parallel"]

    with pytest.warns(UserWarning, match="dense optimizer"):
        plan, _ = plan_collection(create_bags(a=(100, 8)), sharders=[Replicates({"learning_rate": 0.1})])
    assert plan["a"].sharding_type == "data_parallel"


def test_one_pooling_factor_applies_to_each_feature():
    def estimate_device_ms(factors):
        table = create_bags(a=(10**5, 64, {"feature_names": ["x", "y"]}))
        _, metrics = plan_collection(table, constraints={"a": constrain_to(pooling_factors=factors)})
        return metrics["summary"]["device_ms"]

    assert estimate_device_ms([30.0]) == estimate_device_ms([30.0, 30.0]) > estimate_device_ms([30.0, 1.0])


def test_a_path_wins_over_a_name_and_a_name_over_the_default():
    model = create_model(one=create_bags(a=(99, 8), b=(99, 8)), two=create_bags(a=(99, 8)))

    def kernels(constraints):
        plan = create_planner(constraints=constraints).plan(model, default_sharders()).plan
        return [entry.compute_kernel for entries in plan.values() for entry in entries.values()]

    default = defaultdict(lambda: constrain_to(kernel="fused_uvm"))
    assert kernels(default) == kernels(constrain_to(kernel="fused_uvm")) == ["fused_uvm"] * 3
    default |= {"a": constrain_to(kernel="fused_uvm_caching"), "two.a": constrain_to(kernel="fused")}
    assert kernels(default) == ["fused_uvm_caching", "fused_uvm", "fused"]
    assert list(default) == ["a", "two.a"]


def test_other_models_constraints_are_named_and_typos_are_refused():
    model = create_model(sparse=create_bags(item=(99, 8), cat_1=(99, 8)))
    planner = create_planner(constraints=dict.fromkeys(["cat_12", "sparse.shop"], ParameterConstraints()))
    planner.plan(model)
    assert "cat_12, sparse.shop match no table" in assumed(planner)
    for typo in ("itme", "sparse.items"):
        with pytest.raises(PlannerError, match="Did you mean 'item'"):
            create_planner(constraints={typo: ParameterConstraints()}).plan(model)


@pytest.mark.parametrize("optimizer", [EmbOptimType.LARS_SGD, EmbOptimType.NONE])
def test_optimizers_that_torchrec_cannot_run_are_refused(optimizer):
    with pytest.raises(PlannerError, match=f"TorchRec cannot .*{optimizer.value}"):
        plan_collection(create_bags(a=(99, 8)), fused_params={"optimizer": optimizer})


@pytest.mark.parametrize("name", ["EXACT_ADAGRAD", "LAMB", "PARTIAL_ROWWISE_ADAM"])
def test_batch_sizes_are_refused_only_where_they_reach_a_kernel_without_them(name):
    params, tables = {"optimizer": EmbOptimType[name]}, create_bags(a=(99, 8), b=(99, 8))
    constraints = {"b": constrain_to(batch_sizes=[7])}
    assert plan_collection(tables, fused_params=params, constraints=constraints)[0]["b"].compute_kernel == "fused"
    with pytest.raises(PlannerError, match="takes no batch_sizes"):
        plan_collection(tables, sharders=[EmbeddingBagCollectionSharder(params)], constraints=constraints)


def _pod_sizes_seen():
    planner = create_planner(create_topology(4, local_world_size=1, pod_size=2))
    plan = pickle.loads(pickle.dumps(planner.plan(create_bags(a=(99, 8)))))
    planned_only = os.environ.get("TORCHREC_RESOLVED_POD_SIZE")
    plan.get_plan_for_module("")
    return planned_only, os.environ.get("TORCHREC_RESOLVED_POD_SIZE")


def test_the_pod_size_reaches_torchrec_when_it_shards_and_not_before():
    assert run_ranks(_pod_sizes_seen, world=1, quiet=True) == [(None, "2")]


def test_torchrecs_default_speeds_are_stated():
    for hardware in (None, "h100-80"):
        planner = create_planner(hardware=hardware)
        planner.plan(create_bags(a=(99, 8)))
        assert ("TorchRec's default speeds" in assumed(planner)) == (hardware is None)


def test_sequence_tables_of_one_collection_need_one_dim():
    tables = tuple(Table(f"t{dim}", 10, dim, pooling_mode="none") for dim in (96, 256))
    with pytest.raises(InvalidInputError, match="dims 96 and 256"):
        Problem(tables, Cluster.create_uniform(PRESETS["h100-80"], 2, 2, 10**9, 10**9), 8)


def test_torchrecs_index_dedup_pays_where_ids_repeat_and_needs_cuda():
    def estimate_link_ms(rows, dedup, device="cuda"):
        sequences = EmbeddingCollection([EmbeddingConfig(rows, 128, "a", feature_names=["a"])], device=META)
        options = {"constraints": {"a": constrain_to("row_wise", pooling_factors=[100.0])}, "batch_size": 4096}
        sharders = [EmbeddingCollectionSharder(use_index_dedup=dedup)]  # Ours always send distinct ids.
        return plan_collection(sequences, create_topology(16, device), sharders=sharders, **options)[1]["summary"][
            "link_ms"
        ]

    assert estimate_link_ms(1000, True) < estimate_link_ms(1000, False) / 2
    assert estimate_link_ms(1000, True) < estimate_link_ms(10**8, True)
    with pytest.raises(PlannerError, match="use_index_dedup needs CUDA"):
        estimate_link_ms(1000, True, "cpu")
