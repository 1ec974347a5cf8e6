"""Public methods of TorchRec's sharded modules and of `DistributedModelParallel`, under our sharders."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from tensordict import TensorDict
from torchrec import EmbeddingCollection, KeyedJaggedTensor
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.fp_embeddingbag import ShardedFeatureProcessedEmbeddingBagCollection
from torchrec.distributed.mc_embedding import ShardedManagedCollisionEmbeddingCollection
from torchrec.distributed.mc_embeddingbag import ShardedManagedCollisionEmbeddingBagCollection
from torchrec.distributed.model_parallel import DMPCollection
from torchrec.distributed.sharding_plan import get_default_sharders

from shardwright.sharders import default_sharders
from support.models import by_key, stock_sharders, train

from .scenarios import (
    LAYOUTS,
    MODELS,
    ROW_COUNTS,
    build_collection,
    build_model,
    gather_weights,
    make_batch,
    name_scenario,
    run_scenarios,
    shard_collection,
)

ADAGRAD = {"optimizer": EmbOptimType.EXACT_ADAGRAD}
STOCK_CLASSES = {
    "pooled": ShardedEmbeddingBagCollection,
    "sequence": ShardedEmbeddingCollection,
    "feature_processed": ShardedFeatureProcessedEmbeddingBagCollection,
    "zch_pooled": ShardedManagedCollisionEmbeddingBagCollection,
    "zch_sequence": ShardedManagedCollisionEmbeddingCollection,
}
REPRESENTATIVE_MODELS = [(kind, layout) for kind in LAYOUTS for layout in ("table_wise", "row_exchange")]


def evaluate(model, batch):
    with torch.no_grad():
        outputs = by_key(model.eval()(batch))
    model.train()
    return outputs


def check_stages_equal_forward(kind, layout):
    expected_model, model = (build_model(kind, layout) for _ in range(2))
    module = model.module.sparse
    for step in range(2):
        train(expected_model, make_batch(step))
        context = module.create_context()
        dist_input = module.input_dist(context, make_batch(step)).wait().wait()
        module.prefetch(dist_input, ctx=context)
        if step:
            output = module.compute_and_output_dist(context, dist_input)
        else:
            output = module.output_dist(context, module.compute(context, dist_input))
        sum((values - 1).square().sum() for values in by_key(output).values()).backward()
    torch.testing.assert_close(gather_weights(model), gather_weights(expected_model))


def describe_model(model):
    module = model.module.sparse
    return {
        "state": {key: tuple(value.size()) for key, value in model.state_dict().items()},
        "parameters": sorted(name for name, _ in model.named_parameters()),
        "bare parameters": sorted(name for name, _ in model.bare_named_parameters()),
        "buffers": sorted(name for name, _ in model.named_buffers() if name in model.state_dict()),
        "sharded parameters": sorted(name for name in module.sharded_parameter_names("p") if name.endswith("weight")),
        "sparse gradients": model.sparse_grad_parameter_names(),
        "optimizer": sorted(model.fused_optimizer.state_dict()["state"]),
        "codecs": module.qcomm_codecs_registry,
        "unsharded type": module.unsharded_module_type,
        "preprocessed": module.preprocess_input([1], {"key": 2}),
    }


def check_describes_itself_as_torchrec_does(kind):
    layout = "table_wise" if kind == "feature_processed" else "row_wise"
    row_counts = {"a": 40, "b": 24, "c": 32}  # TorchRec's ZCH needs equal shards.
    with pytest.MonkeyPatch.context() as patch:
        for name, row_count in row_counts.items():
            patch.setitem(ROW_COUNTS, name, row_count)
        model = build_model(kind, layout)
        stock_model = build_model(kind, layout, sharders=[*stock_sharders(), *get_default_sharders()])
    assert isinstance(model.module.sparse, STOCK_CLASSES[kind])
    actual, expected = describe_model(model), describe_model(stock_model)
    if kind == "feature_processed":  # TorchRec's has only the tables of this rank.
        assert set(actual.pop("optimizer")) >= set(expected.pop("optimizer"))
    if kind == "sequence":  # TorchRec's says `nn.Module`.
        expected["unsharded type"] = EmbeddingCollection
    assert actual == expected
    assert type(model.module.sparse).__name__ in repr(model)


def check_state_dict_restores_training(kind, layout):
    source, target = (build_model(kind, layout, ADAGRAD) for _ in range(2))
    train(source, make_batch(0))
    assert not any(target.load_state_dict(source.state_dict()))
    target.fused_optimizer.load_state_dict(source.fused_optimizer.state_dict())
    for model in (source, target):
        train(model, make_batch(1))
    torch.testing.assert_close(gather_weights(target), gather_weights(source))


def check_reset_parameters_restores_the_initial_weights(kind, layout):
    model = build_model(kind, layout)
    initial_weights = gather_weights(model)
    train(model, make_batch(0))
    model.module.sparse.reset_parameters()
    torch.testing.assert_close(gather_weights(model), initial_weights)


def check_data_parallel_can_start_later():
    torch.manual_seed(0)
    model = shard_collection(build_collection("pooled"), "data_parallel", default_sharders(), init_data_parallel=False)
    model.init_data_parallel()
    model.module.sparse.init_data_parallel()
    expected_model = build_model("pooled", "data_parallel")
    gradients = []
    for trained_model in (model, expected_model):
        train(trained_model, make_batch(0))
        gradients.append({name: weight.grad for name, weight in trained_model.module.sparse.named_parameters()})
    assert all(gradient.any() for gradient in gradients[0].values())
    torch.testing.assert_close(*gradients)


def check_accepts_a_tensor_dict(kind, layout):
    model, batch = build_model(kind, layout), make_batch(0)
    features = {
        key: torch.nested.nested_tensor_from_jagged(batch[key].values(), batch[key].offsets()) for key in ROW_COUNTS
    }
    torch.testing.assert_close(evaluate(model, TensorDict(features)), evaluate(model, batch))


def check_runs_torch_module_hooks(kind, layout):
    model, calls = build_model(kind, layout), []
    module = model.module.sparse
    module.register_forward_pre_hook(lambda *_: calls.append("pre"))
    module.register_forward_hook(lambda *_: calls.append("post"))
    module.register_state_dict_post_hook(lambda *_: calls.append("save"))
    module.register_load_state_dict_post_hook(lambda *_: calls.append("load"))
    train(model, make_batch(0))
    model.load_state_dict(model.state_dict())
    assert calls == ["pre", "post", "save", "load"]


def check_rejects_writes(kind, layout):
    model = build_model(kind, layout)
    with pytest.raises(RuntimeError, match="No writable sharded modules"):
        model.write(make_batch(0))
    with pytest.raises((NotImplementedError, ValueError), match=r"write_dist|enable_embedding_update"):
        model.module.sparse.write(make_batch(0))
    if kind in ("pooled", "sequence"):
        assert model.module.sparse.create_rocksdb_hard_link_snapshot() is None


def check_rejects_requires_grad_changes(kind, layout):
    model = build_model(kind, layout)
    weights = gather_weights(model)
    with pytest.raises(RuntimeError, match="requires_grad"):
        model.requires_grad_(False)
        train(model, make_batch(0))
    assert evaluate(model, make_batch(0))
    torch.testing.assert_close(gather_weights(model), weights)


def check_rejects_unfreezing(layout):
    module = build_collection("pooled").requires_grad_(False)
    model = shard_collection(module, layout, default_sharders())
    with pytest.raises(RuntimeError, match=r"requires_grad of table 'a' changed to True"):
        model.requires_grad_(True)
        train(model, make_batch(0))


def check_survives_reused_batch_buffers(kind, layout):
    """Either the gradients are right, or autograd detects the write."""
    results = []
    for reuses_buffers in (False, True):
        model, loss = build_model(kind, layout), 0
        values, offsets = torch.zeros(9, dtype=torch.int64), torch.zeros(7, dtype=torch.int64)
        for step, step_offsets in enumerate(([0, 1, 3, 4, 6, 7, 9], [0, 2, 3, 5, 6, 8, 9])):
            if not reuses_buffers:
                values, offsets = values.clone(), offsets.clone()
            values.copy_(torch.arange(9) + 9 * step)
            offsets.copy_(torch.tensor(step_offsets))
            for output in by_key(model(KeyedJaggedTensor(list(ROW_COUNTS), values, offsets=offsets))).values():
                loss = loss + (output * torch.arange(1, len(output) + 1)[:, None]).sum()
        try:
            loss.backward()
        except RuntimeError as error:
            assert reuses_buffers and "inplace operation" in str(error)
            return
        gradients = [weight.grad for _, weight in model.named_parameters() if layout == "data_parallel"]
        results.append((gather_weights(model), gradients))
    torch.testing.assert_close(*results)


def check_reads_row_zero_for_ids_outside_the_table(kind, layout):
    results = []
    for ids in ([0, 0, 0, 0, 0, 5], [-1, -1, -7, 23, 2**40, 5]):
        model = build_model(kind, layout)
        batch = KeyedJaggedTensor(list(ROW_COUNTS), torch.tensor(ids), lengths=torch.ones(6, dtype=torch.int32))
        train(model, batch)
        results.append((evaluate(model, batch), gather_weights(model)))
    torch.testing.assert_close(*results)


def check_rejects_invalid_lengths(kind, layout):
    model, keys, ids = build_model(kind, layout), list(ROW_COUNTS), torch.arange(6)
    invalid_batches = [
        ({"lengths": torch.tensor([1, 1, 3, -1, 1, 1])}, "'b'.* negative length"),
        ({"offsets": torch.tensor([0, 1, 2, 3, 5, 4, 6])}, "'c'.* negative length"),
        ({"lengths": torch.tensor([1, 1, 1, 1, 1, 900])}, "lengths .*add up"),
    ]
    for step, (arguments, message) in enumerate(invalid_batches):
        with pytest.raises(ValueError, match=message):
            model(KeyedJaggedTensor(keys, ids, **arguments))
        train(model, make_batch(step))


SCENARIOS = [
    *((check_describes_itself_as_torchrec_does, kind) for kind in LAYOUTS),
    *(
        (check, *model)
        for check in (
            check_stages_equal_forward,
            check_state_dict_restores_training,
            check_runs_torch_module_hooks,
            check_rejects_writes,
            check_rejects_requires_grad_changes,
            check_rejects_invalid_lengths,
        )
        for model in REPRESENTATIVE_MODELS
    ),
    *(
        (check, kind, layout)
        for check in (check_reset_parameters_restores_the_initial_weights, check_accepts_a_tensor_dict)
        for kind in ("pooled", "sequence")
        for layout in ("table_wise", "mixed")
    ),
    (check_data_parallel_can_start_later,),
    *((check_rejects_unfreezing, layout) for layout in ("table_wise", "row_exchange")),
    *((check_survives_reused_batch_buffers, *model) for model in MODELS),
    *((check_reads_row_zero_for_ids_outside_the_table, *model) for model in MODELS if "zch" not in model[0]),
]


@pytest.fixture(scope="module")
def tracebacks(request):
    return run_scenarios(SCENARIOS, request)


@pytest.mark.parametrize("name", [name_scenario(scenario) for scenario in SCENARIOS])
def test_scenario(name, tracebacks):
    assert name not in tracebacks, tracebacks[name]


def test_the_manual_lists_every_public_method():
    page = (Path(__file__).parents[2] / "docs" / "compatibility.md").read_text()
    names = {
        name
        for stock_class in (*STOCK_CLASSES.values(), DMPCollection)
        for base in inspect.getmro(stock_class)
        if base.__module__.startswith("torchrec")
        for name in vars(base)
        if not name.startswith("_")
    }
    assert names - set(re.findall(r"`(\w+)`", page)) == set()
