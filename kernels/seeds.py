"""Hashes and random numbers that are the same under every plan."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

HASH_MULTIPLIERS = (0xFF51AFD7ED558CCD - 2**64, 0xC4CEB9FE1A85EC53 - 2**64)  # Murmur3's, as signed numbers.


def derived_seed(seed: int, *names: object) -> int:
    """An unrelated 63-bit seed for each list of names."""
    return int.from_bytes(hashlib.blake2b(repr((seed, *names)).encode(), digest_size=8).digest()) >> 1


def hashed(values: Tensor) -> Tensor:
    """A one-to-one hash of int64 values."""
    for multiplier in HASH_MULTIPLIERS:
        values = (values >> 33).bitwise_and_(2**31 - 1).bitwise_xor_(values).mul_(multiplier)
    return values


@contextmanager
def own_random_numbers(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Leaves torch's generators as they were, so that dropout and dense weights do not depend on the plan."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
        yield
