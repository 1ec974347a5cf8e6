"""Saves and loads a collection's ZCH tables, under TorchRec's keys.

A load only validates the tables. Ids and rows move at the next batch. Until then weights and optimizer state stay as
the checkpoint had them, so either may load first, and a new save is consistent.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed.types import Shard, ShardedTensor, ShardedTensorMetadata, ShardMetadata, TensorProperties

from ...kernels import private
from ...kernels.collectives import all_gather_objects
from ..collections.snapshots import copyable
from .collectives import TableProcessGroup
from .hash_record import compute_hash_record, explain_hash_change
from .rank_state import TableState, select_table_states
from .remapper import Remapper
from .reshard import CheckpointError, RowMove, relocate_entries
from .shard import ZchShard, get_per_slot_state
from .validation import check_hash_range, fit_entries, is_in_place


class ZchCheckpointer:
    """Hooks into `owner`, which has each shard's module at `_managed_collision_modules.<table>`."""

    def __init__(
        self, owner: nn.Module, shards: Sequence[ZchShard], remapper: Remapper, group: dist.ProcessGroup
    ) -> None:
        self._shards, self._remapper, self._group = shards, remapper, group
        self._movable_shards = [shard for shard in shards if shard.is_movable]
        self._per_slot_state = {
            f"{private.ZCH_MODULES}.{shard.name}.{key}": (shard, tensor, _create_sharded_tensor(shard, tensor, group))
            for shard in shards
            for key, tensor in get_per_slot_state(shard.module).items()
        }
        self.rank_state: dict[str, TableState] = {}  # Of the last load; `finalize_load` consumes it.
        self.row_moves: list[RowMove] = []  # Their optimizer state may be loaded later, and must then follow.
        self._includes_optimizer = False
        self._recorded_load_count = self._finalized_load_count = 0
        self._tables_in_place: set[str] = set()  # The last load left nothing to move in them.
        for shard in shards:
            if shard.is_movable or not shard.row_count:  # TorchRec's check refuses most other numbers of shards.
                shard.module.validate_state = lambda: None
        for shard in self._movable_shards:
            _write_segments(shard)
        self._step_buffers = [private.saved_step(shard.module) for shard in self._movable_shards]
        self._finalized_versions = self._validated_versions = self._get_versions()
        owner.register_state_dict_post_hook(lambda *args: self._save_tables(*args))
        owner.register_load_state_dict_pre_hook(self._select_local_rows)
        owner.register_load_state_dict_post_hook(lambda *_: self._validate_tables())

    def _get_versions(self) -> list[int]:
        # `torch.distributed.checkpoint.load` writes into the live buffers and calls no hook, but every write raises a
        # tensor's version. Every rank loads the step, and training advances it without raising its version.
        return [self._recorded_load_count, *map(private.write_count, self._step_buffers)]

    def _save_tables(self, _owner: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
        if any(move.has_stale_state() for move in self.row_moves):  # Moving it is a collective; saving is not.
            raise CheckpointError(
                "The optimizer was loaded after a batch had moved the ZCH rows, so its state has not moved with them. "
                "Run a training step before saving, or load the optimizer before the first batch."
            )
        state.update({prefix + key: sharded for key, (_, _, sharded) in self._per_slot_state.items()})

    def _select_local_rows(self, _owner: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        self._recorded_load_count += any(prefix + key in state for key in self._per_slot_state)
        for key, (shard, tensor, _sharded) in self._per_slot_state.items():
            value = state.get(prefix + key)
            if isinstance(value, ShardedTensor):
                state[prefix + key] = next((local.tensor for local in value.local_shards()), tensor[:0])
            elif isinstance(value, Tensor) and len(value) == shard.table_row_count:  # From the unsharded model.
                state[prefix + key] = value[shard.first_row : shard.first_row + shard.row_count]

    def has_pending_load(self) -> bool:
        return self._get_versions() != self._finalized_versions

    def record_load(self, includes_optimizer: bool) -> None:
        """Record a load that wrote into the buffers' memory directly."""
        self._recorded_load_count += 1
        self._includes_optimizer = includes_optimizer

    def _validate_tables(self) -> None:
        if self._get_versions() == self._validated_versions:
            return
        problems, dropped_counts, self._tables_in_place = [], {}, set()
        for shard in (shard for shard in self._movable_shards if shard.is_member):
            try:
                if problem := explain_hash_change(shard.module, private.shard_boundaries(shard.module)):
                    raise CheckpointError(problem)
                check_hash_range(shard, group := TableProcessGroup(shard, self._group))
                if is_in_place(shard, group, shard.even_boundaries):
                    self._tables_in_place.add(shard.name)
                else:
                    dropped_counts[shard.name] = fit_entries(shard, group)
            except CheckpointError as error:
                problems.append(f"ZCH table {shard.name!r} cannot be loaded: {error}.")
        rank_problems = all_gather_objects(problems, self._group, self._shards[0].device)
        if problems := sorted({problem for problems in rank_problems for problem in problems}):
            raise CheckpointError("\n".join(problems))
        self._validated_versions = self._get_versions()
        for shard in self._movable_shards:
            if count := dropped_counts.get(shard.name):
                shard.dropped_on_load += count * (shard.first_row == 0)
                warnings.warn(
                    f"ZCH table {shard.name!r} was full and each of its {len(shard.row_counts)} shards reserves a "
                    f"slot, so loading it evicted its {count} lowest-scored ids.",
                    stacklevel=2,
                )

    def finalize_load(self) -> int:
        """If the tables were loaded since the last call, send every id and row to its rank. Return the load count."""
        if self._get_versions() == self._finalized_versions:
            return self._finalized_load_count
        self._synchronize_device()
        self._validate_tables()
        self.row_moves = []
        self.invalidate_caches()
        states, self.rank_state = select_table_states(self.rank_state, self._shards, self._group), {}
        for shard in self._movable_shards:
            if shard.is_member and not self._restore_hash_boundaries(shard, states.get(shard.name)):
                states.pop(shard.name, None)
                self._reshard_table(shard)
        self._remapper.resume({name: state["history"] for name, state in states.items()})
        for shard in self._movable_shards:
            _write_segments(shard)
        self._synchronize_device()
        self._finalized_versions = self._get_versions()
        self._includes_optimizer = False
        self._finalized_load_count += 1
        return self._finalized_load_count

    def _restore_hash_boundaries(self, shard: ZchShard, state: TableState | None) -> bool:
        """Adopt the stored boundaries if they route every loaded id to its present rank. An earlier load moves them."""
        if state is None:
            return False
        boundaries = shard.even_boundaries.new_tensor(state["hash_boundaries"])
        if torch.equal(boundaries, shard.even_boundaries):
            is_valid = shard.name in self._tables_in_place
        else:
            is_valid = is_in_place(shard, TableProcessGroup(shard, self._group), boundaries)
        if is_valid:
            shard.set_hash_boundaries(boundaries)
        return is_valid

    def _reshard_table(self, shard: ZchShard) -> None:
        if shard.name in self._tables_in_place:
            shard.set_hash_boundaries(shard.even_boundaries)
        elif (move := relocate_entries(shard, TableProcessGroup(shard, self._group))) and not self._includes_optimizer:
            self.row_moves.append(move)

    def invalidate_caches(self) -> None:
        for store in {shard.tbe: shard.store for shard in self._shards}.values():
            if store is not None:
                store.invalidate_cache()

    def _synchronize_device(self) -> None:
        """A training pipeline calls the module on streams of its own."""
        device = self._shards[0].device
        torch.get_device_module(device).synchronize(device)

    def move_optimizer_state(self) -> None:
        """Before training, move the optimizer state that was loaded after its rows had moved."""
        while self.row_moves:
            self.row_moves.pop().move_stale_state()


def _create_sharded_tensor(shard: ZchShard, tensor: Tensor, group: dist.ProcessGroup) -> ShardedTensor:
    trailing_shape, rank = list(tensor.shape[1:]), dist.get_rank()

    def describe_rows(offset: int, size: int, placement: Any) -> ShardMetadata:
        return ShardMetadata([offset] + [0] * len(trailing_shape), [size, *trailing_shape], placement)

    metadata = [describe_rows(part.shard_offsets[0], part.shard_sizes[0], part.placement) for part in shard.placements]
    if shard.is_member:
        local_shard = Shard(tensor.detach(), metadata[shard.member_index])
    else:  # `torch.distributed.checkpoint` takes a rank without a shard for the reader of an old format.
        metadata.append(describe_rows(shard.table_row_count, 0, f"rank:{rank}/cpu"))
        local_shard = Shard(torch.empty(0, *trailing_shape, dtype=tensor.dtype, device="cpu"), metadata[-1])
    size = torch.Size([shard.table_row_count, *trailing_shape])
    table_metadata = ShardedTensorMetadata(metadata, size, TensorProperties(tensor.dtype))
    return copyable(private.sharded_tensor([local_shard], table_metadata, process_group=group))


def _write_segments(shard: ZchShard) -> None:
    """Fill TorchRec's list of the rows at which the table may be split, which it pads with -1.

    Listing only the two ends makes TorchRec's row-wise sharder refuse the checkpoint, whose ids its routing would not
    find. The last two entries are the hash record.
    """
    segments = private.shard_boundaries(shard.module)
    segments.fill_(-1)
    segments[0], segments[1] = 0, shard.table_row_count
    if not segments.is_meta:
        segments[-2], segments[-1] = compute_hash_record(shard.module)
