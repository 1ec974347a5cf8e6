"""Composes presets and overrides into a `PlanConfig`, with Hydra."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, get_args

import yaml
from hydra import compose, initialize, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel

from ..common.errors import InvalidInputError, require_known
from .config import GROUPS, PlanConfig

_ROOT = "shardwright_config"


def list_presets(preset_directory: Path | None) -> dict[str, list[str]]:
    """By group: the package's, then the user's."""
    names = {}
    for name, group in GROUPS.items():
        files = sorted(preset_directory.glob(f"{name}/*.[yY]*[lL]")) if preset_directory else []
        for path in (path for path in files if path.suffix != ".yaml"):
            raise InvalidInputError(f"Hydra reads only presets whose names end in .yaml: rename {path}")
        names[name] = list(dict.fromkeys([*group.presets, *(path.stem for path in files)]))
    return names


def compose_config(overrides: Sequence[str], preset_directory: Path | None = None) -> PlanConfig:
    names = list_presets(preset_directory)
    arguments = [argument for override in overrides for argument in _to_hydra_overrides(override, names)]
    try:
        with _initialize_hydra(preset_directory):
            composed = compose(_ROOT, arguments, return_hydra_config=True)
            chosen = composed.hydra.runtime.choices.get("cluster")
            values: Any = OmegaConf.to_container(
                OmegaConf.masked_copy(composed, _list_config_keys(composed)), resolve=True
            )
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        cause = (str(error) or str(error.__cause__)).split("\nConfig search path")[0].split("\nSee https")[0].strip()
        raise InvalidInputError(f"The settings {' '.join(overrides)} cannot be composed: {cause}") from None
    if isinstance(values.get("cluster"), dict) and chosen not in GROUPS["cluster"].presets:
        values["cluster"].setdefault("name", chosen)
    return PlanConfig.parse(values)


def _list_config_keys(composed: DictConfig) -> list[str]:
    return [str(key) for key in composed if key != "hydra"]


@contextmanager
def _initialize_hydra(preset_directory: Path | None) -> Iterator[None]:
    _store_presets()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Hydra's deprecation warnings
        with (
            initialize_config_dir(str(preset_directory.resolve()), version_base="1.3")
            if preset_directory
            else initialize(None, version_base="1.3")
        ):
            yield


@cache
def _store_presets() -> None:
    store = ConfigStore.instance()
    for name, group in GROUPS.items():
        for preset, values in group.presets.items():
            store.store(preset, values, group=name)
    defaults = {
        key: field.default for key, field in PlanConfig.model_fields.items() if isinstance(field.default, int | float)
    }
    store.store(_ROOT, {"defaults": ["_self_", *({name: group.default} for name, group in GROUPS.items())], **defaults})


def _iter_setting_keys(record: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in record.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from _iter_setting_keys(kind, f"{prefix}{name}.")


def _to_hydra_overrides(override: str, presets: dict[str, list[str]]) -> list[str]:
    """Validate the key, to suggest the nearest valid one, and allow values that no preset defines."""
    key, equals, value = override.lstrip("+").partition("=")
    if not (key and equals and value):
        raise InvalidInputError(f"{override!r} is not a setting: write key=value, such as world_size=16")
    if key in presets:
        if (file_key := GROUPS[key].file_key) and value not in presets[key] and Path(value).suffix == ".json":
            return [f"~{key}", f"++{key}.{file_key}={_quote_value(value)}"]  # the default preset would override it
        # By spelling alone, h100 is nearer to h200 than to h100-80.
        require_known(f"The {key} preset", value, [name for name in presets[key] if value in name] or presets[key])
        return [f"{key}={_quote_value(value)}"]
    valid_keys = [*_iter_setting_keys(PlanConfig), *presets]
    if key not in valid_keys and (nested := [valid_key for valid_key in valid_keys if valid_key.endswith(f".{key}")]):
        raise InvalidInputError(f"The setting {key!r} is unknown. Did you mean {nested[0]!r}?")
    require_known("The setting", key, valid_keys)
    if re.fullmatch(r"[0-9.]+(,[0-9.]+)+", value):
        raise InvalidInputError(
            f"{key} takes one plain number, not {value!r}. `shardwright sweep` plans several values."
        )
    # Quoted, a path needs no escapes. The schema gives each value its type.
    needs_quotes = value != "null" and not value.startswith(("[", "{", "'", '"'))
    return [f"++{key}={_quote_value(value) if needs_quotes else value}"]


def _quote_value(value: str) -> str:
    return QuotedString(value, Quote.single).with_quotes()
