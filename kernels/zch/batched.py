"""All ZCH tables of a rank as one unit, with the slots, scores and evictions of `MCHManagedCollisionModule`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from .. import private
from ..seeds import derived_seed, own_random_numbers
from .arrays import (
    EMPTY,
    EVICTIONS,
    LOOKUPS,
    MISSES,
    HistoryEntries,
    SlotArrays,
    UniqueIds,
    copy_to_device,
    get_offsets,
    get_table_bits,
    partition_tables,
    select_dtype,
)
from .backends import get_backend
from .eviction import Eviction, EvictionGroup
from .history import History
from .scores import COUNTS, LAST_SEEN, get_policy_key
from .slots import concatenate_steps, get_columns, replace_columns

_is_training = attrgetter("training")


class TableBatchedZch:
    """Turns the buffers of `modules` into views of concatenated arrays, and runs the modules together.

    A module's per-slot buffers may be on the meta device, which stands for an empty table. `feature_tables` names
    each feature's table; features of other tables must not be passed in. `row_offsets` has the TBE row of each
    table's first slot. With `admission_seeds`, threshold filters do not use torch's global generator.

    An eviction's temporary memory covers `max_pass_slots` slots and `max_pass_entries` history entries, or one table.
    """

    def __init__(
        self,
        modules: Mapping[str, MCHManagedCollisionModule],
        feature_tables: Sequence[str],
        row_offsets: Mapping[str, int],
        device: torch.device,
        admission_seeds: Mapping[str, int] | None = None,
        max_pass_slots: int = 2**62,
        max_pass_entries: int = 2**62,
    ) -> None:
        def get_sort_key(name: str) -> tuple[Any, ...]:
            return get_policy_key(private.eviction_policy(modules[name])), private.eviction_interval(modules[name])

        self.names = sorted(modules, key=get_sort_key)
        self.table_indices = {name: index for index, name in enumerate(self.names)}
        self._modules = [modules[name] for name in self.names]
        self._device, self._ops, self._admission_seeds = device, get_backend(device).ops, admission_seeds
        self.arrays = _concatenate_columns(self._modules, [row_offsets[name] for name in self.names], device)
        self._device_steps = concatenate_steps(self._modules, device)
        policies = list(map(private.eviction_policy, self._modules))
        ranges = partition_tables(self.arrays.offsets, max_pass_slots)
        self._groups = [EvictionGroup(self.arrays, first, stop, policies) for first, stop in ranges]
        self._intervals = np.array(list(map(private.eviction_interval, self._modules)))
        filters = enumerate(map(private.admission_filter, self._modules))
        self._filters = {table: function for table, function in filters if function is not None}
        self._host_feature_tables = np.array([self.table_indices.get(name, 0) for name in feature_tables], np.int64)
        self._feature_tables = copy_to_device(self._host_feature_tables, device)
        self._table_bits = get_table_bits(len(modules))
        tag_dtype = select_dtype((int(self._intervals.max()) + 1 << self._table_bits) - 1)
        self._host_tag_dtype = torch.empty(0, dtype=tag_dtype, device="cpu").numpy().dtype
        self.history = History(len(modules), tag_dtype, max_pass_entries, self._ops)
        self.admission_counts = np.zeros(len(modules), np.int64)
        self.restart()

    def restart(self) -> None:
        """Discard the history. Call this after writing to the modules' buffers."""
        self.history.clear()
        self._steps: np.ndarray | None = None  # Read from the device in the next training step.
        self._pending_steps = np.zeros(len(self.names), np.int64)
        self._modes: tuple[bool, ...] = ()

    def lookup(self, ids: Tensor, feature_indices: Tensor, counts: Tensor | None = None) -> Tensor:
        """Return each id's TBE row. `counts` has the number of lookups that each id stands for."""
        return self._ops.lookup(self.arrays, self._feature_tables, ids, feature_indices, counts)

    def record(self, ids: Tensor, feature_indices: Tensor, counts: Tensor | None = None) -> list[Eviction] | None:
        """Run one step of the tables that are in training mode. Return None unless a table's interval has passed."""
        if (modes := tuple(map(_is_training, self._modules))) != self._modes:
            self._set_modes(modes)
        if True not in modes:
            return None
        assert self._steps is not None
        self._steps += self._increments
        self._pending_steps += self._increments
        self._device_steps.add_(self._device_increments)
        tags = self._feature_tags.add_(self._tag_increments).index_select(0, feature_indices)
        is_due = self._pending_steps >= self._intervals
        if is_due.any():
            return self._evict(HistoryEntries(ids, tags, counts), self._steps, is_due)
        # Copies, because the caller may reuse or free its buffers.
        self.history.append(HistoryEntries(ids.clone(), tags, None if counts is None else counts.clone()))
        self.history.enforce_limit()
        return None

    def _set_modes(self, modes: tuple[bool, ...]) -> None:
        if self._steps is None:
            self._steps = np.array(self._device_steps.tolist())
        self._modes, self._increments = modes, np.array(modes, np.int64)
        self._device_increments = copy_to_device(self._increments, self._device)
        tag_increments = self._increments[self._host_feature_tables] << self._table_bits
        self._tag_increments = copy_to_device(tag_increments.astype(self._host_tag_dtype), self._device)
        self._update_feature_tags()

    def _update_feature_tags(self) -> None:
        table_count = len(self.names)
        tags = np.where(self._increments, self._pending_steps << self._table_bits | np.arange(table_count), table_count)
        self._feature_tags = copy_to_device(tags[self._host_feature_tables].astype(self._host_tag_dtype), self._device)

    def _evict(self, entries: HistoryEntries, steps: np.ndarray, is_due: np.ndarray) -> list[Eviction]:
        self.history.append(entries)
        evictions: list[Eviction] = []
        for mask, unique in self.history.pop_unique(is_due, (self._pending_steps > 0) & ~is_due):
            evictions += self._evict_tables(
                self._apply_filters(unique, steps) if self._filters else unique, steps, mask
            )
        self._pending_steps[is_due] = 0
        self._update_feature_tags()
        self.history.enforce_limit()
        return evictions

    def _evict_tables(self, unique: UniqueIds, steps: np.ndarray, is_due: np.ndarray) -> Iterator[Eviction]:
        for group in self._groups:
            tables = slice(group.first, group.stop)
            if not is_due[tables].any():
                continue
            group_ids = unique if len(self._groups) == 1 else unique.slice_tables(group.first, group.stop)
            eviction = group.evict(self._ops, group_ids, steps[tables], self._pending_steps[tables], is_due[tables])
            if eviction is not None:
                offsets = eviction.admissions.offsets
                self.admission_counts[tables] += offsets[1:] - offsets[:-1]
                yield eviction

    def _apply_filters(self, unique: UniqueIds, steps: np.ndarray) -> UniqueIds:
        """A `threshold_filtering_func` is the user's function of one table's counts, so it runs once per table."""
        mask, seeds = torch.ones_like(unique.ids, dtype=torch.bool), self._admission_seeds
        for table, function in self._filters.items():
            start, stop = unique.offsets[table : table + 2]
            if start < stop:
                seed = seeds and derived_seed(seeds[self.names[table]], int(steps[table]))
                with own_random_numbers(self._device, seed) if isinstance(seed, int) else nullcontext():
                    mask[start:stop] = function(unique.counts[start:stop])[0]
        indices = mask.nonzero().view(-1)
        offsets = np.array(torch.searchsorted(indices, copy_to_device(unique.offsets, self._device)).tolist())
        ids, counts, ages = (column.index_select(0, indices) for column in unique[:3])
        return UniqueIds(ids, counts, ages, offsets)

    def get_statistics(self) -> dict[str, dict[str, int]]:
        """Return each table's totals so far."""
        totals = zip(self.names, self.arrays.statistics.tolist(), self.admission_counts.tolist())
        return {
            name: {
                "lookups": row[LOOKUPS],
                "misses": row[MISSES],
                "evictions": row[EVICTIONS],
                "admissions": admissions,
            }
            for name, row, admissions in totals
        }

    def export_histories(self) -> dict[str, dict[str, Any]]:
        """Return each table's steps since its last eviction, and their distinct ids, counts and last steps, on CPU."""
        histories: dict[str, dict[str, Any]] = {name: {"step_count": 0} for name in self.names}
        start_steps = self._device_steps.cpu().numpy() - self._pending_steps
        for mask, unique in self.history.read_unique() if self._pending_steps.any() else ():
            unique = UniqueIds(unique.ids.cpu(), unique.counts.cpu(), unique.ages.cpu(), unique.offsets)
            for table in (mask & (self._pending_steps > 0)).nonzero()[0].tolist():
                ids, counts, ages, _ = unique.slice_tables(table, table + 1)
                histories[self.names[table]] = {
                    "step_count": int(self._pending_steps[table]),
                    "ids": ids.clone(),
                    "counts": counts.clone(),
                    "steps": ages.long() + int(start_steps[table]),
                }
        return histories

    def import_histories(self, histories: Mapping[str, Mapping[str, Any]]) -> None:
        """Replace the history with `histories`, which `export_histories` returned at the modules' present steps."""
        self.restart()
        steps, sizes, parts = self._device_steps.tolist(), np.zeros(len(self.names), np.int64), []
        for table, name in enumerate(self.names):
            if name in histories and (step_count := (history := histories[name])["step_count"]):
                self._pending_steps[table], sizes[table] = step_count, len(history["ids"])
                parts.append((history["ids"], history["counts"], history["steps"] - (steps[table] - step_count)))
        if parts:
            ids, counts, ages = (torch.cat(column).to(self._device) for column in zip(*parts))
            self.history.append_unique(UniqueIds(ids, counts, ages, get_offsets(sizes)))


