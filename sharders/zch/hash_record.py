"""Records a table's `input_hash_func` in the last two entries of its `_output_segments_tensor`."""

from typing import Any

import torch
from torch import Tensor

from ...kernels import private
from ...kernels.seeds import derived_seed


def compute_hash_record(module: Any) -> list[int]:
    """Return the hash function's fingerprint, and minus its `input_hash_size`, or -1 without a function."""
    return [_compute_fingerprint(module), -1 if private.input_hash_func(module) is None else -module.input_size()]


def _compute_fingerprint(module: Any) -> int:
    """Return a number below -1 that depends on the output of `input_hash_func` for 40 fixed ids."""
    ids, function = torch.tensor([3**power for power in range(40)], device="cpu"), private.input_hash_func(module)
    if function is not None:
        ids = function(ids.to(private.saved_step(module).device), module.input_size())
    return -2 - derived_seed(0, ids.tolist()) // 2


def has_hash_record(segments: Tensor) -> bool:
    """TorchRec pads its segments with -1."""
    return int(segments[-2]) < -1


def explain_hash_change(module: Any, segments: Tensor, records_size: bool = False) -> str | None:
    """Return why `module` would not find the ids that were saved with `segments`.

    `records_size` says that their writer recorded any function's `input_hash_size`, though no fingerprint.
    """
    function, size = private.input_hash_func(module), -int(segments[-1])
    if size > 1 and (function is None or size != module.input_size()):
        setting = "no input_hash_func" if function is None else f"input_hash_size={module.input_size()}"
        return f"its ids were hashed with input_hash_size={size}, but the module now has {setting}"
    if has_hash_record(segments) and int(segments[-2]) == _compute_fingerprint(module):
        return None
    if size <= 1 and function is not None and (records_size or has_hash_record(segments)):
        return "it was saved with no input_hash_func, but the module now has one"
    return "its ids were hashed by another input_hash_func" if has_hash_record(segments) else None
