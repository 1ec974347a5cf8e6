"""Plans the dense tower's parallelism and memory. Importing this package does not import torch."""

from typing import TYPE_CHECKING, Any

from .budget import DensePlan
from .config import REMAT_PRESETS, SHARDING_PRESETS, DenseConfig, DenseError
from .granularity import coalesced_modules
from .pipeline import pipeline_layout
from .towers import DenseTower, StatedTower, TowerFigures

if TYPE_CHECKING:
    from ..bridge.dense_tower import DenseReservation

__all__ = [
    "REMAT_PRESETS",
    "SHARDING_PRESETS",
    "DenseConfig",
    "DenseError",
    "DensePlan",
    "DenseReservation",
    "DenseTower",
    "StatedTower",
    "TowerFigures",
    "coalesced_modules",
    "pipeline_layout",
]


def __getattr__(name: str) -> Any:
    if name != "DenseReservation":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ..bridge.dense_tower import DenseReservation

    return DenseReservation
