"""What a ZCH table learns: late gradients, fresh rows, frozen tables, and the ways to run a step."""

import gc
from functools import partial
from itertools import permutations, product

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import row_wise, table_wise
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

from shardwright.sharders import default_sharders
from support.models import (
    CPU,
    DIM,
    ROW_EXCHANGE,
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
    INITIAL_WEIGHT,
    MIXED,
    SGD,
    Batch,
    concatenate_batches,
    get_slot_modules,
    init_constant,
)

LRU = mc_modules.LRU_EvictionPolicy
ALL_THREE = MIXED | {"a": ROW_EXCHANGE, "d": ROW_EXCHANGE}
LAYOUTS = [*(dict.fromkeys(MIXED, item) for item in (row_wise(), table_wise(rank=1), ROW_EXCHANGE)), MIXED, ALL_THREE]


def compute_loss(output):
    return sum((values - 1).square().sum() for values in output.values())


def gather_rows_by_id(model, table):
    """{id: row} over all ranks."""
    module, gathered = get_slot_modules(model)[table], [None, None]
    dist.all_gather_object(
        gathered, dict(zip(module._mch_sorted_raw_ids.tolist(), module._mch_remapped_ids_mapping.tolist()))
    )
    return {id_: row for ids in gathered for id_, row in ids.items() if id_ != 2**63 - 1}


def read_local_rows(model, table):
    """{id: [weights, optimizer state]} of this rank's rows."""
    zch_shard = model.module.sparse._managed_collision_collection.shards[table]
    rows = {id_: row - zch_shard.first_row for id_, row in gather_rows_by_id(model, table).items()}
    local = {id_: row for id_, row in rows.items() if 0 <= row < zch_shard.row_count}
    return {id_: [tensor[row] for tensor in zch_shard.get_row_tensors()] for id_, row in local.items()}


def check_late_gradients_reach_only_the_ids_that_earned_them():
    # The reference is torch's Adagrad on one parameter for each stay of an id in the table.
    kinds = [{}, {"weighted": True}, {"sequence": True}]
    orders = [*permutations(range(3)), "together", "twice"]
    params = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.1, "eps": 1e-3}
    layout = {"a": table_wise(rank=1), "b": row_wise(), "c": row_wise(), "d": ROW_EXCHANGE, "e": ROW_EXCHANGE}
    keys, features, evicted = ["a", "b", "b2", "c", "d", "e", "e2"], {"b": ["b", "b2"], "e": ["e", "e2"]}, 0
    for seed, (kind, order) in enumerate(product(kinds, orders)):
        sparse = zch(dict.fromkeys(layout, 12), policy=LRU, init_fn=init_constant, features=features, **kind)
        model, parameters, losses, steps = shard(sparse, layout, default_sharders(params)), {}, [], []
        for step in range(3):
            batches = [random_batch(keys, 25, 9 * seed + 2 * step + rank, 3, "weighted" in kind) for rank in range(2)]
            losses.append(sum(values.sum() for values in by_key(model(batches[dist.get_rank()])).values()))
            admitted_ids = [(table, id_) for table in layout for id_ in gather_rows_by_id(model, table)]
            evicted += len(parameters.keys() - admitted_ids)
            parameters = {
                owner: parameters.get(owner, torch.full((DIM,), INITIAL_WEIGHT, requires_grad=True))
                for owner in admitted_ids
            }
            gradients = {}
            for key, ids in concatenate_batches(batches).to_dict().items():
                weights = ids.weights() if "weighted" in kind else torch.ones(len(ids.values()))
                for id_, weight in zip(ids.values().tolist(), weights):
                    if (row := parameters.get((key[0], id_))) is not None:
                        gradients[row] = gradients.get(row, 0) + weight / 2  # Ranks' gradients are averaged.
            steps.append(gradients)
        if order == "together":
            sum(losses).backward()
            order = (2, 1, 0)
        else:
            order = (0, 2, 0, 1) if order == "twice" else order
            for index, step in enumerate(order):
                losses[step].backward(retain_graph=step in order[index + 1 :])
        optimizer = torch.optim.Adagrad(parameters.values(), lr=0.1, eps=1e-3)
        for step in order:
            for row in parameters.values():
                row.grad = torch.full((DIM,), float(steps[step].get(row, 0)))
            optimizer.step()
        for table in layout:
            for id_, actual in read_local_rows(model, table).items():
                row = parameters[table, id_]
                torch.testing.assert_close(actual, [row.detach(), optimizer.state[row]["sum"]], atol=1e-5, rtol=1e-4)
    assert evicted > 100


