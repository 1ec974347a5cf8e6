"""What a check is, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

import torch

TIMEOUT_SECONDS = 120  # A first check also starts the ranks, and may compile kernels.


class OnCpu(Enum):
    COUNTS = auto()  # It proves the same of the CPU.
    REHEARSES = auto()  # Its code runs and may fail, but only a GPU can pass it.
    SKIPS = auto()


@dataclass
class Outcome:
    figures: dict = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)  # Results that are not the right ones.
    missed: list[str] = field(default_factory=list)  # Figures beyond their limits.

    def expect(self, name: str, value: float, least: float = -torch.inf, most: float = torch.inf) -> None:
        self.figures[name] = value
        if not least <= value <= most:
            self.missed.append(f"{name} is {value:.3g}, and the limit is {least if value < least else most:g}")


@dataclass(frozen=True)
class Check:
    """Every rank calls `run`, in a directory that the checks of a part share. The first rank's outcome counts."""

    name: str
    run: Callable[[torch.device], Outcome]
    on_cpu: OnCpu
    ranks: int = 1
    timeout_seconds: float = TIMEOUT_SECONDS
    replays: bool = False  # Its ranks then share the first GPU over gloo, even if there is a GPU for each.


def rehearse_if(condition: bool) -> OnCpu:
    return OnCpu.REHEARSES if condition else OnCpu.SKIPS
