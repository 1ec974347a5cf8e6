import copy
import json
import pickle
from dataclasses import make_dataclass
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, JaggedTensor, KeyedJaggedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.types import CacheStatistics
from torchrec.modules import mc_modules as mc
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

from shardwright.planner import load_traffic, profile_traffic
from shardwright.planner.common.errors import InvalidInputError
from shardwright.planner.traffic import synthetic
from shardwright.planner.traffic.simulator import CacheSimulator
from support.traffic import generate_drifting_batches

pytestmark = pytest.mark.filterwarnings("ignore:The sample")


def create_collection(*tables):
    configs = [EmbeddingBagConfig(rows, 8, name, feature_names=features) for name, rows, features in tables]
    return EmbeddingBagCollection(configs, device=torch.device("meta"))


def create_kjt(**features):
    lengths = [len(bag) for feature in features.values() for bag in feature]
    values = [value for feature in features.values() for bag in feature for value in bag]
    return KeyedJaggedTensor(list(features), torch.tensor(values, dtype=torch.long), lengths=torch.tensor(lengths))


def create_one_hot_kjt(ids):
    return KeyedJaggedTensor(["f"], torch.tensor(ids), lengths=torch.ones(len(ids), dtype=torch.long))


def create_zch_model(size, policy, interval, **arguments):
    collection = create_collection(("t", size, ["f"]))
    zch = mc.MCHManagedCollisionModule(size, torch.device("cpu"), policy(), interval, **arguments)
    remapping = mc.ManagedCollisionCollection({"t": zch}, collection.embedding_bag_configs())
    return ManagedCollisionEmbeddingBagCollection(collection, remapping), zch


def test_counts_follow_the_tables_features():
    model = create_collection(("both", 100, ["b", "a"]), ("idle", 10, ["c"]), ("unseen", 10, ["d"]))
    batches = [
        create_kjt(a=[[1, 2, 3], []], b=[[3], [-5]], c=[[], []]),
        create_kjt(c=[[], []], a=[[1], [1, 700]], b=[[4], [4]]),
    ]
    with pytest.warns(UserWarning, match="2 ids of 'both' are out of range"):
        constraints = profile_traffic(model, iter(batches))
    assert {name: constraint.pooling_factors for name, constraint in constraints.items()} == {
        "both": [1, 1.5],
        "idle": [0],
    }
    assert constraints["both"].cache_params.stats.expected_lookups == pytest.approx((4 + 3) / 2)
    assert constraints["idle"].cache_params.stats.expected_lookups == 0
    assert "no feature of 'unseen'" in str(constraints)


@pytest.mark.parametrize(
    "create_batch",
    [
        lambda first, second: {"user": first, "labels": torch.ones(2), "item": second},
        lambda first, second: (torch.ones(2), first, second, create_kjt(unused=[[1]] * 9)),
        lambda first, second: [{"towers": (first, second)}, first],
        lambda first, second: SimpleNamespace(sparse_features={"user": first, "item": second}),
        make_dataclass("Batch", ["sparse_features", "weighted_features"], slots=True),
        lambda first, second: make_dataclass("Batch", ["targets", "sparse_features", "more"])(
            create_kjt(a=[[9], [9]]), first, second
        ),
    ],
)
def test_a_batch_of_several_kjts_gives_the_profile_of_one(create_batch):
    model = create_collection(("both", 100, ["a", "b"]), ("single", 100, ["c"]))
    first = {"a": [[1, 2, 3], []]}
    second = {"b": [[3], [4]], "c": [[5, 5], [6, 7]]}
    actual = profile_traffic(model, [create_batch(create_kjt(**first), create_kjt(**second))] * 3)
    assert actual.profile == profile_traffic(model, [create_kjt(**first, **second)] * 3).profile
    assert actual["both"].pooling_factors == [1.5, 1]


