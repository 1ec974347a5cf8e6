"""Plan files: the placements, and the tables and cluster that they were made for."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from ..common.errors import InvalidInputError
from ..common.formatting import escape_controls, format_bytes, format_truncated_list, pack_ranks
from ..common.records import InputRecord, Integer, Number, create_choice_validator
from ..dense.budget import DensePlan
from ..dense.config import DenseConfig
from ..inputs.cluster import MAX_RANKS, Cluster
from ..inputs.hardware import Hardware
from ..inputs.problem import MAX_TABLES, Problem
from ..inputs.replicas import Replicas, ShardingGroups
from ..planning.core import Plan, evaluate_plan
from ..planning.validator import list_shape_violations
from ..schemes.compute_kernels import KERNELS, MODELLED_KERNELS, get_kernel
from ..schemes.registry import SCHEMES
from ..schemes.scheme import Placement
from ..schemes.support import list_training_changes
from ..schemes.training import TrainingChange
from .entries import to_entries
from .migrations import WriterCapabilities, migrate_plan, require_format
from .schema import Amount, Count, FusedParams, Name, PlanSettings, ShardingName, Size, TableList
from .storage import AnyPath, add_error_context, format_json, parse_json, read_text
from .table_list import StoredTableList

FORMAT = "shardwright-plan"
VERSION = 3
_MAX_SHARDS = 4 * MAX_RANKS  # per table


def _pack_sizes(sizes: Sequence[int]) -> list[int | str]:
    """Equal sizes as "8 x 1000"."""
    runs = ((len(list(equal)), int(size)) for size, equal in groupby(sizes))
    return [size if count == 1 else f"{count} x {size}" for count, size in runs]


@lru_cache(1024)  # Thousands of tables may be on the same thousand ranks.
def _unpack(items: tuple[float | str, ...]) -> tuple[int, ...]:
    values: list[int] = []
    for item in items:
        match = re.fullmatch(r"([0-9]{1,19})(?:\.0|(-| x )([0-9]{1,19}))?", str(item))
        if not match:
            raise ValueError(f'it should hold integers, or runs such as "0-7" or "8 x 1000", not {item!r:.40}')
        first = int(match[1])
        last = int(match[3] or match[1])
        count = first if match[2] == " x " else last - first + 1
        if not 0 < count <= _MAX_SHARDS - len(values):
            raise ValueError(f"it should hold from 1 to {_MAX_SHARDS:,} values, which {item!r} does not allow")
        values += [last] * count if match[2] == " x " else range(first, last + 1)
    return tuple(values)


def _parse_runs(items: object) -> tuple[int, ...]:
    if not (isinstance(items, list) and items and all(isinstance(item, int | float | str) for item in items)):
        raise ValueError(f"it should be a list of numbers, not {items!r:.40}")
    return _unpack(tuple(items))


RunLengthIntegers = Annotated[tuple[int, ...], PlainValidator(_parse_runs)]


class PlacedTable(InputRecord):
    name: Name
    collection: str
    sharding_type: ShardingName
    compute_kernel: Annotated[Name, create_choice_validator(KERNELS, or_any=True)]
    ranks: RunLengthIntegers
    shard_rows: RunLengthIntegers
    shard_columns: RunLengthIntegers
    load_factor: Amount | None = None
    cache: Size = 0
    settings: PlanSettings = PlanSettings.model_construct()
    key_value_params: dict[str, Any] | None = None

    def to_placement(self) -> Placement:
        shards = self.ranks, self.shard_rows, self.shard_columns
        kernel = get_kernel(self.compute_kernel)
        factor = self.load_factor if kernel.caches else None
        return Placement(SCHEMES[self.sharding_type], kernel, *shards, factor, self.cache)


class StoredCluster(InputRecord):
    world_size: Count
    local_world_size: Count
    pod_size: Count = 1
    hbm_budget: RunLengthIntegers
    host_budget: RunLengthIntegers
    ssd_budget: RunLengthIntegers
    hardware: Hardware


class StoredReplicas(InputRecord):
    """The full job, if the file's cluster is one of its sharding groups."""

    world_size: Count
    local_world_size: Count
    pod_size: Count
    sync_interval: Count
    use_inter_host_allreduce: bool

    def to_replicas(self, group: Cluster) -> Replicas:
        job = Cluster.create_uniform(group.hardware, self.world_size, self.local_world_size, 0, 0)
        groups = ShardingGroups(group.world_size, self.sync_interval, self.use_inter_host_allreduce)
        return Replicas(groups, replace(job, pod_size=self.pod_size))


