"""A calibrated machine, as a file that the planner takes in place of a preset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel
from tabulate import tabulate

from ..common.formatting import escape_controls, format_count
from ..files.profiles import load_profile, save_profile
from ..inputs.hardware import Hardware


class Accuracy(BaseModel):
    """Relative errors on timings that were left out of the fit."""

    timings: int
    median: float
    percentile_90: float

    @classmethod
    def from_errors(cls, errors: Sequence[float]) -> "Accuracy":
        median, high = np.quantile(errors, [0.5, 0.9]).round(4).tolist()
        return cls(timings=len(errors), median=median, percentile_90=high)


class HardwareProfile(BaseModel):
    format: Literal["shardwright-hardware"] = "shardwright-hardware"
    version: Literal[1, 2] = 2
    hardware: Hardware
    threads: int
    measured: list[str]
    preset: str  # supplies the figures that were not measured
    accuracy: dict[str, Accuracy]

    def save(self, path: str | Path) -> None:
        save_profile(self, path)

    def __str__(self) -> str:
        hardware = self.hardware
        links = ("memory", "host_link", "intra_host", "inter_host")
        bandwidths = [
            (name.replace("_", " "), f"{getattr(hardware, field):,.1f}", self._describe_source(field))
            for name, field in ((name, f"{name}_bandwidth") for name in links)
            if hardware.device == "cuda" or name != "host_link"
        ]
        errors = [(name, e.timings, f"{e.median:.1%}", f"{e.percentile_90:.1%}") for name, e in self.accuracy.items()]
        threads = f", {format_count(self.threads, 'thread')}" if hardware.device == "cpu" else ""
        sections = [
            f"Hardware profile: {escape_controls(hardware.name)} ({hardware.device}{threads})",
            tabulate(bandwidths, ("bandwidth", "GB/s", "source"), colalign=("left", "right"), disable_numparse=True),
            tabulate(errors, ("error on unseen shapes", "timings", "median", "90th percentile")),
        ]
        if "collectives" not in self.measured:
            sections.append(f"Collectives are the {self.preset} preset's. Run under torchrun to measure them.")
        return "\n\n".join(sections)

    def _describe_source(self, field: str) -> str:
        return "measured" if field in self.measured else "not measured"


def load_hardware(path: str | Path) -> Hardware:
    return load_profile(HardwareProfile, path).hardware
