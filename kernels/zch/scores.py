"""Eviction scores: integers that order and tie as the scores of TorchRec's policies do."""

import torch
from torch import Tensor
from torchrec.modules.mc_modules import (
    DistanceLFU_EvictionPolicy,
    LFU_EvictionPolicy,
    LRU_EvictionPolicy,
    MCHEvictionPolicy,
)

from ..private import decay_exponent

COUNTS, LAST_SEEN = "counts", "last_access_iter"  # TorchRec's names for a policy's per-slot metadata.
POLICIES = LFU_EvictionPolicy, DistanceLFU_EvictionPolicy, LRU_EvictionPolicy  # In the order of `SlotArrays`.
MAX_EXACT_FLOAT32 = 2**24


def supports_policy(policy: MCHEvictionPolicy) -> bool:
    """A negative exponent would give the reserved entry the lowest score, and evict it."""
    return type(policy) in POLICIES and (type(policy) is LFU_EvictionPolicy or decay_exponent(policy) >= 0)


def get_policy_key(policy: MCHEvictionPolicy) -> tuple[int, float, bool]:
    """Policies with equal keys compute equal scores."""
    exponent = 0 if type(policy) is LFU_EvictionPolicy else decay_exponent(policy)
    return POLICIES.index(type(policy)), exponent, isinstance(exponent, float)


def is_position_dependent(policy: MCHEvictionPolicy, device: torch.device) -> bool:
    """Whether a score's last bit depends on its index: torch's CPU `pow` uses scalar code for an array's tail."""
    _, exponent, is_float = get_policy_key(policy)
    return device.type == "cpu" and is_float and exponent not in (0, 0.5, 1, 2, 3)


def compute_scores(policy: MCHEvictionPolicy, step: int, *groups: dict[str, Tensor]) -> list[Tensor]:
    """Return the scores of each group of entries, which has the policy's `COUNTS` and `LAST_SEEN` columns."""
    if LAST_SEEN not in groups[0]:
        return [group[COUNTS] for group in groups]
    exponent = decay_exponent(policy)
    uses_floats = isinstance(exponent, float) and step < MAX_EXACT_FLOAT32
    if COUNTS not in groups[0] and exponent == 1 and uses_floats:
        return [group[LAST_SEEN] for group in groups]
    sizes = [group[LAST_SEEN].shape[0] for group in groups]

    def concatenate_column(name: str, dtype: torch.dtype) -> Tensor:
        """One array, as in TorchRec; see `is_position_dependent`."""
        parts = [group[name] for group in groups]
        return torch.cat(parts, out=parts[0].new_empty(sum(sizes), dtype=dtype))

    ages = concatenate_column(LAST_SEEN, torch.float32 if uses_floats else torch.int64)
    torch.sub(step + 1, ages, out=ages)
    ages = ages if exponent == 1 and uses_floats else ages.pow(exponent)
    scores = concatenate_column(COUNTS, torch.float32).div_(ages) if COUNTS in groups[0] else ages
    if scores.is_floating_point():
        scores = scores.view(torch.int32)  # Non-negative floats order as their bits do.
    return list((scores if COUNTS in groups[0] else scores.neg_()).split_with_sizes(sizes))
