"""Reads and writes versioned profile files."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from ..common.errors import InvalidInputError
from .migrations import require_format
from .storage import AnyPath, add_error_context, format_json, parse_json, read_text, write_files

Profile = TypeVar("Profile", bound=BaseModel)


def serialize_profile(profile: BaseModel) -> str:
    return format_json(profile.model_dump(mode="json"))


def save_profile(profile: BaseModel, path: AnyPath) -> None:
    write_files({path: serialize_profile(profile)})


def load_profile(profile_class: type[Profile], path: AnyPath) -> Profile:
    with add_error_context(path):
        data = parse_json(read_text(path))
        require_format(
            data, profile_class.model_fields["format"].default, profile_class.model_fields["version"].default
        )
        try:
            return profile_class.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            raise InvalidInputError(
                f"{'.'.join(map(str, first['loc']))}: {first['msg']}, not {first['input']!r:.60}"
            ) from None
