"""ZCH collections on two ranks. One launch runs every `check_`; those of TorchRec's faults show the fault too."""

from functools import partial
from itertools import pairwise, product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import column_wise, row_wise, table_wise
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.modules import mc_modules
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

from shardwright.planner.report import Report
from shardwright.sharders import LiveStatistics, default_sharders
from shardwright.sharders.zch.routing import compute_even_boundaries, find_owner_ranks
from support.models import (
    CPU,
    DIM,
    by_key,
    look_up,
    one_id_each,
    plan_for,
    random_batch,
    shard,
    stock_sharders,
    tbes,
    train,
    zch,
)
from support.ranks import run_ranks
from tests.sharders.zch.collections_helpers import (
    ID_TRANSFORMS,
    INITIAL_WEIGHT,
    MIXED,
    SGD,
    Batch,
    concatenate_batches,
    get_slot_modules,
    init_constant,
    prefetch_batch,
)

ROW_WISE = {"a": row_wise()}


def count_occupied(model):
    return int((get_slot_modules(model)["a"]._mch_sorted_raw_ids != 2**63 - 1).sum())


def check_training_equals_the_unsharded_model():
    sizes, features = dict.fromkeys(MIXED, 400), {"a": ["a", "a2"], "d": ["d2", "d"]}
    keys = ["unused", "d", "c", "a2", "b", "a", "d2"]
    kinds = [{}, {"weighted": True}, {"pooling": PoolingType.MEAN}, {"sequence": True}]
    for kind, mch in product(kinds, [{}, {"input_hash_func": lambda ids, size: ids % size, "input_hash_size": 31}]):
        build = partial(zch, sizes, features=features, init_fn=init_constant, mch=mch, **kind)
        model, reference = shard(build(), MIXED, default_sharders(SGD)), build(device=CPU)
        for module in reference._managed_collision_collection._managed_collision_modules.values():
            module._init_history_buffers(one_id_each(a=range(100)).to_dict())  # Or its first batch would size it.
        optimizer = torch.optim.SGD(
            reference.parameters(), lr=SGD["learning_rate"] / 2
        )  # Ranks' gradients are averaged.
        for step in range(4):
            batches = [random_batch(keys, 60, 2 * step + rank, weighted="weighted" in kind) for rank in range(2)]
            local = batches[dist.get_rank()]
            optimizer.zero_grad()
            train(reference.train(), concatenate_batches(batches))
            optimizer.step()
            train(model.train(), local)
            torch.testing.assert_close(
                by_key(model.eval()(local)), by_key(reference.eval()(local)), atol=1e-4, rtol=1e-4
            )


def check_each_id_reaches_the_rank_that_a_load_would_send_it_to():
    model, ids = shard(zch({"a": 1001}), ROW_WISE, default_sharders()), ID_TRANSFORMS["hashed"](torch.arange(300))
    train(model, one_id_each(a=ids))
    is_local = find_owner_ranks(ids, compute_even_boundaries([500, 499], CPU)) == dist.get_rank()
    assert torch.equal(
        get_slot_modules(model)["a"]._mch_sorted_raw_ids[: count_occupied(model)], ids[is_local].sort().values
    )


def check_remapped_features_are_rows_of_the_whole_table():
    for sequence in (False, True):
        model = shard(zch(dict.fromkeys(MIXED, 50), sequence), MIXED, default_sharders(SGD))
        ids = dict.fromkeys(MIXED, torch.arange(20) + 10 * dist.get_rank())
        train(model, one_id_each(**ids))
        state = model.state_dict()
        for table, (embeddings, slots) in look_up(model, **ids).items():
            (key,) = (key for key in state if key.endswith(f".{table}.weight"))
            global_value = torch.zeros(50, DIM)
            for local in state[key].local_shards():
                global_value.narrow(0, local.metadata.shard_offsets[0], len(local.tensor)).copy_(local.tensor)
            dist.all_reduce(global_value)
            assert len(slots.unique()) == 20
            torch.testing.assert_close(embeddings, global_value[slots])


def check_small_ids_fill_both_ranks():
    counts = []
    for sharders in (default_sharders(), stock_sharders()):
        model = shard(zch({"a": 4000}), ROW_WISE, sharders)
        train(model, one_id_each(a=range(1000)))
        counts.append(count_occupied(model))
    assert 430 < counts[0] < 570
    assert counts[1] == (1000, 0)[dist.get_rank()]


