"""Keeps the host tier consistent for code that reads or writes it: optimizer state dicts, and ZCH row resets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor


class FlushingStateDict(dict[str, Any]):
    """One table's optimizer state, which flushes the table's caches whenever it is read.

    An optimizer's `state_dict` and `load_state_dict` offer no hook: wrappers and `CombinedOptimizer` share this
    dictionary, and never call the methods of the optimizer that owns it.
    """

    def __init__(self, state: Mapping[str, Any], tbes: Sequence[Any]) -> None:
        super().__init__(state)
        self._tbes = tbes

    def _flush_caches(self) -> None:
        for tbe in self._tbes:
            tbe.flush()

    def __getitem__(self, key: str) -> Any:
        self._flush_caches()
        return super().__getitem__(key)

    def __iter__(self) -> Any:
        self._flush_caches()
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        self._flush_caches()
        return super().get(key, default)

    def items(self) -> Any:
        self._flush_caches()
        return super().items()

    def values(self) -> Any:
        self._flush_caches()
        return super().values()

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)


class AdaptiveRowStore:
    """The `RowStore` of an `AdaptiveCacheTbe`."""

    def __init__(self, tbe: Any) -> None:
        self._tbe = tbe

    def write_rows(self, rows: Tensor, weights: Tensor) -> None:
        with self._tbe.access_rows(rows) as (table, *states):
            table[rows] = weights.to(table.dtype)
            for index, state in enumerate(states):
                state.index_fill_(0, rows, 0.0 if index else getattr(self._tbe, "initial_accumulator_value", 0.0))

    def snapshot_rows(self, rows: Tensor) -> Callable[[], None]:
        with self._tbe.access_rows(rows) as tensors:
            snapshots = [tensor[rows] for tensor in tensors]

        def restore_rows() -> None:
            with self._tbe.access_rows(rows) as tensors:
                for tensor, snapshot in zip(tensors, snapshots):
                    tensor[rows] = snapshot

        return restore_rows

    def get_row_tensors(self) -> list[Tensor]:
        return self._tbe.get_row_tensors()

    def invalidate_cache(self) -> None:
        """A load follows a flush, so this writes nothing back. The next batch reloads the cached rows."""
        self._tbe.reset_cache_states()
