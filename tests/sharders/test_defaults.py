from functools import partial

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import PoolingType
from torchrec.distributed import sharding_plan as place

from shardwright.sharders import default_sharders
from support.models import CPU, by_key, collection, random_batch, shard, tbes, zch
from support.ranks import run_ranks
from tests.sharders.defaults_helpers import MODULES, PLACEMENTS, ROWS, sharder_of, values


def run_everything_offered():
    ran = []
    for name, build in MODULES.items():
        sharders = default_sharders({"learning_rate": 0.5})
        for sharding_type in filter(sharder_of(build(), sharders).sharding_types("cpu").__contains__, PLACEMENTS):
            placement = PLACEMENTS[sharding_type]
            model = shard(build(), {"a": placement}, sharders)
            batch = random_batch(ROWS, 40, seed=dist.get_rank())
            before = values(model(batch))
            assert before.shape == values(build()(batch)).shape
            before.sum().backward()
            if sharding_type != "data_parallel":
                assert values(model(batch)).sum() < before.sum(), (name, sharding_type)
            ran.append((name, sharding_type))
    for sequence in (False, True):
        params = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.25}
        model = shard(zch(ROWS, sequence), {"a": place.row_wise()}, default_sharders(params))
        for step in range(3):
            values(model(random_batch(ROWS, 2**63 - 1, seed=step + 10 * dist.get_rank()))).sum().backward()
        (tbe,) = tbes(model)
        assert (tbe.optimizer, tbe.get_learning_rate()) == (EmbOptimType.EXACT_ROWWISE_ADAGRAD, 0.25)
        assert tbe.split_optimizer_states()[0][0].count_nonzero() > 1
    check_mean_pooling_beside_other_sharding_types()
    check_shards_with_no_rows_train()
    return ran


def check_mean_pooling_beside_other_sharding_types():
    sizes, features = dict.fromkeys("abc", 20), {"a": ["a", "shared"], "b": ["shared", "b"]}
    build = partial(collection, sizes, features=features, pooling=PoolingType.MEAN, init_fn=nn.init.ones_)
    batch = random_batch(["a", "b", "c", "shared"], 20, seed=dist.get_rank())
    for other in ("table_wise", "column_wise", "data_parallel"):
        model = shard(
            build(), {"a": PLACEMENTS[other], "b": place.row_wise(), "c": PLACEMENTS[other]}, default_sharders()
        )
        torch.testing.assert_close(by_key(model(batch)), by_key(build(device=CPU)(batch)))


def check_shards_with_no_rows_train():
    model = shard(
        collection({"a": 1}), {"a": place.row_wise()}, default_sharders({"optimizer": EmbOptimType.EXACT_ADAGRAD})
    )
    batch = random_batch("a", 1, seed=0)
    before = values(model(batch))
    before.sum().backward()
    assert values(model(batch)).sum() < before.sum()


def test_every_type_offered_on_cpu_trains():
    ran, _ = run_ranks(run_everything_offered)
    assert {kind for name, kind in ran if name == "bags"} == set(PLACEMENTS)
    assert {name for name, _ in ran} == set(MODULES)


@pytest.mark.parametrize("build", [*MODULES.values(), lambda: zch(ROWS), lambda: zch(ROWS, sequence=True)])
def test_sharders_carry_fused_params_and_offer_uvm_only_on_cuda(build):
    sharder = sharder_of(build(), default_sharders({"cache_load_factor": 0.1}))
    assert sharder.fused_params == {"cache_load_factor": 0.1}
    assert list(sharder.shardable_parameters(build())) == ["a"]
    sharding_type = sharder.sharding_types("cuda")[-1]
    assert sharder.compute_kernels(sharding_type, "cpu") == ["fused"]
    assert {"fused", "fused_uvm", "fused_uvm_caching"} <= set(sharder.compute_kernels(sharding_type, "cuda"))
