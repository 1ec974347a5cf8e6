"""Converts between a table list's entries and the planner's tables."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

from ..common.errors import InvalidInputError
from ..inputs.sharder_support import (
    SHARDWRIGHT_CAPABILITIES,
    TORCHREC_CAPABILITIES,
    SharderCapabilities,
    SharderSupport,
)
from ..inputs.tables import Constraints, Feature, MissCurve, Table
from ..inputs.tbe import OUTPUT_PARAMS, TbeSettings
from ..inputs.zch import POLICY_BYTES, Zch, ZchRuntime, create_shardwright_runtime
from ..schemes.compute_kernels import ComputeKernel
from ..schemes.support import list_default_options, list_supported_options
from .schema import FusedParams, TableEntry
from .storage import add_error_context

_RUNTIMES = {
    "shardwright": create_shardwright_runtime(),
    "own_code": create_shardwright_runtime(is_batched=False),
    "torchrec": ZchRuntime(),
}
# TbeSettings' fields under their names in fused_params.
_SETTINGS = {
    "moments_on_host": "uvm_non_rowwise_momentum",
    **{name: name for name in TbeSettings.__dataclass_fields__ if name in FusedParams.model_fields},
}
_COPIED_FIELDS = ("name", "rows", "dim", "dtype", "weighted", "feature_processed", "frozen", "buckets", "inference")
_OPTIMIZER_PARAMS = (
    "optimizer",
    "learning_rate",
    "gradient_clipping",
    "moment_bytes",
    "row_counters",
    "micro_batch_count",
)


def get_collection_name(entry: TableEntry) -> str:
    """Unless the list says otherwise, tables are in the fewest collections that TorchRec could hold them in."""
    if entry.collection is not None:
        return entry.collection
    traits = {"zch": entry.zch, "weighted": entry.weighted, "processed": entry.feature_processed}
    kind = f"sequence_{entry.dim}" if entry.sequence else "pooled"
    return "_".join([*(trait for trait, holds in traits.items() if holds), kind])


def to_table(entry: TableEntry, params: FusedParams, exchanges_rows: bool = True) -> Table:
    """`params` are the fused params that reach this table."""
    with add_error_context(f"Table {entry.name!r}"):
        features = _build_features(entry)
        curve = _build_miss_curve(entry)
        zch = None
        if entry.zch:
            zch = Zch(entry.rows, **entry.zch.model_dump(exclude={"runs_on"}), runtime=_RUNTIMES[entry.zch.runs_on])
        capabilities = (
            TORCHREC_CAPABILITIES if entry.sharder == "torchrec" or entry.inference else SHARDWRIGHT_CAPABILITIES
        )
        capabilities = capabilities if exchanges_rows else replace(capabilities, exchanges_rows=False)
        if entry.frozen and capabilities.keeps_tables_frozen:
            params = params.model_copy(update=dict.fromkeys(_OPTIMIZER_PARAMS))
        settings = _build_tbe_settings(
            params, entry.name if params.use_one_tbe_per_table else entry.tbe_group, entry.output_group
        )
    if entry.inference:
        settings = TbeSettings("none", cache_load_factor=settings.cache_load_factor, output_dtype=settings.output_dtype)
    options = None
    if entry.offers is not None:
        options = tuple((name, kernel) for name, kernels in entry.offers.items() for kernel in kernels)
    return Table(
        **{name: getattr(entry, name) for name in _COPIED_FIELDS},
        features=features,
        collection=get_collection_name(entry),
        pooling_mode="none" if entry.sequence else entry.pooling_mode,
        settings=settings,
        zch=zch,
        miss_curve=curve,
        embedding_tower=entry.tower,
        deduplicated=entry.use_index_dedup,
        support=SharderSupport(options, capabilities),
        constraints=Constraints(
            entry.sharding_types or None,
            entry.compute_kernels or None,
            entry.min_partition,
            entry.load_factor,
            entry.pin,
        ),
    )


def _build_features(entry: TableEntry) -> tuple[Feature, ...]:
    values_by_key = {"pooling": entry.pooling, "num_poolings": entry.num_poolings, "batch_sizes": entry.batch_sizes}
    counts = {key: len(values) for key, values in values_by_key.items() if values}
    if len(set(counts.values())) > 1:
        description = " and ".join(f"{key} has {count}" for key, count in counts.items())
        raise InvalidInputError(f"each list needs one value per feature, but {description}")
    count = max(counts.values(), default=1)
    ones = (1.0,) * count
    return tuple(map(Feature, entry.pooling or ones, entry.num_poolings or ones, entry.batch_sizes or (None,) * count))


def _build_miss_curve(entry: TableEntry) -> MissCurve | None:
    if (curve := entry.miss_curve) is None:
        return None
    if len(curve.load_factors) != len(curve.miss_rates) or any(a > b for a, b in pairwise(curve.load_factors)):
        raise InvalidInputError("its miss_curve needs ascending load_factors, and a miss rate for each")
    for key in ("lfu_gaps", "likely_miss_rates", "least_miss_rates", "adaptive_miss_ratios"):
        if len(getattr(curve, key)) not in (0, len(curve.load_factors)):
            raise InvalidInputError(f"its miss_curve needs one of {key} for each load factor, or none")
    return MissCurve(**dict(curve))


@lru_cache(256)  # Most tables have the same.
def _build_tbe_settings(params: FusedParams, group: object, output_group: int) -> TbeSettings:
    if params.multipass_prefetch_config and not params.prefetch_pipeline:
        raise InvalidInputError("multipass_prefetch_config needs prefetch_pipeline")
    set_params = {name: value for name, value in params if value is not None}
    return TbeSettings(
        **{field: set_params[name] for field, name in _SETTINGS.items() if name in set_params},
        optimizer_set_by="fused_params" if set_params.keys() & {"optimizer", "learning_rate"} else None,
        group=repr(
            (group, [item for item in set_params.items() if item[0] not in ("cache_load_factor", *OUTPUT_PARAMS)])
        ),
        output_group=repr((output_group, [set_params.get(name) for name in OUTPUT_PARAMS])),
    )


def to_entries(tables: Sequence[Table], device: str, stated: Sequence[Mapping[str, Any]] = ()) -> list[dict[str, Any]]:
    """Entries that `to_table` turns into tables which plan as these do. `stated` adds fused params to each."""
    groups: dict[str, tuple[dict[str, int], dict[str, int]]] = {}
    entries = []
    for index, table in enumerate(tables):
        settings = table.settings
        limits = table.constraints
        numbers, output_numbers = groups.setdefault(table.collection, ({}, {}))
        poolings = [feature.poolings for feature in table.features]
        batches = [feature.batch_size for feature in table.features]
        entry = {
            **{name: getattr(table, name) for name in _COPIED_FIELDS},
            "pooling": [feature.pooling for feature in table.features],
            "num_poolings": poolings if set(poolings) != {1} else None,
            "batch_sizes": batches if all(batches) else None,
            "collection": table.collection,
            "tower": table.embedding_tower,
            "use_index_dedup": table.deduplicated,
            "sequence": table.is_sequence,
            "pooling_mode": None if table.is_sequence else table.pooling_mode,
            "zch": table.zch and _build_zch_entry(table.zch),
            "sharding_types": limits.sharding_types,
            "compute_kernels": limits.compute_kernels,
            "min_partition": limits.min_partition,
            "load_factor": limits.load_factor,
            "pin": limits.ranks,
            "fused_params": {**_get_fused_params(settings), **(stated[index] if stated else {})},
            "miss_curve": table.miss_curve and asdict(table.miss_curve),
            "offers": _list_supported_options(table, device),
            "sharder": None if _is_shardwright_sharder(table.support.capabilities) else "torchrec",
            "tbe_group": numbers.setdefault(settings.group, len(numbers)),
            "output_group": output_numbers.setdefault(settings.output_group, len(output_numbers)),
        }
        with add_error_context(f"Table {table.name!r}"):
            entries.append(TableEntry.parse(entry).dump_non_defaults())
    return entries


def _is_shardwright_sharder(capabilities: SharderCapabilities) -> bool:
    return replace(capabilities, exchanges_rows=True) == SHARDWRIGHT_CAPABILITIES


def _get_fused_params(settings: TbeSettings) -> dict[str, Any]:
    values = vars(settings)
    defaults = vars(TbeSettings())
    changed = {name: values[field] for field, name in _SETTINGS.items() if values[field] != defaults[field]}
    return changed | ({"optimizer": settings.optimizer} if settings.optimizer_set_by else {})


def _build_zch_entry(zch: Zch) -> dict[str, Any]:
    return {
        "policy": zch.policy,
        "eviction_interval": zch.eviction_interval,
        "entry_bytes": None if zch.entry_bytes == POLICY_BYTES.get(zch.policy) else zch.entry_bytes,
        "training": zch.training,
        "runs_on": next((name for name, runtime in _RUNTIMES.items() if runtime == zch.runtime), "torchrec"),
    }


def _list_supported_options(table: Table, device: str) -> dict[str, list[str]] | None:
    def is_supported(kernel: ComputeKernel) -> bool:
        return kernel.modelled and (device == "cuda" or not (kernel.offloads or (kernel.dense and table.is_sequence)))

    table_options, default_options = (
        [option for option in options if is_supported(option[1])]
        for options in (list_supported_options(table), list_default_options(table))
    )
    if table_options == default_options:
        return None
    return {
        scheme.name: [kernel.name for candidate, kernel in table_options if candidate is scheme]
        for scheme, _ in table_options
    }
