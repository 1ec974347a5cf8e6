"""Options of the runtime that the differential suite does not draw."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as place
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.types import ShardingEnv

from shardwright.kernels.pooling.ops import PoolingOps
from shardwright.kernels.routing.ops import RoutingOps
from shardwright.sharders import default_sharders
from support.models import (
    CPU,
    META,
    ROW_EXCHANGE,
    Model,
    by_key,
    collection,
    plan_for,
    random_batch,
    shard,
    train,
)
from support.ranks import run_ranks

ROWS = {"a": 100, "b": 2, "c": 37}
WHOLE, EXCHANGED = dict.fromkeys(ROWS, place.table_wise(rank=0)), dict.fromkeys(ROWS, ROW_EXCHANGE)
ADAGRAD = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1, "eps": 0.1}


def mixed_widths():
    shapes = zip(ROWS.items(), (8, 36, 8), (PoolingType.MEAN, PoolingType.SUM, PoolingType.SUM))
    tables = [EmbeddingBagConfig(rows, dim, name, pooling=pooling) for (name, rows), dim, pooling in shapes]
    return EmbeddingBagCollection(tables, device=META)


def sequences():
    return collection(ROWS, sequence=True)


def batch(step):
    return random_batch(ROWS, 37, seed=10 * step + dist.get_rank(), samples=16)


def trained(build, layout, sharders, steps=2):
    torch.manual_seed(0)
    model = shard(build(), layout, sharders)
    for step in range(steps):
        train(model, batch(step))
    return model


def assert_same_outputs(one, other, **tolerances):
    torch.testing.assert_close(by_key(one(batch(9))), by_key(other(batch(9))), **tolerances)


def state_of(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def check_the_torch_primitives():
    for build in (mixed_widths, sequences):
        with mock.patch("shardwright.sharders.runtime.dispatch.get_primitives", lambda _: (RoutingOps(), PoolingOps())):
            model = trained(build, EXCHANGED | {"c": place.row_wise()}, default_sharders(ADAGRAD))
        assert type(model.module.sparse.dispatcher.routing_ops) is RoutingOps
        assert_same_outputs(model, trained(build, WHOLE, default_sharders(ADAGRAD)))


def check_gradients_are_clipped_sample_by_sample():
    """TorchRec's table-wise sharding leaves the clipping to FBGEMM."""
    params = {"learning_rate": 0.1, "gradient_clipping": True, "max_gradient": 0.3}
    for build, stock in ((mixed_widths, EmbeddingBagCollectionSharder), (sequences, EmbeddingCollectionSharder)):
        unsharded = Model(build().to_empty(device=CPU))
        weights = {
            key: torch.rand(value.shape, generator=torch.manual_seed(0))
            for key, value in unsharded.state_dict().items()
        }
        models = [shard(build(), WHOLE, [stock(fused_params=params)])]
        models += [shard(build(), layout, default_sharders(params)) for layout in (WHOLE, EXCHANGED)]
        for model in models:
            model.load_state_dict(dict(weights))
            train(model, batch(0))
        for model in models[1:]:
            assert_same_outputs(model, models[0])


def check_narrow_outputs():
    narrow = trained(mixed_widths, EXCHANGED, default_sharders(ADAGRAD | {"output_dtype": SparseType.FP16}))
    assert narrow(batch(0)).values().dtype == torch.float16
    wide = trained(mixed_widths, WHOLE, default_sharders(ADAGRAD))
    assert_same_outputs(narrow, wide, check_dtype=False, atol=5e-3, rtol=0)


def check_quantised_collectives():
    configs = {
        2e-2: QCommsConfig(CommType.FP16, CommType.BF16),
        0.1: QCommsConfig(CommType.INT8, CommType.INT8),  # It quantises 32 values together.
    }
    for tolerance, config in configs.items():
        for build in (mixed_widths, sequences):
            coarse = trained(build, EXCHANGED, default_sharders(ADAGRAD, get_qcomm_codecs_registry(config, device=CPU)))
            exact = trained(build, WHOLE, default_sharders(ADAGRAD))
            assert_same_outputs(coarse, exact, atol=tolerance, rtol=0)
            assert not torch.allclose(by_key(coarse(batch(9)))["a"], by_key(exact(batch(9)))["a"], atol=1e-6)


