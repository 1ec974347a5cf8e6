"""Prices finished placements, ours or anyone's, rank by rank and with caches shared as FBGEMM shares them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ..inputs.cluster import HBM, HOST, RESOURCES
from ..schemes.scheme import Placement
from ..search.space import sum_by_pool
from .caches import SharedCache, list_shared_caches
from .host_link import count_fetched_rows
from .memory import ShardBytes, estimate_shard_memory
from .model import COMPONENTS, CostModel
from .peaks import BETWEEN_STEPS, PHASES
from .shards import Candidates, sum_by_rank
from .sharing import estimate_table_miss_rates
from .tbe_groups import allocate_rows

USES = ShardBytes._fields
_BUFFERS, _CACHE, _WEIGHTS, _ZCH = map(USES.index, ("buffers", "cache", "weights", "zch"))
_LINK_COMPONENTS = [COMPONENTS.index(name) for name in ("output_dist", "cache_fetch")]  # of an estimator's figures


class StepSplit(NamedTuple):
    """One rank's step, in milliseconds."""

    bound_by: Literal["host", "device", "links"]
    host_ms: float
    device_ms: float
    link_ms: float


@dataclass(frozen=True)
class Evaluation:
    rank_ms: np.ndarray  # [component, rank], one after another. On a CPU they include the host's time.
    rank_host_ms: np.ndarray  # [rank], in Python and in launching kernels
    rank_link_ms: np.ndarray  # [rank], the part of `rank_ms` in which data crosses a link
    rank_bytes: np.ndarray  # [use, resource, rank], as really allocated
    temporary_bytes: np.ndarray  # [resource, phase, rank]
    estimated_bytes: np.ndarray | None  # [resource, rank], by outside estimators that priced everything
    table_ms: np.ndarray  # [table], on its busiest shard
    table_bytes: np.ndarray  # [use, resource, table], over all shards
    requester_bytes: np.ndarray  # [resource, table], the buffers that all ranks together have for their own batches
    load_factors: np.ndarray  # [table], the share of its rows that its part of a cache holds
    miss_rates: np.ndarray  # [table]
    fetched_bytes: np.ndarray  # [table], from the host per step
    caches: list[SharedCache]

    @property
    def rank_step_ms(self) -> np.ndarray:
        return np.maximum(self.rank_ms.sum(0), self.rank_host_ms)

    @property
    def step_ms(self) -> float:
        return float(self.rank_step_ms.max())

    @property
    def device_and_link_ms(self) -> float:
        """The step if the host were never waited for. On a CPU it is the step."""
        return float(self.rank_ms.sum(0).max())

    def split_step(self, rank: int, device: str) -> StepSplit:
        """On a GPU the host binds if it takes longer than the other two together. On a CPU all three add up."""
        host_ms = float(self.rank_host_ms[rank])
        link_ms = float(self.rank_link_ms[rank])
        device_ms = max(float(self.rank_ms[:, rank].sum()) - link_ms - host_ms * (device == "cpu"), 0.0)
        if host_ms > (max(device_ms, link_ms) if device == "cpu" else device_ms + link_ms):
            return StepSplit("host", host_ms, device_ms, link_ms)
        return StepSplit("links" if link_ms > device_ms else "device", host_ms, device_ms, link_ms)

    @property
    def phase_bytes(self) -> np.ndarray:
        """[resource, phase, rank]: all that a rank holds at the height of each phase."""
        total_bytes = self.rank_bytes.sum(0)[:, None] + self.temporary_bytes
        total_bytes[:, BETWEEN_STEPS] -= self.rank_bytes[_BUFFERS, :, None]
        return total_bytes


def find_overflows(rank_bytes: np.ndarray, capacities: Sequence[np.ndarray]) -> list[tuple[int, int, float]]:
    """Resource, pool and bytes too many, given bytes by resource and rank, or by resource, phase and rank."""
    excess = (
        np.atleast_2d(sum_by_pool(used, len(pools))).max(0) - pools for used, pools in zip(rank_bytes, capacities)
    )
    return [
        (resource, int(pool), float(over[pool]))
        for resource, over in enumerate(excess)
        for pool in np.flatnonzero(over > 0)
    ]


