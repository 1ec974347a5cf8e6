"""What the sharded pooled and sequence collections share: construction, the phases of a step, and the state dict."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo, KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList, ShardedEmbeddingModule
from torchrec.distributed.types import (
    CommOp,
    EmbeddingModuleShardingPlan,
    LazyAwaitable,
    NoWait,
    ParameterSharding,
    QuantizedCommCodecs,
    ShardedTensor,
    ShardingEnv,
    ShardMetadata,
)
from torchrec.optim.fused import EmptyFusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from ...kernels.batches import clone_batch
from ...kernels.private import create_profiler_range, lookups_of, set_in_backward_optimizer
from ...kernels.seeds import derived_seed, own_random_numbers
from ...kernels.tbe.initial import initialise
from ...kernels.tbe.stacked import StackedTbe
from ..collections.blocks import load_pieces
from ..collections.pretrained import FirstCopies
from ..optim.optimizer import CollectionOptimizer, OptimizerTable
from ..tracking import LookupHooks, create_tracked_shard
from .context import Deferred, LazyOutput, StepContext, run_eagerly
from .dispatch import Dispatcher
from .layout import CollectionLayout
from .local import LocalDispatcher
from .lookup import StackedLookup
from .ragged import add_empty_sample, pad_variable_batch
from .remote import RemoteDispatcher
from .resharding import reshard_collection
from .state import LocalShard, TableState
from .tables import (
    RawIdRouting,
    ShardingGroup,
    TableSpec,
    create_table_spec,
    replace_adaptive_kernels,
    validate_2d_sharding,
)

_get_requires_grad = attrgetter("requires_grad")


class ShardedCollection(ShardedEmbeddingModule):
    """Precedes one of TorchRec's sharded collections in a class's bases. That one is there for `isinstance` only."""

    table_attribute_name: ClassVar[str]  # A table is saved as `<table_attribute_name>.<table>.weight`.
    comm_op: ClassVar[CommOp]
    _free_features_storage_early = False  # A pipeline sets it, and another module may then free the batch.

    def __init__(
        self,
        module: Any,
        params: Mapping[str, ParameterSharding],
        env: ShardingEnv,
        *,
        seed: int,
        device: torch.device | None,
        fused_params: dict[str, Any] | None,
        qcomm_codecs_registry: dict[str, QuantizedCommCodecs] | None,
        raw_id_routing: Mapping[str, RawIdRouting] | None = None,
    ) -> None:
        """With `raw_id_routing`, which has every table, the caller maps ids to rows: see `ReceivedRequests.rows`."""
        ShardedEmbeddingModule.__init__(self, qcomm_codecs_registry)
        self.seed = seed
        self.device = torch.device(device or "cpu")
        self.clones_batches = False  # Set by a wrapper that hides `_free_features_storage_early` from pipelines.
        self.has_late_weights = False  # A feature processor makes the per-id weights, just before `compute`.
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)  # Triton launches on the current device.
        self._env = self.env = env  # TorchRec reads the private names of these two.
        validate_2d_sharding(env, params, has_raw_ids=bool(raw_id_routing))
        self._table_name_to_config = self.table_configs = {config.name: config for config in self.get_configs(module)}
        grouped_infos = self._create_sharding_infos(module, replace_adaptive_kernels(params), fused_params).values()
        infos = {info.embedding_config.name: info for infos in grouped_infos for info in infos}
        for name, info in infos.items():
            info.param_sharding = params[name]
        tables = [create_table_spec(infos[name], (raw_id_routing or {}).get(name)) for name in self.table_configs]
        copies = FirstCopies({table.name: infos[table.name].param for table in tables}, env.process_group, self.device)
        for name in copies.names:
            config = self.table_configs[name]
            copies.require_shape(name, (config.num_embeddings, config.embedding_dim))
        feature_names = {table.name: table.config.feature_names for table in tables}
        self.hooks = LookupHooks(self, self.table_attribute_name, feature_names, self._list_tracked_stacks)
        self.build_runtime(tables)
        self._initialize_weights(set(self.table_states).difference(copies.names))
        for name in copies.names:
            copies.fill(name, self.table_states[name].list_pieces())
        self.register_state_dict_pre_hook(lambda collection, *_: collection.lookup.flush())
        self.register_state_dict_post_hook(lambda collection, *args: collection._save_tables(*args))
        self.register_load_state_dict_pre_hook(ShardedCollection._load_tables)

    @staticmethod
    @abstractmethod
    def get_configs(module: Any) -> Sequence[Any]: ...

    @abstractmethod
    def _create_sharding_infos(
        self, module: Any, params: Mapping[str, ParameterSharding], fused_params: dict[str, Any] | None
    ) -> Mapping[str, list[EmbeddingShardingInfo]]: ...

    @abstractmethod
    def _create_output(self, ctx: StepContext, get_matrices: Callable[[], Sequence[Tensor]]) -> Any: ...

    def build_runtime(self, tables: Sequence[TableSpec], dense_stacks: Sequence[StackedTbe] = ()) -> None:
        """Allocate the TBEs of `tables`, with undefined weights, and derive all that depends on the plan."""
        self.module_sharding_plan = EmbeddingModuleShardingPlan({table.name: table.sharding for table in tables})
        self.layout = layout = CollectionLayout(tables, ShardingGroup(self.env), self.device)
        with own_random_numbers(self.device):
            lookup = StackedLookup(layout, dense_stacks)
        lookup.hooks = self.hooks
        object.__setattr__(self, "lookup", lookup)  # Not as a submodule, whose buffers would be saved.
        lookups_of(self)[:] = [lookup]
        codecs = self.qcomm_codecs_registry.get(self.comm_op.name)
        self.dispatcher: Dispatcher = (
            LocalDispatcher(layout) if layout.is_local else RemoteDispatcher(layout, lookup.stack_indices, codecs)
        )
        self._prefetches_on_arrival = any(stack.is_adaptive for stack in lookup.stacks) and not tables[0].raw_id_routing
        self.table_states = _create_table_states(layout, lookup)
        table_modules = nn.ModuleDict({name: nn.Module() for name in self.table_states})
        for name, state in self.table_states.items():
            table_modules[name].register_parameter("weight", state.weight)
            if state.table.is_frozen:
                set_in_backward_optimizer(state.weight, EmptyFusedOptimizer())
        self.add_module(self.table_attribute_name, table_modules)
        self._weights = [state.weight for state in self.table_states.values()]
        self._trainable_flags = [not table.is_frozen for table in tables]
        self._optimizer = CombinedOptimizer([CollectionOptimizer(self._list_optimizer_tables(), self.env, self.device)])
        self.hooks.attach_to_stacks()

    def update_shards(self, changed_sharding_params: Mapping[str, ParameterSharding], *_: Any, **__: Any) -> None:
        reshard_collection(self, changed_sharding_params)

    def _list_optimizer_tables(self) -> list[OptimizerTable]:
        tables = []
        for name, state in self.table_states.items():
            table, key = state.table, self._get_state_key(name)
            if table.is_frozen:
                continue
            if table.is_dense:
                tables.append(OptimizerTable(key, table.fused_params, is_external=True))
                continue
            parameter = state.saved_weight if state.local_shards else None
            tbes = [local.stack.tbe for local in state.local_shards]
            tables.append(OptimizerTable(key, table.fused_params, parameter, state.optimizer_state, tbes, state.weight))
        return tables

    def _list_tracked_stacks(self) -> list[Any]:
        return [
            (
                stack.tbe,
                [
                    create_tracked_shard(stack.tbe, 0, shard.rows, shard.table_name, shard.column_offset)
                    for shard in stack.shards
                ],
            )
            for stack in self.lookup.stacks
        ]

    def register_post_lookup_tracker_fn(self, record_fn: Callable[..., None]) -> None:
        self.hooks.register_post_lookup_fn(record_fn)

    def register_post_odist_tracker_fn(self, record_fn: Callable[..., None]) -> None:
        self.hooks.register_post_output_dist_fn(record_fn)

    @property
    def fused_optimizer(self) -> KeyedOptimizer:
        return self._optimizer

    def init_data_parallel(self) -> None:
        """Replicas average their gradients from the start."""

    def reset_parameters(self) -> None:
        self.lookup.purge()  # Or cached rows would outlive the reset.
        self._initialize_weights(set(self.table_states))

    def _initialize_weights(self, table_names: set[str]) -> None:
        for name, state in self.table_states.items():
            if name in table_names and self.device.type != "meta":
                init_fn = self.table_configs[name].init_fn
                initialise(state.list_pieces(), state.table.shape, init_fn, derived_seed(self.seed, name))

    def _get_state_key(self, table_name: str) -> str:
        return f"{self.table_attribute_name}.{table_name}.weight"

    def _save_tables(self, state_dict: dict[str, Any], prefix: str, _metadata: Any) -> None:
        for name, state in self.table_states.items():
            if not state.table.is_dense:
                state_dict[prefix + self._get_state_key(name)] = state.saved_weight

    def _load_tables(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        states = {prefix + self._get_state_key(name): state for name, state in self.table_states.items()}
        # Sharded values may have been read in place, and a flush would overwrite them.
        if not any(isinstance(state_dict.get(key), ShardedTensor | DTensor) for key in states):
            self.lookup.flush()
        self.lookup.purge()
        for key, state in states.items():
            if key in state_dict and not state.table.is_dense:
                load_pieces(state.table.name, state.table.shape, state.list_pieces(), state_dict[key])
                state_dict[key] = state.weight.data
        self._optimizer.zero_grad()  # Accumulated gradients belong to the replaced rows.

    def create_context(self) -> StepContext:
        return StepContext()

    @run_eagerly
    def input_dist(
        self, ctx: StepContext, features: KeyedJaggedTensor, routing_keys: Tensor | None = None
    ) -> KJTListSplitsAwaitable:
        """`routing_keys` has the index of each raw id's shard. Only tables that are not `is_hashed` read it."""
        with create_profiler_range("shardwright::build_requests"):
            if list(map(_get_requires_grad, self._weights)) != self._trainable_flags and torch.is_grad_enabled():
                self._reject_changed_flags()
            if type(features) is not KeyedJaggedTensor:
                features = maybe_td_to_kjt(features)
            if self._free_features_storage_early or self.clones_batches:
                features = clone_batch(features)
            if features.variable_stride_per_key():
                ctx.variable_batch, features = features, pad_variable_batch(features)
                ctx.stream_tensors += (
                    features.values(),
                    ctx.variable_batch.lengths(),
                    ctx.variable_batch.inverse_indices()[1],
                )
            if not features.stride():
                ctx.has_no_samples, features = True, add_empty_sample(features)
            ctx.layout = self.layout
            ctx.features = features
            ctx.has_pending_weights = self.has_late_weights
            dispatcher = self.dispatcher
            ctx.inputs = dispatcher.reader.read_batch(features, routing_keys)
            if not self.layout.is_pooled:
                ctx.route_entry_counts = dispatcher.reader.count_route_entries(features)
            request = dispatcher.send_requests(ctx)
            if self._prefetches_on_arrival:
                request = Deferred(self._prefetch_on_arrival, ctx, request)
                if self.layout.is_local:  # The rows are here already.
                    request = NoWait(request.wait())
            return KJTListSplitsAwaitable([request], ctx)

    @run_eagerly
    def _prefetch_on_arrival(self, ctx: StepContext, request: Any) -> Any:
        """A pipeline awaits the counts a step early, on its input stream, but the ids only in the forward pass."""
        features = request.wait().wait()
        with create_profiler_range("shardwright::prefetch"):
            self.lookup.prefetch_adaptive_caches(ctx.received)
        return NoWait(features)

    def _reject_changed_flags(self) -> None:
        """Frozen tables have TBEs of their own, so the flag cannot change after sharding."""
        state = next(each for each in self.table_states.values() if each.weight.requires_grad == each.table.is_frozen)
        raise RuntimeError(
            f"requires_grad of table {state.table.name!r} changed to {state.weight.requires_grad} after sharding. "
            "Set it before sharding, or evaluate under torch.no_grad()."
        )

    @run_eagerly
    def prefetch(self, dist_input: KJTList, forward_stream: Any = None, ctx: StepContext | None = None) -> None:
        if ctx is not None:
            with create_profiler_range("shardwright::prefetch"):
                self.lookup.prefetch_rows(ctx.received, forward_stream)

    def _look_up(self, ctx: StepContext, dist_input: KJTList) -> list[Tensor]:
        with create_profiler_range("shardwright::look_up"):
            ctx.wait_for_received()
            if ctx.layout is not self.layout:
                raise RuntimeError("The batch was routed before reshard. Drain the training pipeline first.")
            if ctx.has_pending_weights:
                self.dispatcher.deliver_weights(ctx, dist_input[0])
            return self.lookup.look_up(ctx.received)

    def _send_replies(self, ctx: StepContext, output: list[Tensor]) -> LazyAwaitable[Any]:
        with create_profiler_range("shardwright::send_replies"):
            get_matrices = self.dispatcher.send_replies(ctx, output)
            if self.hooks.post_lookup_fn or self.hooks.post_output_dist_fn:
                self.hooks.finish_forward()
            return LazyOutput(self._create_output, ctx, get_matrices)

    compute = run_eagerly(_look_up)
    output_dist = run_eagerly(_send_replies)

    @run_eagerly
    def compute_and_output_dist(self, ctx: StepContext, input: KJTList) -> LazyAwaitable[Any]:
        return self._send_replies(ctx, self._look_up(ctx, input))

    def clip_gradient(self, output: Tensor, limit: Tensor | float) -> None:
        """Clip the gradient of `output` as FBGEMM would: value by value, after the division by the number of ranks."""

        def clip(gradient: Tensor | None) -> Tensor | None:
            bound = limit * self.dispatcher.get_gradient_divisor()
            return None if gradient is None else gradient.clamp(-bound, bound)  # type: ignore[arg-type]

        if output.requires_grad:
            output.register_hook(clip)


def _create_table_states(layout: CollectionLayout, lookup: StackedLookup) -> dict[str, TableState]:
    local_shards: dict[str, list[LocalShard]] = {table.name: [] for table in layout.tables}
    for stack in lookup.stacks:
        weights, optimizer_state = stack.get_weights(), stack.get_optimizer_state()
        for shard in stack.shards:
            local_shards[shard.table_name].append(LocalShard(stack, shard, weights, optimizer_state))
    specs = (table.sharding.sharding_spec for table in layout.tables if not table.is_dense)
    planned_placements = {shard.placement.rank(): shard.placement for spec in specs for shard in spec.shards}

    @cache  # Parsing a placement is most of the cost of a shard.
    def get_placement(rank: int, device: torch.device | None) -> Any:
        global_rank = layout.group.global_ranks[rank]
        if device is None:
            device = layout.device if layout.device.type == "meta" else planned_placements[global_rank].device()
        return ShardMetadata([0], [0], f"rank:{global_rank}/{device}").placement

    return {
        table.name: TableState(
            table,
            [stacked.block for stacked in layout.blocks[table.name]],
            sorted(local_shards[table.name], key=lambda local: local.shard.column_offset),
            layout.group,
            get_placement,
        )
        for table in layout.tables
    }
