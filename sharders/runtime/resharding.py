"""Moves a collection's weights and optimizer state to a new plan, for `DistributedModelParallel.reshard`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torchrec.distributed.types import ParameterSharding
from torchrec.distributed.utils import add_params_from_parameter_sharding, convert_to_fbgemm_types

from ...kernels.collectives import all_gather_objects
from ...kernels.private import get_in_backward_optimizers
from ..collections.pretrained import with_peers
from ..optim.optimizer import set_tbe_step
from .collectives import start_all_to_all
from .layout import CollectionLayout
from .state import TableState
from .strategies import ColumnBlock, get_strategy
from .tables import STACKED_KERNELS, TableSpec

CHUNK_ELEMENT_COUNT = 2**24  # In one all-to-all, over all ranks.
_WEIGHTS = "weights"


class _TensorSpec(NamedTuple):
    """A table's weights, or one of its optimizer states."""

    name: str
    is_row_wise: bool
    dtype: torch.dtype


def reshard_collection(collection: Any, changed_shardings: Mapping[str, ParameterSharding]) -> None:
    """Rebuild a `ShardedCollection`. Every rank passes the same `changed_shardings`, which are checked first."""
    old_layout, old_states, old_lookup = collection.layout, collection.table_states, collection.lookup
    tables = _replace_shardings(old_layout, changed_shardings)
    ((_, old_optimizer),) = collection.fused_optimizer.optimizers
    old_lookup.flush()
    local_summary = (
        {name: _list_tensor_specs(state) for name, state in old_states.items() if state.local_shards},
        [max((int(tbe.iter_cpu) for tbe in group.tbes), default=0) for group in old_optimizer.param_groups],
        old_optimizer.has_gradients,
    )
    group = with_peers(old_layout.group.process_group)
    summaries = all_gather_objects(local_summary, group, collection.device) if group else [local_summary]
    if any(has_gradients for *_, has_gradients in summaries):
        raise RuntimeError("reshard would lose accumulated gradients. Call step() or zero_grad() first.")
    tensor_specs = {name: specs for rank_specs, *_ in summaries for name, specs in rank_specs.items()}

    # The dense optimizer holds the replicas' parameters, so their TBEs stay.
    collection.build_runtime(tables, [stack for stack in old_lookup.stacks if stack.is_dense])
    collection.lookup.train(collection.training)
    for table in (table for table in tables if not table.is_dense):
        states = old_states[table.name], collection.table_states[table.name]
        for spec in tensor_specs[table.name]:
            _move_tensor(spec, old_layout, collection.layout, *states)
    collection.lookup.purge()
    step_counts = np.max([rank_step_counts for _, rank_step_counts, _ in summaries], axis=0).tolist()
    _retarget_optimizer(old_optimizer, collection, step_counts)


def _replace_shardings(layout: CollectionLayout, changed_shardings: Mapping[str, ParameterSharding]) -> list[TableSpec]:
    tables = {table.name: table for table in layout.tables}
    if layout.group.process_group is not layout.group.env.process_group or layout.tables[0].raw_id_routing:
        raise NotImplementedError(
            "reshard does not support ZCH collections or DMPCollection. Load a checkpoint under the new plan."
        )
    for name, sharding in changed_shardings.items():
        if name not in tables:
            raise ValueError(f"reshard got a sharding for table {name!r}; the collection has {list(tables)}.")
        if sharding.compute_kernel not in STACKED_KERNELS:
            raise NotImplementedError(f"reshard cannot move table {name!r} to the {sharding.compute_kernel} kernel.")
        fused_params = add_params_from_parameter_sharding(dict(tables[name].fused_params), sharding)
        table = replace(tables[name], sharding=sharding, fused_params=convert_to_fbgemm_types(fused_params))
        if table.is_dense != tables[name].is_dense:
            raise NotImplementedError(
                f"reshard cannot move table {name!r} to or from data_parallel, which the dense optimizer trains. "
                "Load a checkpoint under the new plan."
            )
        get_strategy(table).get_column_blocks(table, layout.group)  # Raises for invalid shards.
        tables[name] = tables[name] if table.is_dense else table
    return list(tables.values())


def _list_tensor_specs(state: TableState) -> list[_TensorSpec]:
    _, _, weights, optimizer_state = state.local_shards[0]
    tensors = {_WEIGHTS: weights, **optimizer_state}
    # "iter" is the TBE's step count.
    return [_TensorSpec(name, tensor.dim() == 1, tensor.dtype) for name, tensor in tensors.items() if name != "iter"]


def _get_local_blocks(state: TableState, name: str) -> dict[int, Tensor]:
    """This rank's rows of the tensor `name`, by column offset. Row-wise state has one column."""
    blocks = {}
    for _, shard, weights, optimizer_state in state.local_shards:
        rows = (weights if name == _WEIGHTS else optimizer_state[name]).data[shard.rows]
        blocks[shard.column_offset] = rows if rows.dim() == 2 else rows[:, None]
    return blocks


