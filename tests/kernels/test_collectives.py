"""Object collectives select the rank's GPU. CUDA and NCCL are mocked, since no test needs a GPU."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from shardwright.kernels import collectives


@pytest.mark.parametrize("function", [collectives.all_gather_objects, collectives.broadcast_object])
@pytest.mark.parametrize(
    ("backend", "device", "bound_device", "current_index", "device_count", "expected_indices"),
    [
        ("cuda:nccl", None, None, 0, 8, [3]),
        ("cpu:gloo,cuda:nccl", "cuda", None, 0, 8, [3]),
        ("cuda:nccl", "cuda:5", "cuda:6", 2, 8, [5]),
        ("cuda:nccl", "cpu", "cuda:6", 2, 8, [6]),
        ("cuda:nccl", None, None, 2, 8, [2]),
        ("cuda:nccl", None, None, 0, 1, [0]),  # CUDA_VISIBLE_DEVICES gives each rank one GPU.
        ("cpu:gloo,cuda:gloo", "cuda:5", None, 0, 8, []),
    ],
)
def test_selects_the_device_before_the_collective(
    monkeypatch, function, backend, device, bound_device, current_index, device_count, expected_indices
):
    selected_indices, indices_at_collective = [], []
    distributed = mock.Mock(**{"get_backend_config.return_value": backend, "get_world_size.return_value": 4})
    for collective in (distributed.all_gather_object, distributed.broadcast_object_list):
        collective.side_effect = lambda *_, **__: indices_at_collective.append(list(selected_indices))
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(collectives, "dist", distributed)
    monkeypatch.setattr(torch.cuda, "set_device", selected_indices.append)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current_index)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: device_count)
    group = SimpleNamespace(bound_device_id=bound_device and torch.device(bound_device))
    function("value", group, device and torch.device(device))
    assert indices_at_collective == [expected_indices]