def check_a_small_or_empty_first_batch_costs_nothing():
    ids = ID_TRANSFORMS["hashed"](torch.arange(300)).abs()
    for first, sequence in product((0, 8), (False, True)):
        totals = []
        for sharders in (default_sharders(), stock_sharders()):
            model = shard(zch({"a": 1000}, sequence), ROW_WISE, sharders)
            for batch in (ids[:first], ids, ids[:0]):
                train(model, one_id_each(a=batch))
            totals.append(count_occupied(model))
        totals = torch.tensor(totals)
        dist.all_reduce(totals)
        assert totals[0] == 300 and totals[1] < 30


def check_a_new_owner_gets_a_fresh_row_and_optimizer_state():
    def inspect_new_owner(sharders, optimizer):
        sparse = zch({"a": 5}, policy=mc_modules.LRU_EvictionPolicy, init_fn=init_constant)
        model = shard(sparse, ROW_WISE, sharders({"optimizer": optimizer}), single_rank_group)
        train(model, one_id_each(a=[1, 2, 3, 4]))
        embeddings = by_key(model(one_id_each(a=[5, 6, 7, 8])))["a"]
        return bool((embeddings == INITIAL_WEIGHT).all()), not tbes(model)[0].split_optimizer_states()[0][0].any()

    single_rank_group = dist.new_group([0])
    if dist.get_rank() == 0:
        for optimizer in (EmbOptimType.EXACT_ADAGRAD, EmbOptimType.EXACT_ROWWISE_ADAGRAD):
            assert inspect_new_owner(default_sharders, optimizer) == (True, True)
        assert inspect_new_owner(stock_sharders, EmbOptimType.EXACT_ADAGRAD) == (True, False)


def check_prefetch_sees_slots_and_changes_no_result():
    build = partial(zch, dict.fromkeys(MIXED, 12), policy=mc_modules.LRU_EvictionPolicy, init_fn=init_constant)
    params = {"optimizer": EmbOptimType.EXACT_ADAGRAD}
    batches = [random_batch(MIXED, 1000, 2 * step + dist.get_rank()) for step in range(6)]
    reference, prefetching = (shard(build(), MIXED, default_sharders(params)) for _ in range(2))
    sparse, lookup = prefetching.module.sparse, prefetching.module.sparse._embedding_module.lookup
    with mock.patch.object(lookup, "prefetch_rows") as spy:
        ready = prefetch_batch(sparse, batches[0])
        for batch, next_batch in pairwise(batches):  # The order of PrefetchTrainPipelineSparseDist.
            output = by_key(sparse.compute_and_output_dist(*ready))
            ready = prefetch_batch(sparse, next_batch)
            expected = by_key(reference(batch))
            torch.testing.assert_close(output, expected)
            for result in (output, expected):
                sum((values - 1).square().sum() for values in result.values()).backward()
    assert spy.call_count == 6
    shards = list(sparse._managed_collision_collection.shards.values())
    stack_offsets, row_counts = torch.tensor([(part.stack_offset, part.row_count) for part in shards]).T
    for received in (call.args[0] for call in spy.call_args_list):
        shard_rows = received.rows - stack_offsets[received.feature_indices]
        assert ((shard_rows >= 0) & (shard_rows < row_counts[received.feature_indices])).all()

    # A checkpoint taken now has the last batch's ids in it, so it must have their fresh rows too.
    prefetching.state_dict()
    reference(batches[-1])
    torch.testing.assert_close(
        *([tbe.split_embedding_weights() for tbe in tbes(model)] for model in (prefetching, reference))
    )

    stock = shard(zch({"a": 12}), ROW_WISE, stock_sharders()).module.sparse
    with mock.patch.object(stock._embedding_module._lookups[0], "prefetch") as spy:
        prefetch_batch(stock, batches[0])
    assert not spy.called


