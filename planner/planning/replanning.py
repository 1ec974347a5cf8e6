"""Stays close to a previous plan: keeps what can stay, and counts what moves."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

import networkx as nx
import numpy as np

from ..inputs.problem import PreviousLayout, Problem
from ..inputs.tables import Table
from ..inputs.tbe import WEIGHT_BYTES
from ..schemes.scheme import Placement
from ..schemes.support import list_allowed_options
from ..search import Effort, Packing
from .choices import SearchInput

Previous = Mapping[tuple[str, str], Placement]  # by collection and name

TOLERATED_SLOWDOWN = 1.04  # against a fresh plan
_SHARES_FREED = (0, 0.005, 0.015, 0.03, 0.06, 0.09, 0.15, 0.25, 0.4, 0.6, 0.8)  # of the bytes that could stay
_KEEPS_KEYS = "replicating it would change its checkpoint keys (keep_data_parallel)"


def count_moved_bytes(table: Table, old: Placement, new: Placement) -> int:
    """The weights that the new shards' ranks do not hold already."""
    if (old.scheme, old.ranks, old.row_counts, old.widths) == (new.scheme, new.ranks, new.row_counts, new.widths):
        return 0
    before = _list_rectangles(table, old)
    after = _list_rectangles(table, new)
    before = before[:, np.argsort(before[0], kind="stable")]
    first, last = (np.searchsorted(before[0], after[0], side) for side in ("left", "right"))
    new_indices = np.repeat(np.arange(len(first)), last - first)  # each new shard, with each old one on its rank
    old_indices = np.arange(len(new_indices)) + np.repeat(last - (last - first).cumsum(), last - first)
    existing = np.array([[0], [0], [0], [sum(old.row_counts)], [sum(old.widths)]], float)
    missing = (
        _count_overlaps(after, existing).sum() - _count_overlaps(after[:, new_indices], before[:, old_indices]).sum()
    )
    return int(missing * WEIGHT_BYTES.get(table.dtype, 1))


def _list_rectangles(table: Table, placement: Placement) -> np.ndarray:
    """By rectangle: its rank, its first row and column, and the row and column past its last."""
    # Under every scheme, a shard of a ZCH table is one range of slots.
    row_counts, parts = (
        (placement.row_counts, range(len(placement.row_counts)))
        if table.zch
        else placement.scheme.list_row_ranges(placement)
    )
    parts = ((np.array(parts) + placement.scheme.get_rank_offset(table)) % len(placement.row_counts)).tolist()
    rows, columns = (np.cumsum((0, *sizes), dtype=float) for sizes in (row_counts, placement.widths))
    ranks = np.reshape(placement.ranks, (len(placement.widths), len(placement.row_counts), -1))[:, parts]
    column, row, _ = np.indices(ranks.shape).reshape(3, -1)
    return np.stack([ranks.ravel(), rows[row], columns[column], rows[row + 1], columns[column + 1]])


