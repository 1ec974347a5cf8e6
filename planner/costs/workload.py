"""The tables' sizes and traffic as arrays, and the share of them that falls on a shard."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from ..inputs.hardware import ID_BYTES
from ..inputs.problem import Problem
from ..inputs.tables import MissCurve, Table
from ..inputs.tbe import DTYPE_BYTES, SCALE_AND_BIAS_BYTES, SERVED_ROW_ALIGNMENT, SERVED_SHARD_ALIGNMENT, WEIGHT_BYTES
from ..inputs.zch import COUNT_BYTES, compute_tag_bytes
from ..schemes.data_flow import DataFlow
from ..schemes.request_flows import count_requester_buffer_bytes
from ..schemes.scheme import Placement
from ..schemes.work import Demand, Work
from .adaptive_cache import ASSUMED_MISS_RATIO, estimate_adaptive_miss_rates
from .shards import Candidates
from .skew import compute_zipf_curves, estimate_top_id_share, estimate_zipf_distinct

_TABLE_DEMAND = tuple(Demand.__dataclass_fields__)[6:]  # Workload has these under the same names


class Workload:
    """Each attribute has one entry per table. Traffic is per global batch."""

    def __init__(self, problem: Problem) -> None:
        self.tables = problem.tables
        self.cluster = problem.cluster
        self.tower_step_ms = problem.tower_step_ms

        def read_column(read: Callable[[Table], object], dtype: type = float) -> np.ndarray:
            return np.array([read(table) for table in self.tables], dtype)

        world_size = self.cluster.world_size
        batch = problem.batch_size
        self.rows = read_column(lambda t: t.rows)
        self.dim = read_column(lambda t: t.dim)
        self.bags = world_size * read_column(lambda t: sum(f.poolings * (f.batch_size or batch) for f in t.features))
        self.ids = world_size * read_column(
            lambda t: sum(f.pooling * f.poolings * (f.batch_size or batch) for f in t.features)
        )
        self.sequence = read_column(lambda t: t.is_sequence, bool)
        self.weighted = read_column(lambda t: t.weighted, bool)
        self.element_bytes = read_column(lambda t: WEIGHT_BYTES.get(t.dtype, 1))
        self.row_extra_bytes = SCALE_AND_BIAS_BYTES * read_column(lambda t: t.inference and t.dtype.startswith("int"))
        self.row_alignment = read_column(lambda t: SERVED_ROW_ALIGNMENT[self.cluster.device] if t.inference else 1)
        self.shard_alignment = read_column(lambda t: SERVED_SHARD_ALIGNMENT if t.inference else 1)
        self.output_element_bytes = read_column(lambda t: DTYPE_BYTES.get(t.settings.output_dtype, 4))
        self.wire_element_bytes = read_column(
            lambda t: t.settings.wire_bytes or DTYPE_BYTES.get(t.settings.output_dtype, 4)
        )
        self.wire_float_bytes = read_column(lambda t: t.settings.wire_bytes or 4)
        self.first_moment, self.second_moment, self.row_state = read_column(lambda t: t.settings.count_state_bytes()).T
        self.moments_on_host = read_column(lambda t: t.settings.moments_on_host, bool)
        self.enforce_hbm = read_column(lambda t: t.settings.enforce_hbm, bool)
        # FBGEMM caches anything narrower than fp32 as fp16.
        self.cache_element_bytes = read_column(lambda t: 4 if (t.settings.cache_precision or t.dtype) == "fp32" else 2)
        self.cache_sets = read_column(lambda t: t.settings.cache_sets)
        self.lfu = read_column(lambda t: t.settings.cache_algorithm == "lfu", bool)
        self.prefetch_pipeline = read_column(lambda t: t.settings.prefetch_pipeline, bool)
        self.prefetches = self.prefetch_pipeline & read_column(lambda t: not t.zch or t.zch.runtime.prefetches, bool)
        self.managed = read_column(lambda t: t.zch is not None, bool)
        self.inference = read_column(lambda t: t.inference, bool)
        self.uses_runtime = read_column(lambda t: t.support.capabilities.uses_runtime, bool)
        # TorchRec distributes an embedding tower's ids and outputs under any sharder.
        self.sends_requests = self.uses_runtime & read_column(lambda t: t.embedding_tower is None, bool)
        numbers: dict[str, int] = {}
        self.collection = read_column(lambda t: numbers.setdefault(t.collection, len(numbers)), int)
        self.collection_count = len(numbers)
        self.trained = read_column(lambda t: t.is_trained, bool)
        # A feature processor's per-id weights get their gradient from the backward lookup.
        self.has_weight_gradients = read_column(lambda t: t.feature_processed, bool) & ~self.inference
        self.runs_backward = self.trained | self.has_weight_gradients
        # One collective carries the gradients of a collection's frozen tables along with the others'.
        self.gets_gradients = self.sum_by_collection(self.runs_backward) > 0

        assumed_ids, self._load_factors, self._miss_rates = compute_zipf_curves(self.rows, self.ids)
        measured_ids = read_column(lambda t: t.miss_curve.distinct_ids if t.miss_curve else np.nan)
        self._is_profiled = ~np.isnan(measured_ids)
        self.distinct_ids = np.where(self._is_profiled, measured_ids, assumed_ids)
        # Unless a profile has one rank's, they are taken to stand to the global batch's as under the assumed skew.
        assumed_share = estimate_zipf_distinct(self.rows, self.ids / world_size) / assumed_ids
        profiled = read_column(lambda t: _interpolate_distinct_ids(t.miss_curve, world_size))
        rank_distinct_ids = np.where(np.isnan(profiled), self.distinct_ids * assumed_share, profiled)
        self.batch_ids = self.ids / world_size  # in one rank's batch
        # A ZCH module that runs its own code must see every repeat.
        sends_repeats = self.sends_requests & read_column(lambda t: t.zch and not t.zch.runtime.slot_tables, bool)
        self.rank_distinct_ids = np.where(sends_repeats, self.batch_ids, np.minimum(rank_distinct_ids, self.batch_ids))
        self.deduplicated = read_column(lambda t: t.deduplicated, bool) & ~self.sends_requests  # by TorchRec
        lessened = self.deduplicated & (self.rank_distinct_ids > 0)
        self.sent_share = np.divide(
            self.rank_distinct_ids * world_size, self.ids, np.ones(len(lessened)), where=lessened
        )

        self.batch_output_elements = np.where(self.sequence, self.ids, self.bags) / world_size * self.dim
        self.is_routed = self.sends_requests & (world_size > 1)
        buffer_bytes = count_requester_buffer_bytes(self.batch_ids, self.batch_output_elements, self.gets_gradients)
        self.requester_buffer_bytes = np.ceil(buffer_bytes) * self.is_routed  # on every rank
        self.input_message_bytes = self.sum_by_collection(self.batch_ids * ID_BYTES)
        self._message_bytes: dict[tuple[DataFlow, bool], np.ndarray] = {}

    def get_miss_curve(self, index: int) -> MissCurve:
        """The table's measured curve, or else the assumed one."""
        return self.tables[index].miss_curve or MissCurve(
            tuple(self._load_factors[index].tolist()),
            tuple(self._miss_rates[index].tolist()),
            float(self.distinct_ids[index]),
            adaptive_miss_ratios=(ASSUMED_MISS_RATIO,) * self._load_factors.shape[1],
        )

    def estimate_miss_rates(self, shards: Candidates, cached: np.ndarray) -> np.ndarray:
        rates = np.ones(len(shards))
        for index, rows in group_by_table(shards, cached):
            curve = self.get_miss_curve(index)
            rates[rows] = np.interp(shards.load_factor[rows], curve.load_factors, curve.miss_rates)
            if len(adaptive := rows[shards.kernel_traits.is_adaptive[rows]]):
                factors = shards.load_factor[adaptive]
                adaptive_rates = estimate_adaptive_miss_rates(curve, self.rows[index])
                is_bypassed = factors * self.rows[index] < curve.distinct_ids
                rates[adaptive] = np.where(is_bypassed, 1, np.interp(factors, curve.load_factors, adaptive_rates))
        return rates.clip(0, 1)

    def get_prefetches(self, placements: Sequence[Placement]) -> np.ndarray:
        """Per table. An adaptive cache prefetches under any pipeline, unless ZCH has yet to map its ids to rows."""
        is_adaptive = np.array([placement.kernel.is_adaptive for placement in placements], bool)
        return self.prefetches | (is_adaptive & ~self.managed)

    @cached_property
    def zch_extra_entry_bytes(self) -> np.ndarray:
        """Per table, a history entry's tag, and its count if any table of the collection may send distinct ids."""
        max_intervals = np.zeros(self.collection_count)
        np.maximum.at(max_intervals, self.collection, [t.zch.eviction_interval if t.zch else 0 for t in self.tables])
        may_exchange = ["row_exchange" in (t.constraints.sharding_types or ["row_exchange"]) for t in self.tables]
        has_counts = (self.sum_by_collection(self.sequence | may_exchange) > 0) & (self.cluster.world_size > 1)
        tag_bytes = compute_tag_bytes(self.sum_by_collection(self.managed), max_intervals[self.collection])
        return tag_bytes + COUNT_BYTES * has_counts

    def sum_by_collection(self, values: np.ndarray) -> np.ndarray:
        """Per table, the sum of `values` over its collection."""
        return np.bincount(self.collection, values)[self.collection]

    def get_runs_backward(self, shards: Candidates) -> np.ndarray:
        """A rank that pools rows itself needs no TBE for the gradient of per-id weights."""
        return np.where(shards.sends_rows, self.trained[shards.table], self.runs_backward[shards.table])

    def estimate_row_imbalance(self, shards: Candidates) -> np.ndarray | float:
        """The busiest row shard's load over the mean, where TorchRec sends a vector for every id of a sequence."""
        if not self._hot_id_shares.any():
            return 1.0
        return 1 + self._hot_id_shares[shards.table] * (self.rows[shards.table] / np.maximum(shards.rows, 1) - 1)

    @cached_property
    def _hot_id_shares(self) -> np.ndarray:
        """The most frequent id's share of each profiled table's lookups, discounted as tables' hot ranks differ."""
        is_affected = self.sequence & ~self.sends_requests & ~self.deduplicated & self._is_profiled & (self.ids > 0)
        shares = np.zeros(len(self.tables))
        if is_affected.any():
            sizes = (values[is_affected] for values in (self.rows, self.ids, self.distinct_ids))
            shares[is_affected] = estimate_top_id_share(*sizes)
        return shares / np.sqrt(np.maximum(self.sum_by_collection(is_affected), 1))

    def estimate_work(self, shards: Candidates) -> Work:
        return Work(*self.query_flows(shards, lambda flow, demand, _: flow.estimate_work(demand)))

    def query_flows(
        self, shards: Candidates, query: Callable[[DataFlow, Demand, np.ndarray], Sequence[np.ndarray | float]]
    ) -> np.ndarray:
        """The results for all shards, a row each. `query` gets a data flow, its shards' demand, and their tables."""
        flows = [scheme.get_data_flow(uses_runtime) for scheme in shards.schemes for uses_runtime in (False, True)]
        flow_indices = np.array([flows.index(flow) for flow in flows])
        kinds = 2 * flow_indices[2 * shards.scheme + self.sends_requests[shards.table]] + self.sequence[shards.table]
        results = np.zeros(0)
        for kind in np.flatnonzero(np.bincount(kinds)).tolist():
            indices = np.flatnonzero(kinds == kind)
            flow = flows[kind // 2]
            sequence = bool(kind % 2)
            table = shards.table[indices].astype(np.intp)
            sizes = shards.rows[indices], shards.width[indices], self._get_message_bytes(flow, sequence)[table]
            result = query(flow, self._create_demand(sequence, table, *sizes), table)
            results = results if results.size else np.empty((len(result), len(shards)))
            for row, values in enumerate(result):
                results[row, indices] = values
        return results

    def _create_demand(
        self, sequence: bool, table: np.ndarray, rows: np.ndarray, width: np.ndarray, message_bytes: np.ndarray
    ) -> Demand:
        traffic = {name: getattr(self, name)[table] for name in _TABLE_DEMAND}
        return Demand(self.cluster, sequence, rows, width, message_bytes, self.rows[table], **traffic)

    def _get_message_bytes(self, flow: DataFlow, sequence: bool) -> np.ndarray:
        if (flow, sequence) not in self._message_bytes:
            table = np.arange(len(self.tables))
            demand = self._create_demand(sequence, table, self.rows, self.dim, np.zeros(len(table)))
            table_bytes = flow.estimate_message_bytes(demand) * (self.sequence == sequence)
            self._message_bytes[flow, sequence] = self.sum_by_collection(table_bytes)
        return self._message_bytes[flow, sequence]


def _interpolate_distinct_ids(curve: MissCurve | None, parts: int) -> float:
    """In one of so many equal parts of the global batch; NaN if the curve does not say."""
    if curve is None or parts > 2 ** len(curve.distinct_in_parts):
        return np.nan
    counts = (curve.distinct_ids, *curve.distinct_in_parts)
    halvings = math.log2(parts)
    more = counts[math.floor(halvings)]
    fewer = counts[math.ceil(halvings)]
    return more ** (1 - halvings % 1) * fewer ** (halvings % 1)


def group_by_table(shards: Candidates, chosen: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """The positions of the chosen shards, table by table."""
    positions = np.flatnonzero(chosen)
    tables, starts = np.unique(shards.table[positions], return_index=True)
    return zip(tables.tolist(), np.split(positions, starts[1:]))
