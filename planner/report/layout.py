"""Lays out tables and labelled lines within 120 columns."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tabulate import tabulate

WIDTH = 120

Row = dict[str, Any]
Column = tuple[str, Callable[[Row], object]]  # a heading that starts with "<" aligns left


def format_grid(rows: Iterable[Row], columns: Sequence[Column]) -> str:
    return tabulate(
        [[cell(row) for _, cell in columns] for row in rows],
        [heading.lstrip("<") for heading, _ in columns],
        colalign=["left" if heading.startswith("<") else "right" for heading, _ in columns],
        disable_numparse=True,
    )


def wrap_labelled_line(label: str, text: str) -> str:
    return textwrap.fill(text, WIDTH, initial_indent=label.ljust(12), subsequent_indent=" " * 14)


def format_labelled_lines(title: str, lines: dict[str, list[str]]) -> str:
    entries = (
        wrap_labelled_line("" if number else label, text)
        for label, texts in lines.items()
        for number, text in enumerate(texts)
    )
    return "\n".join([title, "=" * WIDTH, *entries])
