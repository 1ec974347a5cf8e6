"""Sharded collections under TorchRec's training pipeline, as a step that can be timed on all ranks."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torchrec
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import EmbeddingModuleShardingPlan, ModuleSharder, ShardingPlan, ShardingType
from torchrec.streamable import Pipelineable

_PIPELINE_DEPTH = 3  # batches that the pipeline has taken before it finishes its first step


class TimedTable(NamedTuple):
    name: str  # also its one feature's
    rows: int
    embedding_dim: int
    sharding_type: str  # table-wise, or one that puts a row shard on every rank
    rank: int = 0  # if table-wise


@dataclass
class FeatureBatch(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device: torch.device, non_blocking: bool = False) -> "FeatureBatch":
        return FeatureBatch(self.features.to(device, non_blocking=non_blocking))

    def record_stream(self, stream: torch.Stream) -> None:
        self.features.record_stream(stream)


class _ConstantGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return outputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients


class _Loss(nn.Module):
    """It reads no output, and keeps the gradients while their shapes last, since both are the dense tower's work."""

    def __init__(self) -> None:
        super().__init__()
        self._gradients: list[Tensor] = []

    def forward(self, awaitables: Sequence[Any]) -> tuple[Tensor, None]:
        outputs = []
        for result in (awaitable.wait() for awaitable in awaitables):
            parts = [result] if isinstance(result, torchrec.KeyedTensor) else result.values()
            outputs += [part.values() for part in parts]
        if [output.shape for output in outputs] != [gradient.shape for gradient in self._gradients]:
            self._gradients = [torch.full_like(output, 1e-3) for output in outputs]
        return _ConstantGradient.apply(self._gradients, *outputs), None


class EmbeddingOnlyModel(nn.Module):
    def __init__(self, collections: Sequence[nn.Module]) -> None:
        super().__init__()
        self.collections = nn.ModuleList(collections)
        self.loss = _Loss()

    def forward(self, batch: FeatureBatch) -> tuple[Tensor, None]:
        return self.loss([collection(batch.features) for collection in self.collections])


class PipelinedStep:
    """Each call trains on one batch, and starts the input distribution of a later one. Every rank must call it."""

    def __init__(
        self, model: EmbeddingOnlyModel, plan: ShardingPlan, sharders: Sequence[ModuleSharder], device: torch.device
    ) -> None:
        sharded = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders, init_data_parallel=False)
        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(()))])
        self._pipeline = TrainPipelineSparseDist(sharded, optimizer, device)
        self._queue: deque[FeatureBatch] = deque()
        self._iterator = iter(self._queue.popleft, None)
        self._is_started = False

    def __call__(self, features: KeyedJaggedTensor) -> None:
        for _ in range(1 if self._is_started else _PIPELINE_DEPTH):
            # A new object, since a batch caches the offsets and splits that a step computes.
            self._queue.append(
                FeatureBatch(KeyedJaggedTensor(features.keys(), features.values(), lengths=features.lengths()))
            )
        self._is_started = True
        self._pipeline.progress(self._iterator)


def create_pipelined_step(
    collections: Sequence[Sequence[TimedTable]], sequence: bool, sharders: Sequence[ModuleSharder], device: torch.device
) -> PipelinedStep:
    """Every rank must call it."""
    config_type = torchrec.EmbeddingConfig if sequence else torchrec.EmbeddingBagConfig
    collection_type = torchrec.EmbeddingCollection if sequence else torchrec.EmbeddingBagCollection
    sharder = next(sharder for sharder in sharders if sharder.module_type is collection_type)
    world_size, modules, plan = dist.get_world_size(), [], ShardingPlan({})
    for index, tables in enumerate(collections):
        configs = [config_type(t.rows, t.embedding_dim, t.name, feature_names=[t.name]) for t in tables]
        modules.append(collection_type(configs, device=torch.device("meta")))
        weights = sharder.shardable_parameters(modules[-1])
        entries = plan.plan[f"collections.{index}"] = EmbeddingModuleShardingPlan()
        for table in tables:
            is_table_wise = table.sharding_type == ShardingType.TABLE_WISE.value
            layout = partial(sharding_plan.table_wise, table.rank) if is_table_wise else sharding_plan.row_wise
            arguments = weights[table.name], get_local_size(world_size), world_size, device.type, sharder
            entries[table.name] = layout(compute_kernel="fused")(*arguments)
            entries[table.name].sharding_type = table.sharding_type
    return PipelinedStep(EmbeddingOnlyModel(modules), plan, [sharder], device)
