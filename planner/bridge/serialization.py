"""Converts TorchRec's and FBGEMM's settings to and from the JSON values in files."""

from collections.abc import Mapping
from enum import Enum
from functools import cache
from typing import Any, get_type_hints

from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    CacheAlgorithm,
    MultiPassPrefetchConfig,
)
from pydantic import TypeAdapter
from torchrec.distributed.types import CacheParams, KeyValueParams, ParameterSharding

from ..common.errors import InvalidInputError, require_known
from ..files.schema import PlanSettings
from .settings import CACHE_FIELDS, PLAIN_FIELDS

_ENUMS = {
    "cache_algorithm": CacheAlgorithm,
    "bounds_check_mode": BoundsCheckMode,
    "cache_precision": SparseType,
    "output_dtype": SparseType,
}


def serialize_settings(params: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `params` that a plan carries."""

    def serialize(value: Any) -> Any:
        if isinstance(value, MultiPassPrefetchConfig):
            return value._asdict()
        return value.name.lower() if isinstance(value, Enum) else value

    return {name: serialize(params[name]) for name in PlanSettings.model_fields if params.get(name) is not None}


def read_entry_settings(entry: ParameterSharding) -> dict[str, Any]:
    cached = {name: getattr(entry.cache_params or CacheParams(), field) for field, name in CACHE_FIELDS.items()}
    return serialize_settings(cached | {name: getattr(entry, name) for name in PLAIN_FIELDS})


def deserialize_settings(settings: PlanSettings) -> dict[str, Any]:
    params = {name: value for name, value in settings if value is not None}
    for name in params.keys() & _ENUMS.keys():
        require_known(f"In this FBGEMM, {name}", params[name].upper(), _ENUMS[name].__members__)
        params[name] = _ENUMS[name][params[name].upper()]
    if settings.multipass_prefetch_config:
        params["multipass_prefetch_config"] = MultiPassPrefetchConfig(**dict(settings.multipass_prefetch_config))
    return params


@cache
def _get_adapters() -> dict[str, TypeAdapter]:
    return {name: TypeAdapter(kind) for name, kind in get_type_hints(KeyValueParams).items()}


def serialize_key_value_params(params: KeyValueParams | None) -> dict[str, Any] | None:
    if params is None:
        return None
    defaults = vars(KeyValueParams())
    serialized = {}
    for name, adapter in _get_adapters().items():
        if (value := getattr(params, name)) != defaults[name]:
            serialized[name] = adapter.dump_python(value, mode="json", warnings=False)
            if (
                adapter.validate_python(serialized[name]) != value
            ):  # such as a subclass, which would come back as its base
                raise InvalidInputError(f"a plan file holds only plain values, which key_value_params.{name} is not")
    return serialized


def deserialize_key_value_params(serialized: Mapping[str, Any] | None) -> KeyValueParams | None:
    if serialized is None:
        return None
    values = {}
    for name, value in serialized.items():
        require_known("In key_value_params, the key", name, _get_adapters())
        try:
            values[name] = _get_adapters()[name].validate_python(value)
        except ValueError:
            raise InvalidInputError(f"key_value_params.{name} cannot be {value!r:.60}") from None
    return KeyValueParams(**values)
