"""Builds the data for the page's script, with values formatted as in the text report."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ..common.formatting import escape_controls
from ..costs.evaluation import Evaluation
from ..inputs.problem import Problem
from ..inputs.tables import Table
from ..schemes.compute_kernels import get_kernel
from ..schemes.registry import SCHEMES
from ..schemes.scheme import Placement
from .columns import COMPONENT_NAMES, format_hit_rate_cell, format_range_cell, format_simulated_cell
from .formats import (
    abbreviate_names,
    format_compact_count,
    format_decimal,
    format_ms,
    format_ranks,
    format_size,
    get_table_key,
    get_table_labels,
)
from .hit_rates import HitRateCurve, compute_hit_rate_curves, find_cache_peers, get_hit_rate_source
from .layout import Row
from .shares import RankShare, compute_rank_shares

_LABEL_WIDTH = 20
_MAX_PEER_NAMES = 3


class EvaluatedLayout(NamedTuple):
    """The parts of a plan from which the page is built on demand. It can be pickled."""

    problem: Problem
    placements: tuple[Placement, ...]
    evaluation: Evaluation


def build_page_data(metrics: Row, layout: EvaluatedLayout) -> Row:
    problem, placements, result = layout
    tables = metrics["tables"]
    summary = metrics["summary"]
    labels = list(get_table_labels(tables).values())
    short = abbreviate_names(labels, _LABEL_WIDTH)
    caches, zch = (_align_with_tables(tables, metrics[part]) for part in ("cached_tables", "zch_tables"))
    shares = [
        compute_rank_shares(*pair, result.table_bytes[..., index])
        for index, pair in enumerate(zip(problem.tables, placements))
    ]
    curves = compute_hit_rate_curves(problem, placements, result.caches, result.load_factors)
    peer_names = {
        index: _format_peers(index, peers, labels) for index, peers in find_cache_peers(result.caches).items()
    }
    caches = [cache and cache | {"peer_names": peer_names[index]} for index, cache in enumerate(caches)]

    def describe_table(index: int, table: Row) -> Row:
        cache = caches[index]
        words = (table[key] for key in ("collection", "sharding", "kernel", "reason", "dtype"))
        return {
            "label": labels[index],
            "short": short[labels[index]],
            "words": "\n".join([*words, "zch" if zch[index] else ""]),
            "sharding": table["sharding"],
            "onHost": get_kernel(table["kernel"]).offloads,
            "runs": [(share.first, share.last) for share in shares[index]],
            "curve": _serialize_curve(problem.tables[index], cache, curves[index])
            if cache and cache["ids_per_step"]
            else None,
        }

    return {
        "summary": summary,
        "ranks": [
            {key: rank[key] for key in ("ms", "hbm", "host", "hbm_budget", "hbm_peak")} for rank in metrics["ranks"]
        ],
        "hosts": metrics["hosts"],
        "componentNames": {part: name.removeprefix("the ") for part, name in COMPONENT_NAMES.items()},
        "shardings": list(SCHEMES),
        "tables": [describe_table(index, table) for index, table in enumerate(tables)],
        "columns": _build_columns(labels, tables, caches, zch, shares),
    }


def _format_peers(index: int, peers: list[int], labels: list[str]) -> str:
    names = [labels[peer] for peer in peers[: _MAX_PEER_NAMES + 1] if peer != index][:_MAX_PEER_NAMES]
    omitted_count = len(peers) - 1 - len(names)
    return ", ".join(names) + (f" and {omitted_count:,} more" if omitted_count else "")


def _align_with_tables(tables: list[Row], rows: list[Row]) -> list[Row | None]:
    rows_by_key = {get_table_key(row): row for row in rows}
    return [rows_by_key.get(get_table_key(table)) for table in tables]


def _serialize_curve(table: Table, cache: Row, curve: HitRateCurve) -> Row:
    def to_percent(rate: float) -> float:
        return float(f"{rate:.1%}"[:-1])

    def to_point(factor: float, rate: float) -> tuple[float, float]:
        return float(f"{factor:.3g}"), to_percent(rate)

    chosen = to_point(cache["load_factor"], cache["hit_rate"])
    # Another factor may round to the chosen one.
    pairs = [pair for pair in zip(*curve) if pair[0] == cache["load_factor"] or to_point(*pair[:2])[0] != chosen[0]]
    parts = groupby(pairs, lambda pair: get_hit_rate_source(table, pair[0]))
    return {
        "parts": [
            {"source": source, "points": [to_point(*pair[:2]) for pair in source_points]}
            for source, source_points in parts
        ],
        "chosen": chosen,
        "sharedPoints": [to_point(factor, rate) for factor, _, rate in pairs] if cache["peer_names"] else None,
        "sharedWith": cache["peer_names"],
        "range": cache["hit_rate_range"] and list(map(to_percent, cache["hit_rate_range"])),
    }


def _build_columns(
    labels: list[str],
    tables: list[Row],
    caches: Sequence[Row | None],
    zch: Sequence[Row | None],
    shares: list[list[RankShare]],
) -> list[Row]:
    """Each column has a text per table. Numeric columns add sort values, and byte columns each rank's share."""

    def create_text_column(heading: str, rows: Sequence[Row | None], format_value: Callable[[Row], str]) -> Row:
        return {"heading": heading, "texts": [(format_value(row) if row else "") or "-" for row in rows]}

    def create_number_column(
        heading: str, rows: Sequence[Row | None], value: Callable[[Row], Any], format_value: Callable[[Row], str]
    ) -> Row:
        return create_text_column(heading, rows, format_value) | {"values": [row and value(row) for row in rows]}

    def create_metric_column(
        heading: str, rows: Sequence[Row | None], key: str, format_value: Callable[[Any], str]
    ) -> Row:
        return create_number_column(heading, rows, lambda row: row[key], lambda row: format_value(row[key]))

    def create_per_rank_column(
        heading: str, rows: Sequence[Row | None], key: str, part: Callable[[Row, RankShare], float]
    ) -> Row:
        parts = {
            index: [(format_size(round(part(row, share))), round(part(row, share))) for share in table_shares]
            for index, (row, table_shares) in enumerate(zip(rows, shares))
            if row and (len(table_shares) > 1 or table_shares[0].first < table_shares[0].last)
        }
        return create_metric_column(heading, rows, key, format_size) | {"shares": parts}

    read = [cache if cache and cache["ids_per_step"] else None for cache in caches]
    ranged = [cache if cache and cache["hit_rate_range"] else None for cache in read]
    simulated = [cache if cache and cache["simulated"] else None for cache in caches]
    columns = [
        {"heading": "Table", "texts": labels},
        create_metric_column("Rows", tables, "rows", format_compact_count),
        create_metric_column("Dim", tables, "dim", str),
        create_text_column("Sharding", tables, lambda row: row["sharding"]),
        create_text_column("Kernel", tables, lambda row: row["kernel"].removeprefix("fused_")),
        create_text_column("Ranks", tables, lambda row: format_ranks(row["ranks"])),
        create_per_rank_column("HBM", tables, "hbm_bytes", lambda _, share: share.hbm_bytes),
        create_per_rank_column("Host", tables, "host_bytes", lambda _, share: share.host_bytes),
        create_metric_column("ms", tables, "ms", format_ms),
        create_text_column("Why", tables, lambda row: row["reason"]),
        create_metric_column("Load factor", caches, "load_factor", format_decimal),
        create_text_column("Hit rate", caches, format_hit_rate_cell)
        | {"values": [row and row["hit_rate"] for row in read]},
        create_metric_column("Likely", ranged, "likely_hit_rate", "{:.1%}".format),
        create_number_column(
            "Range", ranged, lambda row: row["hit_rate_range"][1] - row["hit_rate_range"][0], format_range_cell
        ),
        create_number_column("Simulated", simulated, lambda row: row["simulated"]["hit_rate"], format_simulated_cell),
        create_per_rank_column(
            "Fetched",
            caches,
            "fetched_bytes_per_step",
            lambda row, s: row["fetched_bytes_per_step"] * s.element_fraction,
        ),
        create_metric_column("Effective factor", caches, "effective_load_factor", format_decimal),
        create_text_column("Shares its cache with", caches, lambda row: row["peer_names"]),
        create_metric_column("Cache rows", caches, "cache_rows", format_compact_count),
        create_text_column("Set by", caches, lambda row: row["set_by"]),
        create_text_column("Why the range is wide", ranged, lambda row: escape_controls(row["range_cause"])),
        create_text_column("ZCH", zch, lambda row: escape_controls(row["policy"])),
        create_metric_column("Slots", zch, "slots", "{:,}".format),
        create_metric_column("Eviction interval", zch, "eviction_interval", str),
        create_metric_column("ZCH state", zch, "state_bytes", format_size),
    ]
    return [column for column in columns if column["heading"] in ("Table", "ms") or set(column["texts"]) != {"-"}]
