"""Finds each table's `ParameterConstraints`, however they are keyed."""

import difflib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from torchrec.distributed.planner import ParameterConstraints

from ..common.errors import InvalidInputError

UserConstraints: TypeAlias = Mapping[str, ParameterConstraints] | ParameterConstraints
TableKey = tuple[str, str]  # its collection's path, and its name

_TYPO_LIKENESS = 0.75  # two swapped letters in four


def match_constraints(
    user_constraints: UserConstraints, tables: Sequence[TableKey]
) -> tuple[dict[TableKey, ParameterConstraints], list[str]]:
    """By table, and the keys that match none. `path.name` wins over `name`, and that over a default."""
    if isinstance(user_constraints, ParameterConstraints):
        return dict.fromkeys(tables, user_constraints), []
    if not isinstance(user_constraints, Mapping):
        raise InvalidInputError(
            f"constraints takes a dict of ParameterConstraints, or one for all tables, not {user_constraints!r:.60}"
        )
    keys = {(path, name): (f"{path}.{name}", name) for path, name in tables}
    matched = {
        table: user_constraints[key]
        for table, table_keys in keys.items()
        for key in reversed(table_keys)
        if user_constraints.get(key)
    }
    valid_keys = {key for table_keys in keys.values() for key in table_keys}
    unused = [key for key in user_constraints if key not in valid_keys]
    _refuse_typos(unused, [key for table, table_keys in keys.items() if table not in matched for key in table_keys])
    if (
        isinstance(user_constraints, defaultdict)
        and user_constraints.default_factory
        and (default := user_constraints.default_factory())
    ):
        matched = dict.fromkeys(tables, default) | matched
    return matched, unused


def _refuse_typos(unused: Sequence[str], unconstrained: Sequence[str]) -> None:
    """Names that differ only in their numbers are other tables of a family, as `cat_1` and `cat_12` are."""

    def get_name_pattern(name: str) -> str:
        return re.sub(r"\d+", "0", str(name))

    # A shared path would make any two names alike, so a key is compared by its last part.
    names = {get_name_pattern(name.rpartition(".")[2]): name.rpartition(".")[2] for name in unconstrained}
    for key in unused:
        table_key = get_name_pattern(str(key).rpartition(".")[2])
        nearest = difflib.get_close_matches(table_key, names, 1, _TYPO_LIKENESS)
        nearest += [name for name in names if set(name) == set(table_key)]  # Short names are unlike after one slip.
        if nearest and table_key not in names:
            raise InvalidInputError(f"In constraints, table {key!r} is unknown. Did you mean {names[nearest[0]]!r}?")
