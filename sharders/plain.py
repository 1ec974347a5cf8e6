"""TorchRec's sharders for ordinary collections, offering what runs on a device instead of what TorchRec lists."""

import copy
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torchrec import EmbeddingBagCollection
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_tower_sharding import EmbeddingTowerCollectionSharder, EmbeddingTowerSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.fused_embeddingbag import FusedEmbeddingBagCollectionSharder
from torchrec.distributed.types import QuantizedCommCodecs, ShardingEnv, ShardingType
from torchrec.modules.fused_embedding_modules import convert_optimizer_type_and_kwargs

from ..kernels.collectives import broadcast_object
from ..kernels.private import feature_processors, get_processed_collection, overwrite
from ..kernels.seeds import derived_seed
from ..kernels.tbe.initial import Piece
from ..kernels.tbe.options import OPTIMIZER_IN_BACKWARD
from ..kernels.tbe.stacked import ROW_EXCHANGE
from ..planner.bridge.settings import merge_optimizer_params
from ..planner.inputs.sharder_support import SHARDWRIGHT_CAPABILITIES
from .collections.blocks import blocks_of
from .collections.embedding_towers import ShardedEmbeddingTowers
from .collections.pretrained import FirstCopies, with_peers
from .optim.options import reject_extension_params, translate_optimizers
from .optim.regrouping import regroup_optimizers
from .optim.towers import ShardedTower, mark_host_local
from .runtime.collection import ShardedCollection
from .runtime.mixed import shard_collection
from .runtime.pooled import ShardedPooledEmbeddings
from .runtime.sequence import ShardedSequenceEmbeddings
from .runtime.tables import RawIdRouting
from .tracking import forward_hook_registration

ROW_SHARDED = (ShardingType.ROW_WISE.value, ShardingType.TABLE_ROW_WISE.value, ShardingType.GRID_SHARD.value)


class AndRowExchange(list[str]):
    """A sharder's sharding types. Iterating leaves row exchange out, since TorchRec's planner fails on unknown types.

    Our planner asks with `in`. A subclass that returns a list of its own thus offers exactly what that lists.
    """

    def __contains__(self, name: object) -> bool:
        return name == ROW_EXCHANGE or super().__contains__(name)


class ShardwrightSharder:
    # Tells the planner that every layout starts from the same weights, takes any batch, and keeps frozen tables.
    abilities = SHARDWRIGHT_CAPABILITIES
    seed: int | None = None

    def seeded(self, env: Any, path: str | None) -> Self:
        """A copy for the collection at `path`. Whoever wraps the collection sets its seed, on all ranks."""
        sharder = copy.copy(self)
        sharder.seed = self.get_seed(env, path)
        return sharder

    def get_seed(self, env: ShardingEnv, path: str | None) -> int:
        """From the first rank's `torch.manual_seed` and the collection's path in the model. A collective."""
        if self.seed is not None:
            return self.seed
        group = with_peers(env.process_group)
        return derived_seed(
            broadcast_object(torch.initial_seed(), group) if group else torch.initial_seed(), path or ""
        )


class _CollectionSharder(ShardwrightSharder):
    collection_type: ClassVar[type[ShardedCollection]]
    fused_params: dict[str, Any] | None
    qcomm_codecs_registry: dict[str, QuantizedCommCodecs] | None

    def shard(
        self,
        module: Any,
        params: Any,
        env: Any,
        device: torch.device | None = None,
        module_fqn: str | None = None,
        raw_id_routing: Mapping[str, RawIdRouting] | None = None,
    ) -> Any:
        shard_stacked = partial(
            self.collection_type,
            params=params,
            env=env,
            seed=self.get_seed(env, module_fqn),
            device=device,
            fused_params=self.fused_params,
            qcomm_codecs_registry=self.qcomm_codecs_registry,
            raw_id_routing=raw_id_routing,
        )

        def shard_with_torchrec(selection: Any, fused_params: dict[str, Any] | None) -> Any:
            for name, weight in self.shardable_parameters(selection).items():  # type: ignore[attr-defined]
                reject_extension_params(merge_optimizer_params(fused_params or {}, weight), f"Table {name!r}")
            sharder = copy.copy(self)
            overwrite(sharder, _fused_params=fused_params)
            return super(_CollectionSharder, sharder).shard(selection, params, env, device, module_fqn)  # type: ignore[misc]

        tables = getattr(module, self.collection_type.table_attribute_name)
        with translate_optimizers({name: table.weight for name, table in tables.items()}, self.fused_params):
            return shard_collection(
                module, params, self.collection_type, self.fused_params, shard_stacked, shard_with_torchrec
            )


class BagSharder(_CollectionSharder, EmbeddingBagCollectionSharder):
    collection_type = ShardedPooledEmbeddings

    def sharding_types(self, compute_device_type: str) -> list[str]:
        offered = super().sharding_types(compute_device_type)
        return AndRowExchange([*offered, *ROW_SHARDED] if compute_device_type == "cpu" else offered)


class SequenceSharder(_CollectionSharder, EmbeddingCollectionSharder):
    collection_type = ShardedSequenceEmbeddings
    reshard = EmbeddingBagCollectionSharder.reshard  # TorchRec has none for sequences.

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return AndRowExchange(super().sharding_types(compute_device_type))


