"""Runs a tower as a schedule of microbatches, behind an ordinary forward and backward.

Fused tables update themselves in every backward pass, so they must stay out of the schedule. The schedule runs
in the tower's forward, on detached inputs; the backward then passes the tables one gradient for the step.
"""

import functools
import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ...kernels.dense.chunks import TowerChunk, collect_tensors, split_tower
from ...kernels.private import share_state
from ...kernels.seeds import own_random_numbers
from ...planner.dense.granularity import is_within_module
from ...planner.dense.pipeline import (
    PipelineAction,
    build_schedule,
    find_closest,
    list_chunk_segments,
    list_microbatch_counts,
)
from ...planner.dense.setup import TowerSetup
from .links import PendingSends, PipelineChannel, TensorMetadataTree, TensorSpec, TowerReplica


class PipelineStage(nn.Module):
    """A wrapper of the tower, with the same parameters, that runs one chunk per call. It is FSDP's root."""

    def __init__(self, tower: nn.Module, setup: TowerSetup, inputs: int, stage_index: int) -> None:
        super().__init__()
        self.__dict__["tower"] = tower
        share_state(self, tower)
        self.index = stage_index
        self.stages = setup.config.pipeline_stages
        self.inputs = inputs
        # Tracing fixes the tower's own `if self.training`, so each mode has its graphs.
        self.graphs: dict[bool, list[TowerChunk]] = {}
        modes = [(module, module.training) for module in tower.modules()]
        for training in False, True:
            self.graphs[training] = split_tower(
                tower.train(training), setup.layers, list_chunk_segments(setup.layout), inputs
            )
        for module, training in modes:
            module.training = training

    @property
    def chunks(self) -> list[TowerChunk]:
        return self.graphs[self.__dict__["tower"].training]

    def select_local_names(self, names: Sequence[str]) -> set[str]:
        """The parameters and buffers that this stage uses. The first stage also keeps those that none uses."""
        users: dict[str, set[int]] = {}
        for chunks in self.graphs.values():
            for chunk_index, chunk in enumerate(chunks):
                for target in chunk.targets:
                    users.setdefault(target, set()).add(chunk_index % self.stages)

        def get_stages(name: str) -> set[int]:
            return {
                stage for target, stages in users.items() if is_within_module(name, target) for stage in stages
            } or {0}

        return {name for name in names if self.index in get_stages(name)}

    def forward(self, chunk: int, take_values: Callable[[], list[object]]) -> Any:
        return self.chunks[chunk].run(self.__dict__["tower"], take_values())


class _ChunkInput(torch.autograd.Function):
    """Starts a chunk's graph at a received tensor. Unlike a leaf, the output can be modified in place or offloaded."""

    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, boxed: list[torch.Tensor], gradient: list[torch.Tensor]
    ) -> torch.Tensor:
        ctx.gradient = gradient
        return boxed.pop().detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, ...]:
        ctx.gradient.extend(gradients)
        return None, None, None


class _ApplyGradients(torch.autograd.Function):
    """Returns the gradients that the schedule computed, multiplied by the gradient of the loss."""

    @staticmethod
    def forward(
        ctx: Any,
        loss: torch.Tensor,
        dense: list[tuple[nn.Parameter, torch.Tensor]],
        input_gradients: list[torch.Tensor | None],
        *inputs: torch.Tensor,
    ) -> torch.Tensor:
        ctx.pending = dense, input_gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *scales: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if ctx.pending is None:
            raise RuntimeError("a pipelined tower's loss can be differentiated only once")
        (dense, input_gradients), ctx.pending = ctx.pending, None
        while dense:
            parameter, gradient = dense.pop()
            _get_local_tensor(gradient).mul_(scales[0])
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        return (
            None,
            None,
            None,
            *(None if gradient is None else gradient.mul_(scales[0]) for gradient in input_gradients),
        )


