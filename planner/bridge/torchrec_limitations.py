"""Placements that TorchRec's own sharders offer but get wrong."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..inputs.cluster import Cluster
from ..inputs.tables import Table
from ..schemes.registry import SCHEMES
from ..schemes.support import list_supported_options

_MEAN = "TorchRec's sharder would also divide the collection's other outputs by their bag lengths; ours does not"
_EMPTY = "TorchRec's sharder crashes on CPU when a row shard is empty; ours does not"


def exclude_faulty_types(tables: Sequence[Table], cluster: Cluster) -> tuple[Table, ...]:
    def allows_other_types(table: Table) -> bool:
        allowed = table.constraints.sharding_types or SCHEMES
        return any(
            scheme.name in allowed and not scheme.traits.divides_means_late
            for scheme, _ in list_supported_options(table)
        )

    def exclude_for_table(table: Table) -> Table:
        if table.support.capabilities.trains_any_row_shards:
            return table
        reasons = {}
        if table.pooling_mode == "mean" and others[table.collection, table.embedding_tower] > allows_other_types(table):
            reasons = {name: _MEAN for name, scheme in SCHEMES.items() if scheme.traits.divides_means_late}
        if cluster.device == "cpu":
            reasons |= {
                name: _EMPTY for name, s in SCHEMES.items() if not s.split_rows(table, s.count_row_shards(cluster))[-1]
            }
        return replace(table, support=table.support.exclude_types(reasons)) if reasons else table

    others = Counter((table.collection, table.embedding_tower) for table in tables if allows_other_types(table))
    return tuple(map(exclude_for_table, tables))
