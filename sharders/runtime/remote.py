"""Dispatch across ranks. A step has four all-to-alls (counts, ids, replies, gradients) and one synchronization."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from numpy import ndarray
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.types import Awaitable, QuantizedCommCodecs

from ...kernels.pooling.ops import OutputLayout, ReplyMap
from ...kernels.private import create_profiler_range
from ...kernels.routing import routes
from ...kernels.routing.routes import STATUS_COUNT
from ...kernels.tbe.options import accumulates_gradients
from ..optim.loss_scaling import reject_loss_scaling
from .batch import ERROR_STATUS_COUNT
from .collectives import DifferentiableAllToAll, start_all_to_all
from .context import Deferred, StepContext, run_eagerly
from .dispatch import Dispatcher
from .layout import CollectionLayout
from .lookup import ReceivedRequests
from .messages import MessageFormat, transpose_parts
from .replies import AssembleOutputs, ReplyChannel, ReplyTransfer, SendReplies

SENT, RECEIVED = range(2)  # The first index of `StepContext.header`.


class RemoteDispatcher(Dispatcher):
    """Per-id weights that need a gradient, or that a feature processor makes, take two more all-to-alls."""

    def __init__(
        self, layout: CollectionLayout, local_stack_indices: Sequence[int], codecs: QuantizedCommCodecs | None
    ) -> None:
        super().__init__(layout)
        table = self.table
        self._group = layout.group.process_group
        self._channel = ReplyChannel(table, _create_output_layout(layout), self.pooling_ops, self._group, codecs)
        self._id_columns = slice(STATUS_COUNT, STATUS_COUNT + table.stack_count)
        self._request_columns = slice(STATUS_COUNT + table.stack_count, None)
        self._local_stack_indices = np.array(local_stack_indices, np.int64)
        self._local_widths = table.host_stack_widths[self._local_stack_indices]
        # By whether the message has weights.
        self._formats = [MessageFormat(table, 2 * table.has_raw_ids + extra, local_stack_indices) for extra in (0, 1)]
        self._feature_routes = np.unique(layout.route_features, return_index=True)[1]
        self._no_replies = torch.empty(0, device=layout.device)
        self._gradient_anchor = torch.zeros((), device=layout.device, requires_grad=True)
        trained_tables = (spec for spec in layout.tables if not (spec.is_frozen or spec.is_dense))
        if not all(accumulates_gradients(spec.fused_params) for spec in trained_tables):
            reject_loss_scaling([self._gradient_anchor])  # So that a rank without a TBE raises too.
        # Only the backward pass unlocks the rows of a prefetching cache.
        self._needs_backward = any(
            not spec.is_frozen or spec.fused_params.get("prefetch_pipeline") for spec in layout.tables
        )

    def get_gradient_divisor(self) -> int:
        return self._channel.get_gradient_divisor()

    def send_requests(self, ctx: StepContext) -> Awaitable[Awaitable[KeyedJaggedTensor]]:
        table = self.table
        header = ctx.inputs.ids.new_zeros(2, table.world_size, table.header_width, dtype=torch.int32)
        sent_header, received_header = header.unbind()
        ctx.requests = requests = self.routing_ops.build_requests(table, ctx.inputs, sent_header)
        ctx.bag_offsets = requests.bag_offsets
        if self.is_weighted and torch.is_grad_enabled() and getattr(ctx.features.weights_or_none(), "requires_grad", 0):
            sent_header[:, routes.WEIGHTS_REQUIRE_GRAD] = 1
        work = dist.all_to_all_single(received_header, sent_header, group=self._group, async_op=True)
        return Deferred(self._send_ids, ctx, header, work)

    @run_eagerly
    def _send_ids(self, ctx: StepContext, header: Tensor, work: dist.Work) -> Awaitable[KeyedJaggedTensor]:
        with create_profiler_range("shardwright::send_ids"):
            work.wait()
            ctx.header = header.cpu().numpy().astype(np.int64)  # The step's only synchronization.
            statuses = ctx.header[RECEIVED, :, :STATUS_COUNT]
            if np.count_nonzero(statuses):
                for rank in np.flatnonzero(statuses[:, :ERROR_STATUS_COUNT].any(1)):
                    self.reader.report_status(statuses[rank], f"the batch of rank {rank}", ctx.inputs)
                ctx.has_pending_weights |= bool(statuses[:, routes.WEIGHTS_REQUIRE_GRAD].any())
            requests = ctx.requests
            ids = requests.ids
            fields = [ids if ids.dtype == torch.int32 else ids.view(torch.int32)]
            if requests.feature_indices is not None and requests.counts is not None:
                fields += requests.feature_indices, requests.counts
            weights = (
                self._split_weights(ctx, ctx.features) if self.is_weighted and not ctx.has_pending_weights else None
            )
            if weights is not None:
                fields.append(weights.detach().view(torch.int32))
            if requests.lengths is not None:
                fields.append(requests.lengths)
            message_format = self._formats[weights is not None]
            word_counts = message_format.count_words(ctx.header)
            field_counts = np.add.reduce(word_counts, 3)
            message = message_format.pack_fields(fields, field_counts[SENT].T)
            input_splits, output_splits = np.add.reduce(field_counts, 2).tolist()
            wait_for_words = start_all_to_all(message, input_splits, output_splits, self._group)
            ctx.stream_tensors += requests.bag_offsets, requests.entry_addresses
            if requests.sorted_entries is not None:
                ctx.stream_tensors.append(requests.sorted_entries)
            if ctx.has_pending_weights:
                ctx.stream_tensors += ctx.inputs.route_keys, ctx.inputs.route_starts
            return Deferred(self._receive_ids, ctx, wait_for_words, word_counts[RECEIVED], weights is not None)

    @run_eagerly
    def _receive_ids(
        self, ctx: StepContext, wait_for_words: Callable[[], Tensor], word_counts: ndarray, has_weights: bool
    ) -> KeyedJaggedTensor:
        with create_profiler_range("shardwright::receive_ids"):
            words = wait_for_words()
            ids, *fields = self._formats[has_weights].unpack_fields(words, word_counts)
            totals = np.add.reduce(ctx.header[RECEIVED])
            id_counts = totals[self._id_columns][self._local_stack_indices].tolist()
            if self.table.has_bag_requests:
                lengths = fields.pop().split_with_sizes(
                    totals[self._request_columns][self._local_stack_indices].tolist()
                )
                offsets = list(map(torch.ops.fbgemm.asynchronous_complete_cumsum, lengths))
            else:
                offsets = list(map(self.unit_offsets.get_offsets, id_counts))
            weights = fields.pop().view(torch.float32) if has_weights else None
            if self.table.id_dtype != torch.int32:
                ids = ids.view(self.table.id_dtype) if ids.shape[0] else ids.long()
            feature_indices, counts = fields or (None, None)
            ctx.set_received(ReceivedRequests(ids, id_counts, offsets, weights, feature_indices, counts))
            ctx.stream_tensors.append(words)
            return ctx.features

    def _split_weights(self, ctx: StepContext, features: KeyedJaggedTensor) -> Tensor | None:
        """Set the weights that this rank applies to replies, and return those that the owners apply to the ids sent."""
        weights, bags = self.get_entry_weights(ctx, features)
        table = self.table
        if table.has_id_requests:
            is_bag_request = table.routes[:, routes.REQUEST_KIND][bags // ctx.inputs.batch_size] == routes.BAG
            ctx.reply_weights = weights.masked_fill(is_bag_request, 1)
            ctx.stream_tensors.append(ctx.reply_weights)
            weights = weights.where(is_bag_request, 1)
        sent_count = ctx.header[SENT, :, self._id_columns].sum()
        return weights.index_select(0, ctx.requests.id_entries[:sent_count]) if table.has_bag_requests else None

    def deliver_weights(self, ctx: StepContext, features: KeyedJaggedTensor) -> None:
        if (weights := self._split_weights(ctx, features)) is None:
            return
        if ctx.header[RECEIVED, :, routes.WEIGHTS_REQUIRE_GRAD].any():  # Then every rank sends their gradients back.
            weights = weights + self._gradient_anchor
        id_counts = ctx.header[:, :, self._id_columns]
        input_splits, output_splits = id_counts.sum(2).tolist()
        ctx.received_weights = DifferentiableAllToAll.apply(
            weights, input_splits, output_splits, self._group, self.get_gradient_divisor()
        )
        if len(self._local_stack_indices):
            messages = ctx.received_weights.split_with_sizes(output_splits)
            ctx.received.weights = transpose_parts(messages, id_counts[RECEIVED][:, self._local_stack_indices])

    def send_replies(self, ctx: StepContext, replies: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        request_counts = ctx.header[:, :, self._request_columns]
        requester_splits, owner_splits = (request_counts @ self.table.host_stack_widths).tolist()
        message = replies[0].view(-1) if replies else self._no_replies
        if len(replies) > 1:
            sizes = request_counts[RECEIVED][:, self._local_stack_indices] * self._local_widths
            message = transpose_parts([reply.view(-1) for reply in replies], sizes.T)
        dependency = ctx.received_weights
        if (dependency is None or not dependency.requires_grad) and self._needs_backward:
            dependency = None if message.requires_grad else self._gradient_anchor
        transfer = ReplyTransfer(self._channel, owner_splits, requester_splits)
        return partial(self._assemble_outputs, ctx, transfer, SendReplies.apply(transfer, message, dependency))

    def _assemble_outputs(self, ctx: StepContext, transfer: ReplyTransfer, token: Tensor) -> Sequence[Tensor]:
        with create_profiler_range("shardwright::assemble_outputs"):
            requests, inputs, widths = ctx.requests, ctx.inputs, self._channel.output_layout.widths
            totals = np.add.reduce(ctx.header[SENT]).tolist()
            # All entries read a reply, except those that follow the first of a bag's request.
            reader_count = inputs.entry_count - sum(totals[self._id_columns]) + sum(totals[self._request_columns])
            reply_map = ReplyMap(
                *(requests.bag_offsets, requests.entry_addresses, requests.sorted_entries, ctx.reply_weights),
                *(inputs.batch_size, inputs.entry_count, reader_count, sum(transfer.requester_splits)),
            )
            heights = (
                [inputs.batch_size] if self.table.is_pooled else ctx.route_entry_counts[self._feature_routes].tolist()
            )
            return AssembleOutputs.apply(token, ctx.reply_weights, transfer, reply_map, list(zip(heights, widths)))

    def send_id_replies(self, ctx: StepContext, values: Tensor) -> Callable[[], Tensor]:
        id_counts = ctx.header[:, :, self._id_columns]
        if len(self._local_stack_indices) > 1:
            by_stack = values.split_with_sizes(ctx.received.id_counts)
            values = transpose_parts(by_stack, id_counts[RECEIVED][:, self._local_stack_indices].T)
        output_splits, input_splits = id_counts.sum(2).tolist()
        wait_for_values = start_all_to_all(values.contiguous(), input_splits, output_splits, self._group)
        id_indices = ctx.requests.entry_id_indices
        assert id_indices is not None
        return lambda: wait_for_values().index_select(0, id_indices[: ctx.inputs.entry_count])


def _create_output_layout(layout: CollectionLayout) -> OutputLayout:
    widths = [feature.table.config.embedding_dim for feature in layout.features]
    columns = [stacked.block.column_offset for stacked in layout.route_blocks]
    if not layout.is_pooled:
        return OutputLayout(layout.route_features, columns, widths)
    columns = [column + layout.features[index].column_offset for column, index in zip(columns, layout.route_features)]
    return OutputLayout([0] * len(columns), columns, [sum(widths)])
