"""Turns a stream of batches into a traffic profile."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from .errors import TrafficError, format_quoted_names
from .profile import FeatureTraffic, LfuTraffic, TableTraffic, TrafficProfile
from .reuse import ReuseMeter, compute_level_capacity
from .tables import FeatureIds, ProfiledTable, select_present_tables
from .working_set import WorkingSet, extrapolate_curve


def _round_significant(values: np.ndarray) -> tuple[float, ...]:
    """Round to four significant digits, to keep the file small."""
    scale = 10 ** (3 - np.floor(np.log10(values.clip(1e-12))))
    return tuple((np.round(values * scale) / scale).tolist())


def create_profile(measured: dict[str, TableTraffic], tables: Sequence[ProfiledTable]) -> TrafficProfile:
    """If the log is sorted by one column, mark every table as sorted."""
    if any(table.is_sort_key for table in measured.values()):
        measured = {name: table.model_copy(update={"sorted_log": True}) for name, table in measured.items()}
    return TrafficProfile(tables=measured, absent=tuple(table.name for table in tables if table.name not in measured))


class _TableProfiler:
    def __init__(self, table: ProfiledTable, memory: int) -> None:
        self.table = table
        self.meter = ReuseMeter(table.id_range, memory)
        self.counts: dict[str, Counter[str]] = {feature: Counter() for feature in table.features}

    def add(self, features: Mapping[str, FeatureIds], batch_starts: np.ndarray, samples: int) -> None:
        all_ids = []
        sample_indices = []
        lengths = np.zeros(len(batch_starts), np.int64)
        for name in self.table.features:
            bags = features[name]
            ids, outside = self.table.map_ids(bags)
            empty = len(bags.lengths) - int(np.count_nonzero(bags.lengths))
            self.counts[name].update(ids=len(ids), empty=empty, missing=bags.missing, out_of_range=outside)
            lengths += np.add.reduceat(bags.lengths, batch_starts, dtype=np.int64) if len(lengths) > 1 else len(ids)
            all_ids.append(ids)
            if len(self.table.features) > 1:
                # A feature may have fewer bags than the batch has samples.
                bag_count = len(bags.lengths)
                sample_indices.append(np.repeat(np.arange(bag_count) * samples // max(bag_count, 1), bags.lengths))
        # Interleave the features by sample, so that any window of the stream represents a batch.
        ids = (
            np.concatenate(all_ids)[np.argsort(np.concatenate(sample_indices), kind="stable")]
            if sample_indices
            else all_ids[0]
        )
        self.meter.add(ids, lengths)

    def finish(self, batches: Counter[int]) -> TableTraffic:
        measured_rows, measured_misses, parts, part_noise = self.meter.finish()
        sizes, misses = extrapolate_curve(measured_rows, measured_misses, self.table.id_range)
        samples = sum(size * count for size, count in batches.items())
        # Short batches count towards the distinct ids of a full one, in proportion to their working sets.
        per_sample = sum(counts["ids"] for counts in self.counts.values()) / samples
        working_set = WorkingSet.from_curve(sizes, misses)
        expected = working_set(np.array(list(batches)) * per_sample) @ list(batches.values())
        runs, repeats = self.meter.popularity.compute_early_repeats()
        return TableTraffic(
            rows=self.table.rows,
            zch_admission=self.table.zch_admission,
            features={name: FeatureTraffic(**counts) for name, counts in self.counts.items()},
            samples=samples,
            batch_size=max(batches),
            distinct_per_batch=self.meter.distinct * working_set(max(batches) * per_sample) / (expected or math.inf),
            ids_seen=min(int(measured_rows[-1]), self.table.id_range),
            cache_rows=tuple(np.round(sizes, 3).tolist()),
            miss_per_lookup=tuple(np.round(misses, 10).tolist()),
            parts=tuple(_round_significant(part[measured_rows < self.table.id_range]) for part in parts),
            part_noise=_round_significant(part_noise[measured_rows < self.table.id_range]),
            lfu=self._build_lfu_traffic(working_set, samples),
            eviction_interval=self.table.eviction_interval,
            early_repeats=tuple(zip(runs.tolist(), repeats.clip(0, 1).round(4).tolist())),
        )

    def _build_lfu_traffic(self, working_set: WorkingSet, samples: int) -> LfuTraffic | None:
        if not (measured := self.meter.popularity.compute_lfu_curve(working_set)):
            return None
        sizes, counts, batches, misses = measured
        lru = [np.interp(sizes, *working_set.compute_batch_curve(lookups)) for lookups in batches]
        return LfuTraffic(
            cache_rows=sizes.round().tolist(),
            least_per_sample=_round_significant(counts / samples),
            batch_lookups=batches.tolist(),
            misses_over_lru=(misses.clip(0, 1) - lru).round(3).tolist(),
        )


class TrafficProfiler:
    """Call `add` with the batches in training order, then `finish`."""

    def __init__(self, tables: Sequence[ProfiledTable], source: str = "the batches") -> None:
        self._tables = tables
        self._source = source
        self._profilers: list[_TableProfiler] = []
        self._batches: Counter[int] = Counter()

    def add(self, features: Mapping[str, FeatureIds], samples: int, batch_size: int | None = None) -> None:
        """Add one batch or, with `batch_size`, a chunk of samples to split into batches."""
        if not samples:
            return
        if not self._profilers:
            present_tables = select_present_tables(self._tables, features, self._source)
            memory = compute_level_capacity([table.id_range for table in present_tables])
            self._profilers = [_TableProfiler(table, memory) for table in present_tables]
        starts = np.arange(0, samples, batch_size or samples)
        for profiler in self._profilers:
            if missing_features := [feature for feature in profiler.table.features if feature not in features]:
                raise TrafficError(
                    f"Batch {self._batches.total() + 1} lacks {format_quoted_names(missing_features)}, "
                    "which the first had."
                )
            profiler.add(features, starts, samples)
        self._batches.update(np.diff(starts, append=samples).tolist())

    def finish(self) -> TrafficProfile:
        if not self._profilers:
            raise TrafficError(f"There are no samples in {self._source}.")
        tables = {profiler.table.name: profiler.finish(self._batches) for profiler in self._profilers}
        return create_profile(tables, self._tables)