def check_late_gradients_of_features_with_their_own_batch_sizes():
    def create_batch(first):
        ids = torch.tensor([0, 1, 2, 3, 0, 1]) + first
        inverse = ["a", "b"], torch.tensor([[0, 1, 2, 3], [0, 1, 0, 1]])
        lengths = torch.ones(6).int()
        return KeyedJaggedTensor(
            ["a", "b"], ids, None, lengths, stride_per_key_per_rank=[[4], [2]], inverse_indices=inverse
        )

    sparse = zch({"a": 5, "b": 3}, policy=LRU, init_fn=init_constant)
    sparse._return_remapped_features = False
    model = shard(sparse, dict.fromkeys("ab", table_wise(rank=1)), default_sharders(SGD))
    early = compute_loss(by_key(model(create_batch(0))))
    model(create_batch(10))[0].wait()
    early.backward()
    assert all((values == INITIAL_WEIGHT).all() for values in by_key(model.eval()(create_batch(10))).values())


def get_backward_tracker(model):
    (tracker,) = model.module.sparse._managed_collision_collection.remapper.resetter.trackers.values()
    return tracker


def check_a_lookup_is_forgotten_with_its_graph_or_its_backward_pass():
    model = shard(zch({"a": 8}, policy=LRU), {"a": row_wise()}, default_sharders())
    tracker, finished = get_backward_tracker(model), []
    for step in range(4):
        finished.append(compute_loss(by_key(model(one_id_each(a=range(20 * step, 20 * step + 20))))))
        finished[-1].backward()
        assert not tracker.pending
    by_key(model(one_id_each(a=range(100, 120))))
    gc.collect()  # TorchRec's collectives leave reference cycles.
    assert not tracker.pending


def check_a_graph_that_is_held_stays_small_and_trains_no_new_owner():
    model = shard(zch({"a": 8}, policy=LRU, init_fn=init_constant), {"a": row_wise()}, default_sharders())
    admitted_ids = compute_loss(by_key(model(one_id_each(a=range(20)))))
    (lookup,) = get_backward_tracker(model).pending
    with torch.no_grad():
        for step in range(1, 52):
            by_key(model(one_id_each(a=range(20 * step, 20 * step + 20))))
    assert sum(len(rows) for rows in lookup.evicted_rows) < 60
    admitted_ids.backward()
    assert (tbes(model)[0].split_embedding_weights()[0][:-1] == INITIAL_WEIGHT).all()


def draw_new_rows(seed, layout, **config):
    torch.manual_seed(seed)
    model = shard(zch(dict.fromkeys(layout, 40), policy=LRU, **config), layout, default_sharders())
    before, row_blocks = torch.get_rng_state(), []
    for step in range(2):
        with torch.no_grad():
            by_key(model(one_id_each(**dict.fromkeys(layout, range(200 * step, 200 * step + 200)))))
        shards = model.module.sparse._managed_collision_collection.shards.values()
        row_blocks += [part.get_row_tensors()[0][:-1].clone() for part in shards if part.row_count]
    assert torch.equal(torch.get_rng_state(), before)
    ranks = [None, None]
    dist.all_gather_object(ranks, row_blocks)
    return torch.cat([rows for rank in ranks for rows in rank])


def check_fresh_rows_are_all_different_and_follow_the_seed_alone():
    for layout, config in product(LAYOUTS, [{}, {"init_fn": nn.init.normal_}]):
        rows = draw_new_rows(0, layout, **config)
        assert len(rows.unique(dim=0)) == len(rows)
        assert torch.equal(rows, draw_new_rows(0, layout, **config))
        assert (rows != draw_new_rows(1, layout, **config)).all()


def check_fresh_rows_follow_the_first_ranks_seed_on_any_rank():
    rows = [draw_new_rows(dist.get_rank(), {"a": table_wise(rank=rank)}) for rank in range(2)]
    assert torch.equal(*rows)


