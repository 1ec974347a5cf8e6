"""The interface between a collection and the two ways in which its requests reach the TBEs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.types import Awaitable

from ...kernels.routing.routes import get_entry_bags, get_entry_positions
from .batch import BatchReader
from .context import StepContext
from .layout import CollectionLayout
from .lookup import UnitOffsets
from .primitives import get_primitives


class Dispatcher(ABC):
    def __init__(self, layout: CollectionLayout) -> None:
        self.layout = layout
        self.table = layout.route_table
        self.reader = BatchReader(layout)
        self.is_weighted = layout.tables[0].config.is_weighted
        self.routing_ops, self.pooling_ops = get_primitives(layout.device)
        self.unit_offsets = UnitOffsets(self.table.id_dtype, layout.device)

    @abstractmethod
    def send_requests(self, ctx: StepContext) -> Awaitable[Awaitable[KeyedJaggedTensor]]:
        """After both waits, `ctx.received` is set. The result is `ctx.features`."""

    @abstractmethod
    def deliver_weights(self, ctx: StepContext, features: KeyedJaggedTensor) -> None:
        """Apply the per-id weights of `features`, with their gradient, if `ctx.has_pending_weights`."""

    @abstractmethod
    def send_replies(self, ctx: StepContext, replies: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """The returned function gives the fp32 pooled output, or a matrix for each sequence feature."""

    @abstractmethod
    def send_id_replies(self, ctx: StepContext, values: Tensor) -> Callable[[], Tensor]:
        """`values` has one for each of `ctx.received.ids`. The returned function gives one for each entry."""

    @abstractmethod
    def get_gradient_divisor(self) -> int:
        """Return the number by which an output's gradient is divided on its way to the tables."""

    def get_entry_weights(self, ctx: StepContext, features: KeyedJaggedTensor) -> tuple[Tensor, Tensor]:
        """Return each entry's weight, which is 1 in a batch without weights, and its bag."""
        inputs, weights = ctx.inputs, features.weights_or_none()
        bags = get_entry_bags(ctx.bag_offsets, inputs.entry_count)
        if not self.is_weighted or weights is None or not weights.is_floating_point():
            return torch.ones_like(bags, dtype=torch.float32), bags
        if weights.shape != inputs.ids.shape:
            raise ValueError(
                f"The batch has {len(inputs.ids)} values, but weights of the shape {tuple(weights.shape)}."
            )
        return weights.float().index_select(0, get_entry_positions(inputs, bags // inputs.batch_size)), bags
