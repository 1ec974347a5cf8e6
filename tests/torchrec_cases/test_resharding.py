"""`DistributedModelParallel.reshard` and `DMPCollection`, compared with models that use neither."""

from itertools import chain, repeat
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.model_parallel import DMPCollection
from torchrec.distributed.model_tracker.types import DeltaTrackerConfig
from torchrec.distributed.types import ShardingStrategy
from torchrec.optim.optimizers import in_backward_optimizer_filter

from shardwright.sharders import default_sharders
from shardwright.sharders.runtime import resharding
from support.models import CPU, ROW_EXCHANGE, Model, by_key, plan_for, random_batch, train

from .scenarios import (
    PLACEMENTS,
    ROW_COUNTS,
    build_collection,
    build_model,
    gather_tensor,
    gather_weights,
    make_batch,
    name_scenario,
    run_scenarios,
)

ADAGRAD = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "eps": 0.1}
ROW_WISE_ADAGRAD = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "eps": 0.1}


def create_plan(kind, placements, world_size=None):
    placements = dict(zip(ROW_COUNTS, placements))
    return plan_for(build_collection(kind), placements, default_sharders(), world_size or dist.get_world_size())


def reshard(model, kind, placements, table_names="abc"):
    shardings = create_plan(kind, placements).plan["sparse"]
    model.reshard({"sparse": (0.0, {name: shardings[name] for name in table_names})}, "sparse")


def gather_states(model):
    """The first optimizer state of each table, which every rank must have a shard of."""
    states = model.fused_optimizer.state_dict()["state"]
    return {key: gather_tensor(next(iter(state.values()))) for key, state in sorted(states.items())}


def check_training_continues_through_every_layout(kind, fused_params_name):
    layouts = ["row_exchange", "table_wise", "mixed", "row_wise", "table_wise", "row_exchange"]
    if fused_params_name == "ADAGRAD":  # Column shards change row-wise optimizers.
        layouts[2:2] = ["column_wise", "row_exchange", "column_wise"]
    if kind == "pooled":
        layouts += ["grid_shard", "table_row_wise"]
    models = [build_model(kind, "table_wise", globals()[fused_params_name]) for _ in range(2)]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(model.fused_optimizer, 1.5) for model in models]
    for step, layout in enumerate(layouts):
        for model, scheduler in zip(models, schedulers):
            train(model, make_batch(step))
            scheduler.step()
        with mock.patch.object(resharding, "CHUNK_ELEMENT_COUNT", 50 if step % 2 else 10**6):
            reshard(models[0], kind, PLACEMENTS[layout])
        expected_types = [
            entry.sharding_type for entry in create_plan(kind, PLACEMENTS[layout]).plan["sparse"].values()
        ]
        assert [entry.sharding_type for entry in models[0].plan.plan["sparse"].values()] == expected_types
        torch.testing.assert_close(*map(gather_weights, models))
    torch.testing.assert_close(*(by_key(model(make_batch(99))) for model in models))


def check_row_wise_state_is_averaged_over_columns():
    placements = [sharding_plan.column_wise([0, 1])] * 3
    model = build_model("pooled", "row_wise", ROW_WISE_ADAGRAD)
    reshard(model, "pooled", placements)
    train(model, make_batch(0))
    expected = {key: state.view(2, -1).mean(0) for key, state in gather_states(model).items()}
    reshard(model, "pooled", PLACEMENTS["row_wise"])
    assert all(state.any() for state in expected.values())
    torch.testing.assert_close(gather_states(model), expected)


def check_replicas_keep_their_optimizer_and_tracker():
    placements = [sharding_plan.data_parallel(), sharding_plan.table_wise(0), sharding_plan.table_wise(1)]
    results = []
    for moves in (False, True):
        torch.manual_seed(0)
        module = Model(build_collection("pooled"))
        module.dense = torch.nn.Parameter(torch.ones(1))
        model = DistributedModelParallel(module, None, CPU, create_plan("pooled", placements), default_sharders())
        optimizer = torch.optim.SGD(dict(in_backward_optimizer_filter(model.named_parameters())).values(), lr=0.1)
        tracker = model.init_torchrec_delta_tracker(DeltaTrackerConfig())
        for step in range(2):
            tracker.clear()
            if moves and step:
                reshard(model, "pooled", [placements[0], ROW_EXCHANGE, placements[1]], "bc")
            train(model, make_batch(step))
            optimizer.step()
            optimizer.zero_grad()
        row_count = torch.tensor(sum(map(len, tracker.get_unique_ids().values())))
        dist.all_reduce(row_count)
        results.append((gather_weights(model), row_count))
    torch.testing.assert_close(*results)