def check_a_scheduler_sets_the_learning_rate():
    models = [trained(mixed_widths, layout, default_sharders(ADAGRAD)) for layout in (EXCHANGED, WHOLE)]
    for model in models:
        for group in model.fused_optimizer.param_groups:
            group["lr"] = 0.7
        model.fused_optimizer.step()
        train(model, batch(3))
    assert_same_outputs(*models)


def check_sequences_with_variable_batches_and_their_ids():
    features = KeyedJaggedTensor(
        list(ROWS),
        torch.tensor([3, 7, 1, 0, 1, 30]),
        lengths=torch.tensor([2, 1, 2, 1], dtype=torch.int32),
        stride_per_key_per_rank=[[1], [2], [1]],
        inverse_indices=(list(ROWS), torch.tensor([[0, 0, 0], [1, 0, 1], [0, 0, 0]])),
    )
    outputs = []
    for layout in (WHOLE, EXCHANGED, WHOLE | {"b": ROW_EXCHANGE}):
        sparse = sequences()
        sparse._need_indices = True
        found = shard(sparse, layout, default_sharders())(features).wait()
        outputs.append({key: (each.values(), each.weights(), each.lengths()) for key, each in found.items()})
    torch.testing.assert_close(outputs[1:], outputs[:1] * 2)


def check_torchrecs_sharder_refuses_the_plan():
    with pytest.raises(ValueError, match="row_exchange"):
        shard(mixed_widths(), EXCHANGED, [EmbeddingBagCollectionSharder()])


def check_the_state_is_the_whole_table_in_its_own_order():
    exchanged, whole = (trained(mixed_widths, layout, default_sharders(ADAGRAD)) for layout in (EXCHANGED, WHOLE))
    tables = {}
    for key, saved in exchanged.state_dict().items():
        tables[key] = torch.zeros(saved.size())
        saved.gather(out=tables[key] if dist.get_rank() == 0 else None)
        dist.broadcast(tables[key], 0)
    unsharded = Model(mixed_widths().to_empty(device=CPU))
    unsharded.load_state_dict(tables)
    inside = random_batch(ROWS, 2, seed=0)
    torch.testing.assert_close(by_key(unsharded(inside)), by_key(whole(inside)))
    for state in (tables, exchanged.state_dict()):
        fresh = trained(mixed_widths, EXCHANGED, default_sharders(), steps=0)
        assert fresh.load_state_dict(state) == ([], [])
        assert_same_outputs(fresh, whole)
    with pytest.raises(RuntimeError, match="'a' is sharded differently"):
        fresh.load_state_dict(
            shard(mixed_widths(), dict.fromkeys(ROWS, place.row_wise()), default_sharders()).state_dict()
        )


@pytest.mark.parametrize("check", [check for name, check in list(globals().items()) if name.startswith("check_")])
def test_on_three_ranks(check):
    run_ranks(check, world=3)


def resume(folder, saved_as, loaded_as, dtensor):
    for optimizer in (EmbOptimType.EXACT_SGD, EmbOptimType.EXACT_ADAGRAD, EmbOptimType.EXACT_ROWWISE_ADAGRAD):
        sharders = default_sharders(ADAGRAD | {"optimizer": optimizer})
        saved = trained(mixed_widths, saved_as, sharders)
        dcp.save(state_of(saved), checkpoint_id=folder / optimizer.name)
        env, sparse = ShardingEnv.from_process_group(dist.group.WORLD), mixed_widths()
        env.output_dtensor = dtensor
        torch.manual_seed(1)
        loaded = DistributedModelParallel(Model(sparse), env, CPU, plan_for(sparse, loaded_as, sharders, 3), sharders)
        state = state_of(loaded)
        dcp.load(state, checkpoint_id=folder / optimizer.name)
        loaded.load_state_dict(state["model"])
        loaded.fused_optimizer.load_state_dict(state["optimizer"])
        for model in (saved, loaded):
            train(model, batch(5))
        assert_same_outputs(saved, loaded)


def resume_each_way(folder):
    for number, layouts in enumerate([(EXCHANGED, WHOLE, False), (WHOLE, EXCHANGED, False), (WHOLE, EXCHANGED, True)]):
        resume(folder / str(number), *layouts)


def test_checkpoints_pass_between_row_exchange_and_other_layouts(tmp_path):
    run_ranks(resume_each_way, tmp_path, world=3)
