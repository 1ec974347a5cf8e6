"""How Triton kernels are compiled."""

import inspect
from collections.abc import Callable
from typing import Any

import triton


def jit_unspecialized(function: Callable[..., None]) -> Any:
    """`triton.jit` that specializes only on constexpr (upper-case) parameters and dtypes.

    Sizes and the alignment of slices change with every batch, and would otherwise cause compilation during training.
    """
    names = [name for name in inspect.signature(function).parameters if not name.isupper()]
    return triton.jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)
