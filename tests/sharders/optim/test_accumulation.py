"""`optimizer_in_backward=False`, compared with plain torch on the unsharded model."""

import math
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.testing import assert_close
from torchrec.distributed import sharding_plan as place
from torchrec.modules.embedding_tower import EmbeddingTower
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from shardwright.sharders import ZchEmbeddingBagCollectionSharder, default_sharders, load_checkpoint, save_checkpoint
from shardwright.sharders.optim import step_check
from shardwright.sharders.runtime.resharding import reshard_collection
from support.models import CPU, META, by_key, collection, one_id_each, random_batch, shard, zch
from tests.sharders.defaults_helpers import Interaction
from tests.sharders.optim.checks import collect_checks, create_rank_test
from tests.sharders.optim.jobs import EPS, LEARNING_RATES, PLANS, build_model, compute_loss, compute_outputs


def build_job(plan_name):
    """The model, and an optimizer for all of it. torch's Adagrad trains whatever is not a fused table."""
    model = build_model(plan_name, optimizer_in_backward=False)
    parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
    groups = [{"params": [p], "lr": LEARNING_RATES.get(name.split(".")[-2], 0.1)} for name, p in parameters.items()]
    dense_optimizer = KeyedOptimizerWrapper(parameters, lambda _: torch.optim.Adagrad(groups, eps=EPS))
    return model, CombinedOptimizer([model.fused_optimizer, dense_optimizer] if plan_name else [dense_optimizer])


def assert_trains_as_plain_torch(train, plan_names=PLANS):
    """`train(model, optimizer)` may return values, which must also agree."""
    reference, reference_optimizer = build_job(None)
    initial_outputs, expected_values = compute_outputs(reference), train(reference, reference_optimizer)
    assert (compute_outputs(reference) - initial_outputs).abs().max() > 1e-3
    for plan_name in plan_names:
        model, optimizer = build_job(plan_name)
        assert_close(train(model, optimizer), expected_values, msg=f"{plan_name}: {{}}".format)
        assert_close(compute_outputs(model), compute_outputs(reference), msg=f"{plan_name}: {{}}".format)


def check_micro_batches_under_no_sync(directory):
    def train(model, optimizer):
        no_sync = getattr(getattr(model, "_dmp_wrapped_module", None), "no_sync", nullcontext)
        for step, micro_batch_count in enumerate((1, 4, 1, 2)):
            for index in range(micro_batch_count):
                with no_sync() if index < micro_batch_count - 1 else nullcontext():
                    (compute_loss(model, 10 * step + index) / micro_batch_count).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_trains_as_plain_torch(train)


def check_zero_grad_discards_gradients(directory):
    def train(model, optimizer):
        for seed, zero_grad in enumerate((optimizer.zero_grad, model.zero_grad, partial(model.zero_grad, False))):
            compute_loss(model, 50 + seed).backward()
            loss = compute_loss(model, seed)
            zero_grad()
            loss.backward()
            optimizer.step()

    assert_trains_as_plain_torch(train, ["one_rank", "mixed"])


def check_the_update_uses_the_rate_at_step_and_ignores_evaluation(directory):
    def train(model, optimizer):
        for seed in range(2):
            optimizer.zero_grad()
            outputs = compute_outputs(model)
            compute_loss(model, seed).backward()
            assert torch.equal(compute_outputs(model), outputs)
            for group in optimizer.param_groups if seed else ():
                group["lr"] *= 3
            optimizer.step()

    assert_trains_as_plain_torch(train, ["table_wise", "mixed"])


def check_clipping_by_torchrec(directory):
    def train(options, model, optimizer):
        optimizer, norms = GradientClippingOptimizer(optimizer, track_grad_norm=True, **options), []
        for step in range(3):
            optimizer.zero_grad()
            for index in range(1 + step % 2):
                compute_loss(model, 10 * step + index).backward()
            optimizer.step()
            norms.append(float(optimizer.last_total_grad_norm))
        return torch.tensor(norms)

    assert_trains_as_plain_torch(partial(train, {"clipping": GradientClipping.NORM, "max_gradient": 0.5}))
    for options in (
        {"clipping": GradientClipping.VALUE, "max_gradient": 0.02},
        {"clipping": GradientClipping.NORM, "max_gradient": 0.1, "norm_type": math.inf},
        {"clipping": GradientClipping.NORM, "max_gradient": 2.0, "norm_type": 1},
    ):
        assert_trains_as_plain_torch(partial(train, options), ["one_rank", "mixed"])


def check_clipping_the_parameters_of_the_model(directory):
    def train(model, optimizer):
        norms = []
        for seed, foreach in enumerate((None, True)):
            optimizer.zero_grad()
            compute_loss(model, seed).backward()
            norms.append(clip_grad_norm_(model.parameters(), 1.0, foreach=foreach))
            clip_grad_value_(model.parameters(), 0.01, foreach=foreach)
            optimizer.step()
        return norms

    assert_trains_as_plain_torch(train, ["one_rank", "mixed"])


