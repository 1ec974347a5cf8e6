"""Prediction intervals for the miss rate of the next period of traffic.

An interval covers the sample's short-term noise, the model's error, the uncertainty of an extrapolated tail and, if the
parts of the sample have a trend that noise does not explain, its continuation or partial reversal.
The constants were fitted with benchmarks/traffic_ranges.py.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..costs.skew import MIN_MISS_RATE

MAX_UNEXPLAINED_WIDTH = 0.03  # the report names the cause of a wider interval
# Errors are absolute, at a miss rate of 0.5, and shrink towards 0 and 1.
MODEL_ERROR = 0.01  # of a curve against the simulator; from benchmarks/traffic_curves.py
UNOBSERVED_DRIFT_ERROR = 0.12  # for a sample that cannot show drift, because it is sorted or very short
MIN_PART_LOOKUPS = 500  # with more lookups per part, that error falls in proportion
TAIL_SLOPE_UNCERTAINTY = 2  # the factor by which an extrapolated curve's slope may be wrong
NOISE_Z_SCORE = 1.5  # in standard errors of one part
# The z-scores of the parts' slope from which drift is suspected, and from which it is certain.
DRIFT_Z_SCORES = (2.75, 4.25)
MAX_NOISE_SPREAD = 3.5  # between the parts, in standard errors; the excess counts as drift
MIN_STANDARD_ERROR = 0.0006  # early parts say little about large caches
DRIFT_MULTIPLIER = 5  # scales the largest drift at any cache size into a margin at every size
MAX_DRIFT_MARGIN = 0.08  # a larger drift is mostly a trend, which is extrapolated separately
MIN_TREND_WEIGHT = 0.2  # of a trend that cannot be told from noise
MAX_SHRINK_FACTOR = 8  # of the set of ids in use
LFU_UNCERTAINTY = 0.2  # the fraction by which LFU's difference from LRU may change, since its counts never decay
SIZES_PER_OCTAVE = 8
_LOG_OFFSET = 0.05  # keeps logarithms finite
_MISS_RATE_GRID = np.linspace(1, 0, 201)[1:-1]


class MissRange(NamedTuple):
    """Miss rates by cache size."""

    lower: np.ndarray
    likely: np.ndarray
    upper: np.ndarray


def compute_tail_bounds(sizes: np.ndarray, miss_rates: np.ndarray, measured_count: int) -> tuple[np.ndarray, ...]:
    """The curve with a flatter and with a steeper extrapolation after its first `measured_count` points."""
    last_size = sizes[measured_count - 1]
    row_count = sizes[-1]
    last_rate = max(miss_rates[measured_count - 1], MIN_MISS_RATE)
    shape = (miss_rates[measured_count:-1] / last_rate).clip(0, 1)
    uniform_shape = (row_count - sizes[measured_count:-1]) / (row_count - last_size)
    # Independent draws gain from a larger cache at least as uniform ones do. Ids that never recur gain nothing.
    decrease = np.log(max(np.interp(last_size / 3, sizes, miss_rates), last_rate) / last_rate)
    recurring = min(1, decrease / max(np.log((row_count - last_size / 3) / (row_count - last_size)), MIN_MISS_RATE))
    flat = miss_rates.copy()
    steep = miss_rates.copy()
    flat[measured_count:-1] = last_rate * np.minimum(shape ** (1 / TAIL_SLOPE_UNCERTAINTY), uniform_shape) ** recurring
    steep[measured_count:-1] = last_rate * shape**TAIL_SLOPE_UNCERTAINTY
    return flat, steep


def _get_trend_basis(part_count: int) -> np.ndarray:
    """The centred times of the parts, scaled to unit norm."""
    times = np.arange(part_count) - (part_count - 1) / 2
    return times / np.linalg.norm(times)


def _extrapolate_linearly(parts: np.ndarray) -> np.ndarray:
    """The least-squares line through `parts`, at the end of a next period as long as the sample."""
    times = (np.arange(len(parts)) + 0.5) / len(parts) - 0.5
    return parts.mean(0) + 1.5 * times @ parts / (times @ times)


def _extrapolate_rates(parts: np.ndarray) -> np.ndarray:
    """Continue the trend of the miss rate at each size, saturating towards 0 and 1."""
    limit = np.where(parts[-1] > parts[0], 1 + _LOG_OFFSET, -_LOG_OFFSET)
    return limit - np.sign(limit) * np.exp(_extrapolate_linearly(np.log(np.abs(limit - parts.clip(0, 1)))))


def _extrapolate_sizes(sizes: np.ndarray, parts: np.ndarray) -> list[np.ndarray]:
    """Continue the trend of the size that each miss rate needs. A growing id set can exceed a cache with no misses."""
    needed = np.array([np.interp(-_MISS_RATE_GRID, -np.minimum.accumulate(part), sizes) for part in parts])
    trend = np.maximum(_extrapolate_linearly(needed), needed[-1] / MAX_SHRINK_FACTOR)
    envelopes = np.maximum.accumulate(trend), np.minimum.accumulate(trend[::-1])[::-1]
    return [np.interp(sizes, np.append(0, envelope), np.append(1, _MISS_RATE_GRID), right=0) for envelope in envelopes]


def _compute_bernoulli_std(rates: np.ndarray) -> np.ndarray:
    return np.sqrt((rates * (1 - rates)).clip(0))


def _make_nonincreasing(rates: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(rates[::-1])[::-1]


@dataclass(frozen=True, eq=False)
class MissRateSamples:
    """A sample's miss rates at each of `sizes`."""

    sizes: np.ndarray
    overall: np.ndarray
    parts: np.ndarray  # one row per part of the sample; empty if the profile has none
    tails: np.ndarray  # `overall` with other extrapolations
    noise: np.ndarray  # the measured standard error of a part
    part_lookups: float
    is_sorted: bool

    @cached_property
    def _standard_error(self) -> np.ndarray:
        binomial = _compute_bernoulli_std(self.parts).max(0) / np.sqrt(max(self.part_lookups, 1))
        return np.maximum(self.noise, binomial)

    @cached_property
    def _fluctuation(self) -> np.ndarray:
        """The standard deviation of a part about the trend: the noise or, if larger, the residual of the fit."""
        if len(self.parts) < 3:
            return self.noise
        basis = _get_trend_basis(len(self.parts))
        residuals = self.parts - self.parts.mean(0) - np.outer(basis, basis @ self.parts)
        return np.maximum(self.noise, np.sqrt((residuals**2).sum(0) / (len(self.parts) - 2)))

    @property
    def is_bursty(self) -> bool:
        """Whether the fluctuation exceeds both the model's error and that of independent lookups."""
        binomial = 0.5 / np.sqrt(max(self.part_lookups, 1))
        return bool(self._fluctuation.max() > max(MODEL_ERROR / 2, 2 * binomial))

    @cached_property
    def drift_confidence(self) -> float:
        """0 if noise explains the slope of the parts, and 1 if it clearly does not."""
        if len(self.parts) < 2:
            return 0.0
        z_scores = np.abs(_get_trend_basis(len(self.parts)) @ self.parts) / (self._standard_error + MIN_STANDARD_ERROR)
        return float(np.interp(z_scores.max(), DRIFT_Z_SCORES, (0, 1)))

    @cached_property
    def drift_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest miss rates to which drift may lead."""
        if len(self.parts) < 2:
            return self.overall, self.overall
        confidence = self.drift_confidence
        drift = confidence * (np.ptp(self.parts, axis=0) - MAX_NOISE_SPREAD * self._standard_error).clip(0)
        # Drift that the sample showed at one size may next occur at another, in either direction.
        margin = drift + DRIFT_MULTIPLIER * drift.max() * _compute_bernoulli_std(self.parts[-1])
        margin = np.minimum(margin, MAX_DRIFT_MARGIN)
        latest = self.overall + confidence * (self.parts[-1] - self.overall)
        trends = np.array([_extrapolate_rates(self.parts), *_extrapolate_sizes(self.sizes, self.parts)])
        trends = self.overall + (trends - self.overall) * np.interp(confidence, (0, 1), (MIN_TREND_WEIGHT, 1))
        lower, upper = ([self.overall, latest + sign * margin, *(trends + sign * margin / 4)] for sign in (-1, 1))
        return np.min(lower, 0), np.max(upper, 0)

    def estimate_expected_rates(self, lfu_shift: np.ndarray | float = 0) -> np.ndarray:
        """The sample's miss rates, raised to the upper drift bound as far as the traffic drifts."""
        increase = self.drift_confidence * (_make_nonincreasing(self.drift_bounds[1]) - self.overall)
        return (self.overall + increase + lfu_shift).clip(0, 1)

    def estimate_range(self, lfu_shift: np.ndarray | float = 0, model_error: float = MODEL_ERROR) -> MissRange:
        """`lfu_shift` is what LFU adds to LRU's miss rates."""
        tail_offsets = np.vstack([self.overall, self.tails]) - self.overall
        lower = self.drift_bounds[0] + tail_offsets.min(0) + lfu_shift
        upper = self.drift_bounds[1] + tail_offsets.max(0) + lfu_shift
        unobserved = 1 if self.is_sorted else MIN_PART_LOOKUPS / max(self.part_lookups, MIN_PART_LOOKUPS)
        error = 2 * np.hypot(model_error, UNOBSERVED_DRIFT_ERROR * unobserved)

        def compute_margin(rates: np.ndarray) -> np.ndarray:
            lfu_margin = LFU_UNCERTAINTY * np.abs(lfu_shift)
            return np.hypot(error * _compute_bernoulli_std(rates), NOISE_Z_SCORE * self._fluctuation) + lfu_margin

        # A larger cache never misses more.
        lower = np.minimum.accumulate(lower - compute_margin(lower))
        upper = _make_nonincreasing(upper + compute_margin(upper))
        return MissRange(*(rates.clip(0, 1) for rates in (lower, self.overall + lfu_shift, upper)))


def list_cache_sizes(row_count: int) -> np.ndarray:
    """The sizes at which intervals are computed. They extend past `row_count`, to where no cache set overflows."""
    return np.append(0, 2 ** np.arange(0, np.log2(row_count) + 1, 1 / SIZES_PER_OCTAVE))
