"""Computes the throughput and cost of each sweep point, and selects the best points."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ..common.errors import InvalidInputError, require_known, require_positive
from ..common.formatting import format_truncated_list
from ..report.layout import Row
from ..report.sweep import get_step_ms

_HARDWARE_KEYS = ("cluster", "world_size", "local_world_size")
_MAX_OPTION_VALUE = 10**15


class SweepTarget(NamedTuple):
    step_ms: float | None = None
    samples_per_second: float | None = None

    @classmethod
    def from_options(cls, step_ms: float | None, samples_per_second: float | None) -> "SweepTarget":
        for option, value in (("--target-step-ms", step_ms), ("--target-throughput", samples_per_second)):
            if value is not None:
                require_positive(option, value, _MAX_OPTION_VALUE)
        return cls(step_ms, samples_per_second)


def read_prices(arguments: Sequence[str], clusters: Collection[str]) -> dict[str, float]:
    """Per GPU-hour, for every cluster or for none. Each argument is "NAME=PRICE", or "PRICE" for all others."""
    prices: dict[str, float] = {}
    for item in arguments:
        name, _, number = item.rpartition("=")
        if name:
            require_known("In --price, the cluster", name, clusters)
        if name in prices:
            raise InvalidInputError(f"--price gives {name or 'all clusters'} two prices")
        try:
            prices[name] = float(number)
        except ValueError:
            raise InvalidInputError(
                f"--price takes a number or NAME=NUMBER, such as h100-80=2.5, not {item!r}"
            ) from None
        require_positive("--price", prices[name], _MAX_OPTION_VALUE)
    if prices and "" not in prices and (missing := [name for name in clusters if name not in prices]):
        raise InvalidInputError(f"--price has no price for {format_truncated_list(missing)}")
    return {name: prices.get(name) or prices[""] for name in clusters} if prices else {}


def add_cost_metrics(point: Row, prices: Mapping[str, float], target: SweepTarget) -> Row:
    ranks = point["world_size"]
    hourly = ranks * prices[point["hardware"]] if prices else None
    if not point["fits"]:
        return point | {"price_per_hour": hourly, "meets_target": False}
    step_ms = get_step_ms(point)
    if not step_ms:
        raise InvalidInputError("No table is ever read, so a step takes no time. Give the tables a pooling factor.")
    speed = 1000 * ranks * point["batch_size"] / step_ms
    return point | {
        "samples_per_second": speed,
        "gpu_us_per_sample": 1e6 * ranks / speed,
        "price_per_hour": hourly,
        "cost_per_billion_samples": hourly and 1e9 * hourly / 3600 / speed,
        "meets_target": step_ms <= (target.step_ms or step_ms) and speed >= (target.samples_per_second or 0),
    }


def select_best_points(points: list[Row]) -> Row:
    """For each combination of the settings that are not the hardware's, the indices of the best points."""
    jobs: dict[tuple[tuple[str, str], ...], list[int]] = {}
    for index, point in enumerate(points):
        job = tuple((key, value) for key, value in point["settings"].items() if key.split(".")[0] not in _HARDWARE_KEYS)
        jobs.setdefault(job, []).extend([index] if point["fits"] else [])

    def find_best_point(indices: list[int], allowed: Callable[[Row], bool], *order: str) -> int | None:
        candidates = (index for index in indices if allowed(points[index]))
        return min(candidates, key=lambda index: [points[index][key] or 0 for key in order], default=None)

    def is_target_met(point: Row) -> bool:
        return point["meets_target"]

    size = "world_size", "hbm_per_rank", "whole_step_ms", "step_ms"
    per_sample = "cost_per_billion_samples", "gpu_us_per_sample"
    return {
        "smallest": [
            {
                "settings": dict(job),
                "point": find_best_point(fitting, lambda _: True, *size),
                "point_without_uvm": find_best_point(fitting, lambda point: not point["uvm_tables"], *size),
            }
            for job, fitting in jobs.items()
        ],
        "cheapest": [
            {
                "settings": dict(job),
                "point": find_best_point(fitting, is_target_met, *per_sample, *size),
                "point_by_hour": find_best_point(fitting, is_target_met, "price_per_hour", "world_size", *per_sample),
            }
            for job, fitting in jobs.items()
        ],
    }
