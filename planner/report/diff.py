"""Computes and renders the differences between two plans."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ..common.formatting import escape_controls, format_bytes, format_truncated_list, pack_ranks
from ..files.plan_file import StoredPlan
from ..planning.core import Plan
from ..planning.replanning import count_moved_bytes
from ..schemes.compute_kernels import get_kernel
from ..schemes.registry import SCHEMES
from .columns import COMPONENT_NAMES
from .layout import Column, Row, format_grid, format_labelled_lines
from .metrics import collect_metrics

_SUMMARY_ROWS = 20
_SHAPE = ("rows", "dim", "dtype")
_LAYOUT = ("sharding", "kernel", "ranks", "shard_rows", "shard_width", "load_factor")


def diff_plans(old_file: StoredPlan, new_file: StoredPlan) -> dict[str, Any]:
    old = old_file.evaluate()
    new = new_file.evaluate()
    matched = old_file.match(table.key for table in new.problem.tables)
    old_metrics = collect_metrics(old)
    new_metrics = collect_metrics(new)
    old_tables = _list_table_rows(old, old_metrics)
    new_tables = _list_table_rows(new, new_metrics)
    table_changes = []
    for table, placed, after in zip(new.problem.tables, new.placements, new_tables):
        index = matched.get(table.key)
        if index is None:
            table_changes.append(_describe_change("added", None, after))
        elif any(old_tables[index][key] != after[key] for key in _SHAPE):
            table_changes.append(
                _describe_change(
                    "resized", old_tables[index], after, count_moved_bytes(table, old.placements[index], placed)
                )
            )
        elif any(old_tables[index][key] != after[key] for key in _LAYOUT):
            moved = count_moved_bytes(table, old.placements[index], placed)
            table_changes.append(_describe_change("moved" if moved else "changed", old_tables[index], after, moved))
    unchanged = len(new_tables) - len(table_changes)
    matched_indices = set(matched.values())
    table_changes += [
        _describe_change("removed", before, None)
        for index, before in enumerate(old_tables)
        if index not in matched_indices
    ]
    return {
        "moved_bytes": sum(change["moved_bytes"] for change in table_changes),
        "unchanged": unchanged,
        "before": summarize_totals(old_metrics) | {"dense": old_file.tower and str(old_file.tower)},
        "after": summarize_totals(new_metrics) | {"dense": new_file.tower and str(new_file.tower)},
        "tables": sorted(table_changes, key=lambda change: -change["moved_bytes"]),
    }


def summarize_totals(report: dict[str, Any]) -> Row:
    """The plan-level metrics that `diff` and `sweep` compare."""
    summary = report["summary"]
    ranks = report["ranks"]
    fullest = ranks[summary["fullest_rank"]]
    return {
        **{key: summary[key] for key in ("hardware", "world_size", "batch_size", "step_ms", "fits")},
        "ms": ranks[summary["bottleneck_rank"]]["ms"],
        "fullest_hbm_bytes": fullest["hbm_peak"]["bytes"],
        "fullest_hbm_budget": fullest["hbm_budget"],
        "hbm_bytes": sum(rank["hbm_bytes"] for rank in ranks),
        "host_bytes": sum(rank["host_bytes"] for rank in ranks),
        "uvm_tables": sum(count for kernel, count in summary["kernels"].items() if get_kernel(kernel).offloads),
    }


def _list_table_rows(plan: Plan, report: dict[str, Any]) -> list[Row]:
    return [{**row, "load_factor": placed.load_factor} for row, placed in zip(report["tables"], plan.placements)]


def _describe_change(kind: str, before: Row | None, after: Row | None, moved: int = 0) -> Row:
    named = after or before or {}
    before, after = ({key: row[key] for key in (*_SHAPE, *_LAYOUT)} if row else None for row in (before, after))
    identity = {"name": named["name"], "collection": named["collection"]}
    return {**identity, "change": kind, "moved_bytes": moved, "before": before, "after": after}


def render_diff(diff: dict[str, Any], title: str, full: bool) -> str:
    before = diff["before"]
    after = diff["after"]
    tables = diff["tables"]
    counts = {**Counter(change["change"] for change in tables), "unchanged": diff["unchanged"]}
    replicas = [
        change["name"]
        for change in tables
        if [side and not SCHEMES[side["sharding"]].traits.saves_shards for side in (change["before"], change["after"])]
        in ([True, False], [False, True])
    ]
    warnings = [f"The plan {side} overflows its memory." for side in ("before", "after") if not diff[side]["fits"]]
    if replicas:
        warnings.append(f"Checkpoint keys change for {format_truncated_list(replicas)}, in or out of data-parallel.")
    lines = {
        "Transfer": [f"{format_bytes(diff['moved_bytes'])} of weights, between ranks"],
        "Tables": [", ".join(f"{count:,} {kind}" for kind, count in counts.items())],
        "Tower": (
            [f"from {before['dense'] or 'none'}", f"to {after['dense'] or 'none'}"]
            if before["dense"] != after["dense"]
            else []
        ),
        "WARNING": warnings,
    }

    def compare_values(name: str, old: float, new: float, format_value: Callable[[float], str]) -> list[Row]:
        change = f"{new / old - 1:+.1%}" if old and old != new else ""
        return (
            [{"": name, "before": format_value(old), "after": format_value(new), "change": change}]
            if old or new
            else []
        )

    sizes = {"fullest rank's HBM": "fullest_hbm_bytes", "all HBM": "hbm_bytes", "all host memory": "host_bytes"}
    rows = [
        {
            "": "cluster",
            "before": escape_controls(before["hardware"]),
            "after": escape_controls(after["hardware"]),
            "change": "",
        },
        *compare_values("ranks", before["world_size"], after["world_size"], "{:,}".format),
        *compare_values("batch per rank", before["batch_size"], after["batch_size"], "{:,}".format),
        *compare_values("step, modelled ms", before["step_ms"], after["step_ms"], "{:,.3f}".format),
    ]
    for part, name in COMPONENT_NAMES.items():
        rows += compare_values(f"- {name}", before["ms"][part], after["ms"][part], "{:,.3f}".format)
    for name, key in sizes.items():
        rows += compare_values(name, before[key], after[key], format_bytes)
    overview: list[Column] = [(key or "<", lambda row, key=key: row[key]) for key in rows[0]]  # type: ignore[misc]
    sections = [format_labelled_lines(escape_controls(title), lines), format_grid(rows, overview)]
    if shown := tables if full else tables[:_SUMMARY_ROWS]:
        columns: list[Column] = [
            ("<table", lambda row: escape_controls(row["name"])),
            ("<change", lambda row: row["change"]),
            ("<before", lambda row: _format_layout(row["before"], row["change"])),
            ("<after", lambda row: _format_layout(row["after"], row["change"])),
            ("transfer", lambda row: format_bytes(row["moved_bytes"]) if row["moved_bytes"] else "-"),
        ]
        more = f"\nand {len(tables) - len(shown):,} more, which --full lists" if len(shown) < len(tables) else ""
        sections.append(format_grid(shown, columns) + more)
    return "\n\n".join(sections)


def _format_layout(table: Row | None, change: str) -> str:
    if table is None:
        return "-"
    shape = f"{table['rows']:,}x{table['dim']} {table['dtype']}, " if change == "resized" else ""
    used = get_kernel(table["kernel"])
    kernel = "" if used.modelled and not used.offloads else f", {used.name.removeprefix('fused_')}"
    factor = f" {table['load_factor']:.3g}" if table["load_factor"] else ""
    ranks = format_truncated_list(map(str, pack_ranks(table["ranks"])), 4).replace(", ", ",")
    return f"{shape}{table['sharding']} on {ranks}{kernel}{factor}"
