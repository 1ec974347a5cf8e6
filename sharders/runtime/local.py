"""Dispatch for a collection whose rows are all on this rank: no collective, sort or synchronization."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.types import Awaitable

from ...kernels.batches import joined, used_here
from ...kernels.private import create_profiler_range
from ...kernels.routing import routes
from ..collections.columns import ColumnOrder
from .batch import ERROR_STATUS_COUNT
from .context import Deferred, StepContext
from .dispatch import Dispatcher
from .layout import CollectionLayout
from .lookup import ReceivedRequests


class LocalDispatcher(Dispatcher):
    """A GPU writes the status to pinned host memory, so an invalid batch may be reported a step or two later."""

    def __init__(self, layout: CollectionLayout) -> None:
        super().__init__(layout)
        self._is_cuda = layout.device.type == "cuda"
        self._status = torch.zeros(routes.STATUS_COUNT, dtype=torch.int32, device="cpu", pin_memory=self._is_cuda)
        self._errors = self._status.numpy()[:ERROR_STATUS_COUNT]
        has_fatal_bounds = routes.FATAL_ID in self.table.host_routes[:, routes.BOUNDS_STATUS]
        # FBGEMM's dense TBE does not repair invalid offsets, so its lookup must not start before they are reported.
        self._always_waits = has_fatal_bounds or (layout.is_pooled and any(table.is_dense for table in layout.tables))
        self._waits_for_status = self._is_cuda  # The first batch always waits.
        route_counts = np.bincount(self.table.host_routes[:, routes.STACK_INDEX]).tolist()
        self._stack_routes = list(pairwise(accumulate(route_counts, initial=0)))
        positions = [
            (feature_index, stacked.block.column_offset)
            for feature_index, stacked in zip(layout.route_features, layout.route_blocks)
        ]
        columns = list(zip(positions, self.table.host_routes[:, routes.WIDTH].tolist()))
        self._join_columns = ColumnOrder([[columns[start:stop]] for start, stop in self._stack_routes])
        self._feature_routes: list[list[int]] = [[] for _ in layout.features]
        for route in sorted(range(len(positions)), key=positions.__getitem__):
            self._feature_routes[layout.route_features[route]].append(route)

    def send_requests(self, ctx: StepContext) -> Awaitable[Awaitable[KeyedJaggedTensor]]:
        inputs = ctx.inputs
        ids, ctx.bag_offsets, feature_indices = self.routing_ops.translate_ids(self.table, inputs, self._status)
        if self._waits_for_status:
            torch.cuda.current_stream().synchronize()
            self._waits_for_status = self._always_waits
        if any(self._errors):
            status = self._errors.copy()
            self._errors.fill(0)
            self.reader.report_status(status, "a recent batch" if self._is_cuda else "the batch", inputs)
        id_counts, offsets = [inputs.entry_count], [ctx.bag_offsets]
        if len(self._stack_routes) > 1:
            entry_counts = self.reader.count_route_entries(ctx.features)
            id_counts = np.add.reduceat(entry_counts, [start for start, _ in self._stack_routes]).tolist()
        if not self.layout.is_pooled:
            offsets = list(map(self.unit_offsets.get_offsets, id_counts))
        elif len(self._stack_routes) > 1:
            offsets = [
                ctx.bag_offsets[start * inputs.batch_size : stop * inputs.batch_size + 1] - first_entry
                for (start, stop), first_entry in zip(self._stack_routes, accumulate(id_counts, initial=0))
            ]
        ctx.set_received(ReceivedRequests(ids, id_counts, offsets, feature_indices=feature_indices))
        if self.is_weighted or self.table.has_means:
            ctx.has_pending_weights = True
            ctx.stream_tensors += ctx.bag_offsets, inputs.route_keys, inputs.route_starts
        return Deferred(Deferred, getattr, ctx, "features")

    def deliver_weights(self, ctx: StepContext, features: KeyedJaggedTensor) -> None:
        weights, bags = self.get_entry_weights(ctx, features)
        if self.table.has_means:
            lengths = ctx.bag_offsets.diff().view(self.table.route_count, -1)
            weights = weights / torch.where(self.table.routes[:, routes.IS_MEAN, None] == 1, lengths, 1).view(-1)[bags]
        ctx.received.weights = weights

    def send_replies(self, ctx: StepContext, replies: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        return partial(self._assemble_outputs, ctx, replies)

    def _assemble_outputs(self, ctx: StepContext, replies: Sequence[Tensor]) -> Sequence[Tensor]:
        with create_profiler_range("shardwright::assemble_outputs"):
            replies = list(map(used_here, replies))
            if self.layout.is_pooled:
                return [self._join_columns(*replies)]
            counts = ctx.route_entry_counts.tolist()
            splits = (counts[start:stop] for start, stop in self._stack_routes)
            blocks = list(chain.from_iterable(map(Tensor.split_with_sizes, replies, splits)))
            return [joined([blocks[route] for route in indices], dim=1) for indices in self._feature_routes]

    def send_id_replies(self, ctx: StepContext, values: Tensor) -> Callable[[], Tensor]:
        return lambda: values

    def get_gradient_divisor(self) -> int:
        return 1
