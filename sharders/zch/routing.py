"""Which rank owns an id.

A row-wise table splits the range of a 64-bit hash of the id, so ids of any distribution spread evenly. The hash is a
bijection, so a load can move the boundaries to give each rank an exact number of ids.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ...kernels.seeds import hashed


def compute_even_boundaries(shares: Sequence[int], device: torch.device) -> Tensor:
    """Return the highest hash of each rank but the last, so that each range is proportional to the rank's share."""
    ends = list(accumulate(shares))
    return torch.tensor([(2**64 - 1) * end // ends[-1] - 2**63 for end in ends[:-1]], dtype=torch.int64, device=device)


def find_owner_ranks(ids: Tensor, hash_boundaries: Tensor) -> Tensor:
    return torch.bucketize(hashed(ids), hash_boundaries)
