"""Prices candidates with TorchRec `ShardEstimator`s."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from torchrec.distributed.planner import Topology, types
from torchrec.distributed.planner.enumerators import get_partition_by_type
from torchrec.distributed.planner.shard_estimators import EmbeddingPerfEstimator, EmbeddingStorageEstimator
from torchrec.distributed.planner.types import ShardEstimator, ShardingOption
from torchrec.distributed.planner.utils import build_sharder_data_map, sharder_name
from torchrec.distributed.types import CacheParams

from ..common.errors import InvalidInputError
from ..costs.model import COMPONENTS
from ..costs.shards import Candidates
from ..inputs.problem import Problem
from ..schemes.scheme import Placement, Shard
from .model import TableSource

_BATCH = 4096  # options held at once
_SIZES = len(COMPONENTS)  # where a shard's bytes start among its figures


class TorchRecEstimator:
    """The user's estimators, for everything; without them TorchRec's own, for kernels that we do not model."""

    def __init__(
        self, sources: Sequence[TableSource], topology: Topology, estimators: Sequence[ShardEstimator] | None
    ) -> None:
        self._sources = sources
        self._topology = topology
        self._user_estimators = estimators
        self._is_one_shard_sufficient: bool | None = None

    def estimate_candidates(self, problem: Problem, candidates: Candidates) -> tuple[np.ndarray, np.ndarray]:
        def create_placement(index: int) -> tuple[int, Placement]:
            table = int(candidates.table[index])
            shards = int(candidates.blocks[index] * candidates.span[index])
            return table, candidates.create_placement(index, problem.tables[table], problem.cluster, (0,) * shards)

        if self._is_one_shard_sufficient is None:
            # Most estimators price a shard by its own size, and then one shard can stand for all.
            kinds = np.unique(candidates.blocks * len(candidates.schemes) + candidates.scheme, return_index=True)[1]
            probes = [create_placement(index) for index in kinds.tolist()]
            single, together = (self._estimate(problem, probes, pick) for pick in (_select_first, list))
            self._is_one_shard_sufficient = all(np.array_equal(a[0], b[0]) for a, b in zip(single, together))
        priced = []
        for start in range(0, len(candidates), _BATCH):
            batch = [create_placement(index) for index in range(start, min(start + _BATCH, len(candidates)))]
            for shards in self._estimate(problem, batch, _select_first if self._is_one_shard_sufficient else list):
                priced.append((shards[:, :_SIZES].sum(1).max(), *shards[:, _SIZES:].max(0)))
        ms, *use = np.array(priced).T
        return ms, np.ceil(use)

    def estimate_placements(
        self, problem: Problem, placements: Mapping[int, Placement]
    ) -> Mapping[int, tuple[np.ndarray, np.ndarray]]:
        results = {}
        estimates = self._estimate(
            problem, list(placements.items()), _select_distinct_sizes if self._is_one_shard_sufficient else list
        )
        for (index, placement), shards in zip(placements.items(), estimates):
            if self._is_one_shard_sufficient:
                sizes: dict[tuple[int, int], int] = {}
                shards = shards[[sizes.setdefault((s.rows, s.width), len(sizes)) for s in placement.shards()]]
            results[index] = shards[:, :_SIZES].T, shards[:, _SIZES:].T
        return results

    def _estimate(
        self,
        problem: Problem,
        requests: Sequence[tuple[int, Placement]],
        pick: Callable[[Iterator[Shard]], list[Shard]],
    ) -> list[np.ndarray]:
        """Per placement, a row for each picked shard: its ms by component, then its bytes by resource."""
        for index, placement in requests:
            if placement.kernel.is_adaptive:
                raise InvalidInputError(
                    f"Table {problem.tables[index].name!r}: TorchRec's estimators do not know the "
                    f"{placement.kernel.name} kernel. Evaluate this plan without estimators."
                )
        templates = {index: self._create_template(problem, index) for index in dict(requests)}
        options = [
            _create_option(templates[index], placement, pick(placement.shards())) for index, placement in requests
        ]
        sharders = {sharder_name(type(self._sources[i].module)): self._sources[i].sharder for i in templates}
        sharder_data = build_sharder_data_map(sharders)
        for estimator in self._user_estimators or self._create_default_estimators(
            inference=any(p.kernel.for_inference for _, p in requests)
        ):
            estimator.estimate(options, sharder_data_map=sharder_data)
        return [np.array([_read_estimates(option.name, shard) for shard in option.shards], float) for option in options]

    def _create_default_estimators(self, inference: bool) -> list[ShardEstimator]:
        constraints = {source.table.name: source.constraint for source in self._sources}
        kinds = (EmbeddingPerfEstimator, EmbeddingStorageEstimator)
        return [kind(self._topology, constraints, is_inference=inference) for kind in kinds]

    def _create_template(self, problem: Problem, index: int) -> ShardingOption:
        source = self._sources[index]
        table = problem.tables[index]
        constraint = source.constraint
        copied = ("cache_params", "enforce_hbm", "stochastic_rounding", "bounds_check_mode", "feature_names")
        return ShardingOption(
            name=table.name,
            tensor=source.weight,
            module=(table.collection, source.module),
            input_lengths=[feature.pooling for feature in table.features],
            batch_size=problem.batch_size,
            sharding_type="",
            partition_by="",
            compute_kernel="",
            shards=[],
            dependency=table.embedding_tower,
            is_pooled=not table.is_sequence,
            **{name: getattr(constraint, name) for name in (*copied, "output_dtype", "key_value_params")},
        )


def _select_first(shards: Iterator[Shard]) -> list[Shard]:
    return [next(shards)]  # which is the largest


def _select_distinct_sizes(shards: Iterator[Shard]) -> list[Shard]:
    return list({(shard.rows, shard.width): shard for shard in shards}.values())


def _read_estimates(table: str, shard: types.Shard) -> tuple[float, ...]:
    perf = shard.perf
    size = shard.storage
    if perf is None or size is None:
        raise InvalidInputError(
            f"No estimator set {'storage' if perf else 'perf'} for table {table!r}: pass one of each kind"
        )
    # TorchRec leaves input distribution out of a shard's total, and knows no ZCH time.
    ms = (0, 0, perf.fwd_compute, perf.fwd_comms + perf.bwd_comms, perf.bwd_compute, perf.prefetch_compute)
    values = (*ms, size.hbm, size.ddr, size.ssd)
    if not all(0 <= value < np.inf for value in values):
        raise InvalidInputError(f"The estimators gave table {table!r} {perf} and {size}")
    return values


def _create_option(template: ShardingOption, placement: Placement, shards: list[Shard]) -> ShardingOption:
    option = copy.copy(template)
    option.sharding_type = placement.scheme.name
    option.compute_kernel = placement.kernel.name
    option.partition_by = get_partition_by_type(option.sharding_type)
    option.shards = [types.Shard([shard.rows, shard.width], [shard.row, shard.column]) for shard in shards]
    option.cache_params = copy.copy(template.cache_params)
    if placement.load_factor:
        option.cache_params = option.cache_params or CacheParams()
        option.cache_params.load_factor = placement.load_factor
    return option
