"""Renders a sweep's results as text and as a page."""

from collections.abc import Callable, Iterator
from typing import Any

from ..common.formatting import escape_controls, format_bytes, format_count
from .formats import format_decimal, format_utilization
from .layout import Column, Row, format_grid

_TITLE = "Shardwright sweep"


def format_settings(settings: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def get_step_ms(point: Row) -> float:
    """The step time of a point that fits, including any dense tower."""
    return point["whole_step_ms"] or point["step_ms"]


def render_sweep_text(sweep: Row) -> str:
    answers = "\n".join([*_describe_smallest(sweep), *_describe_cheapest(sweep)])
    return "\n\n".join([_describe_basis(sweep), format_grid(sweep["points"], _get_columns(sweep)), answers])


def render_sweep_page(sweep: Row) -> str:
    from .page import build_html_table, fill_template

    cost, unit = _get_cost_metric(sweep)
    cheapest = {job["point"] for job in sweep["cheapest"]}
    points = [
        {
            "row": row,
            "line": _format_hardware(point, lambda key: key not in ("cluster", "world_size")),
            "ranks": point["world_size"],
            "speed": point["samples_per_second"],
            "step": get_step_ms(point),
            "cost": point[cost],
            "cheapest": row in cheapest,
        }
        for row, point in enumerate(sweep["points"])
        if point["fits"]
    ]
    return fill_template(
        "sweep.html",
        ("chart.js", "sheet.js", "sweep.js"),
        title=_TITLE,
        lines={
            "Cost": list(_describe_cheapest(sweep)),
            "Size": list(_describe_smallest(sweep)),
            "Basis": [_describe_basis(sweep)],
        },
        points=build_html_table(sweep["points"], _get_columns(sweep)),
        data={
            "points": points,
            "lines": list(dict.fromkeys(point["line"] for point in points)),
            "target": sweep["target"],
            "costTitle": unit,
        },
    )


def _has_tower(sweep: Row) -> bool:
    return any(point.get("whole_step_ms") for point in sweep["points"])


def _get_cost_metric(sweep: Row) -> tuple[str, str]:
    """The key of the metric by which clusters are ranked, and its unit."""
    if sweep["points"][0]["price_per_hour"] is None:
        return "gpu_us_per_sample", "GPU-us per sample"
    return "cost_per_billion_samples", "cost per billion samples"


def _describe_basis(sweep: Row) -> str:
    covers = "Speeds and costs include the dense tower" if _has_tower(sweep) else "They cover only the embeddings"
    return f"All values are modelled. {covers}. Batches are per rank."


def _get_columns(sweep: Row) -> list[Column]:
    varied = sweep["points"][0]["settings"]

    def create_setting_column(key: str) -> Column:
        return f"<{key}", lambda row: escape_controls(row["settings"][key])

    def create_metric_column(heading: str, key: str, format_value: Callable[[Any], str]) -> Column:
        return heading, lambda row: format_value(row[key]) if row.get(key) else "-"

    def format_hbm_utilization(row: Row) -> str:
        return format_utilization(row["fullest_hbm_bytes"], row["fullest_hbm_budget"]) if row.get("hbm_bytes") else "-"

    columns = [
        ("<cluster", lambda row: escape_controls(row["hardware"])),
        *(create_setting_column(key) for key in varied if key not in ("cluster", "world_size")),
        create_metric_column("ranks", "world_size", "{:,}".format),
    ]
    if "batch_size" not in varied:
        columns.append(create_metric_column("batch", "batch_size", "{:,}".format))
    columns.append(
        create_metric_column("step\nms", "whole_step_ms" if _has_tower(sweep) else "step_ms", "{:,.3f}".format)
    )
    if _has_tower(sweep):
        columns.append(create_metric_column("tables\nms", "step_ms", "{:,.3f}".format))
    columns += [
        create_metric_column("samples\na second", "samples_per_second", "{:,.0f}".format),
        create_metric_column("GPU-us\na sample", "gpu_us_per_sample", format_decimal),
    ]
    if sweep["points"][0]["price_per_hour"] is not None:
        columns += [
            create_metric_column("cost\nan hour", "price_per_hour", "{:,.2f}".format),
            create_metric_column("cost a\nbillion", "cost_per_billion_samples", format_decimal),
        ]
    cheapest = [sweep["points"][job["point"]] for job in sweep["cheapest"] if job["point"] is not None]
    status = "<status", lambda row: _format_status(row) + (", cheapest" if row in cheapest else "")
    return [
        *columns,
        ("fullest\nHBM", format_hbm_utilization),
        create_metric_column("host\nmemory", "host_bytes", format_bytes),
        status,
    ]


def _format_status(point: Row) -> str:
    if not point["fits"]:
        return escape_controls(point["error"].split("\n")[0]) if point["error"] else "does not fit"
    offloaded = f", {format_count(point['uvm_tables'], 'UVM table')}" if point["uvm_tables"] else ""
    return ("fits" if point["meets_target"] else "too slow") + offloaded


def _describe_smallest(sweep: Row) -> Iterator[str]:
    def describe_point(index: int | None) -> str:
        if index is None:
            return "none of these"
        return f"{_format_cluster(sweep['points'][index])}, at {get_step_ms(sweep['points'][index]):,.3f} ms"

    for job in sweep["smallest"]:
        yield f"Smallest that fits{_format_job_suffix(job)}: {describe_point(job['point'])}"
        if job["point_without_uvm"] != job["point"]:
            yield f"  with every table in HBM: {describe_point(job['point_without_uvm'])}"


def _describe_cheapest(sweep: Row) -> Iterator[str]:
    cost, unit = _get_cost_metric(sweep)
    is_priced = cost != "gpu_us_per_sample"
    target = sweep["target"]
    goals = [
        words.format(target[key])
        for key, words in (("step_ms", "a step of {:g} ms"), ("samples_per_second", "{:,.0f} samples a second"))
        if target[key]
    ]
    meets = f" that reaches {' and '.join(goals)}" if goals else ""

    def describe_point(index: int | None) -> str:
        if index is None:
            return "none of these"
        point = sweep["points"][index]
        unit_cost = format_decimal(point[cost])
        price = (
            f"{unit_cost} per billion samples, {point['price_per_hour']:,.2f} an hour"
            if is_priced
            else f"{unit_cost} {unit}"
        )
        step = f"{get_step_ms(point):,.3f} ms, " if target["step_ms"] else ""
        return f"{_format_cluster(point)}, at {step}{point['samples_per_second']:,.0f} samples a second and {price}"

    for job in sweep["cheapest"]:
        yield (
            f"{'Cheapest' if is_priced else 'Least GPU time'} per sample{meets}{_format_job_suffix(job)}: "
            f"{describe_point(job['point'])}"
        )
        if goals and job["point_by_hour"] != job["point"]:
            yield f"  {'cheapest per hour' if is_priced else 'fewest ranks'}: {describe_point(job['point_by_hour'])}"


def _format_job_suffix(job: Row) -> str:
    return escape_controls(f" with {format_settings(job['settings'])}") if job["settings"] else ""


def _format_cluster(point: Row) -> str:
    return f"{point['world_size']:,} x {_format_hardware(point, lambda key: key.startswith(('cluster.', 'local_')))}"


def _format_hardware(point: Row, is_shown: Callable[[str], bool]) -> str:
    settings = {key: value for key, value in point["settings"].items() if is_shown(key)}
    return escape_controls(f"{point['hardware']} {format_settings(settings)}".strip())