def _concatenate_columns(
    modules: Sequence[MCHManagedCollisionModule], row_offsets: Sequence[int], device: torch.device
) -> SlotArrays:
    sizes = np.array([module.output_size() for module in modules])
    first_slots = np.array(list(map(private.first_slot, modules)))
    old_columns = list(map(get_columns, modules))
    columns: dict[str, Tensor] = {}
    views: list[dict[str, Tensor]] = [{} for _ in modules]
    for name in ("ids", "slots", COUNTS, LAST_SEEN):
        tables = [table for table in range(len(modules)) if name in old_columns[table]]
        columns[name] = torch.full((int(sizes[tables].sum()),), EMPTY if name == "ids" else 0, device=device)
        for table, view in zip(tables, columns[name].split_with_sizes(sizes[tables].tolist())):
            views[table][name] = view
            if not old_columns[table][name].is_meta:
                view.copy_(old_columns[table][name])
            elif name == "slots":
                torch.arange(first_slots[table], first_slots[table] + sizes[table], out=view)
    for module, module_views in zip(modules, views):
        replace_columns(module, module_views)
    offsets = get_offsets(sizes)
    return SlotArrays(
        ids=columns["ids"],
        slots=columns["slots"],
        counts=columns[COUNTS],
        last_steps=columns[LAST_SEEN],
        offsets=offsets,
        device_offsets=copy_to_device(offsets, device),
        row_shifts=copy_to_device(np.array(row_offsets) - first_slots, device),
        miss_rows=copy_to_device(np.array(row_offsets) + sizes - 1, device),
        statistics=torch.zeros(len(modules), 3, dtype=torch.int64, device=device),
        search_depth=(int(sizes.max()) - 1).bit_length(),
    )
