"""One rank's part of one ZCH table."""

from typing import Any

from torch import Tensor
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.mc_modules import ManagedCollisionModule, MCHManagedCollisionModule

from ...kernels import private
from ...kernels.routing.routes import DISTINCT_ID
from ...kernels.seeds import derived_seed
from ...kernels.tbe.rows import RowStore, get_row_store
from ...kernels.zch import slots
from ..runtime.collection import ShardedCollection
from ..runtime.strategies import get_strategy
from .routing import compute_even_boundaries


def get_per_slot_state(module: ManagedCollisionModule) -> dict[str, Tensor]:
    state = module.state_dict(keep_vars=True)
    return {key: value for key, value in state.items() if not key.endswith(private.ZCH_REPLICATED)}


class ZchShard:
    """A rank without rows keeps an empty module, because every rank saves the same keys.

    The table's *members* are all ranks, or the one owner of a table-wise table. Lists are indexed by member.
    """

    def __init__(
        self, config: BaseEmbeddingConfig, unsharded: ManagedCollisionModule, embeddings: ShardedCollection
    ) -> None:
        name, self.init_fn, self.feature_names = config.name, config.init_fn, config.feature_names
        layout, state = embeddings.layout, embeddings.table_states[name]
        (stacked,), group = layout.blocks[name], layout.group
        owners = stacked.block.owners.tolist()
        if len(owners) > 1 and owners != list(range(group.world_size)):
            raise ValueError(
                f"ZCH table {name!r} has shards on the ranks {owners}; expected one on each rank, in order."
            )
        self.name, self.device, self.config = name, layout.device, state.table.config
        self.placements = sorted(state.table.sharding.sharding_spec.shards, key=lambda shard: shard.placement.rank())
        self.is_member, self.is_frozen = group.rank in owners, state.table.is_frozen
        self.member_index = owners.index(group.rank) if self.is_member else 0
        self.row_counts: list[int] = stacked.block.sizes.tolist()
        self.capacities = [max(count - 1, 0) for count in self.row_counts]  # Each shard's last row serves misses.
        self.table_row_count = sum(self.row_counts)
        self.first_row = sum(self.row_counts[: self.member_index])
        self.row_count = self.row_counts[self.member_index] if self.is_member else 0
        self.stack_offset = stacked.first_row
        self.seed = derived_seed(embeddings.seed, name, self.first_row)

        self.is_mch = isinstance(unsharded, MCHManagedCollisionModule)
        self.is_movable = slots.has_plain_columns(unsharded)
        self.is_batched = slots.supports_batching(unsharded)
        self.is_deduplicated = get_strategy(state.table).get_request_kind(state.table) == DISTINCT_ID
        self.module = self._build_module(unsharded)
        self.dropped_on_load = 0

        self._layout = layout
        shares = self.capacities if any(self.capacities) else self.row_counts
        self.even_boundaries = self.hash_boundaries = compute_even_boundaries(shares, self.device)
        if self.is_movable:
            self.set_hash_boundaries(self.even_boundaries)
        self.tbe = state.local_shards[0].stack.tbe if self.is_member else None
        self.store: RowStore | None = get_row_store(self.tbe) if self.is_member else None

    def _build_module(self, unsharded: ManagedCollisionModule) -> Any:
        if self.row_count:
            segments = sorted({self.table_row_count, *(shard.shard_offsets[0] for shard in self.placements)})
            row_range = self.first_row, self.first_row + self.row_count
            module = unsharded.rebuild_with_output_id_range(row_range, segments, self.device)
            if self.is_batched:
                slots.release_columns(module)
            return module
        row_range = 0, 1 if self.is_movable else self.table_row_count
        module = unsharded.rebuild_with_output_id_range(row_range, list(row_range), self.device)
        for tensor in get_per_slot_state(module).values():
            tensor.data = tensor.data[:0].clone()
        return module

    def set_hash_boundaries(self, boundaries: Tensor) -> None:
        self.hash_boundaries = boundaries
        self._layout.set_hash_boundaries(self.name, boundaries)

    def get_row_tensors(self) -> list[Tensor]:
        """Return this member's weights, then each optimizer state."""
        assert self.store is not None
        return [rows[self.stack_offset : self.stack_offset + self.row_count] for rows in self.store.get_row_tensors()]
