"""Writes a live model's table list, and any `ShardingPlan` for it as a plan file."""

from dataclasses import replace
from pathlib import Path

from torchrec.distributed.types import ShardingPlan

from ..common.errors import InvalidInputError
from ..common.formatting import format_truncated_list
from ..dense.towers import DenseTower
from ..files.entries import to_entries
from ..files.plan_file import serialize_plan
from ..files.schema import FORMAT, VERSION
from ..files.storage import AnyPath, add_error_context, format_json, write_files
from ..inputs.tables import Table
from ..report import Report
from ..report.reasons import copy_reasons
from ..schemes.support import list_supported_options
from .job import Job
from .plans import read_spec_shards
from .serialization import read_entry_settings, serialize_key_value_params, serialize_settings
from .topology import count_dense_parameter_bytes


def write_table_list(job: Job, path: AnyPath) -> None:
    if Path(path).suffix.lower() != ".json":
        raise InvalidInputError(f"A table list is exported as JSON, so its name must end in .json, unlike {path}")
    (sources, problem), tower = job.read_problem(), job.tower
    for table in problem.tables:
        if table.settings.rejected:
            raise InvalidInputError(f"Table {table.name!r}: {table.settings.rejected}")
    tables = list(map(_remove_excluded_types, problem.tables))
    entries = to_entries(tables, problem.cluster.device, [serialize_settings(source.params) for source in sources])
    for entry, source in zip(entries, sources):
        if list(source.feature_names) not in ([], [source.table.name]):
            entry["feature_names"] = source.feature_names
    # What all tables share goes to the top, where the command line's settings can override it.
    params = [entry.pop("fused_params", {}) for entry in entries]
    first = params[0] if params else {}
    shared = {
        key: value for key, value in first.items() if all(table_params.get(key) == value for table_params in params)
    }
    for entry, table_params in zip(entries, params):
        if overrides := {key: value for key, value in table_params.items() if key not in shared}:
            entry["fused_params"] = overrides
    tower_stats = (
        tower.figures(problem.batch_size, problem.cluster.device)
        if isinstance(tower, DenseTower)
        else tower and tower.figures
    )
    document = {
        "format": FORMAT,
        "version": VERSION,
        "batch_size": problem.batch_size,
        "dense_parameter_bytes": 0 if job.reservation else count_dense_parameter_bytes(job.module, job.sharders, tower),
        "dense_tower": tower_stats and tower_stats.dump_non_defaults(),
        "fused_params": shared,
        "together": problem.together,
        "apart": problem.apart,
    }
    write_files({path: format_json({key: value for key, value in document.items() if value} | {"tables": entries})})


def _remove_excluded_types(table: Table) -> Table:
    excluded = dict(table.support.excluded_types)
    options = tuple(
        (scheme.name, kernel.name) for scheme, kernel in list_supported_options(table) if scheme.name not in excluded
    )
    return replace(table, support=replace(table.support, options=options))


def write_plan(job: Job, plan: ShardingPlan, path: AnyPath, latest: Report | None) -> None:
    """`latest` gives its reasons to the tables that `plan` places as it says."""
    priced = job.evaluate(plan)
    if latest:
        priced = replace(priced, reasons=copy_reasons(latest.as_dict()["tables"], priced))
    problem = priced.problem
    table_keys = {table.key for table in problem.tables}
    if others := [
        name for collection, entries in plan.plan.items() for name in entries if (collection, name) not in table_keys
    ]:
        raise InvalidInputError(
            f"The plan has entries for {format_truncated_list(others)}, which these sharders do not find in the model"
        )
    extras = []
    for table, placement in zip(problem.tables, priced.placements):
        entry = plan.plan[table.collection][table.name]
        with add_error_context(f"Table {table.name!r}"):
            if read_spec_shards(entry) != (placement.scheme.export_shards(placement) or []):
                raise InvalidInputError(
                    "a plan file holds shards that go by column and then by row, on the entry's ranks"
                )
            extras.append(
                {
                    "load_factor": entry.cache_params and entry.cache_params.load_factor,
                    "settings": read_entry_settings(entry),
                    "key_value_params": serialize_key_value_params(entry.key_value_params),
                }
            )
    write_files({path: serialize_plan(priced, extras)})
