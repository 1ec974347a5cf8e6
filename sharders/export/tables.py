"""Finds the embedding tables among a checkpoint's keys, with their ZCH buffers and optimizer state."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from ...planner.common.errors import InvalidInputError
from ...planner.common.formatting import format_truncated_list
from ..checkpoint import layout
from .keys import BAGS, SEQUENCES, get_buffer_names, get_training_keys
from .reading import Checkpoint, SavedTensor

MODEL, OPTIMIZER = f"{layout.MODEL}.", f"{layout.OPTIMIZER}."  # What their flat keys begin with.
_WEIGHT = re.compile(rf"(.*\.)({BAGS}|{SEQUENCES})\.([^.]+)\.weight")
_FUSED_STATE = re.compile(r"(?:.*?\.)?state\.((?:.*\.)?([^.]+)\.weight)\.\2\.\w+")


@dataclass
class Table:
    name: str
    kind: str
    collection: str  # What the keys of its collection begin with.
    weight: SavedTensor
    buffers: dict[str, SavedTensor] = field(default_factory=dict)  # Its ZCH module's, by their names there.
    states: list[SavedTensor] = field(default_factory=list)  # Its fused optimizer's.

    @property
    def is_mch(self) -> bool:
        return get_buffer_names()["ids"] in self.buffers

    def get_buffer(self, role: str) -> SavedTensor:
        return self.buffers[get_buffer_names()[role]]

    @property
    def hash_size(self) -> int | None:
        """`input_hash_size`, which our sharders record for a module with an `input_hash_func`."""
        recorded = -int(self.get_buffer("boundaries").read()[-1])
        return recorded if recorded > 1 else None

    @property
    def column_widths(self) -> list[int]:
        return [stop - start for start, stop in pairwise(self.weight.get_chunk_boundaries(1))]

    def list_saved_keys(self) -> set[str]:
        return {saved.key for saved in (self.weight, *self.buffers.values(), *self.states)}


def find_tables(checkpoint: Checkpoint) -> list[Table]:
    if not any(key.startswith(MODEL) for key in checkpoint.paths):
        matches = format_truncated_list(dict.fromkeys(key.split(".")[0] for key in checkpoint.paths)) or "nothing"
        raise InvalidInputError(
            f'{checkpoint.location} holds {matches}, but the export needs {{"model": model.state_dict()}}'
        )
    tables = list(_iter_tables(checkpoint))
    claimed = {key for table in tables for key in table.list_saved_keys()}
    for key in checkpoint.paths:
        if key.endswith(get_buffer_names()["ids"]) and key not in claimed:
            raise InvalidInputError(f"{key} lists ZCH ids, but the checkpoint has no weights beside them")
    _attach_states(checkpoint, tables)
    return tables


def _iter_tables(checkpoint: Checkpoint) -> Iterator[Table]:
    by_module: dict[str, dict[str, SavedTensor]] = defaultdict(dict)
    for key, saved in checkpoint.tensors.items():
        module, dot, name = key.rpartition(".")
        by_module[module + dot][name] = saved
    for key, saved in checkpoint.tensors.items():
        if key.startswith(OPTIMIZER) or len(saved.shape) != 2 or not (match := _WEIGHT.fullmatch(key)):
            continue
        collection, kind, name = match.groups()
        weight, buffers = (template.format(table=name) for template in get_training_keys(kind))
        if key.endswith(f".{weight}") and (matches := by_module.get(key.removesuffix(weight) + buffers)):
            yield Table(name, kind, key.removesuffix(weight), saved, matches)
        else:
            yield Table(name, kind, collection, saved)


def _attach_states(checkpoint: Checkpoint, tables: list[Table]) -> None:
    """An optimizer names a parameter by its path from some module, which need not be the whole model."""
    by_name = defaultdict(list)
    for table in tables:
        if table.weight.key.startswith(MODEL):
            by_name[table.name].append(table)
    for key, saved in checkpoint.tensors.items():
        if not (match := _FUSED_STATE.fullmatch(key)):
            continue
        owners = by_name[match[2]]
        if len(owners) > 1:
            owners = [table for table in owners if table.weight.key == MODEL + match[1]]
            if not owners:
                raise InvalidInputError(f"{key} may belong to any of several tables named {match[2]!r}")
        for table in owners:
            table.states.append(saved)
