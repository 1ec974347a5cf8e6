"""`Planner`, in place of TorchRec's `EmbeddingShardingPlanner`."""

import gc
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..kernels import stack  # noqa: F401  (says what to install before torch's import can fail)

# isort: split
import torch.distributed as dist
from torch import nn
from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.types import PlannerError, ShardEstimator, StorageReservation
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingPlan

from .bridge.collective import run_on_first_rank
from .bridge.constraints import UserConstraints
from .bridge.errors import as_planner_errors
from .bridge.export import write_plan, write_table_list
from .bridge.job import Job
from .bridge.loading import load_plan
from .bridge.model import TableSource
from .bridge.plans import read_placements, to_sharding_plan
from .bridge.topology import detect_local_topology
from .common.errors import InvalidInputError, require_known, require_number, require_positive
from .dense.budget import DensePlan
from .dense.towers import DenseTower, StatedTower
from .files.plan_file import read_plan
from .files.storage import AnyPath
from .inputs.hardware import PRESETS, Hardware
from .inputs.problem import Problem
from .inputs.replicas import ShardingGroups
from .planning.core import Plan, plan_tables
from .planning.limits import find_limits
from .planning.replanning import Previous
from .report import Report
from .search import Effort

if TYPE_CHECKING:
    from .calibration.measure import Measurement

# Pricing with outside estimators takes seconds, beside which a longer search is cheap.
_EFFORT_WITH_ESTIMATORS = 4.0
_REFUSED = {
    "enumerator": "it lists its own candidates. Narrow them with constraints=, or price them with estimators=",
    "proposer": "one search chooses shardings, kernels and cache sizes. Steer it with constraints= and effort=",
    "partitioner": "the search places shards itself. Steer it with pin=, together= and apart=",
    "performance_model": "it minimizes the busiest rank's time. Supply your own times with estimators=",
    "stats": "use planner.report, and quiet=True to keep it from printing",
    "callbacks": "there are no proposals to edit. Use constraints= or pin=, or edit the returned ShardingPlan",
    "plan_loader": "read a plan file with planner.load(), or replan from it with previous=",
}


def _resolve_hardware(name: str | Path) -> Hardware:
    """A preset, or a file from `shardwright calibrate`."""
    if isinstance(name, str) and (name in PRESETS or not (Path(name).suffix or Path(name).exists())):
        require_known("The hardware preset", name, PRESETS)
        return PRESETS[name]
    from .calibration.hardware_profile import load_hardware

    return load_hardware(name)


class _PlanResult(NamedTuple):
    plan: ShardingPlan
    report: Report
    dense: DensePlan | None = None

    @classmethod
    def from_plan(cls, plan: ShardingPlan, evaluated: Plan) -> "_PlanResult":
        return cls(plan, Report.from_plan(evaluated), evaluated.dense.chosen.dense if evaluated.dense else None)


