"""Each private torch and TorchRec name still means what the planner takes it to."""

import inspect

import pytest
import torch
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import embedding_sharding
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import DistanceLFU_EvictionPolicy, LFU_EvictionPolicy, LRU_EvictionPolicy

from shardwright.planner.bridge import private
from shardwright.planner.inputs.zch import POLICY_BYTES, ZchRuntime
from support.models import zch
from tests.planner.cases import create_bags


def test_an_attached_optimizer_is_read():
    weight, other = create_bags(a=(9, 4), b=(9, 4)).parameters()
    _apply_optimizer_in_backward(torch.optim.Adagrad, [weight], {"lr": 0.5})
    assert private.get_attached_optimizers(weight) == [(torch.optim.Adagrad, {"lr": 0.5})]
    assert private.get_attached_optimizers(other) == []


def test_a_torch_that_marks_optimizers_otherwise_is_noticed(monkeypatch):
    monkeypatch.setattr(private, "_apply_optimizer_in_backward", lambda *_, **__: None)
    private._require_optimizer_marks.cache_clear()
    with pytest.raises(AttributeError, match="_optimizer_classes"):
        private.get_attached_optimizers(torch.zeros(1))


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize(
    ("name", "policy"),
    [("lfu", LFU_EvictionPolicy), ("lru", LRU_EvictionPolicy), ("distance_lfu", DistanceLFU_EvictionPolicy)],
)
def test_a_zch_module_is_found_and_described(sequence, name, policy):
    (module,) = private.find_remappers(zch({"a": 40}, sequence, policy, interval=7)).values()
    result, _ = private.describe_remapper(module, ZchRuntime())
    assert (result.slots, result.policy, result.eviction_interval, result.entry_bytes) == (
        40,
        name,
        7,
        POLICY_BYTES[name],
    )
    assert private.find_remappers(create_bags(a=(9, 4))) == {}


@pytest.mark.parametrize("inference", [False, True])
def test_hash_zch_says_whether_it_trains(inference):
    module = HashZchManagedCollisionModule(40, torch.device("cpu"), 4, is_inference=inference)
    result, buckets = private.describe_remapper(module.train(), ZchRuntime())
    assert (result.training, buckets) == (not inference, 4)


def test_torchrec_still_groups_tables_by_the_batch_key():
    assert f'"{private.BATCH_KEY}"' in inspect.getsource(embedding_sharding)
