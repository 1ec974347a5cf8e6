"""The three exports. Each option of a table is one value for all that it can apply to, or a dict by table name."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule

from ...planner.common.errors import InvalidInputError, require_known, require_number
from ...planner.files.storage import AnyPath
from ..checkpoint.directory import Directory
from ..zch.hash_record import explain_hash_change
from .conversion import Conversion
from .reading import Checkpoint
from .routing import create_serving_router, create_training_router
from .summary import Export
from .tables import MODEL, OPTIMIZER, Table, find_tables
from .writing import check_destination
from .zch import Target

DEFAULT_HASH_SIZE = 2**63 - 1  # TorchRec's.
HashFunction = Callable[[Tensor, int], Tensor]


def export_unsharded(checkpoint: AnyPath, out: AnyPath) -> Export:
    """For the unsharded model, which then needs only `dcp.load`. The optimizer's state is left out."""
    saved, tables = _open(checkpoint, out)
    return Conversion(
        saved,
        tables,
        is_exported=lambda key: not key.startswith(OPTIMIZER),
        get_target=lambda table: Target(1, table.weight.row_count, create_training_router(DEFAULT_HASH_SIZE)),
    ).run(out)


def export_for_training(
    checkpoint: AnyPath,
    out: AnyPath,
    ranks: int,
    *,
    input_hash_size: int | Mapping[str, int] | None = None,
    slots: int | Mapping[str, int] | None = None,
    column_blocks: Mapping[str, int] | None = None,
    allow_dropping: bool = False,
) -> Export:
    """For TorchRec's sharders on `ranks` ranks, with the optimizer's state.

    `input_hash_size` is that of the ZCH modules that will load it, and `slots` their `zch_size` if it changes.
    `column_blocks` counts the column shards of the tables that TorchRec's plan splits by columns.
    """
    ranks = _parse_count("ranks", ranks)
    saved, tables = _open(checkpoint, out)
    hash_sizes, slot_counts = _parse_hash_sizes(input_hash_size, tables), _parse_counts("slots", slots, tables)
    blocks = _expand_by_table(
        "column_blocks", column_blocks, [table.name for table in tables if not table.buffers], "table"
    )

    def get_target(table: Table) -> Target:
        hash_size = _get_hash_size(table, hash_sizes)
        if hash_size is None and ranks > 1:
            raise InvalidInputError(
                f"TorchRec routes the ids of ZCH table {table.name!r} by its module's input_hash_size, which the "
                "checkpoint does not record. Give input_hash_size. If the model sets none, that is 2**63 - 1 "
                "(--input-hash-size default)."
            )
        router = create_training_router(hash_size or DEFAULT_HASH_SIZE)
        return Target(ranks, slot_counts.get(table.name, table.weight.row_count), router)

    by_remainder = (
        f"Without an input_hash_func, input_hash_size={ranks} in the module and the export spreads ids of any size by "
        "their remainder, and may need fewer slots."
    )
    blocks = {name: _parse_count("column_blocks", count) for name, count in blocks.items()}
    conversion = Conversion(saved, tables, lambda _: True, get_target, ranks, column_blocks=blocks)
    return conversion.run(out, allow_dropping, [by_remainder] if ranks > 1 else [])


