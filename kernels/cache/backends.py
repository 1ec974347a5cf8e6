"""Selects the slot map's implementation for a device."""

import torch

from ..compiling.backends import select_backend
from .slot_map import SlotMap


def _load_reference() -> type[SlotMap]:
    return SlotMap


def _load_triton() -> type[SlotMap]:
    from .slot_map_cuda import TritonSlotMap

    return TritonSlotMap


def get_slot_map_type(device: torch.device) -> type[SlotMap]:
    """A CPU runs the cache only for tests, so it takes the reference."""
    return select_backend(device, _load_reference, _load_reference, _load_triton)
