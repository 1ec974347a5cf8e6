"""ZCH tables under row exchange. Row-wise sharding, which sends every lookup, is the reference."""

import random
from functools import partial
from itertools import pairwise, product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor, PoolingType
from torchrec.distributed.sharding_plan import row_wise, table_wise
from torchrec.distributed.types import ShardedTensor
from torchrec.modules import mc_modules
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

from shardwright.sharders import LiveStatistics, default_sharders
from support.models import CPU, META, ROW_EXCHANGE, by_key, look_up, one_id_each, random_batch, shard, train, zch
from support.ranks import run_ranks
from tests.sharders.zch.collections_helpers import ID_TRANSFORMS, prefetch_batch
from tests.sharders.zch.planned_helpers import POLICIES, OwnPolicy

SIZES = {"a": 13, "b": 4, "c": 60, "d": 25, "e": 9}  # On three ranks "b" has shards of 2, 2 and 0 rows.
FEATURES, KEYS = {"a": ["a", "shared"], "c": ["shared", "c"]}, ["e", "c", "unused", "shared", "b", "d", "a"]
OPTIMIZERS = [EmbOptimType.EXACT_SGD, EmbOptimType.EXACT_ADAGRAD, EmbOptimType.EXACT_ROWWISE_ADAGRAD]
LRU = mc_modules.LRU_EvictionPolicy
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def build_model_pair(seed, optimizer, remapped=True, **options):
    """A model with exchanged tables, and one that has those row-wise."""
    rng, models = random.Random(seed), []
    other_placements = {
        name: rng.choice([row_wise(), table_wise(rank=0)]) for name in rng.sample(list(SIZES), seed % 3)
    }
    for placement in (ROW_EXCHANGE, row_wise()):
        torch.manual_seed(seed)
        sparse = zch(SIZES, **options)
        sparse._return_remapped_features = remapped
        if seed % 2 and not options.get("sequence"):  # Two widths make two stacks.
            slots = sparse._managed_collision_collection
            for config in slots.embedding_configs()[1::2]:
                config.embedding_dim += 4
            bags = EmbeddingBagCollection(slots.embedding_configs(), "weighted" in options, META)
            sparse = type(sparse)(bags, slots, return_remapped_features=remapped)
        params = {"optimizer": optimizer, "learning_rate": 0.02, "eps": 0.1}
        models.append(shard(sparse, dict.fromkeys(SIZES, placement) | other_placements, default_sharders(params)))
    return models


def get_local_state(model):
    """{key: {first row: tensor}} of this rank, for weights, slots, scores and optimizer state."""
    optimizer = model.fused_optimizer.state_dict()["state"]
    state = model.state_dict() | {
        (key, name): item for key, states in optimizer.items() for name, item in states.items()
    }
    return {
        key: {part.metadata.shard_offsets[0]: part.tensor for part in value.local_shards() if len(part.tensor)}
        if isinstance(value, ShardedTensor)
        else value
        for key, value in state.items()
    }


def run_backward(output):
    sum((values - 1).square().sum() for values in output.values()).backward()


