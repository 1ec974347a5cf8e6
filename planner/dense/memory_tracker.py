"""Tracks memory and FLOPs during a pass on fake tensors."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from ...kernels.dense.chunks import collect_tensors
from .private import SAME_FLOPS, UNMARKED_VIEW, TorchDispatchMode


def is_view(operation: object) -> bool:
    return getattr(operation, "is_view", False) or operation is UNMARKED_VIEW


class MemoryTracker(TorchDispatchMode):
    """Counts each storage from the operation that makes it until it is freed."""

    def __init__(self, on_read: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.flops = 0.0
        self.traffic = 0  # bytes read and written by operations that have no FLOP count, which are memory-bound
        self.on_read = on_read
        self._sizes: dict[int, int] = {}
        self._counting = self._watching = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.namespace == "prim" or not self._watching:
            return result
        for tensor in collect_tensors((args, kwargs)):
            self.on_read(tensor)
            self._track_storage(tensor, counted=False)
        for tensor in collect_tensors(result):
            self._track_storage(tensor, self._counting and not tensor.is_meta)
        self.peak = max(self.peak, self.live)
        if formula := flop_registry.get(SAME_FLOPS.get(func.overloadpacket, func.overloadpacket)):
            self.flops += formula(*args, **kwargs, out_val=result)
        elif self._counting and not is_view(func):
            self.traffic += sum(tensor.nbytes for tensor in collect_tensors((args, kwargs, result)))
        return result

    def _track_storage(self, tensor: torch.Tensor, counted: bool) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = storage.nbytes() * counted
            self.live += storage.nbytes() * counted
            weakref.finalize(storage, self._free, id(storage))

    def _free(self, key: int) -> None:
        self.live -= self._sizes.pop(key)

    def overwrite(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """`new`, which was ignored, takes over the memory of `old`."""
        self._sizes[id(new.untyped_storage())], self._sizes[id(old.untyped_storage())] = self.get_storage_bytes(old), 0

    def get_storage_bytes(self, tensor: torch.Tensor) -> int:
        return self._sizes.get(id(tensor.untyped_storage()), 0)

    @contextmanager
    def suspend_tracking(self) -> Iterator[None]:
        """Do not track operations in this context, such as a compiler's."""
        self._watching = False
        try:
            yield
        finally:
            self._watching = True

    @contextmanager
    def ignore_allocations(self) -> Iterator[None]:
        """Tensors allocated in this context count as 0 bytes."""
        counting = self._counting
        self._counting = False
        try:
            yield
        finally:
            self._counting = counting
