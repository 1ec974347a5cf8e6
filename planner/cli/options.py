"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Tables = Annotated[Path, typer.Argument(metavar="TABLES", help="The table list: JSON, YAML or CSV.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="KEY=VALUE",
        help="Presets and settings, such as cluster=a100-40 world_size=16. `shardwright config` shows every key.",
    ),
]
PresetDirectory = Annotated[
    Path | None,
    typer.Option(
        "--presets",
        metavar="DIRECTORY",
        envvar="SHARDWRIGHT_PRESETS",
        exists=True,
        file_okay=False,
        help="A directory of presets, such as DIRECTORY/cluster/lab.yaml.",
    ),
]
JsonFile = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write the metrics as JSON; - prints them instead.")
]
HtmlFile = Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write the report as one web page.")]
Full = Annotated[bool, typer.Option("--full", help="List every table and rank, not only the largest.")]
