"""From reuse distances to what FBGEMM's cache does at any batch size.

The working set is the number of distinct ids in a run of lookups. It grows at the rate at which an LRU cache of that
size misses, so one measured curve gives both the distinct ids of a batch and its misses at every cache size.
"""

from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import numpy as np

from ..costs.skew import MIN_MISS_RATE, compute_zipf_bins
from ..inputs.hardware import CACHE_WAYS

ZIPF_EXPONENTS = np.linspace(0, 2, 41)
MIN_IDS_TO_FIT = 8
FEW_IDS = 128

# A set fills after a gamma-distributed number of ids, which acts as a spread of cache sizes. Wilson and Hilferty's
# cube gives that distribution's quantiles.
_NORMAL = np.array([NormalDist().inv_cdf((step + 0.5) / 24) for step in range(24)])
_SET_SPREAD = (1 - 1 / (9 * CACHE_WAYS) + _NORMAL / np.sqrt(9 * CACHE_WAYS)) ** 3 - 1


@cache
def _compute_zipf_curves(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Cache sizes and miss rates for independent Zipf draws, one row of each per exponent (Che's approximation)."""
    counts, shares = compute_zipf_bins(rows, ZIPF_EXPONENTS, 80)
    lookups = np.geomspace(0.1, 30 / shares[:, -1], 120, axis=1)
    exposure = lookups[:, :, None] * shares[:, None, :]
    return -np.expm1(-exposure) @ counts, (np.exp(-exposure) * shares[:, None, :]) @ counts


def _fit_zipf_tail(
    earlier: np.ndarray, falls: np.ndarray, end: float, extrapolated_sizes: np.ndarray, rows: int
) -> np.ndarray:
    similar = 2 ** rows.bit_length()  # the curves' shape hardly depends on the row count
    probes = np.concatenate([earlier, [end], extrapolated_sizes]) * similar / rows
    curves = np.array([np.interp(probes, *curve) for curve in zip(*_compute_zipf_curves(similar))])
    before, after = np.hsplit(curves, [len(earlier)])
    exponent_index = min(
        np.interp(-fall, -after[:, 0] / earlier_rates, range(len(curves)))
        for fall, earlier_rates in zip(falls, before.T)
    )
    curve = np.maximum(0, 1 - np.abs(np.arange(len(curves)) - exponent_index)) @ after
    return curve[1:] / curve[0]


def extrapolate_curve(sizes: np.ndarray, misses: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Continue a measured curve to `rows` along the Zipf curve that falls as fast as its end does."""
    inside = sizes < rows
    sizes = sizes[inside]
    misses = misses[inside]
    end = sizes[-1]
    extrapolated_sizes = np.geomspace(max(end, 1), rows, 2 + int(4 * np.log2(rows / max(end, 1))))[1:-1]
    shape = (rows - extrapolated_sizes) / (rows - end)
    if len(extrapolated_sizes) and end:
        # Use the flatter of two slopes, since a steep section may end in a floor of ids that never recur. With few ids,
        # the nearer slope is mostly noise.
        earlier = end / np.array([1.5, 3] if end >= FEW_IDS else [3])
        falls = max(misses[-1], MIN_MISS_RATE) / np.maximum(np.interp(earlier, sizes, misses), MIN_MISS_RATE)
        slope = (np.log(falls) / np.log(earlier / end)).min()
        if slope > ZIPF_EXPONENTS[-1] - 1:  # Such a steep tail is a power of the size.
            shape *= (extrapolated_sizes / end) ** -slope
        elif end >= MIN_IDS_TO_FIT:
            shape = _fit_zipf_tail(earlier, falls, end, extrapolated_sizes, rows)
    return np.concatenate([sizes, extrapolated_sizes, [rows]]), np.concatenate([misses, misses[-1] * shape, [0.0]])


@dataclass(frozen=True, eq=False)
class WorkingSet:
    """`distinct[i]` ids occur in a run of `lookups[i]` lookups."""

    lookups: np.ndarray
    distinct: np.ndarray

    @classmethod
    def from_curve(cls, sizes: np.ndarray, misses: np.ndarray) -> "WorkingSet":
        # Misses are differences of the working set, so it needs a finer grid than the curve has.
        distinct = np.interp(np.arange(0, len(sizes) - 0.95, 0.125), range(len(sizes)), sizes)
        # One lookup takes the working set from `sizes` to `sizes + misses`, so that is its growth half way between.
        rates = np.maximum(np.interp((distinct[1:] + distinct[:-1]) / 2, sizes + misses / 2, misses), MIN_MISS_RATE)
        return cls(np.concatenate([[0], np.cumsum(np.diff(distinct) / rates)]), distinct)

    def __call__(self, lookups: np.ndarray | float) -> np.ndarray:
        return np.asarray(np.interp(lookups, self.lookups, self.distinct))

    def count_lookups_to_fill(self, rows: np.ndarray | float) -> np.ndarray:
        return np.asarray(np.interp(rows, self.distinct, self.lookups))

    def with_zch(self, slots: int, admitted: float) -> "WorkingSet":
        """The working set in slots, when a share `admitted` of new ids get a slot before their first lookup.

        The other new ids share one slot, which leaves those that also occurred in the run that filled the table.
        """
        filled = self.count_lookups_to_fill(slots)
        resident = self.distinct + self(filled) - self(filled + self.lookups)
        distinct = admitted * np.minimum(self.distinct, slots) + (1 - admitted) * resident
        grows = np.concatenate([[True], np.diff(np.maximum.accumulate(distinct)) > 0])
        return WorkingSet(self.lookups[grows], distinct[grows])

    def compute_batch_curve(self, batch_lookups: float) -> tuple[np.ndarray, np.ndarray]:
        """Sizes of a fully associative LRU cache, and the share of a batch's distinct ids that miss at each.

        FBGEMM ages rows once per batch, so the curve is straight between the working sets of integer batch counts.
        """
        batches = np.union1d(np.ceil(self.lookups / batch_lookups), np.arange(8))
        working_sets = self(batches * batch_lookups)
        return working_sets, (self((batches + 1) * batch_lookups) - working_sets) / working_sets[1]


def apply_set_associativity(cache_rows: np.ndarray, sizes: np.ndarray, miss_rates: np.ndarray) -> np.ndarray:
    """Miss rates in FBGEMM's caches, given the curve of a fully associative one."""
    sets = np.maximum(cache_rows[..., None] / CACHE_WAYS, 1)
    rows = cache_rows[..., None] * (1 + _SET_SPREAD * np.sqrt(1 - 1 / sets))
    return np.interp(rows, sizes, miss_rates).mean(axis=-1)
