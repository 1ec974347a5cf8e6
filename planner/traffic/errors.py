from collections.abc import Collection

from ..common.errors import InvalidInputError
from ..common.formatting import format_truncated_list


class TrafficError(InvalidInputError, ValueError):
    """A log, batch or profile that cannot be used."""


def format_quoted_names(names: Collection[str], limit: int = 40) -> str:
    """Quote the names, so that leading and trailing spaces are visible."""
    return format_truncated_list((repr(name[:80]) for name in names), limit) or "nothing"
