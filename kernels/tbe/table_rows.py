"""Lets an initializer that was written for a whole table run on one block of its rows."""

from bisect import bisect_left
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_INDEXING = ("__getitem__", "__setitem__")
_OTHER_WAYS_TO_NUMBER_ROWS = ("select", "narrow", "split", "chunk", "unbind", "numpy", "fill_diagonal_")


class NeedsWholeTable(RuntimeError):
    pass


class TableRows(TorchFunctionMode):
    """While it is active, `block[0]` is the table's row 0. Writes to rows outside the block are dropped."""

    def __init__(self, block: Tensor, first: int, table_height: int) -> None:
        super().__init__()
        self._block, self._first, self._rows = block, first, range(table_height)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if len(self._block) < len(self._rows) and args and self._is_block(args[0]):
            if name in _INDEXING:
                rows, *columns = args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)
                target, rows = self._in_block(args[0], rows)
                args = target, (rows, *columns), *args[2:]
            elif name in _OTHER_WAYS_TO_NUMBER_ROWS or name.startswith(("index_", "scatter")):
                raise NeedsWholeTable
        return func(*args, **kwargs or {})

    def _is_block(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.device == self._block.device and value.is_set_to(self._block)

    def _in_block(self, block: Tensor, index: Any) -> tuple[Tensor, Any]:
        first, end = self._first, self._first + len(block)
        if isinstance(index, Integral):
            row = self._rows[int(index)]
            return (block, row - first) if first <= row < end else (torch.zeros_like(block[:1]), 0)
        if isinstance(index, slice):
            rows = self._rows[index]
            inside = rows[bisect_left(rows, first) : bisect_left(rows, end)]
            return block, slice(inside.start - first, inside.stop - first, inside.step) if inside else slice(0)
        if index is None or index is ... or getattr(index, "dtype", None) is torch.bool:
            return block, index
        raise NeedsWholeTable
