"""Small search spaces as a mixed-integer program, solved by HiGHS.

Variables:   chosen[c] in {0, 1}; assignments[c, b], the blocks of candidate c on rank block b; open[k] for each cost
group; block_choice[g, b] for each group (or candidate) that must stay in one block; holds[t, r] for tables kept apart;
and peak. Objective:   peak + the open cost groups' cost. Constraints: one candidate per table, with all its blocks
assigned; each rank's time <= peak; each pool's bytes <= its capacity; and the placement rules.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import highspy
import numpy as np

from .packing import Packing
from .space import SearchSpace

_GAP = 0.001

Terms = Iterable[tuple[int, float]]


class MipResult(NamedTuple):
    packing: Packing | None
    bound_ms: float  # on the step; infinite proves that no plan exists


def count_variables(space: SearchSpace) -> int:
    return int((space.world_size // space.span).sum())


class _Program:
    def __init__(self) -> None:
        self.highs = highspy.Highs()
        for option, value in (("output_flag", False), ("mip_rel_gap", _GAP), ("mip_feasibility_tolerance", 1e-8)):
            self.highs.setOptionValue(option, value)

    def add_variables(self, upper: Iterable[float], cost: float = 0.0, integer: bool = True) -> list[int]:
        first = self.highs.getNumCol()
        for bound in upper:
            self.highs.addCol(cost, 0, bound, 0, [], [])
            if integer:
                self.highs.changeColIntegrality(self.highs.getNumCol() - 1, highspy.HighsVarType.kInteger)
        return list(range(first, self.highs.getNumCol()))

    def add_constraint(self, terms: Terms, upper: float, lower: float = -np.inf) -> None:
        merged: dict[int, float] = defaultdict(float)
        for variable, weight in terms:
            merged[variable] += weight
        self.highs.addRow(lower, upper, len(merged), list(merged), list(merged.values()))


def solve_exactly(space: SearchSpace, unit_ms: float, max_nodes: int, better_than_ms: float = np.inf) -> MipResult:
    """Look for a step under `better_than_ms` among placeable candidates. `unit_ms`, near the answer, sets the scale."""
    program = _Program()
    world_size = space.world_size
    (peak,) = program.add_variables([np.inf], cost=1, integer=False)
    chosen = program.add_variables(np.ones(len(space.table)))
    assignments = [
        program.add_variables(_get_max_blocks_per_position(space, candidate)) for candidate in range(len(space.table))
    ]
    step: list[tuple[int, float]] = [(peak, 1)]

    def get_rank_variable(candidate: int, rank: int) -> int:
        return assignments[candidate][rank // space.span[candidate]]

    def list_candidates(table: int) -> range:
        return range(*space.starts[table : table + 2])

    def confine(candidates: Iterable[int], block_choices: list[int]) -> None:
        for candidate in candidates:
            for block, seat in enumerate(assignments[candidate]):
                block_choice = block_choices[block * space.span[candidate] * len(block_choices) // world_size]
                program.add_constraint([(seat, 1), (block_choice, -space.blocks[candidate])], 0)

    def add_block_choice(scope: int) -> list[int]:
        block_choices = program.add_variables(np.ones(world_size // scope))
        program.add_constraint(((block_choice, 1) for block_choice in block_choices), 1)
        return block_choices

    for table in range(space.tables):
        program.add_constraint(((chosen[candidate], 1) for candidate in list_candidates(table)), 1, 1)
    for candidate, variables in enumerate(assignments):
        program.add_constraint(
            [(chosen[candidate], -space.blocks[candidate]), *((seat, 1) for seat in variables)], 0, 0
        )
        if space.scope[candidate] < world_size:
            confine([candidate], add_block_choice(space.scope[candidate]))
    for cost_group in np.unique(space.cost_group[space.fixed_cost_ms[space.cost_group] > 0]):
        cost = space.fixed_cost_ms[cost_group] / unit_ms
        (is_open,) = program.add_variables([1], cost)
        step.append((is_open, cost))
        for table in np.unique(space.table[space.cost_group == cost_group]):
            users = (candidate for candidate in list_candidates(table) if space.cost_group[candidate] == cost_group)
            program.add_constraint([(is_open, -1), *((chosen[candidate], 1) for candidate in users)], 0)
    for rank in range(world_size):
        program.add_constraint(
            [(peak, -1), *((get_rank_variable(c, rank), ms / unit_ms) for c, ms in enumerate(space.ms))], 0
        )
    uses = np.broadcast_to(space.get_bytes_on_ranks(np.arange(len(space.table))), (*space.use.shape, world_size))
    for use, pools in zip(uses, space.capacity):
        for ranks, capacity in zip(np.arange(world_size).reshape(len(pools), -1), pools):
            shares = (
                (get_rank_variable(c, rank), use[c, rank] / max(capacity, 1))
                for rank in ranks
                for c in np.flatnonzero(use[:, rank]).tolist()
            )
            program.add_constraint(shares, float(capacity > 0))  # A margin here would prove exact fits impossible.
    for group in space.groups:
        if group.scope:
            confine((c for table in group.tables for c in list_candidates(table)), add_block_choice(group.scope))
            continue
        holds = [program.add_variables(np.ones(world_size)) for _ in group.tables]
        for rank in range(world_size):
            program.add_constraint(((occupied[rank], 1) for occupied in holds), 1)
            for table, occupied in zip(group.tables, holds):
                for candidate in list_candidates(table):
                    program.add_constraint(
                        [(get_rank_variable(candidate, rank), 1), (occupied[rank], -space.blocks[candidate])], 0
                    )
    if np.isfinite(better_than_ms):
        program.add_constraint(step, better_than_ms / unit_ms)

    highs = program.highs
    highs.setOptionValue("mip_max_nodes", max_nodes)
    highs.run()
    if highs.getModelStatus() == highspy.HighsModelStatus.kInfeasible:
        return MipResult(None, better_than_ms)
    bound = min(max(highs.getInfo().mip_dual_bound, 0) * unit_ms, better_than_ms)
    solution = highs.getSolution()
    if not solution.value_valid:
        return MipResult(None, bound)
    values = np.rint(solution.col_value).astype(np.int16)
    packing = Packing.create_empty(space)
    for candidate in np.flatnonzero(values[chosen]).tolist():
        packing.assign_table(
            space.table[candidate], candidate, values[assignments[candidate]].repeat(space.span[candidate])
        )
    return MipResult(packing if packing.fits else None, bound)


def _get_max_blocks_per_position(space: SearchSpace, candidate: int) -> np.ndarray:
    span = space.span[candidate]
    max_blocks = np.full(space.world_size // span, space.blocks[candidate] if span == 1 else 1)
    limit = space.limits.get(int(space.table[candidate]))
    return max_blocks if limit is None else np.minimum(max_blocks, limit.reshape(-1, span).min(1))