class Planner:
    """Plans how a model's embedding tables are sharded. docs/planner.md describes each argument."""

    def __init__(
        self,
        topology: Topology | None = None,
        batch_size: int | None = None,
        *,
        constraints: UserConstraints | None = None,
        storage_reservation: StorageReservation | None = None,
        estimators: Sequence[ShardEstimator] | None = None,
        hardware: Hardware | str | Path | None = None,
        dense: DenseTower | StatedTower | None = None,
        pin: Mapping[str, Sequence[int]] | None = None,
        together: Sequence[Sequence[str]] = (),
        apart: Sequence[Sequence[str]] = (),
        previous: ShardingPlan | AnyPath | None = None,
        keep_data_parallel: bool = True,
        allow_training_changes: bool = False,
        sharding_group_size: int | None = None,
        sync_interval: int = 1,
        use_inter_host_allreduce: bool = False,
        effort: float | None = None,
        timeout_seconds: float | None = None,
        quiet: bool = False,
        debug: bool = False,
        **refused: Any,
    ) -> None:
        for name in refused.keys() - _REFUSED.keys():
            raise TypeError(f"Planner got an unexpected keyword argument {name!r}")
        with as_planner_errors():
            for name in (name for name, value in refused.items() if value is not None):
                raise InvalidInputError(f"Planner takes no {name}: {_REFUSED[name]}.")
            for rule, groups in (("together", together), ("apart", apart)):
                if any(isinstance(group, str) for group in groups):
                    raise InvalidInputError(f"{rule} takes lists of table names, such as [['a', 'b']], not {groups!r}")
            if not isinstance(dense, DenseTower | StatedTower | None):
                raise InvalidInputError(
                    f"dense takes DenseTower(module, example_inputs, ...), not a {type(dense).__name__}"
                )
            if isinstance(hardware, str | Path):
                hardware = _resolve_hardware(hardware)
            if not isinstance(allow_training_changes, bool):
                raise InvalidInputError(f"allow_training_changes must be True or False, not {allow_training_changes!r}")
            if effort is not None:
                require_number("effort", effort, 0)
            if timeout_seconds is not None:
                require_positive("timeout_seconds", timeout_seconds)
            sharding_groups = None
            if sharding_group_size is not None:
                sharding_groups = ShardingGroups(sharding_group_size, sync_interval, use_inter_host_allreduce)
                if estimators or dense:
                    raise InvalidInputError("sharding_group_size cannot be used with estimators or dense")
        self._job_for = partial(
            Job,
            topology=topology or detect_local_topology(),
            batch_size=batch_size,
            constraints={} if constraints is None else constraints,
            reservation=storage_reservation,
            estimators=[estimators] if isinstance(estimators, ShardEstimator) else estimators or None,
            hardware=hardware,
            tower=dense,
            pin=pin,
            together=tuple(map(tuple, together)),
            apart=tuple(map(tuple, apart)),
            allow_training_changes=allow_training_changes,
            groups=sharding_groups,
        )
        self._previous = previous
        self._keep_data_parallel = keep_data_parallel
        self._effort = effort if effort is not None else _EFFORT_WITH_ESTIMATORS if estimators else 1.0
        self._timeout_seconds = timeout_seconds
        self._quiet = quiet
        self._debug = debug
        self._latest: _PlanResult | None = None

    @property
    def report(self) -> Report:
        """On the latest plan."""
        if self._latest is None:
            raise PlannerError("There is no report yet: call plan(), collective_plan() or load() first.")
        return self._latest.report

    @property
    def dense_plan(self) -> DensePlan:
        """How the latest plan runs the dense tower, for `shard_tower`."""
        if self._latest is None or self._latest.dense is None:
            raise PlannerError("There is no plan for a tower: pass dense=, and call plan() or collective_plan() first.")
        return self._latest.dense

    def plan(self, module: nn.Module, sharders: Sequence[Any] | None = None) -> ShardingPlan:
        """Plan on this process. `sharders` default to TorchRec's, as in `DistributedModelParallel`."""
        self._latest = None
        return self._record_result(self._plan(module, sharders))

    def collective_plan(
        self, module: nn.Module, sharders: Sequence[Any] | None = None, pg: dist.ProcessGroup | None = None
    ) -> ShardingPlan:
        """Plan on the group's first rank and give every rank the result, or raise on every rank."""
        if not dist.is_initialized():
            raise PlannerError("collective_plan needs torch.distributed.init_process_group(); use plan() without it.")
        self._latest = None
        return self._record_result(run_on_first_rank(partial(self._plan, module, sharders), pg), pg)

    def load(self, module: nn.Module, sharders: Sequence[Any] | None, path: AnyPath) -> ShardingPlan:
        """The plan in a plan file, once it is checked against the model and the topology. Every rank calls this.

        The file gives the traffic, batch size, hardware and tower options that this planner was not given.
        """
        self._latest = None
        with self._open_job(module, sharders) as job:
            result = _PlanResult.from_plan(*load_plan(job, path))
        return self._record_result(result)

    def save(self, module: nn.Module, sharders: Sequence[Any] | None, plan: ShardingPlan, path: AnyPath) -> None:
        """Write any plan for this model, ours or TorchRec's, as a plan file."""
        with self._open_job(module, sharders) as job:
            latest = self._latest if self._latest and plan is self._latest.plan else None
            if latest and latest.dense:  # Its tower's options are settled.
                job = job.with_tower_config(latest.dense.setup.config.model_copy(update={"choose": False}))
            write_plan(job, plan, path, latest.report if latest else None)

    def export_tables(self, module: nn.Module, sharders: Sequence[Any] | None, path: AnyPath) -> None:
        """Write the model's table list, with this planner's constraints, for `shardwright plan`."""
        with self._open_job(module, sharders) as job:
            write_table_list(job, path)

    def evaluate(
        self, module: nn.Module, sharders: Sequence[Any] | None, plan: ShardingPlan, replay: Iterable[Any] | None = None
    ) -> Report:
        """The report on any plan for this model, such as one of TorchRec's. It flags memory that overflows.

        Batches given as `replay` run through a simulation of the plan's caches, whose hit rates join the report.
        """
        with self._open_job(module, sharders) as job:
            evaluated = job.evaluate(plan)
        with as_planner_errors():
            if replay is not None:
                from .bridge.traffic import replay_batches  # which loads numba

                evaluated = replay_batches(evaluated, module, replay)
            return Report.from_plan(evaluated)

    def find_limits(self, module: nn.Module, sharders: Sequence[Any] | None = None) -> Report:
        """The report on this model's plan, with the resource that limits it and what more of each would give.

        It plans up to nine more times, and leaves `report` as it is.
        """
        with self._open_job(module, sharders) as job:
            sources, problem = job.read_problem()
            best = self._search(job, sources, problem, self._read_previous_placements(sources, problem))
            return Report.from_plan(best, find_limits(problem, partial(self._search, job, sources)))

    def measure(
        self, module: nn.Module, sharders: Sequence[Any] | None, plan: ShardingPlan, **options: Any
    ) -> "Measurement":
        """Time each rank's lookups of any plan on this device. `options` are those of `calibration.measure`."""
        from .calibration.measure import measure

        with self._open_job(module, sharders) as job:
            evaluated = job.evaluate(plan)
        with as_planner_errors():
            return measure(evaluated, **options)

    @contextmanager
    def _open_job(self, module: nn.Module, sharders: Sequence[Any] | None) -> Iterator[Job]:
        """Pauses garbage collection: each full one that the work's many small objects set off walks all of torch's."""
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            with as_planner_errors():
                yield self._job_for(module, get_default_sharders() if sharders is None else sharders)
        finally:
            if was_enabled:
                gc.enable()

    def _plan(self, module: nn.Module, sharders: Sequence[Any] | None) -> _PlanResult:
        started = time.perf_counter()
        effort = self._create_effort()
        with self._open_job(module, sharders) as job:
            sources, problem = job.read_problem()
            if not sources and job.tower is None:
                return _PlanResult(ShardingPlan({}), Report.create_empty(problem))
            best = self._search(job, sources, problem, self._read_previous_placements(sources, problem), effort)
            plan = to_sharding_plan(sources, best.placements, problem.cluster)
            return _PlanResult.from_plan(plan, replace(best, seconds=time.perf_counter() - started))

    def _create_effort(self) -> Effort:
        deadline = None if self._timeout_seconds is None else time.monotonic() + self._timeout_seconds
        return Effort(self._effort, deadline)

    def _search(
        self,
        job: Job,
        sources: list[TableSource],
        problem: Problem,
        previous: Previous | None = None,
        effort: Effort | None = None,
    ) -> Plan:
        planner = partial(
            plan_tables,
            costs=job.create_cost_factory(sources),
            effort=effort or self._create_effort(),
            previous=previous,
            keep_data_parallel=self._keep_data_parallel,
        )
        return job.plan_beside_tower(problem, planner)

    def _read_previous_placements(self, sources: list[TableSource], problem: Problem) -> Previous | None:
        if isinstance(self._previous, str | os.PathLike):
            return read_plan(self._previous).get_placements_for(problem)
        return read_placements(self._previous, sources) if self._previous else None

    def _record_result(self, result: _PlanResult, group: dist.ProcessGroup | None = None) -> ShardingPlan:
        """Make it the latest plan, and report it on the group's first rank."""
        self._latest = result
        if not dist.is_initialized() or dist.get_rank(group) == 0:
            for warning in result.report.warnings:
                warnings.warn(warning, stacklevel=3)
            if not self._quiet:
                print(result.report if self._debug else result.report.summary(), flush=True)
        return result.plan
