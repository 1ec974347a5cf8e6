"""Describes a tower by a module to trace, or by its stated sizes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Protocol

from pydantic import Field, create_model

from ..common.errors import suggest_name
from ..common.records import InputRecord, Integer, Number
from .config import DenseConfig, DenseError, DenseRecord
from .footprint import Footprint, InputFootprint, SegmentFootprint, WeightFootprint
from .granularity import ModuleNode, build_module_tree
from .setup import TowerSetup, resolve_setup

if TYPE_CHECKING:
    from torch import nn

_MAX_LAYER_MODULES = 128  # per layer

Size = Annotated[Integer, Field(ge=0, le=2**50)]


class Tower(Protocol):
    config: DenseConfig
    basis: str

    @property
    def tree(self) -> ModuleNode: ...

    def compute_footprint(self, setup: TowerSetup, device: str) -> Footprint: ...


class DenseTower:
    """A model's dense tower, one rank's example inputs for it, and the options of `DenseConfig`.

    Neither the module nor the examples are changed or copied, and both may be on the meta device.
    """

    basis = "traced"

    def __init__(self, module: "nn.Module", example_inputs: Any, **options: Any) -> None:
        self.module = module
        self.example_inputs = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
        self.config = DenseConfig.parse(options)

    @cached_property
    def tree(self) -> ModuleNode:
        return build_module_tree(self.module)

    def compute_footprint(self, setup: TowerSetup, device: str) -> Footprint:
        from .trace import trace_footprint

        return trace_footprint(self.module, self.example_inputs, setup, device)

    def figures(self, batch_size: int, device: str = "cuda") -> "TowerFigures":
        """For a table list: the average layer's, as traced with no remat or sharding."""
        config = DenseConfig.parse(
            {"layers": self.config.layers, "autocast": self.config.autocast, "remat": "checkpoint"}
        )
        setup = resolve_setup(config, self.tree, 1, batch_size)
        inputs = self.compute_footprint(setup, device).segments[1:-1]
        without_remat = self.compute_footprint(replace(setup, checkpointed=()), device)
        layers = without_remat.segments[1:-1]
        count = len(setup.layers)
        nodes = [node for node in self.tree.walk() if node.name in setup.layers]
        weights = [weight for weight in without_remat.weights if not weight.buffer]
        size = round(sum(weight.size for weight in weights) / self.tree.total_elements)
        ends = [sum(weight.size for weight in weights if weight.segment == end) // size for end in (0, count + 1)]
        return TowerFigures(
            layers=count,
            layer_parameters=sum(node.total_elements for node in nodes) // count,
            layer_flops=sum(layer.forward_flops for layer in layers) / count / batch_size,
            layer_activation_bytes=sum(layer.retained_bytes for layer in layers) // count // batch_size,
            layer_input_bytes=inputs[-1].retained_bytes // batch_size,
            layer_modules=min(max(sum(part.elements > 0 for part in nodes[0].walk()), 1), _MAX_LAYER_MODULES),
            layer_class=nodes[0].kind,
            embedding_parameters=ends[0],
            loss_parameters=ends[1],
            parameter_bytes=size,
        )

    def iter_parameters(self, model: "nn.Module") -> Iterator["nn.Parameter"]:
        return self.module.parameters()


class TowerFigures(DenseRecord):
    """A tower of identical layers, as a table list states it. Activations and FLOPs are per sample."""

    layers: Annotated[Integer, Field(ge=1, le=1024)]
    layer_parameters: Annotated[Size, Field(ge=1)]
    layer_flops: Annotated[Number, Field(ge=0, le=1e21)]  # forward
    layer_activation_bytes: Size  # kept for the backward pass, its input included
    layer_input_bytes: Size
    layer_modules: Annotated[Integer, Field(ge=1, le=_MAX_LAYER_MODULES)] = 1  # those with parameters
    layer_class: Annotated[str, Field(min_length=1, max_length=100)] = "Layer"
    embedding_parameters: Size = 0  # before the layers; the tables are not among them
    loss_parameters: Size = 0  # after the layers
    parameter_bytes: Annotated[Integer, Field(ge=1, le=8)] = 4


# The same keys, each optional, for a command line that changes or completes a table list's figures.
TowerOverrides = create_model(
    "TowerChanges",
    __base__=InputRecord,
    **dict.fromkeys(TowerFigures.model_fields, (Any, None)),  # type: ignore[call-overload]
)


class StatedTower:
    """A tower known only by its figures, and the options of `DenseConfig`."""

    basis = "stated"

    def __init__(self, figures: TowerFigures | dict[str, Any], **options: Any) -> None:
        self.figures = TowerFigures.parse(figures)
        self.config = DenseConfig.parse(options)

    @cached_property
    def tree(self) -> ModuleNode:
        figures = self.figures
        share, remainder = divmod(figures.layer_parameters, figures.layer_modules)

        def create_layer(name: str) -> ModuleNode:
            parts = range(figures.layer_modules)
            children = tuple(ModuleNode(f"{name}.{part}", "Linear", share + (part < remainder)) for part in parts)
            return ModuleNode(name, figures.layer_class, children=children)

        layers = tuple(create_layer(f"layers.{index}") for index in range(figures.layers))
        parts = (
            ModuleNode("embedding", "Linear", figures.embedding_parameters),
            ModuleNode("layers", "ModuleList", children=layers, container=True),
            ModuleNode("loss", "Linear", figures.loss_parameters),
        )
        return ModuleNode("", "Tower", children=parts)

    def iter_parameters(self, model: "nn.Module") -> Iterator["nn.Parameter"]:
        """The stated sizes cover all parameters except the tables'."""
        return model.parameters()

    def compute_footprint(self, setup: TowerSetup, device: str) -> Footprint:
        """Tensor parallelism is taken to split all of a layer but its input, with one all-reduce a pass."""
        figures = self.figures
        remat = setup.config.remat
        split = setup.config.sharding.tensor_parallel
        for name in set(remat.offload_tensors) - {"layer_input"}:
            raise DenseError(f"offload_tensors: stated figures have no {name!r}. {suggest_name(name, ['layer_input'])}")
        if setup.checkpointed not in ((), setup.layers):
            raise DenseError(
                f"stated figures can checkpoint only whole layers; the nearest is {figures.layer_class!r} or 'auto'"
            )
        samples = setup.microbatch_size
        input_bytes = figures.layer_input_bytes * samples
        activation_bytes = max(figures.layer_activation_bytes - figures.layer_input_bytes, 0) * samples // split
        flops = figures.layer_flops * samples / split
        offloaded = input_bytes * bool(remat.offload_tensors)
        layer = SegmentFootprint(
            retained_bytes=input_bytes - offloaded if setup.checkpointed else input_bytes + activation_bytes,
            # Its activations, the gradients of its input and output, and any prefetched input.
            peak=activation_bytes + 3 * input_bytes + offloaded,
            offloaded=((offloaded,) if offloaded else ()),
            forward_flops=flops,
            backward_flops=flops * (3 if setup.checkpointed else 2),
            # Each activation is written and read once going forward, and twice as much moves going back.
            forward_traffic=2 * (input_bytes + activation_bytes),
            backward_traffic=2 * (input_bytes + activation_bytes) * (3 if setup.checkpointed else 2),
            reductions=((input_bytes,) if split > 1 else ()),
        )
        first, stack, last = self.tree.children
        size = figures.parameter_bytes
        weights = [
            WeightFootprint(part.name, -(-part.elements * size // split), index, part.name)
            for index, node in enumerate(stack.children, 1)
            for part in node.children
        ]
        weights += [
            WeightFootprint(end.name, end.elements * size, segment, end.name)
            for end, segment in ((first, 0), (last, figures.layers + 1))
            if end.elements
        ]
        chunks = setup.config.pipeline_stages * setup.config.virtual_stages
        return Footprint(
            segments=(
                SegmentFootprint(retained_bytes=input_bytes, peak=2 * input_bytes),
                *[layer] * figures.layers,
                SegmentFootprint(),
            ),
            weights=tuple(weights),
            inputs=(InputFootprint(figures.layer_input_bytes * setup.batch_size, True, (0,)),),
            boundary_bytes=(input_bytes,) * (chunks - 1),
        )
