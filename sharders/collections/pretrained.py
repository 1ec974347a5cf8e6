"""Carries what an unsharded collection already holds into its shards.

Ranks may hold different copies, or none. Taking one rank's, as `DistributedDataParallel` does, keeps the result
independent of the plan.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...kernels.collectives import all_gather_objects
from ...kernels.tbe.initial import Piece, copy_block

ELEMENTS_AT_ONCE = 2**22


def with_peers(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """`group`, if it has other ranks that answer."""
    return group if group is not None and group.size() > 1 and dist.get_backend(group) != "fake" else None


class FirstCopies:
    """Of each matrix, the copy of the first rank that has it off the meta device. Every rank must take part."""

    def __init__(self, own: Mapping[str, Tensor], group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._own, self._group, self._device = own, with_peers(group), device
        held = {name: (tuple(each.shape), each.dtype) for name, each in own.items() if not each.is_meta}
        self._held: list[Any] = [held]
        if self._group:
            self._held = all_gather_objects(held, self._group, device)
        self.names = [] if device.type == "meta" else sorted(set[str]().union(*self._held))

    def on_every_rank(self, name: str) -> bool:
        return all(name in held for held in self._held)

    def require_shape(self, name: str, shape: tuple[int, int]) -> None:
        for rank, held in enumerate(self._held):
            if name in held and (found := held[name][0]) != shape:
                raise ValueError(f"Table {name!r} has the shape {shape}, but its weights have {found} on rank {rank}.")

    @torch.no_grad()
    def fill(self, name: str, pieces: Sequence[Piece]) -> None:
        source, (shape, dtype) = next((rank, held[name]) for rank, held in enumerate(self._held) if name in held)
        height = max(1, ELEMENTS_AT_ONCE // shape[1])
        for first in range(0, shape[0], height):
            block = torch.empty(min(height, shape[0] - first), shape[1], dtype=dtype, device=self._device)
            if not self._group or self._group.rank() == source:
                block.copy_(self._own[name][first : first + height])
            if self._group:
                dist.broadcast(block, group=self._group, group_src=source)
            copy_block(block, first, pieces)
