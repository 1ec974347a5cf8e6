"""Matches a model's state dict with a checkpoint's."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.modules.mc_modules import ManagedCollisionModule

from ...kernels import private
from ...kernels.zch import slots
from ..collections.blocks import Block, blocks_of
from ..walk import named_modules
from ..zch.hash_record import compute_hash_record, explain_hash_change, has_hash_record
from ..zch.tables import ShardedZchTables
from ..zch.validation import explain_frozen_overflow
from .layout import CHUNK_BYTES, MODEL, KeyPath, describe_key, flatten_state, get_table_name, get_tensor_shape
from .loading import LoadPlan
from .reader import CheckpointReader


def find_zch_tables(model: nn.Module) -> list[ShardedZchTables]:
    return [module for _, module in named_modules(model) if isinstance(module, ShardedZchTables)]


def _find_zch_modules(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """Each ZCH module, by the key of its list of shard boundaries."""
    modules_by_pointer = {
        private.shard_boundaries(module).data_ptr(): module
        for _, module in named_modules(model)
        if isinstance(module, ManagedCollisionModule) and private.ZCH_REPLICATED[0] in module.state_dict()
    }
    return {
        key: modules_by_pointer[pointer]
        for key, value in state.items()
        if (pointer := _get_data_pointer(value)) in modules_by_pointer
    }


def collect_hash_records(model: nn.Module, state: Mapping[str, Any]) -> dict[str, list[int]]:
    """Return the records that are not in the model's `state`, which has them only under our sharders."""
    zch_modules = _find_zch_modules(model, state).items()
    return {
        key: compute_hash_record(module)
        for key, module in zch_modules
        if slots.has_plain_columns(module) and not has_hash_record(state[key])
    }


