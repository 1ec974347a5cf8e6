"""Writes single rows of a one-table TBE: weights, optimizer state and cached copies.

`rows` are always distinct int64 indices on the compute device.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from torch import Tensor

from ..seeds import hashed

COLUMN_MULTIPLIER = 0x9E3779B9  # 2^32 / the golden ratio.
MIX_MULTIPLIERS = 0x85EBCA6B, 0xC2B2AE35  # Murmur3's.


class RowStore(Protocol):
    """A TBE that does not keep its rows as FBGEMM does provides this as its attribute `row_store`."""

    def write_rows(self, rows: Tensor, weights: Tensor) -> None:
        """Set `rows` to the fp32 `weights`, and their optimizer state to its initial value.

        This runs on the compute stream before a batch's forward pass, possibly after that batch's prefetch.
        """

    def snapshot_rows(self, rows: Tensor) -> Callable[[], None]:
        """Return a function that restores the present weights and state of `rows`. No lookup runs in between."""

    def get_row_tensors(self) -> list[Tensor]:
        """Return the weights, then each optimizer state. Their values are current after `invalidate_cache`."""

    def invalidate_cache(self) -> None:
        """Drop cached and prefetched rows without writing them back, because the backing rows were loaded."""


def get_row_store(tbe: Any) -> RowStore:
    return tbe.row_store if hasattr(tbe, "row_store") else TbeRowStore(tbe)


def get_row_reset_hooks(tbe: Any) -> list[Callable[[Tensor], None]]:
    """Return the mutable list of functions to call with the rows of `tbe` that were just reset."""
    return tbe.__dict__.setdefault("row_reset_hooks", [])


class TbeRowStore:
    """FBGEMM's `RowStore`. The first optimizer state is reset to the TBE's `initial_accumulator_value`, or 0."""

    def __init__(self, tbe: SplitTableBatchedEmbeddingBagsCodegen) -> None:
        self._tbe = tbe
        # `.data`, so that autograd does not take a reset for a change to a tensor that it saved.
        self.weights: Tensor = tbe.split_embedding_weights()[0].data
        states = [] if tbe.optimizer == EmbOptimType.NONE else tbe.split_optimizer_states()
        self._states: list[Tensor] = [state.data for state in states[0]] if states else []
        self._is_cached = tbe.embedding_specs[0][2] == EmbeddingLocation.MANAGED_CACHING
        self.is_directly_writable = self.weights.dtype == torch.float32 and not self._is_cached

    def reset_states(self, rows: Tensor) -> None:
        for index, state in enumerate(self._states):
            state.index_fill_(0, rows, 0.0 if index else getattr(self._tbe, "initial_accumulator_value", 0.0))

    def write_rows(self, rows: Tensor, weights: Tensor) -> None:
        self.reset_states(rows)
        self.weights[rows] = weights = weights.to(self.weights.dtype)
        if self._is_cached:
            cache, (indices, lines) = self._tbe.lxu_cache_weights.data, self._find_in_cache(rows)
            cache[lines, : weights.shape[1]] = weights[indices].to(cache.dtype)
            self._block_prefetch()

    def snapshot_rows(self, rows: Tensor) -> Callable[[], None]:
        locations = [(tensor, rows) for tensor in self.get_row_tensors()]
        if self._is_cached:
            locations.append((self._tbe.lxu_cache_weights.data, self._find_in_cache(rows)[1]))
        snapshots = [tensor[indices] for tensor, indices in locations]

        def restore_rows() -> None:
            for (tensor, indices), values in zip(locations, snapshots):
                tensor[indices] = values
            self._block_prefetch()

        return restore_rows

    def get_row_tensors(self) -> list[Tensor]:
        return [self.weights, *self._states]

    def invalidate_cache(self) -> None:
        self._tbe.reset_cache_states()
        self._tbe.lxu_cache_locking_counter.zero_()
        self._tbe.lxu_cache_locations_list.clear()
        self._tbe.timesteps_prefetched.clear()

    def _find_in_cache(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices in `rows` of the cached rows, and their cache lines."""
        lines = torch.ops.fbgemm.lxu_cache_lookup(rows, self._tbe.lxu_cache_state, self._tbe.total_cache_hash_size)
        indices = (lines >= 0).nonzero().squeeze(1)
        return indices, lines[indices].long()

    def _block_prefetch(self) -> None:
        """The next prefetch may fetch or write back the rows that were just written."""
        if self._tbe.prefetch_stream is not None:
            self._tbe.prefetch_stream.wait_stream(torch.cuda.current_stream())


def fill_uniform(weights: Tensor, targets: Tensor, rows: Tensor, tables: Tensor, keys: Tensor, bounds: Tensor) -> None:
    """Fill each fp32 `weights[targets[i]]` uniformly from `bounds[tables[i]]`, a (low, high) pair.

    An element is a hash of `keys[tables[i]] + rows[i]` and its column. `rows_cpu` and `rows_cuda` compute the same.
    """
    columns = torch.arange(weights.shape[1], device=weights.device) * COLUMN_MULTIPLIER
    for chunk in torch.arange(len(rows), device=rows.device).split(max(1, 2**20 // len(columns))):
        row_keys = hashed(keys[tables[chunk]] + rows[chunk])[:, None]
        bits = (row_keys + columns) % 2**32
        bits = ((bits ^ bits >> 16) * MIX_MULTIPLIERS[0] + (row_keys >> 32)) % 2**32
        bits = (bits ^ bits >> 13) * MIX_MULTIPLIERS[1] % 2**32
        low, high = bounds[tables[chunk]].split(1, dim=1)
        weights[targets[chunk]] = low + (high - low) / 2**24 * (bits >> 8)
