"""Renders the report's metrics as text within 120 columns."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ..common.formatting import escape_controls, format_bytes, format_count
from .columns import (
    COMPONENT_NAMES,
    HOST_COLUMNS,
    RANGE_COLUMNS,
    ZCH_COLUMNS,
    get_cache_columns,
    get_memory_columns,
    get_peak_columns,
    get_table_columns,
    get_time_columns,
)
from .dense import render_dense_section
from .formats import abbreviate_names, format_ms, format_ranks, get_table_key, get_table_labels, truncate_middle
from .layout import Column, Row, format_grid, format_labelled_lines
from .limits import LIMIT_COLUMNS, format_limit_line

_SUMMARY_ROWS = 12  # per section
_SUMMARY_RANKS = 8
_SUMMARY_WARNING_WIDTH = 600
_NAME_WIDTH = 20
_RANKS_WIDTH = 14
_CAUSE_WIDTH = 54


def render_text(metrics: dict[str, Any], full: bool) -> str:
    if metrics["summary"] is None:
        return "Shardwright: none of the model's modules has a sharder, so there is nothing to plan."
    on_gpu = metrics["summary"]["device"] == "cuda"
    ranks = metrics["ranks"]
    tables = metrics["tables"]
    cached = metrics["cached_tables"]
    labels = get_table_labels(tables)
    short = {} if full else abbreviate_names(labels.values(), _NAME_WIDTH)

    def format_name(row: Row) -> str:
        label = labels[get_table_key(row)]
        return _wrap_text(label, _NAME_WIDTH) if full else short[label]

    def format_rank_cell(row: Row) -> str:
        return (_wrap_text if full else truncate_middle)(format_ranks(row["ranks"]), _RANKS_WIDTH)

    def format_cause(row: Row) -> str:
        return textwrap.fill(escape_controls(row["range_cause"]), _CAUSE_WIDTH, max_lines=None if full else 3)

    def render_section(title: str, rows: list[Row], columns: Sequence[Column], max_rows: int, weight: str) -> str:
        shown = rows if full or len(rows) <= max_rows else sorted(rows, key=lambda row: -row[weight])[:max_rows]
        cut = f" (the top {max_rows} of {len(rows):,})" if len(shown) < len(rows) else ""
        return f"{title}{cut}\n{format_grid(shown, columns)}" if rows else ""

    lines = build_summary_lines(metrics)
    if not full:
        more = " and more, which the full report names."
        lines["WARNING"] = [textwrap.shorten(w, _SUMMARY_WARNING_WIDTH, placeholder=more) for w in lines["WARNING"]]
    trials = metrics["limits"]["trials"] if "limits" in metrics else []
    memory = "hbm_bytes" if on_gpu else "host_bytes"
    peaks = get_peak_columns(ranks, on_gpu)
    sections = [
        format_labelled_lines(format_headline(metrics), lines),
        render_section("What limits this plan?", trials, LIMIT_COLUMNS, len(trials), "gain"),
        render_dense_section(metrics, full),
        render_section("Time per rank, in ms", ranks, get_time_columns(), _SUMMARY_RANKS, "step_ms"),
        render_section("Memory per rank", ranks, get_memory_columns(ranks, on_gpu), _SUMMARY_RANKS, memory),
        render_section("Peak memory per rank", ranks if peaks else [], peaks, _SUMMARY_RANKS, memory),
        render_section("Memory per host", metrics["hosts"] if full else [], HOST_COLUMNS, _SUMMARY_RANKS, "bytes"),
        render_section(
            "Tables",
            tables,
            [("<table", format_name), *get_table_columns(format_rank_cell, on_gpu)],
            _SUMMARY_ROWS,
            "ms",
        ),
        render_section(
            "UVM-cached tables",
            cached,
            [("<\ntable", format_name), *get_cache_columns(any(table["simulated"] for table in cached))],
            _SUMMARY_ROWS,
            "fetched_bytes_per_step",
        ),
        render_section(
            "Hit-rate ranges",
            [table for table in cached if table["hit_rate_range"] and table["ids_per_step"]],
            [("<table", format_name), *RANGE_COLUMNS, ("<why it is wide", format_cause)],
            _SUMMARY_ROWS,
            "fetched_bytes_per_step",
        ),
        render_section(
            "ZCH tables", metrics["zch_tables"], [("<table", format_name), *ZCH_COLUMNS], _SUMMARY_ROWS, "state_bytes"
        ),
    ]
    if not full and (len(tables) > _SUMMARY_ROWS or len(ranks) > _SUMMARY_RANKS):
        sections.append("The full report lists every table and rank.")
    return "\n\n".join(filter(None, sections))


def format_headline(metrics: dict[str, Any]) -> str:
    summary = metrics["summary"]
    world = summary["world_size"]
    local = summary["local_world_size"]
    ranks = (
        f"{format_count(world, 'rank')} ({escape_controls(summary['hardware'])}, "
        f"{format_count(world // local, 'host')})"
    )
    return (
        f"Shardwright plan: {format_count(summary['tables'], 'table')} on {ranks}, "
        f"batch {summary['batch_size']:,} per rank"
    )


def build_summary_lines(metrics: dict[str, Any]) -> dict[str, list[str]]:
    summary = metrics["summary"]
    tables = metrics["tables"]
    cached = metrics["cached_tables"]
    step = f"{format_ms(summary['step_ms'])} ms for the embeddings, modelled by the {summary['priced_by']}"
    if summary["gap"] is not None:
        step += f"; {summary['gap']:.1%} above the lower bound of {format_ms(summary['bound_ms'])} ms"
    rank = metrics["ranks"][summary["fullest_rank"]]
    host = metrics["hosts"][summary["fullest_host"]]
    memory = [
        f"fullest host {_format_usage(host['peak'], host['budget'])} (host {host['host']}, {host['peak']['phase']})"
    ]
    if summary["device"] == "cuda":
        peak = rank["hbm_peak"]
        memory.insert(
            0, f"fullest rank {_format_usage(peak, rank['hbm_budget'])} HBM (rank {rank['rank']}, {peak['phase']})"
        )
    caches = [
        f"{table['algorithm']} in {table['precision']}{', prefetched' if table['prefetch'] else ''}" for table in cached
    ]
    moved = summary["moved_bytes"]
    return {
        "Step": [step],
        "Bound by": [_format_step_split(summary)],
        "Bottleneck": [f"rank {summary['bottleneck_rank']}, mostly {_get_bottleneck_name(summary)}"],
        "Limited by": [format_limit_line(metrics["limits"], "dense" in metrics)] if "limits" in metrics else [],
        "Balance": [f"the average rank is busy for {summary['balance']:.1%} of the step"],
        "Memory": memory,
        "Sharding": [_format_counts(summary["shardings"].items())],
        "Kernels": [_format_counts(summary["kernels"].items())],
        "Optimizers": [
            _format_distribution(f"{table['optimizer']}, {table['output_dtype']} output" for table in tables)
        ],
        "Caches": [_format_distribution(caches)] if caches else [],
        "Moved": [] if moved is None else [f"{format_bytes(moved)} of weights since the previous plan"],
        "Planned in": [] if summary["bound_ms"] is None else [f"{summary['planning_seconds']:.2f} s"],
        "WARNING": metrics["warnings"],
        "Assumed": metrics["assumptions"],
    }


def _format_step_split(summary: Row) -> str:
    host, device, links = (format_ms(summary[key]) for key in ("host_ms", "device_ms", "link_ms"))
    relation = "beside" if summary["device"] == "cuda" else "plus"
    return f"the {summary['bound_by']}: host {host} ms, {relation} device {device} ms plus links {links} ms"


def _get_bottleneck_name(summary: Row) -> str:
    return "the host's calls" if summary["bound_by"] == "host" else COMPONENT_NAMES[summary["bottleneck_component"]]


def _wrap_text(text: str, width: int) -> str:
    return "\n".join(text[start : start + width] for start in range(0, len(text), width))


def _format_usage(peak: Row, budget: int) -> str:
    return f"{format_bytes(peak['bytes'])} of {format_bytes(budget)}"


def _format_counts(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts)


def _format_distribution(kinds: Iterable[str]) -> str:
    return "; ".join(f"{count:,} {kind}" for kind, count in sorted(Counter(kinds).items()))
