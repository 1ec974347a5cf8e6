"""The cost-model protocol. `analytic`, `calibrated` and `estimated` implement it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ..inputs.problem import Problem
from ..schemes.compute_kernels import ComputeKernel
from ..schemes.scheme import Placement
from ..search import CostGroups, HostTimes, SearchSpace
from .peaks import Temporaries
from .shards import Candidates
from .workload import Workload


class Times(NamedTuple):
    """Milliseconds that each shard adds to its rank's step, on the device and the links."""

    input_dist: np.ndarray
    zch: np.ndarray
    lookup: np.ndarray
    output_dist: np.ndarray  # both directions, and a replica's all-reduce
    backward: np.ndarray
    cache_fetch: np.ndarray  # everything that crosses the host link


COMPONENTS = Times._fields
DISTRIBUTION_COMPONENTS = [COMPONENTS.index("input_dist"), COMPONENTS.index("output_dist")]


class StepTimes(NamedTuple):
    """A plan's step in milliseconds."""

    rank_ms: np.ndarray  # [component, rank], one after another. On a CPU they include the host's time.
    host_ms: np.ndarray  # [rank], in Python and in launching kernels
    link_ms: np.ndarray  # [rank], the part of `rank_ms` in which data crosses a link
    shard_ms: np.ndarray  # [run of shards], each shard's own part of `rank_ms`

    @classmethod
    def create_empty(cls, world_size: int, run_count: int) -> "StepTimes":
        host_ms, link_ms = np.zeros((2, world_size))
        return cls(np.zeros((len(COMPONENTS), world_size)), host_ms, link_ms, np.zeros(run_count))


class SearchCosts(NamedTuple):
    """What the search minimizes."""

    space: SearchSpace
    cost_groups: CostGroups
    host_times: HostTimes | None = None  # if the host runs beside the device
    distribution_ms: np.ndarray | None = None  # per candidate, if ranks wait for each other in collectives


class Estimator(Protocol):
    """An external source of costs."""

    def estimate_candidates(self, problem: Problem, candidates: Candidates) -> tuple[np.ndarray, np.ndarray]:
        """Per candidate, its slowest shard's ms, and that shard's bytes with a row per resource."""

    def estimate_placements(
        self, problem: Problem, placements: Mapping[int, Placement]
    ) -> Mapping[int, tuple[np.ndarray, np.ndarray]]:
        """Per table, its shards' ms by component and bytes by resource, with a column per shard."""


class CostModel(Protocol):
    name: str
    problem: Problem
    workload: Workload
    temporaries: Temporaries
    estimator: Estimator | None
    modelled_kernels: tuple[ComputeKernel, ...]  # `estimator` has the costs of the others
    capacities: tuple[np.ndarray, ...]  # per resource, the bytes in each of its pools
    load_factor_step: int  # the stride through LOAD_FACTORS
    prices_other_clusters: bool
    follows_memory_bandwidth: bool  # whether lookup times depend on `Hardware.memory_bandwidth`
    hidden_share: float | None  # of the input distribution, that a pipeline is assumed to hide

    def __init__(self, problem: Problem, estimator: Estimator | None = None) -> None: ...

    def estimate_candidates(self, candidates: Candidates, space: SearchSpace) -> SearchCosts:
        """`space` has the candidates' placement rules. The result's search space also has their times and bytes."""

    def estimate_step(
        self, placements: Sequence[Placement], shards: Candidates, first_ranks: np.ndarray, miss_rates: np.ndarray
    ) -> StepTimes:
        """For the placements' runs of `shards`, without the kernels that are left to `estimator`."""
