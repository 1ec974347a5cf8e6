"""From a live model and a `Planner`'s arguments to a problem, and to the price of any plan for it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.constants import HBM_MEM_BW
from torchrec.distributed.planner.types import ShardEstimator, StorageReservation
from torchrec.distributed.types import ShardingPlan, ShardingType

from ..common.errors import InfeasiblePlanError, InvalidInputError, require_number
from ..common.formatting import format_truncated_list
from ..costs.estimated import EstimatorCostModel
from ..costs.factory import create_cost_model
from ..dense.config import DenseConfig
from ..dense.towers import DenseTower, StatedTower
from ..inputs.hardware import Hardware
from ..inputs.problem import DEFAULT_BATCH_SIZE, Problem, list_default_assumptions
from ..inputs.replicas import ShardingGroups
from ..planning.core import Costs, Plan, evaluate_plan
from ..planning.joint import TablePlanner, plan_with_tower
from ..schemes.compute_kernels import ADAPTIVE
from ..schemes.registry import SCHEMES
from .constraints import TableKey, UserConstraints, match_constraints
from .dense_tower import find_tower_path
from .estimators import TorchRecEstimator
from .model import TableSource, find_shardable_tables, has_default_pooling, read_model, scale_to_batch_size
from .plans import read_placements
from .topology import reserve_storage
from .torchrec_limitations import exclude_faulty_types
from .unsharded import describe_unsharded_tables, find_unsharded_tables, subtract_buffers

_TORCHREC_TYPES = [item.value for item in ShardingType]
_DEFAULT_SPEEDS = (
    "No hardware and no local GPU: times use TorchRec's default speeds, which are below an A100's. "
    'Name your GPU, as in hardware="h100-80".'
)


@dataclass(frozen=True)
class Job:
    module: nn.Module
    sharders: Sequence[Any]
    topology: Topology
    batch_size: int | None
    constraints: UserConstraints
    reservation: StorageReservation | None
    estimators: Sequence[ShardEstimator] | None
    hardware: Hardware | None
    tower: DenseTower | StatedTower | None
    pin: Mapping[str, Sequence[int]] | None
    together: tuple[tuple[str, ...], ...]
    apart: tuple[tuple[str, ...], ...]
    allow_training_changes: bool
    groups: ShardingGroups | None = None

    def read_problem(self, plan: ShardingPlan | None = None) -> tuple[list[TableSource], Problem]:
        """With `plan`, the tables' settings are its own."""
        device = self.topology.compute_device
        if self.hardware and self.hardware.device != device:
            raise InvalidInputError(
                f"The hardware {self.hardware.name!r} is {self.hardware.device}, but the topology is {device}"
            )
        batch_size = DEFAULT_BATCH_SIZE if self.batch_size is None else self.batch_size
        require_number("batch_size", batch_size, 1, integer=True)
        samples = batch_size * (self.groups.size if self.groups else self.topology.world_size)
        shardable = find_shardable_tables(self.module, self.sharders)
        matched, unused = match_constraints(
            self.constraints, [(path, name) for path, *_, table_names in shardable for name in table_names]
        )
        constraints = {key: scale_to_batch_size(item, samples) for key, item in matched.items()}
        sources = read_model(shardable, device, constraints, self.pin, plan)
        cluster, reserved = reserve_storage(
            self.topology,
            self.hardware,
            self.reservation,
            batch_size,
            self.module,
            self.sharders,
            {name: item for (_, name), item in matched.items()},
            self.tower,
        )
        unsharded = find_unsharded_tables(self.module, [collection for _, collection, *_ in shardable])
        if self.reservation is None:
            cluster = subtract_buffers(cluster, unsharded)
        tables = exclude_faulty_types([source.table for source in sources], cluster)
        if self.estimators:
            reasons = {
                name: "the estimators know only TorchRec's types" for name in SCHEMES if name not in _TORCHREC_TYPES
            }
            reasons[ADAPTIVE.name] = f"the estimators know only TorchRec's kernels, not {ADAPTIVE.name}"
            tables = tuple(replace(table, support=table.support.exclude_types(reasons)) for table in tables)
        assumptions = (
            *self._list_assumptions(sources, matched, unused),
            *filter(None, [describe_unsharded_tables(unsharded), reserved]),
        )
        rules = self.together, self.apart
        problem = Problem(tables, cluster, batch_size, *rules, assumptions, self.allow_training_changes)
        return sources, problem.restrict_to_group(self.groups) if self.groups else problem

    def evaluate(self, plan: ShardingPlan, revise: Callable[[Problem], Problem] = lambda problem: problem) -> Plan:
        sources, problem = self.read_problem(plan)
        if not sources and (plan.plan or self.tower is None):
            raise InvalidInputError(
                "The model has no unsharded table. Pass it before DistributedModelParallel shards it."
            )
        placements = read_placements(plan, sources)
        if missing := [table.name for table in problem.tables if table.key not in placements]:
            raise InvalidInputError(f"The plan has no entry for {format_truncated_list(missing)}")
        costs = self.create_cost_factory(sources)

        def evaluate_in(table_problem: Problem, explain: bool) -> Plan:
            evaluated = evaluate_plan(table_problem, list(placements.values()), costs)
            if not explain and evaluated.find_overflows():
                raise InfeasiblePlanError("The plan does not fit with these options for the dense tower")
            return evaluated

        return self.plan_beside_tower(revise(problem), evaluate_in)

    def plan_beside_tower(self, problem: Problem, planner: TablePlanner) -> Plan:
        if self.tower is None:
            return planner(problem, explain=True)
        return plan_with_tower(problem, self.tower, planner, find_tower_path(self.tower, self.module, self.sharders))

    def create_cost_factory(self, sources: list[TableSource]) -> Costs:
        estimator = TorchRecEstimator(sources, self.topology, self.estimators)
        return partial(EstimatorCostModel if self.estimators else create_cost_model, estimator=estimator)

    def with_tower_config(self, config: DenseConfig) -> "Job":
        if tower := copy.copy(self.tower):
            tower.config = config
        return replace(self, tower=tower)

    def _list_assumptions(
        self, sources: list[TableSource], constraints: Mapping[TableKey, ParameterConstraints], unused: list[str]
    ) -> list[str]:
        guessed = [source.table.name for source in sources if has_default_pooling(source.constraint)]
        notes = list_default_assumptions(self.batch_size is not None, guessed)
        device = self.topology.compute_device
        if unused:
            notes.append(f"The constraints for {format_truncated_list(unused)} match no table of this model.")
        if (
            device == "cuda"
            and self.hardware is None
            and not self.estimators
            and self.topology.hbm_mem_bw == HBM_MEM_BW
            and not torch.cuda.is_available()
        ):
            notes.append(_DEFAULT_SPEEDS)
        if elsewhere := [
            name for (_, name), constraint in constraints.items() if constraint.device_group not in (None, device)
        ]:
            notes.append(
                f"Another planner shards {format_truncated_list(elsewhere, 3)}, whose device_group is not {device}."
            )
        return notes
