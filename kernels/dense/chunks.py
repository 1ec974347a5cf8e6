"""Splits a tower's forward graph between layers, so that each chunk can run on another rank."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from ..private import tree_leaves, tree_map

__all__ = ["TowerChunk", "collect_tensors", "split_tower", "tree_map"]


def collect_tensors(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


@dataclass(frozen=True)
class TowerChunk:
    """A graph from the previous chunk's values and the tower's `inputs` to the next chunk's values, or the result."""

    graph: fx.Graph
    inputs: tuple[int, ...]

    @property
    def targets(self) -> set[str]:
        """The modules that it calls and the tensors that it reads."""
        return {str(node.target) for node in self.graph.nodes if node.op in ("call_module", "get_attr")}

    def run(self, tower: nn.Module, values: list[Any]) -> Any:
        """Empties `values`, so that each is freed after its last use."""
        return fx.Interpreter(tower, graph=self.graph).boxed_run(values)


class _StackTracer(fx.Tracer):
    """Traces only the ancestors of the layer stack; all other modules are leaves."""

    proxy_buffer_attributes = True

    def __init__(self, stack: str) -> None:
        super().__init__()
        self.stack = stack + "."

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return not self.stack.startswith(name + ".")


def split_tower(
    tower: nn.Module, layers: Sequence[str], segments: Sequence[Sequence[int]], inputs: int
) -> list[TowerChunk]:
    """One chunk per list in `segments`. Segment 0 precedes the layers, and segment 1 + i starts at layer i."""
    graph = _StackTracer(layers[0].rpartition(".")[0] if layers else "").trace(
        tower, _get_default_arguments(tower, inputs)
    )
    calls = [node for node in graph.nodes if node.op == "call_module" and node.target in layers]
    if [node.target for node in calls] != list(layers):
        raise ValueError(f"it must call each of its {len(layers)} layers once, in order, and makes {len(calls)} calls")
    chunk_by_segment = {segment: chunk for chunk, chunk_segments in enumerate(segments) for segment in chunk_segments}
    arguments = [node for node in graph.nodes if node.op == "placeholder"]
    chunk_by_node: dict[fx.Node, int] = {}
    segment = 0
    for node in graph.nodes:
        segment += node in calls
        if node.op == "output":
            segment = len(layers) + 1
        if node.op not in ("placeholder", "get_attr"):
            chunk_by_node[node] = chunk_by_segment[segment]
        segment += bool(calls) and node is calls[-1]

    def list_boundary_nodes(chunk: int) -> list[fx.Node]:
        return [
            node
            for node in chunk_by_node
            if chunk_by_node[node] < chunk and any(chunk_by_node[user] >= chunk for user in node.users)
        ]

    chunks = []
    for chunk in range(len(segments)):
        chunk_nodes = [node for node in chunk_by_node if chunk_by_node[node] == chunk]
        read = dict.fromkeys(source for node in chunk_nodes for source in node.all_input_nodes)
        used = [node for node in arguments[:inputs] if node in read]
        subgraph = fx.Graph()
        copies: dict[fx.Node, Any] = {
            node: subgraph.placeholder(node.name) for node in list_boundary_nodes(chunk) + used
        }
        copies |= {node: node.args[0] if node.args else None for node in arguments[inputs:]}
        for node in [source for source in read if source.op == "get_attr"] + chunk_nodes:
            copies[node] = subgraph.node_copy(node, copies.__getitem__)
        if chunk < len(segments) - 1:
            subgraph.output(tuple(copies[node] for node in list_boundary_nodes(chunk + 1)))
        chunks.append(TowerChunk(subgraph, tuple(map(arguments.index, used))))
    return chunks


def _get_default_arguments(tower: nn.Module, inputs: int) -> dict[str, Any]:
    """Arguments that the examples leave out keep their defaults, so `if mask is None` traces as it runs."""
    parameters = list(inspect.signature(type(tower).forward).parameters.values())[1 + inputs :]
    return {entry.name: entry.default for entry in parameters}
