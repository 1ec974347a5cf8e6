"""Results go to stdout and files; everything else goes to stderr."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.errors import InvalidInputError
from ..common.formatting import escape_controls

if TYPE_CHECKING:
    from ..report import Report

STDOUT = Path("-")


def print_status(message: str) -> None:
    print(*map(escape_controls, message.split("\n")), sep="\n", file=sys.stderr)


@contextmanager
def show_spinner(message: str) -> Iterator[None]:
    """Show a spinner if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(message)):
        yield


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path] = ()) -> None:
    """Reject, before any work, output paths that cannot be written or would overwrite an input."""
    taken = {path.resolve(): "an input" for path in inputs}
    for path in filter(None, outputs):
        if re.fullmatch(r"[a-z_.]+=[\w.,-]*", str(path)) and path.suffix not in (".json", ".html"):
            raise InvalidInputError(f"{path} looks like a setting, but a file's name is expected there")
        if path.resolve() in taken:
            raise InvalidInputError(f"{path} cannot be written: it is also {taken[path.resolve()]}")
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise InvalidInputError(
                f"{path} cannot be written: {'it is a directory' if path.is_dir() else 'no such directory'}"
            )
        taken[path.resolve()] = "another output"


def write_outputs(text: str, files: Mapping[Path, str]) -> None:
    """Write the files, then print `text`, or instead the file named "-"."""
    from ..files.storage import write_files

    write_files({path: content for path, content in files.items() if path != STDOUT})
    print(files.get(STDOUT, text).rstrip("\n"), flush=True)
    for path in (path for path in files if path != STDOUT):
        print_status(f"Wrote {path}")


def write_report(
    report: "Report", full: bool, html: Path | None, json: Path | None, others: Mapping[Path, str] | None = None
) -> None:
    from ..files.storage import format_json

    files = {**(others or {}), **({html: report.html()} if html else {})}
    files |= {json: format_json(report.as_dict())} if json else {}
    write_outputs(str(report) if full else report.summary(), files)
