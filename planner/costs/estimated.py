"""A cost model that takes every figure from the user's estimators."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..inputs.problem import Problem
from ..schemes.compute_kernels import ComputeKernel
from ..schemes.scheme import Placement
from ..search import CostGroups, SearchSpace
from .model import Estimator, SearchCosts, StepTimes
from .peaks import Temporaries
from .shards import Candidates
from .shortlist import estimate_shortlist
from .workload import Workload


class EstimatorCostModel:
    """The plan is held to the estimators' memory figures. The report also shows the real allocations."""

    name = "estimators"
    modelled_kernels: tuple[ComputeKernel, ...] = ()
    load_factor_step = 1
    prices_other_clusters = False  # Estimators are built for one topology.
    follows_memory_bandwidth = False
    hidden_share: float | None = None

    def __init__(self, problem: Problem, estimator: Estimator | None = None) -> None:
        self.problem = problem
        self.estimator = estimator
        self.workload = Workload(problem)
        self.temporaries = Temporaries(self.workload)
        self.capacities = problem.cluster.get_budgets(pool_host_memory=False)  # as TorchRec's estimators count it

    def estimate_candidates(self, candidates: Candidates, space: SearchSpace) -> SearchCosts:
        assert self.estimator
        space = estimate_shortlist(candidates, space, partial(self.estimator.estimate_candidates, self.problem))
        savings_ms = np.zeros((self.workload.collection_count, len(candidates.schemes)))
        return SearchCosts(space, CostGroups(savings_ms, candidates.optional_schemes, fixed_ms=0.0))

    def estimate_step(
        self, placements: Sequence[Placement], shards: Candidates, first_ranks: np.ndarray, miss_rates: np.ndarray
    ) -> StepTimes:
        return StepTimes.create_empty(self.problem.cluster.world_size, len(shards))
