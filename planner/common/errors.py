"""The planner's exceptions, and the validators that raise them."""

import difflib
import math
from collections.abc import Collection
from numbers import Real

from .formatting import format_truncated_list


class PlanningError(Exception):
    """No plan can be returned."""


class InvalidInputError(PlanningError):
    """The tables, cluster or constraints are malformed, or ask for something that cannot run."""


class InfeasiblePlanError(PlanningError):
    """The input is valid, but no plan within its memory and placement constraints was found."""

    def __init__(self, message: str, proved: bool = False) -> None:
        super().__init__(message)
        self.proved = proved


def require_number(
    description: str, value: object, minimum: float, maximum: float = math.inf, *, integer: bool = False
) -> None:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and minimum <= number <= maximum and (number.is_integer() or not integer)):
        span = f"of at least {minimum:,}" if maximum == math.inf else f"from {minimum:,} to {maximum:,}"
        raise InvalidInputError(f"{description} must be a {'whole ' if integer else ''}number {span}, not {value!r}")


def require_positive(description: str, value: object, maximum: float = math.inf) -> None:
    if not (isinstance(value, Real) and math.isfinite(value) and 0 < float(value) <= maximum):
        limit = "" if maximum == math.inf else f" and at most {maximum:,}"
        raise InvalidInputError(f"{description} must be above 0{limit}, not {value!r}")


def suggest_name(name: object, valid_names: Collection[str]) -> str:
    nearest = difflib.get_close_matches(str(name), [str(valid_name) for valid_name in valid_names], n=1, cutoff=0.3)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {format_truncated_list(valid_names) or 'none'}."


def require_known(description: str, name: object, valid_names: Collection[str]) -> None:
    if name not in valid_names:
        raise InvalidInputError(f"{description} {name!r} is unknown. {suggest_name(name, valid_names)}")