def evaluate_placements(model: CostModel, placements: Sequence[Placement]) -> Evaluation:
    workload = model.workload
    world_size = model.problem.cluster.world_size
    count = len(placements)
    caches = list_shared_caches(workload, placements)
    factors = _compute_load_factors(model, placements, caches)
    allocated = allocate_rows(workload.tables, placements)
    shards, start = Candidates.from_placements(allocated, factors)
    table = shards.table
    work = workload.estimate_work(shards)

    run_bytes = np.zeros((len(USES), len(RESOURCES), len(shards)))
    run_bytes[:, [HBM, HOST]] = estimate_shard_memory(workload, shards, work)
    run_bytes[_CACHE] = 0

    miss_rates = estimate_table_miss_rates(workload, caches)[table]
    fetched = count_fetched_rows(workload, shards, work, miss_rates) * work.row_bytes
    times = model.estimate_step(placements, shards, start, miss_rates)

    run_bytes[np.arange(len(USES)) != _ZCH] *= shards.kernel_traits.modelled
    rank_bytes = sum_by_rank(run_bytes, start, shards.span, world_size)
    firsts = np.searchsorted(table, np.arange(count))
    temporary_bytes = np.zeros((len(RESOURCES), len(PHASES), world_size))
    temporary_bytes[[HBM, HOST]] = model.temporaries.compute_rank_bytes(shards, start)
    result = Evaluation(
        rank_ms=times.rank_ms,
        rank_host_ms=times.host_ms,
        rank_link_ms=times.link_ms,
        rank_bytes=rank_bytes,
        temporary_bytes=temporary_bytes,
        estimated_bytes=None if model.modelled_kernels else np.zeros((len(RESOURCES), world_size)),
        table_ms=np.maximum.reduceat(times.shard_ms, firsts),
        table_bytes=np.add.reduceat(run_bytes * shards.span, firsts, axis=-1),
        requester_bytes=np.zeros((len(RESOURCES), count)),
        load_factors=factors,
        miss_rates=miss_rates[firsts],
        fetched_bytes=np.add.reduceat(fetched * shards.span, firsts),
        caches=caches,
    )
    _add_caches(result)
    _add_estimates(result, model, placements)
    result.requester_bytes[model.temporaries.device] = workload.requester_buffer_bytes * world_size
    rank_bytes[_BUFFERS, model.temporaries.device] += workload.requester_buffer_bytes.sum()
    return result


def _compute_load_factors(model: CostModel, placements: Sequence[Placement], caches: list[SharedCache]) -> np.ndarray:
    """The share of each cached table's rows that its contribution to a cache can hold."""
    tables = model.problem.tables
    factors = np.array(
        [placement.load_factor or table.load_factor or 0 for table, placement in zip(tables, placements)], float
    )
    for cache in caches:
        for index, _ in cache.members:
            if tables[index].settings.cache_sets:
                factors[index] = min(1, cache.slots / max(sum(shard.rows for _, shard in cache.members), 1))
            factors[index] = factors[index] or cache.load_factor
    return factors


def _add_caches(result: Evaluation) -> None:
    for cache in result.caches:
        result.rank_bytes[_CACHE, HBM, cache.rank] += cache.bytes
        contributions = [shard.rows * result.load_factors[index] for index, shard in cache.members]
        bytes_per_row = cache.bytes / sum(contributions)
        for (index, _), rows in zip(cache.members, contributions):
            result.table_bytes[_CACHE, HBM, index] += rows * bytes_per_row


def _add_estimates(result: Evaluation, model: CostModel, placements: Sequence[Placement]) -> None:
    # Given no load factor, TorchRec's estimator would charge nothing for misses.
    external = {
        index: replace(placement, load_factor=float(result.load_factors[index]))
        if placement.kernel.caches
        else placement
        for index, placement in enumerate(placements)
        if placement.kernel not in model.modelled_kernels
    }
    if not (model.estimator and external):
        return
    for index, (ms, size) in model.estimator.estimate_placements(model.problem, external).items():
        ranks = list(external[index].ranks)
        np.add.at(result.rank_ms.T, ranks, ms.T)
        np.add.at(result.rank_link_ms, ranks, ms[_LINK_COMPONENTS].sum(0))
        result.table_ms[index] += ms.sum(0).max()
        if result.estimated_bytes is not None:
            np.add.at(result.estimated_bytes.T, ranks, size.T)
        if not external[index].kernel.modelled:
            np.add.at(result.rank_bytes[_WEIGHTS].T, ranks, size.T)
            result.table_bytes[_WEIGHTS, :, index] += size.sum(1)
