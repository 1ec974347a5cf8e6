"""Sharded training on the adaptive cache must equal training on the fused kernel, bit for bit."""

import copy
import tempfile
from dataclasses import dataclass
from itertools import product

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_tracker.types import DeltaTrackerConfig, TrackingMode
from torchrec.distributed.sharding_plan import column_wise, row_wise, table_wise
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.optim.keyed import CombinedOptimizer, OptimizerWrapper
from torchrec.streamable import Pipelineable

from shardwright.kernels.private import tree_leaves
from shardwright.sharders import LiveStatistics, default_sharders, load_checkpoint, save_checkpoint
from shardwright.sharders.collections.blocks import blocks_of
from shardwright.sharders.walk import fused_tbes
from support.models import CPU, ROW_EXCHANGE, Model, by_key, collection, plan_for, random_batch, zch
from support.ranks import run_ranks

ADAPTIVE = "adaptive_cache"
ROW_COUNT = 150
FUSED_PARAMS = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.1, "eps": 0.1, "cache_load_factor": 0.2}
KINDS = "bags", "sequences", "zch"
OPERATIONS = "training", "optimizer_state", "load_state_dict", "checkpoint", "reset_parameters"
BAG_OPERATIONS = "accumulation", "tracking"


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        pass


class Loss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.target = torch.nn.Parameter(torch.ones(()))  # Never trained. TorchRec's tracker needs a dense parameter.

    def forward(self, output):
        values = torch.cat([values.flatten() for values in by_key(output).values()])
        return (values - self.target).square().sum(), values.detach()


class Trainer(Model):
    def __init__(self, sparse):
        super().__init__(sparse)
        self.loss = Loss()

    def forward(self, batch):
        return self.loss(self.sparse(batch.features))


def shard_model(kind, kernel, is_stock=False, **options):
    torch.manual_seed(0)
    last_rank = dist.get_world_size() - 1
    placements = {"a": table_wise(last_rank), "b": row_wise(), "c": ROW_EXCHANGE, "d": column_wise([0, last_rank])}
    if kind == "zch" or is_stock:
        placements = {"a": placements["a"], "b": placements["b"], "c": placements["b"], "d": placements["a"]}
    sizes = dict.fromkeys(placements, ROW_COUNT)
    sparse = zch(sizes, interval=2) if kind == "zch" else collection(sizes, sequence=kind == "sequences")
    sharders = [EmbeddingBagCollectionSharder()] if is_stock else default_sharders(FUSED_PARAMS, **options)
    plan = plan_for(sparse, placements, sharders, dist.get_world_size())
    for entry in plan.plan["sparse"].values():
        entry.compute_kernel = kernel
    return DistributedModelParallel(Trainer(sparse), device=CPU, plan=plan, sharders=sharders)


def generate_batches(kind, first_seed):
    high, seeds = ROW_COUNT * (20 if kind == "zch" else 1), range(first_seed, first_seed + 5)
    return [Batch(random_batch("abcd", high, 2 * seed + dist.get_rank())) for seed in seeds]


def train_steps(model, batches):
    pipeline, iterator = TrainPipelineSparseDist(model, model.fused_optimizer, CPU), iter(batches)
    outputs = [pipeline.progress(iterator) for _ in batches]
    pipeline.detach()
    return outputs


def copy_tensors(state):
    values = (value for value in tree_leaves(state) if isinstance(value, torch.Tensor))
    return [block.tensor.clone() for value in values for block in blocks_of(value)]


