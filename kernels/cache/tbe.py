"""A TBE in pinned host memory whose lookups and updates run on a smaller, ordinary TBE in HBM."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmainplaceModeDefinition,
    EnsembleModeDefinition,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor

from ..private import backward_keeps_graph
from .backends import get_slot_map_type
from .scheduler import Batch, TransferScheduler
from .slot_map import TierPair
from .state import AdaptiveRowStore

ADAPTIVE_CACHE = "adaptive_cache"  # As a plan's compute kernel.
DEFAULT_LOAD_FACTOR = 0.2  # As in FBGEMM's constructor.
SLOTS_PER_SET = 32  # The slot count is rounded as for FBGEMM's cache, so that equal settings give equal sizes.
# Settings of FBGEMM's own cache, and those that would move a tier.
_IGNORED_PARAMS = (
    *("cache_algorithm", "cache_precision", "cache_reserved_memory", "prefetch_pipeline", "multipass_prefetch_config"),
    *("record_cache_metrics", "gather_uvm_cache_stats", "enforce_hbm", "uvm_non_rowwise_momentum", "uvm_host_mapped"),
)
_SHARED_TENSORS = "iter", "max_counter", "placeholder_autograd_tensor"
_SHARED_ATTRIBUTES = "optimizer_args", "gwd_lower_bound", "learning_rate_tensor", "iter_cpu", "training"


class CacheCounts(NamedTuple):
    """One table's distinct rows per batch, summed over batches."""

    rows: int
    misses: int
    bypasses: int  # Rows of batches that ran in host memory.


def _get_whole_table_periods(params: dict[str, Any]) -> list[int]:
    """Some optimizers read or write every row in each forward pass whose step is a multiple of one of these."""
    if params.get("optimizer") == EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD:
        return [int((params.get("emainplace_mode") or EmainplaceModeDefinition()).step_ema)]
    if params.get("optimizer") == EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD:
        mode = params.get("ensemble_mode") or EnsembleModeDefinition()
        return [int(mode.step_ema), int(mode.step_swap)]
    period = getattr(params.get("counter_based_regularization"), "max_counter_update_freq", 0)
    return [period] if period > 0 else []


def _get_row_tensors(tbe: SplitTableBatchedEmbeddingBagsCodegen) -> list[Tensor]:
    """The weights, then each optimizer state, without a flush."""
    base = SplitTableBatchedEmbeddingBagsCodegen
    states: list[Tensor] = next(iter(base.split_optimizer_states(tbe)), [])
    return [tensor.data for tensor in (base.split_embedding_weights(tbe)[0], *states)]


def _view_as_words(tensor: Tensor) -> Tensor:
    rows = tensor if tensor.dim() == 2 else tensor[:, None]
    return rows.view(torch.int16 if rows.shape[1] * rows.element_size() % 4 else torch.int32)


