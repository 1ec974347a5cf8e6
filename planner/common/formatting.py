"""Formats names and sizes for messages and reports."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby


def format_truncated_list(names: Iterable[str], max_count: int = 5) -> str:
    names = [escape_controls(str(name)) for name in names]
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def escape_controls(text: str) -> str:
    """Escape control characters, which a terminal would otherwise interpret."""
    return text if text.isprintable() else repr(text)[1:-1]


def format_bytes(count: float) -> str:
    power = min(4, int(math.log2(max(abs(count), 1)) // 10))
    return f"{count / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def pack_ranks(ranks: Sequence[int]) -> list[int | str]:
    """Consecutive ranks as "0-7"."""
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]))
    return [item for run in runs for item in (run if len(run) < 3 else [f"{run[0]}-{run[-1]}"])]
