"""A job that resumes between two evictions equals the uninterrupted job. Only public interfaces are used."""

import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.sharding_plan import row_wise, table_wise
from torchrec.distributed.types import ShardedTensor
from torchrec.modules import mc_modules

from shardwright.sharders import default_sharders, load_checkpoint, save_checkpoint
from support.models import ROW_EXCHANGE, by_key, look_up, one_id_each, shard, zch
from support.ranks import run_ranks

PLACEMENTS = {"a": row_wise(), "b": table_wise(rank=1), "c": ROW_EXCHANGE}
FUSED_PARAMS = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.1, "eps": 0.1}


class CustomPolicy(mc_modules.DistanceLFU_EvictionPolicy):
    pass


def build_model(placements=PLACEMENTS, policy=mc_modules.DistanceLFU_EvictionPolicy, interval=4, slot_count=40):
    torch.manual_seed(0)
    sparse = zch(dict.fromkeys(placements, slot_count), policy=policy, interval=interval)
    return shard(sparse, placements, default_sharders(FUSED_PARAMS))


def train_steps(model, steps):
    """Return each step's embeddings and slots. Half of the lookups are of one id, and the other ids drift."""
    results = []
    for step in steps:
        generator = torch.Generator().manual_seed(2 * step + dist.get_rank())
        ids = torch.randint(60, (200,), generator=generator).add_(3 * step).index_fill_(0, torch.arange(100), 7)
        output, slots = model(one_id_each(**dict.fromkeys(PLACEMENTS, ids)))
        embeddings = by_key(output)
        sum((values - 1).square().sum() for values in embeddings.values()).backward()
        results.append((embeddings, slots.values()))
    return results


def copy_local_state(model):
    return {
        key: [part.tensor.clone() for part in value.local_shards()]
        if isinstance(value, ShardedTensor)
        else value.clone()
        for key, value in model.state_dict().items()
    }


def assert_resumes_exactly(directory, model, build, steps):
    save_checkpoint(directory, model, model.fused_optimizer)
    expected = train_steps(model, steps), copy_local_state(model)
    for resumed in (build(), model):  # A load must also discard the history that a model already has.
        load_checkpoint(directory, resumed, resumed.fused_optimizer)
        torch.testing.assert_close((train_steps(resumed, steps), copy_local_state(resumed)), expected, rtol=0, atol=0)


def check_every_phase_of_the_interval_resumes(directory):
    for saved_step in range(1, 7):
        train_steps(model := build_model(), range(saved_step))
        assert_resumes_exactly(directory, model, build_model, range(saved_step, saved_step + 5))


def check_other_policies_resume(directory):
    without_exchange = {name: PLACEMENTS[name] for name in "ab"}
    for build in (
        partial(build_model, policy=mc_modules.LFU_EvictionPolicy),
        partial(build_model, policy=mc_modules.LRU_EvictionPolicy),
        partial(build_model, without_exchange, CustomPolicy),
    ):
        train_steps(model := build(), range(6))
        assert_resumes_exactly(directory, model, build, range(6, 13))


def check_a_job_that_was_resharded_resumes(directory):
    """Resharding a full table moves the boundaries between the ranks' hash ranges."""
    train_steps(source := build_model(dict.fromkeys(PLACEMENTS, table_wise(rank=0))), range(4))
    save_checkpoint(directory / "source", source, source.fused_optimizer)
    model = build_model()
    load_checkpoint(directory / "source", model, model.fused_optimizer)
    train_steps(model, range(4, 14))
    assert_resumes_exactly(directory / "resharded", model, build_model, range(14, 21))


def check_another_layout_or_interval_restarts_the_interval(directory):
    train_steps(source := build_model(slot_count=400), range(2))
    save_checkpoint(directory, source)
    swapped = {"a": table_wise(rank=0), "b": row_wise(), "c": table_wise(rank=0)}
    for placements, interval in [(swapped, 4), (PLACEMENTS, 3)]:
        model = build_model(placements, interval=interval, slot_count=400)
        load_checkpoint(directory, model)
        for step in range(1, interval + 1):
            train_steps(model, [step])
            for _, slots in look_up(model, **dict.fromkeys(PLACEMENTS, range(20, 50))).values():
                assert (len(slots.unique()) > 2) == (step == interval)  # Each of two shards has a row for misses.


CHECKS = [name for name in list(globals()) if name.startswith("check_")]


def run_checks(directory):
    warnings.simplefilter("ignore")
    for name in CHECKS:
        globals()[name](Path(directory, name))
    return CHECKS


def test_resuming_on_two_ranks(tmp_path):
    assert run_ranks(run_checks, tmp_path) == [CHECKS] * 2
