"""Checkpointing, one compiled body for a stack, and host offloading. Modules change in place and keep their names."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .chunks import collect_tensors

LAYER_INPUT = "layer_input"


def _run_checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def enable_checkpointing(module: nn.Module) -> None:
    """Keep only the module's inputs for the backward pass."""
    module.forward = functools.partial(_run_checkpointed, module.forward)


def compile_stack(layers: Sequence[nn.Module], checkpointed: bool) -> None:
    """Compile the layers' forward once. Parameters are inputs of the graph, so all layers share it."""
    forward = type(layers[0]).forward

    # A checkpoint around the compiled body could recompute with another graph than its forward pass ran.
    def run_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _run_checkpointed(forward, layer, *args, **kwargs) if checkpointed else forward(layer, *args, **kwargs)

    compiled = torch.compile(run_layer)
    for layer in layers:
        layer.forward = functools.partial(compiled, layer)


def list_offloadable_names(layer: nn.Module) -> list[str]:
    """What `offload_tensors` may name: the arguments of the layer's forward, the first also as "layer_input"."""
    parameters = list(inspect.signature(type(layer).forward).parameters.values())[1:]
    return [LAYER_INPUT, *(entry.name for entry in parameters if entry.kind is entry.POSITIONAL_OR_KEYWORD)]


class HostLink:
    """Copies between a device and the host. On CUDA they run on a separate stream, overlapping the compute.

    A device tensor must outlive the `wait` that follows its copy. `record_stream` would avoid that, but it keeps
    the memory until the host sees the copy end, and the host runs many layers ahead.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def wait_for_compute(self) -> None:
        """Make the copy stream wait for the compute stream."""
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream(self.device))

    def wait(self) -> None:
        """Make the compute stream wait for the copy stream."""
        if self.stream is not None:
            torch.cuda.current_stream(self.device).wait_stream(self.stream)

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """Start copying a tensor that was complete at the last `wait_for_compute`."""
        if self.stream is None:
            # NumPy's allocator emulates host memory, so that torch's profiler records the tensor as freed.
            memory = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
            return self._copy(tensor, memory.view(tensor.dtype).view(tensor.shape))
        return self._copy(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True))

    def to_device(self, host: torch.Tensor, stride: tuple[int, ...]) -> torch.Tensor:
        # A compiled backward pass expects the strides that were saved.
        target = torch.empty_strided(host.shape, stride, dtype=host.dtype, device=self.device)
        self.wait_for_compute()  # The compute may not be done with what this memory held before.
        return self._copy(host, target)

    def _copy(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        with nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
            return target.copy_(source, non_blocking=True)


class _OffloadedActivations:
    """One layer's offloaded tensors. Restoring them also prefetches those of the previous layer."""

    def __init__(self, link: HostLink, layer: int, before: "_OffloadedActivations | None") -> None:
        self.link = link
        self.layer = layer
        self.before = weakref.ref(before) if before and before.layer == layer - 1 else lambda: None
        self.on_host: list[tuple[torch.Tensor, tuple[int, ...]]] = []
        self.fetched: dict[int, torch.Tensor] = {}

    def offload(self, tensor: torch.Tensor) -> int:
        self.on_host.append((self.link.to_host(tensor.detach()), tensor.stride()))
        return len(self.on_host) - 1

    def fetch(self) -> None:
        self.fetched = self.fetched or {index: self.link.to_device(*entry) for index, entry in enumerate(self.on_host)}

    def restore(self, index: int) -> torch.Tensor:
        self.fetch()
        if len(self.fetched) == len(self.on_host):
            self.link.wait()
            if before := self.before():
                before.fetch()
        return self.fetched.pop(index)

    def __del__(self) -> None:
        if self.fetched:  # The backward pass ended early, and a copy may still be writing to these.
            self.link.wait()


class Offloader:
    """Keeps the named inputs of a stack's checkpointed layers on the host between forward and backward."""

    def __init__(self, layers: Sequence[nn.Module], names: Sequence[str], link: HostLink) -> None:
        argument_names = list_offloadable_names(layers[0])
        self.positions = sorted({max(argument_names.index(name) - 1, 0) for name in names})
        self.signature = inspect.signature(type(layers[0]).forward)
        self.link = link
        self.latest: Callable[[], _OffloadedActivations | None] = lambda: None
        for layer_index, layer in enumerate(layers):
            layer.forward = functools.partial(self._forward, layer_index, layer.forward)

    def _forward(self, layer_index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Checkpointing saves positional arguments only.
        bound = self.signature.bind(None, *args, **kwargs)
        bound.apply_defaults()
        args = bound.args[1:]
        chosen = collect_tensors([args[position] for position in self.positions])
        with self._offload_saved_tensors(layer_index, {id(tensor.untyped_storage()) for tensor in chosen}):
            return forward(*args, **bound.kwargs)

    @contextmanager
    def _offload_saved_tensors(self, layer_index: int, chosen: set[int]) -> Iterator[None]:
        activations = _OffloadedActivations(self.link, layer_index, self.latest())
        self.latest = weakref.ref(activations)

        def pack(tensor: torch.Tensor) -> torch.Tensor | int:
            # Copying a broadcast view would materialize it.
            movable = tensor.numel() and 0 not in tensor.stride() and id(tensor.untyped_storage()) in chosen
            return activations.offload(tensor) if movable else tensor.detach()

        def unpack(packed: torch.Tensor | int) -> torch.Tensor:
            return activations.restore(packed) if isinstance(packed, int) else packed

        # The inputs are ready before the layer starts, so their copies overlap it.
        self.link.wait_for_compute()
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                yield
        finally:
            self.link.wait()


def apply_remat(
    tower: nn.Module,
    layers: Sequence[str],
    checkpointed: Sequence[str],
    scanned: bool,
    offloaded: Sequence[str],
    link: HostLink,
    compiler: Callable[[Sequence[nn.Module], bool], None] = compile_stack,
) -> None:
    """Set the tower's remat mode. The planner passes a `link` and a `compiler` that only track memory."""
    stack = [tower.get_submodule(name) for name in layers]
    if scanned:
        compiler(stack, bool(checkpointed))
    else:
        for name in checkpointed:
            enable_checkpointing(tower.get_submodule(name))
    if offloaded:
        Offloader(stack, offloaded, link)
