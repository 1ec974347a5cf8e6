"""What an export did, or why it would lose ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...planner.common.errors import InfeasiblePlanError
from ...planner.common.formatting import escape_controls, format_count, format_truncated_list


@dataclass(frozen=True)
class IdLoss:
    """A table's trained ids that get no row."""

    table: str
    overflow_ids: Tensor
    collided: Tensor
    fullest_shard: int  # It is sent `routed_id_count` ids, which exceeds its `capacity`.
    routed_id_count: int
    capacity: int
    sufficient_slot_count: int

    @property
    def ids(self) -> Tensor:
        return torch.cat([self.overflow_ids, self.collided])

    def __str__(self) -> str:
        causes = []
        if len(self.overflow_ids):
            causes.append(
                f"{_format_ids(self.overflow_ids)} would have no slot, since TorchRec sends {self.routed_id_count:,} "
                f"ids to shard {self.fullest_shard}, which has room for {self.capacity:,}. "
                f"All fit in {self.sufficient_slot_count:,} slots."
            )
        if len(self.collided):
            causes.append(
                f"{_format_ids(self.collided)} would read another id's row, since TorchRec's sharded inference applies "
                "input_hash_func twice. Hash the ids before the model, and give the export None for the function."
            )
        return f"ZCH table {self.table!r}: {' '.join(causes)}"


def _format_ids(ids: Tensor, max_count: int = 5) -> str:
    shown = format_truncated_list(map(str, ids[:max_count].tolist()), max_count)
    return f"{format_count(len(ids), 'trained id')} ({shown}{', ...' if len(ids) > max_count else ''})"


class IdsDoNotFit(InfeasiblePlanError):
    """Nothing was written. By table, `ids` would have no row, and `slots` would be enough."""

    def __init__(self, losses: Sequence[IdLoss], remedies: Sequence[str] = ()) -> None:
        self.ids, self.slots = collect_lost_ids(losses), dict[str, int]()
        for loss in losses:
            if len(loss.overflow_ids):
                self.slots[loss.table] = max(loss.sufficient_slot_count, self.slots.get(loss.table, 0))
        choices = []
        if self.slots:
            options = " ".join(f"--slots {escape_controls(table)}={slots}" for table, slots in self.slots.items())
            choices += [f"Export with slots={self.slots} ({options}), and build the model with as many.", *remedies]
        choices.append("To drop the lowest-scored ids, export with allow_dropping=True (--allow-dropping).")
        super().__init__("\n".join([*map(str, losses), *choices]), proved=True)


def collect_lost_ids(losses: Sequence[IdLoss]) -> dict[str, Tensor]:
    """Tables of different collections may share a name."""
    return {loss.table: torch.cat([item.ids for item in losses if item.table == loss.table]) for loss in losses}


@dataclass(frozen=True)
class Export:
    """`dropped` has, by table, the ids that `allow_dropping` dropped."""

    folder: Path | str  # A string for a URL.
    lines: Sequence[str]
    dropped: dict[str, Tensor]

    def __str__(self) -> str:
        return "\n".join(map(escape_controls, self.lines))