def export_for_serving(
    checkpoint: AnyPath,
    out: AnyPath,
    shards: int,
    *,
    slots: int | Mapping[str, int] | None = None,
    input_hash_func: HashFunction | Mapping[str, HashFunction | None] | None = None,
    input_hash_size: int | Mapping[str, int] | None = None,
    keep_float: Collection[str] = (),
    allow_dropping: bool = False,
) -> Export:
    """For TorchRec's int8 inference, with ZCH tables row-wise on `shards` shards. Only the model is exported.

    `input_hash_func` is that of the serving model's ZCH modules: `{table: None}` if its caller hashes the ids.
    `keep_float` names the tables that the serving model does not quantize.
    """
    shards = _parse_count("shards", shards)
    saved, tables = _open(checkpoint, out)
    hash_sizes, slot_counts = _parse_hash_sizes(input_hash_size, tables), _parse_counts("slots", slots, tables)
    functions = _expand_by_table("input_hash_func", input_hash_func, _list_mch_names(tables))
    for name in keep_float:
        require_known("keep_float: the plain table", name, [table.name for table in tables if not table.buffers])

    def get_target(table: Table) -> Target:
        hash_size, function = _get_hash_size(table, hash_sizes), functions.get(table.name)
        if table.hash_size and table.name not in functions:
            raise InvalidInputError(
                f"ZCH table {table.name!r} was trained with an input_hash_func, which TorchRec's sharded inference "
                "applies twice. Give the function as input_hash_func. Or hash the ids before the serving model, build "
                f"that without the function, and give {{{table.name!r}: None}} (--input-hash-func {table.name}=none)."
            )
        if function and hash_size is None:
            raise InvalidInputError(
                f"The checkpoint records no input_hash_size for ZCH table {table.name!r}. Give it too."
            )
        size, row_count = hash_size or DEFAULT_HASH_SIZE, slot_counts.get(table.name, table.weight.row_count)
        if function:
            module = MCHManagedCollisionModule(1, torch.device("cpu"), LFU_EvictionPolicy(), 1, size, function)
            if cause := explain_hash_change(module, table.get_buffer("boundaries").read()):
                raise InvalidInputError(f"ZCH table {table.name!r} cannot be served with this input_hash_func: {cause}")
        return Target(
            shards, row_count, create_serving_router(size), (lambda ids: function(ids, size)) if function else None
        )

    quantized = [table for table in tables if table.buffers or table.name not in keep_float]
    conversion = Conversion(saved, quantized, lambda key: key.startswith(MODEL), get_target, shards, quantizes=True)
    return conversion.run(out, allow_dropping)


def _open(checkpoint: AnyPath, out: AnyPath) -> tuple[Checkpoint, list[Table]]:
    saved = Checkpoint(checkpoint)
    try:
        output = Directory(out)
    except (ImportError, ValueError) as error:  # fsspec lacks the protocol, or its package.
        raise InvalidInputError(f"{out} cannot be written: {error}") from None
    check_destination(output, Directory(checkpoint))
    return saved, find_tables(saved)


def _parse_count(option: str, value: int) -> int:
    require_number(option, value, 1, integer=True)
    if value > DEFAULT_HASH_SIZE:
        raise InvalidInputError(f"{option} must be at most 2**63 - 1, not {value!r}")
    return int(value)


def _list_mch_names(tables: Sequence[Table]) -> list[str]:
    return [table.name for table in tables if table.is_mch]


def _expand_by_table(option: str, provided: Any, names: Sequence[str], kind: str = "ZCH table") -> dict[str, Any]:
    if not isinstance(provided, Mapping):
        return {} if provided is None else dict.fromkeys(names, provided)
    for name in provided:
        require_known(f"{option}: the {kind}", name, names)
    return dict(provided)


def _parse_counts(option: str, provided: int | Mapping[str, int] | None, tables: Sequence[Table]) -> dict[str, int]:
    return {
        name: _parse_count(option, value)
        for name, value in _expand_by_table(option, provided, _list_mch_names(tables)).items()
    }


def _parse_hash_sizes(provided: int | Mapping[str, int] | None, tables: Sequence[Table]) -> dict[str, int]:
    """One value is for the tables whose size the checkpoint does not record."""
    unrecorded = [table for table in tables if table.is_mch and not table.hash_size]
    return _parse_counts("input_hash_size", provided, tables if isinstance(provided, Mapping) else unrecorded)


def _get_hash_size(table: Table, provided: Mapping[str, int]) -> int | None:
    recorded = table.hash_size
    if recorded and provided.get(table.name, recorded) != recorded:
        raise InvalidInputError(
            f"The ids of ZCH table {table.name!r} were hashed with input_hash_size={recorded}, so it cannot become "
            f"{provided[table.name]}"
        )
    return provided.get(table.name, recorded)