def _get_local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class PipelineRunner:
    """Replaces the tower's forward. Every rank gets the mean loss over its copy of the tower."""

    def __init__(self, stage: PipelineStage, setup: TowerSetup, mesh: DeviceMesh, device: torch.device) -> None:
        config = setup.config
        self.stage = stage
        self.setup = setup
        self.device = device
        self.replica = TowerReplica(mesh, device)
        cyclic = config.virtual_stages > 1
        self.forward_channel = PipelineChannel(mesh, device, 1, config.is_partitioned(config.pipe_partitioned), cyclic)
        self.backward_channel = PipelineChannel(
            mesh, device, -1, config.is_partitioned(config.grad_partitioned), cyclic
        )
        self.data_parallel_group = mesh.get_group("data") if config.sharding.strategy == "replicated" else None
        self.tensor_parallel_group = mesh.get_group("tensor")
        # Adding the rank keeps dropout distinct between copies when all ranks were seeded alike.
        seed = torch.tensor(torch.initial_seed() % 2**62 + dist.get_rank(), device=device)
        dist.broadcast(seed, group=self.tensor_parallel_group, group_src=0)
        # A stage with no parameters in its first chunk would otherwise create this communicator during a send.
        dist.all_reduce(torch.zeros(1, device=device), group=mesh.get_group("data"))
        self.seeds = random.Random(int(seed))

    def __call__(self, *inputs: torch.Tensor) -> Any:
        if len(inputs) != self.stage.inputs or not all(isinstance(tensor, torch.Tensor) for tensor in inputs):
            kinds = [type(value).__name__ for value in inputs]
            raise TypeError(f"the tower was planned for {self.stage.inputs} tensors, and got {kinds}")
        kind = self.device.type
        if torch.is_grad_enabled() and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.half:
            raise ValueError("this tower runs its backward pass before the loss is scaled: use bfloat16, not float16")
        self.replica.check_same_shapes(inputs)
        parameters = list(self.stage.parameters())
        previous_gradients = [parameter.grad for parameter in parameters]
        self.stage.zero_grad()
        step = _PipelineStep(self, inputs)
        with self._share_rng_state():
            step.run()
        if isinstance(self.stage, FSDPModule):
            # Without a backward pass, FSDP leaves its root gathered.
            self.stage.reshard()
        dense = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
        for parameter, gradient in zip(parameters, previous_gradients):
            parameter.grad = gradient
        loss, *outputs = step.collect_results()
        if torch.is_grad_enabled():
            self._average_gradients([gradient for _, gradient in dense])
            loss = _ApplyGradients.apply(loss.requires_grad_(), dense, step.collect_input_gradients(), *inputs)
        return step.output_metadata.unflatten([loss, *outputs], self.device)

    def _share_rng_state(self) -> AbstractContextManager[None]:
        """Tensor-parallel peers repeat the same unsplit work, so they must draw the same dropout masks."""
        return (
            own_random_numbers(self.device, self.seeds.getrandbits(62))
            if self.tensor_parallel_group.size() > 1
            else nullcontext()
        )

    @torch.no_grad()
    def _average_gradients(self, gradients: list[torch.Tensor]) -> None:
        if self.data_parallel_group is not None and self.data_parallel_group.size() > 1:
            shares = [_get_local_tensor(gradient).div_(self.data_parallel_group.size()) for gradient in gradients]
            for work in [dist.all_reduce(share, group=self.data_parallel_group, async_op=True) for share in shares]:
                work.wait()


