"""Reads the fused params that a table's TBE will get, and writes them into a plan."""

import copy
import inspect
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, CacheAlgorithm
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from torchrec.distributed.types import CacheParams
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type
from torchrec.types import DataType

from ...kernels.tbe.options import (
    EXTENSION_PARAMS,
    INITIAL_ACCUMULATOR_VALUE,
    MICRO_BATCH_COUNT,
    OPTIMIZER_IN_BACKWARD,
    accumulates_gradients,
    get_constructor_params,
)
from ..common.errors import InvalidInputError, require_known, require_number
from ..inputs.sharder_support import SHARDWRIGHT_CAPABILITIES
from ..inputs.tbe import DTYPE_BYTES, OUTPUT_PARAMS, TbeSettings, find_ignored_setting
from .private import BATCH_KEY, get_attached_optimizers

# CacheParams' fields under their names in fused_params.
CACHE_FIELDS = {
    "algorithm": "cache_algorithm",
    "reserved_memory": "cache_reserved_memory",
    "precision": "cache_precision",
    "prefetch_pipeline": "prefetch_pipeline",
    "multipass_prefetch_config": "multipass_prefetch_config",
}
# Fields with the same name in constraints, plans and fused_params.
PLAIN_FIELDS = ("enforce_hbm", "stochastic_rounding", "bounds_check_mode", "output_dtype")

OPTIMIZER_ARGUMENTS = {
    *("optimizer", "learning_rate", "eps", "momentum", "eta", "beta1", "beta2", "weight_decay", "weight_decay_mode"),
    *("gradient_clipping", "max_gradient", "max_norm", "optimizer_state_dtypes", "extra_optimizer_config"),
    *("counter_based_regularization", "cowclip_regularization", "global_weight_decay"),
    *("ensemble_mode", "emainplace_mode", *EXTENSION_PARAMS),
}
_ADAMW_DEFAULTS = {"learning_rate": 1e-3, "weight_decay": 1e-2}  # Where torch's differ from FBGEMM's.
_WHOLE_TABLE_TYPES = EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD, EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD
_ADAGRAD_TYPES = EmbOptimType.EXACT_ADAGRAD, EmbOptimType.EXACT_ROWWISE_ADAGRAD
_SET_BY_TORCHREC = {
    "embedding_specs",
    "feature_table_map",
    "pooling_mode",
    "weights_precision",
    "device",
    "table_names",
}
_CONSUMED_BY_TORCHREC = {BATCH_KEY, "use_one_tbe_per_table", "res_store_shards", "res_enabled_tables"}
_TBE_ARGUMENTS = sorted(
    {*inspect.signature(SplitTableBatchedEmbeddingBagsCodegen).parameters, *_CONSUMED_BY_TORCHREC, *EXTENSION_PARAMS}
    - _SET_BY_TORCHREC
)
_ENUMS = {
    "optimizer": EmbOptimType,
    "weight_decay_mode": WeightDecayMode,
    "cache_algorithm": CacheAlgorithm,
    "bounds_check_mode": BoundsCheckMode,
    "cache_precision": SparseType,
    "output_dtype": SparseType,
}


def merge_optimizer_params(fused_params: Mapping[str, Any], weight: torch.Tensor) -> dict[str, Any]:
    """The sharder's `fused_params`, overridden by the optimizer that `apply_optimizer_in_backward` gave `weight`."""
    params = dict(fused_params)
    optimizers = get_attached_optimizers(weight)
    if len(optimizers) > 1:
        raise InvalidInputError(f"it has {len(optimizers)} optimizers attached, and TorchRec takes one")
    for optimizer, arguments in optimizers:
        params.update({"learning_rate" if name == "lr" else name: value for name, value in arguments.items()})
        if "betas" in arguments:
            params["beta1"], params["beta2"] = params.pop("betas")
        if optimizer is torch.optim.AdamW:  # FBGEMM's Adam decouples its weight decay.
            optimizer, params = torch.optim.Adam, _ADAMW_DEFAULTS | params
        try:
            params["optimizer"] = arguments.get("optimizer") or optimizer_type_to_emb_opt_type(optimizer)
        except ValueError:
            raise InvalidInputError(f"FBGEMM has no fused form of its optimizer, {optimizer.__name__}") from None
    return params


