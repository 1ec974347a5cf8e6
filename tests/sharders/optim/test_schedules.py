"""Parameter groups, schedulers, wrappers and resuming, compared with plain torch or with the uninterrupted job."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torchrec.distributed import sharding_plan as place
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim.clipping import GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

from shardwright.sharders import default_sharders, load_checkpoint, save_checkpoint
from shardwright.sharders.optim.groups import TbeGroup
from shardwright.sharders.walk import fused_tbes
from support.models import CPU, META, collection, shard
from tests.sharders.defaults_helpers import Interaction
from tests.sharders.optim.checks import collect_checks, create_rank_test
from tests.sharders.optim.jobs import PLANS, build_model, build_reference_optimizer, compute_loss, compute_outputs

SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.4], 9, cycle_momentum=False),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, 0.1, 1, 4), lr_scheduler.CosineAnnealingLR(optimizer, 6)], [4]
    ),
}


def warm_up(optimizer, max_iters=9, **options):
    return WarmupOptimizer(optimizer, [WarmupStage(WarmupPolicy.LINEAR, max_iters, 0.1)], **options)


def combine(*optimizers):
    return CombinedOptimizer(list(optimizers))


clip = GradientClippingOptimizer
NESTINGS = {
    "around both": lambda fused, dense: warm_up(combine(fused, dense)),
    "around fused": lambda fused, dense: combine(warm_up(fused), dense),
    "around each": lambda fused, dense: combine(("f", warm_up(fused)), ("d", warm_up(dense, 5))),
    "inside a combination": lambda fused, dense: combine(warm_up(combine(fused, dense))),
    "clipping inside": lambda fused, dense: warm_up(clip(combine(fused, dense))),
    "clipping outside": lambda fused, dense: combine(clip(warm_up(combine(fused, clip(dense))))),
    "nested": lambda fused, dense: warm_up(combine(warm_up(fused, 4), dense)),
    "shared state": lambda fused, dense: combine(fused, warm_up(warm_up(dense, lr=0.5, lr_param="weight_decay"), 5)),
}


def train(model, optimizer, seeds, scheduler=None):
    for seed in seeds:
        compute_loss(model, seed).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def check_groups_depend_on_neither_rank_nor_plan(directory):
    for plan_name in PLANS:
        optimizer = build_model(plan_name).fused_optimizer
        optimizer.save_param_groups(True)
        groups = optimizer.state_dict()["param_groups"]
        assert [group["lr"] for group in groups] == [0.05, 0.2], plan_name
        table_names = [[key.split(".")[-2] for key in group["params"]] for group in groups]
        assert table_names == [["a", "c"], [] if plan_name == "replicated" else ["b"]]


def check_towers_and_fused_collections_have_groups_on_every_rank(directory):
    def build_tower(name):
        return EmbeddingTower(collection({name: 8}), Interaction(), device=CPU)

    sharders = default_sharders({"learning_rate": 0.5})
    placements = {"a": place.table_row_wise(1), "b": place.table_row_wise(0)}
    configs = collection({"a": 8}).embedding_bag_configs()
    for module, module_placements, expected_rates in [
        (build_tower("a"), {"a": placements["a"]}, [0.5]),
        (EmbeddingTowerCollection([build_tower("a"), build_tower("b")], device=CPU), placements, [0.5, 0.5]),
        (
            FusedEmbeddingBagCollection(configs, torch.optim.SGD, {"lr": 2}, device=META),
            {"a": place.table_wise(1)},
            [2],
        ),
    ]:
        model = shard(module, module_placements, sharders)
        assert [group["lr"] for group in model.fused_optimizer.param_groups] == expected_rates
        for group in model.fused_optimizer.param_groups:
            group["lr"] = 0.125
        save_checkpoint(directory, model, model.fused_optimizer)
        model.fused_optimizer.update_hyper_parameters({"lr": 1})
        load_checkpoint(directory, model, model.fused_optimizer)
        assert {group["lr"] for group in model.fused_optimizer.param_groups} == {0.125}


def check_schedulers_resume_under_another_plan_as_plain_torch(directory):
    for (name, build_scheduler), source, target in zip(
        SCHEDULERS.items(), ("table_wise", "mixed", "row_exchange", "one_rank"), PLANS
    ):
        reference = build_model(None)
        reference_optimizer = build_reference_optimizer(reference)
        train(reference, reference_optimizer, range(7), build_scheduler(reference_optimizer))
        model, resumed = build_model(source), build_model(target)
        scheduler, resumed_scheduler = (build_scheduler(job.fused_optimizer) for job in (model, resumed))
        train(model, model.fused_optimizer, range(3), scheduler)
        save_checkpoint(directory, model, model.fused_optimizer, extra={"scheduler": scheduler.state_dict()})
        resumed_scheduler.load_state_dict(load_checkpoint(directory, resumed, resumed.fused_optimizer)["scheduler"])
        train(resumed, resumed.fused_optimizer, range(3, 7), resumed_scheduler)
        assert_close(compute_outputs(resumed), compute_outputs(reference), msg=name)


def check_wrappers_resume_in_any_nesting(directory):
    def build_job(plan_name, nest):
        model = build_model(plan_name)
        head = dict(model.module.head.named_parameters("head"))
        return model, nest(model.fused_optimizer, KeyedOptimizerWrapper(head, lambda p: torch.optim.Adam(p, 0.05)))

    for name, nest in NESTINGS.items():
        job, resumed_job = build_job("table_wise", nest), build_job("mixed", nest)
        train(*job, range(3))
        save_checkpoint(directory, *job)
        load_checkpoint(directory, *resumed_job)
        for model, optimizer in (job, resumed_job):
            train(model, optimizer, range(3, 7))
        assert_close(compute_outputs(resumed_job[0]), compute_outputs(job[0]), msg=name)


def check_a_new_schedule_starts_at_its_own_rate(directory):
    model = build_model("table_wise")
    save_checkpoint(directory, model, model.fused_optimizer)
    lr_scheduler.LinearLR(model.fused_optimizer, 0.5)
    load_checkpoint(directory, model, model.fused_optimizer)
    assert [group["lr"] for group in model.fused_optimizer.param_groups] == [0.025, 0.1]
    model = build_model("table_wise")
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        load_checkpoint(directory, model, warm_up(model.fused_optimizer, lr=1.0))
    assert any("warm-up starts at step 0" in str(warning.message) for warning in caught_warnings)
    assert [tbe.get_learning_rate() for tbe in fused_tbes(model)] == pytest.approx([0.1] * len(fused_tbes(model)))


def check_every_way_to_set_a_rate_reaches_the_tbes(directory):
    model = build_model("mixed")
    optimizer, rate_tensor = model.fused_optimizer, torch.tensor(1.0)

    def assert_rates(*expected_rates):
        compute_outputs(model)
        assert {tbe.get_learning_rate() for tbe in fused_tbes(model)} == set(expected_rates)

    first_group, second_group = optimizer.param_groups
    first_group.update(lr=0.5)
    second_group |= {"lr": 0.25}
    assert_rates(0.5, 0.25)
    (table_optimizer,) = model.module.sparse.embedding_bags["b"].weight._in_backward_optimizers
    table_optimizer.param_groups[0]["lr"] = 0.75
    assert_rates(0.5, 0.75)
    first_group["lr"] = rate_tensor
    rate_tensor.fill_(2.0)
    assert_rates(2.0, 0.75)
    optimizer.update_hyper_parameters({"lr": np.float64(0.125), "eps": 0.5})
    first_group["unsaved_object"] = RecordingTbe()
    optimizer.step()
    assert_rates(0.125)
    save_checkpoint(directory, model, optimizer)
    model = build_model("row_exchange")
    load_checkpoint(directory, model, model.fused_optimizer)
    assert_rates(0.125)
    assert {tbe.optimizer_args.eps for tbe in fused_tbes(model)} == {0.5}
    with pytest.raises(NotImplementedError, match="momentum"):
        optimizer.update_hyper_parameters({"momentum": 0.5})


def check_loss_scaling_raises_before_any_update(directory):
    model = build_model("mixed")
    initial_outputs = compute_outputs(model)
    for scaler in (torch.amp.GradScaler("cpu"), ShardedGradScaler("cpu")):
        for outputs in (compute_loss(model, 0), [torch.ones(()), compute_loss(model, 0)]):
            with pytest.raises(RuntimeError, match="optimizer_in_backward=False"):
                scaler.scale(outputs)
        unrelated_loss = compute_loss(build_model(None), 0)
        assert scaler.scale(unrelated_loss) == unrelated_loss * 2**16
    assert torch.equal(compute_outputs(model), initial_outputs)
    torch.amp.GradScaler("cpu", enabled=False).scale(compute_loss(model, 0)).backward()
    assert not torch.equal(compute_outputs(model), initial_outputs)


errors_by_rank, test_on_two_hosts = create_rank_test(collect_checks(globals()))


def test_a_copied_group_updates_only_its_own_tbes():
    group = TbeGroup(params=[], lr=1.0)
    group.tbes = [RecordingTbe()]
    copied_group = copy.deepcopy(group)
    copied_group["lr"] = 0.5
    assert (group.tbes[0].learning_rates, copied_group.tbes[0].learning_rates) == ([], [0.5])


class RecordingTbe:
    def __init__(self):
        self.learning_rates = []

    def set_learning_rate(self, learning_rate):
        self.learning_rates.append(learning_rate)
