"""A collection with tables that only TorchRec's modules can run, such as those on key-value kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList, ShardedEmbeddingModule
from torchrec.distributed.types import ParameterSharding
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer
from torchrec.streamable import Multistreamable

from ...kernels.private import lookups_of
from .collection import ShardedCollection
from .context import LazyOutput
from .frozen import frozen_params
from .tables import STACKED_KERNELS

_TORCHREC_ONLY_SETTINGS = (
    "use_virtual_table",
    "num_embeddings_post_pruning",
    "stash_weights",
    "enable_embedding_update",
)


def shard_collection(
    module: Any,
    params: Mapping[str, ParameterSharding],
    collection_type: type[ShardedCollection],
    fused_params: dict[str, Any] | None,
    shard_stacked: Callable[[Any], ShardedCollection],
    shard_with_torchrec: Callable[[Any, dict[str, Any] | None], Any],
) -> ShardedEmbeddingModule:
    """The two functions shard an unsharded collection. The second also takes its `fused_params`."""
    configs = collection_type.get_configs(module)
    stacked = [config for config in configs if not _needs_torchrec_module(config, params[config.name])]
    if len(stacked) == len(configs):
        return shard_stacked(module)
    tables, stacked_names = getattr(module, collection_type.table_attribute_name), {each.name for each in stacked}
    others = [config for config in configs if config.name not in stacked_names]
    parts = [(shard_stacked(_select_tables(module, stacked)), stacked)] if stacked else []
    for part, _ in parts:
        part.clones_batches = True
    if trained := [config for config in others if tables[config.name].weight.requires_grad]:
        parts.append((shard_with_torchrec(_select_tables(module, trained), fused_params), trained))
    optimizer = CombinedOptimizer([part.fused_optimizer for part, _ in parts])
    if frozen := [config for config in others if not tables[config.name].weight.requires_grad]:
        selection = _select_tables(module, frozen, keeps_weights=False)  # Without their own optimizers.
        parts.append((shard_with_torchrec(selection, frozen_params(fused_params or {})), frozen))
    return ShardedMixedCollection(module, collection_type, parts, optimizer)


def _needs_torchrec_module(config: Any, sharding: ParameterSharding) -> bool:
    has_setting = any(getattr(config, name, None) for name in _TORCHREC_ONLY_SETTINGS)
    return has_setting or sharding.compute_kernel not in STACKED_KERNELS


def _select_tables(module: Any, configs: Sequence[Any], keeps_weights: bool = True) -> Any:
    """Return an unsharded collection of some of `module`'s tables."""
    meta = torch.device("meta")
    if isinstance(module, EmbeddingCollection):
        selection = EmbeddingCollection(list(configs), meta, module.need_indices())
        tables, source_tables = selection.embeddings, module.embeddings
    else:
        selection = EmbeddingBagCollection(list(configs), module.is_weighted(), meta)
        tables, source_tables = selection.embedding_bags, module.embedding_bags
    tables.update({config.name: source_tables[config.name] for config in configs if keeps_weights})
    return selection


@dataclass
class MixedContext(Multistreamable):
    part_contexts: list[Any]
    sharding_contexts: list[Any] = field(default_factory=list)  # TorchRec fills in one for each input awaitable.
    input_slices: list[slice] = field(default_factory=list)  # Each part's awaitables.

    def record_stream(self, stream: torch.Stream) -> None:
        for context in self.part_contexts:
            context.record_stream(stream)


