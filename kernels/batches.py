"""Copies of a `KeyedJaggedTensor` with some parts replaced."""

from collections.abc import Sequence

import torch
from numpy import ndarray
from torch import Tensor
from torchrec import KeyedJaggedTensor

from .private import batch_with, discard_offsets


def with_ids(features: KeyedJaggedTensor, ids: Tensor) -> KeyedJaggedTensor:
    return batch_with(features, ids, features.weights_or_none(), features.lengths_or_none())


def clone_batch(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    weights = features.weights_or_none()
    weights = None if weights is None else weights.clone()
    clone = batch_with(features, features.values().clone(), weights, features.lengths().clone())
    discard_offsets(clone)
    return clone


def used_here(tensor: Tensor) -> Tensor:
    """Keeps the stream that allocated `tensor` from reusing its memory before the current stream has read it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor


def on_device(numbers: Sequence[int] | ndarray, device: torch.device) -> Tensor:
    """`torch.tensor(numbers, device=...)` would wait for the device, and so would indexing by a list."""
    on_host = torch.as_tensor(numbers, dtype=torch.int64, device="cpu")
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host.to(device)


def joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
