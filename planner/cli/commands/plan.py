from pathlib import Path
from typing import Annotated

import typer

from ..options import Full, HtmlFile, JsonFile, Overrides, PresetDirectory, Tables
from ..output import check_outputs, show_spinner, write_report


def plan(
    tables: Tables,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the plan, for the training job.")] = None,
    html: HtmlFile = None,
    json: JsonFile = None,
    previous: Annotated[
        Path | None, typer.Option(metavar="PLAN", help="Replan, moving as little as possible from this plan.")
    ] = None,
    replay: Annotated[
        list[Path] | None,
        typer.Option(metavar="LOG", help="Run this log through the plan's caches, and report the simulated hit rates."),
    ] = None,
    limits: Annotated[
        bool, typer.Option("--limits", help="Say what limits the plan, by planning again with more of each resource.")
    ] = False,
    full: Full = False,
    presets: PresetDirectory = None,
) -> None:
    """Plan a table list's sharding and print the report.

    \b
    For example:
      shardwright plan tables.csv cluster=a100-40 world_size=8 batch_size=2048 --out plan.json
      shardwright plan tables.yaml fused_params.optimizer=adagrad fused_params.cache_load_factor=0.1
    """
    from ...files.plan_file import read_plan
    from ...files.table_list import read_table_list
    from ...report import Report
    from ..composition import compose_config
    from ..make_plan import find_plan_limits, make_plan, replay_logs, serialize_plan_file

    config = compose_config(overrides or (), presets)
    check_outputs([out, html, json], [tables, *config.list_input_files(), *(replay or ())])
    check_outputs([html, json], [previous] if previous else [])  # --out may overwrite --previous.
    table_list = read_table_list(tables)
    previous_plan = read_plan(previous) if previous else None
    with show_spinner(f"Planning {len(table_list.content.tables):,} tables on {config.world_size:,} ranks"):
        new_plan = make_plan(table_list, config, previous_plan)
        limited_by = find_plan_limits(table_list, config) if limits else None
    report = Report.from_plan(replay_logs(new_plan, table_list, config, replay) if replay else new_plan, limited_by)
    write_report(report, full, html, json, {out: serialize_plan_file(new_plan, table_list, config)} if out else None)
