"""Moves tensors between the ranks that share one copy of a tower."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ...kernels.dense.chunks import tree_map
from ...planner.dense.pipeline import compute_slice_sizes

_HEADER_BYTES = 2048


class TensorSpec(NamedTuple):
    """The metadata from which a receiver allocates a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class TensorMetadataTree:
    """A pytree with each tensor replaced by its `TensorSpec`."""

    def __init__(self, values: object) -> None:
        self.specs: list[TensorSpec] = []
        self.tree = tree_map(self._describe, values)

    def _describe(self, leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        self.specs.append(TensorSpec(tuple(leaf.shape), leaf.dtype, leaf.requires_grad))
        return TensorSpec

    def unflatten(self, tensors: Sequence[torch.Tensor], device: torch.device) -> Any:
        remaining = iter(tensors)

        def fill(leaf: object) -> object:
            return next(remaining) if leaf is TensorSpec else device if isinstance(leaf, torch.device) else leaf

        return tree_map(fill, self.tree)


class PendingSends(NamedTuple):
    """Asynchronous sends, with the buffers that must outlive them."""

    works: list[Any]
    buffers: list[torch.Tensor]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


class PipelineChannel:
    """One direction along the pipeline, between ranks with the same tensor-parallel position.

    NCCL runs a group's transfers between two ranks in order, so opposite directions in one group could wait for
    each other. Each direction therefore has a separate group, as has the hop from one end of the pipeline to the other.
    """

    def __init__(self, mesh: DeviceMesh, device: torch.device, step: int, partitioned: bool, cyclic: bool) -> None:
        stages = mesh.size(0)
        stage = mesh.get_local_rank("stage")
        pipelines = mesh.mesh.flatten(1).T.tolist()
        adjacent_group, wraparound_group = (dist.new_subgroups_by_enumeration(pipelines)[0] for _ in range(2))
        ranks = next(ranks for ranks in pipelines if dist.get_rank() in ranks)
        self.target, self.source = (
            (ranks[peer % stages], adjacent_group if 0 <= peer < stages else wraparound_group)
            for peer in (stage + step, stage - step)
        )
        self.device = device
        self.peers = mesh.get_group("tensor")
        self.parts, self.part = (self.peers.size(), self.peers.rank()) if partitioned else (1, 0)
        # NCCL creates a pair's communicator at their first transfer, which can deadlock while another send is
        # unmatched. So every link transfers once now, in the same order on all ranks.
        token = torch.zeros(1, device=device)
        for sender in range(stages):
            if not (cyclic or 0 <= sender + step < stages):
                continue
            if stage == sender:
                dist.send(token, *self.target)
            elif stage == (sender + step) % stages:
                dist.recv(token, *self.source)
            token.item()  # waits for the device

    def send(self, tensors: Sequence[torch.Tensor], metadata: TensorMetadataTree | None = None) -> PendingSends:
        buffers = []
        if metadata:
            header = pickle.dumps(metadata)
            if len(header) > _HEADER_BYTES:
                raise ValueError(f"too many values cross between two pipeline stages: {metadata.specs}")
            padded = bytearray(header.ljust(_HEADER_BYTES))
            buffers.append(torch.frombuffer(padded, dtype=torch.uint8).to(self.device))
        for tensor in tensors:
            local = (
                tensor.detach().contiguous().view(-1).split(compute_slice_sizes(tensor.numel(), self.parts))[self.part]
            )
            # Cloning the slice lets the rest of the tensor be freed.
            buffers.append(local.clone() if self.parts > 1 else local)
        return PendingSends([dist.isend(buffer, *self.target) for buffer in buffers if buffer.numel()], buffers)

    def receive_description(self) -> TensorMetadataTree:
        header = torch.empty(_HEADER_BYTES, dtype=torch.uint8, device=self.device)
        dist.recv(header, *self.source)
        return pickle.loads(header.cpu().numpy().tobytes())

    def receive(self, spec: TensorSpec) -> torch.Tensor:
        tensor = torch.empty(spec.shape, dtype=spec.dtype, device=self.device)
        sizes = compute_slice_sizes(tensor.numel(), self.parts)
        slices = tensor.view(-1).split(sizes)
        if sizes[self.part]:
            dist.recv(slices[self.part], *self.source)
        if self.parts > 1 and sizes[0] == sizes[-1]:
            dist.all_gather(list(slices), slices[self.part], self.peers)
        elif self.parts > 1:
            # gloo gathers equal sizes only.
            for peer, peer_slice in enumerate(slices):
                dist.broadcast(peer_slice, group=self.peers, group_src=peer)
        return tensor


class TowerReplica:
    """The ranks of one tower replica. Gathers their local batches, and scatters outputs and gradients back."""

    def __init__(self, mesh: DeviceMesh, device: torch.device) -> None:
        replicas = mesh.mesh.transpose(0, 1)
        self.group = dist.new_subgroups_by_enumeration(replicas.flatten(1).tolist())[0]
        self.stages: list[list[int]] = replicas[mesh.get_local_rank("data")].tolist()
        self.size = self.group.size()
        self.device = device

    def check_same_shapes(self, inputs: Sequence[torch.Tensor]) -> None:
        shapes = [tuple(tensor.shape) for tensor in inputs]
        extremes = torch.tensor([hash(tuple(shapes)) // 2], device=self.device) * torch.tensor(
            [1, -1], device=self.device
        )
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        if extremes.sum():
            raise ValueError(
                f"the ranks {self.stages} share a tower, so their inputs must be padded to the same shapes; "
                f"rank {dist.get_rank()} has {shapes} and another differs"
            )

    def gather(self, tensor: torch.Tensor, stages: Sequence[int]) -> torch.Tensor | None:
        """The concatenation of every rank's `tensor` on the ranks of `stages`, and None on the others."""
        joined = None
        for rank in (rank for stage in stages for rank in self.stages[stage]):
            parts = None
            if rank == dist.get_rank():
                joined = tensor.new_empty((self.size * len(tensor), *tensor.shape[1:]))
                parts = list(joined.chunk(self.size))
            dist.gather(tensor.detach().contiguous(), parts, rank, self.group)
        return joined

    def scatter(self, joined: torch.Tensor | None, stage: int, spec: TensorSpec) -> torch.Tensor:
        """Scatter `joined` from the first rank of `stage`, and return this rank's slice."""
        source = self.stages[stage][0]
        local = torch.empty(spec.shape, dtype=spec.dtype, device=self.device)
        parts = list(joined.chunk(self.size)) if joined is not None and source == dist.get_rank() else None
        dist.scatter(local, parts, source, self.group)
        return local

    def broadcast(self, value: Any, stage: int) -> Any:
        objects = [value]
        dist.broadcast_object_list(objects, self.stages[stage][0], self.group, self.device)
        return objects[0]
