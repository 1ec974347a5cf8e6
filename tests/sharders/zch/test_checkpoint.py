"""Checkpoints among 1 to 4 ranks, all inside one launch of four."""

import copy
import warnings
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.sharding_plan import row_wise, table_wise
from torchrec.modules import mc_modules

from shardwright.sharders import CheckpointError, LiveStatistics, default_sharders, load_checkpoint, save_checkpoint
from shardwright.sharders.zch import collectives
from support.models import CPU, ROW_EXCHANGE, look_up, one_id_each, shard, stock_sharders, tbes, train, zch
from support.ranks import run_ranks

SIZES = {"full": 61, "roomy": 400, "tiny": 5}  # On four ranks the last has shards of 2, 2, 1 and 0 rows.
IDS = torch.cat([torch.arange(-60, 60), torch.arange(1, 80) * 0x2545F4914F6CDD1D])
ADAGRAD = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.1}
PREFIX = "sparse._managed_collision_collection._managed_collision_modules"
groups = {}


def build(world_size, placement="row_wise", sharders=default_sharders, sizes=SIZES, params=ADAGRAD, **options):
    options = {"policy": mc_modules.DistanceLFU_EvictionPolicy, **options}
    sharding = {"row_wise": row_wise(), "row_exchange": ROW_EXCHANGE, "table_wise": table_wise(world_size - 1)}[
        placement
    ]
    model = shard(zch(sizes, **options), dict.fromkeys(sizes, sharding), sharders(params), groups[world_size])
    model.group, model.tables = groups[world_size], list(sizes)
    return model


def train_steps(model, seeds):
    for seed in seeds:
        generator = torch.Generator().manual_seed(10 * seed + dist.get_rank())
        ids = IDS[torch.randint(len(IDS), (150,), generator=generator)]
        train(model, one_id_each(**dict.fromkeys(model.tables, ids)))
    return model


def get_stateful_parts(model):
    return {"model": model, "optimizer": model.fused_optimizer}


def save(model, directory):
    state = {name: part.state_dict() for name, part in get_stateful_parts(model).items()}
    dcp.save(state, checkpoint_id=directory, process_group=model.group)


def load(model, directory, order=("model", "optimizer")):
    """Load each of `order` on its own. "both" reads them together; "in place" never calls `load_state_dict`."""
    for step in order:
        if step == "one call":
            load_checkpoint(directory, *get_stateful_parts(model).values(), process_group=model.group)
            continue
        if step == "evaluate":
            look_up(model, **dict.fromkeys(model.tables, IDS))
            continue
        state = {
            name: part.state_dict()
            for name, part in get_stateful_parts(model).items()
            if step in (name, "both", "in place")
        }
        dcp.load(state, checkpoint_id=directory, process_group=model.group)
        for name in [] if step == "in place" else state:
            get_stateful_parts(model)[name].load_state_dict(state[name])
    return model


def gather_tensor(sharded, group):
    tensor = torch.zeros(sharded.size(), dtype=sharded.dtype)
    for local in sharded.local_shards():
        tensor.narrow(0, local.metadata.shard_offsets[0], len(local.tensor)).copy_(local.tensor)
    dist.all_reduce(tensor, group=group)
    return tensor


def read_rows_by_id(model):
    """{table: {id: its embedding and optimizer state}} for the ids that a lookup really finds."""
    lookups, state = look_up(model, **dict.fromkeys(model.tables, IDS)), model.state_dict()
    shards = [None] * model.group.size()
    tables = model.module.sparse._managed_collision_collection
    if hasattr(tables, "shards"):  # Our tables share a TBE's.
        local = {name: part.get_row_tensors()[1] for name, part in tables.shards.items() if part.is_member}
    else:
        local = {
            name: states[0]
            for tbe in tbes(model)
            for name, states in zip(tbe.table_names, tbe.split_optimizer_states())
        }
    dist.all_gather_object(shards, local, model.group)
    result = {}
    for table, (embeddings, slots) in lookups.items():
        ids, rows = (
            gather_tensor(state[f"{PREFIX}.{table}.{name}"], model.group).tolist()
            for name in ("_mch_sorted_raw_ids", "_mch_remapped_ids_mapping")
        )
        assert sorted(rows) == list(range(len(rows)))
        rows_by_id, momentum = dict(zip(ids, rows)), torch.cat([item[table] for item in shards if table in item])
        result[table] = {
            id_: (embedding, momentum[slot].tolist())
            for id_, embedding, slot in zip(IDS.tolist(), embeddings.tolist(), slots.tolist())
            if rows_by_id.get(id_) == slot
        }
    return result


