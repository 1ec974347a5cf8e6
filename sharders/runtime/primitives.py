"""The routing and pooling primitives for a device."""

import torch

from ...kernels.compiling.backends import select_backend
from ...kernels.pooling.ops import PoolingOps
from ...kernels.routing.ops import RoutingOps


def get_primitives(device: torch.device) -> tuple[RoutingOps, PoolingOps]:
    return select_backend(device, lambda: (RoutingOps(), PoolingOps()), _load_numba, _load_triton)


def _load_numba() -> tuple[RoutingOps, PoolingOps]:
    from ...kernels.pooling.ops_cpu import CpuPoolingOps
    from ...kernels.routing.ops_cpu import CpuRoutingOps

    return CpuRoutingOps(), CpuPoolingOps()


def _load_triton() -> tuple[RoutingOps, PoolingOps]:
    from ...kernels.pooling.ops_cuda import CudaPoolingOps
    from ...kernels.routing.ops_cuda import CudaRoutingOps

    return CudaRoutingOps(), CudaPoolingOps()