class FeatureProcessedSharder(ShardwrightSharder, FeatureProcessedEmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type: str) -> list[str]:
        return AndRowExchange(super().sharding_types(compute_device_type))

    def shard(
        self, module: Any, params: Any, env: Any, device: torch.device | None = None, module_fqn: str | None = None
    ) -> Any:
        # TorchRec initializes the processors again unless they are on this very device, index included.
        processors, device = feature_processors(module), torch.empty(0, device=device or "cuda").device
        if not any(weight.is_meta for weight in processors.parameters()):
            processors.to(device)
        sharded = super().shard(module, params, env, device, module_fqn)
        collection = get_processed_collection(sharded)
        forward_hook_registration(sharded, collection)
        overwrite(sharded, prefetch=collection.prefetch)
        for part in getattr(collection, "parts", [collection]):
            part.has_late_weights = part.clones_batches = True
        if isinstance(collection, ShardedCollection):  # The processors see whole bags, and need no stored positions.
            overwrite(sharded, _row_wise_sharded=False)
        return sharded


class FusedBagSharder(FusedEmbeddingBagCollectionSharder):
    """TorchRec's own, except that the collection keeps its weights."""

    def shard(
        self, module: Any, params: Any, env: Any, device: torch.device | None = None, module_fqn: str | None = None
    ) -> Any:
        reject_extension_params(self.fused_params, "A FusedEmbeddingBagCollection", [OPTIMIZER_IN_BACKWARD])
        copies = FirstCopies(self.shardable_parameters(module), env.process_group, device or torch.device("cpu"))
        sharded = super().shard(module, params, env, device, module_fqn)
        settings = convert_optimizer_type_and_kwargs(module.optimizer_type(), module.optimizer_kwargs())[1]
        settings_by_table = {config.name: settings for config in module.embedding_bag_configs()}
        overwrite(sharded, _optim=regroup_optimizers(sharded, "embedding_bags", settings_by_table, {}))
        state = sharded.state_dict() if copies.names else {}
        for name in copies.names:
            blocks = blocks_of(state[f"embedding_bags.{name}.weight"])
            copies.fill(name, [Piece(block.tensor, *block.offsets) for block in blocks])
        return sharded


def _keys_as_held(renames: dict[str, str], _tower: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for saved, held in renames.items():
        for key in [key for key in state if re.match(re.escape(prefix) + saved, key)]:
            state[prefix + re.sub(saved, held, key.removeprefix(prefix), count=1)] = state.pop(key)


def _excuse_unsaved_buffers(_tower: Any, keys: Any) -> None:
    """A tower's first batch builds its output distributions, whose buffers are never saved."""
    keys.missing_keys[:] = [key for key in keys.missing_keys if not re.search(r"(^|\.)_output_dists?\.", key)]


class _Towers(ShardwrightSharder):
    # TorchRec saves a tower under the unsharded model's keys, but loads it by the names of its own submodules.
    _renames: ClassVar[dict[str, str]]

    def shard(
        self, module: Any, params: Any, env: Any, device: torch.device | None = None, module_fqn: str | None = None
    ) -> Any:
        self._share_weights(module, env, device or torch.device("cpu"))
        # TorchRec hands a tower's device to DistributedDataParallel, which refuses "cpu" but takes None for it.
        on_cpu = device is not None and device.type == "cpu"
        sharded = self.seeded(env, module_fqn)._shard(module, params, env, None if on_cpu else device)
        if get_local_size(env.world_size) < env.world_size:
            mark_host_local(sharded.fused_optimizer)
        sharded.register_load_state_dict_pre_hook(partial(_keys_as_held, self._renames))
        sharded.register_load_state_dict_post_hook(_excuse_unsaved_buffers)
        return sharded

    def _shard(self, module: Any, params: Any, env: Any, device: torch.device | None) -> Any:
        raise NotImplementedError

    def _share_weights(self, module: Any, env: Any, device: torch.device) -> None:
        """A tower's collection is sharded among one host's ranks, which may not include the first."""
        weights = self.shardable_parameters(module)  # type: ignore[attr-defined]
        copies = FirstCopies(weights, env.process_group, device)
        for name in copies.names:
            if not copies.on_every_rank(name):
                raise ValueError(f"Table {name!r} of an embedding tower is on the meta device on only some ranks.")
            copies.fill(name, [Piece(weights[name], 0, 0)])


class TowerSharder(_Towers, EmbeddingTowerSharder):
    _renames: ClassVar = {r"interaction\.": "interaction.module."}

    def _shard(self, module: Any, params: Any, env: Any, device: torch.device | None) -> Any:
        sharder, features = self.embedding_sharder(module), self.embedding_feature_names(module)
        options = {"fused_params": self.fused_params, "qcomm_codecs_registry": self.qcomm_codecs_registry}
        return ShardedTower(module, params, sharder, *features, env, device=device, **options)

    def embedding_sharder(self, module: Any) -> Any:
        super().embedding_sharder(module)  # Refuses any other kind of collection.
        kind = BagSharder if isinstance(module.embedding, EmbeddingBagCollection) else SequenceSharder
        sharder = kind(self.fused_params, self.qcomm_codecs_registry)
        sharder.seed = self.seed
        return sharder


class TowerCollectionSharder(_Towers, EmbeddingTowerCollectionSharder):
    _renames: ClassVar = {
        r"towers\.(\d+)\.embedding\.": r"embeddings.\1.",
        r"towers\.(\d+)\.interaction\.": r"interactions.\1.module.",
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        overwrite(self, _tower_sharder=TowerSharder(*args, **kwargs))

    def _shard(self, module: Any, params: Any, env: Any, device: torch.device | None) -> Any:
        each = copy.copy(self._tower_sharder)
        each.seed = self.seed
        return ShardedEmbeddingTowers(module, params, each, env, self.fused_params, device, self.qcomm_codecs_registry)
