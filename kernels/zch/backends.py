"""Selects the code that a rank's ZCH tables run on: numba, Triton or torch operations."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from ..compiling.backends import select_backend
from ..tbe import rows
from .ops import ZchOps


class Backend(NamedTuple):
    ops: ZchOps
    fill_uniform: Callable[..., None]


TORCH = Backend(ZchOps(), rows.fill_uniform)


@cache
def get_backend(device: torch.device) -> Backend:
    return select_backend(device, lambda: TORCH, _load_numba, _load_triton)


def _load_numba() -> Backend:
    from ..tbe import rows_cpu
    from .ops_cpu import CpuZchOps

    return Backend(CpuZchOps(), rows_cpu.fill_uniform)


def _load_triton() -> Backend:
    from ..tbe import rows_cuda
    from .ops_cuda import CudaZchOps

    return Backend(CudaZchOps(), rows_cuda.fill_uniform)
