"""One rank's lookups as a problem that the cost model can estimate and `TbeBenchmark` can time."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..costs.factory import create_cost_model
from ..costs.host_link import count_offloaded_bytes, estimate_fetch_ms
from ..costs.kernel_counts import count_lookup_events
from ..costs.shards import Candidates
from ..costs.tbe_groups import get_tbe_key
from ..costs.workload import Workload
from ..inputs.cluster import Cluster
from ..inputs.hardware import PRESETS, Hardware
from ..inputs.problem import Problem
from ..inputs.sharder_support import SHARDWRIGHT_CAPABILITIES, SharderSupport
from ..inputs.tables import Constraints, Feature, MissCurve, Table
from ..planning.core import Plan
from ..schemes.compute_kernels import FUSED, ComputeKernel
from ..schemes.table_wise import TABLE_WISE

UNSTACKED_SUPPORT = SharderSupport(
    capabilities=replace(SHARDWRIGHT_CAPABILITIES, uses_runtime=False)
)  # as TorchRec builds TBEs


def with_distinct_ids(table: Table, distinct: float) -> Table:
    return replace(table, miss_curve=MissCurve((0.0, 1.0), (1.0, 0.0), float(distinct)))


@dataclass(frozen=True)
class LookupCase:
    """Each collection is one TBE. A feature's batch size is the number of bags that its table receives."""

    tables: tuple[Table, ...]
    kernels: tuple[ComputeKernel, ...]
    shrunk: bool = False

    def _create_problem(self, hardware: Hardware) -> Problem:
        return Problem(self.tables, Cluster.create_uniform(hardware, 1, 1, 0, 0), 1)

    @cached_property
    def _shards(self) -> Candidates:
        ones = np.ones(len(self.tables), int)
        rows, width = np.array([(table.rows, table.dim) for table in self.tables]).T
        factors = np.array([table.load_factor or 0.0 for table in self.tables])
        indices = np.arange(len(ones))
        return Candidates(
            indices, ones - 1, indices, ones, ones, rows.astype(float), width, factors, (TABLE_WISE,), self.kernels
        )

    def count_events(self) -> dict[str, float]:
        workload = Workload(self._create_problem(PRESETS["cpu"]))
        counts = count_lookup_events(workload, self._shards, workload.estimate_work(self._shards))
        return {name: float(count.sum()) for name, count in counts.items()}

    def predict_ms(self, hardware: Hardware) -> float:
        """The forward and backward pass, with their host fetches. The dense optimizer is not part of a probe."""
        if not self.tables:
            return 0.0
        model = create_cost_model(self._create_problem(hardware))
        shards = self._shards
        workload = model.workload
        work = workload.estimate_work(shards)
        miss_rates = workload.estimate_miss_rates(shards, shards.load_factor > 0)
        fetch_ms = estimate_fetch_ms(workload, shards, work, miss_rates, count_offloaded_bytes(workload, shards).sum())
        fixed_ms = workload.collection_count * hardware.get_call_costs().tbe_device_ms
        return float(sum(model.estimate_kernel_ms(shards, work), fetch_ms).sum()) + fixed_ms


def create_rank_case(plan: Plan, rank: int, device: str, max_bytes: int) -> LookupCase:
    """The rank's shards. If they need more than `most_bytes`, the largest lose rows until they fit."""
    allocated = [placement.as_allocated(table) for table, placement in zip(plan.problem.tables, plan.placements)]
    shards, first_ranks = Candidates.from_placements(allocated, plan.evaluation.load_factors)
    shards = shards.take((first_ranks <= rank) & (rank < first_ranks + shards.span) & (shards.rows > 0))
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for position, (index, width) in enumerate(zip(shards.table.tolist(), shards.width.tolist())):
        groups[get_tbe_key(plan.problem.tables[index], plan.placements[index], width)].append(position)
    tables = []
    kernels = []
    for group_index, positions in enumerate(groups.values()):
        is_stacked = plan.model.workload.uses_runtime[shards.table[positions[0]]]
        for members in [positions] if is_stacked else ([position] for position in positions):
            create_table = _create_stacked_table if is_stacked else _create_shard_table
            table = create_table(plan, shards.take(np.array(members)))
            tables.append(replace(table, name=f"{table.name}/{members[0]}", collection=str(group_index)))
            kernel = shards.kernels[shards.kernel[members[0]]]
            # The adaptive cache's lookups are those of a TBE in HBM.
            kernels.append(FUSED if kernel.is_adaptive or (device == "cpu" and kernel.offloads) else kernel)
    fitted = _shrink_to_fit(tables, max_bytes)
    return LookupCase(fitted, tuple(kernels), fitted != tuple(tables))