class Trainer(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        pooled, slots = self.sparse(batch.features)
        loss = (pooled.values() * self.scale - 1).square().sum()
        return loss, (loss.detach(), slots.values())


def check_the_sparse_dist_pipeline_changes_no_result():
    def build():
        sparse, sharders = zch(dict.fromkeys(MIXED, 12), interval=2, init_fn=init_constant), default_sharders(SGD)
        model = DistributedModelParallel(Trainer(sparse), None, CPU, plan_for(sparse, MIXED, sharders, 2), sharders)
        return model, torch.optim.SGD([model.module.scale], lr=0.001)

    batches = [Batch(random_batch(MIXED, 40, 2 * step + dist.get_rank())) for step in range(6)]
    (reference, optimizer), pipeline, remaining = build(), TrainPipelineSparseDist(*build(), CPU), iter(batches)
    for batch in batches:
        optimizer.zero_grad()
        loss, expected = reference(batch)
        loss.backward()
        optimizer.step()
        torch.testing.assert_close(pipeline.progress(remaining), expected)
    assert len(pipeline._pipelined_modules) == 1


def check_features_with_their_own_batch_sizes():
    sizes = {"a": 50, "b": 50}
    for sequence in (False, True):
        sparse = zch(sizes, sequence)
        sparse._return_remapped_features = False
        model = shard(sparse, {name: MIXED[name] for name in sizes}, default_sharders())

        def look_up_variable_batch(ids, inverse, sizes=sizes, model=model):
            strides, inverse = [[len(item)] for item in ids], (list(sizes), torch.tensor(inverse))
            ids = torch.tensor([id_ for item in ids for id_ in item])
            lengths = torch.ones_like(ids).int()
            batch = KeyedJaggedTensor(
                list(sizes), ids, None, lengths, stride_per_key_per_rank=strides, inverse_indices=inverse
            )
            return by_key(model(batch))

        output = look_up_variable_batch([[7, 8, 9], [7, 6]], [[0, 1, 2, 0], [1, 1, 0, 1]])
        assert len(output["a"].unique(dim=0)) == 3
        torch.testing.assert_close(output, look_up_variable_batch([[7, 8, 9, 7], [6, 6, 7, 6]], [[0, 1, 2, 3]] * 2))


def check_unknown_code_runs_and_keeps_the_fixes():
    class Policy(mc_modules.LFU_EvictionPolicy):
        calls = 0

        def update_metadata_and_generate_eviction_scores(self, *args):
            Policy.calls += 1
            return super().update_metadata_and_generate_eviction_scores(*args)

    class Module(mc_modules.MCHManagedCollisionModule):
        def preprocess(self, features):
            return {key: type(ids)(ids.values() // 2, lengths=ids.lengths()) for key, ids in features.items()}

    model = shard(zch({"a": 1000}, policy=Policy, module=Module), ROW_WISE, default_sharders())
    for count in (0, 600):
        train(model, one_id_each(a=range(count)))
    assert Policy.calls == 2
    assert 110 < count_occupied(model) < 190
    assert LiveStatistics(model, group=dist.group.WORLD).read()["a/occupied"] == 300


def check_hash_zch_finds_torchrecs_slots():
    def build():
        sparse = zch({"a": 64, "b": 64})
        modules = sparse._managed_collision_collection._managed_collision_modules
        modules["a"] = HashZchManagedCollisionModule(64, CPU, total_num_buckets=4)
        return sparse

    ids, slots = dict.fromkeys("ab", torch.arange(30) * 977), []
    for sharders, placement in [(stock_sharders, row_wise), (default_sharders, row_wise), (default_sharders, None)]:
        model = shard(build(), {"a": placement() if placement else table_wise(rank=1), "b": row_wise()}, sharders())
        model.load_state_dict(model.state_dict())
        slots.append(look_up(model, **ids)["a"][1])
    assert len(slots[0].unique()) > 15
    assert torch.equal(slots[0], slots[1]) and torch.equal(slots[0], slots[2])


def check_statistics_count_what_happened():
    sparse = zch({"a": 11, "b": 100}, policy=mc_modules.LRU_EvictionPolicy, interval=2)
    model = shard(sparse, {"a": table_wise(rank=1), "b": row_wise()}, default_sharders())
    global_value, local = LiveStatistics(model, group=dist.group.WORLD), LiveStatistics(model)
    for ids in (range(8), range(8)):
        train(model, one_id_each(a=ids, b=ids))
    first = global_value.read()
    assert [first[f"a/{name}"] for name in ("occupancy", "hit_rate", "admissions", "evictions")] == [0.8, 0.5, 8, 0]
    assert (first["b/occupied"], first["b/slots"]) == (8, 98)
    for ids in (range(4), range(8, 13)):
        train(model, one_id_each(a=ids, b=ids))
    second = global_value.read()
    assert [second[f"a/{name}"] for name in ("occupancy", "hit_rate", "admissions", "evictions")] == [1, 1, 5, 3]
    assert {type(value) for value in second.values()} == {int, float}
    assert ("a/occupancy" in local.read()) == (dist.get_rank() == 1)


def check_cache_counters_stand_beside_the_prediction():
    model = shard(zch({"a": 10}), ROW_WISE, default_sharders())
    (tbe,) = tbes(model)  # No CPU TBE has a cache, so this one is dressed as FBGEMM's CUDA build leaves it.
    tbe.lxu_cache_weights = torch.zeros(32, DIM)
    tbe.embedding_specs = [(5, DIM, 2, 1)]
    statistics = LiveStatistics(model, Report({"cached_tables": [{"name": "a", "hit_rate": 0.7}]}), dist.group.WORLD)
    tbe.uvm_cache_stats += torch.tensor([1, 500, 100, 25, 2, 3])
    metrics = statistics.read()
    assert (metrics["a/cache_hit_rate"], metrics["a/predicted_cache_hit_rate"]) == (0.75, 0.7)
    assert (metrics["a/cache_misses"], metrics["a/cache_bypasses"]) == (50, 6)


def check_counting_changes_no_lookup():
    # FBGEMM's own forward and prefetch run. Stand-ins for its CUDA operators count, and show what the lookup is told.
    def populate(*args):
        gather, counts = args[12:14]
        if gather:
            counts += torch.tensor([1, 5, 4, 1, 0, 0], dtype=torch.int32)

    model = shard(zch({"a": 10}), ROW_WISE, default_sharders())
    (tbe,), ids, offsets = tbes(model), torch.arange(2), torch.arange(3)
    tbe.lxu_cache_weights, tbe.embedding_specs = torch.zeros(32, DIM), [(5, DIM, 2, 1)]
    with (
        mock.patch.object(torch.ops.fbgemm, "linearize_cache_indices", return_value=ids),
        mock.patch.object(torch.ops.fbgemm, "lru_cache_populate", populate),
        mock.patch.object(torch.ops.fbgemm, "lxu_cache_lookup"),
        mock.patch("torch.cuda.current_stream"),
        mock.patch("fbgemm_gpu.split_embedding_codegen_lookup_invokers.lookup_sgd.invoke") as lookup,
    ):
        tbe.prefetch(ids, offsets)
        readers = [LiveStatistics(model), LiveStatistics(model)]  # Between a batch's prefetch and its lookup.
        tbe.prefetch(ids, offsets)
        for _ in range(3):  # The last fills the cache itself.
            tbe.forward(ids, offsets)
    assert [call.args[0].uvm_cache_stats for call in lookup.call_args_list] == [None] * 3
    assert [reader.read()["a/cache_rows"] for reader in readers] == [8, 8]


def check_an_unsupported_plan_is_refused_by_name():
    with pytest.raises(ValueError, match="'a' is planned column_wise"):
        shard(zch({"a": 10}), {"a": column_wise(ranks=[0, 1])}, default_sharders())


CHECKS = [name for name in list(globals()) if name.startswith("check_")]


def run_checks():
    for name in CHECKS:
        globals()[name]()
    return CHECKS


def test_zch_collections_on_two_ranks():
    assert run_ranks(run_checks) == [CHECKS, CHECKS]


@pytest.mark.parametrize("shape", ID_TRANSFORMS)
@pytest.mark.parametrize("world_size", [2, 3, 64])
def test_ids_of_any_shape_spread_evenly(shape, world_size):
    counts = torch.bincount(
        find_owner_ranks(ID_TRANSFORMS[shape](torch.arange(2**17)), compute_even_boundaries([1] * world_size, CPU)),
        minlength=world_size,
    )
    mean = 2**17 / world_size
    assert (counts - mean).abs().max() < 4.5 * mean**0.5