def rank_ids_by_score(model, table):
    state = model.state_dict()
    ids, counts, last = (
        gather_tensor(state[f"{PREFIX}.{table}._mch_{name}"], model.group)
        for name in ("sorted_raw_ids", "counts", "last_access_iter")
    )
    scores = counts / (state[f"{PREFIX}.{table}._current_iter_tensor"] - last + 1)
    return [id_ for _, id_ in sorted(zip((-scores).tolist(), ids.tolist())) if id_ != 2**63 - 1]


def broadcast_from_rank_0(function, world_size):
    result = [function() if dist.get_rank() < world_size else None]
    dist.broadcast_object_list(result)
    return result[0]


def check_every_layout_loads_on_every_other(directory):
    layouts = [(1, "row_wise"), (2, "row_wise"), (3, "row_wise"), (4, "row_wise"), (3, "table_wise")]
    sources = [(*layout, default_sharders) for layout in layouts] + [(2, "row_wise", stock_sharders)]
    orders = [("model", "optimizer"), ("optimizer", "model"), ("both",), ("in place",), ("one call",)]

    def write(source, path):
        model = train_steps(build(*source), range(3))
        save(model, path)
        return read_rows_by_id(model), {table: rank_ids_by_score(model, table) for table in SIZES}

    for source_index, source in enumerate(sources):
        path = directory / str(source_index)
        saved, ranking = broadcast_from_rank_0(partial(write, source, path), source[0])
        assert len(saved["full"]) == SIZES["full"] - source[0] or source[1] == "table_wise"
        for layout_index, (world_size, placement) in enumerate(layouts):
            if dist.get_rank() >= world_size:
                continue
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                model = load(build(world_size, placement), path, orders[(source_index + layout_index) % 5])
                loaded = read_rows_by_id(model)
            metrics = LiveStatistics(model, group=model.group).read()
            for table, size in SIZES.items():
                capacity = size - (1 if placement == "table_wise" else min(world_size, 3 if table == "tiny" else 4))
                kept = ranking[table][:capacity]
                assert loaded[table] == {id_: saved[table][id_] for id_ in kept}, (source, world_size, placement, table)
                dropped = len(saved[table]) - len(kept)
                assert metrics[f"{table}/dropped_on_load"] == dropped
                if placement == "row_wise":
                    table_warnings = [item for item in caught if f"{table!r}" in str(item.message)]
                    assert [f"its {dropped} lowest" in str(item.message) for item in table_warnings] == [True] * (
                        dropped > 0
                    )
            train_steps(model, [3])


def check_torchrec_loses_ids_or_refuses(directory):
    stock = partial(build, sharders=stock_sharders, sizes={"roomy": 400})

    def write():
        model = train_steps(stock(4), range(3))
        save(model, directory / "stock")
        return read_rows_by_id(model)["roomy"]

    saved = broadcast_from_rank_0(write, 4)
    save(train_steps(build(4, sizes={"roomy": 400}), range(3)), directory / "ours")
    if dist.get_rank() < 2:
        assert len(read_rows_by_id(load(stock(2), directory / "stock"))["roomy"]) < 0.9 * len(saved)
        assert read_rows_by_id(
            load(build(2, sizes={"roomy": 400}, mch={"input_hash_size": 99}), directory / "stock")
        ) == {"roomy": saved}
        with pytest.raises(AssertionError, match="cannot be built"):  # Its routing would not find our ids.
            load(stock(2), directory / "ours")
    if dist.get_rank() < 3:
        with pytest.raises(AssertionError, match="cannot be built"):
            load(stock(3), directory / "stock")


def check_a_resumed_run_is_the_same_run(directory):
    torch.manual_seed(0)
    params = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
    for placement, sequence in [("row_wise", False), ("table_wise", True)]:
        build_model = partial(
            build, 4, placement, sizes={"full": 61, "roomy": 400}, params=params, sequence=sequence, interval=2
        )
        model = train_steps(build_model(), range(4))
        save(model, directory / placement)
        expected = read_rows_by_id(train_steps(model, range(4, 8)))
        assert read_rows_by_id(train_steps(load(build_model(), directory / placement), range(4, 8))) == expected
        assert (
            read_rows_by_id(train_steps(load(train_steps(model, [9]), directory / placement), range(4, 8))) == expected
        )