def validate_extension_params(params: Mapping[str, Any]) -> None:
    if not isinstance(params.get(OPTIMIZER_IN_BACKWARD, True), bool):
        raise InvalidInputError(f"{OPTIMIZER_IN_BACKWARD} must be True or False, not {params[OPTIMIZER_IN_BACKWARD]!r}")
    require_number(MICRO_BATCH_COUNT, params.get(MICRO_BATCH_COUNT, 1), 1, integer=True)
    if MICRO_BATCH_COUNT in params and not accumulates_gradients(params):
        raise InvalidInputError(f"{MICRO_BATCH_COUNT} needs {OPTIMIZER_IN_BACKWARD}=False")
    require_number(INITIAL_ACCUMULATOR_VALUE, params.get(INITIAL_ACCUMULATOR_VALUE, 0), 0)
    optimizer = params.get("optimizer", EmbOptimType.EXACT_SGD)
    if params.get(INITIAL_ACCUMULATOR_VALUE) and optimizer not in _ADAGRAD_TYPES:
        raise InvalidInputError(f"{INITIAL_ACCUMULATOR_VALUE} needs Adagrad or row-wise Adagrad, not {optimizer}")
    if accumulates_gradients(params) and optimizer in _WHOLE_TABLE_TYPES:
        raise InvalidInputError(
            f"{optimizer} changes rows in the forward pass, so it needs {OPTIMIZER_IN_BACKWARD}=True"
        )


def _validate_sharder_support(params: Mapping[str, Any], sharder: Any, weight: torch.Tensor) -> None:
    """TorchRec's sharders pass every argument to FBGEMM unchanged."""
    if getattr(sharder, "abilities", None) == SHARDWRIGHT_CAPABILITIES:
        return
    for optimizer, arguments in get_attached_optimizers(weight):
        if optimizer is torch.optim.AdamW or "betas" in arguments:
            raise InvalidInputError(
                "AdamW and betas need default_sharders(). Under TorchRec's sharders, use Adam with beta1, beta2 and "
                "weight_decay, which FBGEMM decouples as AdamW does"
            )
    if names := [name for name in EXTENSION_PARAMS if name in params]:
        raise InvalidInputError(f"{names[0]} needs default_sharders(); {type(sharder).__name__} does not support it")


def merge_fused_params(fused_params: Mapping[str, Any], weight: torch.Tensor, overrides: Any) -> dict[str, Any]:
    """In TorchRec's order: the sharder's, the table's optimizer, then `overrides` (a constraint or a plan's entry).

    The load factor stays the sharder's.
    """
    params = merge_optimizer_params(fused_params, weight)
    override_values = {
        name: getattr(overrides.cache_params or CacheParams(), field) for field, name in CACHE_FIELDS.items()
    }
    override_values.update({name: getattr(overrides, name) for name in PLAIN_FIELDS})
    params.update({name: value for name, value in override_values.items() if value is not None})
    for name in ("cache_precision", "output_dtype"):
        if isinstance(params.get(name), DataType):
            params[name] = SparseType.__members__.get(params[name].name, params[name])
    return params


def remove_optimizer_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """The fused params that reach the TBE of a frozen table."""
    return {name: value for name, value in params.items() if name not in OPTIMIZER_ARGUMENTS}


