"""Plans, shards and trains the differential suite's models on a device, with or without a training pipeline.

Plans are always for GPUs, so that a CPU runs the same code. There FBGEMM makes plain tables of UVM ones.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.train_pipeline import PrefetchTrainPipelineSparseDist, TrainPipelineSparseDist
from torchrec.distributed.train_pipeline.runtime_forwards import BaseForward, PipelinedForward
from torchrec.streamable import Pipelineable

from shardwright.kernels.private import keep_gpu_busy, tree_leaves, tree_map
from shardwright.planner import Planner, profile_traffic
from shardwright.planner.calibration.calibrate import find_nearest_preset
from shardwright.planner.inputs.hardware import PRESETS
from shardwright.planner.traffic.synthetic import generate_steady_batches
from shardwright.sharders import default_sharders
from support.differential import models, sharded
from support.differential.layouts import GPU_KERNELS

HBM, UVM, CACHED = KERNELS = GPU_KERNELS
PLAIN, SPARSE_DIST, PREFETCH = "no pipeline", "sparse-dist pipeline", "prefetch pipeline"
FREEING, UNPREPARED = f"{SPARSE_DIST} that frees its inputs", f"{PREFETCH} without prefetch_pipeline=True"
PIPELINES = {
    SPARSE_DIST: TrainPipelineSparseDist,
    PREFETCH: PrefetchTrainPipelineSparseDist,
    FREEING: partial(TrainPipelineSparseDist, clear_data_dist_inputs=True),
    UNPREPARED: PrefetchTrainPipelineSparseDist,
}
MIXED = "table_wise", "row_exchange", "row_wise"
SKEW = 1.05


@dataclass(frozen=True)
class Setup:
    layout: str  # A sharding type, or "mixed".
    kernel: str = HBM
    loop: str = PLAIN
    load_factor: float = 0.2
    deduplicates: bool = False  # TorchRec's `use_index_dedup`

    def __str__(self) -> str:
        return f"{self.layout}, {self.kernel}, {self.loop}{', use_index_dedup' if self.deduplicates else ''}"


@dataclass
class Batch(Pipelineable):
    features: list[KeyedJaggedTensor]  # By collection.
    gradients: dict[str, torch.Tensor]  # Of the outputs, by key.

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        features = [each.to(device, non_blocking=non_blocking) for each in self.features]
        return Batch(features, tree_map(lambda each: each.to(device, non_blocking=non_blocking), self.gradients))

    def record_stream(self, stream) -> None:
        for each in (*self.features, *tree_leaves(self.gradients)):
            each.record_stream(stream)


class GivenGradient(torch.autograd.Function):
    """A loss that takes no memory, so that what is measured is the embeddings' own."""

    @staticmethod
    def forward(ctx, values, gradient):
        ctx.gradient = gradient.expand_as(values)
        return values.new_zeros(())

    @staticmethod
    def backward(ctx, _):
        return ctx.gradient, None


class Loss(nn.Module):
    """Keeps the GPU busy for `lag` clock cycles, so that a stream which fails to wait for this one gets ahead."""

    def __init__(self, collections, lag: int) -> None:
        super().__init__()
        self.collections, self.lag = collections, lag
        self.scale = nn.Parameter(torch.ones(()))  # Never trained. It brings in DistributedDataParallel.

    def forward(self, outputs, gradients):
        outputs = [output[0] if isinstance(output, tuple) else output for output in outputs]
        outputs = [output.wait() for output in outputs]
        if self.lag and self.scale.is_cuda:
            keep_gpu_busy(self.lag)
        pairs = (pair for each in zip(self.collections, outputs) for pair in sharded.get_outputs_by_key(*each).items())
        return self.scale * sum(GivenGradient.apply(values, gradients[key]) for key, values in pairs), outputs


class Trainer(models.Model):
    def __init__(self, case, lag: int) -> None:
        super().__init__(case)
        self.loss = Loss(case.collections, lag)

    def forward(self, batch: Batch):
        return self.loss([module(batch.features[at]) for at, module in enumerate(self.sparse)], batch.gradients)