def check_an_optimizer_with_no_state_changes_layout(directory):
    build_model = partial(build, 4, sizes={"roomy": 400}, params={})
    model = train_steps(build_model(), range(3))
    save(model, directory)
    loaded = load(build_model("table_wise"), directory, ["both"])
    torch.testing.assert_close(*(look_up(item, roomy=IDS)["roomy"][0] for item in (model, loaded)))


def check_other_orders_of_loading(directory):
    build_model = partial(build, sizes={"roomy": 400})

    def write():
        model = train_steps(build_model(2), range(3))
        save(model, directory / "two")
        return read_rows_by_id(model), look_up(model, roomy=[10**9 + index for index in range(20)])["roomy"][0]

    saved, miss_embeddings = broadcast_from_rank_0(write, 2)
    for order in [("model", "evaluate", "optimizer"), ("both", "evaluate"), ("optimizer", "model", "model")]:
        model = load(build_model(4), directory / "two", order)
        model(one_id_each(roomy=[]))
        assert read_rows_by_id(model) == saved, order
    late = load(build_model(4), directory / "two", ("model", "evaluate", "optimizer"))
    refusals = torch.ones(1)
    with suppress(CheckpointError):
        late.state_dict()
        refusals.zero_()
    dist.all_reduce(refusals)
    assert refusals > 0
    # Ids without a slot get an embedding that was trained for them, never another id's.
    for embedding in look_up(model, roomy=[10**9 + index for index in range(20)])["roomy"][0]:
        assert (embedding == miss_embeddings).all(1).any()

    save(load(build_model(4), directory / "two"), directory / "saved again at once")
    if dist.get_rank() < 3:
        assert read_rows_by_id(load(build_model(3), directory / "saved again at once")) == saved


def check_the_unsharded_model_trades_checkpoints(directory):
    reference = torch.nn.ModuleDict(
        {"sparse": zch({"roomy": 400}, policy=mc_modules.DistanceLFU_EvictionPolicy, device=CPU)}
    )
    model = train_steps(build(4, sizes={"roomy": 400}), range(2))
    save(model, directory)
    state = {"model": reference.state_dict()}
    dcp.load(state, checkpoint_id=directory, no_dist=True)
    reference.load_state_dict(state["model"])
    saved = read_rows_by_id(model)["roomy"]
    embeddings = reference.eval()["sparse"](one_id_each(roomy=list(saved)))[0].values()
    assert embeddings.tolist() == [embedding for embedding, _ in saved.values()]
    if dist.get_rank() < 3:
        model = build(3, sizes={"roomy": 400})
        model.load_state_dict(copy.deepcopy(reference.state_dict()))
        assert torch.equal(look_up(model, roomy=list(saved))["roomy"][0], embeddings)


def check_any_other_loss_raises_on_every_rank(directory):
    def describe_hash(size):
        return {"input_hash_func": lambda ids, size: ids % size, "input_hash_size": size}

    build_model = partial(build, 4, sizes={"roomy": 400})
    for sharders in (default_sharders, stock_sharders):
        save(train_steps(build_model(sharders=sharders, mch=describe_hash(101)), [0]), directory / sharders.__name__)
    for placement, size in product(("row_wise", "table_wise"), (50, 1000)):
        with pytest.raises(CheckpointError, match=f"'roomy'.*input_hash_size=101.*input_hash_size={size}"):
            load(build_model(placement, mch=describe_hash(size)), directory / "default_sharders")
    with pytest.raises(CheckpointError, match="outside input_hash_size=50"):
        load(build_model(mch=describe_hash(50)), directory / "stock_sharders")

    for column, problem in [("sorted_raw_ids", "more than one slot"), ("remapped_ids_mapping", "once each")]:
        model = train_steps(build_model(), [0])
        state = model.state_dict()
        if dist.get_rank() == 2:
            values = state[f"{PREFIX}.roomy._mch_{column}"].local_shards()[0].tensor
            values[1] = values[0]
        with pytest.raises(CheckpointError, match=problem):
            model.load_state_dict(state)
        with pytest.raises(CheckpointError, match=problem):
            train_steps(model, [1])


