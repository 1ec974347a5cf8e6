"""From a table list and a config to a plan."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..common.errors import InvalidInputError
from ..common.formatting import format_truncated_list
from ..common.records import InputRecord, format_location
from ..dense.towers import StatedTower, TowerFigures
from ..files.plan_file import StoredPlan, serialize_plan
from ..files.profiles import load_profile
from ..files.schema import PlanSettings
from ..files.storage import add_error_context
from ..files.table_list import StoredTableList
from ..inputs.cluster import Cluster, get_default_reserved_share, reserve_memory
from ..inputs.hardware import GIB
from ..inputs.problem import DEFAULT_BATCH_SIZE, Problem, list_default_assumptions
from ..planning.core import Plan, plan_tables
from ..planning.growth import scale_problem
from ..planning.joint import plan_with_tower
from ..planning.limits import Limits, find_limits
from ..report.reasons import PlacementExplainer
from ..schemes.compute_kernels import KERNELS
from ..search import Effort
from ..traffic.profile import TrafficProfile
from ..traffic.table_lists import apply_traffic_profile, create_profiled_tables
from .config import PlanConfig


def make_plan(
    table_list: StoredTableList, config: PlanConfig, previous: StoredPlan | None = None, explain: bool = True
) -> Plan:
    tower = _build_tower(table_list, config)
    return _plan_problem(_build_problem(table_list, config, tower), tower, config, previous, explain)


def find_plan_limits(table_list: StoredTableList, config: PlanConfig) -> Limits:
    tower = _build_tower(table_list, config)
    return find_limits(_build_problem(table_list, config, tower), partial(_plan_problem, tower=tower, config=config))


def _plan_problem(
    problem: Problem,
    tower: StatedTower | None,
    config: PlanConfig,
    previous: StoredPlan | None = None,
    explain: bool = True,
) -> Plan:
    planner = partial(
        plan_tables,
        effort=Effort(config.effort),
        previous=previous.get_placements_for(problem) if previous else None,
        keep_data_parallel=config.keep_data_parallel,
    )
    return plan_with_tower(problem, tower, planner, explain=explain) if tower else planner(problem, explain=explain)


def replay_logs(plan: Plan, table_list: StoredTableList, config: PlanConfig, logs: list[Path]) -> Plan:
    """The plan with the hit rates that simulating its caches gives."""
    from ..traffic.logs import LogReader
    from ..traffic.replay import replay_traffic

    traffic = load_profile(TrafficProfile, config.traffic) if config.traffic else TrafficProfile(tables={})
    profiled_tables = create_profiled_tables(table_list.content.tables)
    log = LogReader.from_profile(traffic, logs)
    return replay_traffic(plan, profiled_tables, log.read(profiled_tables))


def serialize_plan_file(plan: Plan, table_list: StoredTableList, config: PlanConfig) -> str:
    params = table_list.resolve_fused_params(config.fused_params)
    carried = set(PlanSettings.model_fields)
    settings = (params[table.key].model_dump(include=carried, exclude_none=True) for table in plan.problem.tables)
    reasons = tuple(map(PlacementExplainer(plan).explain, range(len(plan.placements))))
    return serialize_plan(replace(plan, reasons=reasons), [{"settings": table_settings} for table_settings in settings])


def _build_problem(table_list: StoredTableList, config: PlanConfig, tower: StatedTower | None) -> Problem:
    content = table_list.content
    cluster, reserved = _build_cluster(config, tower, content.dense_parameter_bytes)
    stated_batch_size, rounding = _resolve_batch_size(table_list, config)
    batch_size = stated_batch_size or DEFAULT_BATCH_SIZE
    tables = table_list.build_tables(config.fused_params)
    groups = config.build_sharding_groups()
    if tower and groups.size != config.world_size:
        raise InvalidInputError("sharding_group_size cannot be used with a dense tower")
    profiled: Collection[str] = ()
    if config.traffic:
        traffic = load_profile(TrafficProfile, config.traffic)
        with add_error_context(config.traffic):
            tables = apply_traffic_profile(tables, traffic, batch_size * groups.size)
            profiled = traffic.tables
    guessed = [entry.name for entry in content.tables if entry.pooling is None and entry.name not in profiled]
    defaults = list_default_assumptions(bool(stated_batch_size), guessed)
    notes = tuple(filter(None, (rounding, *defaults, reserved, config.growth.describe(), *table_list.notes)))
    with add_error_context(table_list.origin):
        for table in tables:
            if outside := [name for name in table.constraints.compute_kernels or () if not KERNELS[name].modelled]:
                raise InvalidInputError(
                    f"Table {table.name!r}: only TorchRec can estimate the cost of {outside[0]}. Plan it with Planner."
                )
        problem = Problem(
            tables, cluster, batch_size, content.together, content.apart, notes, config.allow_training_changes
        )
        return scale_problem(problem, rows=config.growth.rows, pooling=config.growth.traffic).restrict_to_group(groups)


def _build_tower(table_list: StoredTableList, config: PlanConfig) -> StatedTower | None:
    def get_set_values(record: InputRecord | None) -> dict[str, Any]:
        return record.dump_set_fields() if record else {}

    tower_sizes = get_set_values(table_list.content.dense_tower) | get_set_values(config.dense_tower)
    options = get_set_values(config.dense) | {
        key: value for key, value in get_set_values(config).items() if key in ("sharding", "remat")
    }
    if options and not tower_sizes:
        raise InvalidInputError(
            f"{format_truncated_list(options)} can be set only for a dense tower: give the table list a dense_tower"
        )
    if not tower_sizes:
        return None
    return StatedTower(
        TowerFigures.parse(tower_sizes, lambda location: format_location(("dense_tower", *location))), **options
    )


def _build_cluster(
    config: PlanConfig, tower: StatedTower | None, dense_parameter_bytes: int
) -> tuple[Cluster, str | None]:
    hardware = config.cluster.build_hardware()
    world_size = config.world_size
    local = config.local_world_size or min(world_size, config.cluster.ranks_per_host)
    cluster = Cluster.create_uniform(
        hardware, world_size, local, hardware.hbm_bytes, int(config.cluster.host_gib * GIB)
    )
    cluster = replace(cluster, pod_size=min(config.cluster.pod_size, world_size // local))
    share = config.reserved_share
    if share is None:
        share = get_default_reserved_share(hardware.device, tower.config.headroom if tower else None)
    cluster, reserved = reserve_memory(cluster, share, dense_parameter_bytes)
    return cluster, f"Each rank sets aside {reserved}." if reserved else None


def _resolve_batch_size(table_list: StoredTableList, config: PlanConfig) -> tuple[int | None, str | None]:
    """Per rank, if one is stated, and a note of any rounding."""
    if config.batch_size and config.batch_size_global:
        raise InvalidInputError("Set either batch_size or batch_size_global, not both")
    for source in (config, table_list.content):
        if source.batch_size:
            return source.batch_size, None
        if global_size := source.batch_size_global:
            local_size = -(-global_size // config.world_size)
            rest = global_size % config.world_size
            return (
                local_size,
                f"The global batch of {global_size:,} is rounded up to {local_size:,} per rank." if rest else None,
            )
    return None, None
