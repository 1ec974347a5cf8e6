"""A workload's unsharded model: its collection, and either a loss that costs nothing or the rest of a DLRM."""

from dataclasses import dataclass

import torch
import torchrec
from torch import Tensor, nn
from torchrec.modules import mc_modules
from torchrec.modules.crossnet import LowRankCrossNet
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mlp import MLP
from torchrec.streamable import Pipelineable

from .workloads import Workload

DENSE_FEATURE_COUNT = 13
META = torch.device("meta")


@dataclass
class Batch(Pipelineable):
    features: torchrec.KeyedJaggedTensor

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return Batch(self.features.to(device, non_blocking=non_blocking))

    def record_stream(self, stream) -> None:
        self.features.record_stream(stream)


def wait_for_output(output):
    """A ZCH collection also returns its remapped features."""
    return (output[0] if isinstance(output, tuple) else output).wait()


class _FixedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return outputs[0].new_empty(())

    @staticmethod
    def backward(ctx, _gradient: Tensor):
        return None, *ctx.gradients


class FreeLoss(nn.Module):
    """Reads nothing and returns stored gradients, so that only the embedding step is timed."""

    def __init__(self) -> None:
        super().__init__()
        self._gradients: list[Tensor] = []

    def forward(self, output) -> tuple[Tensor, None]:
        output = wait_for_output(output)
        is_pooled = isinstance(output, torchrec.KeyedTensor)
        outputs = [output.values()] if is_pooled else [output[key].values() for key in sorted(output)]
        if not self._gradients or any(len(stored) < len(new) for stored, new in zip(self._gradients, outputs)):
            # Ragged sequences vary in length, so there is room for longer ones.
            self._gradients = [torch.randn_like(values).repeat(1 if is_pooled else 2, 1) for values in outputs]
        gradients = self._gradients if is_pooled else [old[: len(new)] for old, new in zip(self._gradients, outputs)]
        return _FixedGradient.apply(gradients, *outputs), None


class DlrmLoss(nn.Module):
    """The bottom layers, cross network, top layers and loss of MLPerf's DLRM-DCNv2, in bfloat16."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        super().__init__()
        width = 128 + sum(table.embedding_dim for table in workload.tables)
        self.bottom = MLP(DENSE_FEATURE_COUNT, [512, 256, 128], device=device)
        top_layers = LowRankCrossNet(width, 3, 512), MLP(width, [1024, 1024, 512, 256]), nn.Linear(256, 1)
        self.top = nn.Sequential(*top_layers).to(device)
        self._dense_features = torch.rand(workload.batch_size, DENSE_FEATURE_COUNT, device=device)
        self._labels = torch.rand(workload.batch_size, 1, device=device).round()

    def forward(self, output) -> tuple[Tensor, None]:
        with torch.autocast(self._labels.device.type, torch.bfloat16):
            dense_output = self.bottom(self._dense_features)  # Overlaps with the embeddings' all-to-all.
            logits = self.top(torch.cat([dense_output, wait_for_output(output).values()], dim=1))
        return nn.functional.binary_cross_entropy_with_logits(logits.float(), self._labels), None


class Model(nn.Module):
    def __init__(self, sparse: nn.Module, loss: nn.Module) -> None:
        super().__init__()
        self.sparse = sparse
        self.loss = loss

    def forward(self, batch: Batch):
        return self.loss(self.sparse(batch.features))


def build_collection(workload: Workload, world_size: int) -> nn.Module:
    config_type = torchrec.EmbeddingConfig if workload.is_sequence else torchrec.EmbeddingBagConfig
    collection_type = torchrec.EmbeddingCollection if workload.is_sequence else torchrec.EmbeddingBagCollection
    configs = [
        config_type(workload.zch_size or table.row_count, table.embedding_dim, f"t{index}", feature_names=[f"f{index}"])
        for index, table in enumerate(workload.tables)
    ]
    collection = collection_type(configs, device=META)
    if not workload.zch_size:
        return collection
    # TorchRec's planner needs `buckets`, and its sharder routes by range over `input_hash_size`.
    modules = {
        config.name: mc_modules.MCHManagedCollisionModule(
            workload.zch_size,
            META,
            mc_modules.DistanceLFU_EvictionPolicy(),
            workload.eviction_interval,
            input_hash_size=table.row_count,
            buckets=world_size,
        )
        for config, table in zip(configs, workload.tables)
    }
    return ManagedCollisionEmbeddingBagCollection(collection, mc_modules.ManagedCollisionCollection(modules, configs))
