"""Decides where each embedding table goes, and reports why."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import Planner
    from .bridge.traffic import load_traffic, profile_traffic
    from .calibration.calibrate import calibrate

__all__ = ["Planner", "calibrate", "load_traffic", "profile_traffic"]


def __getattr__(name: str) -> Any:
    """Import the public names on first use, so that the rest of the package works without torch."""
    if name == "Planner":
        from . import api

        return api.Planner
    if name == "calibrate":
        from .calibration.calibrate import calibrate

        return calibrate
    if name in ("load_traffic", "profile_traffic"):
        from .bridge import traffic

        return getattr(traffic, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
