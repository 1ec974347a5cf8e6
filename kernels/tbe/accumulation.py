"""Separates a one-table TBE's update from the backward pass, so that gradients can be summed and modified first."""

from typing import Any
from weakref import WeakSet

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn.functional import embedding_bag, pad

from ..private import backward_keeps_graph, write_count

_STEP_FREE_DECAY_MODES = WeightDecayMode.NONE, WeightDecayMode.L2, WeightDecayMode.DECOUPLE


class Lookup:
    """The inputs of one forward pass, and then the gradient of its output."""

    def __init__(self, rows: Tensor, offsets: Tensor, per_sample_weights: Tensor | None) -> None:
        self.rows, self.offsets, self.per_sample_weights = rows, offsets, per_sample_weights
        self.is_evicted: Tensor | None = None  # For each entry of `rows`, if any row was reset after the forward pass.
        self.tbe_edge: GradientEdge | None = None  # The TBE's own backward node, which applies the optimizer.
        self.tbe_settings: tuple[Any, ...] = ()  # What that node has captured.

    def get_output_indices(self, feature_count: int) -> Tensor:
        """Each entry's row in the output, viewed as one vector per row. Bags are feature-major, and vectors are not."""
        entry_indices = torch.arange(len(self.rows), dtype=self.offsets.dtype, device=self.rows.device)
        bags = torch.searchsorted(self.offsets, entry_indices, right=True) - 1
        if feature_count == 1:
            return bags
        batch_size = (len(self.offsets) - 1) // feature_count
        return bags % batch_size * feature_count + bags // batch_size


class _CaptureGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, _weights: Tensor | None, arguments: tuple[Any, Lookup, Tensor]) -> Tensor:
        ctx.accumulator, ctx.lookup, output = arguments  # In a tuple, so that autograd does not link the TBE's node.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, None]:
        accumulator, lookup = ctx.accumulator, ctx.lookup
        if lookup is None:
            raise RuntimeError("A second backward pass through an embedding lookup needs retain_graph=True.")
        if not backward_keeps_graph():
            ctx.lookup = None
        accumulator.add_gradient(lookup, gradient)
        return None, accumulator.compute_weight_gradients(lookup, gradient) if ctx.needs_input_grad[1] else None, None


