"""Keeps a late backward pass from updating rows that changed owner after its forward pass.

A TBE's backward pass is also its optimizer step, and even a zero gradient moves a row under weight decay or momentum.
So the rows are saved just before that pass and restored just after it.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from ..private import backward_keeps_graph
from ..tbe.rows import RowStore

MAX_UNMERGED_EVICTIONS = 16  # Then they are merged, so that a graph that never runs backward stays small.


class PendingBackward:
    """One forward pass of a TBE. Only the autograd graph references it, so it is freed with the graph."""

    def __init__(self, tracker: "PendingBackwardTracker", rows: Tensor) -> None:
        self._tracker, self._rows = tracker, rows
        self.evicted_rows: list[Tensor] = []
        self._restore: Callable[[], None] | None = None

    def mark_evicted(self, rows: Tensor) -> None:
        self.evicted_rows.append(rows)
        if len(self.evicted_rows) > MAX_UNMERGED_EVICTIONS:
            self.evicted_rows = [self._find_stale_rows()]

    def _find_stale_rows(self) -> Tensor:
        """Return the distinct rows that the forward pass read and that were evicted afterwards."""
        rows = self._rows.unique().long()
        return rows[torch.isin(rows, torch.cat(self.evicted_rows))]

    def save_rows(self, *_: Any) -> None:
        if self.evicted_rows:
            self._restore = self._tracker.store.snapshot_rows(self._find_stale_rows())

    def restore_rows(self, *_: Any) -> None:
        if self._restore is not None:
            self._restore()
            self._restore = None
        if not backward_keeps_graph():
            self._tracker.pending.discard(self)
            del self._rows, self.evicted_rows[:]


class PendingBackwardTracker:
    """The forward passes of a one-table TBE whose backward pass may still run."""

    def __init__(self, tbe: torch.nn.Module, store: RowStore) -> None:
        self.store = store
        self.pending: WeakSet[PendingBackward] = WeakSet()
        tbe.register_forward_hook(self._record_forward, with_kwargs=True)

    def _record_forward(
        self, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor
    ) -> None:
        if (node := output.grad_fn) is not None:
            backward = PendingBackward(self, args[0] if args else kwargs["indices"])
            self.pending.add(backward)
            node.register_prehook(backward.save_rows)
            node.register_hook(backward.restore_rows)

    def mark_evicted(self, rows: Tensor) -> None:
        """No forward pass so far may train `rows`."""
        for backward in self.pending:
            backward.mark_evicted(rows)
