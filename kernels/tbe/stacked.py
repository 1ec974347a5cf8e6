"""A TBE with one tall table, which stacks a rank's shards that have the same width and settings.

Requests go in as they arrive, whatever their tables, and replies come out in the order in which they are sent back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.distributed.embedding_types import EmbeddingComputeKernel, GroupedEmbeddingConfig
from torchrec.distributed.types import ShardingType

from ..private import backward_keeps_graph
from .accumulation import GradientAccumulator
from .build import build_tbe
from .options import INITIAL_ACCUMULATOR_VALUE, accumulates_gradients, get_constructor_params

ROW_EXCHANGE = "row_exchange"  # As a plan's sharding type.
MAX_CPU_ROWS = 2**31 - 2  # In one of FBGEMM's tables.


@dataclass(frozen=True, eq=False)
class StackedShard:
    """One rank's rows of one column block of a table."""

    table_name: str
    column_offset: int
    row_ranges: Sequence[range]  # Of the table, in ascending order.
    rows: slice  # Of the stack.


class StackedTbe(nn.Module):
    """`config` has one table with SUM pooling. Bags are feature-major, and each feature has output columns."""

    def __init__(
        self,
        shards: Sequence[StackedShard],
        config: GroupedEmbeddingConfig,
        is_frozen: bool,
        device: torch.device,
        is_adaptive: bool = False,
    ) -> None:
        super().__init__()
        (table,) = config.embedding_tables
        self.shards = shards
        self.width = table.local_cols
        self.is_frozen = is_frozen
        self.is_dense = config.compute_kernel == EmbeddingComputeKernel.DENSE
        self.is_adaptive = is_adaptive
        fused_params = config.fused_params or {}
        config = replace(config, fused_params=get_constructor_params(fused_params))
        self.tbe = build_tbe(config, device, ShardingType.TABLE_WISE, is_adaptive)
        self.tbe.table_names = [shard.table_name for shard in shards]
        if is_adaptive:
            self.tbe.set_table_offsets([shard.rows.start for shard in shards])
        if self.is_dense:
            self.tbe.weights.requires_grad_(not is_frozen)
        elif initial_value := fused_params.get(INITIAL_ACCUMULATOR_VALUE):
            self.tbe.initial_accumulator_value = initial_value  # For the rows that ZCH resets.
            self.tbe.split_optimizer_states()[0][0].fill_(initial_value)
        self._row_update_hooks = vars(self.tbe).setdefault("row_update_hooks", [])
        self._accumulator: GradientAccumulator | None = None
        if accumulates_gradients(fused_params) and not (self.is_dense or is_frozen):
            self._accumulator = self.tbe.gradient_accumulator = GradientAccumulator(self.tbe, device)
        # Without `prefetch_pipeline`, nothing locks the cached rows that the running batch has yet to update.
        self._prefetches = (
            table.compute_kernel == EmbeddingComputeKernel.FUSED_UVM_CACHING and self.tbe.prefetch_pipeline
        )

    def forward(self, rows: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        if offsets.shape[0] == 1:  # The TBE still runs, so that Adam counts the same steps on every rank.
            return self.forward(rows, offsets.new_zeros(2))[:0]
        if self._accumulator is not None:
            return self._accumulator.look_up(rows, offsets, per_sample_weights)
        # Only the backward pass unlocks the rows of a prefetching cache.
        if self.is_frozen and not (self._prefetches or getattr(per_sample_weights, "requires_grad", False)):
            with torch.no_grad():
                return self.tbe(rows, offsets, per_sample_weights)
        output = self.tbe(rows, offsets, per_sample_weights)
        if output.grad_fn is not None:  # A hook may be added between this pass and its backward pass.
            output.grad_fn.register_prehook(partial(_call_update_hooks, self._row_update_hooks, [rows]))
        return output

    def prefetch(self, rows: Tensor, offsets: Tensor, forward_stream: Any) -> None:
        if self._prefetches or self.is_adaptive:
            self.tbe.prefetch(
                rows, offsets if len(offsets) > 1 else offsets.new_zeros(2), forward_stream=forward_stream
            )

    def get_weights(self) -> Tensor:
        weights = self.tbe.weights if self.is_dense else self.tbe.split_embedding_weights()[0]
        return weights.data.view(-1, self.width)

    def get_optimizer_state(self) -> dict[str, Tensor]:
        return {} if self.is_dense else next(iter(self.tbe.get_optimizer_state()), {})

    def flush(self) -> None:
        """Write the cached rows back."""
        if not self.is_dense:
            self.tbe.flush()

    def purge(self) -> None:
        """Call before the backing rows are overwritten. FBGEMM's cache is emptied without being written back."""
        if not self.is_dense:
            self.tbe.reset_cache_states()


def _call_update_hooks(hooks: Sequence[Callable[[Tensor], None]], saved_rows: list[Tensor], _gradients: Any) -> None:
    """`saved_rows` is emptied with the graph's other buffers, so that a loss that is kept does not keep the rows."""
    for rows in saved_rows:
        for hook in hooks:
            hook(rows)
    if not backward_keeps_graph():
        saved_rows.clear()
