"""Plans every combination of some settings."""

import math
import os
import re
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

from ..common.errors import InfeasiblePlanError, InvalidInputError
from ..common.formatting import escape_controls
from ..files.table_list import StoredTableList
from ..report import Report
from ..report.diff import summarize_totals
from ..report.layout import Row
from ..report.sweep import format_settings
from .composition import compose_config
from .config import PlanConfig
from .make_plan import make_plan
from .output import show_spinner
from .sweep_selection import SweepTarget, add_cost_metrics, select_best_points

MAX_POINTS = 1000
_MAX_WORKERS = 6  # each takes half a GiB for 10,000 tables
_MIN_TABLES_FOR_WORKERS = 200  # tables, over all plans
_WORLD_SIZES = "1,2,4,8,16,32,64,128"


def expand_combinations(overrides: Sequence[str], presets: Path | None) -> list[tuple[dict[str, str], PlanConfig]]:
    """Each combination's varying settings and its composed config."""
    values_by_key = {key: values for key, _, values in (override.partition("=") for override in overrides)}
    values_by_key["world_size"] = values_by_key.pop("world_size", _WORLD_SIZES)  # last, so that it changes fastest
    # A comma within brackets belongs to its value.
    axes = {key: list(dict.fromkeys(re.split(r",(?![^\[{]*[\]}])", values))) for key, values in values_by_key.items()}
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise InvalidInputError(f"These settings have {count:,} combinations, and the limit is {MAX_POINTS:,}")
    return [
        (
            {key: value for key, value in zip(axes, values) if len(axes[key]) > 1},
            compose_config([f"{key}={value}" for key, value in zip(axes, values)], presets),
        )
        for values in product(*axes.values())
    ]


def run_sweep(
    table_list: StoredTableList,
    cases: Sequence[tuple[dict[str, str], PlanConfig]],
    prices: Mapping[str, float],
    target: SweepTarget,
) -> Row:
    points = []
    with _create_mapper(len(table_list.content.tables), len(cases)) as mapped:
        results = mapped(partial(_plan_point, table_list), [config for _, config in cases])
        for number, (settings, _) in enumerate(cases, 1):
            with show_spinner(f"Planning {number} of {len(cases)}: {escape_controls(format_settings(settings))}"):
                points.append(add_cost_metrics({"settings": settings, **next(results)}, prices, target))
    if all(point["error"] for point in points):
        raise InvalidInputError(points[0]["error"])
    return {"points": points, "target": target._asdict(), **select_best_points(points)}


@contextmanager
def _create_mapper(tables: int, plans: int) -> Iterator[Callable[..., Iterator[Row]]]:
    """`map`, over several processes where the work outweighs starting them."""
    workers = min(plans, os.cpu_count() or 1, _MAX_WORKERS)
    if workers == 1 or tables * plans < _MIN_TABLES_FOR_WORKERS:
        yield map
        return
    # Ctrl-C ends the workers without a traceback each.
    pool = ProcessPoolExecutor(workers, get_context("spawn"), signal.signal, (signal.SIGINT, signal.SIG_DFL))
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


def _plan_point(table_list: StoredTableList, config: PlanConfig) -> Row:
    hardware = config.cluster.build_hardware()
    point = {"hardware": hardware.name, "world_size": config.world_size, "fits": False, "error": None}
    try:
        metrics = Report.from_plan(make_plan(table_list, config, explain=False)).as_dict()
    except InfeasiblePlanError:
        return point
    except InvalidInputError as error:  # such as a rank that is pinned but missing from the smaller clusters
        return point | {"error": str(error)}
    total_step_ms = metrics["dense"]["step_ms"] if "dense" in metrics else None
    # With sharding groups, the metrics are one group's.
    return (
        point
        | summarize_totals(metrics)
        | {"world_size": config.world_size, "hbm_per_rank": hardware.hbm_bytes, "whole_step_ms": total_step_ms}
    )
