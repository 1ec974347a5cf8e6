"""The sharded ZCH collections: the runtime's sharded collection, with raw ids mapped to rows before each lookup."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_types import KJTList, ShardedEmbeddingModule
from torchrec.distributed.mc_embedding import ShardedManagedCollisionEmbeddingCollection
from torchrec.distributed.mc_embeddingbag import ShardedManagedCollisionEmbeddingBagCollection
from torchrec.distributed.types import NoWait, ParameterSharding, ShardingEnv

from ...kernels import private
from ...kernels.batches import joined, on_device
from ...kernels.zch import slots
from ..runtime.collection import ShardedCollection
from ..runtime.context import LazyOutput, StepContext, run_eagerly
from ..runtime.pooled import ShardedPooledEmbeddings
from ..runtime.sequence import ShardedSequenceEmbeddings
from ..runtime.tables import RawIdRouting
from ..tracking import forward_hook_registration
from .input_dist import find_key_indices, needs_own_ids
from .shard import ZchShard
from .tables import ShardedZchTables


@dataclass
class ZchContext(StepContext):
    routed_load_count: int = 0  # The number of loads before the batch was routed,
    remapped_load_count: int | None = None  # and before it was remapped.
    batch_number: int = 0


class _ShardTbeView:
    """Presents one shard as the one-table TBE that TorchRec's `sync_hash_zch_weights` expects."""

    def __init__(self, shard: ZchShard) -> None:
        self._shard = shard

    def split_embedding_weights(self) -> list[Tensor]:
        return self._shard.get_row_tensors()[:1]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        return [{"sum": state} for state in self._shard.get_row_tensors()[1:2]]