def check_another_hash_is_refused(directory):
    def describe_hash(factor):
        return {"input_hash_func": lambda ids, size: ids * factor % size} if factor else {}

    build_model = partial(build, 4, sizes={"roomy": 400})
    for saved_factor, loaded_factor, problem in [
        (0, 3, "saved with no input_hash_func"),
        (3, 5, "another"),
        (3, 0, "now has no"),
    ]:
        model = train_steps(build_model(mch=describe_hash(saved_factor)), [0])
        save_checkpoint(directory, *get_stateful_parts(model).values())
        load(build_model("table_wise", mch=describe_hash(saved_factor)), directory, ["one call"])
        for order in ("one call", "both"):
            with pytest.raises(CheckpointError, match=f"'roomy'.*{problem}"):
                load(build_model(mch=describe_hash(loaded_factor)), directory, [order])


def check_the_hash_is_recorded_under_other_sharders_too(directory):
    def build_unsharded(factor):
        hashing = {"input_hash_func": lambda ids, size: ids * factor % size} if factor else {}
        return torch.nn.ModuleDict({"sparse": zch({"roomy": 400}, device=CPU, mch=hashing)}), hashing

    for saved_factor, loaded_factor in [(0, 3), (3, 5), (3, 0)]:
        reference, hashing = build_unsharded(saved_factor)
        stock = build(
            4, sharders=stock_sharders, sizes={"roomy": 400}, policy=mc_modules.LFU_EvictionPolicy, mch=hashing
        )
        for model in (reference, stock):
            save_checkpoint(directory, model)
            with warnings.catch_warnings(action="error", category=UserWarning):
                load_checkpoint(directory, model)
            with pytest.raises(CheckpointError, match=r"'roomy'.*input_hash_func"):
                load_checkpoint(directory, build_unsharded(loaded_factor)[0])


def check_a_frozen_table_never_loses_an_id(directory):
    def build_frozen(placement, slots=61):
        sparse = zch({"full": slots}, policy=mc_modules.DistanceLFU_EvictionPolicy).requires_grad_(False)
        model = shard(sparse, {"full": placement}, default_sharders())
        model.group = None
        return model

    model = train_steps(build(4, "table_wise", sizes={"full": 61}), range(3))
    save_checkpoint(directory, model)
    ids = list(read_rows_by_id(model)["full"])
    too_small, problem = build_frozen(row_wise()), r"'full'.*frozen.*60 ids.*57.*64 slots"
    before = look_up(too_small, full=ids)
    with pytest.raises(CheckpointError, match=problem):
        load_checkpoint(directory, too_small)
    torch.testing.assert_close(look_up(too_small, full=ids), before)
    with pytest.raises(CheckpointError, match=problem):
        load(too_small, directory, ["model"])
    for fits in (build_frozen(table_wise(0)), build_frozen(row_wise(), 64)):
        load_checkpoint(directory, fits, allow_growth=True)
        assert torch.equal(*(look_up(item, full=ids)["full"][0] for item in (fits, model)))


def check_more_slots_keep_every_id(directory):
    def write():
        model = train_steps(build(2), range(3))
        save_checkpoint(directory, *get_stateful_parts(model).values(), process_group=model.group)
        return read_rows_by_id(model), look_up(model, **dict.fromkeys(SIZES, range(10**9, 10**9 + 20)))

    saved, miss_embeddings = broadcast_from_rank_0(write, 2)
    sizes = {"full": 300, "roomy": 401, "tiny": 64, "new": 50}
    for placement in ("row_exchange", "table_wise"):
        model = train_steps(build(4, placement, sizes=sizes), [7])  # Its own ids must not stay in the added slots.
        with pytest.raises(CheckpointError, match=r"(?s)(?=.*'full'.*from 61 to 300)(?=.*'new' is not in)"):
            load(model, directory, ["one call"])
        new = read_rows_by_id(model)["new"]
        load_checkpoint(directory, *get_stateful_parts(model).values(), allow_growth=True)
        assert read_rows_by_id(model) == {**saved, "new": new}
        for embedding in look_up(model, **dict.fromkeys(sizes, range(10**9, 10**9 + 20)))["full"][0]:
            assert (embedding == miss_embeddings["full"][0]).all(1).any()
        assert len(read_rows_by_id(train_steps(model, range(3, 6)))["full"]) > 150
    reference = torch.nn.ModuleDict({"sparse": zch(sizes, policy=mc_modules.DistanceLFU_EvictionPolicy, device=CPU)})
    load_checkpoint(directory, reference, allow_growth=True)
    output = reference.eval()["sparse"](one_id_each(**dict.fromkeys(sizes, tuple(saved["full"]))))[0]
    assert output["full"].tolist() == [embedding for embedding, _ in saved["full"].values()]
    with pytest.raises(CheckpointError, match=r"'roomy'.*would not find its ids"):
        load_checkpoint(directory, build(4, sharders=stock_sharders, sizes={"roomy": 400}))