class Job:
    """A planned model. `sample` has batches to profile."""

    def __init__(self, case, setup: Setup, device: torch.device, sample: Iterable[Batch] = (), lag: int = 0) -> None:
        self.case, self.setup, self.device = case, setup, device
        params = models.get_fused_params(case) | {"uvm_host_mapped": True, "cache_load_factor": setup.load_factor}
        if setup.loop == PREFETCH:
            params["prefetch_pipeline"] = True
        self.module, self.sharders = Trainer(case, lag), default_sharders(params, use_index_dedup=setup.deduplicates)
        hardware = find_nearest_preset(device) if device.type == "cuda" else PRESETS["h100-80"]
        world = dist.get_world_size()
        topology = Topology(world, "cuda", hardware.hbm_bytes, local_world_size=world)
        constraints = self._create_constraints(list(sample))
        self.planner = Planner(
            topology, case.planned_batch_size, constraints=constraints, hardware=hardware, quiet=True
        )
        self.plan = self.planner.collective_plan(self.module, self.sharders)

    def _create_constraints(self, sample: list[Batch]) -> dict[str, ParameterConstraints]:
        found = {table.name: ParameterConstraints() for table in self.case.tables}
        for at, module in enumerate(self.module.sparse if sample else ()):
            found.update(profile_traffic(module, [batch.features[at] for batch in sample]))
        layouts = cycle(MIXED if self.setup.layout == "mixed" else [self.setup.layout])
        return {
            name: replace(
                each,
                sharding_types=[layout],
                compute_kernels=[self.setup.kernel],
                min_partition=4 if layout == "column_wise" else None,
            )
            for (name, each), layout in zip(found.items(), layouts)
        }

    def shard(self) -> None:
        self.model = sharded.shard_on_device(self.device, self.module, self.plan, self.sharders)
        self._optimizer, _ = sharded.build_optimizer(self.case, self.model, {table.name for table in self.case.tables})

    def train(self, batches: list[Batch]) -> Iterator[list]:
        """Takes a step for each batch, and yields its outputs by collection. Nothing here waits for the device."""
        if self.setup.loop == PLAIN:
            yield from (self.step(batch.to(self.device)) for batch in batches)
            return
        # `clear_data_dist_inputs` sets this for every later pipeline too.
        with mock.patch.object(PipelinedForward, "_use_main_stream_for_dist_init", False):
            pipeline, remaining = PIPELINES[self.setup.loop](self.model, self._optimizer, self.device), iter(batches)
            for _ in batches:
                yield pipeline.progress(remaining)
        if not all(isinstance(module.forward, BaseForward) for module in self.model.module.sparse):
            raise RuntimeError("The pipeline left a collection to run by itself.")
        pipeline.detach()

    def step(self, batch: Batch) -> list:
        self._optimizer.zero_grad()
        loss, outputs = self.model(batch)
        loss.backward()
        self._optimizer.step()
        return outputs


def build_batch(case, ids: dict[str, torch.Tensor], samples: int, gradient: float = 1.0) -> Batch:
    """Each feature's ids are dealt evenly to the samples."""
    features = []
    for keys in (collection.features for collection in case.collections):
        lengths = torch.tensor([len(ids[key]) // samples for key in keys], dtype=torch.int32).repeat_interleave(samples)
        features.append(KeyedJaggedTensor(keys, torch.cat([ids[key] for key in keys]), lengths=lengths).sync())
    return Batch(features, dict.fromkeys(ids, torch.tensor(gradient)))


def generate_zipf_batches(case, count: int, seed: int = 0) -> list[Batch]:
    """Of the planned size, with each table's pooling factor."""
    samples, streams = case.planned_batch_size, {}
    for table in case.tables:
        for name in table.features:
            streams[name] = generate_steady_batches(
                table.row_count, SKEW, int(samples * table.pooling_factor), 1000 * seed + len(streams)
            )
    draws = ({name: torch.from_numpy(next(stream)) for name, stream in streams.items()} for _ in range(count))
    return [build_batch(case, ids, samples) for ids in draws]
