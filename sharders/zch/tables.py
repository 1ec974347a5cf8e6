"""A rank's ZCH modules, under the state-dict keys of TorchRec's `ShardedManagedCollisionCollection`."""

from typing import Any

from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.modules.mc_modules import ManagedCollisionCollection

from ...kernels import private
from ...kernels.zch.slots import concatenate_steps
from ...planner.inputs.zch import MAX_PASS_SLOTS, limit_pass_size
from ..runtime.collection import ShardedCollection
from ..runtime.lookup import ReceivedRequests
from .checkpoint import ZchCheckpointer
from .input_dist import BatchPreprocessor, HistoryLimit
from .pretrained import copy_pretrained_ids
from .rank_state import TableState, export_table_state
from .remapper import Remapper
from .shard import ZchShard


class ShardedZchTables(nn.Module):
    def __init__(self, unsharded: ManagedCollisionCollection, embeddings: ShardedCollection) -> None:
        super().__init__()
        layout, modules = embeddings.layout, private.zch_modules(unsharded)
        if (group := layout.group.process_group) is None:
            raise ValueError("A ZCH collection needs a ShardingEnv with a process group, even on one rank.")
        self.shards = {
            config.name: ZchShard(config, modules[config.name], embeddings) for config in unsharded.embedding_configs()
        }
        shards = list(self.shards.values())
        self.add_module(private.ZCH_MODULES, nn.ModuleDict({shard.name: shard.module for shard in shards}))
        feature_tables = [feature.table.name for feature in layout.features]
        max_pass_slots = limit_pass_size(
            MAX_PASS_SLOTS.get(layout.device.type, 1),
            sum(shard.table_row_count for shard in shards if shard.is_batched),
            layout.group.world_size,
        )
        local_shards = [shard for shard in shards if shard.row_count]
        self.remapper = Remapper(local_shards, feature_tables, int(max_pass_slots), layout.device)
        self.eviction_hooks = self.remapper.eviction_hooks
        self._preprocessor = BatchPreprocessor(unsharded, self.shards, group)
        self._history_limit = self._create_history_limit(layout)
        # Every rank saves each table's step, so a rank without rows of a table counts the steps too.
        absent = [shard.module for shard in shards if not shard.row_count and shard.is_mch and not shard.is_frozen]
        self._absent_steps = concatenate_steps(absent, layout.device) if absent else None
        self.checkpointer = ZchCheckpointer(self, shards, self.remapper, group)
        self.train()
        if copy_pretrained_ids(modules, self.shards, group):
            self.checkpointer.record_load(includes_optimizer=True)  # Its state is the same in every row.
            self.finalize_load()

    def _create_history_limit(self, layout: Any) -> HistoryLimit | None:
        """Only a row shard that receives whole bags gets every lookup of a hot id."""
        batched = self.remapper.batched
        shards = [self.shards[name] for name in batched.names] if batched else []
        needs_limit = any(
            not shard.is_deduplicated and len(shard.row_counts) > 1 and private.eviction_interval(shard.module) > 1
            for shard in shards
        )
        if not (batched and needs_limit):
            return None
        return HistoryLimit(batched.history, shards, layout.group.world_size, self.remapper.has_counts)

    def train(self, mode: bool = True) -> "ShardedZchTables":
        """A frozen table stays in eval mode: a new owner would erase a trained row, and never train it."""
        super().train(mode)
        for shard in self.shards.values():
            if shard.is_frozen:
                shard.module.eval()
        return self

    def finalize_load(self) -> int:
        """Finish a pending load, which is a collective. Return the number of loads so far."""
        return self.checkpointer.finalize_load()

    def preprocess(self, features: KeyedJaggedTensor) -> tuple[KeyedJaggedTensor, Tensor | None]:
        """Return the batch to route, and its routing keys."""
        features, routing_keys = self._preprocessor.preprocess(features)
        if self._history_limit is not None and self.training:
            self._history_limit.update(features)
        return features, routing_keys

    def remap(self, received: ReceivedRequests, admits: bool) -> int:
        """See `Remapper.remap`."""
        if self.training:
            if self.checkpointer.row_moves:
                self.checkpointer.move_optimizer_state()
            if admits and self._absent_steps is not None:
                self._absent_steps.add_(1)
        return self.remapper.remap(received, admits)

    def prepare_save(self) -> None:
        if self.checkpointer.has_pending_load():
            self.checkpointer.invalidate_caches()  # Or saving would flush older rows over the loaded ones.
        else:
            self.remapper.reset_all_rows()

    def get_rank_state(self) -> dict[str, TableState] | None:
        if self.checkpointer.has_pending_load():  # The histories predate the loaded buffers.
            return None
        histories = self.remapper.export_histories()
        return {name: export_table_state(shard, histories.get(name)) for name, shard in self.shards.items()}

    def load_rank_state(self, state: dict[str, TableState] | None) -> None:
        self.checkpointer.rank_state = state or {}

    def open_slots(self) -> dict[str, Tensor]:
        self.finalize_load()
        return {name: shard.module.open_slots() for name, shard in self.shards.items() if shard.row_count}