class GradientAccumulator:
    """Runs the lookups of `tbe`, whose one table has SUM pooling, and updates it only in `apply_gradients`.

    The latest output gradient is kept as it arrived, and earlier ones are summed by distinct row. If there is only
    that one, the update is the TBE's own backward pass, run late, so it needs no sort or second lookup.
    """

    def __init__(self, tbe: Any, device: torch.device) -> None:
        self.tbe = tbe
        self.backward_count = 0
        self._embedding_dim: int = tbe.embedding_specs[0][1]
        self._feature_count = len(tbe.feature_table_map)
        self._anchor = torch.zeros((), device=device, requires_grad=True)
        self._counts_steps = tbe.optimizer not in (EmbOptimType.EXACT_SGD, EmbOptimType.EXACT_ADAGRAD) and not (
            tbe.optimizer == EmbOptimType.EXACT_ROWWISE_ADAGRAD and tbe.weight_decay_mode in _STEP_FREE_DECAY_MODES
        )
        self._has_cache = bool(tbe.lxu_cache_weights.numel())
        self._cache_version = 0  # A lookup in FBGEMM's cache may move the rows that an earlier one located.
        self._live_lookups: WeakSet[Lookup] = WeakSet()
        self._latest: tuple[Lookup, Tensor, int] | None = None  # With the gradient and its version counter.
        self._sums: tuple[Tensor, Tensor] | None = None  # Distinct rows, and their summed gradients.
        vars(tbe).setdefault("row_reset_hooks", []).append(self.drop_rows)
        self._row_update_hooks = vars(tbe).setdefault("row_update_hooks", [])

    @property
    def has_gradients(self) -> bool:
        return self._latest is not None or self._sums is not None

    def look_up(self, rows: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        weights = None if per_sample_weights is None else per_sample_weights.detach()
        output = self.tbe(rows, offsets, weights)
        self._record_forward()
        if output.grad_fn is None:
            return output
        lookup = Lookup(rows, offsets, weights)
        lookup.tbe_edge, lookup.tbe_settings = GradientEdge(output.grad_fn, output.output_nr), self._get_tbe_settings()
        self._live_lookups.add(lookup)
        return _CaptureGradient.apply(self._anchor, per_sample_weights, (self, lookup, output))

    def _record_forward(self) -> None:
        """FBGEMM counts each forward pass as an optimizer step, so the count is taken back."""
        self._cache_version += self._has_cache
        self._add_steps(-1)

    def _add_steps(self, count: int) -> None:
        if self._counts_steps:
            self.tbe.iter.add_(count)
            self.tbe.iter_cpu.add_(count)

    def _get_tbe_settings(self) -> tuple[Any, ...]:
        tbe = self.tbe
        step = tbe.iter_cpu.item() if self._counts_steps else 0
        return tbe.get_learning_rate(), tbe.optimizer_args, tbe.gwd_lower_bound, step, self._cache_version

    def add_gradient(self, lookup: Lookup, gradient: Tensor) -> None:
        self.sum_by_row()
        self._latest = lookup, gradient, write_count(gradient)
        self.backward_count += 1

    def compute_weight_gradients(self, lookup: Lookup, gradient: Tensor) -> Tensor:
        """The gradient of `lookup.per_sample_weights`. FBGEMM computes it only together with an update."""
        vectors = self._look_up_rows(lookup.rows).view(-1, self._embedding_dim)[: len(lookup.rows)]
        self._record_forward()
        bags = lookup.get_output_indices(self._feature_count)
        return gradient.reshape(-1, self._embedding_dim).index_select(0, bags).mul_(vectors).sum(1, dtype=torch.float32)

    def _look_up_rows(self, rows: Tensor) -> Any:
        """Row i of the output, viewed as one vector per row, is `rows[i]`. The last repeats to fill all features."""
        if not len(rows):
            return self.tbe.forward(rows, rows.new_zeros(self._feature_count + 1))
        if self._feature_count > 1:
            padded_rows = torch.cat([rows, rows[-1:].expand(-len(rows) % self._feature_count)])
            rows = padded_rows.view(-1, self._feature_count).T.reshape(-1)
        return self.tbe.forward(rows, torch.arange(len(rows) + 1, dtype=rows.dtype, device=rows.device))

    def _pop_latest(self) -> tuple[Lookup, Tensor]:
        assert self._latest is not None
        (lookup, gradient, version), self._latest = self._latest, None
        if write_count(gradient) != version:
            raise RuntimeError("The gradient of an embedding output was modified in place between backward and step.")
        return lookup, gradient

    def sum_by_row(self) -> Tensor | None:
        """The summed gradient of each distinct row, which the caller may modify. Synchronizes with the device."""
        if self._latest is not None:
            lookup, gradient = self._pop_latest()
            lookup.tbe_edge = None
            rows, sums = self._reduce_lookup(lookup, gradient)
            if self._sums is not None:
                (old_rows, old_sums), new_sums = self._sums, sums
                rows, inverse_indices = torch.cat([old_rows, rows]).unique(return_inverse=True)
                sums = old_sums if len(rows) == len(old_rows) else old_sums.new_zeros(len(rows), self._embedding_dim)
                if sums is not old_sums:
                    sums.index_copy_(0, inverse_indices[: len(old_rows)], old_sums)
                sums.index_add_(0, inverse_indices[len(old_rows) :], new_sums)
            self._sums = rows, sums
        return None if self._sums is None else self._sums[1]

    def _reduce_lookup(self, lookup: Lookup, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct rows of `lookup` in ascending order, and their gradients."""
        sorted_rows, entry_indices = lookup.rows.sort(stable=True)
        if lookup.is_evicted is not None:
            is_kept = ~lookup.is_evicted[entry_indices]
            sorted_rows, entry_indices = sorted_rows[is_kept], entry_indices[is_kept]
        rows, counts = sorted_rows.unique_consecutive(return_counts=True)
        sums = embedding_bag(
            lookup.get_output_indices(self._feature_count)[entry_indices],
            gradient.reshape(-1, self._embedding_dim).float(),
            counts.cumsum(0) - counts,
            mode="sum",
            per_sample_weights=None if lookup.per_sample_weights is None else lookup.per_sample_weights[entry_indices],
        )
        return rows, sums

    def get_gradient_terms(self) -> list[Tensor]:
        """Tensors in which the gradient is linear. The caller may scale them in place."""
        if self._latest is None or self._sums is not None:
            return [sums for sums in [self.sum_by_row()] if sums is not None]
        lookup, shared_gradient = self._pop_latest()
        gradient = shared_gradient.to(torch.float32, copy=True)
        self._latest = lookup, gradient.data, write_count(gradient.data)  # `.data` has its own version counter.
        return [gradient]

    def drop_rows(self, evicted_rows: Tensor) -> None:
        """No lookup so far may train `evicted_rows`, which belong to other ids now."""
        if not len(evicted_rows):
            return
        for lookup in self._live_lookups:
            is_evicted = torch.isin(lookup.rows, evicted_rows)
            lookup.is_evicted = is_evicted if lookup.is_evicted is None else lookup.is_evicted | is_evicted
            lookup.tbe_edge = None
        if self._sums is not None:
            rows, sums = self._sums
            is_kept = torch.isin(rows, evicted_rows, invert=True)
            self._sums = rows[is_kept], sums[is_kept]

    def discard_gradients(self) -> None:
        self._latest = self._sums = None

    def apply_gradients(self) -> None:
        """One optimizer step on the rows that have a gradient, which is then discarded."""
        if self._latest is not None and self._sums is None:
            lookup = self._latest[0]
            if lookup.tbe_edge is not None and lookup.tbe_settings == self._get_tbe_settings():
                edge, lookup.tbe_edge = lookup.tbe_edge, None
                self._add_steps(1)
                self._run_backward(edge, self._pop_latest()[1], lookup.rows)
                return
        self.sum_by_row()
        if self._sums is not None:
            (rows, sums), self._sums = self._sums, None
            with torch.enable_grad():
                output = self._look_up_rows(rows)
            self._cache_version += self._has_cache
            edge, shape = GradientEdge(output.grad_fn, output.output_nr), output.shape
            del output  # Before `pad` allocates as much again.
            if padding := shape.numel() // self._embedding_dim - len(rows):
                sums = pad(sums, (0, 0, 0, padding))
            self._run_backward(edge, sums.view(shape), rows)

    def _run_backward(self, edge: GradientEdge, gradient: Tensor, rows: Tensor) -> None:
        torch.autograd.backward([edge], [gradient])
        for hook in self._row_update_hooks:
            hook(rows)