def check_fresh_rows_are_distributed_as_the_unsharded_tables():
    torch.manual_seed(0)
    inits = [nn.init.xavier_uniform_, nn.init.xavier_normal_, partial(nn.init.kaiming_normal_, mode="fan_out")]
    for init, placement in product([*inits, nn.init.kaiming_uniform_], (row_wise(), table_wise(rank=0))):
        model = shard(zch({"a": 20_000}, init_fn=init), {"a": placement}, default_sharders())
        fresh = by_key(model(one_id_each(a=range(300))))["a"]
        assert fresh.std().item() == pytest.approx(init(torch.empty(20_000, DIM)).std().item(), rel=0.07)


def check_collections_with_the_same_table_names_get_different_rows():
    parts, sharders = nn.ModuleDict({name: zch({"a": 20}) for name in ("first", "second")}), default_sharders()
    plans = {name: plan_for(part, {"a": row_wise()}, sharders, 2).plan["sparse"] for name, part in parts.items()}
    model = DistributedModelParallel(parts, None, CPU, ShardingPlan(plans), sharders)
    for training in (False, True):  # The initial rows, then fresh ones.
        first, second = (by_key(part.train(training)(one_id_each(a=range(8))))["a"] for part in model.module.values())
        assert (first != second).all()


def check_random_admission_leaves_the_users_generator_alone():
    random_filter = partial(mc_modules.probabilistic_threshold_filter, per_id_probability=0.3)
    torch.manual_seed(0)
    policy = partial(LRU, threshold_filtering_func=random_filter)
    model, ids = shard(zch({"a": 500}, policy=policy), {"a": table_wise(rank=1)}, default_sharders()), range(100)
    before, counts = torch.get_rng_state(), []
    for _ in range(2):
        train(model, one_id_each(a=ids))
        counts.append(len(gather_rows_by_id(model, "a")))
    assert torch.equal(torch.get_rng_state(), before)
    assert 25 < counts[0] < counts[1] - 8


def check_a_frozen_table_keeps_its_ids_and_rows():
    for layout, sequence in product(LAYOUTS, (False, True)):
        build = partial(zch, dict.fromkeys(layout, 12), sequence, policy=LRU)
        trained, sparse = shard(build(), layout, default_sharders(SGD)), build()
        old = dict.fromkeys(layout, range(5))
        train(trained, one_id_each(**old))
        for name, weight in sparse.named_parameters():
            weight.requires_grad = name.split(".")[-2] not in "ab"
        model = shard(sparse, layout, default_sharders(SGD))
        model.load_state_dict(trained.state_dict())
        for step in range(1, 4):  # Some ids are the old ones, which must not train.
            ids = dict.fromkeys(layout, range(30 * step, 30 * step + 30)) | {"a": [*range(5), *range(30, 55)]}
            train(model.train(), one_id_each(**ids))
        expected, actual = look_up(trained, **old), look_up(model, **old)
        for table in "ab":
            torch.testing.assert_close(actual[table], expected[table])
            assert int(get_slot_modules(model)[table]._current_iter_tensor) == 1
        assert min(gather_rows_by_id(model, "c")) >= 90


