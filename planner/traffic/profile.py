"""The traffic profile's file schema, and the cache statistics derived from it at a given batch size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    model_validator,
)

from ..costs.skew import MIN_MISS_RATE
from ..inputs.cluster import MAX_RANKS
from ..inputs.hardware import CACHE_WAYS
from ..inputs.tables import MAX_IDS, MissCurve, Table
from ..schemes.compute_kernels import LOAD_FACTORS
from .errors import TrafficError
from .ranges import (
    MAX_UNEXPLAINED_WIDTH,
    MODEL_ERROR,
    MissRange,
    MissRateSamples,
    compute_tail_bounds,
    list_cache_sizes,
)
from .tables import get_zch_admission_rate
from .working_set import MIN_IDS_TO_FIT, WorkingSet, apply_set_associativity

UnitInterval = Annotated[float, Field(ge=0, le=1)]
NonNegativeCount = Annotated[int, Field(ge=0, le=2**62)]
PositiveCount = Annotated[int, Field(ge=1, le=2**62)]

NEGLIGIBLE_MISS_RATE = 0.02  # below this, extrapolation error does not affect a plan
ZCH_TOLERANCE = 0.01  # the hit rate that a suggested size may lose
ZCH_HEADROOM = 1.1  # ids never spread quite evenly over the shards
# As MODEL_ERROR, for an LFU cache, and for a ZCH table whose new ids wait for a slot.
LFU_ERROR = ZCH_ERROR = 0.04
DRIFTS = "the traffic drifts"
SORTED = "the log is sorted"


class _ProfileModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class FeatureTraffic(_ProfileModel):
    ids: NonNegativeCount = 0
    empty: NonNegativeCount = 0  # samples with no id, missing ones included
    missing: NonNegativeCount = 0  # null cells and null list items
    out_of_range: NonNegativeCount = 0


class LfuTraffic(_ProfileModel):
    """An LFU cache at the end of the sample, by the rows that it holds."""

    cache_rows: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]
    least_per_sample: tuple[PositiveFloat, ...]  # lookups of the coldest row that it holds
    batch_lookups: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]
    misses_over_lru: tuple[tuple[float, ...], ...]  # the difference in miss rate, for each of `batch_lookups`

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        lengths = {len(values) for values in (self.cache_rows, self.least_per_sample, *self.misses_over_lru)}
        if len(lengths) > 1 or len(self.misses_over_lru) != len(self.batch_lookups):
            raise ValueError("it needs a value for each of cache_rows, and a list for each of batch_lookups")
        if any(a >= b for values in (self.cache_rows, self.batch_lookups) for a, b in pairwise(values)):
            raise ValueError("cache_rows and batch_lookups must increase")
        return self

    def interpolate_difference(self, rows: np.ndarray, batch_lookups: float) -> np.ndarray:
        """It falls to zero beyond the sample's ids, where both policies miss only new ones."""
        batches = np.log(self.batch_lookups)
        sizes = np.log([1, *self.cache_rows, 1.5 * self.cache_rows[-1]])
        differences = [np.interp(np.log(batch_lookups), batches, values) for values in zip(*self.misses_over_lru)]
        return np.interp(np.log(np.maximum(rows, 1)), sizes, [0, *differences, 0])


