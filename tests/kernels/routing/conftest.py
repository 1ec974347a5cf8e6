import pytest

from shardwright.kernels.pooling.ops import PoolingOps
from shardwright.kernels.pooling.ops_cpu import CpuPoolingOps
from shardwright.kernels.routing.ops import RoutingOps
from shardwright.kernels.routing.ops_cpu import CpuRoutingOps


@pytest.fixture(params=["torch", "numba", "triton"])
def backend(request):
    """The routing primitives, the pooling primitives, and their device."""
    if request.param == "torch":
        return RoutingOps(), PoolingOps(), "cpu"
    if request.param == "numba":
        return CpuRoutingOps(), CpuPoolingOps(), "cpu"
    device = request.getfixturevalue("triton_device")
    from shardwright.kernels.pooling.ops_cuda import CudaPoolingOps
    from shardwright.kernels.routing.ops_cuda import CudaRoutingOps

    return CudaRoutingOps(), CudaPoolingOps(), device