def check_rejects_what_it_cannot_move():
    model = build_model("pooled", "table_wise")
    weights, module = gather_weights(model), model.module.sparse
    with pytest.raises(NotImplementedError, match="table 'a' to or from data_parallel"):
        reshard(model, "pooled", PLACEMENTS["data_parallel"])
    with pytest.raises(ValueError, match="table 'x'; the collection has"):
        model.reshard({"sparse": (0.0, {"x": model.plan.plan["sparse"]["a"]})}, "sparse")
    context = module.create_context()
    dist_input = module.input_dist(context, make_batch(0)).wait().wait()
    reshard(model, "pooled", PLACEMENTS["row_wise"])
    with pytest.raises(RuntimeError, match="routed before reshard"):
        module.compute(context, dist_input)
    torch.testing.assert_close(gather_weights(model), weights)


def build_2d_model(kind, placements, **options):
    """Two replicas on CPU ranks. `DMPCollection` asserts a CUDA device first, and then runs on any."""
    device = mock.Mock()
    type(device).type = mock.PropertyMock(side_effect=chain(["cuda"], repeat("cpu")))
    initialize = DistributedModelParallel.__init__

    def initialize_on_cpu(self, module, env, _device, *arguments):
        initialize(self, module, env, CPU, *arguments)

    torch.manual_seed(0)
    world_size, sharders = dist.get_world_size(), default_sharders({"learning_rate": 0.05, **ADAGRAD})
    arguments = create_plan(kind, placements, world_size // 2), world_size, world_size // 2, dist.group.WORLD
    with mock.patch.object(DistributedModelParallel, "__init__", initialize_on_cpu):
        return DMPCollection(Model(build_collection(kind)), device, *arguments, sharders=sharders, **options)


def check_sync_averages_the_replicas(kind):
    model = build_2d_model(kind, PLACEMENTS["mixed"])
    replica_group = model.device_mesh.get_group("replicate")

    def average(tensors):  # gloo has no AVG.
        for tensor in tensors:
            dist.all_reduce(tensor.div_(2), group=replica_group)

    def read_rows():
        ids = torch.arange(23).repeat(3)
        batch = KeyedJaggedTensor(list(ROW_COUNTS), ids, lengths=torch.ones_like(ids))
        with torch.no_grad():
            return torch.cat(list(by_key(model(batch)).values()))

    model.set_all_reduce_hook(average)
    train(model, make_batch(0))
    expected = read_rows()
    unsynchronized = expected.clone()
    average([expected])
    model.sync()
    assert not torch.allclose(unsynchronized, expected)
    torch.testing.assert_close(read_rows(), expected)
    train(model, random_batch(ROW_COUNTS, 23, seed=0))  # Equal batches keep replicas equal only if their state is.
    expected = read_rows()
    average([expected])
    torch.testing.assert_close(read_rows(), expected)
    with pytest.raises(NotImplementedError, match="DMPCollection"):
        model.module.sparse.update_shards(model.plan.plan["sparse"], None, CPU)


def check_2d_rejects_what_sync_would_skip():
    with pytest.raises(NotImplementedError, match="FULLY_SHARDED"):
        build_2d_model("pooled", PLACEMENTS["row_wise"], sharding_strategy=ShardingStrategy.FULLY_SHARDED)
    with pytest.raises(NotImplementedError, match="ZCH collections under DMPCollection"):
        build_2d_model("zch_pooled", PLACEMENTS["row_wise"])


SCENARIOS = [
    (check_training_continues_through_every_layout, "pooled", "ADAGRAD"),
    (check_training_continues_through_every_layout, "pooled", "ROW_WISE_ADAGRAD"),
    (check_training_continues_through_every_layout, "sequence", "ADAGRAD"),
    (check_row_wise_state_is_averaged_over_columns,),
    (check_replicas_keep_their_optimizer_and_tracker,),
    (check_rejects_what_it_cannot_move,),
]
SCENARIOS_2D = [
    (check_sync_averages_the_replicas, "pooled"),
    (check_sync_averages_the_replicas, "sequence"),
    (check_2d_rejects_what_sync_would_skip,),
]


@pytest.fixture(scope="module")
def tracebacks(request):
    return run_scenarios(SCENARIOS, request) | run_scenarios(SCENARIOS_2D, request, world=4)


@pytest.mark.parametrize("name", [name_scenario(scenario) for scenario in SCENARIOS + SCENARIOS_2D])
def test_scenario(name, tracebacks):
    assert name not in tracebacks, tracebacks[name]