def _create_shard_table(plan: Plan, shard: Candidates) -> Table:
    """Under TorchRec's sharders a shard is a table of its TBE, with all of its features' bags."""
    workload = plan.model.workload
    index = int(shard.table[0])
    table = plan.problem.tables[index]
    batch_count = workload.cluster.world_size // plan.placements[index].copies
    features = []
    for feature in table.features:
        bag_count = round(batch_count * feature.poolings * (feature.batch_size or plan.problem.batch_size))
        features.append(Feature(float(feature.pooling * shard.rows[0] / table.rows), batch_size=max(1, bag_count)))
    return Table(
        table.name,
        int(shard.rows[0]),
        int(shard.width[0]),
        tuple(features),
        dtype=table.dtype,
        pooling_mode=table.pooling_mode,
        weighted=table.weighted,
        settings=table.settings,
        miss_curve=replace(
            workload.get_miss_curve(index), distinct_ids=float(workload.estimate_work(shard).distinct_ids[0])
        ),
        constraints=Constraints(load_factor=float(shard.load_factor[0]) or None),
        support=UNSTACKED_SUPPORT,
    )


def _create_stacked_table(plan: Plan, shards: Candidates) -> Table:
    """Under our sharders a TBE has one table, which holds all of its shards and gets one bag for each request."""
    workload = plan.model.workload
    largest = int(shards.table[shards.rows.argmax()])
    table = plan.problem.tables[largest]
    work = workload.estimate_work(shards)
    request_count = max(1, round(work.bags.sum()))
    distinct_count = float(work.distinct_ids.sum())
    load_factor = np.average(shards.load_factor, weights=workload.rows[shards.table])
    return Table(
        table.name,
        int(shards.rows.sum()),
        int(shards.width[0]),
        (Feature(float(work.ids.sum() / max(work.bags.sum(), 1)), batch_size=request_count),),
        dtype=table.dtype,
        weighted=bool((workload.weighted[shards.table] & ~shards.sends_rows).any()),
        settings=replace(table.settings, output_dtype="fp32"),
        miss_curve=replace(workload.get_miss_curve(largest), distinct_ids=distinct_count, distinct_in_parts=()),
        constraints=Constraints(load_factor=float(load_factor) or None),
    )


def _shrink_to_fit(tables: Sequence[Table], max_bytes: int) -> tuple[Table, ...]:
    """A lookup's time barely depends on height once a table is far larger than the processor's caches."""
    # Four bytes a weight covers any dtype, and leaves half-precision tables room for their initialisation.
    per_row = np.array(
        [t.dim * (4 + sum(t.settings.count_state_bytes()[:2])) + t.settings.count_state_bytes()[2] for t in tables]
    )
    sizes = per_row * np.array([table.rows for table in tables], float)
    if sizes.sum() <= max_bytes:
        return tuple(tables)
    ordered = np.append(0, np.sort(sizes))
    limit = np.interp(max_bytes, np.cumsum(ordered) + ordered * np.arange(len(ordered))[::-1], ordered)
    fitted = []
    for table, rows in zip(tables, np.maximum(np.minimum(sizes, limit) // per_row, 1)):
        assert table.miss_curve
        ids = sum(feature.pooling * (feature.batch_size or 1) for feature in table.features)
        distinct = min(table.miss_curve.distinct_ids, rows * -np.expm1(-ids / rows))
        shrunk = replace(table, rows=int(rows), miss_curve=replace(table.miss_curve, distinct_ids=float(distinct)))
        fitted.append(shrunk if rows < table.rows else table)
    return tuple(fitted)
