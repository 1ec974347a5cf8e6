"""Renders the dense tower's metrics as text."""

import textwrap
from collections.abc import Callable, Iterator, Sequence

from ..common.formatting import escape_controls, format_bytes, format_count, format_truncated_list
from .layout import Column, Row, format_grid, wrap_labelled_line

_SUMMARY_ROWS = 8
_USES = ("parameters", "gradients", "optimizer", "activations", "buffers")


def render_dense_section(metrics: Row, full: bool) -> str:
    if "dense" not in metrics:
        return ""
    dense = metrics["dense"]
    on_gpu = metrics["summary"]["device"] == "cuda"

    def render_table(title: str, rows: list[Row], columns: Sequence[Column]) -> str:
        shown = rows if full or len(rows) <= _SUMMARY_ROWS else [*rows[: _SUMMARY_ROWS - 1], rows[-1]]
        cut = f" ({len(shown)} of {len(rows)})" if len(shown) < len(rows) else ""
        return f"{title}{cut}\n{format_grid(shown, columns)}"

    def create_size_formatter(key: str) -> Callable[[Row], str]:
        return lambda row: format_bytes(row[key]) if row[key] else "-"

    memory = "HBM" if on_gpu else "memory"
    lines = [wrap_labelled_line(label, text) for label, text in _iter_summary_lines(dense)]
    columns = [
        ("<ranks", lambda row: _format_span(row["ranks"])),
        ("<layers", lambda row: textwrap.fill(", ".join(map(_format_span, row["layers"])), 14)),
        (memory, create_size_formatter("hbm")),
        *((use, create_size_formatter(use)) for use in _USES),
        ("offloaded", create_size_formatter("host")),
        ("sent", create_size_formatter("sent_bytes")),
    ]
    sections = ["\n".join(["Dense tower", *lines]), render_table("Dense memory per rank", dense["stages"], columns)]
    if dense["granularity"] and dense["granularity"]["modules"]:
        columns = [
            ("granularity", lambda row: f"{row['granularity']:,}"),
            ("<class", lambda row: escape_controls(row["class"])[:30]),
            ("<coalesced", lambda row: "yes" if row["coalesced"] else ""),
            ("<modules", lambda row: textwrap.fill(_format_module_names(row["names"]), 60)),
        ]
        sections.append(render_table("Module granularities", dense["granularity"]["modules"], columns))
    if dense["alternatives"]:
        columns = [
            ("<remat", lambda row: row["remat"]),
            ("threshold", lambda row: f"{row['module_granularity_threshold']:,}"),
            ("FSDP units", lambda row: row["fsdp_units"] or "-"),
            (f"tower {memory}", create_size_formatter("hbm_bytes")),
            *((name, lambda row, name=name: _format_ms(row[f"{name}_ms"])) for name in ("tower", "tables", "step")),
            ("<", lambda row: "chosen" if row["chosen"] else ("does not fit" if row["step_ms"] is None else "")),
        ]
        ranked = sorted(dense["alternatives"], key=lambda row: (not row["chosen"], row["step_ms"] or float("inf")))
        sections.append(render_table("Dense alternatives, in ms", ranked, columns))
    return "\n\n".join(sections)


def _iter_summary_lines(dense: Row) -> Iterator[tuple[str, str]]:
    options = dense["options"]
    sharding = options["sharding"]
    remat = options["remat"]
    parts = f"{_format_ms(dense['tower_ms'])} for the tower, {_format_ms(dense['tables_ms'])} for the embeddings"
    contention = (
        f", {_format_ms(dense['contention_ms'])} lost to their sharing the host link" if dense["contention_ms"] else ""
    )
    yield "Whole step", f"{_format_ms(dense['step_ms'])} ms, modelled: {parts}{contention}"
    yield (
        "Size",
        f"{dense['parameters']:,} parameters, {dense['layers']} layers, {dense['flops_per_rank'] / 1e9:,.1f} GFLOP per "
        f"rank and step ({dense['basis']})",
    )
    spread = f"{sharding['strategy']} over {dense['data_parallel']:,} of the ranks"
    spread += f", in {format_count(units, 'unit')}" if (units := dense["fsdp_units"]) else ""
    split = f"; tensor_parallel={sharding['tensor_parallel']}" if sharding["tensor_parallel"] > 1 else ""
    yield (
        "Sharding",
        spread + split + (f", on {dense['split_linears']:,} Linear modules" if dense["split_linears"] else ""),
    )
    details = [
        (f"one compiled body for {_format_module_names([dense['stack']])}" if remat["scan_layers"] is not None else ""),
        (f"recomputes {_format_module_names(dense['checkpointed'])}" if dense["checkpointed"] else ""),
        (f"offloads {format_truncated_list(remat['offload_tensors'])}" if remat["offload_tensors"] else ""),
    ]
    yield "Remat", "; ".join(filter(None, [dense["remat"], *details]))
    if options["pipeline_stages"] > 1 or dense["microbatches"] > 1:
        ends = [end for end in ("embedding", "loss") if options[f"account_for_{end}_in_pipeline_split"]]
        yield (
            "Pipeline",
            f"{options['pipeline_stages']} x {options['virtual_stages']} virtual stages, {dense['microbatches']} "
            f"microbatches of {dense['microbatch_size']:,}" + "".join(f"; the {end} counts as a layer" for end in ends),
        )
    if options["pipeline_stages"] > 1:
        flags = [f"{flag} {'on' if dense[flag] else 'off'}" for flag in ("pipe_partitioned", "grad_partitioned")]
        yield "Transfers", ", ".join(flags) + ("" if split else ", as there is no tensor parallelism")
    if dense["granularity"]:
        yield "Coalesced", _describe_coalescing(dense)


def _describe_coalescing(dense: Row) -> str:
    granularity = dense["granularity"]
    threshold = f"at module_granularity_threshold={dense['module_granularity_threshold']}"
    if granularity["coalesced"]:
        effect = "" if dense["fsdp_units"] else "; no effect without FSDP"
        return f"{_format_module_names(granularity['coalesced'])}, {threshold}{effect}"
    if granularity["smallest_threshold"] is None:
        return f"nothing {threshold}, or at any other"
    return f"nothing {threshold}; the smallest that picks a module is {granularity['smallest_threshold']}"


def _format_module_names(names: list[str]) -> str:
    return format_truncated_list((name or "the whole tower" for name in names), 2)


def _format_span(numbers: list[int]) -> str:
    return "-".join(map(str, dict.fromkeys(numbers[:1] + numbers[-1:]))) or "none"


def _format_ms(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}"
