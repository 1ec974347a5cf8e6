"""TorchRec's lookup hooks and delta tracker, for tables that are stacked in TBEs.

A recorded id is a local row, as in TorchRec: an index into this rank's rows of the table, in ascending order.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_lookup import GroupedEmbeddingsLookup
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec
from torchrec.distributed.model_tracker.types import TrackingMode

from ..kernels.cache.tbe import AdaptiveCacheTbe

_STATE_DIFFERENCE_MODES = TrackingMode.MOMENTUM_DIFF, TrackingMode.ROWWISE_ADAGRAD


@dataclass(frozen=True, eq=False)
class TrackedShard:
    """A rank's rows of one column block of a table. The tensors are views of the TBE's."""

    table_name: str
    first_row: int  # In the stack.
    column_offset: int
    weights: Tensor
    optimizer_state: Tensor | None  # `momentum1`, with one entry or one row for each row of `weights`.
    adaptive_cache: AdaptiveCacheTbe | None = None  # It may hold newer optimizer state.


class LookupHooks:
    """Runs the functions registered on one sharded collection.

    `table_attribute_name` is "embedding_bags" or "embeddings". `get_stacks` returns each stack's TBE and shards.
    """

    def __init__(
        self,
        collection: nn.Module,
        table_attribute_name: str,
        feature_names: Mapping[str, Sequence[str]],
        get_stacks: Callable[[], Sequence[tuple[nn.Module | None, Sequence[TrackedShard]]]],
    ) -> None:
        self.collection = collection
        self.post_lookup_fn: Callable[..., None] | None = None
        self.post_output_dist_fn: Callable[[], None] | None = None
        self.shards: list[TrackedShard] = []
        self._table_attribute_name = table_attribute_name
        self._feature_names = feature_names
        self._get_stacks = get_stacks
        self._is_sequence = table_attribute_name == "embeddings"
        self._tracker: Any = None
        self._hook_handles: list[Any] = []
        self._pending: dict[TrackedShard, list[tuple[Tensor, Tensor | None]]] = defaultdict(list)

    def register_post_lookup_fn(self, record_fn: Callable[..., None]) -> None:
        self._tracker = _get_delta_tracker(record_fn)
        is_first = self.post_lookup_fn is None
        self.post_lookup_fn = record_fn
        if is_first:
            self.attach_to_stacks()

    def register_post_output_dist_fn(self, record_fn: Callable[[], None]) -> None:
        self.post_output_dist_fn = record_fn

    def register_optimizer_state_fn(self, record_fn: Callable[..., None]) -> None:
        """The delta tracker calls this once for each kernel, in the modes that read optimizer state."""
        tracker = _get_delta_tracker(record_fn)
        if tracker is None:
            raise NotImplementedError(
                "register_optim_state_tracker_fn accepts only ModelDeltaTrackerTrec.record_lookup. "
                "Use register_post_lookup_tracker_fn on the sharded collection."
            )
        if tracker is self._tracker:
            return
        self.register_post_lookup_fn(record_fn)
        needs_row_state = _get_mode(tracker) in _STATE_DIFFERENCE_MODES
        for shard in self.shards:
            state = shard.optimizer_state
            if self._get_table_fqn(shard.table_name) and (state is None or (needs_row_state and state.dim() != 1)):
                raise ValueError(
                    f"{_get_mode(tracker)} needs {'row-wise ' if needs_row_state else ''}state of a fused optimizer, "
                    f"which table {shard.table_name!r} lacks. Use TrackingMode.ID_ONLY, or add it to fqns_to_skip."
                )
        tracker.get_latest = partial(_get_latest_states, tracker, [*_get_attached_hooks(tracker), self])

    def attach_to_stacks(self) -> None:
        """Hook the current TBEs, if a function is registered. Call it again after they were rebuilt."""
        if self.post_lookup_fn is None:
            return
        self.shards = []
        while self._hook_handles:
            self._hook_handles.pop().remove()
        for tbe, shards in self._get_stacks():
            self.shards += shards
            if tbe is not None:
                hook = partial(self._record_lookup, shards)
                self._hook_handles.append(tbe.register_forward_hook(hook, with_kwargs=True))
                vars(tbe).setdefault("row_reset_hooks", []).append(partial(self._record_stack_rows, shards))

    def _record_lookup(self, shards: Sequence[TrackedShard], _tbe: Any, args: Any, kwargs: Any, output: Tensor) -> None:
        vectors = output.detach().view(-1, shards[0].weights.shape[1]) if self._is_sequence else None
        self._record_stack_rows(shards, args[0] if args else kwargs["indices"], vectors)

    def _record_stack_rows(self, shards: Sequence[TrackedShard], rows: Tensor, vectors: Tensor | None = None) -> None:
        rows, order = rows.long().sort()
        bounds = rows.new_tensor([(shard.first_row, shard.first_row + len(shard.weights)) for shard in shards])
        for shard, (start, end) in zip(shards, torch.searchsorted(rows, bounds).tolist()):
            shard_vectors = None if vectors is None else vectors[order[start:end]]
            self.record_rows(shard, rows[start:end] - shard.first_row, shard_vectors)

    def record_rows(self, shard: TrackedShard, rows: Tensor, vectors: Tensor | None = None) -> None:
        """Record `rows` of `shard` that were looked up, giving `vectors`, or were reinitialized.

        The lookup's output is used where possible, since a cache may hold newer values than `shard.weights`.
        """
        if vectors is None and self._is_sequence:
            vectors = shard.weights[rows.to(shard.weights.device)].to(rows.device)
        self._pending[shard].append((rows.long(), None if vectors is None else vectors.float()))

    @torch.no_grad()
    def finish_forward(self) -> None:
        """Pass the rows recorded since the last call to the registered functions."""
        for table_name, shards in _group_by_table(list(self._pending)).items():
            # All column blocks of a table on a rank are read at the same rows.
            blocks = [_deduplicate_rows(self._pending.pop(shard)) for shard in shards]
            rows = blocks[0][0]
            vectors = torch.cat([block for _, block in blocks], dim=1)
            if self._tracker is not None:
                self._append_to_tracker(table_name, shards, rows, vectors)
            elif self.post_lookup_fn is not None:
                features = KeyedJaggedTensor([self._feature_names[table_name][0]], rows, lengths=torch.ones_like(rows))
                self.post_lookup_fn(features, vectors, self.collection, None)
        if self.post_output_dist_fn is not None:
            self.post_output_dist_fn()

    def _append_to_tracker(self, table_name: str, shards: list[TrackedShard], rows: Tensor, vectors: Tensor) -> None:
        """`record_lookup` would credit a feature that several tables share to the first of them alone."""
        if (fqn := self._get_table_fqn(table_name)) is None:
            return
        mode = _get_mode(self._tracker)
        states = vectors if mode == TrackingMode.EMBEDDING else None
        if mode == TrackingMode.MOMENTUM_LAST:
            states = _read_optimizer_state(shards, rows).norm(dim=1)
        elif mode in _STATE_DIFFERENCE_MODES:
            states = _read_optimizer_state(shards, rows).mean(dim=1)
        self._tracker.store.append(batch_idx=self._tracker.curr_batch_idx, fqn=fqn, ids=rows, states=states)

    def _get_table_fqn(self, table_name: str) -> str | None:
        """None for a table in `fqns_to_skip`. `table_to_fqn` confuses equal names in different collections."""
        relative_fqn = f"{self._table_attribute_name}.{table_name}"
        known_fqn = self._tracker.table_to_fqn.get(table_name)
        if known_fqn in (None, relative_fqn):
            return known_fqn
        (path,) = (path for path, module in self._tracker.tracked_modules.items() if module is self.collection)
        return f"{path}.{relative_fqn}"

    def get_row_states(self) -> dict[str, Tensor]:
        """The row-wise optimizer state of each tracked table, by FQN."""
        return {
            fqn: _read_optimizer_state(shards, None).mean(dim=1)
            for table_name, shards in _group_by_table(self.shards).items()
            if (fqn := self._get_table_fqn(table_name))
        }


def _get_delta_tracker(record_fn: Callable[..., None]) -> ModelDeltaTrackerTrec | None:
    is_stock_method = getattr(record_fn, "__func__", None) is ModelDeltaTrackerTrec.record_lookup
    return record_fn.__self__ if is_stock_method else None  # type: ignore[attr-defined]


_get_mode = attrgetter("_mode")


def _get_attached_hooks(tracker: Any) -> list[LookupHooks]:
    return tracker.get_latest.args[1] if isinstance(tracker.get_latest, partial) else []


def _get_latest_states(tracker: Any, attached_hooks: list[LookupHooks]) -> dict[str, Tensor]:
    """Replaces `tracker.get_latest`, which still reads the collections of TorchRec's sharders."""
    collections = [hooks.collection for hooks in attached_hooks]
    stock_modules = {path: module for path, module in tracker.tracked_modules.items() if module not in collections}
    states = type(tracker).get_latest(SimpleNamespace(tracked_modules=stock_modules, table_to_fqn=tracker.table_to_fqn))
    for hooks in attached_hooks:
        states |= hooks.get_row_states()
    return states


