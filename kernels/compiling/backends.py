"""Selects the implementation of a set of primitives: numba on CPU, Triton on CUDA, or else the torch reference."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

Primitives = TypeVar("Primitives")


def select_backend(
    device: torch.device,
    load_reference: Callable[[], Primitives],
    load_numba: Callable[[], Primitives],
    load_triton: Callable[[], Primitives],
) -> Primitives:
    """The loaders import their modules, so that a GPU rank never loads numba and a CPU rank needs no Triton."""
    if device.type == "cpu":
        return load_numba()
    return load_triton() if device.type == "cuda" and _can_run_triton(device) else load_reference()


@cache
def _can_run_triton(device: torch.device) -> bool:
    """Launch a trivial kernel. A failure of any other kernel is then a bug, and is not caught."""
    try:
        from .lanes_cuda import write_lanes_kernel

        with torch.cuda.device(device):
            write_lanes_kernel[(1,)](torch.empty(1, dtype=torch.int64, device=device))
    except Exception as error:  # Triton needs a C compiler and a recent GPU, and has no single error for their lack.
        warnings.warn(f"Triton failed on {device}, so slower torch operations are used: {error}", stacklevel=3)
        return False
    return True