class TableTraffic(_ProfileModel):
    """One table's measurements. A ZCH table's describe its raw ids, so they hold for any `zch_size`."""

    rows: PositiveCount
    zch_admission: UnitInterval | None = None  # the share of new ids that get a slot before their first lookup
    features: Annotated[dict[str, FeatureTraffic], Field(min_length=1)]
    samples: PositiveCount
    batch_size: PositiveCount
    distinct_per_batch: NonNegativeFloat
    ids_seen: NonNegativeCount  # the curve is measured up to a cache of this many rows, and extrapolated beyond
    cache_rows: tuple[NonNegativeFloat, ...]
    miss_per_lookup: tuple[UnitInterval, ...]
    # The same for each quarter of the sample, as far as it was measured. A profile of version 1 has none.
    parts: tuple[tuple[UnitInterval, ...], ...] = ()
    part_noise: tuple[UnitInterval, ...] = ()  # the standard error of a quarter's miss rates without drift
    sorted_log: bool = False
    lfu: LfuTraffic | None = None  # None if the sample has too few ids
    eviction_interval: PositiveCount = 1
    # Lookups in a run, and the share of them that repeat an id within the run in which it first came.
    early_repeats: tuple[tuple[PositiveFloat, UnitInterval], ...] = ()

    @model_validator(mode="after")
    def _check_curve(self) -> Self:
        sizes = self.cache_rows
        if len(sizes) < 2 or len(sizes) != len(self.miss_per_lookup) or sizes[0] or np.diff(sizes).min() <= 0:
            raise ValueError("cache_rows must increase from 0 and have one miss_per_lookup each")
        if not all(0 < len(part) < len(sizes) for part in self.parts) or len(self.part_noise) >= len(sizes):
            raise ValueError("part_noise and each of parts must be shorter than cache_rows, and no part empty")
        return self

    @property
    def is_sort_key(self) -> bool:
        """Whether each id occurs in one contiguous run, so that no cache hits more often than a single-row one."""
        single_row_rate, large_cache_rate = np.interp([1, self.ids_seen / 2], self.cache_rows, self.miss_per_lookup)
        return bool(
            self.ids_seen >= MIN_IDS_TO_FIT and single_row_rate < 0.8 and large_cache_rate > 0.9 * single_row_rate
        )

    def sample_miss_rates(
        self, sizes: np.ndarray, convert_curve: Callable[[np.ndarray], np.ndarray], lookups_per_sample: float
    ) -> MissRateSamples:
        """`convert_curve` maps a curve like `miss_per_lookup` to miss rates at `sizes`."""
        curve = np.array(self.miss_per_lookup)

        def convert_measured(measured: Sequence[float] | np.ndarray) -> np.ndarray:
            """Beyond its measured sizes, a curve continues in proportion to the overall one."""
            count = len(measured)
            return convert_curve(
                np.append(measured, measured[-1] * curve[count:] / max(curve[count - 1], MIN_MISS_RATE))
            )

        overall = convert_curve(curve)
        noise = np.zeros_like(overall)
        if self.part_noise:
            noise = np.abs(convert_measured(np.minimum(curve[: len(self.part_noise)] + self.part_noise, 1)) - overall)
        measured_count = int(np.searchsorted(self.cache_rows[:-1], self.ids_seen, "right"))
        tails = compute_tail_bounds(np.array(self.cache_rows), curve, measured_count)
        return MissRateSamples(
            sizes,
            overall,
            np.array([convert_measured(part) for part in self.parts]),
            np.array([convert_curve(tail) for tail in tails]),
            noise,
            lookups_per_sample * self.samples / max(len(self.parts), 1),
            self.sorted_log,
        )

    @property
    def pooling_factors(self) -> dict[str, float]:
        return {name: feature.ids / self.samples for name, feature in self.features.items()}

    def build_working_set(self) -> WorkingSet:
        return WorkingSet.from_curve(np.array(self.cache_rows), np.array(self.miss_per_lookup))

    def get_max_zch_hit_rate(self, zch_size: int) -> float:
        """The share of lookups that find a slot if new ids need not wait. One is kept for the ids that have none."""
        return 1 - float(np.interp(zch_size - 1, self.cache_rows, self.miss_per_lookup))

    def suggest_zch_size(self) -> int:
        """The size whose hit rate is within `ZCH_TOLERANCE` of the highest that the sample measures."""
        target = 1 - self.get_max_zch_hit_rate(self.ids_seen + 1) + ZCH_TOLERANCE
        slots = 2 + ZCH_HEADROOM * np.interp(-target, np.negative(self.miss_per_lookup), self.cache_rows)
        step = 10 ** max(0, int(math.log10(slots)) - 1)
        return math.ceil(slots / step) * step