class StoredTower(InputRecord):
    """The dense tower's planned options. The cluster's budgets exclude its memory."""

    options: DenseConfig
    hbm_bytes: Size  # on the fullest rank; on a CPU, of its memory
    step_ms: Annotated[Number, Field(ge=0)]

    def __str__(self) -> str:
        defaults = get_tower_settings(DenseConfig.parse({})) | {"sharding": None, "remat": None}
        settings = get_tower_settings(self.options).items()
        return escape_controls(", ".join(f"{key}={value}" for key, value in settings if value != defaults[key]))


def get_tower_settings(config: DenseConfig) -> dict[str, Any]:
    """The options as a flat dict, for comparison and display."""
    sharding = {"sharding": config.sharding.strategy, "tensor_parallel": config.sharding.tensor_parallel}
    return sharding | {"remat": config.remat.mode} | config.model_dump(exclude={"sharding", "remat", "choose"})


class _PlanDocument(InputRecord):
    format: Literal["shardwright-plan"]
    version: Annotated[Integer, Field(ge=1, le=VERSION)]
    tables: Annotated[tuple[PlacedTable, ...], Field(min_length=1, max_length=MAX_TABLES)]
    cluster: StoredCluster
    replicas: StoredReplicas | None = None
    dense: StoredTower | None = None
    assumptions: tuple[str, ...] = ()
    reasons: tuple[Annotated[str, Field(max_length=100)] | None, ...] = ()  # in the order of `tables`
    model: TableList


@dataclass(frozen=True)
class StoredPlan:
    origin: str
    problem: Problem
    entries: tuple[PlacedTable, ...]  # one per table of the problem
    tower: StoredTower | None
    reasons: tuple[str | None, ...]  # one per table of the problem; None if the planner did not place it
    writer: WriterCapabilities

    @property
    def placements(self) -> list[Placement]:
        return [entry.to_placement() for entry in self.entries]

    def evaluate(self) -> Plan:
        """Evaluate the placements with this release's cost model."""
        problem = self.problem
        if tower := self.tower:
            takes = f"{tower.step_ms:,.1f} ms, and up to {format_bytes(tower.hbm_bytes)} on a rank beside these budgets"
            note = f"The dense tower runs with {tower}. It takes {takes}."
            problem = replace(problem, assumptions=(note, *problem.assumptions))
        with add_error_context(self.origin):
            if outside := sorted(
                {placement.kernel.name for placement in self.placements if not placement.kernel.modelled}
            ):
                raise InvalidInputError(
                    f"the kernel {outside[0]!r} is none of "
                    f"{format_truncated_list(kernel.name for kernel in MODELLED_KERNELS)}. "
                    "If it is one of TorchRec's others, evaluate it with Planner.evaluate()."
                )
            return replace(evaluate_plan(problem, self.placements), reasons=self.reasons)

    def match(self, keys: Iterable[tuple[str, str]]) -> dict[tuple[str, str], int]:
        """Map each (collection, name) to the index of its stored table.

        A table list need not know the model's module paths, so a name that both sides have once is enough.
        """
        stored = {table.key: index for index, table in enumerate(self.problem.tables)}
        unmatched: dict[str, tuple[list[tuple[str, str]], list[int]]] = {}
        matches = {}
        for key in keys:
            if key in stored:
                matches[key] = stored.pop(key)
            else:
                unmatched.setdefault(key[1], ([], []))[0].append(key)
        for (_, name), index in stored.items():
            unmatched.setdefault(name, ([], []))[1].append(index)
        return matches | {
            requested_keys[0]: stored_indices[0]
            for requested_keys, stored_indices in unmatched.values()
            if len(requested_keys) == len(stored_indices) == 1
        }

    def get_placements_for(self, problem: Problem) -> dict[tuple[str, str], Placement]:
        """The `previous` argument of `plan_tables`, without layouts that would now change training."""
        matched = self.match(table.key for table in problem.tables)
        harmed = self.find_new_training_changes(problem)
        return {key: self.entries[index].to_placement() for key, index in matched.items() if key not in harmed}

    def find_new_training_changes(self, problem: Problem) -> dict[tuple[str, str], TrainingChange]:
        """By table key, what its layout changes in this job, but did not in the job that it was planned for."""
        if problem.allow_training_changes or not self.writer.records_training_settings:
            return {}
        matched = self.match(table.key for table in problem.tables)
        changes = {}
        for table in (table for table in problem.tables if table.key in matched):
            index = matched[table.key]
            layout = SCHEMES[self.entries[index].sharding_type], len(self.entries[index].shard_columns)
            stored_changes = list_training_changes(self.problem.tables[index], *layout, self.problem.cluster.device)
            if new := [
                change
                for change in list_training_changes(table, *layout, problem.cluster.device)
                if change not in stored_changes
            ]:
                changes[table.key] = new[0]
        return changes


