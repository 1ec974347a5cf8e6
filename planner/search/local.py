"""Improves a finished packing by small changes."""

import numpy as np

from .beam import Beam, BeamSearchConfig
from .packing import Packing, WorkBudget

_MIN_GAIN = 1e-7
_MAX_SOURCE_SHARDS, _MAX_PARTNER_SHARDS = 48, 1024  # shards weighed in one exchange
_SOFTNESS = 0.004  # ranks this near the busiest count as busy too, so that progress shows on a plateau
_MAX_REBUILT_TABLES = 8
_REBUILD_WIDTH = 6


def exchange_shards(packing: Packing, budget: WorkBudget) -> None:
    """Move a shard off the busiest rank, or swap it for a shorter one, for as long as that helps."""
    space = packing.space
    world_size = packing.space.world_size
    movable = (space.span[packing.choice] == 1) & (space.scope[packing.choice] == world_size)
    movable[[*space.limits, *space.groups_by_table]] = False
    rows, ranks = np.nonzero(packing.counts[movable])
    tables = np.flatnonzero(movable)[rows]
    # Each rank also gets an empty shard, so that a move is a swap too.
    shard_ms = np.concatenate([space.ms[packing.choice[tables]], np.zeros(world_size)])
    shard_use = np.concatenate([space.use[:, packing.choice[tables]], np.zeros((len(space.use), world_size))], 1)
    ranks = np.concatenate([ranks, np.arange(world_size)])
    budget.spend(20, packing.counts.size)

    for iteration in range(len(ranks)):
        busiest = int(packing.ms.argmax())
        sources = _take_strided(np.flatnonzero(ranks[: len(tables)] == busiest), _MAX_SOURCE_SHARDS, iteration)
        is_eligible = packing.ms[ranks] <= (packing.ms.mean() if len(ranks) > _MAX_PARTNER_SHARDS else np.inf)
        partners = _take_strided(np.flatnonzero((ranks != busiest) & is_eligible), _MAX_PARTNER_SHARDS, iteration)
        shift = shard_ms[sources, None] - shard_ms[partners]
        gain = np.minimum(shift, packing.ms[busiest] - packing.ms[ranks[partners]] - shift)
        for use, free in zip(shard_use, packing.free):
            here = busiest * len(free) // world_size
            there = ranks[partners] * len(free) // world_size
            moved = (use[sources, None] - use[partners]) * (there != here)
            gain[(moved > free[there]) | (-moved > free[here])] = 0
        budget.spend(30, 12 * gain.size + 6 * len(ranks))
        if not gain.size or gain.max() <= _MIN_GAIN * packing.ms[busiest]:
            return
        row, column = np.unravel_index(gain.argmax(), gain.shape)
        source = sources[row]
        partner = partners[column]
        for shard, rank in ((source, ranks[partner]), (partner, busiest)):
            if shard < len(tables):
                table, candidate, counts = packing.unassign_table(int(tables[shard]))
                counts[ranks[shard]] -= 1
                counts[rank] += 1
                packing.assign_table(table, candidate, counts)
                ranks[shard] = rank


def _take_strided(values: np.ndarray, max_count: int, iteration: int) -> np.ndarray:
    stride = max(1, -(-len(values) // max_count))
    return values[iteration % stride :: stride]


def _compute_soft_step_ms(packing: Packing, scale: float) -> float:
    return packing.step_ms + scale * float(np.log(np.exp((packing.ms - packing.peak_ms) / scale).sum()))


def rebuild_parts(
    beam: Beam, packing: Packing, accepted_ms: float, budget: WorkBudget, rng: np.random.Generator
) -> Packing:
    """Remove a few tables, one of them from the busiest rank, and place them again. Returns the best packing seen."""
    best = packing.reindex_candidates(beam.space)
    scale = _SOFTNESS * packing.peak_ms
    packing = packing.reindex_candidates(beam.space)
    while budget and best.step_ms > accepted_ms:
        tables = _sample_neighborhood(beam, packing, rng)
        before = _compute_soft_step_ms(packing, scale)
        removed = [packing.unassign_table(table) for table in tables]
        order = beam.sort_tables(tables, rng.lognormal(0, 0.5, len(tables)))
        target = best.peak_ms - (best.step_ms - accepted_ms) * rng.random() ** 2
        config = BeamSearchConfig(
            max(target, best.peak_ms / 2), _REBUILD_WIDTH, rng.lognormal(0, 1), is_cost_ignored=rng.random() < 0.2
        )
        rebuilt = beam.complete(packing, order, config)
        budget.spend(60 + 20 * len(tables), 8 * beam.space.tables)
        if rebuilt and packing.step_ms < best.step_ms * (1 - _MIN_GAIN):
            exchange_shards(packing, budget)
            best = packing.reindex_candidates(beam.space)
        elif not rebuilt or _compute_soft_step_ms(packing, scale) > before + 0.25 * scale * rng.exponential():
            for table in tables if rebuilt else ():
                packing.unassign_table(table)
            for entry in removed:
                packing.assign_table(*entry)
    return best


def _sample_neighborhood(beam: Beam, packing: Packing, rng: np.random.Generator) -> np.ndarray:
    space = beam.space
    busiest = packing.counts[:, packing.ms.argmax()] > 0
    slack = packing.peak_ms - packing.ms + 1e-9 * packing.peak_ms
    other = packing.counts[:, np.argmax(slack * rng.random(space.world_size))] > 0
    # Weighted sampling without replacement; the exponent varies between all tables alike and the large ones.
    draw = rng.exponential(size=space.tables) / (beam.sizes + 1e-12) ** rng.random()
    picked: list[int] = []
    for pool in (busiest, other, np.ones(space.tables, bool)):
        members = np.flatnonzero(pool)
        picked += members[draw[members].argsort()[: rng.integers(1, _MAX_REBUILT_TABLES // 2)]].tolist()
        draw[picked] = np.inf
    # A group can move to another block of ranks only if all of its tables are removed.
    groups = [group for table in picked for group in space.groups_by_table.get(table, ()) if group.scope]
    return np.unique(picked + [table for group in groups if rng.random() < 0.5 for table in group.tables])
