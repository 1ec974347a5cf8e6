from collections.abc import Callable
from enum import StrEnum
from pkgutil import resolve_name
from typing import Annotated, Any

import typer

from ...common.errors import InvalidInputError, PlanningError
from ..output import print_status, show_spinner


class ExportTarget(StrEnum):
    unsharded = "unsharded"
    training = "training"
    serving = "serving"


OPTIONS = {
    ExportTarget.unsharded: (),
    ExportTarget.training: ("ranks", "slots", "input_hash_size", "column_blocks", "allow_dropping"),
    ExportTarget.serving: ("shards", "slots", "input_hash_size", "input_hash_func", "keep_float", "allow_dropping"),
}


def export(
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="A checkpoint's directory or fsspec URL.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new directory or fsspec URL.")],
    to: Annotated[ExportTarget, typer.Option(metavar="unsharded|training|serving", help="What will load the export.")],
    ranks: Annotated[int | None, typer.Option(min=1, metavar="N", help="Training: the world size.")] = None,
    shards: Annotated[int | None, typer.Option(min=1, metavar="N", help="Serving: the number of row shards.")] = None,
    slots: Annotated[
        list[str] | None, typer.Option(metavar="[TABLE=]N", help="A ZCH table's new number of slots.")
    ] = None,
    input_hash_size: Annotated[
        list[str] | None, typer.Option(metavar="[TABLE=]N", help='That of the ZCH module, or "default".')
    ] = None,
    input_hash_func: Annotated[
        list[str] | None,
        typer.Option(metavar="[TABLE=]MODULE:NAME", help="Serving: that of the ZCH module, or TABLE=none."),
    ] = None,
    column_blocks: Annotated[
        list[str] | None, typer.Option(metavar="TABLE=N", help="Training: a table's column shards in TorchRec's plan.")
    ] = None,
    keep_float: Annotated[
        list[str] | None, typer.Option(metavar="TABLE", help="Serving: a table that is not quantized.")
    ] = None,
    allow_dropping: Annotated[
        bool, typer.Option("--allow-dropping", help="Drop the lowest-scored ids of a shard that is too full.")
    ] = False,
) -> None:
    """Convert a checkpoint to what TorchRec alone can load.

    Repeat an option to give it for several tables.

    \b
    For example:
      shardwright export checkpoint merged --to unsharded
      shardwright export checkpoint rollback --to training --ranks 8 --input-hash-size default
      shardwright export checkpoint served --to serving --shards 2 --slots user=5000
    """
    options = {
        "ranks": ranks,
        "shards": shards,
        "slots": _parse_per_table_option("--slots", slots, int),
        "input_hash_size": _parse_per_table_option("--input-hash-size", input_hash_size, _parse_hash_size),
        "input_hash_func": _parse_per_table_option("--input-hash-func", input_hash_func, _resolve_function),
        "column_blocks": _parse_per_table_option("--column-blocks", column_blocks, int),
        "keep_float": keep_float or None,
        "allow_dropping": allow_dropping or None,
    }
    options = {name: value for name, value in options.items() if value is not None}
    for name in options:
        if name not in OPTIONS[to]:
            raise InvalidInputError(f"--{name.replace('_', '-')} does not apply to --to {to}")
    for name in ("ranks", "shards"):
        if name in OPTIONS[to] and name not in options:
            raise InvalidInputError(f"--to {to} needs --{name}")
    with show_spinner(f"Exporting {checkpoint}"):
        try:
            from ....sharders.export import export_for_serving, export_for_training, export_unsharded
        except ImportError as error:  # It says what to install.
            raise PlanningError(str(error)) from None
        exporters: dict[ExportTarget, Callable[..., object]] = {
            ExportTarget.unsharded: export_unsharded,
            ExportTarget.training: export_for_training,
            ExportTarget.serving: export_for_serving,
        }
        result = exporters[to](checkpoint, out, **options)
    print(result, flush=True)
    print_status(f"Wrote {out}")


def _parse_hash_size(text: str) -> int:
    return 2**63 - 1 if text == "default" else int(text)


def _resolve_function(text: str) -> Any:
    if text == "none":
        return None
    if not callable(function := resolve_name(text)):
        raise ValueError("it is not a function")
    return function


def _parse_per_table_option(option: str, texts: list[str] | None, parse: Callable[[str], Any]) -> Any:
    """One value for every table, or a dict by table."""
    values: dict[str, Any] = {}
    for text in texts or ():
        table, _, value = text.rpartition("=")
        if table in values or (values and (not table or "" in values)):
            raise InvalidInputError(f"{option} takes one value for all tables, or one TABLE=VALUE for each")
        try:
            values[table] = parse(value)
        except (ValueError, ImportError, AttributeError) as error:
            raise InvalidInputError(f"{option} {text} cannot be used: {error}") from None
    return values.get("", values or None)
