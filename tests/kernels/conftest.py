import os

import pytest
import torch

if not torch.cuda.is_available():  # Triton reads this when a kernel is defined.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def triton_device():
    """A GPU, or else the CPU, where Triton's interpreter runs the kernels."""
    pytest.importorskip("triton")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