@dataclass(frozen=True)
class CacheCurve:
    """A table's cache behaviour at one global batch size. It has the members of TorchRec's `CacheStatistics`."""

    traffic: TableTraffic
    global_batch_size: int
    algorithm: str = "lru"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.expected_lookups:,.0f} distinct ids in {self.global_batch_size:,} samples)"

    def __hash__(self) -> int:
        return hash((self.traffic.miss_per_lookup, self.global_batch_size, self.algorithm))

    def __reduce__(self) -> tuple[type, tuple[TableTraffic, int, str]]:
        return type(self), (self.traffic, self.global_batch_size, self.algorithm)  # without the cached arrays

    def __deepcopy__(self, memo: object) -> Self:
        return self  # TorchRec's planner copies constraints for every proposal.

    def at_batch_size(self, global_batch_size: int) -> Self:
        return replace(self, global_batch_size=global_batch_size)

    def adapt_to_table(self, table: Table) -> Self:
        """A ZCH table may have changed its size or policy since it was profiled; any other must be as it was."""
        curve = replace(self, algorithm=table.settings.cache_algorithm)
        if table.zch and self.traffic.zch_admission is not None:
            admission = get_zch_admission_rate(table.zch.policy, table.zch.eviction_interval)
            resized = self.traffic.model_copy(update={"rows": table.rows, "zch_admission": admission})
            return replace(curve, traffic=resized)
        if table.zch or self.traffic.zch_admission is not None or table.rows != self.traffic.rows:
            was = f"{self.traffic.rows:,} rows{' behind ZCH' if self.traffic.zch_admission is not None else ''}"
            now = f"{table.rows:,} rows{' behind ZCH' if table.zch else ''}"
            raise TrafficError(f"Table {table.name!r} was profiled with {was}, but now has {now}. Profile it again.")
        return curve

    def _build_row_working_set(self, miss_per_lookup: Sequence[float] | np.ndarray) -> WorkingSet:
        traffic = self.traffic
        ids = WorkingSet.from_curve(np.array(traffic.cache_rows), np.array(miss_per_lookup))
        return ids if traffic.zch_admission is None else ids.with_zch(traffic.rows, traffic.zch_admission)

    @property
    def _ids_per_sample(self) -> float:
        return sum(self.traffic.pooling_factors.values())

    @cached_property
    def expected_lookups(self) -> float:
        """Distinct rows in a global batch."""
        rows = self._build_row_working_set(self.traffic.miss_per_lookup)
        return min(self._estimate_distinct_ids(rows, np.array([self.global_batch_size]))[0], self.traffic.rows)

    def _estimate_distinct_ids(self, working_set: WorkingSet, samples: np.ndarray) -> list[float]:
        if not self._ids_per_sample:
            return [0.0] * len(samples)
        # Scale the measured distinct count by the working set's growth.
        traffic = self.traffic
        lookups = samples * self._ids_per_sample
        counted = traffic.distinct_per_batch / traffic.build_working_set()(traffic.batch_size * self._ids_per_sample)
        return np.minimum(counted * working_set(lookups), lookups).tolist()

    @property
    def _lfu(self) -> LfuTraffic | None:
        return self.traffic.lfu if self.algorithm == "lfu" else None

    @property
    def _batch_lookups(self) -> float:
        return self.global_batch_size * max(self._ids_per_sample, 1e-9)

    @cached_property
    def _samples(self) -> MissRateSamples:
        """The miss rates of an LRU cache."""
        traffic = self.traffic
        sizes = list_cache_sizes(self.traffic.rows)

        def convert_to_batch_rates(curve: np.ndarray) -> np.ndarray:
            return apply_set_associativity(
                sizes, *self._build_row_working_set(curve).compute_batch_curve(self._batch_lookups)
            )

        # A batch's repeats of an id count once.
        return traffic.sample_miss_rates(sizes, convert_to_batch_rates, self.expected_lookups / self.global_batch_size)

    @cached_property
    def _lfu_shift(self) -> np.ndarray | float:
        sizes = self._samples.sizes
        return (
            apply_set_associativity(sizes, sizes, self._lfu.interpolate_difference(sizes, self._batch_lookups))
            if self._lfu
            else 0
        )

    @cached_property
    def _range(self) -> MissRange:
        return self._samples.estimate_range(self._lfu_shift, LFU_ERROR if self._lfu else MODEL_ERROR)

    @cached_property
    def _expected_rates(self) -> np.ndarray:
        return self._samples.estimate_expected_rates(self._lfu_shift)

    def _interpolate_rates(self, load_factors: Sequence[float] | np.ndarray, rates: np.ndarray) -> np.ndarray:
        factors = np.asarray(load_factors, float)
        return np.interp(factors * self.traffic.rows, self._samples.sizes, rates) * (factors < 1)

    def get_miss_range(self, load_factors: Sequence[float] | np.ndarray) -> MissRange:
        """The steady-state fraction of a batch's distinct rows that miss a cache of each size."""
        return MissRange(*(self._interpolate_rates(load_factors, rates) for rates in self._range))

    @cached_property
    def range_cause(self) -> str:
        """Why the range is wide at some size, if it is."""
        sizes = self._samples.sizes
        wide = (
            (self._range.upper - self._range.lower > MAX_UNEXPLAINED_WIDTH)
            & (sizes >= CACHE_WAYS)
            & (sizes < self.traffic.rows)
        )
        if not wide.any():
            return ""
        causes = []
        if self.traffic.sorted_log:
            causes.append(SORTED)
        elif self._samples.drift_confidence > 0.5:
            causes.append(DRIFTS)
        elif self._samples.is_bursty:
            causes.append("the traffic is bursty")
        if self._lfu:
            causes.append("LFU has no steady state")
        if np.ptp(self._samples.tails, axis=0).max() > MAX_UNEXPLAINED_WIDTH or not causes:
            causes.append("the sample is short")
        return " and ".join(causes)

    def miss_curve(self, pinned_factor: float | None = None) -> MissCurve:
        """Extends below the planner's smallest load factor, since a table may get less of a shared cache."""
        pinned = [pinned_factor] if isinstance(pinned_factor, int | float) and 0 < pinned_factor <= 1 else []
        factors = sorted({*np.geomspace(1e-6, LOAD_FACTORS[0], 12).tolist(), *LOAD_FACTORS.tolist(), *pinned})
        lower, likely, upper = (tuple(rates.tolist()) for rates in self.get_miss_range(factors))
        parts = self.global_batch_size / 2 ** np.arange(1, MAX_RANKS.bit_length())
        return MissCurve(
            tuple(factors),
            upper,
            self.expected_lookups,
            self.judged_load_factor,
            lfu_gaps=self._estimate_lfu_gaps(np.multiply(factors, self.traffic.rows)) if self._lfu else (),
            distinct_in_parts=tuple(self._estimate_distinct_ids(self.traffic.build_working_set(), parts)),
            likely_miss_rates=likely,
            least_miss_rates=lower,
            range_cause=self.range_cause,
            adaptive_miss_ratios=self._estimate_adaptive_miss_ratios(np.multiply(factors, self.traffic.rows)),
        )

    def _estimate_adaptive_miss_ratios(self, cache_rows: np.ndarray) -> tuple[float, ...]:
        if self.traffic.lfu is None:
            return ()
        lru = np.interp(cache_rows, self._samples.sizes, self._samples.overall).clip(MIN_MISS_RATE)
        lfu = (lru + self.traffic.lfu.interpolate_difference(cache_rows, self._batch_lookups)).clip(MIN_MISS_RATE)
        return tuple((np.minimum(lru, lfu) / (lfu if self._lfu else lru)).round(3).tolist())

    def _estimate_lfu_gaps(self, rows: np.ndarray) -> tuple[float, ...]:
        """Outside the sizes that were measured, popularity is taken to fall as 1 / rank."""
        assert self._lfu
        sizes = self._lfu.cache_rows
        per_sample = np.exp(np.interp(np.log(rows), np.log(sizes), np.log(self._lfu.least_per_sample)))
        gaps = rows / rows.clip(sizes[0], sizes[-1]) / (per_sample * self.global_batch_size)
        return tuple(gaps.clip(max=MAX_IDS).tolist())

    def estimate_zch_hit_rate(self, zch_size: int) -> float:
        """The share of lookups whose id already has a slot. A new id has none until the batch that next evicts."""
        traffic = self.traffic
        steps = self.traffic.eviction_interval - 1
        runs, repeats = np.array([(1, 0), *traffic.early_repeats]).T
        wait = np.log(max(steps * self.global_batch_size * self._ids_per_sample, 1))
        waiting = np.interp(wait, np.log(runs), repeats) * steps / traffic.eviction_interval
        return max(traffic.get_max_zch_hit_rate(zch_size) - float(waiting), 0.0)

    def estimate_zch_hit_ranges(self, zch_sizes: Sequence[int]) -> list[tuple[float, float]]:
        """The lowest and highest `zch_hit_rate` to expect at each size."""
        traffic = self.traffic
        sizes = list_cache_sizes(int(max(*zch_sizes, 1)))
        samples = traffic.sample_miss_rates(
            sizes, lambda curve: np.interp(sizes, traffic.cache_rows, curve), self._ids_per_sample
        )
        misses = samples.estimate_range(model_error=MODEL_ERROR if traffic.zch_admission == 1 else ZCH_ERROR)
        lower, likely, upper = (np.interp(np.subtract(zch_sizes, 1), sizes, rates) for rates in misses)
        hits = np.array([self.estimate_zch_hit_rate(size) for size in zch_sizes])
        return list(zip((hits + likely - upper).clip(0, 1).tolist(), (hits + likely - lower).clip(0, 1).tolist()))

    def expected_miss_rate(self, clf: float) -> float:
        """The likely miss rate at load factor `clf`; for drifting traffic, the highest to which the drift may lead."""
        return float(self._interpolate_rates([clf], self._expected_rates)[0])

    @cached_property
    def cacheability(self) -> float:
        """The area under the curve, as in TorchRec."""
        return float(self._interpolate_rates((np.arange(500) + 0.5) / 500, self._expected_rates).mean())

    @cached_property
    def judged_load_factor(self) -> float:
        """The largest cache that the sample was long enough to fill, or 1 if larger ones hardly miss anyway."""
        filled = self.traffic.ids_seen / self.traffic.rows
        if not self._ids_per_sample or filled >= 1:
            return 1.0
        lookups = self.global_batch_size * self._ids_per_sample
        still_new = np.interp(self.traffic.ids_seen, self.traffic.cache_rows, self.traffic.miss_per_lookup) * lookups
        return 1.0 if still_new < NEGLIGIBLE_MISS_RATE * self.expected_lookups else filled


class TrafficProfile(_ProfileModel):
    format: Literal["shardwright-traffic"] = "shardwright-traffic"
    version: Literal[1, 2] = 2  # what 2 added has defaults that describe a file of version 1
    tables: dict[str, TableTraffic]
    absent: tuple[str, ...] = ()  # tables whose features the sample did not have
    # How the log was read, so that a replay reads it alike.
    separator: str | None = None
    hash_ids: bool = False
    columns: tuple[str, ...] | None = None
    delimiter: str | None = None
