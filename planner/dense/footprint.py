"""The cost of one microbatch on one tensor-parallel rank, before FSDP or pipelining. Sizes are in bytes."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class SegmentFootprint:
    """One segment of a tower: the operations before the layers, one layer, or the operations after them."""

    retained_bytes: int = 0  # growth of live memory over its forward pass
    peak: int = 0  # its highest live memory in either pass, above what earlier segments retain
    offloaded: tuple[int, ...] = ()  # the size of each tensor that is offloaded to the host
    forward_flops: float = 0
    backward_flops: float = 0  # with any recomputation
    forward_traffic: int = 0  # through memory, by all but matrix products and attention
    backward_traffic: int = 0
    reductions: tuple[int, ...] = ()  # tensor-parallel all-reduces in each pass


@dataclass(frozen=True)
class WeightFootprint:
    """A parameter or buffer. `scope` is the deepest module whose forward sees every use of it."""

    name: str
    size: int
    segment: int
    scope: str
    trained: bool = True
    buffer: bool = False
    rows: int | None = None  # FSDP shards dimension 0; 0 for a scalar
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class InputFootprint:
    """One of the tower's inputs, for one rank's batch, and the chunks that read it."""

    size: int
    differentiable: bool
    chunks: tuple[int, ...]


@dataclass(frozen=True)
class Footprint:
    segments: tuple[SegmentFootprint, ...]
    weights: tuple[WeightFootprint, ...]
    inputs: tuple[InputFootprint, ...] = ()
    boundary_bytes: tuple[int, ...] = ()  # the output of each chunk but the last
    split_linears: dict[str, str] = field(default_factory=dict)