def _move_tensor(
    spec: _TensorSpec,
    old_layout: CollectionLayout,
    new_layout: CollectionLayout,
    old_state: TableState,
    new_state: TableState,
) -> None:
    """A new block's row-wise state is the mean over its columns of the old blocks' states."""
    sources, targets = _get_local_blocks(old_state, spec.name), _get_local_blocks(new_state, spec.name)
    for target in targets.values() if spec.is_row_wise else ():
        target.zero_()
    name = old_state.table.name
    for old, new in product(
        *([stacked.block for stacked in layout.blocks[name]] for layout in (old_layout, new_layout))
    ):
        start = max(old.column_offset, new.column_offset)
        stop = min(old.column_offset + old.width, new.column_offset + new.width)
        if start >= stop:
            continue
        old_columns, new_columns = (
            slice(0, 1) if spec.is_row_wise else slice(start - block.column_offset, stop - block.column_offset)
            for block in (old, new)
        )
        no_rows = torch.empty(0, old_columns.stop - old_columns.start, dtype=spec.dtype, device=new_layout.device)
        source = sources[old.column_offset][:, old_columns] if old.column_offset in sources else no_rows
        for first_row, rows in _transfer_rows(source, old, new, new_layout):
            target = targets[new.column_offset][first_row : first_row + len(rows), new_columns]
            if spec.is_row_wise:
                target.add_(rows.to(target.device), alpha=(stop - start) / new.width)
            else:
                target.copy_(rows)


def _transfer_rows(
    source: Tensor, old: ColumnBlock, new: ColumnBlock, layout: CollectionLayout
) -> Iterator[tuple[int, Tensor]]:
    """Yield each range of rows that this rank owns in `new`, with its first local row. `source` has those of `old`."""
    rank, world_size, row_count = layout.group.rank, layout.group.world_size, int(old.sizes.sum())
    chunk_bounds = [*range(0, row_count, max(1, CHUNK_ELEMENT_COUNT // source.shape[1])), row_count]
    bounds = np.unique(np.concatenate([old.starts, new.starts, chunk_bounds]))
    sizes = np.diff(bounds)
    (senders, source_rows), (receivers, target_rows) = (_locate_segments(block, bounds, rank) for block in (old, new))
    for first, last in pairwise(np.searchsorted(bounds, chunk_bounds)):
        segments = np.arange(first, last)
        for segment in segments[(senders[segments] == rank) & (receivers[segments] == rank)]:
            yield int(target_rows[segment]), source.narrow(0, int(source_rows[segment]), int(sizes[segment]))
        segments = segments[senders[segments] != receivers[segments]]
        if not len(segments):
            continue
        sent = sorted(segments[senders[segments] == rank], key=receivers.__getitem__)
        received = sorted(segments[receivers[segments] == rank], key=senders.__getitem__)
        parts = [source[:0], *(source.narrow(0, int(source_rows[segment]), int(sizes[segment])) for segment in sent)]
        input_splits, output_splits = (
            np.bincount(peers[indices], sizes[indices], world_size).astype(np.int64).tolist()
            for peers, indices in ((receivers, sent), (senders, received))
        )
        message = torch.cat(parts).to(layout.device)
        rows = start_all_to_all(message, input_splits, output_splits, layout.group.process_group)()
        yield from zip(target_rows[received].tolist(), rows.split_with_sizes(sizes[received].tolist()))


def _locate_segments(block: ColumnBlock, bounds: ndarray, rank: int) -> tuple[ndarray, ndarray]:
    """For each segment between `bounds`: its owner, and its first local row if that is `rank`."""
    owners = block.owners[np.searchsorted(block.starts + block.sizes, bounds[:-1], side="right")]
    local_sizes = np.diff(bounds) * (owners == rank)
    return owners, local_sizes.cumsum() - local_sizes


def _retarget_optimizer(old_optimizer: Any, collection: Any, step_counts: Sequence[int]) -> None:
    """Schedulers and combined optimizers hold `old_optimizer` and its groups, which must now drive the new TBEs."""
    ((prefix, new_optimizer),) = collection.fused_optimizer.optimizers
    old_groups = {}
    for old_group, new_group, step_count in zip(old_optimizer.param_groups, new_optimizer.param_groups, step_counts):
        old_groups[id(new_group)] = old_group
        old_group.__dict__ = vars(new_group)
        old_group.update(dict(old_group), params=new_group["params"])  # It forwards the hyperparameters.
        for tbe in old_group.tbes:
            set_tbe_step(tbe, step_count)
    for state in collection.table_states.values():
        if not (state.table.is_frozen or state.table.is_dense):
            (table_group,) = get_in_backward_optimizers(state.weight)[0].param_groups
            table_group.parent_group = old_groups[id(table_group.parent_group)]
            table_group["lr"] = table_group.parent_group["lr"]
    if old_optimizer.gradient is not None:  # A clipping wrapper holds its proxy.
        old_optimizer.gradient.__dict__ = vars(new_optimizer.gradient)
    vars(old_optimizer).update(vars(new_optimizer), param_groups=old_optimizer.param_groups)
    collection.fused_optimizer.optimizers[:] = [(prefix, old_optimizer)]