class ShardedMixedCollection(ShardedEmbeddingModule, FusedOptimizerModule):
    """Runs each of `parts`, a sharded module and its tables' configs, and merges the outputs in the unsharded order."""

    def __init__(
        self,
        module: Any,
        collection_type: type[ShardedCollection],
        parts: Sequence[tuple[Any, Sequence[Any]]],
        optimizer: CombinedOptimizer,
    ) -> None:
        super().__init__()
        self.parts = [part for part, _ in parts]  # Not submodules, whose names would be in the state dict's keys.
        self._unsharded_type = type(module)
        self._optimizer = optimizer
        self._table_attribute_name = attribute_name = collection_type.table_attribute_name
        configs = collection_type.get_configs(module)
        # An output's name depends on whether another table of its collection has the same feature.
        sources = {
            config.name: (index, names)
            for index, (_, part_configs) in enumerate(parts)
            for config, names in zip(part_configs, get_embedding_names_by_table(part_configs))
        }
        self._sources = {
            name: (sources[config.name][0], part_name)
            for config, names in zip(configs, get_embedding_names_by_table(configs))
            for name, part_name in zip(names, sources[config.name][1])
        }
        tables = {name: table for part in self.parts for name, table in getattr(part, attribute_name, {}).items()}
        self.add_module(
            attribute_name, nn.ModuleDict({each.name: tables.get(each.name, nn.Module()) for each in configs})
        )
        self.module_sharding_plan = {
            name: each for part in self.parts for name, each in part.module_sharding_plan.items()
        }
        lookups_of(self).extend(lookup for part in self.parts for lookup in lookups_of(part))
        self.register_state_dict_post_hook(lambda collection, *args: collection._save_parts(*args))
        self.register_load_state_dict_pre_hook(ShardedMixedCollection._load_parts)

    def _save_parts(self, state_dict: dict[str, Any], prefix: str, _metadata: Any) -> None:
        for part in self.parts:
            state_dict.update(part.state_dict(prefix=prefix))

    def _load_parts(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        for part in self.parts:
            starts = tuple(f"{prefix}{self._table_attribute_name}.{name}." for name in part.module_sharding_plan)
            values = {
                key.removeprefix(prefix): state_dict.pop(key) for key in list(state_dict) if key.startswith(starts)
            }
            part.load_state_dict(values, strict=False)
            state_dict.update({prefix + key: weight.data for key, weight in part.named_parameters() if key in values})

    @property
    def fused_optimizer(self) -> KeyedOptimizer:
        return self._optimizer

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return self._unsharded_type

    def register_post_lookup_tracker_fn(self, record_fn: Callable[..., None]) -> None:
        for part in self.parts:
            part.register_post_lookup_tracker_fn(record_fn)

    def register_post_odist_tracker_fn(self, record_fn: Callable[..., None]) -> None:
        self.parts[-1].register_post_odist_tracker_fn(record_fn)

    def create_rocksdb_hard_link_snapshot(self) -> None:
        for part in self.parts:
            part.create_rocksdb_hard_link_snapshot()

    def write(self, *args: Any, **kwargs: Any) -> None:
        writable_parts = (part for part in self.parts if getattr(part, "enable_embedding_update", False))
        next(writable_parts, self.parts[0]).write(*args, **kwargs)

    def create_context(self) -> MixedContext:
        return MixedContext([part.create_context() for part in self.parts])

    def input_dist(self, ctx: MixedContext, features: KeyedJaggedTensor) -> KJTListSplitsAwaitable:
        awaitables: list[Any] = []
        for part, context in zip(self.parts, ctx.part_contexts):
            part_awaitables = part.input_dist(context, features).awaitables
            ctx.input_slices.append(slice(len(awaitables), len(awaitables) + len(part_awaitables)))
            ctx.sharding_contexts += getattr(context, "sharding_contexts", [None])
            awaitables += part_awaitables
        return KJTListSplitsAwaitable(awaitables, ctx)

    def _split_inputs(self, ctx: MixedContext, dist_input: KJTList) -> list[tuple[Any, Any, KJTList]]:
        inputs = [KJTList(dist_input.features[indices]) for indices in ctx.input_slices]
        return list(zip(self.parts, ctx.part_contexts, inputs))

    def prefetch(self, dist_input: KJTList, forward_stream: Any = None, ctx: MixedContext | None = None) -> None:
        for part, context, inputs in self._split_inputs(ctx, dist_input) if ctx else ():
            part.prefetch(inputs, forward_stream, context)

    def compute(self, ctx: MixedContext, dist_input: KJTList) -> list[Any]:
        return [part.compute(context, inputs) for part, context, inputs in self._split_inputs(ctx, dist_input)]

    def output_dist(self, ctx: MixedContext, output: list[Any]) -> LazyOutput:
        outputs = [part.output_dist(*arguments) for part, *arguments in zip(self.parts, ctx.part_contexts, output)]
        return LazyOutput(self._merge_outputs, outputs)

    def _merge_outputs(self, awaitables: Sequence[Any]) -> KeyedTensor | Mapping[str, Any]:
        outputs = [awaitable.wait() for awaitable in awaitables]
        merged = {name: outputs[index][part_name] for name, (index, part_name) in self._sources.items()}
        is_pooled = isinstance(outputs[0], KeyedTensor)
        return KeyedTensor.from_tensor_list(list(merged), list(merged.values())) if is_pooled else merged
