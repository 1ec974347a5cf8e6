"""Three kinds of tower for the dense benchmarks and tests. Each takes embeddings and labels, and returns its loss."""

import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import Topology
from torchrec.distributed.types import ShardingPlan

from shardwright.planner.dense import DenseReservation, DenseTower
from shardwright.sharders import shard_tower

HEAD_WIDTH = 128


class Hstu(nn.Module):
    """Gated pointwise attention, after arXiv:2402.17152."""

    def __init__(self, width):
        super().__init__()
        self.heads = max(2, width // HEAD_WIDTH)
        self.norm = nn.LayerNorm(width)
        self.gate_norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 4 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        gate, *rest = F.silu(self.project(self.norm(x))).chunk(4, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in rest)
        weights = F.silu(query @ key.transpose(-1, -2)).tril() / x.shape[1]
        return x + self.out(self.gate_norm((weights @ value).transpose(1, 2).flatten(2)) * gate)


class Transformer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads = max(2, width // HEAD_WIDTH)
        self.attention_norm = nn.LayerNorm(width)
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        parts = self.project(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Cross(nn.Module):
    """A low-rank cross layer of DCN-V2, arXiv:2008.13535."""

    def __init__(self, width):
        super().__init__()
        rank = min(width // 2, 512)
        self.down = nn.Linear(width, rank, bias=False)
        self.up = nn.Linear(rank, width)

    def forward(self, x, first):
        return first * self.up(self.down(x)) + x


class Tower(nn.Module):
    def __init__(self, layer, width, depth):
        super().__init__()
        self.crossed = layer is Cross
        self.embed = nn.Linear(width, width)
        self.layers = nn.ModuleList(layer(width) for _ in range(depth))
        self.head = nn.Linear(width, 1)

    def forward(self, embeddings, labels):
        x = first = self.embed(embeddings)
        if not self.crossed:
            del first
        for layer in self.layers:
            x = layer(x, first) if self.crossed else layer(x)
        return F.mse_loss(self.head(x).squeeze(-1), labels)


def create_inputs(*shape, device="cpu"):
    return torch.randn(shape, device=device, requires_grad=True), torch.randn(shape[:-1], device=device)


def plan_tower(tower, batch, topology=None, **options):
    """The tower, run as its options say on the batch's device, and its plan."""
    device = batch[0].device
    topology = topology or Topology(world_size=dist.get_world_size(), compute_device=device.type)
    plan = DenseReservation(DenseTower(tower, batch, **options)).plan(topology, len(batch[0]), tower)
    model = DistributedModelParallel(tower, device=device, plan=ShardingPlan({}), sharders=[], init_data_parallel=False)
    shard_tower(model, plan)
    return model, plan


def measure_peak_bytes(profiler):
    """The most that torch had allocated at once while a `profile(profile_memory=True)` ran."""
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
