"""Converts between placements and TorchRec's `ShardingPlan`."""

import copy
from collections.abc import Sequence
from functools import cache

from torchrec.distributed.sharding_plan import placement as device_of
from torchrec.distributed.types import (
    EmbeddingModuleShardingPlan,
    EnumerableShardingSpec,
    ParameterSharding,
    ShardingPlan,
    ShardMetadata,
)

from ..inputs.cluster import Cluster
from ..schemes.compute_kernels import get_kernel
from ..schemes.registry import get_scheme
from ..schemes.scheme import Placement, Shard
from .model import TableSource
from .pods import PlanForPods
from .settings import plan_fields


def to_sharding_plan(sources: Sequence[TableSource], placements: Sequence[Placement], cluster: Cluster) -> ShardingPlan:
    @cache  # parsing a placement is most of the cost of a shard
    def get_device(rank: int) -> object:
        return ShardMetadata([0], [0], device_of(cluster.device, rank, cluster.local_world_size)).placement

    modules: dict[str, EmbeddingModuleShardingPlan] = {}
    for source, placement in zip(sources, placements, strict=True):
        spec = None
        if shards := placement.scheme.export_shards(placement):
            spec = EnumerableShardingSpec(
                [ShardMetadata([s.row, s.column], [s.rows, s.width], get_device(s.rank)) for s in shards]
            )
        modules.setdefault(source.table.collection, EmbeddingModuleShardingPlan())[source.table.name] = (
            ParameterSharding(
                sharding_type=placement.scheme.name,
                compute_kernel=placement.kernel.name,
                ranks=list(placement.ranks),
                sharding_spec=spec,
                key_value_params=copy.deepcopy(source.constraint.key_value_params),
                **plan_fields(source.params, placement.load_factor, placement.cache),
            )
        )
    return PlanForPods(dict(modules), cluster.pod_size) if cluster.pod_size > 1 else ShardingPlan(modules)


def read_placements(plan: ShardingPlan, sources: Sequence[TableSource]) -> dict[tuple[str, str], Placement]:
    """The placements that `plan` has for these tables, by collection and name."""
    placements = {}
    for table in (source.table for source in sources):
        entry = plan.plan.get(table.collection, {}).get(table.name)
        if entry is None:
            continue
        scheme = get_scheme(entry.sharding_type)
        kernel = get_kernel(entry.compute_kernel)
        factor = entry.cache_params.load_factor if entry.cache_params and kernel.caches else None
        row_counts, widths = scheme.restore_sizes(table, read_spec_shards(entry))
        if table.inference and len(widths) == 1:  # TorchRec's planner gives a quantised row's bytes for its width.
            widths = (table.dim,)
        placements[table.key] = Placement(scheme, kernel, tuple(entry.ranks or ()), row_counts, widths, factor)
    return placements


def read_spec_shards(entry: ParameterSharding) -> list[Shard]:
    shards = entry.sharding_spec.shards if entry.sharding_spec else ()
    return [Shard(shard.placement.rank(), *shard.shard_offsets, *shard.shard_sizes) for shard in shards]
