"""Profiles a live model's batches."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, JaggedTensor
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.types import CacheParams, CacheStatistics
from torchrec.modules.mc_modules import ManagedCollisionModule

from ..files.profiles import load_profile, save_profile
from ..inputs.zch import ZchRuntime
from ..planning.core import Plan
from ..traffic.errors import TrafficError
from ..traffic.profile import CacheCurve, TrafficProfile
from ..traffic.profiler import TrafficProfiler
from ..traffic.replay import replay_traffic
from ..traffic.summary import list_profile_notes, summarize_profile
from ..traffic.tables import ProfiledTable, list_feature_names
from .batches import read_batches
from .private import describe_remapper, find_remappers


class TrafficStatistics(CacheCurve, CacheStatistics):
    """A measured curve as TorchRec's `CacheStatistics`."""


class TrafficConstraints(dict[str, ParameterConstraints]):
    """Each table's constraints. `print` shows the profile behind them, and `save` stores it."""

    profile: TrafficProfile
    global_batch_size: int | None

    def __str__(self) -> str:
        return summarize_profile(self.profile, self.global_batch_size)

    def save(self, path: str | Path) -> None:
        save_profile(self.profile, path)


def _create_constraints(profile: TrafficProfile, global_batch_size: int | None) -> TrafficConstraints:
    constraints = TrafficConstraints()
    constraints.profile = profile
    constraints.global_batch_size = global_batch_size
    for name, table in profile.tables.items():
        constraints[name] = ParameterConstraints(
            pooling_factors=list(table.pooling_factors.values()),
            cache_params=CacheParams(stats=TrafficStatistics(table, global_batch_size or table.batch_size)),
        )
    return constraints


def _check_batch_size(global_batch_size: int | None) -> None:
    if global_batch_size is not None and not global_batch_size >= 1:
        raise TrafficError(f"global_batch_size must be at least 1, not {global_batch_size}.")


def _create_preprocessor(zch: ManagedCollisionModule) -> Callable[[np.ndarray], np.ndarray]:
    def preprocess(ids: np.ndarray) -> np.ndarray:
        bag = JaggedTensor(torch.from_numpy(ids.copy()), lengths=torch.tensor([len(ids)]))
        return zch.preprocess({"ids": bag})["ids"].values().numpy()

    return preprocess


def list_profiled_tables(module: nn.Module) -> list[ProfiledTable]:
    tables: dict[str, ProfiledTable] = {}
    managed: dict[str, ManagedCollisionModule] = {}
    configs = []
    for part in module.modules():
        managed.update(find_remappers(part))
        if isinstance(part, EmbeddingBagCollection):
            configs += part.embedding_bag_configs()
        elif isinstance(part, EmbeddingCollection):
            configs += part.embedding_configs()
    for config in configs:
        features = tuple(config.feature_names or [config.name])
        table = ProfiledTable(config.name, config.num_embeddings, features)
        if config.name in managed:
            zch, _ = describe_remapper(managed[config.name], ZchRuntime())
            table = table.with_zch(zch.policy, zch.eviction_interval)
            table = replace(table, preprocess=_create_preprocessor(managed[config.name]))
        table = tables.setdefault(config.name, table)
        if (table.rows, table.features) != (config.num_embeddings, features):
            raise TrafficError(f"Two different tables are named {config.name!r}, and constraints need unique names.")
    if not tables:
        raise TrafficError(f"{type(module).__name__} has no embedding collection. Pass the model before it is sharded.")
    return list(tables.values())


def profile_traffic(
    module: nn.Module, batches: Iterable[object], *, global_batch_size: int | None = None
) -> TrafficConstraints:
    """Measure each table's pooling factors and miss-ratio curve, as constraints for either planner.

    `batches` yields, in the order of training, `KeyedJaggedTensor`s; dicts, tuples or dataclasses of them; or objects
    with `sparse_features`. The module is not run or changed. Shardwright's planner scales the curves to its own batch
    size. For TorchRec's, pass `global_batch_size` (batch size times world size) unless the batches have that size.
    """
    _check_batch_size(global_batch_size)
    tables = list_profiled_tables(module)
    profiler = TrafficProfiler(tables)
    for features, samples in read_batches(batches, list_feature_names(tables), "Profiling traffic"):
        profiler.add(features, samples)
    profile = profiler.finish()
    curves = {name: CacheCurve(table, global_batch_size or table.batch_size) for name, table in profile.tables.items()}
    for note in list_profile_notes(profile, curves):
        warnings.warn(note, stacklevel=2)
    return _create_constraints(profile, global_batch_size)


def replay_batches(plan: Plan, module: nn.Module, batches: Iterable[object]) -> Plan:
    tables = list_profiled_tables(module)
    return replay_traffic(plan, tables, read_batches(batches, list_feature_names(tables), "Simulating the caches"))


def load_traffic(path: str | Path, *, global_batch_size: int | None = None) -> TrafficConstraints:
    """The constraints in a file from `shardwright profile` or `profile_traffic(...).save`."""
    _check_batch_size(global_batch_size)
    profile = load_profile(TrafficProfile, path)
    if not profile.tables:
        raise TrafficError(f"{path}: it has no tables.")
    return _create_constraints(profile, global_batch_size)
