"""Finds a model's tables, and reads them with their sharders and constraints."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.types import CacheStatistics, ShardingPlan
from torchrec.modules.embedding_modules import EmbeddingBagCollectionInterface, EmbeddingCollectionInterface
from torchrec.modules.embedding_tower import EmbeddingTower
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection

from ..common.errors import InvalidInputError, require_known
from ..common.formatting import format_truncated_list
from ..inputs.sharder_support import TORCHREC_CAPABILITIES, SharderSupport
from ..inputs.tables import Constraints, Feature, MissCurve, Table
from ..inputs.zch import ZchRuntime
from ..schemes.compute_kernels import ADAPTIVE, LOAD_FACTORS, get_kernel
from ..schemes.registry import SCHEMES, get_scheme
from .constraints import TableKey
from .other_collections import get_sharder_params, is_quantised, list_excluded_types, read_inference_settings
from .private import describe_remapper, find_remappers, uses_index_dedup
from .settings import merge_fused_params, read_settings, remove_optimizer_params

_KERNELS = [kernel.value for kernel in EmbeddingComputeKernel] + [ADAPTIVE.name]


@dataclass(frozen=True)
class TableSource:
    """A table, and the TorchRec objects that it was read from."""

    table: Table
    module: nn.Module
    sharder: Any
    weight: torch.Tensor
    constraint: ParameterConstraints
    params: Mapping[str, Any]  # the fused params that reach its TBE
    feature_names: Sequence[str] = ()


@dataclass(frozen=True)
class _Owner:
    config: Any
    collection: Any
    embedding_tower: str | None


def iter_sharded_modules(module: nn.Module, sharders: Sequence[Any]) -> Iterator[tuple[str, nn.Module, Any]]:
    """In the order and under the paths that `DistributedModelParallel` meets them; a shared module comes once."""
    by_type = {sharder.module_type: sharder for sharder in sharders}
    inside = None
    for path, child in module.named_modules():
        if inside is None or not path.startswith(inside):
            inside = None
            if type(child) in by_type:
                inside = path and path + "."
                yield path, child, by_type[type(child)]


Shardable = tuple[str, nn.Module, Any, Mapping[str, torch.Tensor]]  # a path, its module and sharder, and the weights


def find_shardable_tables(module: nn.Module, sharders: Sequence[Any]) -> list[Shardable]:
    shardable = []
    for path, child, sharder in iter_sharded_modules(module, sharders):
        if isinstance(child, nn.Embedding | nn.EmbeddingBag):
            kind = type(child).__name__
            raise InvalidInputError(
                f"The module {path!r} is a lone nn.{kind}, which cannot be planned. Put its table in an "
                f"{kind}Collection, or leave out {type(sharder).__name__} to keep it whole on every rank."
            )
        if isinstance(child, ManagedCollisionCollection):
            raise InvalidInputError(
                f"The module {path!r} is a ManagedCollisionCollection without embedding tables, which cannot be "
                "planned. Wrap it in a ManagedCollisionEmbeddingBagCollection or ManagedCollisionEmbeddingCollection, "
                f"or leave out {type(sharder).__name__} to keep it unsharded on every rank."
            )
        shardable.append((path, child, sharder, sharder.shardable_parameters(child)))
    return shardable


def read_model(
    shardable: Sequence[Shardable],
    device: str,
    constraints: Mapping[TableKey, ParameterConstraints] | None = None,
    ranks: Mapping[str, Sequence[int]] | None = None,
    plan: ShardingPlan | None = None,
) -> list[TableSource]:
    """With `plan`, TBE settings come from it in place of the constraints."""
    constraints = constraints or {}
    ranks = ranks or {}
    unconstrained = ParameterConstraints()
    names = {name: None for *_, weights in shardable for name in weights}
    for name in ranks:
        require_known("In pin, table", name, names)

    sources: list[TableSource] = []
    for path, collection, sharder, weights in shardable:
        elsewhere = [
            name for name in weights if constraints.get((path, name), unconstrained).device_group not in (None, device)
        ]
        if elsewhere and len(elsewhere) < len(weights):
            raise InvalidInputError(
                f"The device_group of {format_truncated_list(elsewhere)} is not {device!r}, "
                f"but TorchRec shards all of {path!r} on "
                "one device. Move these tables to a collection of their own."
            )
        reader = _CollectionReader(path, collection, sharder, device)
        for name, weight in weights.items() if not elsewhere else ():
            constraint = constraints.get((path, name), unconstrained)
            overrides = plan.plan.get(path, {}).get(name, constraint) if plan else constraint
            try:
                sources.append(reader.read(name, weight, constraint, overrides, ranks.get(name)))
            except InvalidInputError as error:
                named = str(error).startswith("Table ")
                raise InvalidInputError(str(error) if named else f"Table {name!r}: {error}") from None
    return sources


class _CollectionReader:
    def __init__(self, path: str, module: nn.Module, sharder: Any, device: str) -> None:
        self._path = path
        self._module = module
        self._sharder = sharder
        self._device = device
        self._remappers = find_remappers(module)
        self._owners = dict(_iter_owners(module, path, None))
        self._fused_params = get_sharder_params(module, sharder)
        types = [name for name in SCHEMES if name in sharder.sharding_types(device)]
        self._options = tuple((name, kernel) for name in types for kernel in sharder.compute_kernels(name, device))
        self._capabilities = getattr(sharder, "abilities", TORCHREC_CAPABILITIES)

    def read(
        self,
        name: str,
        weight: torch.Tensor,
        constraint: ParameterConstraints,
        overrides: Any,
        ranks: Sequence[int] | None,
    ) -> TableSource:
        if name not in self._owners:
            raise InvalidInputError(f"{type(self._module).__name__} has no embedding config for it")
        owner = self._owners[name]
        sharder = self._sharder
        config = owner.config
        pooled = isinstance(owner.collection, EmbeddingBagCollectionInterface)
        params = merge_fused_params(self._fused_params, weight, overrides)
        # Fused and quantised collections give plain tensors, which never have a gradient.
        frozen = isinstance(weight, nn.Parameter) and weight.is_floating_point() and not weight.requires_grad
        if frozen and self._capabilities.keeps_tables_frozen:
            params = remove_optimizer_params(params)
        virtual = constraint.use_virtual_table or config.use_virtual_table
        zch = None
        buckets = config.total_num_buckets if virtual else None
        if name in self._remappers:
            remapper = self._remappers[name]
            runtime = sharder.zch_runtime(remapper) if hasattr(sharder, "zch_runtime") else ZchRuntime()
            zch, buckets = describe_remapper(remapper, runtime)
        limits = _read_constraints(constraint, ranks, virtual and not is_quantised(owner.collection), self._options)
        stats = constraint.cache_params.stats if constraint.cache_params else None
        pinned = limits.load_factor or params.get("cache_load_factor")
        profiled = hasattr(stats, "adapt_to_table")  # by profile_traffic
        inference = is_quantised(owner.collection)
        dtype = config.data_type.name.lower()
        excluded = list_excluded_types(self._module, sharder, self._device, dtype)
        if inference:
            settings = read_inference_settings(owner.collection, params)
        else:
            fp32_bags = pooled and dtype == "fp32"
            settings = read_settings(params, name, sharder, weight, self._device, fp32_bags)
        table = Table(
            name=name,
            rows=weight.shape[0],
            dim=config.embedding_dim if inference else weight.shape[1],  # A quantised weight holds bytes.
            features=_read_features(config.feature_names or [name], constraint),
            collection=self._path,
            dtype=dtype,
            pooling_mode=config.pooling.name.lower() if pooled else "none",
            weighted=constraint.is_weighted or (pooled and owner.collection.is_weighted()),
            feature_processed=isinstance(self._module, FeatureProcessedEmbeddingBagCollection),
            embedding_tower=owner.embedding_tower,
            buckets=buckets,
            settings=settings,
            zch=zch,
            miss_curve=sample_miss_curve(stats, pinned) if stats and not profiled else None,
            support=SharderSupport(self._options, self._capabilities).exclude_types(excluded),
            constraints=limits,
            frozen=frozen,
            inference=inference,
            deduplicated=not (pooled or inference) and uses_index_dedup(sharder),
        )
        if stats and profiled:
            table = replace(table, miss_curve=stats.adapt_to_table(table).miss_curve(pinned))
        return TableSource(table, self._module, sharder, weight, constraint, params, config.feature_names)


def _iter_owners(module: nn.Module, path: str, embedding_tower: str | None) -> Iterator[tuple[str, _Owner]]:
    if isinstance(module, EmbeddingBagCollectionInterface | EmbeddingCollectionInterface):
        pooled = isinstance(module, EmbeddingBagCollectionInterface)
        for config in module.embedding_bag_configs() if pooled else module.embedding_configs():
            yield config.name, _Owner(config, module, embedding_tower)
        return
    for name, child in module.named_children():
        yield from _iter_owners(
            child, f"{path}.{name}", path if isinstance(module, EmbeddingTower) else embedding_tower
        )


def _read_constraints(
    constraint: ParameterConstraints, ranks: Sequence[int] | None, virtual: bool, options: tuple[tuple[str, str], ...]
) -> Constraints:
    def read_names(field: str) -> tuple[str, ...] | None:
        values = getattr(constraint, field)
        if isinstance(values, str):
            raise InvalidInputError(f"{field} must be a list, such as [{values!r}]")
        return tuple(getattr(value, "value", value) for value in values) if values else None

    types = read_names("sharding_types")
    kernels = read_names("compute_kernels")
    for name in types or ():
        get_scheme(name)
    for kernel in kernels or ():
        require_known("compute kernel", kernel, _KERNELS)
    if virtual and not kernels:  # Its height is a key space, which no built-in kernel could allocate.
        kernels = (
            tuple(sorted({k for _, k in options if not (get_kernel(k).modelled or get_kernel(k).needs_ssd)})) or None
        )
    factor = constraint.cache_params.load_factor if constraint.cache_params else None
    pinned = None if ranks is None else tuple(ranks) if isinstance(ranks, Sequence) else (ranks,)
    return Constraints(types, kernels, constraint.min_partition, factor, pinned)


def _read_features(names: Sequence[str], constraint: ParameterConstraints) -> tuple[Feature, ...]:
    if constraint.feature_names and sorted(constraint.feature_names) != sorted(names):
        raise InvalidInputError(
            f"its constraint has feature_names {constraint.feature_names}, but its features are {names}"
        )
    columns = []
    for field, default in (("pooling_factors", 1.0), ("num_poolings", 1.0), ("batch_sizes", None)):
        values = getattr(constraint, field)
        if values is None:
            values = [default] * len(names)
        elif field == "pooling_factors" and isinstance(values, list | tuple) and len(values) == 1:
            values = values * len(names)
        if not hasattr(values, "__len__") or len(values) != len(names):
            raise InvalidInputError(
                f"{field} is {values!r}, but needs one value for each of its features {list(names)}"
            )
        columns.append(values)
    return tuple(map(Feature, *columns))


def has_default_pooling(constraint: ParameterConstraints) -> bool:
    """A factor of 1 is TorchRec's default, unless a traffic profile measured it."""
    stats = constraint.cache_params and constraint.cache_params.stats
    return list(constraint.pooling_factors or [1.0]) == [1.0] and not hasattr(stats, "at_batch_size")


def scale_to_batch_size(constraint: ParameterConstraints, global_batch_size: int) -> ParameterConstraints:
    """Statistics from `profile_traffic` follow the planned batch size; others are taken as they are."""
    cache = constraint and constraint.cache_params
    if not (cache and hasattr(cache.stats, "at_batch_size")):
        return constraint
    return replace(constraint, cache_params=replace(cache, stats=cache.stats.at_batch_size(global_batch_size)))


def sample_miss_curve(stats: CacheStatistics, pinned_factor: float | None = None) -> MissCurve:
    """At every factor that a plan could use, so that nothing is interpolated."""
    pinned = [pinned_factor] if isinstance(pinned_factor, int | float) and 0 < pinned_factor <= 1 else []
    factors = tuple(sorted({*LOAD_FACTORS.tolist(), *pinned}))
    return MissCurve(factors, tuple(float(stats.expected_miss_rate(f)) for f in factors), float(stats.expected_lookups))