def check_everything_equals_row_wise_sharding():
    kinds, evictions = [{}, {"weighted": True}, {"pooling": PoolingType.MEAN}, {"sequence": True}], 0
    for seed, (kind, policy, interval) in enumerate(product(kinds, POLICIES, (1, 3))):
        rng = random.Random(seed)
        random_filter = partial(mc_modules.probabilistic_threshold_filter, per_id_probability=0.4)
        threshold = rng.choice([None, None, mc_modules.average_threshold_filter, random_filter])
        mch = rng.choice([{}, {}, {"input_hash_func": lambda ids, size: ids % size, "input_hash_size": 31}])
        policy, transform = (
            partial(policy, threshold_filtering_func=threshold),
            rng.choice(list(ID_TRANSFORMS.values())),
        )
        options = {"policy": policy, "interval": interval, "mch": mch, "features": FEATURES, **kind}
        models = build_model_pair(seed, rng.choice(OPTIMIZERS), **options)
        readers = [LiveStatistics(model) for model in models]
        for step in range(7):
            results, samples = [], (step + 4 * dist.get_rank()) % 7 * 3
            for model in models:
                raw_batch = random_batch(KEYS, 100, 10 * step + dist.get_rank(), samples, "weighted" in kind)
                ids, weights = transform(raw_batch.values() ** 3 // 10**4 + step), raw_batch.weights_or_none()
                weights = None if weights is None else weights.requires_grad_()
                output, slots = model.train(step != 4)(KeyedJaggedTensor(KEYS, ids, weights, raw_batch.lengths()))
                run_backward(output := by_key(output))
                results.append((output, slots.values(), slots.lengths(), None if weights is None else weights.grad))
            assert_close(*results)
        assert_close(*map(get_local_state, models))
        actual, expected = (reader.read() for reader in readers)
        assert actual == expected
        evictions += actual.get("a/evictions", 0) + actual.get("d/evictions", 0)
    assert evictions > 20


def check_a_bag_that_samples_share_is_counted_as_row_wise_counts_it():
    for seed, (optimizer, sequence) in enumerate(product(OPTIMIZERS, (False, True))):
        models = build_model_pair(seed, optimizer, remapped=False, sequence=sequence, features=FEATURES)
        for step in range(3):
            generator, bags = torch.Generator().manual_seed(10 * step + dist.get_rank()), [3, 1, 2, 5, 2, 4, 3]
            lengths = torch.randint(4, (sum(bags),), generator=generator)
            ids = torch.randint(20, (int(lengths.sum()),), generator=generator)
            inverse = KEYS, torch.stack([torch.randint(count, (5,), generator=generator) for count in bags])
            variable = {"stride_per_key_per_rank": [[count] for count in bags], "inverse_indices": inverse}
            outputs = [by_key(model(KeyedJaggedTensor(KEYS, ids, None, lengths, **variable))) for model in models]
            assert_close(*outputs)
            for output in outputs:
                run_backward(output)
        assert_close(*map(get_local_state, models))


def check_prefetch_changes_no_result():
    for seed in range(3):
        prefetching, reference = build_model_pair(seed, EmbOptimType.EXACT_ADAGRAD, policy=LRU)
        batches = [random_batch(SIZES, 1000, 10 * step + dist.get_rank()) for step in range(5)]
        ready = prefetch_batch(prefetching.module.sparse, batches[0])
        for batch, next_batch in pairwise(batches):
            output = by_key(prefetching.module.sparse.compute_and_output_dist(*ready))
            ready = prefetch_batch(prefetching.module.sparse, next_batch)
            assert_close(output, expected := by_key(reference(batch)))
            run_backward(output)
            run_backward(expected)
        by_key(reference(batches[-1]))  # Its ids are in the other model's tables already.
        assert_close(get_local_state(prefetching), get_local_state(reference))


def check_checkpoints_pass_between_layouts_and_world_sizes(directory):
    groups = {world_size: dist.new_group(list(range(world_size))) for world_size in (1, 2, 3)}
    params, ids = {"optimizer": EmbOptimType.EXACT_ADAGRAD}, ID_TRANSFORMS["hashed"](torch.arange(90))

    def build_model(world_size, placement):
        torch.manual_seed(0)
        model = shard(
            zch(SIZES, policy=LRU), dict.fromkeys(SIZES, placement), default_sharders(params), groups[world_size]
        )
        by_key(model.eval()(one_id_each(**dict.fromkeys(SIZES, ids))))  # So that a load must replace its routing.
        return model.train(), {"model": model, "optimizer": model.fused_optimizer}

    sources = [(3, ROW_EXCHANGE), (2, ROW_EXCHANGE), (2, row_wise()), (1, table_wise(rank=0))]
    for source_index, (saved_on, placement) in enumerate(sources):
        path, trained = Path(directory, str(source_index)), [None]
        if dist.get_rank() < saved_on:
            model, parts = build_model(saved_on, placement)
            for step in range(3):
                train(model, one_id_each(**dict.fromkeys(SIZES, ids[10 * step + dist.get_rank() :])))
            dcp.save(parts, checkpoint_id=path, process_group=groups[saved_on])
            trained = [look_up(model, **dict.fromkeys(SIZES, ids))]
        dist.broadcast_object_list(trained, 0)
        for world_size in (world_size for world_size in groups if dist.get_rank() < world_size):
            models = []
            for target in (ROW_EXCHANGE, row_wise()):
                model, parts = build_model(world_size, target)
                dcp.load(parts, checkpoint_id=path, process_group=groups[world_size])
                lookups = look_up(model, **dict.fromkeys(SIZES, ids))
                is_equal = (lookups["c"][0] == trained[0]["c"][0]).all(1)
                assert is_equal.sum() >= SIZES["c"] - max(world_size, saved_on)  # Each shard has one row for misses.
                train(model, one_id_each(**dict.fromkeys(SIZES, ids[dist.get_rank() :: 4] + 1)))
                models.append((lookups, get_local_state(model)))
            assert_close(*models)
        dist.barrier()


def check_a_module_that_runs_its_own_code_is_refused():
    hashing = zch({"a": 60})
    hashing._managed_collision_collection._managed_collision_modules["a"] = HashZchManagedCollisionModule(60, CPU, 6)
    for sparse in (zch({"a": 60}, policy=OwnPolicy), hashing):
        with pytest.raises(ValueError, match=r"'a' is planned row_exchange, but its \w+ runs its own code"):
            shard(sparse, {"a": ROW_EXCHANGE}, default_sharders())


def run_check(name, *args):
    globals()[name](*args)
    return name


@pytest.mark.parametrize("name", [name for name in list(globals()) if name.startswith("check_")])
def test_on_three_ranks(name, tmp_path):
    args = [tmp_path] if "checkpoints" in name else []
    assert run_ranks(run_check, name, *args, world=3) == [name] * 3
