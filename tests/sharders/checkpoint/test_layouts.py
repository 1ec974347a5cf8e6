"""Results are compared with a job that never stopped, or with what torch's own reader finds in the files."""

import warnings
from contextlib import chdir
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.testing import assert_close
from torchrec.distributed import sharding_plan as place
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

from shardwright.sharders import CheckpointError, default_sharders, load_checkpoint, save_checkpoint
from shardwright.sharders.checkpoint import checksums, coalescing, patches, records, states, writer
from support.models import ROW_EXCHANGE, random_batch, retyped, shard
from support.ranks import run_ranks
from tests.docs_helpers import snippets
from tests.sharders.checkpoint.jobs import ADAGRAD, DIM, MIXED, PLACEMENTS, ROW_WISE, ROWS, Job
from tests.sharders.checkpoint.layouts_helpers import read_with_torch, save_and_read
from tests.sharders.checkpoint.rank_checks import create_rank_test
from tests.sharders.defaults_helpers import MODULES, values

A = "sparse.embedding_bags.a.weight"


def stock(params):
    return [EmbeddingBagCollectionSharder(fused_params=params)]


def check_training_goes_on_under_any_layout(directory):
    for source in [*PLACEMENTS, None]:
        job = Job(source).train(0, 1)
        save_checkpoint(directory, *job.parts)
        expected = job.train(2).outputs()
        for target in [*PLACEMENTS, None]:
            loaded = Job(target, seed=1)
            load_checkpoint(directory, *loaded.parts)
            assert_close(loaded.train(2).outputs(), expected, msg=f"{source} to {target}")


def check_torchrec_trades_checkpoints_with_plain_calls(directory):
    job = Job("two blocks", sharders=stock).train(0, 1)
    dcp.save({**job.state(), "progress": {"step": 2}}, checkpoint_id=directory / "stock")
    ours, back = Job("exchange", seed=1), Job("table", sharders=stock, seed=2)
    assert load_checkpoint(directory / "stock", *ours.parts) == {"progress": {"step": 2}}
    save_checkpoint(directory / "ours", *ours.parts, extra={"step": 2})
    state = {**back.state(), "step": 0}
    dcp.load(state, checkpoint_id=directory / "ours")
    back.model.load_state_dict(state["model"])
    back.optimizer.load_state_dict(state["optimizer"])
    assert state["step"] == 2
    assert_close(back.train(2).outputs(), job.train(2).outputs())


