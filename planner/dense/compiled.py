"""The memory of a compiled layer, without compiling it.

torch's partitioner decides what is saved. Inductor's fusion is emulated by its main rules: elementwise
results are inlined, costly ones are stored if several kernels need them, a result overwrites a finished input, and
the parts of a concatenation are written straight into it.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.utils.checkpoint import CheckpointPolicy

from ...kernels.dense.chunks import collect_tensors, tree_map
from .memory_tracker import MemoryTracker, is_view
from .private import split_as_inductor

aten = torch.ops.aten
prims = torch.ops.prims
_ALSO_ELEMENTWISE = {prims.convert_element_type, prims.iota, aten.full, aten.select_scatter, aten.slice_scatter}
# From Inductor's StorageBox.should_realize_on_reuse.
_COSTLY_ON_CPU = {aten.exp, aten.sigmoid, aten.log, aten.log1p, aten.log2, aten.log10, aten.tanh}
_MAX_INLINED_READS = 4


class _TensorIndex(int):
    """The index of a tensor among a call's flattened inputs."""


def emulate_scan(layers: Sequence[nn.Module], checkpointed: bool, tracker: MemoryTracker) -> None:
    def mark_recomputed(joint: fx.GraphModule) -> None:
        for node in joint.graph.nodes:
            if checkpointed and node.op == "call_function" and node.meta.get("partitioner_tag") != "is_backward":
                node.meta.update(recompute=CheckpointPolicy.PREFER_RECOMPUTE, ac_graph_id=0)

    template = copy.deepcopy(layers[0])

    def trace(state: dict[str, torch.Tensor], call: object, tensors: dict[int, torch.Tensor]) -> Any:
        order = list(tensors)
        slots = tree_map(lambda x: _TensorIndex(order.index(id(x))) if isinstance(x, torch.Tensor) else x, call)

        def call_functionally(state: dict[str, torch.Tensor], inputs: list[torch.Tensor]) -> Any:
            args, kwargs = tree_map(lambda x: inputs[x] if isinstance(x, _TensorIndex) else x, slots)
            return torch.func.functional_call(template, state, args, kwargs)

        body = split_as_inductor(
            call_functionally, lambda graph, _: _FusionInterpreter(graph, tracker), mark_recomputed
        )
        # The graph keeps the tensors that it was traced with, so those must not be tracked.
        with tracker.suspend_tracking():
            body(state, [torch.empty_like(x, requires_grad=x.requires_grad).clone() for x in tensors.values()])
        return body

    bodies: dict[Any, Any] = {}

    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Like torch.compile, pass each tensor once, and trace again for inputs of another kind.
        passed = collect_tensors((args, kwargs))
        tensors = {id(x): x for x in passed}
        signature = tuple((x.shape, x.dtype, x.requires_grad, list(tensors).index(id(x))) for x in passed)
        state = dict(layer.named_parameters()) | dict(layer.named_buffers())
        if signature not in bodies:
            bodies[signature] = trace(state, (args, kwargs), tensors)
        return bodies[signature](state, list(tensors.values()))

    for layer in layers:
        layer.forward = functools.partial(forward, layer)


