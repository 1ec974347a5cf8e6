"""Searches until a plan fits at the job's peak, or it is known why none does."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..costs.caches import separate_caches
from ..costs.evaluation import Evaluation, evaluate_placements, find_overflows
from ..costs.model import CostModel
from ..costs.peaks import SAVING
from ..costs.shards import Candidates
from ..schemes.scheme import Placement
from ..search import Effort, Packing
from ..search.relaxation import solve_pooled
from .choices import SearchInput, create_search_input
from .memory_constraints import MemoryBoundConfig

_LOWER_BOUND = MemoryBoundConfig(exact_row_counts=True, includes_dcp_save=False, is_lower_bound=True)
_LARGE_ALLOWANCE = 0.03  # of a pool
_MAX_TABLES_TO_COMPARE = 200  # with more, each way of charging costs seconds and changes the plan little
_ROUNDS = 6  # of searching again with what an overflowing plan has shown


class Fit(NamedTuple):
    placements: tuple[Placement, ...]
    evaluation: Evaluation
    searched_ms: float  # the step, as the search priced it
    bound_ms: float


class NoFit(NamedTuple):
    choices: SearchInput  # to explain it by
    proved: bool


PlacementFactory = Callable[[SearchInput, Packing], list[Placement]]


def find_fit(model: CostModel, effort: Effort, create_placements: PlacementFactory) -> Fit | NoFit:
    """The usual charges are a little cautious. So if they give no plan, only the least possible ones can prove it."""
    default = create_search_input(model)
    fit = _find_default_fit(model, default, effort, create_placements)
    if not fit and _is_dcp_save_infeasible(model, default):
        default = default.with_memory_bound(model, replace(default.accounting, includes_dcp_save=False))
        fit = _find_default_fit(model, default, effort, create_placements)
    if fit:
        return fit
    finest = default if default.accounting.exact_row_counts else create_search_input(model, finest=True)
    lower_bound = finest.with_memory_bound(model, _LOWER_BOUND)
    packing, bound_ms = lower_bound.search(replace(effort, scale=0))
    if packing is None:
        proved = bound_ms == np.inf
        return NoFit(lower_bound if proved else default, proved)
    for alternatives in _list_alternative_bounds(model, default.accounting.includes_dcp_save):
        untried = (finest.with_memory_bound(model, config) for config in alternatives if config != default.accounting)
        fitting = filter(None, (_attempt_fit(model, choices, effort, create_placements) for choices in untried))
        if valid_fits := list(islice(fitting, 1 if len(model.problem.tables) > _MAX_TABLES_TO_COMPARE else None)):
            return _select_fastest(valid_fits, bound_ms)
    return NoFit(default, False)


def _find_default_fit(
    model: CostModel, default: SearchInput, effort: Effort, create_placements: PlacementFactory
) -> Fit | None:
    fits = [_attempt_fit(model, default, effort, create_placements)]
    if fits[0] and default.accounting.exact_row_counts and _has_large_allowance(model, default):
        fits.append(
            _attempt_fit(
                model,
                default.with_memory_bound(model, replace(default.accounting, allowance="none")),
                effort,
                create_placements,
            )
        )
    valid_fits = list(filter(None, fits))
    return _select_fastest(valid_fits, min(fit.bound_ms for fit in valid_fits)) if valid_fits else None


def _is_dcp_save_infeasible(model: CostModel, choices: SearchInput) -> bool:
    """Whether plain `dcp.save` overflows under every plan, even with all hosts' memory in one pool."""
    if not (model.modelled_kernels and model.temporaries.uses_dcp.any()):
        return False
    return solve_pooled(choices.with_memory_bound(model, replace(_LOWER_BOUND, includes_dcp_save=True)).space) is None


def _has_large_allowance(model: CostModel, choices: SearchInput) -> bool:
    """A reserve sized for large ranks may take much of a small one, where no shard needs it."""
    pairs = zip(choices.resources, choices.space.capacity)
    return any((capacity < model.capacities[resource] * (1 - _LARGE_ALLOWANCE)).any() for resource, capacity in pairs)


def _select_fastest(fits: list[Fit], bound_ms: float) -> Fit:
    best = min(fits, key=lambda fit: (fit.evaluation.step_ms, fit.evaluation.device_and_link_ms))
    return best._replace(bound_ms=min(bound_ms, best.searched_ms))


def _list_alternative_bounds(model: CostModel, may_save: bool) -> Iterator[list[MemoryBoundConfig]]:
    """Last come those with no room for `dcp.save`: `save_checkpoint` needs none, and the report then says so."""
    if not model.modelled_kernels:
        yield [MemoryBoundConfig(exact_row_counts=True)]
        return
    uses_dcp = bool(model.temporaries.uses_dcp.any())
    for includes_dcp_save in (True, False) if uses_dcp and may_save else (may_save,):
        exact = MemoryBoundConfig(exact_row_counts=True, includes_dcp_save=includes_dcp_save)
        yield [
            exact,
            replace(exact, allowance="none"),
            replace(exact, allowance="largest"),
            replace(exact, is_lower_bound=True),
        ]
        if uses_dcp:
            yield [replace(exact, includes_concatenation=True)]


def _attempt_fit(
    model: CostModel, choices: SearchInput, effort: Effort, create_placements: PlacementFactory
) -> Fit | None:
    for _ in range(_ROUNDS):
        packing, bound_ms = choices.search(effort)
        if packing is None:
            return None
        placements = separate_caches(model.workload, create_placements(choices, packing))
        evaluation = evaluate_placements(model, placements)
        accounting = choices.accounting
        used = evaluation.phase_bytes if accounting.includes_dcp_save else np.delete(evaluation.phase_bytes, SAVING, 1)
        over = find_overflows(
            used if evaluation.estimated_bytes is None else evaluation.estimated_bytes, model.capacities
        )
        if not over:
            return Fit(placements, evaluation, choices.step_ms(packing), bound_ms)
        # The search does not see that TorchRec copies a table's shards on one rank when it loads them.
        joined = model.temporaries.list_concatenated_shards(
            *Candidates.from_placements(placements, evaluation.load_factors)
        )
        full = {pool for resource, pool, _ in over if resource == model.temporaries.device}
        ranks = choices.space.world_size // len(model.capacities[model.temporaries.device])
        if stacked := {table for table, rank, _ in joined if rank // ranks in full}:
            choices = choices.with_memory_bound(
                model, replace(accounting, one_shard_per_rank=accounting.one_shard_per_rank | stacked)
            )
        else:
            choices = _reduce_capacity(choices, packing, over)
    return None


def _reduce_capacity(choices: SearchInput, packing: Packing, over: list[tuple[int, int, float]]) -> SearchInput:
    """Each pool that overflowed keeps back what its shards needed beyond their charges."""
    capacity = dict(zip(choices.resources, (pools.copy() for pools in choices.space.capacity)))
    free = dict(zip(choices.resources, packing.free))
    for resource, pool, excess in (overflow for overflow in over if overflow[0] in capacity):
        capacity[resource][pool] = max(capacity[resource][pool] - free[resource][pool] - excess, 0)
    return choices._replace(space=replace(choices.space, capacity=tuple(capacity.values())))
