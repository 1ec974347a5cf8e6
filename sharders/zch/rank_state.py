"""What a ZCH shard needs beyond its state dict to resume exactly on the same layout.

The stored form is a dict for each table:

- `layout`: this rank's rows, every shard's row count, the eviction interval, and whether the module runs its own code.
- `step`: an MCH module's training steps so far.
- `hash_boundaries`: the highest id hash of each shard but the last.
- `history`: for a local shard, see `TableBatchedZch.export_histories` and `CustomTable.export_history`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ...kernels import private
from .shard import ZchShard

TableState = dict[str, Any]


def _describe_shard(shard: ZchShard) -> TableState:
    layout = {
        "rows": [shard.first_row, shard.row_count],
        "row_counts": shard.row_counts,
        "eviction_interval": private.eviction_interval(shard.module) if shard.is_mch else None,
        "runs_own_code": not shard.is_batched,
    }
    return {"layout": layout, "step": int(private.saved_step(shard.module)) if shard.is_mch else None}


def export_table_state(shard: ZchShard, history: dict[str, Any] | None) -> TableState:
    return _describe_shard(shard) | {"hash_boundaries": shard.hash_boundaries.tolist(), "history": history}


def select_table_states(
    states: Mapping[str, TableState], shards: Sequence[ZchShard], group: dist.ProcessGroup
) -> dict[str, TableState]:
    """Return the `states` of the tables whose layout and loaded step match on every rank. A collective."""

    def is_match(shard: ZchShard) -> bool:
        state = states.get(shard.name)
        return state is not None and all(state[key] == value for key, value in _describe_shard(shard).items())

    matches = torch.tensor(list(map(is_match, shards)), dtype=torch.int32, device=shards[0].device)
    dist.all_reduce(matches, dist.ReduceOp.MIN, group)
    return {shard.name: states[shard.name] for shard, is_matched in zip(shards, matches.tolist()) if is_matched}
