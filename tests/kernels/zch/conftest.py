import pytest
import torch

from shardwright.kernels.zch import backends, batched, reset

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["numba", "torch", "triton", pytest.param("torch on cuda", marks=needs_gpu)])
def backend_name(request):
    return request.param


@pytest.fixture
def device(backend_name, request, monkeypatch):
    """Installs one backend, and returns the device that it runs on."""
    device, backend = torch.device("cuda" if "cuda" in backend_name else "cpu"), backends.TORCH
    if backend_name == "numba":
        backend = backends.get_backend(device)
    elif backend_name == "triton":
        device = request.getfixturevalue("triton_device")
        from shardwright.kernels.tbe.rows_cuda import fill_uniform
        from shardwright.kernels.zch.ops_cuda import CudaZchOps

        backend = backends.Backend(CudaZchOps(), fill_uniform)
    for module in (batched, reset):
        monkeypatch.setattr(module, "get_backend", lambda _: backend)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # Waking threads costs more than these tables do.
    yield device
    torch.set_num_threads(thread_count)
