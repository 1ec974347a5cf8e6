"""Measures a tower's memory and FLOPs by running its forward and backward on fake tensors."""

import copy
import functools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from ...kernels.dense import remat
from ...kernels.dense.chunks import TowerChunk, collect_tensors, split_tower, tree_map
from ..common.errors import suggest_name
from .autocast import emulate_cuda_autocast
from .compiled import emulate_scan
from .config import DenseError
from .footprint import Footprint, InputFootprint, SegmentFootprint, WeightFootprint
from .granularity import list_module_paths
from .memory_tracker import MemoryTracker
from .pipeline import list_chunk_segments
from .private import DATA_DEPENDENT, FakeTensorMode
from .setup import TowerSetup
from .tensor_parallel import emulate_tensor_parallel, split_linears


def trace_footprint(module: nn.Module, examples: Sequence[object], setup: TowerSetup, device_type: str) -> Footprint:
    """The footprint with the setup's remat and tensor parallelism. Without a GPU, it traces the CPU's kernels."""
    _check_examples(examples, setup)
    config = setup.config
    device = _select_trace_device(device_type)
    for name in config.remat.offload_tensors:
        if name not in (argument_names := remat.list_offloadable_names(module.get_submodule(setup.layers[0]))):
            raise DenseError(
                f"offload_tensors: the scanned layer takes no {name!r}. {suggest_name(name, argument_names)}"
            )
    splits = split_linears(module, setup)
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
    with fake_mode:
        tower = _create_fake_module(module, device)
        inputs = _create_fake_inputs(examples, setup, device)
    chunks = _split_tower(tower, setup, len(inputs)) if config.scheduled else []
    dtype = getattr(torch, config.autocast) if config.autocast else None
    autocast = torch.autocast(device.type, dtype, enabled=dtype is not None)
    rules = emulate_cuda_autocast() if dtype and device.type != device_type else nullcontext()
    try:
        with fake_mode, torch.enable_grad(), rules:
            reductions = emulate_tensor_parallel(tower, splits, config.sharding.tensor_parallel)
            with autocast:
                boundary_bytes = _measure_boundary_bytes(tower, chunks, inputs, setup) if chunks else ()
            recorder = _FootprintRecorder(tower, setup, device)
            recorder.run(inputs, autocast)
    except DATA_DEPENDENT as error:
        raise DenseError(
            f"the tower's shapes depend on its data ({error}), so its memory cannot be traced. Pass lengths as Python "
            "numbers, pad to the longest, or describe it with StatedTower"
        ) from error
    except RuntimeError as error:
        shapes = [tuple(tensor.shape) for tensor in collect_tensors(inputs)]
        hint = " Check tensor_parallel_pairs." if splits and config.sharding.tensor_parallel_pairs else ""
        raise DenseError(f"the tower failed on inputs of shapes {shapes}: {error}.{hint}") from error
    described = tuple(
        InputFootprint(
            sum(tensor.nbytes for tensor in collect_tensors(example)),
            any(tensor.requires_grad for tensor in collect_tensors(fake)),
            tuple(chunk_index for chunk_index, chunk in enumerate(chunks) if index in chunk.inputs),
        )
        for index, (example, fake) in enumerate(zip(examples, inputs))
    )
    return Footprint(recorder.build_segments(reductions), recorder.build_weights(), described, boundary_bytes, splits)


def _select_trace_device(device_type: str) -> torch.device:
    return torch.device(device_type if torch.cuda.is_available() else "cpu")


def _check_examples(examples: Sequence[object], setup: TowerSetup) -> None:
    leading = [len(tensor) for tensor in collect_tensors(examples) if tensor.dim()]
    if setup.config.scheduled:
        if not all(isinstance(x, torch.Tensor) and x.shape[:1] == (setup.batch_size,) for x in examples):
            shapes = [tuple(x.shape) if isinstance(x, torch.Tensor) else type(x).__name__ for x in examples]
            raise DenseError(
                "pipelines, microbatches and tensor parallelism need every input of the tower to be a tensor with "
                f"the batch size, {setup.batch_size}, first; the examples are {shapes}"
            )
    # Jagged values may come with offsets alone, and sequences may come with the batch second.
    elif not any({setup.batch_size, setup.batch_size + 1} & set(tensor.shape) for tensor in collect_tensors(examples)):
        raise DenseError(
            f"the tower's example inputs must be a full batch of {setup.batch_size}, and their lengths are {leading}. "
            "Examples on the meta device take no memory"
        )


