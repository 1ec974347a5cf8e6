"""What the differential suite does not draw: towers, schedulers, pretrained tables, and batches of mixed kinds."""

import copy
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import nn
from torchrec import KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as place
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection

from shardwright.sharders import default_sharders
from shardwright.sharders.walk import fused_tbes
from support.models import (
    CPU,
    ROW_EXCHANGE,
    by_key,
    collection,
    one_id_each,
    plan_for,
    random_batch,
    shard,
    train,
)
from support.ranks import run_ranks
from tests.sharders.zch.collections_helpers import Batch

ADAGRAD = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.5}
LAYOUTS = (
    place.table_wise(rank=1),
    place.row_wise(),
    place.column_wise(ranks=[1, 0]),
    ROW_EXCHANGE,
    place.data_parallel(),
)


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(factor))

    def forward(self, pooled):
        return pooled.values() * self.factor


def tower_outputs():
    """By host of each tower. Ranks have different seeds, and the first rank holds only some of the towers."""
    found = []
    for hosts in ((0, 0, 0), (1, 0, 1), (1, 1, 0)):
        torch.manual_seed(dist.get_rank())
        towers = [
            EmbeddingTower(collection({name: 20}, embedding_dim=4 * number), Scale(10.0**number))
            for number, name in enumerate("abc", 1)
        ]
        placements = {name: place.table_row_wise(host) for name, host in zip("abc", hosts)}
        model = shard(EmbeddingTowerCollection(towers), placements, default_sharders())
        found.append(model(random_batch("abc", 20, seed=dist.get_rank())).wait().detach())
    return found


def test_towers_give_the_same_output_on_any_hosts():
    for on_one_host, *others in run_ranks(tower_outputs, world=2, local=1):
        assert on_one_host.shape == (6, 24)
        torch.testing.assert_close(others, [on_one_host] * 2)


def check_frozen_pretrained_tables():
    batch = random_batch("ab", 20, seed=dist.get_rank())
    for layout in LAYOUTS:
        torch.manual_seed(0)
        pretrained = collection({"a": 20, "b": 20}, device=CPU)
        pretrained.embedding_bags["a"].weight.requires_grad_(False)
        model = shard(copy.deepcopy(pretrained), {"a": layout, "b": place.row_wise()}, default_sharders(ADAGRAD))
        scheduler = torch.optim.lr_scheduler.LambdaLR(model.fused_optimizer, lambda _: 1)
        for group in scheduler.optimizer.param_groups:
            group["lr"] = 1.0
        model.fused_optimizer.step()
        before = model(batch).wait()
        before.values().sum().backward()
        torch.testing.assert_close(model(batch).wait()["a"], pretrained(batch)["a"])
        assert not torch.equal(model(batch).wait()["b"], before["b"])
        assert list(model.fused_optimizer.state_dict()["state"]) == ["sparse.embedding_bags.b.weight"]
        assert not dict(model.named_parameters())["sparse.embedding_bags.a.weight"].requires_grad
        assert [tbe.table_names for tbe in fused_tbes(model) if any(tbe.split_optimizer_states())] == [["b"]]
        model = shard(copy.deepcopy(pretrained.requires_grad_(False)), dict.fromkeys("ab", layout), default_sharders())
        assert not model(batch).values().requires_grad


def check_batches_of_both_kinds():
    variable = KeyedJaggedTensor(
        ["a", "b"],
        torch.tensor([3, 7, 9]),
        lengths=torch.ones(3, dtype=torch.int32),
        stride_per_key_per_rank=[[1], [2]],
        inverse_indices=(["b", "a"], torch.tensor([[1, 0, 1], [0, 0, 0]])),
    )
    for layout in (*LAYOUTS, place.table_row_wise(0)):
        model = shard(collection({"a": 20, "b": 20}), dict.fromkeys("ab", layout), default_sharders()).eval()
        with torch.no_grad():
            expected = model(one_id_each(a=[3, 3, 3], b=[9, 7, 9])).values()
            torch.testing.assert_close(model(variable).values(), expected)
            torch.testing.assert_close(model(one_id_each(c=[1], b=[9, 7, 9], a=[3, 3, 3])).values(), expected)


