"""Checks placements against the problem alone, sharing nothing with the search."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..common.formatting import format_truncated_list
from ..inputs.cluster import Cluster
from ..inputs.problem import Problem
from ..inputs.tables import Table
from ..schemes.scheme import Placement
from ..schemes.support import get_unsupported_reason, get_width_error, list_supported_options


def list_violations(problem: Problem, placements: Sequence[Placement]) -> Iterator[str]:
    """Everything but memory, which `evaluation.overflows` checks."""
    for table, placement in zip(problem.tables, placements, strict=True):
        for violation in (
            *list_shape_violations(table, placement, problem.cluster),
            *_list_choice_violations(table, placement, problem.cluster),
        ):
            yield f"Table {table.name!r}: {violation}"

    def list_ranks(indices: Sequence[int]) -> list[int]:
        return [rank for index in indices for rank in set(placements[index].ranks)]

    for names in problem.together:
        if len(set(list_ranks(problem.get_table_indices(names)))) > 1:
            yield f"Tables {format_truncated_list(names)} are not on one rank"
    for names in problem.apart:
        ranks = list_ranks(problem.get_table_indices(names))
        if len(set(ranks)) < len(ranks):
            yield f"Tables {format_truncated_list(names)} share a rank"
    for members in problem.list_embedding_towers():
        if len({rank // problem.cluster.pod_ranks for rank in list_ranks(members)}) > 1:
            yield (
                f"The embedding tower of {format_truncated_list(problem.tables[index].name for index in members)} "
                "spans hosts"
            )

    widths: dict[tuple[str, int], set[int]] = defaultdict(set)
    for table, placement in zip(problem.tables, placements):
        if table.is_sequence and placement.scheme.traits.splits_columns:
            widths[table.collection, table.dim].update(placement.widths)
    for (collection, _), collection_widths in widths.items():
        if len(collection_widths) > 1:
            yield f"Sequence collection {collection!r} mixes the column widths {sorted(collection_widths)}"
    for collection, sharding in find_mixed_outputs(problem, placements):
        yield f"The ranks of collection {collection!r} send {sharding} outputs of different dtypes"


def find_mixed_outputs(problem: Problem, placements: Sequence[Placement]) -> list[tuple[str, str]]:
    """The collections and sharding types whose collective would crash, or deliver garbage.

    Under TorchRec's sharders, a rank sends its tables' outputs in their common dtype, and in fp32 if it has none
    or they differ.
    """
    cluster = problem.cluster
    narrow = {
        table.collection
        for table in problem.tables
        if table.settings.sends_narrow_outputs and not table.support.capabilities.uses_runtime
    }
    dtypes_by_rank: dict[tuple[str, str, str | None], dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for table, placement in zip(problem.tables, placements):
        if table.collection in narrow and placement.scheme.traits.needs_one_output_dtype:
            for rank in placement.ranks:
                dtypes_by_rank[table.collection, placement.scheme.name, table.embedding_tower][rank].add(
                    table.settings.output_dtype
                )
    mixed = []
    for (collection, sharding, embedding_tower), by_rank in dtypes_by_rank.items():
        sent = {min(dtypes) if len(dtypes) == 1 else "fp32" for dtypes in by_rank.values()}
        if len(by_rank) < (cluster.world_size if embedding_tower is None else cluster.pod_ranks):
            sent.add("fp32")
        if len(sent) > 1:
            mixed.append((collection, sharding))
    return mixed


def list_shape_violations(table: Table, placement: Placement, cluster: Cluster) -> Iterator[str]:
    """Whether the shards cover the table once and are placed as their scheme requires."""
    scheme = placement.scheme
    ranks = placement.ranks
    span = placement.scheme.get_span(cluster)
    if sum(placement.row_counts) != table.rows or sum(placement.widths) != table.dim:
        yield (
            f"its shards cover {sum(placement.row_counts):,} x {sum(placement.widths)}, "
            f"not {table.rows:,} x {table.dim}"
        )
    if len(placement.row_counts) != scheme.count_row_shards(cluster) or (
        len(placement.widths) > 1 and not scheme.traits.splits_columns
    ):
        yield f"{scheme.name} cannot cut it into {len(placement.row_counts)} x {len(placement.widths)} shards"
        return
    if min(placement.widths) < 1 or not _has_exact_ranges(placement):
        yield "its rows and columns are not each in exactly one shard"
    if len(ranks) != span * len(placement.widths) or min(ranks) < 0 or max(ranks) >= cluster.world_size:
        yield f"ranks {format_truncated_list(map(str, ranks))} do not match its shards on {cluster.world_size} ranks"
        return
    blocks = [ranks[start : start + span] for start in range(0, len(ranks), span)]
    if any(block[0] % span or block != tuple(range(block[0], block[0] + span)) for block in blocks):
        yield f"its row shards are not on {span} consecutive ranks"
    if span > 1 and len(set(blocks)) < len(blocks):
        yield "two of its column blocks share a host"
    if min(ranks) // scheme.get_max_span(cluster) != max(ranks) // scheme.get_max_span(cluster):
        yield f"its {scheme.name} shards span hosts"


def _has_exact_ranges(placement: Placement) -> bool:
    """Ranges follow each other, so they tile the table if each row shard holds just what its ranges add up to."""
    unfilled_rows = list(placement.row_counts)
    for row_count, part in zip(*placement.scheme.list_row_ranges(placement), strict=True):
        if row_count < 0 or not 0 <= part < len(unfilled_rows):
            return False
        unfilled_rows[part] -= row_count
    return not any(unfilled_rows)


def _list_choice_violations(table: Table, placement: Placement, cluster: Cluster) -> Iterator[str]:
    scheme = placement.scheme
    kernel = placement.kernel
    if (scheme, kernel) not in list_supported_options(table):
        yield f"its sharder does not offer {scheme.name} on {kernel.name}"
    reasons = [get_unsupported_reason(table, scheme, kernel, cluster)]
    reasons += [get_width_error(table, width, kernel, cluster) for width in set(placement.widths)]
    yield from (f"{scheme.name} on {kernel.name}: {reason}" for reason in reasons if reason)
    if placement.row_counts != scheme.split_rows(table, len(placement.row_counts)):
        yield "its rows are not split as the sharder routes ids"
    if table.constraints.ranks and not set(placement.ranks) <= set(table.constraints.ranks):
        yield f"it is pinned to ranks {list(table.constraints.ranks)}"
    if placement.kernel.caches and not (placement.load_factor and table.load_factor in (None, placement.load_factor)):
        yield f"its load factor is {placement.load_factor}, where {table.load_factor or 'an explicit one'} is required"