def _get_operator(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _has_tag(node: fx.Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def _is_view_node(node: fx.Node) -> bool:
    if getattr(node.target, "__name__", "") == "getitem":
        return _is_view_node(node.all_input_nodes[0])
    return is_view(node.target)


def _is_elementwise(node: fx.Node) -> bool:
    return _has_tag(node, torch.Tag.pointwise) or _get_operator(node) in _ALSO_ELEMENTWISE


def _is_generated_kernel(node: fx.Node) -> bool:
    """Whether Inductor writes this node's kernel itself, and so can compute its inputs there."""
    return _is_elementwise(node) or _has_tag(node, torch.Tag.reduction) or _get_operator(node) is aten.cat


def _find_consumers(node: fx.Node) -> list[fx.Node]:
    return [reader for user in node.users for reader in (_find_consumers(user) if _is_view_node(user) else [user])]


class _FusionInterpreter(fx.Interpreter):
    """Runs a graph on fake tensors, and excludes from the tracker the intermediates that fusion eliminates."""

    _boxed_call = True

    def __init__(self, graph: fx.GraphModule, tracker: MemoryTracker) -> None:
        super().__init__(graph)
        self.tracker = tracker
        self.inlined: set[fx.Node] = set()
        self.sources: dict[fx.Node, set[fx.Node]] = {}  # the stored results that each node reads
        self.last_reader: dict[fx.Node, fx.Node] = {}
        self.stored: dict[fx.Node, Any] = {}  # kept until the kernel that their readers were inlined into
        self._inline(list(graph.graph.nodes))
        self.ready_concatenations: dict[
            fx.Node, list[fx.Node]
        ] = {}  # concatenations whose first part is ready after a node
        for node in graph.graph.find_nodes(op="call_function", target=aten.cat.default):
            parts = [self.sources[part] for part in node.all_input_nodes if part in self.inlined]
            ready = [max(sources) for sources in parts if any(source.op != "placeholder" for source in sources)]
            if ready:
                self.ready_concatenations.setdefault(min(ready), []).append(node)

    def _inline(self, nodes: list[fx.Node]) -> None:
        # Library kernels, such as matrix products, divide the graph into regions that cannot fuse with each other.
        fusion_region: dict[fx.Node, int] = {}
        for node in nodes:
            before = max((fusion_region[source] for source in node.all_input_nodes), default=0)
            fusion_region[node] = before + (
                node.op == "call_function" and not _is_generated_kernel(node) and not _is_view_node(node)
            )
        costly: set[fx.Node] = set()
        for node in nodes:
            inlined_inputs = [
                source for source in node.all_input_nodes if source in self.inlined or _is_view_node(source)
            ]
            stored = set(node.all_input_nodes) - set(inlined_inputs)
            self.sources[node] = stored.union(*(self.sources[source] for source in inlined_inputs))
            on_cpu = all(tensor.is_cpu for tensor in collect_tensors(node.meta.get("val")))
            if (on_cpu and _get_operator(node) in _COSTLY_ON_CPU) or costly.intersection(inlined_inputs):
                costly.add(node)
            readers = _find_consumers(node)
            heavy = node in costly or len(self.sources[node]) > _MAX_INLINED_READS
            shared = len({fusion_region[reader] for reader in readers}) > 1
            if _is_elementwise(node) and all(map(_is_generated_kernel, readers)) and not (heavy and shared):
                self.inlined.add(node)
            if node not in self.inlined and not _is_view_node(node):
                self.last_reader |= dict.fromkeys(self.sources[node], node)

    def __call__(self, values: list[Any]) -> Any:
        placeholders = self.graph.find_nodes(op="placeholder")
        self.stored = {node: value for node, value in zip(placeholders, values) if node in self.last_reader}
        results = self.boxed_run(values)
        self.env.clear()
        return results

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        # Saving and restoring the random state takes no memory worth counting.
        match getattr(target, "__name__", ""):
            case "run_and_save_rng_state":
                return torch.empty(0), args[0](*args[1:], **kwargs)
            case "run_with_rng_state":
                return args[1](*args[2:], **kwargs)
        return target(*args, **kwargs)

    def run_node(self, node: fx.Node) -> Any:
        finished = self._find_reusable_buffer(node)
        traffic = self.tracker.traffic
        if node not in self.inlined and finished is None:
            result = super().run_node(node)
        else:
            with self.tracker.ignore_allocations():
                result = super().run_node(node)
        if finished is not None:
            self.tracker.overwrite(finished, result)
        if _is_generated_kernel(node) and node not in self.inlined:
            touched = [result, *(self.stored[source] for source in self.sources[node])]
            self.tracker.traffic = traffic + sum(tensor.nbytes for tensor in collect_tensors(touched))
        for joined in self.ready_concatenations.get(node, ()):
            self.stored[joined] = torch.empty(joined.meta["val"].nbytes, dtype=torch.uint8)
        self.stored.pop(node, None)
        if node in self.last_reader:
            self.stored[node] = result
        for source in self.sources[node]:
            if self.last_reader.get(source) is node:
                del self.stored[source]
        return result

    def _find_reusable_buffer(self, node: fx.Node) -> torch.Tensor | None:
        if node in self.inlined or not _is_elementwise(node):
            return self.stored.get(node)
        for source in self.sources[node]:
            if source.op != "placeholder" and self.last_reader[source] is node:
                value = self.stored[source]
                if isinstance(value, torch.Tensor) and self.tracker.get_storage_bytes(value) == node.meta["val"].nbytes:
                    return value
        return None
