"""How the CPU loops are compiled."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on its first call, and keep the result on disk for the next process."""
    try:
        return numba.njit(function, cache=True, nogil=True)
    except RuntimeError:  # A read-only container has no folder for the cache.
        return numba.njit(function, nogil=True)
