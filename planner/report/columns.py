"""The report's columns. The text and the page both take their cells from these."""

from collections.abc import Callable

from ..common.formatting import escape_controls
from .formats import format_compact_count, format_decimal, format_ms, format_size, format_utilization
from .layout import Column, Row

COMPONENT_NAMES = {
    "input_dist": "input distribution",
    "zch": "ZCH",
    "lookup": "lookups",
    "output_dist": "output collectives",
    "backward": "the backward pass",
    "cache_fetch": "host fetches",
}


def _create_size_formatter(key: str) -> Callable[[Row], str]:
    return lambda row: format_size(row[key])


def format_hit_rate(rate: float, source: str) -> str:
    return f"{rate:.1%} {source}"


def format_hit_rate_cell(cache: Row) -> str:
    return format_hit_rate(cache["hit_rate"], cache["hit_rate_source"]) if cache["ids_per_step"] else "never read"


def format_range_cell(cache: Row) -> str:
    return "{:.1%} to {:.1%}".format(*cache["hit_rate_range"]) if cache["hit_rate_range"] else "-"


def format_simulated_cell(cache: Row) -> str:
    return f"{cache['simulated']['hit_rate']:.1%}" if cache["simulated"] else "-"


def get_time_columns() -> list[Column]:
    parts = [(name.replace("_", " "), lambda row, name=name: format_ms(row["ms"][name])) for name in COMPONENT_NAMES]
    host: Column = ("host", lambda row: format_ms(row["host_ms"]))
    return [("rank", lambda row: row["rank"]), ("step", lambda row: format_ms(row["step_ms"])), host, *parts]


def _get_peak_summary_columns(key: str) -> list[Column]:
    return [("peak", lambda row: format_size(row[key]["bytes"])), ("<while", lambda row: row[key]["phase"])]


def get_peak_columns(ranks: list[Row], on_gpu: bool) -> list[Column]:
    """Empty if every rank's peak occurs during a step."""
    memory_kind = "hbm" if on_gpu else "host"
    key = f"{memory_kind}_peak"
    if all(rank[key]["bytes"] == rank[f"{memory_kind}_bytes"] for rank in ranks):
        return []

    def create_phase_column(name: str) -> Column:
        return name, lambda row: format_size(row[key]["by_phase"][name])

    columns: list[Column] = [("rank", lambda row: row["rank"]), *_get_peak_summary_columns(key)]
    if on_gpu:
        columns.append(("full", lambda row: format_utilization(row[key]["bytes"], row["hbm_budget"])))
    return columns + [create_phase_column(name) for name in ranks[0][key]["by_phase"]]


def get_memory_columns(ranks: list[Row], on_gpu: bool) -> list[Column]:
    def create_usage_column(memory: str, name: str, heading: str) -> Column:
        return heading, lambda row: format_size(row[memory][name])

    memory_kind = "hbm" if on_gpu else "host"
    columns: list[Column] = [
        ("rank", lambda row: row["rank"]),
        ("HBM" if on_gpu else "host", _create_size_formatter(f"{memory_kind}_bytes")),
    ]
    if on_gpu:
        if any(rank["hbm_peak"]["bytes"] != rank["hbm_bytes"] for rank in ranks):
            columns.append(("peak", lambda row: format_size(row["hbm_peak"]["bytes"])))
        columns.append(("full", lambda row: format_utilization(row["hbm_peak"]["bytes"], row["hbm_budget"])))
    if on_gpu and ranks[0]["estimated_hbm_bytes"] is not None:
        columns.append(("estimated", _create_size_formatter("estimated_hbm_bytes")))
    columns += [
        create_usage_column(memory_kind, name, name) for name in ranks[0][memory_kind] if on_gpu or name != "cache"
    ]
    return columns + (
        [
            create_usage_column("host", "weights", "host\nweights"),
            create_usage_column("host", "optimizer", "host\noptimizer"),
        ]
        if on_gpu
        else []
    )


HOST_COLUMNS: list[Column] = [
    ("host", lambda row: row["host"]),
    ("used", _create_size_formatter("bytes")),
    *_get_peak_summary_columns("peak"),
    ("budget", _create_size_formatter("budget")),
    ("full", lambda row: format_utilization(row["peak"]["bytes"], row["budget"])),
]


def get_table_columns(ranks: Callable[[Row], str], on_gpu: bool) -> list[Column]:
    return [
        ("size", lambda row: f"{format_compact_count(row['rows'])}x{row['dim']}"),
        ("<sharding", lambda row: row["sharding"]),
        ("<kernel", lambda row: row["kernel"].removeprefix("fused_")),
        ("<ranks", ranks),
        ("HBM", _create_size_formatter("hbm_bytes")) if on_gpu else ("memory", _create_size_formatter("host_bytes")),
        ("ms", lambda row: format_ms(row["ms"])),
        ("<why", lambda row: row["reason"]),
    ]


def get_cache_columns(simulated: bool) -> list[Column]:
    return [
        ("load\nfactor", lambda row: format_decimal(row["load_factor"])),
        ("<\nset by", lambda row: row["set_by"]),
        ("effective\nfactor", lambda row: format_decimal(row["effective_load_factor"])),
        ("cache\nrows", lambda row: format_compact_count(row["cache_rows"])),
        ("\nHBM", _create_size_formatter("hbm_bytes")),
        ("\nhost", _create_size_formatter("host_bytes")),
        ("\nhit rate", format_hit_rate_cell),
        *([("simu-\nlated", format_simulated_cell)] if simulated else []),
        ("fetched\nper step", _create_size_formatter("fetched_bytes_per_step")),
    ]


RANGE_COLUMNS: list[Column] = [
    ("planned for", lambda row: f"{row['hit_rate']:.1%}"),
    ("likely", lambda row: f"{row['likely_hit_rate']:.1%}"),
    ("range", format_range_cell),
]

ZCH_COLUMNS: list[Column] = [
    ("slots", lambda row: f"{row['slots']:,}"),
    ("<policy", lambda row: escape_controls(row["policy"])),
    ("eviction interval", lambda row: row["eviction_interval"]),
    ("state", _create_size_formatter("state_bytes")),
]