def _group_by_table(shards: Sequence[TrackedShard]) -> dict[str, list[TrackedShard]]:
    shards_by_table = defaultdict(list)
    for shard in sorted(shards, key=attrgetter("column_offset")):
        shards_by_table[shard.table_name].append(shard)
    return shards_by_table


def _deduplicate_rows(records: list[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, Tensor]:
    """The distinct rows in ascending order, and their vectors (with no columns for pooled tables)."""
    rows, inverse_indices = torch.cat([rows for rows, _ in records]).unique(return_inverse=True)
    vectors = [vectors for _, vectors in records if vectors is not None]
    if not vectors:
        return rows, torch.empty(len(rows), 0, device=rows.device)
    positions = torch.arange(len(inverse_indices), device=rows.device)
    first_positions = torch.zeros_like(rows).scatter_reduce_(0, inverse_indices, positions, "amin", include_self=False)
    return rows, torch.cat(vectors)[first_positions]


def _read_optimizer_state(shards: Sequence[TrackedShard], rows: Tensor | None) -> Tensor:
    """The state of `rows` (None for all), with the column blocks side by side."""
    for shard in shards:
        if shard.adaptive_cache is not None:
            shard.adaptive_cache.write_back_rows(None if rows is None else rows + shard.first_row)
    states = [shard.optimizer_state for shard in shards if shard.optimizer_state is not None]
    if rows is not None:
        states = [state[rows.to(state.device)].to(rows.device) for state in states]
    return torch.column_stack(states).float()


def reject_raw_id_tracker(*_: Any) -> None:
    raise NotImplementedError(
        "raw_id_tracker_config is not supported by Shardwright's ZCH sharders. "
        "Use TorchRec's ManagedCollisionEmbeddingBagCollectionSharder or ManagedCollisionEmbeddingCollectionSharder."
    )


@GroupedEmbeddingsLookup.register
class TrackedLookup(nn.Module):
    """Base of an entry of a collection's `_lookups`. The trackers skip entries that are not of TorchRec's types."""

    hooks: LookupHooks
    # The trackers register once for each kernel. This placeholder has no tables, so other traversals find nothing.
    _emb_modules = (
        SimpleNamespace(_config=SimpleNamespace(embedding_tables=()), init_raw_id_tracker=reject_raw_id_tracker),
    )

    def register_optim_state_tracker_fn(self, record_fn: Callable[..., None]) -> None:
        self.hooks.register_optimizer_state_fn(record_fn)


def forward_hook_registration(wrapper: Any, collection: Any) -> None:
    """Make functions that are registered on a ZCH or feature-processed `wrapper` run in its inner `collection`."""
    wrapper.register_post_lookup_tracker_fn = collection.register_post_lookup_tracker_fn
    wrapper.register_post_odist_tracker_fn = collection.register_post_odist_tracker_fn


def create_tracked_shard(
    tbe: Any, table_index: int, rows: slice, table_name: str, column_offset: int = 0
) -> TrackedShard:
    """The shard that occupies `rows` of the TBE's table `table_index`. A dense TBE has no optimizer state."""
    is_stateless = getattr(tbe, "optimizer", None) in (None, EmbOptimType.NONE, EmbOptimType.EXACT_SGD)
    state = None if is_stateless else tbe.split_optimizer_states()[table_index][0][rows]
    weights = tbe.split_embedding_weights()[table_index].detach()[rows]
    return TrackedShard(
        table_name, rows.start, column_offset, weights, state, tbe if isinstance(tbe, AdaptiveCacheTbe) else None
    )