def check_an_unweighted_collection_ignores_a_batchs_weights():
    batch = random_batch("ab", 20, seed=dist.get_rank(), weighted=True)
    for layout, pooling in product(LAYOUTS, (PoolingType.SUM, PoolingType.MEAN)):
        torch.manual_seed(0)
        unsharded = collection({"a": 20, "b": 20}, device=CPU, pooling=pooling)
        model = shard(unsharded, {"a": layout, "b": place.row_wise()}, default_sharders())
        torch.testing.assert_close(by_key(model(batch)), by_key(unsharded(batch)))


def check_fatal_bounds():
    sharders = default_sharders({"bounds_check_mode": BoundsCheckMode.FATAL})
    model = shard(collection({"a": 20}), {"a": place.row_wise()}, sharders)
    with pytest.raises(RuntimeError, match=r"'a'.* outside the 20 rows.* FATAL"):
        model(one_id_each(a=[20]))


def kinds_and_layouts():
    """Each layout for both tables, and beside a table-wise table."""
    kinds = [{}, {"weighted": True}, {"pooling": PoolingType.MEAN}, {"sequence": True}]
    for kind, other in product(kinds, LAYOUTS):
        if not ("sequence" in kind and other is LAYOUTS[-1]):
            yield from ((kind, {"a": first, "b": other}) for first in dict.fromkeys((LAYOUTS[0], other)))


def check_inference_mode_evaluates_and_training_goes_on():
    for kind, layout in kinds_and_layouts():
        model, plain = (shard(collection({"a": 20, "b": 20}, **kind), layout, default_sharders()) for _ in range(2))
        for step, keys in enumerate(("ab", "ba")):
            batch = partial(random_batch, keys, 20, 2 * step + dist.get_rank(), weighted="weighted" in kind)
            with torch.inference_mode():
                actual = by_key(model.eval()(batch()))
            with torch.no_grad():
                torch.testing.assert_close(actual, by_key(plain.eval()(batch())))
            train(model.train(), batch())
            train(plain.train(), batch())


class Trainer(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse, self.pooled = sparse, hasattr(sparse, "embedding_bags")
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        output = self.sparse(batch.features)
        a, b = (output[key] if self.pooled else output[key].values() for key in "ab")
        loss = self.scale * ((a - 1).square().sum() + b.sum())
        return loss, (loss.detach(), batch.features)


def check_a_pipeline_may_free_what_it_has_sent():
    def build(kind, layout):
        sparse, sharders = collection({"a": 20, "b": 20}, **kind), default_sharders()
        model = DistributedModelParallel(Trainer(sparse), None, CPU, plan_for(sparse, layout, sharders, 2), sharders)
        return model, torch.optim.SGD([model.module.scale], lr=0)

    def batches(kind, _layout):
        return (
            Batch(random_batch("ab", 20, 2 * step + dist.get_rank(), weighted="weighted" in kind)) for step in range(3)
        )

    for case in kinds_and_layouts():
        pipeline = TrainPipelineSparseDist(*build(*case), CPU, clear_data_dist_inputs=True)
        (plain, _), remaining = build(*case), batches(*case)
        for batch in batches(*case):
            expected, _ = plain(batch)
            expected.backward()
            loss, features = pipeline.progress(remaining)
            assert all(tensor.untyped_storage().nbytes() for tensor in features.dist_tensors())
            torch.testing.assert_close(loss, expected.detach())


@pytest.mark.parametrize("check", [check for name, check in list(globals().items()) if name.startswith("check_")])
def test_on_two_ranks(check):
    run_ranks(check)