def read_settings(
    params: Mapping[str, Any], name: str, sharder: Any, weight: torch.Tensor, device: str, fp32_bags: bool
) -> TbeSettings:
    for key, enum_type in _ENUMS.items():
        if key in params and not isinstance(params[key], enum_type):
            raise InvalidInputError(f"{key} must be a member of FBGEMM's {enum_type.__name__}, not {params[key]!r}")
    for key in ("cache_reserved_memory", "cache_sets", "learning_rate"):
        require_number(key, params.get(key, 0), 0)
    validate_extension_params(params)
    _validate_sharder_support(params, sharder, weight)

    def get_lowercase_name(key: str, default: Any) -> Any:
        return params[key].name.lower() if key in params else default

    optimizer = params["optimizer"].value if "optimizer" in params else "exact_sgd"
    optimizer_source = None
    if OPTIMIZER_ARGUMENTS.intersection(get_constructor_params(params)):
        optimizer_source = "apply_optimizer_in_backward" if get_attached_optimizers(weight) else "fused_params"
    moments = params.get("optimizer_state_dtypes") or {}
    first, second = (DTYPE_BYTES[moments[key].value] if key in moments else 4 for key in ("momentum1", "momentum2"))
    counters = {"counter": 2, "cowclip": 2, "decouple_global": 1}.get(get_lowercase_name("weight_decay_mode", ""), 0)
    bias_correction = getattr(params.get("extra_optimizer_config"), "use_rowwise_bias_correction", False)
    grouping_params = {key: _normalize_number(value) for key, value in params.items() if key != "cache_load_factor"}
    if grouping_params.get("use_one_tbe_per_table"):
        grouping_params["use_one_tbe_per_table"] = name
    return TbeSettings(
        optimizer=optimizer,
        optimizer_set_by=optimizer_source,
        gradient_clipping=bool(params.get("gradient_clipping")),
        moment_bytes=(4 if optimizer == "ensemble_row_wise_adagrad" else first, second),
        row_counters=counters * (optimizer == "exact_row_wise_adagrad") + bias_correction,
        moments_on_host=bool(params.get("uvm_non_rowwise_momentum")),
        enforce_hbm=bool(params.get("enforce_hbm")),
        cache_load_factor=params.get("cache_load_factor"),
        cache_algorithm=get_lowercase_name("cache_algorithm", "lru"),
        cache_precision=get_lowercase_name("cache_precision", None),
        cache_sets=params.get("cache_sets", 0),
        prefetch_pipeline=bool(get_constructor_params(params).get("prefetch_pipeline")),
        output_dtype=get_lowercase_name("output_dtype", "fp32"),
        wire_bytes=_get_wire_bytes(sharder),
        group=repr(sorted((key, value) for key, value in grouping_params.items() if key not in OUTPUT_PARAMS)),
        output_group=repr([grouping_params.get(key) for key in OUTPUT_PARAMS]),
        micro_batch_count=int(params.get(MICRO_BATCH_COUNT, 1)) if accumulates_gradients(params) else 0,
        rejected=_get_rejection_reason(params) or find_ignored_setting(params, device, fp32_bags),
    )


def _normalize_number(value: Any) -> Any:
    """1, 1.0 and True compare equal, so they get the same `repr`."""
    return float(value) if isinstance(value, int | float) and not isinstance(value, Enum) else value


def _get_wire_bytes(sharder: Any) -> float | None:
    codecs = [
        codec for pair in (sharder.qcomm_codecs_registry or {}).values() for codec in (pair.forward, pair.backward)
    ]
    return sum(codec.quantized_dtype.itemsize for codec in codecs) / len(codecs) if codecs else None


def _get_rejection_reason(params: Mapping[str, Any]) -> str | None:
    try:
        for key in params:
            require_known("FBGEMM's TBE argument", key, _TBE_ARGUMENTS)
    except InvalidInputError as error:
        return str(error)
    if params.get("multipass_prefetch_config") and not params.get("prefetch_pipeline"):
        return "multipass_prefetch_config needs prefetch_pipeline"
    return None


def plan_fields(params: Mapping[str, Any], load_factor: float | None, cache: int) -> dict[str, Any]:
    """The arguments of a `ParameterSharding` that reproduce `params` under any sharder."""

    def get_plan_value(name: str) -> Any:
        value = params.get(name)
        return DataType[value.name] if isinstance(value, SparseType) else copy.copy(value)

    cache_fields = {field: get_plan_value(name) for field, name in CACHE_FIELDS.items()}
    if cache:
        # TorchRec gives tables whose settings differ a TBE each. A few bytes of reserve change nothing else.
        cache_fields["reserved_memory"] = float(cache_fields["reserved_memory"] or 0) + cache
    is_set = load_factor is not None or any(value is not None for value in cache_fields.values())
    cache_params = CacheParams(load_factor=load_factor, **cache_fields) if is_set else None
    return {"cache_params": cache_params, **{name: get_plan_value(name) for name in PLAIN_FIELDS}}
