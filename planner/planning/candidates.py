"""Lists the ways to shard each table."""

from collections.abc import Hashable
from functools import cache
from math import isqrt
from typing import NamedTuple

import numpy as np

from ..common.errors import InvalidInputError
from ..costs.shards import Candidates
from ..inputs.cluster import Cluster
from ..inputs.problem import PreviousLayout, Problem
from ..inputs.tables import Table
from ..schemes.compute_kernels import DEFAULT_LOAD_FACTOR, LOAD_FACTORS, ComputeKernel
from ..schemes.registry import SCHEMES
from ..schemes.scheme import Scheme
from ..schemes.support import (
    VECTOR_WIDTH,
    get_unsupported_reason,
    get_width_error,
    list_allowed_options,
    list_better_schemes,
    list_supported_options,
    list_training_changes,
)
from ..schemes.training import EXPLANATIONS

TORCHREC_COLUMN_WIDTH = 128  # the narrowest that TorchRec's planner cuts unless told to


class CandidateLayout(NamedTuple):
    scheme: Scheme
    kernel: ComputeKernel
    width: int


def enumerate_candidates(problem: Problem, factor_step: int = 1, finest: bool = False) -> Candidates:
    """Free caches get every `factor_step`th of LOAD_FACTORS. With `finest`, column blocks may be any number."""
    cluster = problem.cluster
    tables = problem.tables
    schemes = tuple(SCHEMES.values())
    factors = LOAD_FACTORS[::factor_step]
    shared_widths = _get_sequence_widths(tables)
    kernels: dict[ComputeKernel, int] = {}
    templates: dict[Hashable, np.ndarray] = {}
    table_entries = []
    for table in tables:
        key = _get_template_key(table), problem.previous_layouts.get(table.key)
        template = templates.get(key)
        if template is None:
            layouts = _list_layouts(table, problem, shared_widths.get(table.collection), finest)
            numbered = [
                (schemes.index(s), kernels.setdefault(k, len(kernels)), table.dim // w, w) for s, k, w in layouts
            ]
            entries = [
                (*numbers, factor)
                for numbers, layout in zip(numbered, layouts)
                for factor in _list_load_factors(table, layout.kernel, factors)
            ]
            template = templates[key] = np.array(entries, float)
        table_entries.append(template)

    index = np.repeat(np.arange(len(tables)), [len(template) for template in table_entries])
    *integer_columns, factor = np.concatenate(table_entries).T
    scheme, kernel, blocks, width = (column.astype(np.int32) for column in integer_columns)
    parts = [(known_scheme, known_scheme.count_row_shards(cluster)) for known_scheme in schemes]
    rows = np.array(
        [[known_scheme.get_max_shard_rows(table, count) for known_scheme, count in parts] for table in tables], float
    )[index, scheme]
    span = np.array([known_scheme.get_span(cluster) for known_scheme in schemes], np.int32)[scheme]
    return Candidates(index, scheme, kernel, blocks, span, rows, width, factor.copy(), schemes, tuple(kernels))


def _get_template_key(table: Table) -> Hashable:
    """All that a table's list of candidates depends on. Height rarely does, so most tables share their list."""
    kind = table.collection, table.collection_kind, table.dim, table.dtype, table.pooling_mode, table.feature_processed
    row_key = (table.rows, table.buckets, table.zch) if table.zch or table.buckets else None
    use = table.frozen, table.inference, table.deduplicated, table.needs_variable_batch_kernel
    return kind, row_key, use, table.settings, table.support, table.constraints


def _list_load_factors(table: Table, kernel: ComputeKernel, grid: np.ndarray) -> list[float]:
    if kernel.caches and not (table.load_factor or table.settings.cache_sets):
        return grid.tolist()
    return [table.load_factor or DEFAULT_LOAD_FACTOR] if kernel.takes_load_factor else [0.0]


def _list_layouts(table: Table, problem: Problem, shared_width: int | None, finest: bool) -> list[CandidateLayout]:
    cluster = problem.cluster
    previous = problem.previous_layouts.get(table.key)
    required_blocks = previous.blocks if previous and previous.keeps_blocks else 0
    layouts = []
    refused = {}
    max_blocks = table.dim if finest else required_blocks
    for scheme, kernel in list_supported_options(table):
        reason = get_unsupported_reason(table, scheme, kernel, cluster)
        widths = [] if reason else _list_widths(table, scheme, kernel, cluster, shared_width, max_blocks)
        layouts += [CandidateLayout(scheme, kernel, width) for width in widths]
        if not widths:
            refused[scheme.name, kernel.name] = reason or get_width_error(table, table.dim, kernel, cluster)
    if not layouts:
        raise InvalidInputError(_explain_unsupported_table(table, cluster, refused))
    layouts = [layout for layout in layouts if table.dim // layout.width == required_blocks] or layouts
    # Whoever leaves only types that split by column asks for a split, although one block would change nothing.
    if not (
        problem.allow_training_changes
        or all(allowed.traits.splits_columns for allowed, _ in list_allowed_options(table))
    ):
        layouts = _filter_training_changes(table, layouts, previous, cluster)
    available = set(layouts)

    def is_redundant(layout: CandidateLayout) -> bool:
        alternatives = layout.scheme.list_simpler_equivalents(cluster)
        if not (previous and previous.sharding_type == layout.scheme.name):
            alternatives = [*alternatives, *list_better_schemes(table, layout.scheme)]
        return any((scheme, *layout[1:]) in available for scheme in alternatives)

    return [layout for layout in layouts if not is_redundant(layout)]


def _filter_training_changes(
    table: Table, layouts: list[CandidateLayout], previous: PreviousLayout | None, cluster: Cluster
) -> list[CandidateLayout]:
    """The layouts that change nothing, or only what the previous plan did; or all, if the user allowed no others."""

    def get_change_key(scheme: Scheme, blocks: int) -> Hashable:
        changes = list_training_changes(table, scheme, blocks, cluster.device)
        return (changes, blocks) if changes else None

    accepted = {None, previous and get_change_key(SCHEMES[previous.sharding_type], previous.blocks)}
    if unchanged := [
        layout for layout in layouts if get_change_key(layout.scheme, table.dim // layout.width) in accepted
    ]:
        return unchanged
    for scheme, kernel in list_allowed_options(table):
        cause = get_unsupported_reason(table, scheme, kernel, cluster) or get_width_error(
            table, table.dim, kernel, cluster
        )
        if cause and not get_change_key(scheme, 1):
            first_scheme, _, width = layouts[0]
            change, *_ = list_training_changes(table, first_scheme, table.dim // width, cluster.device)
            raise InvalidInputError(
                f"Table {table.name!r} cannot be {scheme.name}: {cause}. Every layout that can run it changes "
                f"training. {EXPLANATIONS[change]}. To accept that, set "
                f"sharding_types=[{first_scheme.name!r}] for this table, or allow_training_changes=True for all."
            )
    return layouts


@cache
def _list_even_widths(dim: int) -> tuple[int, ...]:
    """Widest first."""
    small = [count for count in range(1, isqrt(dim) + 1) if dim % count == 0]
    divisors = sorted({*small, *(dim // count for count in small)}, reverse=True)
    return tuple(width for width in divisors if width == dim or width % VECTOR_WIDTH == 0)


def _get_torchrec_width(dim: int, min_partition: int | None) -> int:
    return min(
        (width for width in _list_even_widths(dim) if width >= (min_partition or TORCHREC_COLUMN_WIDTH)), default=dim
    )


def _get_sequence_widths(tables: tuple[Table, ...]) -> dict[str, int]:
    """TorchRec reads every column-wise table of a sequence collection at the first one's width."""
    min_partitions: dict[tuple[str, int], int] = {}
    for table in tables:
        if table.is_sequence:
            key = table.collection, table.dim
            min_partitions[key] = max(min_partitions.get(key, 0), table.constraints.min_partition or 0)
    return {collection: _get_torchrec_width(dim, partition) for (collection, dim), partition in min_partitions.items()}


def _list_widths(
    table: Table,
    scheme: Scheme,
    kernel: ComputeKernel,
    cluster: Cluster,
    shared_width: int | None,
    required_blocks: int,
) -> list[int]:
    if not scheme.traits.splits_columns:
        return scheme.select_widths(table, [table.dim], cluster, required_blocks)
    if not kernel.modelled:
        return [shared_width or _get_torchrec_width(table.dim, table.constraints.min_partition)]
    widths = [shared_width] if shared_width else _list_even_widths(table.dim)
    runnable = [width for width in widths if not get_width_error(table, width, kernel, cluster)]
    return scheme.select_widths(table, runnable, cluster, required_blocks)


def _explain_unsupported_table(table: Table, cluster: Cluster, refused: dict[tuple[str, str], str | None]) -> str:
    message = f"Table {table.name!r} has no placement that runs on {cluster.device}"
    shardings = table.constraints.sharding_types
    kernels = table.constraints.compute_kernels
    allowed = {
        option: reason or "no column split is valid for it"
        for option, reason in refused.items()
        if option[0] in (shardings or SCHEMES) and (not kernels or option[1] in kernels)
    }
    if not refused:
        return f"{message}: its sharder offers no sharding type there. Use shardwright.sharders.default_sharders()."
    if not allowed:
        by_type = {sharding: [k for s, k in refused if s == sharding] for sharding, _ in refused}
        return (
            f"{message}: its constraints ask for sharding_types={list(shardings or []) or 'any'} and "
            f"compute_kernels={list(kernels or []) or 'any'}, but its sharder offers "
            + "; ".join(f"{sharding} ({', '.join(kernel_names)})" for sharding, kernel_names in by_type.items())
        )
    by_reason: dict[str, dict[str, None]] = {}
    for (sharding, _), reason in allowed.items():
        by_reason.setdefault(reason, {})[sharding] = None
    return (
        message
        + ":"
        + "".join(f"\n  {', '.join(sharding_names)}: {reason}" for reason, sharding_names in by_reason.items())
    )
