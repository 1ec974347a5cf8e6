"""A traffic profile as text."""

import textwrap
from collections.abc import Sequence

from tabulate import tabulate

from ..common.formatting import escape_controls
from .errors import format_quoted_names
from .profile import DRIFTS, SORTED, CacheCurve, TableTraffic, TrafficProfile

SHOWN_LOAD_FACTORS = (0.001, 0.01, 0.05, 0.2, 0.5)
ZCH_SCALES = (0.25, 0.5, 1, 2, 4)
MAX_NAMED_TABLES = 8
WIDTH = 120


def list_profile_notes(profile: TrafficProfile, curves: dict[str, CacheCurve]) -> list[str]:
    """Warnings about the sample that limit the profile's accuracy."""
    notes = []
    measured_factors = sorted((curve.judged_load_factor, name) for name, curve in curves.items())
    if short := [f"{name!r} up to {factor:.2g}" for factor, name in measured_factors if factor < 0.9]:
        more = f" and {len(short) - MAX_NAMED_TABLES} more" if len(short) > MAX_NAMED_TABLES else ""
        notes.append(
            "The sample is too short to measure large caches, so their miss rates are extrapolated. "
            f"Load factors measured: {', '.join(short[:MAX_NAMED_TABLES])}{more}."
        )
    if drifting := [name for name, curve in curves.items() if DRIFTS in curve.range_cause]:
        notes.append(
            f"The sample's hit rate changes over time for {format_quoted_names(drifting, MAX_NAMED_TABLES)}: {DRIFTS}. "
            "Caches are sized for the cautious end of each range."
        )
    if keys := [name for name, table in profile.tables.items() if table.is_sort_key]:
        notes.append(
            f"The sample has each id of {format_quoted_names(keys, MAX_NAMED_TABLES)} in one run: {SORTED}, "
            "so ranges are wide. "
            "If training shuffles its samples, profile them shuffled."
        )
    if out_of_range := {
        name: count for name, table in profile.tables.items() if (count := _sum_feature_counts(table, "out_of_range"))
    }:
        notes.append(
            f"{sum(out_of_range.values()):,} ids of {format_quoted_names(out_of_range, MAX_NAMED_TABLES)} are out of "
            "range and count as row 0, "
            "as in TorchRec. If training hashes them first, profile them hashed (--hash)."
        )
    if profile.absent:
        notes.append(f"The sample has no feature of {format_quoted_names(profile.absent, MAX_NAMED_TABLES)}.")
    return notes


def _sum_feature_counts(table: TableTraffic, count: str) -> int:
    return sum(getattr(feature, count) for feature in table.features.values())


def _format_section(title: str, headings: Sequence[str], rows: dict[str, list[str]]) -> str:
    cells = [[escape_controls(name), *row] for name, row in rows.items()]
    aligned = ["left", *["right"] * len(headings)]
    return f"{title}\n{tabulate(cells, ['table', *headings], colalign=aligned, disable_numparse=True)}" if rows else ""


def _format_percent_range(low: float, high: float, measured: bool) -> str:
    ends = dict.fromkeys(f"{100 * share:.1f}" for share in (low, high))
    return f"{'' if measured else '~'}{'-'.join(ends)}%"


def _format_cache_row(curve: CacheCurve) -> list[str]:
    pooling = " + ".join(f"{round(factor, 2):g}" for factor in curve.traffic.pooling_factors.values())
    lower, _, upper = curve.get_miss_range(SHOWN_LOAD_FACTORS)
    rates = zip(lower, upper, SHOWN_LOAD_FACTORS)
    misses = [_format_percent_range(low, high, factor <= curve.judged_load_factor) for low, high, factor in rates]
    return [f"{curve.traffic.rows:,}", pooling, f"{curve.expected_lookups:,.0f}", *misses]


def _format_zch_row(curve: CacheCurve) -> list[str]:
    table = curve.traffic
    suggested = table.suggest_zch_size()
    has_converged = table.get_max_zch_hit_rate(table.ids_seen + 1) > 0.99
    sizes = [*(int(table.rows * scale) for scale in ZCH_SCALES), suggested]
    ranges = zip(curve.estimate_zch_hit_ranges(sizes), sizes)
    *hits, suggested_hit_rate = [
        _format_percent_range(*ends, has_converged or size <= table.ids_seen) for ends, size in ranges
    ]
    return [f"{table.rows:,}", *hits, f"{'' if has_converged else 'at least '}{suggested:,}", suggested_hit_rate]


def summarize_profile(profile: TrafficProfile, global_batch_size: int | None = None) -> str:
    tables = profile.tables
    first = next(iter(profile.tables.values()))
    batch_size = global_batch_size or first.batch_size
    curves = {name: CacheCurve(table, batch_size) for name, table in tables.items()}
    gaps = {
        name: [_sum_feature_counts(table, gap) for gap in ("empty", "missing", "out_of_range")]
        for name, table in tables.items()
    }
    sections = [
        f"Traffic: {first.samples:,} samples, "
        f"{sum(_sum_feature_counts(table, 'ids') for table in tables.values()):,} ids",
        _format_section(
            f"Misses to expect among the distinct ids of {batch_size:,} samples, by load factor (~ is extrapolated)",
            ["rows", "pooling", "distinct", *(f"{factor:g}" for factor in SHOWN_LOAD_FACTORS)],
            {name: _format_cache_row(curve) for name, curve in curves.items()},
        ),
        _format_section(
            "Lookups whose id already has a slot, by multiple of zch_size",
            ["zch_size", *(f"{scale:g}x" for scale in ZCH_SCALES), "suggested", "its hit rate"],
            {
                name: _format_zch_row(curves[name])
                for name, table in tables.items()
                if table.zch_admission is not None and table.ids_seen
            },
        ),
        _format_section(
            "Gaps in the sample",
            ["empty bags", "missing values", "ids out of range"],
            {name: [f"{count:,}" for count in counts] for name, counts in gaps.items() if any(counts)},
        ),
        "\n".join(textwrap.fill(note, WIDTH) for note in list_profile_notes(profile, curves)),
    ]
    return "\n\n".join(filter(None, sections))
