"""Live metrics of a sharded model's ZCH tables and UVM caches, as plain numbers for any logger."""

from collections import Counter
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_common import CacheAlgorithm, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import UVMCacheStatsIndex
from torch import nn

from ..kernels.cache.tbe import AdaptiveCacheTbe
from ..kernels.collectives import all_gather_objects
from ..kernels.private import create_cache_counters, wrap_cache_fill
from .walk import fused_tbes, named_modules
from .zch.tables import ShardedZchTables

if TYPE_CHECKING:
    from ..planner.report import Report

GAUGES = ("slots", "occupied")  # Every other count is reported as its increase since the last `read`.
CACHE_COUNTERS = {
    "cache_bypasses": UVMCacheStatsIndex.num_conflict_misses,
    "cache_rows": UVMCacheStatsIndex.num_unique_indices,
    "cache_misses": UVMCacheStatsIndex.num_unique_misses,
}


def _enable_cache_counters(tbe: Any) -> None:
    """Set `gather_uvm_cache_stats` only while FBGEMM fills the cache, which is where it counts.

    A lookup with that flag reads only the cache if the latest conflict count is 0. That count may be the next batch's,
    or unset, and a row that is not cached would then be read out of the cache's bounds.
    """
    if len(tbe.uvm_cache_stats) == tbe.uvm_cache_stats_size:  # The counters exist.
        return

    def call_with_counters(function: Any, *args: Any, **kwargs: Any) -> Any:
        tbe.gather_uvm_cache_stats = True
        try:
            return function(*args, **kwargs)
        finally:
            tbe.gather_uvm_cache_stats = False

    call_with_counters(create_cache_counters, tbe)
    wrap_cache_fill(tbe, lambda fill: partial(call_with_counters, fill))
    _synchronize_device(tbe)  # Prefetches have a stream of their own, which must find the counters ready.


def _synchronize_device(tbe: Any) -> None:
    torch.get_device_module(tbe.current_device).synchronize(tbe.current_device)


class LiveStatistics:
    """Reads a model's counters. Training never waits for them: only `read` does.

    With a `group`, `read` is a collective and covers whole tables; without, it covers this rank's shards.
    Given the planner's `report`, each cached table's predicted hit rate is reported next to its cache's counters.
    """

    def __init__(
        self, model: nn.Module, report: "Report | None" = None, group: dist.ProcessGroup | None = None
    ) -> None:
        self._group = group
        self._predicted_hit_rates = (
            {row["name"]: row["hit_rate"] for row in report.as_dict()["cached_tables"]} if report else {}
        )
        modules = named_modules(getattr(model, "module", model))
        self._zch_tables = [(path, module) for path, module in modules if isinstance(module, ShardedZchTables)]
        self._caches = [tbe for tbe in fused_tbes(model) if tbe.lxu_cache_weights.numel()]
        for tbe in self._caches:
            _enable_cache_counters(tbe)
        self._adaptive_caches = [tbe for tbe in fused_tbes(model) if isinstance(tbe, AdaptiveCacheTbe)]
        self._previous_counts: dict[tuple[str, str], int] = {}

    def read(self) -> dict[str, float]:
        """Return `{"<table>/<metric>": value}`, over the steps since the last call."""
        totals, previous = self._collect_counts(), self._previous_counts
        increases = {key: count - (0 if key[1] in GAUGES else previous.get(key, 0)) for key, count in totals.items()}
        self._previous_counts = totals
        rank_counts = [increases] if self._group is None else all_gather_objects(increases, self._group)
        tables: dict[str, Counter[str]] = {}
        for counts in rank_counts:
            for (table, name), count in counts.items():
                tables.setdefault(table, Counter())[name] += count
        return {
            f"{table}/{name}": value
            for table, counts in sorted(tables.items())
            for name, value in self._compute_metrics(table, counts).items()
        }

    def _collect_counts(self) -> dict[tuple[str, str], int]:
        counts: Counter[tuple[str, str]] = Counter()
        name_counts = Counter(name for _, tables in self._zch_tables for name in tables.shards)
        for path, tables in self._zch_tables:
            for name, statistics in tables.remapper.get_statistics().items():
                table = name if name_counts[name] == 1 else f"{path.rpartition('.')[0]}.{name}"
                counts.update({(table, key): count for key, count in statistics.items()})
        for tbe in self._caches:
            _synchronize_device(tbe)
            counters = tbe.uvm_cache_stats.tolist()
            specs = zip(tbe.table_names, cycle(tbe.embedding_specs))  # Stacked tables share one spec.
            for table in {
                table for table, (_, _, location, _) in specs if location == EmbeddingLocation.MANAGED_CACHING
            }:
                # FBGEMM's LFU cache does not count rows or misses.
                for name in CACHE_COUNTERS if tbe.cache_algorithm == CacheAlgorithm.LRU else ["cache_bypasses"]:
                    counts[table, name] += counters[CACHE_COUNTERS[name]]
        for tbe in self._adaptive_caches:
            for table, table_counts in zip(tbe.table_names, tbe.get_cache_counts(), strict=True):
                counts.update({(table, f"cache_{name}"): count for name, count in table_counts._asdict().items()})
        return counts

    def _compute_metrics(self, table: str, counts: Counter[str]) -> dict[str, float]:
        metrics: dict[str, float] = dict(counts)
        if counts["slots"]:
            metrics["occupancy"] = counts["occupied"] / counts["slots"]
        if counts["lookups"]:
            metrics["hit_rate"] = 1 - counts["misses"] / counts["lookups"]
        if counts["cache_rows"]:
            metrics["cache_hit_rate"] = 1 - counts["cache_misses"] / counts["cache_rows"]
        if "cache_bypasses" in counts and table in self._predicted_hit_rates:
            metrics["predicted_cache_hit_rate"] = self._predicted_hit_rates[table]
        return metrics
