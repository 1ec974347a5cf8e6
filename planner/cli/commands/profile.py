from pathlib import Path
from typing import Annotated

import typer

from ..options import Tables
from ..output import check_outputs, write_outputs


def profile(
    tables: Tables,
    logs: Annotated[
        list[Path],
        typer.Argument(metavar="LOG", help="Parquet, text, .npy or .npz files, or directories of them, oldest first."),
    ],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the profile, for plan's traffic=.")] = None,
    columns: Annotated[
        str | None,
        typer.Option(metavar="A,B,...", help="The columns of a log with no header. cat_0..25 means 26 names."),
    ] = None,
    delimiter: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help=r"The text between a line's cells, if that is unclear. \t is a tab."),
    ] = None,
    hash_ids: Annotated[
        bool, typer.Option("--hash", help="Hash integer ids into their table, as text ids always are.")
    ] = False,
    separator: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The text between the ids in one cell, if that is unclear.")
    ] = None,
    global_batch_size: Annotated[
        int | None, typer.Option(min=1, max=10**12, metavar="N", help="The batch size that the summary describes.")
    ] = None,
) -> None:
    """Measure pooling factors and miss-ratio curves from a log.

    A log has one row per sample and one column per feature. A table's column has the table's name, unless the table
    list gives feature_names.

    \b
    For example:
      shardwright profile tables.csv day_0.parquet --out traffic.json
      shardwright profile tables.csv day_0.gz --columns label,int_0..12,cat_0..25
      shardwright plan tables.csv traffic=traffic.json
    """
    from ...files.profiles import serialize_profile
    from ...files.table_list import read_table_list
    from ...traffic.columns import parse_column_names
    from ...traffic.logs import LogReader
    from ...traffic.summary import summarize_profile
    from ...traffic.table_lists import create_profiled_tables

    names = None if columns is None else parse_column_names(columns)
    log = LogReader(logs, separator, hash_ids, names, delimiter and delimiter.replace(r"\t", "\t"))
    check_outputs([out], [tables, *log.list_files()])
    table_list = read_table_list(tables).content
    traffic = log.profile(create_profiled_tables(table_list.tables))
    write_outputs(
        summarize_profile(traffic, global_batch_size or table_list.batch_size_global),
        {out: serialize_profile(traffic)} if out else {},
    )
