"""Turns a plan file into a `ShardingPlan` for a live model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torchrec.distributed.types import ShardingPlan

from ..dense.config import DenseConfig
from ..files.comparison import complete_from_stored_plan, require_runnable, require_same_job
from ..files.plan_file import StoredPlan, read_plan
from ..files.storage import AnyPath, add_error_context
from ..inputs.cluster import DEFAULT_RESERVED_SHARE
from ..inputs.problem import Problem
from ..planning.core import Plan
from .job import Job
from .model import TableSource
from .plans import to_sharding_plan
from .serialization import deserialize_key_value_params, deserialize_settings


def load_plan(job: Job, path: AnyPath) -> tuple[ShardingPlan, Plan]:
    """The plan, and its price for this job."""
    stored = read_plan(path)
    plan = _restore_plan(stored, *job.read_problem())
    job = replace(
        job,
        batch_size=job.batch_size or stored.problem.batch_size,
        hardware=job.hardware or stored.problem.cluster.hardware,
    )
    if job.tower and stored.tower:
        job = job.with_tower_config(
            DenseConfig.parse(stored.tower.options.dump_set_fields() | job.tower.config.dump_set_fields())
        )
    priced = job.evaluate(plan, partial(complete_from_stored_plan, stored, job.tower.config if job.tower else None))
    guessed_share = 0.0 if job.reservation or job.tower else DEFAULT_RESERVED_SHARE
    require_runnable(stored, priced, min(device.storage.hbm for device in job.topology.devices), guessed_share)
    matched = stored.match(table.key for table in priced.problem.tables)
    return plan, replace(priced, reasons=tuple(stored.reasons[matched[table.key]] for table in priced.problem.tables))


def _restore_plan(stored: StoredPlan, sources: Sequence[TableSource], problem: Problem) -> ShardingPlan:
    require_same_job(stored, problem)
    matched = stored.match(source.table.key for source in sources)
    restored = []
    placements = []
    for source in sources:
        entry = stored.entries[matched[source.table.key]]
        with add_error_context(f"{stored.origin}: Table {entry.name!r}"):
            params = deserialize_settings(entry.settings)
            key_value_params = deserialize_key_value_params(entry.key_value_params)
        if entry.cache:  # Its number is added to the reserve, and the sum overrides the sharder's.
            params.setdefault("cache_reserved_memory", source.params.get("cache_reserved_memory"))
        constraint = replace(source.constraint, key_value_params=key_value_params)
        restored.append(replace(source, params=params, constraint=constraint))
        placements.append(replace(entry.to_placement(), load_factor=entry.load_factor))
    return to_sharding_plan(restored, placements, problem.cluster)