class _PipelineStep:
    """Runs this rank's schedule for one batch."""

    def __init__(self, pipeline: PipelineRunner, inputs: Sequence[torch.Tensor]) -> None:
        self.pipeline = pipeline
        self.stage = pipeline.stage
        self.replica = pipeline.replica
        self.chunks = self.stage.chunks
        self.training = torch.is_grad_enabled()
        self.specs = TensorMetadataTree(list(inputs)).specs
        self.count = self._select_microbatch_count(len(inputs[0]) * self.replica.size)
        self.readers = [
            sorted(
                {
                    stage_index % self.stage.stages
                    for stage_index, chunk in enumerate(self.chunks)
                    if index in chunk.inputs
                }
            )
            for index in range(len(inputs))
        ]
        self.joined = [self.replica.gather(tensor, stages) for tensor, stages in zip(inputs, self.readers)]
        self.gradients = [
            torch.zeros_like(joined) if joined is not None and spec.requires_grad and self.training else None
            for joined, spec in zip(self.joined, self.specs)
        ]
        self.anchor = torch.zeros((), requires_grad=True)
        self.input_metadata: dict[int, TensorMetadataTree] = {}
        self.pending_backward: dict[tuple[int, int], tuple[Any, ...]] = {}
        self.pending_sends = PendingSends([], [])
        self.outputs: list[list[torch.Tensor]] = []
        self.output_metadata = TensorMetadataTree(None)

    def _select_microbatch_count(self, samples: int) -> int:
        """The planned number or, for a batch of another size such as an epoch's last, the nearest that divides it."""
        setup = self.pipeline.setup
        return find_closest(setup.microbatches, list_microbatch_counts(setup.config, samples))

    def run(self) -> None:
        virtual_stages = self.pipeline.setup.config.virtual_stages
        for action in build_schedule(self.stage.index, self.stage.stages, virtual_stages, self.count):
            # A weight cast for an earlier pass would get its gradient after FSDP had collected the others.
            torch.clear_autocast_cache()
            if not action.backward:
                self._forward(action)
            elif self.training:
                with torch.autocast(self.pipeline.device.type, enabled=False):
                    self._backward(action)
        for *_, pending_sends in self.pending_backward.values():
            pending_sends.wait()
        self.pending_sends.wait()

    def _enter(
        self, tensor: torch.Tensor, spec: TensorSpec, slots: list[tuple[TensorSpec, list[torch.Tensor]]]
    ) -> torch.Tensor:
        slots.append((spec, []))
        return _ChunkInput.apply(self.anchor, [tensor], slots[-1][1]) if spec.requires_grad else tensor

    def _forward(self, action: PipelineAction) -> None:
        _, chunk_index, microbatch = action
        forward_channel = self.pipeline.forward_channel
        values = []
        received: list[tuple[TensorSpec, list[torch.Tensor]]] = []
        read: list[tuple[TensorSpec, list[torch.Tensor]]] = []
        if chunk_index:
            if microbatch == 0:
                self.input_metadata[chunk_index] = forward_channel.receive_description()
            metadata = self.input_metadata[chunk_index]
            values += metadata.unflatten(
                [self._enter(forward_channel.receive(spec), spec, received) for spec in metadata.specs],
                self.pipeline.device,
            )
        for index in self.chunks[chunk_index].inputs:
            # A copy, since views share one version counter and a chunk may change its input in place.
            values.append(
                self._enter(self._get_microbatch(self.joined[index], microbatch).clone(), self.specs[index], read)
            )
        # FSDP's root would hold a list argument, and so its tensors, until the chunk ends.
        result = self.stage(chunk_index, lambda: values)
        tensors = collect_tensors(result)
        if chunk_index < len(self.chunks) - 1:
            pending_sends = forward_channel.send(tensors, TensorMetadataTree(result) if microbatch == 0 else None)
        else:
            self.output_metadata = TensorMetadataTree(result)
            pending_sends = PendingSends([], [])
            self.outputs.append([tensor.detach() for tensor in tensors])
            tensors = tensors[:1]
        # The graph's edges are enough for the backward pass, so the outputs themselves can be freed.
        ends = [
            (get_gradient_edge(tensor), *TensorMetadataTree(tensor).specs) for tensor in tensors if tensor.requires_grad
        ]
        self.pending_backward[chunk_index, microbatch] = ends, received, read, pending_sends

    def _backward(self, action: PipelineAction) -> None:
        _, chunk_index, microbatch = action
        backward_channel = self.pipeline.backward_channel
        device = self.pipeline.device
        ends, received, read, pending_sends = self.pending_backward.pop((chunk_index, microbatch))
        if chunk_index < len(self.chunks) - 1:
            gradients = [backward_channel.receive(spec) for _, spec in ends]
        else:
            gradients = [torch.full(spec.shape, 1 / self.count, dtype=spec.dtype, device=device) for _, spec in ends]
        pending_sends.wait()
        del pending_sends
        if ends:
            torch.autograd.backward([edge for edge, _ in ends], gradients)
        del gradients
        for index, (_, slot) in zip(self.chunks[chunk_index].inputs, read):
            if slot:
                # TorchRec expects the gradient of each rank's local mean loss, and averages over the ranks itself.
                self._get_microbatch(self.gradients[index], microbatch).add_(slot.pop(), alpha=self.replica.size)
        if chunk_index:
            self.pending_sends.wait()
            self.pending_sends = backward_channel.send(
                [
                    slot.pop() if slot else torch.zeros(spec.shape, dtype=spec.dtype, device=device)
                    for spec, slot in received
                    if spec.requires_grad
                ]
            )

    def _get_microbatch(self, joined: torch.Tensor | None, microbatch: int) -> torch.Tensor:
        assert joined is not None
        return joined.chunk(self.count)[microbatch]

    def collect_results(self) -> list[torch.Tensor]:
        """The mean loss, then this rank's rows of each further output."""
        last = self.stage.stages - 1
        size = self.replica.size
        self.output_metadata = self.replica.broadcast(self.output_metadata, last)
        joined: list[Any] = [None] * len(self.output_metadata.specs)
        if self.outputs:
            losses, *others = zip(*self.outputs)
            joined = [torch.stack(losses).mean().repeat(size), *map(torch.cat, others)]
        loss, *specs = self.output_metadata.specs
        local_specs = [spec._replace(shape=(spec.shape[0] * self.count // size, *spec.shape[1:])) for spec in specs]
        results = [
            self.replica.scatter(rows, last, spec)
            for rows, spec in zip(joined, [loss._replace(shape=(1,)), *local_specs])
        ]
        return [results[0].reshape(loss.shape), *results[1:]]

    def collect_input_gradients(self) -> list[torch.Tensor | None]:
        input_gradients: list[torch.Tensor | None] = []
        for joined, stages, spec in zip(self.gradients, self.readers, self.specs):
            parts = [self.replica.scatter(joined, stage, spec) for stage in stages if spec.requires_grad]
            input_gradients.append(functools.reduce(torch.Tensor.add_, parts) if parts else None)
        return input_gradients