def _count_overlaps(first: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The weights that boxes have in common."""
    return (np.minimum(first[3:], other[3:]) - np.maximum(first[1:3], other[1:3])).clip(0).prod(0)


def apply_previous_plan(problem: Problem, previous: Previous, keep_checkpoint: bool) -> Problem:
    """With `keep_checkpoint`, rules out what would keep that plan's checkpoint from loading. Constraints win."""
    tables = []
    earlier = {}
    grouped = {name for names in (*problem.together, *problem.apart) for name in names}
    for table in problem.tables:
        if old := previous.get(table.key):
            *_, state_per_row = (
                table.settings.count_state_bytes()
            )  # TorchRec saves such state once for each column block.
            earlier[table.key] = PreviousLayout(old.scheme.name, len(old.widths), keep_checkpoint and state_per_row > 0)
        pinned = set(table.constraints.ranks or ())
        is_confined = table.name in grouped or 0 < len(pinned) < problem.cluster.world_size
        can_keep = old and keep_checkpoint and (old.scheme.traits.saves_shards or not is_confined)
        tables.append(_keep_checkpoint_keys(table, old) if old and can_keep else table)
    return replace(problem, tables=tuple(tables), previous_layouts=earlier)


def _keep_checkpoint_keys(table: Table, old: Placement) -> Table:
    allowed = {scheme.name: scheme for scheme, _ in list_allowed_options(table)}
    others = [name for name, scheme in allowed.items() if scheme.traits.saves_shards != old.scheme.traits.saves_shards]
    if len(others) in (0, len(allowed)):
        return table
    if old.scheme.traits.saves_shards:
        return replace(table, support=table.support.exclude_types(dict.fromkeys(others, _KEEPS_KEYS)))
    same = tuple(name for name in allowed if name not in others)
    return replace(table, constraints=replace(table.constraints, sharding_types=same))


def replan(
    problem: Problem, choices: SearchInput, previous: Previous, unconstrained: Packing, effort: Effort
) -> list[Placement]:
    """Free ever more tables, the most work per byte first, until the step is close to a fresh plan's."""
    old = {index: previous[table.key] for index, table in enumerate(problem.tables) if table.key in previous}
    space = choices.space
    stays, anchors = _find_anchors(problem, choices, old)
    tables = np.array(list(anchors), int)
    size = np.array([problem.tables[index].rows * problem.tables[index].dim for index in anchors], float)
    order = np.argsort(size / (unconstrained.space.total_ms[unconstrained.choice[tables]] + 1e-12), kind="stable")
    freed_share = size[order].cumsum() / max(size.sum(), 1)

    options = [_relabel_ranks(problem, choices.create_placements(problem, unconstrained), old)]
    packing = None
    for freed in dict.fromkeys(np.searchsorted(freed_share, _SHARES_FREED, side="right").tolist()):
        anchored = tables[order[freed:]]
        limits = {**space.limits, **{index: anchors[index] for index in anchored.tolist()}}
        narrowed = replace(space, limits=limits).keep(stays | ~np.isin(space.table, anchored))
        packing = choices._replace(space=narrowed).search(effort, packing).packing
        if packing and choices.step_ms(packing) <= choices.step_ms(unconstrained) * TOLERATED_SLOWDOWN:
            options.insert(0, choices.create_placements(problem, packing))
            break
    options = [
        [_restore_block_order(placement, old.get(index)) for index, placement in enumerate(option)]
        for option in options
    ]
    return min(options, key=lambda option: sum(count_moved_bytes(problem.tables[i], old[i], option[i]) for i in old))


def _find_anchors(
    problem: Problem, choices: SearchInput, old: Mapping[int, Placement]
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Which candidates cut their table as before; and, for the tables that can stay, their shards per rank."""
    space = choices.space
    stays = np.zeros(len(choices.space.table), bool)
    anchors = {}
    schemes = choices.candidates.schemes
    cluster = problem.cluster
    scheme = choices.candidates.scheme[space.source]
    placeable = space.is_placeable()
    equivalents = {scheme: (scheme, *scheme.list_simpler_equivalents(cluster)) for scheme in schemes}
    alike = {
        kind: np.array([kind in equivalents[other] or other in equivalents[kind] for other in schemes])
        for kind in schemes
    }
    for index, placement in old.items():
        options = slice(*space.starts[index : index + 2])
        stays[options] = alike[placement.scheme][scheme[options]]
        stays[options] &= space.blocks[options] == len(placement.widths)
        stays[options] &= (space.shards[options] == len(placement.ranks)) & placeable[options]
        counts = np.bincount(placement.ranks, minlength=space.world_size)
        if (
            stays[options].any()
            and len(counts) == space.world_size
            and (counts <= space.limits.get(index, counts)).all()
        ):
            anchors[index] = counts
    for group in space.groups:
        holds = np.array([anchors[index] > 0 for index in group.tables if index in anchors]).reshape(
            -1, space.world_size
        )
        used_blocks = holds.reshape(len(holds), space.world_size // (group.scope or 1), group.scope or 1).any((0, 2))
        if used_blocks.sum() > 1 if group.scope else (holds.sum(0) > 1).any():
            anchors = {index: counts for index, counts in anchors.items() if index not in group.tables}
    return stays, anchors


def _restore_block_order(placement: Placement, old: Placement | None) -> Placement:
    """Equal column blocks can trade places; give each back to the rank that has it."""
    is_same = old and (old.scheme, old.widths, sorted(old.ranks)) == (
        placement.scheme,
        placement.widths,
        sorted(placement.ranks),
    )
    return replace(placement, ranks=old.ranks) if old and is_same else placement


def _relabel_ranks(problem: Problem, placements: Sequence[Placement], old: Mapping[int, Placement]) -> list[Placement]:
    """Rename pods, hosts and ranks, where they are interchangeable, so that most bytes stay where they are."""
    cluster = problem.cluster
    budgets = (cluster.hbm_budget, cluster.host_budget, cluster.ssd_budget)
    if any(len(set(rank_budgets)) > 1 for rank_budgets in budgets) or any(
        table.constraints.ranks for table in problem.tables
    ):
        return list(placements)
    common: Counter[tuple[int, int]] = Counter()
    for index, before in old.items():
        # A table that is on every rank is the same under any names.
        if all(placement.scheme.get_span(cluster) < cluster.world_size for placement in (before, placements[index])):
            now, then = (
                _list_rectangles(problem.tables[index], placement) for placement in (placements[index], before)
            )
            shared = _count_overlaps(now[:, :, None], then[:, None])
            for ranks, size in zip(product(now[0].astype(int).tolist(), then[0].astype(int).tolist()), shared.flat):
                common[ranks] += int(size)
    sizes = (cluster.world_size, cluster.pod_ranks, cluster.local_world_size, 1)
    name = dict(_match_ranks(+common, 0, 0, sizes))

    def relabel(placement: Placement) -> Placement:
        ranks = tuple(name[rank] for rank in placement.ranks)
        is_by_rank = len(placement.ranks) == len(placement.widths)
        return replace(placement, ranks=ranks if is_by_rank else tuple(sorted(ranks)))

    return [relabel(placement) for placement in placements]


def _match_ranks(
    common: Mapping[tuple[int, int], int], new: int, old: int, sizes: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """Pair the ranks of the block at `new` with those of the block at `old`, one level of `sizes` at a time."""
    if len(sizes) == 1:
        yield new, old
        return
    block_size, part = sizes[:2]
    between: dict[tuple[int, int], dict[tuple[int, int], int]] = defaultdict(dict)
    for (new_rank, old_rank), size in common.items():
        if old <= old_rank < old + block_size:
            between[new_rank - new_rank % part, old_rank - old_rank % part][new_rank, old_rank] = size
    graph = nx.Graph()  # old blocks are numbered below zero
    graph.add_weighted_edges_from(
        (new_rank, ~old_rank, sum(pairs.values())) for (new_rank, old_rank), pairs in between.items()
    )
    partner = {max(pair): ~min(pair) for pair in nx.max_weight_matching(graph)}
    unmatched = iter(sorted(set(range(old, old + block_size, part)) - set(partner.values())))
    for new_rank in range(new, new + block_size, part):
        old_rank = partner[new_rank] if new_rank in partner else next(unmatched)
        yield from _match_ranks(between[new_rank, old_rank], new_rank, old_rank, sizes[1:])
