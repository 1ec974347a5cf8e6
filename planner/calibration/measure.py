"""Replays a plan's lookups on the local device, one rank at a time."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...kernels import stack  # noqa: F401  (says what to install before torch's import can fail)

# isort: split
import numpy as np
import torch
from tabulate import tabulate

from ...kernels.timing.timers import STEPS
from ..common.errors import InvalidInputError, require_number
from ..common.formatting import escape_controls, format_bytes
from ..common.progress import open_progress_bar
from ..inputs.hardware import Hardware
from ..planning.core import Plan
from ..schemes.support import get_unsupported_reason
from ..schemes.table_wise import TABLE_WISE
from .calibrate import find_nearest_preset, select_local_device
from .lookup_case import create_rank_case
from .tbe_benchmark import TbeBenchmark

MAX_CPU_BYTES = 2**31  # filling more takes long, and changes the timings little


class RankTime(NamedTuple):
    rank: int
    shards: int
    predicted_ms: float
    forward_ms: float
    backward_ms: float
    shrunk: bool  # some tables lost rows to fit the device

    @property
    def measured_ms(self) -> float:
        return self.forward_ms + self.backward_ms


@dataclass(frozen=True)
class Measurement:
    ranks: tuple[RankTime, ...]
    device: str
    hardware: str  # whose coefficients gave the predictions
    most_bytes: int

    @property
    def slowest(self) -> RankTime:
        return max(self.ranks, key=lambda rank: rank.measured_ms)

    def as_dict(self) -> dict[str, Any]:
        ranks = [{**rank._asdict(), "measured_ms": rank.measured_ms} for rank in self.ranks]
        return {"device": self.device, "hardware": self.hardware, "slowest_rank": self.slowest.rank, "ranks": ranks}

    def __str__(self) -> str:
        errors = {r.rank: r.predicted_ms / r.measured_ms - 1 for r in self.ranks if r.shards}
        rows = [
            (
                f"{r.rank}{'*' if r.shrunk else ''}",
                r.shards,
                *(f"{ms:,.2f}" for ms in (r.predicted_ms, r.measured_ms, r.forward_ms, r.backward_ms)),
                f"{errors[r.rank]:+.0%}" if r.shards else "-",
            )
            for r in self.ranks
        ]
        headings = ("rank", "shards", "predicted", "measured", "forward", "backward", "error")
        predicted = max(self.ranks, key=lambda rank: rank.predicted_ms)
        lines = [
            "Lookup time per rank in ms, "
            f"measured on {self.device} and predicted for {escape_controls(self.hardware)}\n",
            tabulate(rows, headings, stralign="right", disable_numparse=True),
            f"\nSlowest: rank {self.slowest.rank} measured at {self.slowest.measured_ms:,.2f} ms, "
            f"rank {predicted.rank} predicted at {predicted.predicted_ms:,.2f} ms.",
        ]
        if errors:
            lines.append(f"Median error: {np.median(np.abs(list(errors.values()))):.0%}.")
        if any(rank.shrunk for rank in self.ranks):
            lines.append(
                f"* The tallest shards were shortened to fit in {format_bytes(self.most_bytes)}, in both figures."
            )
        return "\n".join(lines)


def _get_available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(0.7 * torch.cuda.mem_get_info(device)[0])
    return min(MAX_CPU_BYTES, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4)


def measure(
    plan: Plan,
    *,
    device: str | torch.device | None = None,
    hardware: Hardware | None = None,
    ranks: Sequence[int] | None = None,
    steps: int = STEPS,
    most_bytes: int | None = None,
) -> Measurement:
    """Predictions are for `hardware`, else the plan's if that is of the device's kind, else the nearest preset."""
    local = select_local_device(device)
    cluster = plan.problem.cluster
    hardware = hardware or (cluster.hardware if cluster.device == local.type else find_nearest_preset(local))
    if hardware.device != local.type:
        raise InvalidInputError(
            f"The hardware {hardware.name!r} is {hardware.device}, but the lookups run on {local.type}"
        )
    require_number("steps", steps, 2, integer=True)
    most_bytes = _get_available_bytes(local) if most_bytes is None else most_bytes
    require_number("The memory for tables", most_bytes, 2**20)
    ranks = ranks or range(cluster.world_size)
    for rank in ranks:
        require_number("A rank", rank, 0, cluster.world_size - 1, integer=True)
    for table, placed in zip(plan.problem.tables, plan.placements):
        if not placed.kernel.modelled or placed.kernel.for_inference:
            raise InvalidInputError(
                f"Table {table.name!r} uses the {placed.kernel.name} kernel, which cannot be replayed"
            )

    cases = {rank: create_rank_case(plan, rank, local.type, most_bytes) for rank in ranks}
    here = replace(cluster, hardware=hardware)
    for case in cases.values():
        for table, kernel in zip(case.tables, case.kernels):
            if reason := get_unsupported_reason(table, TABLE_WISE, kernel, here):
                raise InvalidInputError(
                    f"Table {table.name.rpartition('/')[0]!r} cannot be replayed on {local.type}: {reason}"
                )
    times = []
    with open_progress_bar("Replaying ranks", len(cases)) as show:
        for rank, case in cases.items():
            timed = TbeBenchmark(case, local).time_case(case, steps)
            times.append(RankTime(rank, len(case.tables), case.predict_ms(hardware), *timed, case.shrunk))
            show(len(times))
    return Measurement(tuple(times), str(local), hardware.name, most_bytes)