class AdaptiveCacheTbe(SplitTableBatchedEmbeddingBagsCodegen):
    """One table of `row_count` rows. `params` are those of FBGEMM's constructor.

    The base class is the host tier, with row-wise optimizer state in HBM as for FBGEMM's UVM tables. Its tensors are
    current, and may be written, from a `flush` until the next `prefetch`, forward pass or backward pass.
    """

    def __init__(
        self,
        row_count: int,
        embedding_dim: int,
        device: torch.device,
        cache_load_factor: float = DEFAULT_LOAD_FACTOR,
        cache_sets: int = 0,
        **params: Any,
    ) -> None:
        if not 0 < cache_load_factor <= 1:
            raise ValueError(f"cache_load_factor must be above 0 and at most 1, got {cache_load_factor}.")
        if params.get("optimizer") == EmbOptimType.NONE:
            raise ValueError(f"The {ADAPTIVE_CACHE} kernel needs a fused optimizer, got optimizer=EmbOptimType.NONE.")
        params = {name: value for name, value in params.items() if name not in _IGNORED_PARAMS}
        set_count = cache_sets if cache_sets > 0 else max(1, -(-int(row_count * cache_load_factor) // SLOTS_PER_SET))
        if device.type == "cpu":
            host_location = cache_location = EmbeddingLocation.HOST, ComputeDevice.CPU
        else:
            host_location = EmbeddingLocation.MANAGED, ComputeDevice.CUDA
            cache_location = EmbeddingLocation.DEVICE, ComputeDevice.CUDA
        super().__init__([(row_count, embedding_dim, *host_location)], device=device, uvm_host_mapped=True, **params)
        self.slot_map = get_slot_map_type(device)(row_count, set_count * SLOTS_PER_SET, device)
        params |= {"embedding_table_index_type": torch.int32, "embedding_table_offset_type": torch.int32}
        cache_spec = self.slot_map.slot_count, embedding_dim, *cache_location
        # Not a submodule: code that walks the modules for TBEs must find one TBE for this table.
        self.__dict__["cache_tbe"] = SplitTableBatchedEmbeddingBagsCodegen([cache_spec], device=device, **params)
        for name in _SHARED_TENSORS:
            setattr(self.cache_tbe, name, getattr(self, name, None))
        self._whole_table_periods = _get_whole_table_periods(params)
        self._row_tensors = _get_row_tensors(self)
        pairs = zip(self._row_tensors, _get_row_tensors(self.cache_tbe), strict=True)
        self._scheduler = TransferScheduler(self.slot_map, [TierPair(*map(_view_as_words, pair)) for pair in pairs])

    @torch.compiler.disable
    def prefetch(self, indices: Tensor, offsets: Tensor | None = None, forward_stream: Any = None) -> None:
        """Start fetching the rows of a later `forward` with this `indices` tensor, which must not change until then.

        `indices` must be ready on the current stream. A repeated call does nothing, and the forward pass need not come.
        """
        if indices.is_contiguous():
            self._scheduler.prefetch_rows(indices)

    @torch.compiler.disable
    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None, **options: Any
    ) -> Any:
        scheduler, batch = self._scheduler, self._scheduler.create_batch(indices.contiguous())
        if self._is_whole_table_step():
            scheduler.flush()
        elif not indices.numel():
            return self._run_cache_tbe(indices, offsets, per_sample_weights, **options)
        elif scheduler.acquire_slots(batch):
            output = self._run_cache_tbe(batch.slots, offsets, per_sample_weights, **options)
            scheduler.record_compute(batch, has_updated_rows=False)
            if output.grad_fn is not None:
                _register_cached_backward(output.grad_fn, scheduler, batch)
            return output
        return self._run_host_tbe(indices, offsets, per_sample_weights, **options)

    def _is_whole_table_step(self) -> bool:
        return any(((int(self.iter_cpu) or int(self.iter)) + 1) % period == 0 for period in self._whole_table_periods)

    def _run_cache_tbe(self, *inputs: Tensor | None, **options: Any) -> Tensor:
        self.cache_tbe.__dict__.update({name: vars(self)[name] for name in _SHARED_ATTRIBUTES})
        return self.cache_tbe.forward(*inputs, **options)

    def _run_host_tbe(self, indices: Tensor, *inputs: Tensor | None, **options: Any) -> Tensor:
        """Bypass the cache: read and train the batch's rows in host memory."""
        scheduler, rows = self._scheduler, self.slot_map.clamp_rows(indices).unique()
        scheduler.copy_rows(rows, to_host=True)
        with scheduler.pause_transfers():
            self.slot_map.table_counts[2] += self.slot_map.count_rows_by_table(rows)
            output = super().forward(indices, *inputs, **options)
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(lambda *_: scheduler.copy_rows(rows, to_host=True))
            output.grad_fn.register_hook(lambda *_: scheduler.copy_rows(rows, to_host=False))
        return output

    @contextmanager
    def access_rows(self, rows: Tensor) -> Iterator[list[Tensor]]:
        """Yields the host tier's weights and optimizer states, in which the block may read and write `rows`.

        Unlike `flush`, this copies only `rows`. They may repeat, and negative ones are skipped.
        """
        self._scheduler.copy_rows(rows, to_host=True)
        try:
            yield self._row_tensors
        finally:
            self._scheduler.copy_rows(rows, to_host=False)

    def write_back_rows(self, rows: Tensor | None) -> None:
        """Make `rows` (None for all) current in the host tier, for reading only."""
        self._scheduler.copy_rows(self.slot_map.row_of_slot if rows is None else rows, to_host=True)

    @property
    def row_store(self) -> AdaptiveRowStore:
        return AdaptiveRowStore(self)

    def get_row_tensors(self) -> list[Tensor]:
        """The host tier's weights, then each optimizer state, after a flush."""
        self.flush()
        return self._row_tensors

    def flush(self) -> None:
        self._scheduler.flush()

    def reset_cache_states(self) -> None:
        """Call before loading. Rows and optimizer state that the load leaves out keep their trained values."""
        self.flush()

    def split_embedding_weights(self) -> list[Tensor]:
        self.flush()
        return super().split_embedding_weights()

    def split_optimizer_states(self) -> list[list[Tensor]]:
        self.flush()
        return super().split_optimizer_states()

    def set_table_offsets(self, first_rows: Sequence[int]) -> None:
        """Restart the counters, with one set for each stacked table. `first_rows` ascends from 0."""
        with self._scheduler.pause_transfers():
            self.slot_map.set_table_offsets(first_rows)

    def get_cache_counts(self) -> list[CacheCounts]:
        """By stacked table. Synchronizes with the device."""
        with self._scheduler.pause_transfers():
            return [CacheCounts(*counts) for counts in self.slot_map.table_counts.T.tolist()]


def _register_cached_backward(node: Any, scheduler: TransferScheduler, batch: Batch) -> None:
    """If the batch loses its lease, `batch.slots`, which `node` has saved, is rewritten before `node` runs."""
    pending = [batch]

    def acquire_slots(*_: Any) -> None:
        if pending and not scheduler.acquire_slots(pending[0]):
            raise RuntimeError("A batch that fitted in the cache in its forward pass had its indices modified.")

    def release_slots(*_: Any) -> None:
        scheduler.record_compute(pending[0], has_updated_rows=True)
        if not backward_keeps_graph():
            pending.clear()

    node.register_prehook(acquire_slots)
    node.register_hook(release_slots)