class ShardedZch(ShardedEmbeddingModule):
    """Precedes one of TorchRec's sharded ZCH collections in a class's bases, which is there for `isinstance`."""

    collection_type: type[ShardedCollection]
    _free_features_storage_early = False  # A pipeline sets it.

    def __init__(self, module: Any, params: Mapping[str, ParameterSharding], env: ShardingEnv, **options: Any) -> None:
        """`options` are those of `ShardedCollection`."""
        ShardedEmbeddingModule.__init__(self)
        unsharded = module._managed_collision_collection
        reads_output_names = needs_own_ids(unsharded)
        routing = {
            name: RawIdRouting(slots.has_plain_columns(table), slots.supports_batching(table), reads_output_names)
            for name, table in private.zch_modules(unsharded).items()
        }
        self._embedding_module = embeddings = self.collection_type(
            module._embedding_module, params, env, raw_id_routing=routing, **options
        )
        self._managed_collision_collection = tables = ShardedZchTables(unsharded, embeddings)
        self._return_remapped_features = module._return_remapped_features
        self._table_to_tbe_and_index = {
            name: (_ShardTbeView(shard), 0) for name, shard in tables.shards.items() if shard.is_member
        }
        self._parts = embeddings, tables  # Reading a submodule attribute costs a Python call.
        forward_hook_registration(self, embeddings)
        shards = [tables.shards[feature.table.name] for feature in embeddings.layout.features]
        self._slot_shifts = on_device([shard.first_row - shard.stack_offset for shard in shards], embeddings.device)
        # On this module, so that it runs before the embeddings flush their caches.
        self.register_state_dict_pre_hook(lambda *_: tables.prepare_save())

    def create_context(self) -> ZchContext:
        return ZchContext()

    @run_eagerly
    def input_dist(self, ctx: ZchContext, features: KeyedJaggedTensor) -> Any:
        embeddings, tables = self._parts
        if (weights := features.weights_or_none()) is not None and weights.dim() > 1:
            raise ValueError(
                f"features.weights() must be 1-D, got the shape {tuple(weights.shape)}. "
                "For HashZch's 2-D runtime metadata, use TorchRec's own ZCH sharder."
            )
        if self._return_remapped_features and features.variable_stride_per_key():
            raise ValueError("return_remapped_features=True needs the same batch size for every feature.")
        if self._free_features_storage_early:
            private.overwrite(embeddings, _free_features_storage_early=True)
        ctx.routed_load_count = tables.finalize_load()
        return embeddings.input_dist(ctx, *tables.preprocess(features))

    def _remap(self, ctx: ZchContext) -> None:
        tables = self._parts[1]
        if ctx.remapped_load_count != (load_count := tables.finalize_load()):
            # A batch that was routed before a load may have reached the wrong ranks, which must not admit its ids.
            ctx.wait_for_received()
            ctx.batch_number = tables.remap(ctx.received, admits=ctx.routed_load_count == load_count)
            ctx.remapped_load_count = load_count

    @run_eagerly
    def prefetch(self, dist_input: KJTList, forward_stream: Any = None, ctx: ZchContext | None = None) -> None:
        if ctx is not None:
            self._remap(ctx)
            self._parts[0].prefetch(dist_input, forward_stream, ctx)

    @run_eagerly
    def compute(self, ctx: ZchContext, dist_input: KJTList) -> list[Tensor]:
        embeddings, tables = self._parts
        self._remap(ctx)
        tables.remapper.reset_rows(ctx.batch_number)
        return embeddings.compute(ctx, dist_input)

    def output_dist(self, ctx: ZchContext, output: list[Tensor]) -> tuple[Any, Any]:
        embeddings = self._parts[0].output_dist(ctx, output)
        return embeddings, self._send_slots(ctx) if self._return_remapped_features else NoWait(None)

    @run_eagerly
    def _send_slots(self, ctx: ZchContext) -> LazyOutput[KeyedJaggedTensor]:
        """Send each id's slot in the whole table, or -1 if it has none, back to the rank that asked."""
        rows, feature_indices = ctx.received.rows, ctx.received.feature_indices
        assert rows is not None and feature_indices is not None
        table_slots = self._slot_shifts.index_select(0, feature_indices).add_(rows)
        if ctx.received.has_missing_rows:
            table_slots.masked_fill_(rows < 0, -1)
        wait_for_slots = self._parts[0].dispatcher.send_id_replies(ctx, table_slots)
        return LazyOutput(self._create_remapped_features, ctx, wait_for_slots)

    def _create_remapped_features(self, ctx: ZchContext, wait_for_slots: Callable[[], Tensor]) -> KeyedJaggedTensor:
        """Its keys are in the unsharded module's order. The slots arrive route by route, with one route per feature."""
        layout, features = self._parts[0].layout, ctx.features
        key_indices = find_key_indices(features, [feature.key for feature in layout.features])
        key_id_counts = features.length_per_key()
        id_counts = [key_id_counts[index] for index in key_indices]
        parts = wait_for_slots().split_with_sizes([id_counts[index] for index in layout.route_features])
        slots_by_feature = dict(zip(layout.route_features, parts))
        if (weights := features.weights_or_none()) is not None:
            weight_parts = weights.split_with_sizes(key_id_counts)
            weights = joined([weight_parts[index] for index in key_indices])
        stride = 0 if ctx.has_no_samples else features.stride()
        key_lengths = features.lengths().view(len(key_id_counts), -1)[:, :stride].unbind()
        return KeyedJaggedTensor(
            keys=[feature.name for feature in layout.features],
            values=joined([slots_by_feature[index] for index in range(len(id_counts))]),
            weights=weights,
            lengths=torch.cat([key_lengths[index] for index in key_indices]),
            stride=stride,
            length_per_key=id_counts,
        )


class ShardedZchPooledEmbeddings(ShardedZch, ShardedManagedCollisionEmbeddingBagCollection):
    collection_type = ShardedPooledEmbeddings


class ShardedZchSequenceEmbeddings(ShardedZch, ShardedManagedCollisionEmbeddingCollection):
    collection_type = ShardedSequenceEmbeddings
