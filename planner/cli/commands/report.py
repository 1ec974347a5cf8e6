from pathlib import Path
from typing import Annotated

import typer

from ..options import Full, HtmlFile, JsonFile
from ..output import check_outputs, write_report


def report(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="A plan file.")],
    html: HtmlFile = None,
    json: JsonFile = None,
    full: Full = False,
) -> None:
    """Evaluate a plan file, ours or TorchRec's, and print the report.

    Planner.save() writes the file for any ShardingPlan. Exits with 3 if Planner.load() would refuse it for memory.
    """
    from ...files.comparison import require_fit_as_planned
    from ...files.plan_file import read_plan
    from ...report import Report

    check_outputs([html, json], [plan])
    stored = read_plan(plan)
    evaluated_plan = stored.evaluate()
    write_report(Report.from_plan(evaluated_plan), full, html, json)
    require_fit_as_planned(stored, evaluated_plan)
