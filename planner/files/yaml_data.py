"""Reads YAML as data. Scalars stay text until the schema types them, so a table may be named `no` or `007`."""

import re
from typing import Any

import yaml
from yaml.composer import Composer

from ..common.errors import InvalidInputError
from .storage import reject_duplicate_keys


# PyYAML's parser in C is fast, but its composer in C crashes the process on deep nesting.
class _Loader(yaml.CSafeLoader, Composer):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012
    get_single_node = Composer.get_single_node

    def __init__(self, text: str) -> None:
        super().__init__(text)
        Composer.__init__(self)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        scalar_keys = [(key.value, value) for key, value in node.value if isinstance(key, yaml.ScalarNode)]
        reject_duplicate_keys([(key, f"line {value.start_mark.line + 1}") for key, value in scalar_keys])
        super().flatten_mapping(node)
        # Without this, merges of merges double in length at each level.
        node.value = list({str(key.value): (key, value) for key, value in node.value}.values())


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("^(?:~|null|)$"), ["~", "n", ""])
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("^<<$"), ["<"])


def parse_yaml(text: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        raise InvalidInputError(f"{line} is not YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InvalidInputError(f"its YAML cannot be read: {error}") from None
