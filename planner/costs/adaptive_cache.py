"""The adaptive cache's memory and miss rates. The byte counts follow the buffers of `kernels/cache/`."""

import numpy as np

from ..inputs.tables import MissCurve

# The slot map's workspace and the eviction policy's statistics, whatever the cache's size.
FIXED_BYTES = 153_824
SHARD_BYTES = 8 + 3 * 8  # A first row and three counters.
BUFFER_BYTES_PER_ID = 2 * 4 + 3 * 4  # The slots of two batches in flight, and one step's lists of rows.
# Under the assumed Zipf exponent, a simulated cache misses this fraction of the rows that LRU misses.
ASSUMED_MISS_RATIO = 0.82
# The batches in flight hold slots whatever their rows' frequency. A simulated cache of this many batches of distinct
# ids gains nothing over LRU, and the shortfall of larger ones falls with the square of their size.
_IN_FLIGHT_BATCHES = 1.8


def count_adaptive_cache_bytes(
    row_count: np.ndarray, slot_count: np.ndarray, row_bytes: np.ndarray, shard_count: np.ndarray | int = 1
) -> np.ndarray:
    """In HBM. `row_bytes` covers a row's weights and all of its optimizer state."""
    slot_bytes = row_bytes + 4 + np.where(row_count < 2**31, 4, 8)  # With its access history and its row number.
    map_bytes = 4 * row_count + 2 * 4 * np.ceil(row_count / 32)  # `slot_of_row`, and two bitmaps.
    return slot_count * slot_bytes + map_bytes + SHARD_BYTES * shard_count + FIXED_BYTES


def estimate_adaptive_miss_rates(curve: MissCurve, row_count: float) -> np.ndarray:
    """At each of `curve.load_factors`. A curve without `adaptive_miss_ratios` is taken as it is."""
    batch_counts = np.multiply(curve.load_factors, row_count) / max(curve.distinct_ids, 1)
    gain_fractions = 1 - (_IN_FLIGHT_BATCHES / np.maximum(batch_counts, _IN_FLIGHT_BATCHES)) ** 2
    return np.multiply(curve.miss_rates, 1 - gain_fractions * np.subtract(1, curve.adaptive_miss_ratios or 1))
