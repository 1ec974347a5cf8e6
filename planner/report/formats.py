"""Formats numbers and names for both the text report and the page."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain, zip_longest

from ..common.formatting import escape_controls, format_bytes, pack_ranks
from .layout import Row

_NAME_START = 4  # characters that a shortened name always keeps


def format_size(count: float) -> str:
    return format_bytes(count) if count else "-"


def format_ms(value: float) -> str:
    return f"{value:,.{3 if value < 10 else 1}f}" if value else "-"


def format_decimal(number: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{float(f'{number:.3g}'):,.12f}".rstrip("0").removesuffix(".")


def format_compact_count(count: int) -> str:
    for unit, suffix in ((10**9, "B"), (10**6, "M"), (10**4, "K")):
        if count >= unit:
            return f"{count / (1000 if suffix == 'K' else unit):.3g}{suffix}".replace("1e+03K", "1M")
    return str(count)


def format_utilization(used: int, budget: int) -> str:
    return f"{used / max(budget, 1):.0%}"


@lru_cache(64)  # Thousands of tables may be on the same thousand ranks.
def format_ranks(ranks: tuple[int, ...]) -> str:
    return ",".join(map(str, pack_ranks(ranks)))


def get_table_key(row: Row) -> tuple[str, str]:
    return row["collection"], row["name"]


def get_table_labels(tables: list[Row]) -> dict[tuple[str, str], str]:
    """Tables' names, with the collection in front where two tables have the same one."""
    counts = Counter(table["name"] for table in tables)
    return {key: escape_controls(".".join(key) if counts[key[1]] > 1 else key[1]) for key in map(get_table_key, tables)}


def truncate_middle(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width // 2 - 1]}..{text[1 - width // 2 :]}"


def abbreviate_names(names: Iterable[str], width: int) -> dict[str, str]:
    """Shorten each name to `width`. Colliding names show their first difference, or else get a number."""
    short = {name: truncate_middle(name, width) for name in names}
    for group in _find_collisions(short):
        common = next(index for index, letters in enumerate(zip_longest(*group)) if len(set(letters)) > 1)
        start = max(common - 2, _NAME_START)
        short |= {
            name: f"{name[:_NAME_START]}..{truncate_middle(name[start:], width - _NAME_START - 2)}" for name in group
        }
    for number, name in enumerate(chain.from_iterable(_find_collisions(short)), 1):
        short[name] = f"{short[name][: width - len(f'#{number}')]}#{number}"
    return short


def _find_collisions(short: dict[str, str]) -> list[list[str]]:
    groups = defaultdict(list)
    for name, shown in short.items():
        groups[shown].append(name)
    return [group for group in groups.values() if len(group) > 1]