def check_an_asynchronous_save_is_a_snapshot(directory):
    group = dist.new_group()  # Training goes on meanwhile, in the other one.
    for placement in ("row_exchange", "table_wise"):
        model = train_steps(build(4, placement), range(2))
        saved, state = (
            read_rows_by_id(model),
            {name: part.state_dict() for name, part in get_stateful_parts(model).items()},
        )
        saving = dcp.async_save(state, checkpoint_id=directory / placement, process_group=group)
        assert read_rows_by_id(train_steps(model, [2])) != saved
        saving.result()
        assert read_rows_by_id(load(build(4, placement), directory / placement, ["one call"])) == saved


def check_an_interrupted_save_spares_the_previous_checkpoint(directory):
    build_model = partial(build, sizes={"roomy": 400})
    model = train_steps(build_model(4), range(2))
    save(model, directory / "first")
    saved, write = read_rows_by_id(model), dcp.FileSystemWriter.write_data

    def fail_on_one_rank(writer, plan, planner):
        if dist.get_rank() == 1:
            raise OSError("No space left on device")
        return write(writer, plan, planner)

    later = read_rows_by_id(train_steps(model, [2]))
    with (
        mock.patch.object(dcp.FileSystemWriter, "write_data", fail_on_one_rank),
        pytest.raises(dcp.CheckpointException),
    ):
        save(model, directory / "second")
    assert read_rows_by_id(model) == later
    with pytest.raises((dcp.CheckpointException, FileNotFoundError)):
        load(build_model(4), directory / "second")
    if dist.get_rank() < 3:
        assert read_rows_by_id(load(build_model(3), directory / "first")) == saved


def check_an_unknown_policy_reshards_unless_ids_must_go(directory):
    class Policy(mc_modules.LRU_EvictionPolicy):
        pass

    build_model = partial(build, policy=Policy, interval=2)

    def write(size):
        model = train_steps(build_model(2, sizes={"a": size}), range(2))
        save(model, directory / str(size))
        return read_rows_by_id(model)

    saved = broadcast_from_rank_0(partial(write, 400), 2)
    assert len(saved["a"]) > 100
    model = load(build_model(4, sizes={"a": 400}), directory / "400")
    assert read_rows_by_id(model) == saved
    assert len(read_rows_by_id(train_steps(model, range(2, 6)))["a"]) > len(saved["a"])
    broadcast_from_rank_0(partial(write, 40), 2)
    with pytest.raises(CheckpointError, match=r"2 more ids than fit.*Policy"):
        load(build_model(4, sizes={"a": 40}), directory / "40")


def check_a_batch_in_flight_across_a_load_admits_nothing(directory):
    model = train_steps(build(4, sizes={"roomy": 400}), [0])
    sparse, saved = model.module.sparse, read_rows_by_id(model)
    context = sparse.create_context()
    received = sparse.input_dist(context, one_id_each(roomy=IDS)).wait().wait()
    model.load_state_dict(model.state_dict())
    sparse.compute_and_output_dist(context, received)[0].wait()
    assert read_rows_by_id(model) == saved


CHECKS = [name for name in list(globals()) if name.startswith("check_")]


def run_checks(directory):
    warnings.simplefilter("ignore")
    collectives.ENTRY_CHUNK_SIZE = 70
    groups.update({world_size: dist.new_group(range(world_size)) for world_size in (1, 2, 3, 4)})
    for name in CHECKS:
        globals()[name](Path(directory, name))
        dist.barrier()
    return CHECKS


def test_checkpoints_among_one_to_four_ranks(tmp_path):
    assert run_ranks(run_checks, tmp_path, world=4) == [CHECKS] * 4