class WeightMatcher:
    """`grown_keys` has the keys of the tables with more rows than were saved, and `new_keys` those not saved."""

    def __init__(self, plan: LoadPlan, model: nn.Module) -> None:
        self._plan, self._reader, self._validation = plan, plan.reader, plan.validation
        self._values = flatten_state({MODEL: plan.state[MODEL]})
        self.new_keys = {path[1] for path in self._values if path not in self._reader.entries}
        self.grown_keys: set[str] = set()
        self.zch_keys: set[str] = set()  # The weights of ZCH tables.
        modules = [module for _, module in named_modules(model)]
        self._plain_table_pointers = {
            module.weight.data_ptr() for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        }
        self._shards = {shard.module: shard for tables in find_zch_tables(model) for shard in tables.shards.values()}
        zch_modules = {(MODEL, key): module for key, module in _find_zch_modules(model, plan.state[MODEL]).items()}
        for path, value in self._values.items():
            if path[1] in self.new_keys:
                self._validation.growth.append(
                    f"{_describe_zch_key(path[1]) or describe_key(path[1])} is not in the checkpoint."
                )
            elif path not in zch_modules:
                with plan.attribute_problems(MODEL, path[1]):
                    self._match(path, value)
        for path, module in zch_modules.items():
            if path[1] not in self.new_keys:
                with plan.attribute_problems(MODEL, path[1]):
                    self._match_zch(path, module)

    def _match(self, path: KeyPath, value: Any) -> None:
        key, zch_description = path[1], _describe_zch_key(path[1])
        is_table = bool(get_table_name(key)) or _get_data_pointer(value) in self._plain_table_pointers
        self._plan.add_copy(
            path, value, zch_description or describe_key(key), may_grow=is_table or bool(zch_description)
        )
        saved_shape = self._reader.get_shape(path)
        if is_table and saved_shape and saved_shape[0] < get_tensor_shape(value)[0]:
            self.grown_keys.add(key)
            self._validation.growth.append(
                f"{describe_key(key)} grew from {saved_shape[0]:,} to {get_tensor_shape(value)[0]:,} rows."
            )

    def _match_zch(self, boundaries_path: KeyPath, module: Any) -> None:
        """`boundaries_path` is the path of the module's list of shard boundaries."""
        reader, validation, name = self._reader, self._validation, _describe_zch_key(boundaries_path[1])
        prefix, current_boundaries = boundaries_path[1].rpartition(".")[0], private.shard_boundaries(module)
        columns = {
            key: (MODEL, f"{prefix}.{key}") for key in module.state_dict() if not key.endswith(private.ZCH_REPLICATED)
        }
        validation.used_paths.add(boundaries_path)
        if not columns or any(path not in reader.entries for path in columns.values()):
            validation.problems.append(f"{name} was saved by another kind of module or eviction policy.")
            return
        first_path = next(iter(columns.values()))
        saved_size, current_size, boundaries = (
            reader.entries[first_path].size[0],
            get_tensor_shape(self._values[first_path])[0],
            reader.read_value(boundaries_path),
        )
        is_movable, has_our_sharder = slots.has_plain_columns(module), module in self._shards
        if is_movable:
            if record := reader.notes.hashes.get(boundaries_path[1]):
                boundaries[-2], boundaries[-1] = record
            self._check_hash(name, module, boundaries, reader.get_chunk_boundaries(first_path, 0))
        if (
            is_movable
            and has_our_sharder
            and (shard := self._shards[module]).is_frozen
            and sum(shard.capacities) < saved_size - 1
        ):
            ids = next(
                path for key, path in columns.items() if module.get_buffer(key) is slots.get_columns(module)["ids"]
            )
            if problem := explain_frozen_overflow(shard, _count_ids(reader, ids)):
                validation.problems.append(f"{name} cannot be loaded: {problem}.")
        is_unsharded = int(current_boundaries[1]) == current_size
        if is_movable and not (
            has_our_sharder or is_unsharded or torch.equal(boundaries.clamp(min=-1), current_boundaries.cpu())
        ):
            validation.problems.append(
                f"{name} was saved on other shards, where TorchRec's sharder would not find its ids. "
                "Use Shardwright's sharders, or export the checkpoint."
            )
        elif saved_size < current_size and not is_movable:
            validation.problems.append(
                f"{name} cannot grow: {type(module).__name__} decides the slot of each id itself."
            )
        elif saved_size < current_size:
            self._add_slots(prefix, columns, module, saved_size, current_size)
        if not is_movable:  # The module checks the boundaries itself.
            self._plan.add_copy(boundaries_path, current_boundaries, name)

    def _check_hash(self, name: str, module: Any, boundaries: Tensor, chunk_boundaries: list[int]) -> None:
        # Only earlier versions of our sharders list fewer boundaries than shards, and they noted any hash's size.
        records_hash_size = not self._reader.is_own and len(chunk_boundaries) > int((boundaries >= 0).sum())
        if problem := explain_hash_change(module, boundaries, records_hash_size):
            self._validation.problems.append(f"{name} cannot be loaded: {problem}.")
        elif private.input_hash_func(module) is not None and not has_hash_record(boundaries):
            self._validation.warnings.append(
                f"{name} has an input_hash_func, and this checkpoint does not record which one it was trained with. "
                "If it was another, its ids now get other embeddings."
            )

    def _add_slots(
        self, prefix: str, columns: dict[str, KeyPath], module: Any, saved_size: int, current_size: int
    ) -> None:
        """The new entries are empty. The last entry and row serve ids without a slot, so they go to the new end."""
        table = slots.get_columns(module)
        roles = {id(tensor): role for role, tensor in table.items()}
        for key, path in columns.items():
            role = roles[id(module.get_buffer(key))]
            for block in blocks_of(self._values[path]):
                self._plan.steps.append(partial(_clear_new_entries, block, role, saved_size))
                if role != "slots":
                    self._plan.steps.append(partial(repeat_last_row, self._reader, path, block, current_size))
        collection, _, name = prefix.rpartition(f"{private.ZCH_MODULES}.")
        owner = collection.rstrip(".").rpartition(".")[0]
        for key in [key for key in self.grown_keys if key.startswith(owner) and get_table_name(key) == name]:
            self.zch_keys.add(key)
            for block in blocks_of(self._values[MODEL, key]):
                self._plan.steps.append(partial(repeat_last_row, self._reader, (MODEL, key), block, current_size))


def repeat_last_row(reader: CheckpointReader, path: KeyPath, block: Block, row_count: int) -> None:
    """Read the saved tensor's last row into the last of `row_count` rows, if `block` has that."""
    if block.tensor.numel() and block.offsets[0] + len(block.tensor) == row_count:
        reader.read_block(path, Block((reader.entries[path].size[0] - 1, *block.offsets[1:]), block.tensor[-1:]))


def _count_ids(reader: CheckpointReader, path: KeyPath) -> int:
    row_count, chunk_size, count = reader.entries[path].size[0], CHUNK_BYTES // torch.int64.itemsize, 0
    for start in range(0, row_count, chunk_size):
        ids = torch.empty(min(chunk_size, row_count - start), dtype=torch.int64, device="cpu")
        reader.read_block(path, Block((start,), ids))
        count += int((ids != slots.EMPTY).count_nonzero())
    return count


def _clear_new_entries(block: Block, role: str, saved_slot_count: int) -> None:
    (first_row,), column = block
    new_entries = column[max(0, saved_slot_count - first_row) :]
    if role == "slots":
        torch.arange(first_row + len(column) - len(new_entries), first_row + len(column), out=new_entries)
    else:
        new_entries.fill_(slots.EMPTY if role == "ids" else 0)


def _get_data_pointer(value: Any) -> int | None:
    return value.data_ptr() or None if type(value) in (Tensor, nn.Parameter) else None


def _describe_zch_key(key: str) -> str:
    _, separator, rest = key.partition(f"{private.ZCH_MODULES}.")
    return f"ZCH table {rest.partition('.')[0]!r}" if separator else ""