def check_a_step_that_overflows_on_one_rank_is_skipped_on_all(directory):
    def train(model, optimizer):
        device = next(model.parameters()).device
        scaler, scales = torch.amp.GradScaler(device.type, growth_interval=2), []
        sparse = getattr(model, "module", model).sparse
        for step in range(5):
            optimizer.zero_grad()
            for index in range(1 + step // 3):
                loss = compute_loss(model, 10 * step + index)
                if step in (0, 3):  # Only one row of one table overflows, and no dense gradient.
                    vectors = by_key(sparse(one_id_each(a=[3], b=[], c=[]).to(device)))["a"]
                    loss = loss + vectors[0, 0] * 1e36
                scaler.scale(loss).backward()
            if step == 2:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [2**15, 2**15, 2**16, 2**15, 2**15]

    assert_trains_as_plain_torch(train)


def check_clipping_continues_after_reshard(directory):
    def train(model, optimizer):
        optimizer = GradientClippingOptimizer(optimizer, GradientClipping.NORM, 0.1)
        for seed in range(2):
            optimizer.zero_grad()
            compute_loss(model, seed).backward()
            if is_resharded := not seed and hasattr(model, "plan"):
                changes = build_model("row_exchange").plan.plan["sparse"]
                with pytest.raises(RuntimeError, match="accumulated gradients"):
                    reshard_collection(model.module.sparse, changes)
            optimizer.step()
            if is_resharded:
                reshard_collection(model.module.sparse, changes)

    assert_trains_as_plain_torch(train, ["one_rank"])


def check_a_load_discards_the_gradients_of_the_old_weights(directory):
    def train(model, optimizer):
        for seed in range(3):
            compute_loss(model, seed).backward()
            optimizer.step()
            optimizer.zero_grad()
            if seed == 1 and hasattr(model, "plan"):
                save_checkpoint(directory, model, optimizer)
                compute_loss(model, 50).backward()
                load_checkpoint(directory, model, optimizer)
                optimizer.optimizers[1][1].zero_grad()

    assert_trains_as_plain_torch(train, ["one_rank", "mixed"])


@mock.patch.object(step_check, "MAX_BACKWARD_COUNT", 3)
def check_a_script_without_step_gets_an_error(directory):
    model, optimizer = build_job("row_exchange")
    compute_loss(model, 0).backward()
    optimizer.optimizers[1][1].step()
    compute_outputs(model)
    with pytest.raises(RuntimeError, match=r"fused_optimizer\.step\(\).*another optimizer's step"):
        compute_loss(model, 1)
    model, _ = build_job("row_exchange")
    for seed in range(3):
        compute_loss(model, seed).backward()
    with pytest.raises(RuntimeError, match="3 backward passes"):
        compute_loss(model, 0)
    model.fused_optimizer.step()
    compute_loss(model, 0)


def check_unsupported_uses_get_an_error(directory):
    model, _ = build_job("mixed")
    with pytest.raises(NotImplementedError, match="stored by row"):
        model.module.sparse.embedding_bags["a"].weight.grad.sum()
    sharders = default_sharders(optimizer_in_backward=False)
    configs = collection({"a": 8}).embedding_bag_configs()
    fused_collection = FusedEmbeddingBagCollection(configs, torch.optim.SGD, {"lr": 1}, device=META)
    with pytest.raises(ValueError, match=r"FusedEmbeddingBagCollection.*optimizer_in_backward"):
        shard(fused_collection, {"a": place.table_wise(0)}, sharders)
    tower = EmbeddingTower(collection({"a": 8}), Interaction(), device=CPU)
    model = shard(tower, {"a": place.table_row_wise(1)}, sharders)
    model(random_batch("a", 8, 0)).sum().backward()
    with pytest.raises(NotImplementedError, match="tower") if dist.get_rank() == 1 else nullcontext():
        clip_grad_norm_(model.parameters(), 1.0)


def check_zch_drops_the_gradients_of_evicted_ids(directory):
    """The table has one slot and one row for misses. The second id is more frequent, and evicts the first."""
    params = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 1.0, "initial_accumulator_value": 7.0}
    sharders = [ZchEmbeddingBagCollectionSharder(params, optimizer_in_backward=False)]
    for is_backward_late in (False, True):
        module = zch({"a": 2}, init_fn=lambda weights: weights.data.fill_(1))
        model = shard(module, {"a": place.table_wise(1)}, sharders)
        by_key(model(one_id_each(a=[5])))["a"].sum().backward()
        model.fused_optimizer.step()
        first_loss = 100 * by_key(model(one_id_each(a=[5])))["a"].sum()
        if not is_backward_late:
            first_loss.backward()
        second_loss = by_key(model(one_id_each(a=[9, 9, 9])))["a"].sum()
        (second_loss + first_loss if is_backward_late else second_loss).backward()
        model.fused_optimizer.step()
        vector = by_key(model.eval()(one_id_each(a=[9])))["a"]
        assert_close(vector, torch.full_like(vector, 1 - 3 / math.sqrt(7 + 3**2)))


def check_adagrad_starts_from_its_initial_accumulator(directory):
    reference, arguments = build_model(None), {"initial_accumulator_value": 0.25}
    tables = reference.sparse.embedding_bags
    groups = [{"params": [tables[name].weight], "lr": rate} for name, rate in LEARNING_RATES.items()]
    compute_loss(reference, 0).backward()
    torch.optim.Adagrad(groups, eps=EPS, **arguments).step()
    for optimizer_in_backward in (True, False):
        model = build_model("mixed", optimizer_arguments=arguments, optimizer_in_backward=optimizer_in_backward)
        compute_loss(model, 0).backward()
        model.fused_optimizer.step()
        assert_close(compute_outputs(model), compute_outputs(reference))


errors_by_rank, test_on_two_hosts = create_rank_test(collect_checks(globals()))
