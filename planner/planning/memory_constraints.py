"""Turns a job's peak memory into what the search can add up: bytes for each shard, and bytes for each pool.

Shards take their temporary memory in turn, so a rank needs only the largest. For any allowance,

    the largest  <=  allowance + the sum of what each needs beyond the allowance.

So every rank sets an allowance aside, and a shard is charged only for the excess.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ..costs.memory import estimate_buffer_bytes, estimate_cache_rounding_bytes, estimate_shard_memory
from ..costs.model import CostModel
from ..costs.peaks import BETWEEN_STEPS, LOADING, SAVING, Temporary
from ..costs.shards import Candidates
from ..inputs.cluster import HBM, HOST, RESOURCES
from ..search.space import SearchSpace, ShortShards


@dataclass(frozen=True)
class MemoryBoundConfig:
    """How shards are charged. Only with `is_lower_bound` is it never too much, and possibly too little."""

    exact_row_counts: bool = False  # otherwise every row shard is charged as the largest
    allowance: Literal["typical", "none", "largest"] = "typical"
    includes_dcp_save: bool = True  # reserve memory for `dcp.save` under TorchRec's sharders
    one_shard_per_rank: frozenset[int] = frozenset()  # tables with at most one shard on a rank
    includes_concatenation: bool = False  # charge every column shard for TorchRec's concatenation
    is_lower_bound: bool = False


def linearize_peak_memory(
    model: CostModel, candidates: Candidates, space: SearchSpace, accounting: MemoryBoundConfig
) -> SearchSpace:
    """`space` has every resource, and the bytes that each candidate's largest shard holds during a step."""
    shards = candidates if len(space.source) == len(candidates) else candidates.take(space.source)
    charges = _PeakMemoryBound(model, space, shards, accounting)
    if accounting.is_lower_bound and model.modelled_kernels:
        shortest, saved_bytes = _shorten_rotated_shards(model, shards)
        use = _raise_oversized_shards(
            model, space, shortest, space.use + charges.estimate_extra_bytes(shortest) - saved_bytes
        )
    else:
        use = space.use + charges.estimate_extra_bytes(shards)
    limits = {
        table: np.minimum(space.limits.get(table, 1), np.ones(space.world_size, int))
        for table in accounting.one_shard_per_rank
    }
    space = replace(space, use=use, capacity=charges.capacity, limits={**space.limits, **limits})
    if not accounting.exact_row_counts:
        return space
    return replace(space, short=_describe_short_shards(model, len(candidates), space, shards, charges))