def _create_fake_module(module: nn.Module, device: torch.device) -> nn.Module:
    fakes: dict[int, torch.Tensor] = {}
    for part in module.modules():
        for tensor in collect_tensors([value for value in vars(part).values() if not isinstance(value, nn.Module)]):
            if nn.parameter.is_lazy(tensor):
                raise DenseError(f"{type(part).__name__} has no shapes yet; run the tower once, or give its sizes")
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            fakes[id(tensor)] = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
    return copy.deepcopy(module, fakes).train()


def _create_fake_inputs(examples: Sequence[object], setup: TowerSetup, device: torch.device) -> tuple[Any, ...]:
    """Floating-point inputs are taken to come from the tables, unless some are marked with `requires_grad`."""
    marked = any(tensor.requires_grad for tensor in collect_tensors(examples))

    def create_fake(leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        shape = (setup.microbatch_size, *leaf.shape[1:]) if setup.config.scheduled else leaf.shape
        tensor = torch.empty(shape, dtype=leaf.dtype, device=device)
        # The clone is no leaf, so the tower may change it in place.
        return tensor.requires_grad_(leaf.requires_grad if marked else leaf.is_floating_point()).clone()

    return tree_map(create_fake, tuple(examples))


def _split_tower(tower: nn.Module, setup: TowerSetup, inputs: int) -> list[TowerChunk]:
    try:
        return split_tower(tower, setup.layers, list_chunk_segments(setup.layout), inputs)
    except (ValueError, RuntimeError, TypeError) as error:
        raise DenseError(
            f"{type(tower).__name__}.forward cannot be cut between its layers: {error}. Code that branches on a "
            "tensor or its shape belongs in a child module, which is not traced"
        ) from error


def _measure_boundary_bytes(
    tower: nn.Module, chunks: list[TowerChunk], inputs: Sequence[object], setup: TowerSetup
) -> tuple[int, ...]:
    sizes = []
    values = ()
    with torch.no_grad():
        for chunk in chunks:
            sizes.append(sum(tensor.nbytes for tensor in collect_tensors(values)))
            values = chunk.run(tower, [*values, *(inputs[index] for index in chunk.inputs)])
    shapes = [tuple(tensor.shape) for tensor in collect_tensors(values)]
    if not shapes or shapes[0] != () or any(shape[:1] != (setup.microbatch_size,) for shape in shapes[1:]):
        raise DenseError(
            "with pipelines, microbatches or tensor parallelism the tower must return its mean loss, and then only "
            f"tensors with a row for each of the {setup.microbatch_size} samples; it returns shapes {shapes}"
        )
    return tuple(sizes[1:])


class _FakeHostLink(remat.HostLink):
    def __init__(self, device: torch.device, tracker: MemoryTracker) -> None:
        self.device = device
        self.stream = None
        self.tracker = tracker
        self.sent: list[int] = []

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        self.sent.append(tensor.nbytes)
        with self.tracker.ignore_allocations():
            return tensor.clone()


class _FootprintRecorder:
    """Attributes the tracker's counters to segments, and records where each weight is used."""

    def __init__(self, tower: nn.Module, setup: TowerSetup, device: torch.device) -> None:
        self.tower = tower
        self.setup = setup
        self.tracker = MemoryTracker(self._record_read)
        self.link = _FakeHostLink(device, self.tracker)
        self.counters: list[dict[str, Any]] = [defaultdict(int) for _ in range(len(setup.layers) + 2)]
        self.segment = 0
        self.backward = False
        self.start = 0
        self.calls = [""]
        self.segment_by_layer = {name: segment for segment, name in enumerate(setup.layers, 1)}
        self.state = [*tower.named_parameters(remove_duplicate=False), *tower.named_buffers(remove_duplicate=False)]
        self.scopes: dict[int, set[str]] = defaultdict(set)
        self.users: dict[int, set[int]] = {id(tensor): set() for _, tensor in self.state}
        layers = [tower.get_submodule(name) for name in setup.layers]
        options = setup.config.remat
        compiler = functools.partial(emulate_scan, tracker=self.tracker)
        remat.apply_remat(
            tower, setup.layers, setup.checkpointed, options.scanned, options.offload_tensors, self.link, compiler
        )
        for name, module in tower.named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: self.calls.append(name))
            module.register_forward_hook(self._exit_module, always_call=True)
        for segment, layer in enumerate(layers, 1):
            layer.register_forward_pre_hook(functools.partial(self._enter_layer, segment))
            layer.register_forward_hook(functools.partial(self._exit_layer, segment))
        for parameter in tower.parameters():
            if parameter.requires_grad:
                # Stored gradients are budgeted apart, since their size depends on the sharding.
                parameter.register_post_accumulate_grad_hook(lambda owner: setattr(owner, "grad", None))

    def run(self, inputs: Sequence[object], autocast: torch.autocast) -> None:
        with self.tracker:
            with autocast:
                outputs = [tensor for tensor in collect_tensors(self.tower(*inputs)) if tensor.requires_grad]
            self._switch_segment(self.segment)
            self.backward = True
            ends = outputs[:1] if outputs and outputs[0].dim() == 0 else outputs
            torch.autograd.backward(ends, [torch.ones_like(tensor) for tensor in ends])
            self._switch_segment(0)

    def _exit_module(self, *_: object) -> None:
        self.calls.pop()

    def _enter_layer(self, segment: int, *_: object) -> None:
        if not self.backward:
            self._switch_segment(segment)

    def _exit_layer(self, segment: int, layer: nn.Module, args: Any, output: Any) -> None:
        if self.backward:
            return
        for tensor in collect_tensors(output):
            if tensor.requires_grad and not any(tensor is passed for passed in collect_tensors(args)):
                tensor.register_hook(lambda _: self._switch_segment(min(segment, self.segment)))
        if segment == len(self.setup.layers):
            self._switch_segment(segment + 1)

    def _switch_segment(self, segment: int) -> None:
        tracker = self.tracker
        counters = self.counters[self.segment]
        counters["peak"] = max(counters["peak"], tracker.peak)
        direction = "backward" if self.backward else "forward"
        counters[f"{direction}_flops"] += tracker.flops
        counters[f"{direction}_traffic"] += tracker.traffic
        if not self.backward:
            counters["retained_bytes"] += tracker.live - self.start
            counters["offloaded"] = (*counters.get("offloaded", ()), *self.link.sent)
        self.segment = segment
        self.start = tracker.live
        tracker.peak = tracker.live
        tracker.flops = 0
        tracker.traffic = 0
        self.link.sent = []

    def _record_read(self, tensor: torch.Tensor) -> None:
        if not self.backward and id(tensor) in self.users:
            self.users[id(tensor)].add(self.segment)
            self.scopes[id(tensor)].add(self.calls[-1])

    def _find_segment(self, name: str) -> int:
        return next(
            (self.segment_by_layer[part] for part in list_module_paths(name) if part in self.segment_by_layer), 0
        )

    def build_segments(self, exchanged: dict[str, int]) -> tuple[SegmentFootprint, ...]:
        for name, size in exchanged.items():
            counters = self.counters[self._find_segment(name)]
            counters["reductions"] = (*counters.get("reductions", ()), size)
        before = 0
        for counters in self.counters:
            counters["peak"] = max(counters["peak"] - before, 0)
            before += counters["retained_bytes"]
        return tuple(SegmentFootprint(**counters) for counters in self.counters)

    def build_weights(self) -> tuple[WeightFootprint, ...]:
        config = self.setup.config
        chunks = enumerate(list_chunk_segments(self.setup.layout))
        stage_by_segment = {
            segment: chunk % config.pipeline_stages for chunk, segments in chunks for segment in segments
        }
        names: dict[torch.Tensor, list[str]] = defaultdict(list)
        for name, tensor in self.state:
            names[tensor].append(name)
        weights = []
        for tensor, (name, *aliases) in names.items():
            users = sorted(self.users[id(tensor)], reverse=True)
            first_users = {stage_by_segment[segment]: segment for segment in users or [self._find_segment(name)]}
            if len(first_users) > 1 and tensor.requires_grad:
                raise DenseError(
                    f"{name} is used on pipeline stages {sorted(first_users)}, whose copies would drift apart. "
                    "Nearest valid: give each use a separate parameter, or pipeline_stages=1"
                )
            scopes = self.scopes[id(tensor)] | {path.rpartition(".")[0] for path in (name, *aliases)}
            scope = (
                max(set.intersection(*({"", *list_module_paths(scope)} for scope in scopes)), key=len) if users else ""
            )
            kind = tensor.requires_grad, not isinstance(tensor, nn.Parameter), len(tensor) if tensor.dim() else 0
            weights += [
                WeightFootprint(name, tensor.nbytes, first_segment, scope, *kind, tuple(aliases))
                for first_segment in first_users.values()
            ]
        return tuple(weights)
