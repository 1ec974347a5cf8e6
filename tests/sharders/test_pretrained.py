"""A collection that has weights gives the unsharded model's outputs after it is sharded."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torchrec.distributed import sharding_plan as place
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule

from shardwright.sharders import default_sharders
from shardwright.sharders.collections import pretrained
from support.models import CPU, META, ROW_EXCHANGE, by_key, collection, one_id_each, random_batch, shard, zch
from support.ranks import run_ranks
from tests.sharders.defaults_helpers import MODULES, PLACEMENTS, ROWS, Interaction, sharder_of, values

IDS = torch.arange(-15, 15) * 977
ZCH_LAYOUTS = place.table_wise(rank=1), place.row_wise(), ROW_EXCHANGE


def fused():
    tables = collection(ROWS).embedding_bag_configs()
    return FusedEmbeddingBagCollection(tables, torch.optim.SGD, {"lr": 0.1}, device=CPU)


def trained(build, seed):
    """Weights that no initializer would give."""
    module, generator = build(), torch.Generator().manual_seed(seed)
    for name, weight in module.state_dict().items():
        if name.endswith(".weight"):
            weight.copy_(torch.randn(weight.shape, generator=generator))
    return module


def check_every_layout_keeps_the_first_ranks_weights():
    batch, sharders = partial(random_batch, ROWS, 40, dist.get_rank(), samples=60), default_sharders()
    for (name, build), (kind, layout) in product({**MODULES, "fused": fused}.items(), PLACEMENTS.items()):
        if kind in sharder_of(build(), sharders).sharding_types("cpu") and (name, kind) != ("fused", "data_parallel"):
            model = shard(trained(build, dist.get_rank()), {"a": layout}, sharders)
            assert_close(values(model(batch())), values(trained(build, 0)(batch())), msg=f"{name}, {kind}")


def check_one_rank_may_hold_the_only_copy_of_one_table():
    batch, weights = random_batch("ab", 40, dist.get_rank()), torch.arange(320.0).view(40, 8)
    for holder, layout in product((0, 1), PLACEMENTS.values()):
        sparse, layouts = collection({"a": 40, "b": 40}), dict.fromkeys("ab", layout)
        expected = by_key(shard(collection({"a": 40, "b": 40}), layouts, default_sharders())(batch))
        expected["a"] = nn.functional.embedding_bag(batch["a"].values(), weights, batch["a"].offsets()[:-1], mode="sum")
        if dist.get_rank() == holder:
            sparse.embedding_bags["a"].weight = nn.Parameter(weights.clone())
        assert_close(by_key(shard(sparse, layouts, default_sharders())(batch)), expected)


def check_weights_of_another_shape_are_refused_on_every_rank():
    sparse = collection(ROWS)
    if dist.get_rank():
        sparse.embedding_bags["a"].weight = nn.Parameter(torch.ones(39, 8))
    with pytest.raises(ValueError, match=r"'a'.*\(40, 8\).*\(39, 8\).*rank 1"):
        shard(sparse, {"a": place.row_wise()}, default_sharders())


def check_reset_parameters_still_draws_weights():
    model = shard(collection(ROWS, device=CPU, init_fn=nn.init.ones_), {"a": ROW_EXCHANGE}, default_sharders())
    model.module.sparse.embedding_bags["a"].weight.data.zero_()
    model.module.sparse.reset_parameters()
    assert values(model(one_id_each(a=range(40)))).eq(1).all()


class OwnPolicy(LFU_EvictionPolicy):
    pass


def check_zch_ids_keep_their_rows():
    def build(seed, **options):
        sparse = zch({"a": 40, "b": 90}, device=CPU, **options)
        for _ in range(2):
            sparse(one_id_each(a=IDS + seed, b=IDS + seed))
        return trained(lambda: sparse, seed)

    batch = one_id_each(a=[*IDS, 5], b=[*IDS, 6])
    cases = [*product(ZCH_LAYOUTS, [{}, {"sequence": True}]), (place.row_wise(), {"policy": OwnPolicy})]
    for (layout, options), alone in product(cases, (False, True)):
        sparse = build(dist.get_rank(), **options)
        if alone and dist.get_rank():
            sparse = zch({"a": 40, "b": 90}, **options)
        model = shard(sparse, dict.fromkeys("ab", layout), default_sharders())
        expected = by_key(build(0, **options).eval()(batch))
        assert_close(by_key(model.eval()(batch)), expected)
        assert [int(step) for key, step in model.state_dict().items() if "current_iter" in key] == [2, 2]
        after_admitting = by_key(model.train()(batch))
        assert_close(*({key: rows[:-1] for key, rows in each.items()} for each in (after_admitting, expected)))


class WithOwnBuffer(MCHManagedCollisionModule):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.register_buffer("marks", torch.zeros(self.output_size()))


def check_ids_that_cannot_move_stay_whole_or_are_refused():
    sparse, batch = zch({"a": 40}, device=CPU, module=WithOwnBuffer), one_id_each(a=IDS)
    sparse(batch)
    sparse = trained(lambda: sparse, 0).eval()
    with pytest.raises(ValueError, match=r"'a'.*WithOwnBuffer.*table_wise"):
        shard(sparse, {"a": place.row_wise()}, default_sharders())
    model = shard(sparse, {"a": place.table_wise(rank=1)}, default_sharders()).eval()
    assert_close(by_key(model(batch)), by_key(sparse(batch)))


def check_hash_zch_keeps_its_ids():
    for layout in ZCH_LAYOUTS[:2]:
        sparse, module = zch({"a": 64}, device=CPU), HashZchManagedCollisionModule(64, CPU, total_num_buckets=4)
        sparse._managed_collision_collection._managed_collision_modules["a"] = module
        module._hash_zch_identities.data[:, 0] = torch.arange(64) + 100 * dist.get_rank()
        state = shard(sparse, {"a": layout}, default_sharders()).state_dict()
        (identities,) = (value for key, value in state.items() if key.endswith("_hash_zch_identities"))
        whole = None if dist.get_rank() else torch.zeros(64, 1, dtype=identities.dtype)
        identities.gather(out=whole, dtype=identities.dtype)
        assert whole is None or whole.flatten().tolist() == list(range(64))


CHECKS = [name for name in list(globals()) if name.startswith("check_")]


def run_checks():
    pretrained.ELEMENTS_AT_ONCE = 56
    for name in CHECKS:
        globals()[name]()
    return CHECKS


def test_on_two_ranks():
    assert run_ranks(run_checks) == [CHECKS] * 2


def towers_on_the_second_host():
    def build(device=CPU):
        return EmbeddingTowerCollection([EmbeddingTower(collection(ROWS, device=device), Interaction())])

    batch, layout = random_batch(ROWS, 40, dist.get_rank()), {"a": place.table_row_wise(1)}
    model = shard(trained(build, dist.get_rank()), layout, default_sharders())
    with pytest.raises(ValueError, match=r"'a'.*meta device on only some ranks"):
        shard(build(META if dist.get_rank() else CPU), layout, default_sharders())
    return values(model(batch)).detach(), trained(build, 0)(batch).detach()


def test_a_tower_on_another_host_gets_the_first_ranks_weights():
    for found, expected in run_ranks(towers_on_the_second_host, world=2, local=1):
        assert_close(found, expected)
