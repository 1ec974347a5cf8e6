"""The state of one batch, and the awaitables that TorchRec's pipelines expect for its phases."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar

import torch
from numpy import ndarray
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.types import Awaitable, LazyAwaitable, LazyGetItemMixin
from torchrec.streamable import Multistreamable

from ...kernels.private import overrides
from ...kernels.routing.routes import Requests, RouteInputs
from .lookup import ReceivedRequests

Result = TypeVar("Result")


@dataclass
class StepContext(Multistreamable):
    """Passed through `input_dist`, `prefetch`, `compute` and `output_dist`. Each field is None until it is set."""

    layout: Any = None  # The one that the batch was routed by.
    features: KeyedJaggedTensor = None  # This rank's batch, with the same number of bags for each key.
    variable_batch: KeyedJaggedTensor | None = None  # The original, if it has variable batch size per feature.
    has_no_samples: bool = False  # `features` then has one empty sample.
    inputs: RouteInputs = None  # type: ignore[assignment]
    route_entry_counts: ndarray = None  # type: ignore[assignment]  # For sequences only.
    bag_offsets: Tensor = None  # type: ignore[assignment]
    requests: Requests = None  # type: ignore[assignment]
    header: ndarray = None  # type: ignore[assignment]  # The headers sent to each rank, then those received.
    has_pending_weights: bool = False  # Per-id weights are read in `compute`, not in `input_dist`.
    reply_weights: Tensor | None = None
    received_weights: Tensor | None = None
    received: ReceivedRequests = None  # type: ignore[assignment]
    stream_tensors: list[Tensor] = field(default_factory=list)  # One for each allocation that a later phase reads.
    input_event: torch.cuda.Event | None = None  # Follows the kernels that write `received`.
    recorded_stream: torch.Stream | None = None

    def set_received(self, received: ReceivedRequests) -> None:
        self.received = received
        if received.ids.is_cuda:
            self.recorded_stream = stream = torch.cuda.current_stream()
            self.input_event = stream.record_event()

    def wait_for_received(self) -> None:
        """Make `received` safe to read on the current stream. TorchRec's semi-sync and fused pipelines do not."""
        if self.input_event is not None:
            stream = torch.cuda.current_stream()
            stream.wait_event(self.input_event)
            if stream != self.recorded_stream:
                self.record_stream(stream)
                self.features.record_stream(stream)

    def record_stream(self, stream: torch.Stream) -> None:
        self.recorded_stream = stream
        for tensor in self.stream_tensors:
            tensor.record_stream(stream)
        self.received.record_stream(stream)


def run_eagerly(function: Callable[..., Result]) -> Callable[..., Result]:
    """Keep a phase out of `torch.compile`'s graphs, and use `no_grad` in place of inference mode.

    FBGEMM's CPU lookup is missing in inference mode, and buffers allocated there could not be used in training.
    """

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Result:
        if not torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        with torch.inference_mode(False), torch.no_grad():
            return function(*args, **kwargs)

    return torch.compiler.disable(call)


class Deferred(Awaitable[Result]):
    """Calls `function(*args)` when it is awaited. Unlike TorchRec's `wait`, it opens no profiler range."""

    def __init__(self, function: Callable[..., Result], *args: Any) -> None:
        self._function = function
        self._args = args

    def wait(self) -> Result:
        return self._function(*self._args)

    _wait_impl = wait


class LazyOutput(LazyGetItemMixin, LazyAwaitable[Result]):
    """A module's output. `function(*args)` runs once, when the output is first used."""

    def __init__(self, function: Callable[..., Result], *args: Any) -> None:
        super().__init__()
        self._call: tuple[Callable[..., Result], tuple[Any, ...]] | None = function, args

    @run_eagerly
    def wait(self) -> Result:
        if self._call is not None:
            (function, args), self._call = self._call, None
            self._output = function(*args)
            for callback in self.callbacks:
                self._output = callback(self._output)
        return self._output

    @overrides(LazyAwaitable)
    def _wait_impl(self) -> Result:
        return self.wait()
