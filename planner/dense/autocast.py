"""Applies CUDA's float32 autocast rules on the CPU, to trace a GPU's tower without a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ...kernels.dense.chunks import tree_map
from .private import scoped_library

aten = torch.ops.aten
# Those of torch.amp's "CUDA ops that can autocast to float32" that towers apply to full-size activations.
_FLOAT32_ONLY_ON_CUDA = (
    aten.layer_norm.default,
    aten.group_norm.default,
    aten.softmax.int,
    aten.log_softmax.int,
    aten.softplus.default,
    aten.exp.default,
    aten.log.default,
    aten.rsqrt.default,
    aten.pow.Tensor_Scalar,
    aten.cumsum.default,
    aten.sum.dim_IntList,
)


def _cast_to_float32(value: object) -> object:
    if isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16):
        return value.float()
    return value


def _run_in_float32(operation: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", enabled=False):
        return operation(*tree_map(_cast_to_float32, args), **kwargs)


@contextmanager
def emulate_cuda_autocast() -> Iterator[None]:
    with scoped_library("aten", "IMPL") as library:
        for operation in _FLOAT32_ONLY_ON_CUDA:
            library.impl(operation, partial(_run_in_float32, operation), "AutocastCPU")
        yield
