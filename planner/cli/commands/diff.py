from pathlib import Path
from typing import Annotated

import typer

from ..options import Full, JsonFile
from ..output import check_outputs, write_outputs


def diff(
    before: Annotated[Path, typer.Argument(metavar="A", help="The plan file to start from.")],
    after: Annotated[Path, typer.Argument(metavar="B", help="The plan file to change to.")],
    json: JsonFile = None,
    full: Full = False,
) -> None:
    """Compare two plans: what moves, and what it gains."""
    from ...files.plan_file import read_plan
    from ...files.storage import format_json
    from ...report.diff import diff_plans, render_diff

    check_outputs([json], [before, after])
    differences = diff_plans(read_plan(before), read_plan(after))
    write_outputs(
        render_diff(differences, f"From {before} to {after}", full), {json: format_json(differences)} if json else {}
    )