def run_operations(kind, kernel, directory):
    """Each operation finds trained rows in the cache, and training follows it."""
    model = shard_model(kind, kernel)
    optimizer = OptimizerWrapper(CombinedOptimizer([model.fused_optimizer]))
    results = {"training": train_steps(model, generate_batches(kind, 0))}
    results["optimizer_state"] = copy_tensors(optimizer.state_dict()["state"])
    saved_state = copy.deepcopy(model.state_dict())
    train_steps(model, generate_batches(kind, 10))
    model.load_state_dict(saved_state)
    results["load_state_dict"] = train_steps(model, generate_batches(kind, 20))
    save_checkpoint(directory, model, model.fused_optimizer)
    train_steps(model, generate_batches(kind, 30))
    load_checkpoint(directory, model, model.fused_optimizer)
    results["checkpoint"] = train_steps(model, generate_batches(kind, 40))
    if kind != "zch":
        model.module.sparse.reset_parameters()
    results["reset_parameters"] = train_steps(model, generate_batches(kind, 50)) + copy_tensors(model.state_dict())
    return results | (
        {"accumulation": accumulate_gradients(kernel), "tracking": track_state(kernel)} if kind == "bags" else {}
    )


def accumulate_gradients(kernel):
    model = shard_model("bags", kernel, optimizer_in_backward=False)
    for index, batch in enumerate(generate_batches("bags", 0)):
        model(batch)[0].backward()
        if index % 2 == 0:
            model.fused_optimizer.step()
    return copy_tensors(model.state_dict())


def track_state(kernel):
    model = shard_model("bags", kernel)
    train_steps(model, generate_batches("bags", 0))
    tracker = model.init_torchrec_delta_tracker(DeltaTrackerConfig(tracking_mode=TrackingMode.MOMENTUM_LAST))
    model(generate_batches("bags", 0)[-1])
    return [rows.states for _, rows in sorted(tracker.get_unique().items())]


def read_statistics():
    model, batches = shard_model("bags", ADAPTIVE), generate_batches("bags", 0)
    statistics = LiveStatistics(model, group=dist.group.WORLD)
    train_steps(model, batches)
    ids = [None] * dist.get_world_size()
    dist.all_gather_object(ids, [{name: batch.features[name].values().tolist() for name in "abc"} for batch in batches])
    expected = {name: sum(len({id_ for batch in step for id_ in batch[name]}) for step in zip(*ids)) for name in "abc"}
    return statistics.read(), expected


def count_steps_after_input_dist():
    model = shard_model("bags", ADAPTIVE)
    sparse = model.module.sparse
    sparse.input_dist(sparse.create_context(), generate_batches("bags", 0)[0].features).wait()
    return [tbe.slot_map.step_count for tbe in fused_tbes(model)]


def run_rank(directory):
    results = {
        (kind, kernel): run_operations(kind, kernel, f"{directory}/{kind}-{kernel}")
        for kind in KINDS
        for kernel in ("fused", ADAPTIVE)
    }
    with pytest.raises(ValueError, match=ADAPTIVE):
        shard_model("bags", ADAPTIVE, is_stock=True)
    return results | {"statistics": read_statistics(), "step_counts": count_steps_after_input_dist()}


@pytest.fixture(scope="module", params=[1, 2])
def rank_results(request):
    with tempfile.TemporaryDirectory() as directory:
        return run_ranks(run_rank, directory, world=request.param)


@pytest.mark.parametrize(("kind", "operation"), [*product(KINDS, OPERATIONS), *product(["bags"], BAG_OPERATIONS)])
def test_results_equal_the_fused_kernels(rank_results, kind, operation):
    for results in rank_results:
        assert results[kind, "fused"][operation]
        torch.testing.assert_close(
            results[kind, ADAPTIVE][operation], results[kind, "fused"][operation], atol=0, rtol=0
        )


def test_statistics_count_each_tables_distinct_rows(rank_results):
    figures, expected_rows = rank_results[0]["statistics"]
    for name, row_count in expected_rows.items():
        assert figures[f"{name}/cache_rows"] == row_count
        assert 0 < figures[f"{name}/cache_hit_rate"] < 1


def test_rows_are_fetched_once_the_counts_are_awaited(rank_results):
    assert [results["step_counts"] for results in rank_results] == [[1, 1]] * len(rank_results)
