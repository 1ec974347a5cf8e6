"""The base class of every file schema, and the formatting of its validation errors."""

import reprlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any, NoReturn, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from .errors import InvalidInputError, suggest_name
from .formatting import escape_controls

_MAX_LISTED_ERRORS = 5

Location = Sequence[int | str]


def format_location(location: Location) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


@lru_cache(64)  # A generated list may repeat one error in every table.
def _format_unknown_name(description: str, name: str, valid_names: tuple[str, ...]) -> str:
    return f"{description} {name!r} is unknown. {suggest_name(name, valid_names)}"


def _raise_unknown_name(description: str, name: object, valid_names: Collection[str]) -> NoReturn:
    """Pydantic adds the location to a `ValueError`."""
    raise ValueError(
        _format_unknown_name(description, name if isinstance(name, str) else reprlib.repr(name), tuple(valid_names))
    )


def create_choice_validator(valid_names: Collection[str], *, or_any: bool = False) -> BeforeValidator:
    """Accept one of `valid_names`, ignoring case and separators. With `or_any`, other names pass unchanged."""

    def normalize_spelling(name: object) -> str:
        return name.lower().replace("_", "").replace("-", "").replace(" ", "") if isinstance(name, str) else ""

    by_spelling = {normalize_spelling(name): str(name) for name in valid_names}

    def resolve_choice(name: object) -> object:
        if normalize_spelling(name) not in by_spelling and not or_any:
            _raise_unknown_name("the value", name, by_spelling.values())
        return by_spelling.get(normalize_spelling(name), name)

    return BeforeValidator(resolve_choice)


def _parse_number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"it should be a number, not {value!r}")
    if isinstance(value, str) and "e" in value.lower():
        with suppress(ArithmeticError):
            return float(Decimal(value))
    return value


Number = Annotated[float, BeforeValidator(_parse_number)]
Integer = Annotated[int, BeforeValidator(_parse_number)]
# Accept a scalar as a list of one element.
SCALAR_AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class InputRecord(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, value: object) -> object:
        """Reject unknown keys, and drop null values so that their defaults apply."""
        if not isinstance(value, dict):
            return value
        valid_names = cls.model_fields
        for key in (key for key in value if key not in valid_names):
            _raise_unknown_name("the key", key, valid_names)
        return {key: value for key, value in value.items() if value is not None}

    @classmethod
    def parse(cls, value: object, format_path: Callable[[Location], str] = format_location) -> Self:
        """Validate `value`. `format_path` formats the location of each error."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            # A list whose only item is wrong is also reported as too short.
            errors = [
                detail
                for detail in error.errors(include_url=False)
                if not (detail["type"] == "too_short" and detail["input"])
            ]
            messages = [
                ": ".join(filter(None, (escape_controls(format_path(detail["loc"])), _format_validation_error(detail))))
                for detail in errors[:_MAX_LISTED_ERRORS]
            ]
            more = [f"and {len(errors) - len(messages):,} more"] if len(errors) > len(messages) else []
            raise InvalidInputError("\n  ".join(messages + more)) from None

    def dump_set_fields(self) -> dict[str, Any]:
        """JSON-serializable values of the fields that were set."""
        return self.model_dump(mode="json", exclude_unset=True)

    def dump_non_defaults(self) -> dict[str, Any]:
        """JSON-serializable values of the fields that differ from their defaults."""
        return self.model_dump(mode="json", exclude_defaults=True)


def _format_validation_error(detail: ErrorDetails) -> str:
    if detail["type"] == "value_error":
        return str(detail["ctx"]["error"])
    if detail["type"] == "missing":
        return "it is missing"
    expectation = "it should hold keys and values" if detail["type"] == "model_type" else detail["msg"].split(", ")[0]
    return f"{expectation.replace('Input ', 'it ')}, not {reprlib.repr(detail['input'])}"