def _shorten_rotated_shards(model: CostModel, shards: Candidates) -> tuple[Candidates, np.ndarray]:
    """Exchanged shards differ by one row, in an order that the search does not model, so each is taken as the shorter.

    Also returns the bytes that this saves, by resource and shard.
    """
    workload = model.workload
    is_rotated = shards.sends_rows & ~workload.managed[shards.table]
    shortest = replace(shards, rows=np.where(is_rotated, workload.rows[shards.table] // shards.span, shards.rows))
    saved_bytes = np.zeros((len(RESOURCES), len(shards)))
    if is_rotated.any():
        variants = shards.take(is_rotated), shortest.take(is_rotated)
        full_bytes, short_bytes = (
            sum(estimate_shard_memory(workload, variant, workload.estimate_work(variant))) for variant in variants
        )
        saved_bytes[np.ix_([HBM, HOST], is_rotated)] = full_bytes - short_bytes
    return shortest, saved_bytes


class _PeakMemoryBound:
    def __init__(self, model: CostModel, space: SearchSpace, shards: Candidates, accounting: MemoryBoundConfig) -> None:
        self.model = model
        self.accounting = accounting
        self._allowances = np.zeros(len(space.capacity))
        capacity = list(space.capacity)
        self._counts_peaks = bool(model.modelled_kernels) and not accounting.is_lower_bound
        self._shared_buffer_bytes = (
            _estimate_shared_buffer_bytes(model, space, shards) if self._counts_peaks else np.zeros(space.tables)
        )
        temporaries = self._list_temporaries(shards) if self._counts_peaks else []
        for resource in (HBM, HOST) if self._counts_peaks else ():
            ranks = space.world_size // len(capacity[resource])
            available = (capacity[resource] - ranks * model.problem.cluster.unsharded_bytes[resource]).clip(0)
            if sizes := [
                temporary.bytes for temporary in temporaries if temporary.resource == resource and not temporary.adds_up
            ]:
                requested = _choose_allowance(space, np.maximum.reduce(sizes), accounting.allowance)
                self._allowances[resource] = min(requested, available.min() // (2 * ranks))
            capacity[resource] = available - ranks * self._allowances[resource]
        self.capacity = tuple(capacity)

    def _list_temporaries(self, shards: Candidates) -> list[Temporary]:
        if not self.model.modelled_kernels:
            return []
        source = self.model.temporaries
        # The copies that `dcp.save` makes add up, so even the least charge has them.
        temporaries = [
            self._subtract_idle_buffers(temporary, shards)
            for temporary in source.list_temporaries(shards)
            if (self.accounting.includes_dcp_save if temporary.phase == SAVING else self._counts_peaks)
        ]
        if self.accounting.includes_concatenation:
            joined = source.count_weight_bytes(shards) * source.uses_dcp[shards.table] * (shards.blocks > 1)
            temporaries.append(Temporary(LOADING, source.device, joined, adds_up=True))
        return temporaries

    def _subtract_idle_buffers(self, temporary: Temporary, shards: Candidates) -> Temporary:
        phase, resource, sizes, adds_up = temporary
        if adds_up or resource != self.model.temporaries.device or phase not in BETWEEN_STEPS:
            return temporary
        return temporary._replace(bytes=(sizes - self._shared_buffer_bytes[shards.table]).clip(0))

    def estimate_extra_bytes(self, shards: Candidates) -> np.ndarray:
        """Per resource and shard, beyond what a step holds."""
        extra = np.zeros((len(self._allowances), len(shards)))
        workload = self.model.workload
        if self.accounting.is_lower_bound and self.model.modelled_kernels:
            extra[HBM] -= estimate_cache_rounding_bytes(workload, shards)
        for resource, need in _iter_peak_excess(self.model, shards, self._list_temporaries(shards), self._allowances):
            np.maximum(extra[resource], need, out=extra[resource])
        return extra


def _estimate_shared_buffer_bytes(model: CostModel, space: SearchSpace, shards: Candidates) -> np.ndarray:
    """Per table, the least that the other tables' buffers take on every rank. Between steps that memory is free."""
    requester_bytes = model.workload.requester_buffer_bytes.sum()
    if not space.is_complete or not space.compute_table_min(space.span == space.world_size).any():
        return np.full(space.tables, requester_bytes)
    min_bytes = space.compute_table_min(
        estimate_buffer_bytes(model.workload, shards) * (space.span == space.world_size)
    )
    return requester_bytes + min_bytes.sum() - min_bytes


def _iter_peak_excess(
    model: CostModel, shards: Candidates, temporaries: list[Temporary], allowances: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """For each resource and phase, what a shard holds then beyond a step's bytes and the allowance."""
    device = model.temporaries.device
    idle = (
        estimate_buffer_bytes(model.workload, shards)
        if any(temporary.resource == device for temporary in temporaries)
        else 0
    )
    for resource, phase in {(temporary.resource, temporary.phase) for temporary in temporaries}:
        phase_temporaries = [
            temporary for temporary in temporaries if (temporary.resource, temporary.phase) == (resource, phase)
        ]
        need = sum((temporary.bytes for temporary in phase_temporaries if temporary.adds_up), np.zeros(len(shards)))
        if exclusive := [temporary.bytes for temporary in phase_temporaries if not temporary.adds_up]:
            need += (np.maximum.reduce(exclusive) - allowances[resource]).clip(0)
        yield resource, need - idle if resource == device and phase in BETWEEN_STEPS else need


def _choose_allowance(space: SearchSpace, sizes: np.ndarray, kind: str) -> float:
    """A typical one is exceeded by about one shard on each rank, for which the charge is then exact."""
    possible = (sizes > 0) & space.is_placeable()
    if kind == "none" or not space.is_complete or not possible.any():
        return 0.0
    likely = space.select_cheapest(np.where(possible, space.total_ms if kind == "typical" else sizes, np.inf))
    likely = likely[possible[likely]]
    likely = likely[np.argsort(-sizes[likely], kind="stable")]
    position = np.searchsorted(space.shards[likely].cumsum(), space.world_size) if kind == "typical" else 0
    return float(sizes[likely[position]]) if position < len(likely) else 0.0


def _raise_oversized_shards(model: CostModel, space: SearchSpace, shards: Candidates, use: np.ndarray) -> np.ndarray:
    """`use`, but with the peak of each shard that no pool could hold even alone."""
    raised = use.copy()
    unavoidable = [temporary for temporary in model.temporaries.list_temporaries(shards) if temporary.phase != SAVING]
    requester_bytes = model.workload.requester_buffer_bytes.sum()  # `space.capacity` excludes them, even between steps
    for resource, need in _iter_peak_excess(model, shards, unavoidable, np.zeros(len(use))):
        peak = use[resource] + need - (resource == model.temporaries.device) * requester_bytes
        raised[resource] = np.maximum(raised[resource], peak * (peak > space.capacity[resource].max()))
    return raised


def _describe_short_shards(
    model: CostModel, count: int, space: SearchSpace, shards: Candidates, charges: _PeakMemoryBound
) -> ShortShards:
    problem = model.problem
    is_cut = shards.map_schemes(lambda scheme: scheme.count_row_shards(problem.cluster) > 1)
    is_cut &= ~shards.sends_rows | model.workload.managed[shards.table]
    cut = np.flatnonzero(is_cut)
    pairs, which = np.unique(shards.table[cut] * len(shards.schemes) + shards.scheme[cut], return_inverse=True)
    steps = np.zeros((3, len(pairs)))  # how many are largest, and the heights of the next two
    for number, (table, kind) in enumerate(zip(*np.divmod(pairs, len(shards.schemes)))):
        scheme = shards.schemes[kind]
        row_counts = scheme.split_rows(problem.tables[table], scheme.count_row_shards(problem.cluster))
        full_count = row_counts.count(row_counts[0])
        steps[:, number] = full_count, *(*row_counts[full_count:], row_counts[-1], row_counts[-1])[:2]
    short = ShortShards(np.full(count, space.world_size), np.zeros((2, len(space.use), count)))
    short.full_count[space.source[cut]] = steps[0, which]
    if not len(cut):
        return short
    largest = shards.take(cut)
    is_modelled = np.array([kernel in model.modelled_kernels for kernel in shards.kernels])[largest.kernel]
    for saved, rows in zip(short.saved, steps[1:, which]):
        shorter = replace(largest, rows=rows)
        use = charges.estimate_extra_bytes(shorter)
        use[[HBM, HOST]] += sum(estimate_shard_memory(model.workload, shorter, model.workload.estimate_work(shorter)))
        # An outside estimator prices only the largest shard, so a shorter one takes between that and nothing.
        use = np.where(is_modelled, use, 0 if charges.accounting.is_lower_bound else np.inf)
        saved[:, space.source[cut]] = (space.use[:, cut] - use).clip(0)
    return short
