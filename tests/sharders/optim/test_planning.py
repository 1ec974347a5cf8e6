"""How the planner reads the optimizer options, and the memory that it reserves for them."""

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torch.profiler import profile
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.types import PlannerError

from shardwright.planner import Planner
from shardwright.planner.bridge.settings import merge_optimizer_params
from shardwright.sharders import default_sharders
from support.dense_towers import measure_peak_bytes
from support.models import CPU, Model, collection, one_id_each
from support.ranks import run_ranks


def build_model(optimizer_class=None, row_count=100, **arguments):
    model = Model(collection({"a": row_count}, embedding_dim=64))
    if optimizer_class:
        apply_optimizer_in_backward(optimizer_class, model.parameters(), arguments)
    return model


def test_adamw_becomes_adam_with_torchs_defaults():
    (weight,) = build_model(torch.optim.AdamW, betas=(0.5, 0.75)).parameters()
    defaults = torch.optim.AdamW([weight]).defaults
    assert merge_optimizer_params({}, weight) == {
        "optimizer": EmbOptimType.ADAM,
        "learning_rate": defaults["lr"],
        "weight_decay": defaults["weight_decay"],
        "beta1": 0.5,
        "beta2": 0.75,
    }
    assert merge_optimizer_params({"learning_rate": 0.5}, weight)["learning_rate"] == 0.5


@pytest.mark.parametrize(
    ("optimizer_class", "arguments", "message"),
    [
        (torch.optim.AdamW, {"lr": 0.1}, "use Adam with beta1, beta2 and weight_decay"),
        (torch.optim.Adagrad, {"initial_accumulator_value": 0.1}, "initial_accumulator_value needs default_sharders"),
    ],
)
def test_only_our_sharders_take_the_new_settings(optimizer_class, arguments, message):
    planner, model = Planner(Topology(2, "cuda"), quiet=True), build_model(optimizer_class, **arguments)
    assert planner.plan(model, default_sharders()).plan["sparse"]["a"].compute_kernel == "fused"
    with pytest.raises(PlannerError, match=message):
        planner.plan(model, [EmbeddingBagCollectionSharder()])


@pytest.mark.parametrize(
    ("fused_params", "message"),
    [
        ({"initial_accumulator_value": 0.1}, "needs Adagrad"),
        ({"initial_accumulator_value": -1, "optimizer": EmbOptimType.EXACT_ADAGRAD}, "at least 0, not -1"),
        ({"optimizer_in_backward": False, "optimizer": EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD}, "in the forward pass"),
    ],
)
def test_invalid_settings_are_refused(fused_params, message):
    with pytest.raises(PlannerError, match=message):
        Planner(Topology(2, "cuda"), quiet=True).plan(build_model(), default_sharders(fused_params))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer_in_backward": "no"}, "True or False, not 'no'"),
        ({"optimizer_in_backward": False, "micro_batch_count": 0}, "at least 1, not 0"),
        ({"micro_batch_count": 2}, "needs optimizer_in_backward=False"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        default_sharders(**options)


def measure_step(row_count, batch_size, **options):
    """The planned bytes, and the peak that torch allocates in a step of 4 micro-batches with distinct ids."""
    model, sharders = build_model(row_count=row_count), default_sharders(**options)
    constraints = {"a": ParameterConstraints(["table_wise"], pooling_factors=[1.0])}
    planner = Planner(Topology(1, "cpu"), batch_size, constraints=constraints, quiet=True)
    model = DistributedModelParallel(model, device=CPU, plan=planner.plan(model, sharders), sharders=sharders)
    batches = [one_id_each(a=ids) for ids in torch.randperm(row_count)[: 4 * batch_size].chunk(4)]
    with profile(profile_memory=True) as profiler:
        for batch in batches:
            model(batch).values().square().sum().backward()
        model.fused_optimizer.step()
    return planner.report.as_dict()["ranks"][0]["host_bytes"], measure_peak_bytes(profiler)


def measure_sizes():
    return [
        (measure_step(*sizes), measure_step(*sizes, optimizer_in_backward=False, micro_batch_count=4))
        for sizes in ((20_000, 1000), (200_000, 1000), (200_000, 10_000))
    ]


def test_memory_follows_the_touched_rows_and_is_planned():
    (results,) = run_ranks(measure_sizes, world=1)
    for (default_planned_bytes, default_peak_bytes), (planned_bytes, measured_peak_bytes) in results:
        reserved_bytes = planned_bytes - default_planned_bytes
        assert measured_peak_bytes - default_peak_bytes <= reserved_bytes <= 1.5 * measured_peak_bytes
    small_table_bytes, large_table_bytes, large_batch_bytes = (peak for _, (_, peak) in results)
    assert large_table_bytes == pytest.approx(small_table_bytes, rel=0.01)
    assert large_batch_bytes == pytest.approx(10 * large_table_bytes, rel=0.05)