def test_torchrecs_planner_takes_the_constraints_and_they_survive_a_file(tmp_path):
    model = torch.nn.Sequential(create_collection(("t", 10**6, ["f"])))
    with pytest.warns(UserWarning, match="too short"):
        batches = map(create_one_hot_kjt, islice(synthetic.generate_steady_batches(10**6, 1.1, 256), 20))
        constraints = profile_traffic(model, batches, global_batch_size=1024)
    stats = constraints["t"].cache_params.stats
    assert isinstance(stats, CacheStatistics) and 0 < stats.cacheability < 0.5
    constraints.save(tmp_path / "traffic.json")
    assert load_traffic(tmp_path / "traffic.json", global_batch_size=1024) == constraints
    assert pickle.loads(pickle.dumps(constraints)) == copy.deepcopy(constraints) == constraints
    constraints["t"].compute_kernels = ["fused_uvm_caching"]
    planner = EmbeddingShardingPlanner(Topology(2, "cuda"), batch_size=512, constraints=constraints)
    assert planner.plan(model, [EmbeddingBagCollectionSharder()]).plan["0"]["t"].cache_params.stats == stats


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda text: text[:200], "truncated"),
        (lambda text: json.dumps({**json.loads(text), "version": 3}), "has version 3"),
        (lambda text: '{"tables": []}', "other kind of file"),
        (lambda text: json.dumps(json.loads(text)).replace('"rows": 100', '"rows": -3'), r"tables.t.rows.*-3"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, damage, cause):
    path = tmp_path / "traffic.json"
    profile_traffic(create_collection(("t", 100, ["f"])), [create_one_hot_kjt([1, 2, 3])]).save(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(InvalidInputError, match=cause):
        load_traffic(path)


@pytest.mark.parametrize(
    "batches, cause",
    [
        ([], "no samples"),
        ([create_kjt(x=[[1]])], "It has: 'x'. The features are: 'a', 'b'"),
        ([create_kjt(a=[[1]])], "also reads 'b'"),
        ([create_kjt(a=[[1]], b=[[1]]), create_kjt(a=[[1]])], "Batch 2 lacks 'b'"),
        ([torch.ones(3)], "Batch 1 is a Tensor"),
        (
            [{"x": create_kjt(a=[[1]], b=[[1]]), "y": [create_kjt(b=[[2]])]}],
            r"'b' in both batch\['x'\] and batch\['y'\]\[0\]",
        ),
        ([{"labels": torch.ones(3)}], "Batch 1 is a dict"),
        (SimpleNamespace(sparse_features=create_kjt(a=[[1]], b=[[1]])), "rather than one batch"),
        (create_kjt(a=[[1]], b=[[1]]), "rather than one batch"),
    ],
)
def test_unusable_batches_are_refused(batches, cause):
    with pytest.raises(ValueError, match=cause):
        profile_traffic(create_collection(("t", 100, ["a", "b"])), batches)


@pytest.mark.parametrize(
    "policy, interval, tolerance",
    [(mc.LRU_EvictionPolicy, 1, 0.02), (mc.LRU_EvictionPolicy, 5, 0.04), (mc.LFU_EvictionPolicy, 1, 0.07)],
)
def test_zch_figures_follow_torchrecs_module(policy, interval, tolerance):
    size = 4000
    model, zch = create_zch_model(size, policy, interval)
    batches = [ids * 7919 - 2**40 for ids in islice(synthetic.generate_steady_batches(10**5, 1.0, 512), 160)]
    constraints = profile_traffic(model, map(create_one_hot_kjt, batches))
    cache = CacheSimulator([size], size / 4)
    hits = []
    for step, ids in enumerate(batches):
        features = {"f": JaggedTensor(torch.tensor(ids), lengths=torch.tensor([len(ids)]))}
        hits.append((zch.remap(features)["f"].values() != size - 1).float().mean())
        if step == 80:
            cache.reset_counters()
        cache.step([zch(features)["f"].values().numpy()])
    stats = constraints["t"].cache_params.stats
    assert stats.estimate_zch_hit_rate(size) == pytest.approx(np.mean(hits[80:]), abs=tolerance)
    assert stats.expected_miss_rate(0.25) == pytest.approx(cache.miss_rates[0], abs=tolerance)
    assert stats.expected_lookups == pytest.approx(cache.lookups[0] / 80, rel=2 * tolerance)


def test_new_ids_miss_until_the_next_eviction():
    size = 4000
    model, zch = create_zch_model(size, mc.LRU_EvictionPolicy, 10)
    batches = list(islice(generate_drifting_batches(10**5, 1.1, 512), 160))
    hits = []
    stats = profile_traffic(model, map(create_one_hot_kjt, batches))["t"].cache_params.stats
    for ids in batches:
        features = {"f": JaggedTensor(torch.tensor(ids), lengths=torch.tensor([len(ids)]))}
        hits.append((zch(features)["f"].values() != size - 1).float().mean())
    assert stats.estimate_zch_hit_rate(size) == pytest.approx(np.mean(hits[80:]), abs=0.06)
    assert stats.traffic.get_max_zch_hit_rate(size) > np.mean(hits[80:]) + 0.2


def test_suggested_zch_size_holds_the_ids_that_the_hash_function_leaves():
    model, _ = create_zch_model(100, mc.LFU_EvictionPolicy, 1, input_hash_size=3000, input_hash_func=torch.remainder)
    batches = np.random.default_rng(0).integers(2**60, size=(60, 1000))
    assert (
        3000 <= profile_traffic(model, map(create_one_hot_kjt, batches)).profile.tables["t"].suggest_zch_size() <= 3500
    )


@pytest.mark.parametrize("seed", range(12))
def test_any_small_sample_gives_a_sound_curve(seed):
    random = np.random.default_rng(seed)
    rows = int(random.choice([1, 2, 33, 1000, 2**40]))
    samples = int(random.choice([1, 5, 200]))
    model = (
        create_zch_model(min(rows + 1, 500), mc.LFU_EvictionPolicy, 2)[0]
        if seed % 2
        else create_collection(("t", rows, ["f"]))
    )
    ids = [[random.integers(rows, size=random.integers(3) + 1).tolist() for _ in range(samples)] for _ in range(3)]
    constraints = profile_traffic(model, [create_kjt(f=batch_ids) for batch_ids in ids])
    for size in (1, samples, 10**7):
        stats = constraints["t"].cache_params.stats.at_batch_size(size)
        rates = stats.get_miss_range(np.linspace(0, 1, 50)).upper
        assert rates[0] == pytest.approx(1) and np.all(np.diff(rates) < 0.02) and rates.min() == 0
        assert 0 < stats.expected_lookups <= min(3 * size, stats.traffic.rows)
    assert "nan" not in str(constraints)


def test_features_with_batch_sizes_of_their_own_count_per_sample():
    ragged = KeyedJaggedTensor(
        ["a", "b"], torch.arange(10), lengths=torch.tensor([1, 1, 1, 1, 3, 3]), stride_per_key_per_rank=[[4], [2]]
    )
    constraint = profile_traffic(create_collection(("t", 100, ["a", "b"])), [ragged])["t"]
    assert constraint.pooling_factors == [1, 1.5]
    assert constraint.cache_params.stats.expected_lookups == pytest.approx(10)
