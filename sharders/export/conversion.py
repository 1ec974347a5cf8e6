"""One export: checks every table first, and then writes them one by one."""

import codecs
import csv
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path

from torch import Tensor

from ...planner.common.errors import InvalidInputError
from ...planner.common.formatting import format_count
from ...planner.files.storage import AnyPath
from ..checkpoint.directory import Directory
from .keys import get_serving_buffer_prefix
from .reading import Checkpoint, SavedTensor
from .rows import gather_row_blocks, merge_column_state, quantize_rows
from .summary import Export, IdLoss, IdsDoNotFit, collect_lost_ids
from .tables import Table
from .writing import DROPPED_IDS, Writer, create_checkpoint
from .zch import Layout, Target


@dataclass(frozen=True)
class Conversion:
    checkpoint: Checkpoint
    tables: Sequence[Table]
    is_exported: Callable[[str], bool]  # Whether a key is exported.
    get_target: Callable[[Table], Target]  # For an MCH table.
    shards: int = 1
    quantizes: bool = False
    column_blocks: Mapping[str, int] = field(default_factory=dict)

    def run(self, out: AnyPath, allow_dropping: bool = False, remedies: Sequence[str] = ()) -> Export:
        tables = [table for table in self.tables if self.is_exported(table.weight.key)]
        # Each layout is made twice, so that only one table's ids are ever in memory.
        checked = [self._check(table) for table in tables]
        losses = [loss for _, loss in checked if loss]
        if losses and not allow_dropping:
            raise IdsDoNotFit(losses, remedies)
        lines, dropped = [line for line, _ in checked], collect_lost_ids(losses)
        with create_checkpoint(output := Directory(out), self.checkpoint.paths) as writer:
            for table in tables:
                (self._write_mch if table.is_mch else self._write_plain)(writer, table)
            written = {key for table in tables for key in table.list_saved_keys()}
            for key in filter(self.is_exported, self.checkpoint.paths):
                if key not in written:
                    self._copy(writer, key)
            if dropped:
                _write_dropped_ids(writer.directory, dropped)
                lines.append(f"The dropped ids are listed in {posixpath.join(output.location, DROPPED_IDS)}")
        return Export(output.location if "://" in output.location else Path(out), lines, dropped)

    def _check(self, table: Table) -> tuple[str, IdLoss | None]:
        details, loss = [format_count(table.weight.row_count, "row")], None
        if table.is_mch:
            layout = Layout(table, self.get_target(table))
            details = [f"{format_count(layout.kept, 'id')} in {format_count(layout.target.slots, 'slot')}"]
            if loss := layout.loss:
                details.append(f"{len(loss.ids):,} dropped")
        elif table.buffers and self.quantizes:
            raise InvalidInputError(
                f"ZCH table {table.name!r} has no MCHManagedCollisionModule, so it cannot be exported to serve"
            )
        elif table.buffers:
            details.append("copied unchanged, since only MCH tables are converted")
        if self.quantizes and not table.weight.dtype.is_floating_point:
            raise InvalidInputError(f"Table {table.name!r} holds {table.weight.dtype}, which cannot be quantized")
        if self.quantizes:
            details.append("int8")
        blocks = self.column_blocks.get(table.name, 1)
        if any(_count_column_blocks(table, state) not in (None, blocks) for state in self._list_states(table)):
            details.append(f"row-wise optimizer state converted to {format_count(blocks, 'column block')}")
        return f"{table.name}: {', '.join(details)}", loss

    def _list_states(self, table: Table) -> list[SavedTensor]:
        return [state for state in table.states if self.is_exported(state.key)]

    def _copy(self, writer: Writer, key: str) -> None:
        if saved := self.checkpoint.tensors.get(key):
            writer.add(key, saved.shape, saved.iter_blocks())
        else:
            writer.add_pickled(key, self.checkpoint.read_bytes(self.checkpoint.paths[key]))

    def _write_weight(self, writer: Writer, table: Table, row_count: int, blocks: Iterable[Tensor]) -> None:
        if not self.quantizes:
            writer.add(table.weight.key, (row_count, table.weight.shape[1]), blocks)
            return
        first = 0
        for rows in blocks:
            for name, part in quantize_rows(rows).items():
                key = f"{table.collection}{table.kind}.{table.name}.{name}"
                writer.add_rows(key, (row_count, part.shape[1]), first, part)
            first += len(rows)

    def _write_plain(self, writer: Writer, table: Table) -> None:
        self._write_weight(writer, table, table.weight.row_count, table.weight.iter_blocks())
        for saved in table.buffers.values():
            self._copy(writer, saved.key)
        blocks = self.column_blocks.get(table.name, 1)
        for state in self._list_states(table):
            if _is_step_count(state):
                is_row_wise = len(table.weight.get_chunk_boundaries(0)) > 2
                _write_steps(writer, state, self.column_blocks.get(table.name, self.shards if is_row_wise else 1))
            elif _count_column_blocks(table, state) in (None, blocks):
                self._copy(writer, state.key)
            else:
                writer.add(state.key, (blocks * table.weight.row_count,), _repeat_merged_state(table, state, blocks))

    def _write_mch(self, writer: Writer, table: Table) -> None:
        layout = Layout(table, self.get_target(table))
        rows, weight_sources, state_sources = layout.assign_rows()
        for name, values, is_per_slot in layout.iter_buffers(rows):
            if not self.quantizes:
                writer.add_vector(table.buffers[name].key, values)
                continue
            for shard, (first, stop) in enumerate(pairwise(layout.boundaries)):
                prefix = table.collection + get_serving_buffer_prefix(table.kind).format(table=table.name, shard=shard)
                writer.add_vector(prefix + name, values[first:stop] if is_per_slot else values)
        slots = len(rows)
        del layout, rows, values
        self._write_weight(
            writer, table, slots, gather_row_blocks(table.weight, weight_sources, writer.scratch_directory)
        )
        for state in self._list_states(table):
            if _is_step_count(state):
                _write_steps(writer, state, self.shards)
            elif state.row_count == table.weight.row_count:
                writer.add(
                    state.key,
                    (slots, *state.shape[1:]),
                    gather_row_blocks(state, state_sources, writer.scratch_directory),
                )
            else:
                raise InvalidInputError(
                    f"{state.key} has {state.row_count:,} rows, but its table has {table.weight.row_count:,}"
                )


def _is_step_count(state: SavedTensor) -> bool:
    return state.key.endswith(".iter")


def _write_steps(writer: Writer, state: SavedTensor, shards: int) -> None:
    """TorchRec saves the step once for each shard."""
    writer.add_vector(state.key, state.read().max().repeat(shards))


def _count_column_blocks(table: Table, state: SavedTensor) -> int | None:
    """How many column blocks have their own row-wise state, if it is such state."""
    return state.row_count // table.weight.row_count if len(state.shape) == 1 and not _is_step_count(state) else None


def _repeat_merged_state(table: Table, state: SavedTensor, blocks: int) -> Iterator[Tensor]:
    saved, widths = state.row_count // table.weight.row_count, table.column_widths
    for _ in range(blocks):
        yield from merge_column_state(state, widths if len(widths) == saved else [1] * saved)


def _write_dropped_ids(directory: Directory, dropped: Mapping[str, Tensor]) -> None:
    with directory.create_file(DROPPED_IDS) as file:
        rows = ((table, raw_id) for table, ids in dropped.items() for raw_id in ids.numpy())
        csv.writer(codecs.getwriter("utf-8")(file)).writerows(chain([("table", "id")], rows))
