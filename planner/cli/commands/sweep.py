from typing import Annotated

import typer

from ..options import HtmlFile, JsonFile, PresetDirectory, Tables
from ..output import check_outputs, write_outputs


def sweep(
    tables: Tables,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=A,B", help="The settings of `plan`; any may list several values."),
    ] = None,
    price: Annotated[
        list[str] | None,
        typer.Option(metavar="[CLUSTER=]PRICE", help="The price of a GPU-hour, for one cluster or for all."),
    ] = None,
    target_step_ms: Annotated[float | None, typer.Option(metavar="MS", help="The longest step to accept.")] = None,
    target_throughput: Annotated[
        float | None, typer.Option(metavar="SAMPLES", help="The fewest samples a second to accept.")
    ] = None,
    html: HtmlFile = None,
    json: JsonFile = None,
    presets: PresetDirectory = None,
) -> None:
    """Plan on many clusters, and name the smallest that fits and the cheapest that is fast enough.

    Every combination of the values is planned. Unless it is set, world_size doubles from 1 to 128.

    \b
    For example:
      shardwright sweep tables.csv cluster=a100-80,h100-80 world_size=8,16,32 batch_size=2048,4096
      shardwright sweep tables.csv growth.rows=1,2 --price 2.5 --target-throughput 5e6 --html costs.html
    """
    from ...common.errors import InfeasiblePlanError
    from ...files.storage import format_json
    from ...files.table_list import read_table_list
    from ...report.sweep import render_sweep_page, render_sweep_text
    from ..sweep_runner import expand_combinations, run_sweep
    from ..sweep_selection import SweepTarget, read_prices

    target = SweepTarget.from_options(target_step_ms, target_throughput)
    cases = expand_combinations(overrides or [], presets)
    prices = read_prices(price or (), dict.fromkeys(config.cluster.build_hardware().name for _, config in cases))
    check_outputs([html, json], {tables, *(file for _, config in cases for file in config.list_input_files())})
    results = run_sweep(read_table_list(tables), cases, prices, target)
    files = {path: render(results) for path, render in ((html, render_sweep_page), (json, format_json)) if path}
    write_outputs(render_sweep_text(results), files)
    if not any(point["fits"] for point in results["points"]):
        raise InfeasiblePlanError(
            "None of these clusters holds the tables. `shardwright plan` says why, and what would."
        )
    if not any(point["meets_target"] for point in results["points"]):
        raise InfeasiblePlanError(
            "None of these clusters reaches the target. `shardwright plan --limits` says what would help."
        )
