"""Runs a managed-collision module that `TableBatchedZch` does not support, such as HashZch or a subclass of MCH."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchrec import JaggedTensor, PoolingType
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

from ...kernels import private
from ...kernels.batches import joined
from ...kernels.seeds import derived_seed, own_random_numbers
from ...kernels.zch import slots
from .shard import ZchShard


class CustomTable:
    """The module receives each id in a bag of its own, so the lengths that it returns show which ids it dropped."""

    def __init__(self, shard: ZchShard) -> None:
        self.shard, self._module = shard, shard.module
        self._batch_count = self._admission_count = 0
        self._totals = torch.zeros(3, dtype=torch.int64, device=shard.device)  # Lookups, misses, evictions.
        self._open_slot_count: Tensor | int = shard.row_count - 1

    @property
    def step(self) -> int:
        """Training batches so far."""
        if not self.shard.is_mch:
            return self._batch_count
        step = private.running_step(self._module)
        return int(private.saved_step(self._module)) if step == -1 else step

    def remap(self, ids: Tensor, id_counts: list[int], admits: bool) -> tuple[Tensor, bool, Tensor | None]:
        """`ids` has `id_counts[i]` ids of the table's feature i.

        Return their TBE rows, whether any row may be -1 for an id without one, and the rows that changed owner.
        """
        shard, module, keys = self.shard, self._module, self.shard.feature_names
        lengths = torch.ones_like(ids, dtype=torch.int32)
        if private.looks_up_by_feature(module) and any(key.lower().endswith(module.readable_suffix) for key in keys):
            parts = zip(keys, ids.split_with_sizes(id_counts), lengths.split_with_sizes(id_counts))
            features = {key: JaggedTensor(values, lengths=ones) for key, values, ones in parts}
        else:  # Modules read each feature's number of ids from the weights.
            features = {shard.name: JaggedTensor(ids, torch.tensor(id_counts), lengths)}
        self._batch_count += module.training
        with own_random_numbers(shard.device, derived_seed(shard.seed, "admission", self.step)):
            if admits:
                if shard.is_mch:
                    slots.grow_history(module, len(ids))
                features = module.profile(features)
            outputs = module.remap(features).values()
            evicted_slots = module.evict()
        output_slots, row_shift = (
            joined([output.values() for output in outputs]).long(),
            shard.stack_offset - shard.first_row,
        )
        self._update_totals(output_slots, 0 if evicted_slots is None else evicted_slots.numel())
        rows = output_slots + row_shift
        evicted_rows = evicted_slots.long() + row_shift if evicted_slots is not None and len(evicted_slots) else None
        reports_misses = getattr(module, "disable_fallback", False)
        if reports_misses and private.hash_zch_keeps_misses(module) and shard.config.pooling == PoolingType.NONE:
            reports_misses = False  # The module has chosen the shard's first row for them.
        if not reports_misses and len(rows) == len(ids):
            return rows, False, evicted_rows
        has_row = joined([output.lengths() for output in outputs]).bool()
        if len(rows) < len(ids):
            rows = torch.zeros_like(ids).masked_scatter_(has_row, rows)
        return rows.masked_fill_(~has_row, -1), True, evicted_rows

    def _update_totals(self, output_slots: Tensor, admission_count: int) -> None:
        shard, (lookups, misses, evictions) = self.shard, self._totals
        evictions += admission_count
        if not shard.is_movable:
            return
        lookups += len(output_slots)
        misses += (output_slots == shard.first_row + shard.row_count - 1).count_nonzero()
        if admission_count:  # An admission to an open slot is no eviction.
            open_slot_count = self._module.open_slots()[0]
            evictions += open_slot_count - self._open_slot_count
            self._admission_count += admission_count
            self._open_slot_count = open_slot_count

    def get_statistics(self) -> dict[str, int]:
        lookups, misses, evictions = self._totals.tolist()
        if self.shard.is_movable:
            return {"lookups": lookups, "misses": misses, "evictions": evictions, "admissions": self._admission_count}
        if not isinstance(self._module, HashZchManagedCollisionModule):
            return {"evictions": evictions}
        occupied_count = int((private.hash_zch_ids(self._module) != -1).count_nonzero())
        return {"slots": self.shard.row_count, "occupied": occupied_count, "evictions": evictions}

    def export_history(self) -> dict[str, Any]:
        return slots.export_history(self._module) if self.shard.is_mch else {"batch_count": self._batch_count}

    def resume(self, history: Mapping[str, Any] | None) -> None:
        """Continue from buffers that were just loaded, with the stored `history` if the layout is unchanged."""
        shard, module = self.shard, self._module
        if shard.is_movable:
            slots.clear_history(module)
            private.shard_boundaries(module)[:2] = torch.tensor([shard.first_row, shard.first_row + shard.row_count])
            type(module).validate_state(module)  # A subclass may derive state here. The instance's is disabled.
            self._open_slot_count = module.open_slots()[0]
        if history is not None and shard.is_mch:
            slots.import_history(module, history)
        elif history is not None:
            self._batch_count = history["batch_count"]