def check_row_wise_state_follows_the_column_blocks(directory):
    def per_block(state):
        (value,) = (value for name, value in state["optimizer"]["state"][A].items() if name != "step")
        return value.view(-1, ROWS["a"])

    # After one step the state depends on the gradient alone, so a job that began on the target is the reference.
    first_step = {name: Job(name, ROW_WISE).train(0) for name in PLACEMENTS}
    for name, job in first_step.items():
        save_checkpoint(directory / name, *job.parts)
        first_step[name] = per_block(read_with_torch(directory / name))
    for number, (source, target) in enumerate(product(PLACEMENTS, repeat=2)):
        loaded = Job(target, ROW_WISE, seed=1)
        load_checkpoint(directory / source, *loaded.parts)
        was, expected = first_step[source], first_step[target]
        if len(was) < len(expected):
            expected = was.repeat_interleave(len(expected) // len(was), 0)
        assert expected.count_nonzero() > 10
        assert_close(per_block(save_and_read(loaded, directory / str(number))), expected, msg=f"{source} to {target}")


def check_adam_needs_no_init_state(directory):
    job, loaded = Job("exchange", MIXED).train(0, 1), Job("table", MIXED, seed=1)
    extra = {"step": 2, "loader": {0: [], "seen": {}}}
    save_checkpoint(directory, *job.parts, extra={**extra, "rng": torch.arange(3)})
    returned = load_checkpoint(str(directory), *loaded.parts)
    assert (returned.pop("rng").tolist(), returned) == ([0, 1, 2], extra)
    assert_close(loaded.train(2, 3).outputs(), job.train(2, 3).outputs())


def check_a_fused_adam_without_its_step_count(directory):
    """TorchRec's state for it has only the two moments. It needs a GPU, so replicas under torch's Adam stand in."""

    def job(dense, seed=0):
        made = Job("replica", (None, lambda params: torch.optim.Adam(params, lr=0.1)), seed=seed)
        if not dense:
            tables = {key: weight for key, weight in made.dense.params.items() if "top" not in key}
            made.optimizer = KeyedOptimizerWrapper(tables, lambda params: torch.optim.Adam(params, lr=0.1))
        return made

    for dense in (True, False):
        saved, loaded = job(dense).train(0, 1, 2), job(dense, seed=1)
        state = saved.state()
        for table in ROWS:
            moments = state["optimizer"]["state"][key := f"sparse.embedding_bags.{table}.weight"]
            names = {f"{table}.momentum1": "exp_avg", f"{table}.exp_avg_sq": "exp_avg_sq"}
            state["optimizer"]["state"][key] = {theirs: moments[ours] for theirs, ours in names.items()}
        dcp.save(state, checkpoint_id=directory / str(dense))
        load = partial(load_checkpoint, directory / str(dense), loaded.model, loaded.optimizer)
        before = loaded.outputs()
        for step, problem in [] if dense else [(None, r"'a'.*step count.*optimizer_step="), (-1, "whole number")]:
            with pytest.raises(CheckpointError, match=problem):
                load(optimizer_step=step)
        assert torch.equal(loaded.outputs(), before)
        load(optimizer_step=None if dense else 3)
        assert_close(loaded.train(3).outputs(), saved.train(3).outputs())


def check_the_documented_plain_calls_keep_a_dense_adam(directory):
    job, loaded = Job("exchange", MIXED).train(0, 1), Job("exchange", MIXED, seed=1)
    saving, loading = (each for each in snippets("checkpoints.md") if '"plain"' in each)
    directory.mkdir(parents=True, exist_ok=True)
    with chdir(directory):
        exec(saving, {"model": job.model, "optimizer": job.optimizer, "step": 2})
        exec(loading, {"model": loaded.model, "optimizer": loaded.optimizer, "dcp": dcp})
    assert_close(loaded.train(2, 3).outputs(), job.train(2, 3).outputs())


def check_wrapped_named_and_plain_optimizers(directory):
    def warm(job):
        dense = WarmupOptimizer(job.dense, [WarmupStage(WarmupPolicy.LINEAR, max_iters=9, value=0.1)])
        return CombinedOptimizer([("fused", job.model.fused_optimizer), ("dense", dense)])

    def plain(job):
        return torch.optim.AdamW(job.model.parameters())

    def with_groups(job):
        job.optimizer.save_param_groups(True)
        return job.optimizer

    for make, source, target in [(warm, "table", "rows"), (plain, None, "replica"), (with_groups, "table", "exchange")]:
        job, loaded = Job(source, MIXED), Job(target, MIXED, seed=1)
        job.optimizer, loaded.optimizer = make(job), make(loaded)
        for group in [] if make is warm else job.optimizer.param_groups:
            group["lr"] = 0.03
        save_checkpoint(directory, job.train(0, 1).model, job.optimizer)
        load_checkpoint(directory, loaded.model, loaded.optimizer)
        assert_close(loaded.train(2, 3).outputs(), job.train(2, 3).outputs(), msg=make.__name__)


def check_each_kind_of_collection(directory):
    batch = random_batch(["a"], 40, seed=dist.get_rank())
    for name, build in MODULES.items():
        layouts = place.column_wise(ranks=[0, 0]), ROW_EXCHANGE
        if "tower" in name:
            layouts = retyped(layouts[0], "table_column_wise"), place.table_row_wise(0)
        params = {"optimizer": ADAGRAD[0]}
        saved, loaded = (shard(build(), {"a": layout}, default_sharders(params)) for layout in layouts)
        values(saved(batch)).sum().backward()
        save_checkpoint(directory, saved, saved.fused_optimizer)
        load_checkpoint(directory, loaded, loaded.fused_optimizer)
        for model in (saved, loaded):
            values(model(batch)).sum().backward()
        assert_close(values(loaded(batch)), values(saved(batch)), msg=name)


def check_growth_keeps_what_was_trained(directory):
    taller = {"a": 77, "b": 3, "c": 9}
    for number, (source, target) in enumerate([("four blocks", "exchange"), ("rows", "two blocks"), ("table", None)]):
        save_checkpoint(directory / "small", *Job(source, ROW_WISE).train(0, 1).parts)
        job = Job(target, ROW_WISE, taller, seed=1)
        small, fresh = read_with_torch(directory / "small"), save_and_read(job, directory / f"fresh{number}")
        with pytest.raises(CheckpointError, match=r"(?s)allow_growth.*(?=.*'a'.*from 50 to 77)(?=.*'c'.*is not in)"):
            load_checkpoint(directory / "small", *job.parts)
        assert_close(save_and_read(job, directory / f"refused{number}"), fresh)
        load_checkpoint(directory / "small", *job.parts, allow_growth=True)
        grown = save_and_read(job, directory / f"grown{number}")
        for key, weights in grown["model"].items():
            old = small["model"].get(key, weights[:0])
            assert torch.equal(weights, torch.cat([old, fresh["model"][key][len(old) :]])), key
        was, now = (each["optimizer"]["state"][A] for each in (small, grown))
        for block in now.get("sum", now.get("a.momentum1")).view(-1, 77):
            assert_close(block, torch.cat([was["a.momentum1"].view(-1, 50).mean(0), torch.zeros(27)]))
        job.train(2)


def check_a_loss_is_refused_on_every_rank_before_anything_changes(directory):
    save_checkpoint(directory / "saved", *Job("table", MIXED).train(0).parts)
    save_checkpoint(directory / "weights", Job("table", MIXED).model)
    for name, job, problem in [
        ("saved", Job("replica", MIXED), r"'a'.*\[sum per row\].*\[exp_avg per weight"),
        ("saved", Job("table", (ADAGRAD[0], MIXED[1])), r"'a'.*\[sum per row\].*\[sum per weight\]"),
        ("saved", Job("table", ROW_WISE), r"'top.weight'.*exp_avg"),
        ("saved", Job("rows", MIXED, {"a": 49, "b": 3}), rf"'a'.*\(50, {DIM}\).*\(49, {DIM}\)"),
        ("saved", Job("rows", MIXED, dim=32), r"'a'.*\(50, 32\)"),
        ("saved", Job("rows", MIXED, {"a": 50}), "'b'.*not in the model"),
        ("weights", Job("table", MIXED), "'a'.*saved with no optimizer state"),
        ("nothing", Job("table", MIXED), "no finished checkpoint"),
    ]:
        before, had_state = job.outputs(), len(job.dense.state)
        with pytest.raises(CheckpointError, match=problem):
            load_checkpoint(directory / name, *job.parts, allow_growth=True)
        assert torch.equal(job.outputs(), before) and len(job.dense.state) == had_state
    with pytest.raises(CheckpointError, match=r"'top.weight'.*no such parameter"):
        load_checkpoint(directory / "saved", job.model, job.model.fused_optimizer)
    with pytest.raises(CheckpointError, match="keys of extra"):
        save_checkpoint(directory / "saved", job.model, extra={"model": 1})
    with pytest.raises(CheckpointError, match="different folders"):
        save_checkpoint(directory / str(dist.get_rank()), job.model)
    if dist.get_rank() == 0:
        file = max((directory / "saved").glob("*.distcp"))
        file.write_bytes(file.read_bytes()[:-10])
    dist.barrier()
    with pytest.raises(CheckpointError, match="truncated"):
        load_checkpoint(directory / "saved", *job.parts)


def check_column_shards_are_never_joined(directory):
    job, twin, loaded = Job("four blocks").train(0), Job("four blocks", seed=1), Job("four blocks", seed=2)
    save_checkpoint(directory, *job.parts)
    with mock.patch.object(torch, "cat", wraps=torch.cat) as cat:
        assert twin.model.load_state_dict(job.model.state_dict()) == ([], [])
        load_checkpoint(directory, *loaded.parts)
    parts = [part for call in cat.call_args_list for part in call.args[0] if not part.is_meta]
    assert [part for part in parts if part.is_floating_point()] == []  # The row tracker joins the bytes of its sample.
    assert_close([twin.outputs(), loaded.outputs()], [job.outputs()] * 2)


def check_an_asynchronous_save_is_a_snapshot(directory):
    group = dist.new_group()
    for name in ("table", "exchange", "four blocks"):
        job, loaded = Job(name, MIXED).train(0), Job(name, MIXED, seed=1)
        saving = dcp.async_save(job.state(), checkpoint_id=directory / name, process_group=group)
        job.train(1)
        saving.result()
        load_checkpoint(directory / name, *loaded.parts)
        assert_close(loaded.train(1).outputs(), job.outputs())


class ModuleWithRankState(torch.nn.Linear):
    history = "initial"

    def get_rank_state(self):
        return {"ids": torch.arange(dist.get_rank() + 2)}

    def load_rank_state(self, state):
        self.history = state


def check_rank_state_is_restored_only_at_the_same_world_size(directory):
    model = torch.nn.Sequential(ModuleWithRankState(2, 2))
    save_checkpoint(directory, model)
    assert load_checkpoint(directory, model) == {}
    assert_close(model[0].history, {"ids": torch.arange(dist.get_rank() + 2)})
    load_checkpoint(directory, model, process_group=dist.new_subgroups(1)[0])
    assert model[0].history is None


def use_small_chunks():
    warnings.simplefilter("ignore")
    records.CHUNK_BYTES = writer.CHUNK_BYTES = 1000
    checksums.BLOCK_BYTES = coalescing.MIN_RECORD_BYTES = 256
    coalescing.CHUNK_BYTES, patches.MAX_TEMPORARY_BYTES = 600, 200
    states.CHUNK_BYTES = 100


test_on_ranks = create_rank_test(globals(), set_up=use_small_chunks)


def convert_through_grid(directory):
    use_small_chunks()
    grid = place.grid_shard(host_indexes=[0, 1])
    job = Job(grid, ROW_WISE, dim=256).train(0, 1)
    save_checkpoint(directory / "grid", *job.parts)
    columns, again = Job("two blocks", ROW_WISE, dim=256, seed=1), Job(grid, ROW_WISE, dim=256, seed=2)
    load_checkpoint(directory / "grid", *columns.parts)
    save_checkpoint(directory / "columns", *columns.parts)
    load_checkpoint(directory / "columns", *again.parts)
    return [each.train(2).outputs().detach() for each in (job, columns, again)]


def resumed(directory):
    job = Job("two blocks", ROW_WISE, dim=256, seed=3)
    load_checkpoint(directory, *job.parts)
    return job.train(2).outputs().detach()


def test_a_grid_on_two_hosts_resumes_on_fewer_ranks(tmp_path):
    expected, *others = run_ranks(convert_through_grid, tmp_path, world=4, local=2)[0]
    others += run_ranks(resumed, tmp_path / "grid", world=3)
    assert_close(others, [expected] * 5)
