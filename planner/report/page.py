"""Renders the metrics as one self-contained web page."""

from collections.abc import Iterable, Sequence
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined

from .columns import HOST_COLUMNS, get_memory_columns, get_peak_columns, get_time_columns
from .dense import render_dense_section
from .layout import Column, Row
from .limits import LIMIT_COLUMNS
from .page_data import EvaluatedLayout, build_page_data
from .text import build_summary_lines, format_headline, render_text


def _read_asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text("utf-8")


def fill_template(name: str, scripts: Sequence[str], **values: object) -> str:
    environment = Environment(loader=FunctionLoader(_read_asset), autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(name).render(
        style=_read_asset("page.css"), script="".join(map(_read_asset, scripts)), **values
    )


def build_html_table(rows: Iterable[Row], columns: Sequence[Column]) -> Row:
    """The argument of the template's `table` macro."""
    return {
        "headings": [" ".join(heading.lstrip("<").split()) for heading, _ in columns],
        "is_text": [heading.startswith("<") for heading, _ in columns],
        "rows": [[cell(row) for _, cell in columns] for row in rows],
    }


def render_page(metrics: Row, layout: EvaluatedLayout | None) -> str:
    if layout is None:
        return fill_template("base.html", (), title=render_text(metrics, full=True), lines={}, data={})
    ranks = metrics["ranks"]
    on_gpu = metrics["summary"]["device"] == "cuda"
    return fill_template(
        "page.html",
        ("chart.js", "sheet.js", "ranks.js", "tables.js", "list.js"),
        title=format_headline(metrics),
        lines=build_summary_lines(metrics),
        dense=render_dense_section(metrics, full=True),
        limits=build_html_table(metrics["limits"]["trials"], LIMIT_COLUMNS) if "limits" in metrics else None,
        times=build_html_table(ranks, get_time_columns()),
        memory=build_html_table(ranks, get_memory_columns(ranks, on_gpu)),
        peaks=build_html_table(ranks, columns) if (columns := get_peak_columns(ranks, on_gpu)) else None,
        hosts=build_html_table(metrics["hosts"], HOST_COLUMNS),
        has_caches=bool(metrics["cached_tables"]),
        data=build_page_data(metrics, layout),
    )
