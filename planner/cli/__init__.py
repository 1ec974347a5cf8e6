"""The `shardwright` command.

Each command is a function in a module of `commands`, listed below. Such a module imports everything heavy inside its
function, so that `--help` answers at once, and raises `InvalidInputError` or `InfeasiblePlanError`, which `main`
reports.
"""

import atexit
import gc
import io
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ..common.errors import InfeasiblePlanError, InvalidInputError, PlanningError
from .commands.calibrate import calibrate, measure
from .commands.config import config, presets
from .commands.diff import diff
from .commands.export import export
from .commands.plan import plan
from .commands.profile import profile
from .commands.report import report
from .commands.sweep import sweep
from .output import print_status

COMMANDS = (plan, report, diff, sweep, profile, calibrate, measure, export, presets, config)
EXIT_CODES = {InvalidInputError: 2, InfeasiblePlanError: 3, PlanningError: 1}  # 2 is also Typer's, for a wrong option


class _Command(TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        # With Click 8.3 or later, older releases of Typer pass None for a missing argument.
        for parameter in ctx.command.params:
            if parameter.required and ctx.params.get(parameter.name) is None:
                ctx.fail(f"Missing {parameter.param_type_name} {parameter.metavar!r}.")
        return super().invoke(ctx)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit codes: 0 success, 2 bad input, 3 the tables do not fit, 1 anything else.",
)
for command in COMMANDS:
    app.command(cls=_Command)(command)


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"shardwright {version('shardwright')}")
        raise typer.Exit


@app.callback()
def _define_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Plan how a recommendation model's embedding tables are sharded across GPUs.

    \b
    For example:
      shardwright plan tables.csv cluster=h100-80 world_size=16 --out plan.json
    """


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A table's name may have letters that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="shardwright")
    except PlanningError as error:
        print_status(f"{'Does not fit' if isinstance(error, InfeasiblePlanError) else 'Error'}: {error}")
        sys.exit(next(code for kind, code in EXIT_CODES.items() if isinstance(error, kind)))


def run() -> None:
    """The console entry point. Garbage collection over the imported modules would take 1/7 of a small plan's time."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    main()