class Trainer(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse, self.keys = sparse, list(sparse._managed_collision_collection._table_to_features)
        self.pooled = hasattr(sparse, "_embedding_bag_collection")
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        output, slots = self.sparse(batch.features)
        loss = self.scale * compute_loss(
            {key: output[key] if self.pooled else output[key].values() for key in self.keys}
        )
        return loss, (loss.detach(), slots.values(), slots.lengths(), slots.weights_or_none())


def check_a_pipeline_may_free_what_it_has_sent():
    def build(layout, kind):
        sparse, sharders = zch(dict.fromkeys(layout, 12), init_fn=init_constant, **kind), default_sharders(SGD)
        model = DistributedModelParallel(Trainer(sparse), None, CPU, plan_for(sparse, layout, sharders, 2), sharders)
        return model, torch.optim.SGD([model.module.scale], lr=0)

    def generate_batches(layout, kind):
        for step in range(4):
            ids = random_batch(layout, 40, 2 * step + dist.get_rank(), weighted="weighted" in kind)
            lengths = ids.lengths().to(torch.int64 if step % 2 else torch.int32)
            yield Batch(KeyedJaggedTensor(ids.keys(), ids.values(), ids.weights_or_none(), lengths))

    kinds = [{}, {"weighted": True}, {"pooling": PoolingType.MEAN}, {"sequence": True}]
    for case in product([*LAYOUTS, {"a": table_wise(rank=0)}], kinds):
        pipeline = TrainPipelineSparseDist(*build(*case), CPU, clear_data_dist_inputs=True)
        (reference, _), remaining = build(*case), generate_batches(*case)
        for batch in generate_batches(*case):
            loss, expected = reference(batch)
            loss.backward()
            torch.testing.assert_close(pipeline.progress(remaining), expected)


def check_remapped_features_come_in_the_unsharded_order():
    features, keys = {"a": ["a2", "a"], "d": ["d", "d2"]}, ["d", "c", "a2", "b", "a", "d2"]
    for kind, layout in product([{"weighted": True}, {"sequence": True}], [MIXED, ALL_THREE]):
        build = partial(zch, dict.fromkeys(MIXED, 400), features=features, **kind)
        batch = random_batch(keys, 60, dist.get_rank(), weighted="weighted" in kind)
        model = shard(build(), layout, default_sharders())
        actual, expected = model(batch)[1].wait(), build(device=CPU)(batch)[1]
        assert actual.keys() == expected.keys()
        torch.testing.assert_close(*((item.lengths(), item.weights_or_none()) for item in (actual, expected)))
        for key in keys:
            rows = gather_rows_by_id(model, key[0])
            assert actual[key].values().tolist() == [rows[id_] for id_ in batch[key].values().tolist()]


def build_hash_zch(layout, sharders=default_sharders, remapped=False, no_bag=False, **kind):
    """Table "a" is a HashZch that holds even ids below 40 and finds no other. Row r is filled with r + 1."""
    sparse = zch({"a": 256, "b": 256}, **kind)
    sparse._return_remapped_features = remapped
    build = partial(HashZchManagedCollisionModule, 256, CPU, 4, disable_fallback=True, no_bag=no_bag)
    sparse._managed_collision_collection._managed_collision_modules["a"] = build()
    unsharded, ids = build(), torch.arange(0, 40, 2)
    mapped, sizes, offsets = unsharded.input_mapper(values=ids, output_offset=None)
    # FBGEMM inserts ids only on a GPU. Here each takes the slot at which its search starts, if that is free.
    starts, _ = torch.ops.fbgemm.zero_collision_hash(
        mapped, unsharded._hash_zch_identities.data, 128, True, readonly=True, local_sizes=sizes, offsets=offsets
    )
    indices_by_slot = dict(zip(starts.tolist(), range(len(ids))))
    slots, ids = torch.tensor(list(indices_by_slot)), ids[list(indices_by_slot.values())]
    unsharded._hash_zch_identities.data[slots, 0] = mapped[list(indices_by_slot.values())]
    model = shard(sparse, layout, sharders())
    for key, value in model.state_dict().items():
        if key.endswith((".weight", "_hash_zch_identities")):
            source = (
                torch.arange(1.0, 257)[:, None] * (".a." in key) if "weight" in key else unsharded._hash_zch_identities
            )
            for local in value.local_shards():
                local.tensor.data.copy_(source.narrow(0, local.metadata.shard_offsets[0], len(local.tensor)))
    return model.eval(), dict(zip(ids.tolist(), slots.tolist()))


@torch.no_grad()
def check_hash_zch_without_fallback_leaves_out_unknown_ids():
    rows, unsharded = dict.fromkeys("ab", row_wise()), dict.fromkeys("ab", table_wise(rank=1))
    for kind in [{}, {"weighted": True}, {"pooling": PoolingType.MEAN}, {"sequence": True}]:
        batch = random_batch("ab", 40, dist.get_rank(), samples=20, weighted="weighted" in kind)
        for layout, no_bag in product((rows, unsharded), (False, True)):
            if no_bag and "sequence" in kind:
                continue
            model, slots = build_hash_zch(layout, remapped=True, no_bag=no_bag, **kind)
            output, ids = model(batch), batch["a"]
            gathered = torch.tensor([slots.get(id_, -1) for id_ in ids.values().tolist()])
            expected = (gathered + 1.0) * (ids.weights() if "weighted" in kind else 1)
            if "sequence" not in kind:
                expected = torch.stack([bag.sum() for bag in expected.split(ids.lengths().tolist())])
            if "pooling" in kind:
                expected /= ids.lengths().clamp(min=1)
            torch.testing.assert_close(by_key(output)["a"], expected[:, None].expand(-1, DIM))
            assert torch.equal(output[1].wait()["a"].values(), gathered)
        if kind.keys() <= {"pooling"}:  # TorchRec's sharder drops weights, and fails on sequences with misses.
            torch.testing.assert_close(
                by_key(build_hash_zch(rows, stock_sharders, **kind)[0](batch))["a"][:, 0], expected
            )


@torch.no_grad()
def check_hash_zch_means_of_features_with_their_own_batch_sizes():
    model, slots = build_hash_zch(dict.fromkeys("ab", table_wise(rank=1)), pooling=PoolingType.MEAN)
    bags = [[[2, 3], [4]], [[5, 6, 7], [8, 10]]][dist.get_rank()]
    ids, lengths = torch.tensor([*bags[0], *bags[1], 1]), torch.tensor([*map(len, bags), 1])
    inverse = ["a", "b"], torch.tensor([[0, 1, 0], [0, 0, 0]])
    batch = KeyedJaggedTensor(
        ["a", "b"], ids, None, lengths, stride_per_key_per_rank=[[2], [1]], inverse_indices=inverse
    )
    means = torch.tensor([sum(slots.get(id_, -1) + 1 for id_ in bag) / len(bag) for bag in bags])
    torch.testing.assert_close(by_key(model(batch))["a"][:, 0], means[[0, 1, 0]])


def check_per_id_weights_get_their_gradients_beside_unknown_ids():
    for placement in (row_wise(), table_wise(rank=1)):
        model, slots = build_hash_zch(dict.fromkeys("ab", placement), weighted=True)
        batch = random_batch("ab", 40, dist.get_rank(), samples=20, weighted=True)
        batch.weights().requires_grad_()
        by_key(model(batch))["a"].sum().backward()
        rows = torch.tensor([slots.get(id_, -1) + 1.0 for id_ in batch["a"].values().tolist()])
        torch.testing.assert_close(batch.weights().grad[: len(rows)], rows * DIM)


def check_ranks_may_have_batches_of_any_size():
    for kind, layout in product([{}, {"pooling": PoolingType.MEAN}, {"sequence": True}], LAYOUTS):
        model = shard(zch(dict.fromkeys(layout, 100), init_fn=init_constant, **kind), layout, default_sharders(SGD))
        for step, sizes in enumerate([(5, 2), (0, 3), (4, 4)]):
            batch = random_batch(layout, 30, 2 * step + dist.get_rank(), samples=sizes[dist.get_rank()])
            output, slots = model(batch)
            compute_loss(by_key(output)).backward()
            rows = {table: gather_rows_by_id(model, table) for table in layout}
            expected = [rows[table][id_] for table in layout for id_ in batch[table].values().tolist()]
            assert slots.values().tolist() == expected
            assert torch.equal(slots.lengths(), batch.lengths())


def check_inference_mode_evaluates_and_training_goes_on():
    for kind in [{}, {"weighted": True}, {"pooling": PoolingType.MEAN}, {"sequence": True}]:
        build = partial(zch, dict.fromkeys(MIXED, 12), init_fn=init_constant, **kind)
        model, reference = (shard(build(), ALL_THREE, default_sharders(SGD)) for _ in range(2))
        for step in range(3):
            batch = partial(random_batch, "dcba", 30, 2 * step + dist.get_rank(), weighted="weighted" in kind)
            if step == 2:
                model.load_state_dict(reference.state_dict())
            with torch.inference_mode():
                output, slots = model.eval()(batch())
                actual = by_key(output), slots.values()
            with torch.no_grad():
                output, slots = reference.eval()(batch())
                torch.testing.assert_close(actual, (by_key(output), slots.values()))
            train(model.train(), batch())
            train(reference.train(), batch())


CHECKS = [name for name in list(globals()) if name.startswith("check_")]


def run_check(name):
    globals()[name]()
    return name


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(name):
    assert run_ranks(run_check, name) == [name, name]