def serialize_plan(plan: Plan, extras: Sequence[Mapping[str, Any]]) -> str:
    """`extras` are each table's further `PlacedTable` keys, such as its settings."""
    problem = plan.problem
    cluster = plan.problem.cluster
    packed = lru_cache(64)(pack_ranks)
    tables = [
        {
            "name": table.name,
            "collection": table.collection,
            "sharding_type": placed.scheme.name,
            "compute_kernel": placed.kernel.name,
            "ranks": packed(placed.ranks),
            "shard_rows": _pack_sizes(placed.row_counts),
            "shard_columns": _pack_sizes(placed.widths),
            **({"load_factor": placed.load_factor} if placed.load_factor else {}),
            **({"cache": placed.cache} if placed.cache else {}),
            **{key: value for key, value in extra.items() if value is not None and (value or key != "settings")},
        }
        for table, placed, extra in zip(problem.tables, plan.placements, extras, strict=True)
    ]
    rules = {rule: groups for rule in ("together", "apart") if (groups := getattr(problem, rule))}
    return format_json(
        {
            "format": FORMAT,
            "version": VERSION,
            "tables": tables,
            "cluster": {
                "world_size": cluster.world_size,
                "local_world_size": cluster.local_world_size,
                "pod_size": cluster.pod_size,
                **{name: _pack_sizes(getattr(cluster, name)) for name in ("hbm_budget", "host_budget", "ssd_budget")},
                "hardware": asdict(cluster.hardware),
            },
            **({"replicas": _serialize_replicas(problem.replicas)} if problem.replicas else {}),
            **({"dense": _serialize_tower(plan.dense.chosen.dense)} if plan.dense else {}),
            "assumptions": problem.assumptions,
            **({"reasons": plan.reasons} if any(plan.reasons) else {}),
            "model": {"batch_size": problem.batch_size, **rules, "tables": to_entries(problem.tables, cluster.device)},
        }
    )


def _serialize_replicas(replicas: Replicas) -> dict[str, Any]:
    job = {name: getattr(replicas.job, name) for name in ("world_size", "local_world_size", "pod_size")}
    return job | {name: getattr(replicas.groups, name) for name in ("sync_interval", "use_inter_host_allreduce")}


def _serialize_tower(dense: DensePlan) -> dict[str, Any]:
    options = {key: value for key, value in dense.setup.config.dump_set_fields().items() if key != "choose"}
    return {"options": options, "hbm_bytes": int(dense.hbm), "step_ms": dense.step_ms}


def read_plan(path: AnyPath) -> StoredPlan:
    with add_error_context(path):
        text = read_text(path)
        if text.lstrip()[:1] not in ("{", ""):
            raise InvalidInputError(
                "it is some other kind of file. A plan file is JSON, from `plan --out` or Planner.save()."
            )
        raw_document = parse_json(text)
        require_format(raw_document, FORMAT, VERSION)
        writer = migrate_plan(raw_document)
        document = _PlanDocument.parse(raw_document)
        stored = document.cluster
        model = document.model
        budgets = stored.hbm_budget, stored.host_budget, stored.ssd_budget
        if {*map(len, budgets)} != {stored.world_size}:
            raise InvalidInputError(
                f"its cluster needs a budget of each kind for each of its {stored.world_size} ranks"
            )
        cluster = Cluster(stored.hardware, stored.local_world_size, *budgets, stored.pod_size)
        tables = StoredTableList(model, "model", writer=writer).build_tables(FusedParams())
        problem = Problem(tables, cluster, model.batch_size or 0, model.together, model.apart, document.assumptions)
        if document.replicas:
            problem = replace(problem, replicas=document.replicas.to_replicas(cluster))
        entries = {(entry.collection, entry.name): entry for entry in document.tables}
        if (mismatched_keys := entries.keys() ^ {table.key for table in tables}) or len(entries) < len(document.tables):
            names = format_truncated_list(sorted(name for _, name in mismatched_keys)) or "a repeated table"
            raise InvalidInputError(f'its "tables" and its "model" disagree about {names}')
        if len(document.reasons) not in (0, len(entries)):
            raise InvalidInputError('it needs one of "reasons" for each of its "tables", or none')
        reasons = {key: reason and escape_controls(reason) for key, reason in zip(entries, document.reasons)}
        for table in tables:
            for violation in list_shape_violations(table, entries[table.key].to_placement(), cluster):
                raise InvalidInputError(f"Table {table.name!r}: {violation}")
    keys = [table.key for table in tables]
    placed = tuple(entries[key] for key in keys)
    ordered_reasons = tuple(map(reasons.get, keys))
    return StoredPlan(str(path), problem, placed, document.dense, ordered_reasons, writer)
