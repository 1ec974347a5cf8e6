"""What TorchRec's sharders for fused and quantised collections do differently."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torchrec.distributed.fused_params import FUSED_PARAM_QUANT_STATE_DICT_SPLIT_SCALE_BIAS
from torchrec.modules.embedding_configs import dtype_to_data_type
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection, convert_optimizer_type_and_kwargs
from torchrec.quant import embedding_modules as quantised

from ..inputs.tbe import TbeSettings
from ..schemes.registry import BASELINE, SCHEMES
from .settings import CACHE_FIELDS, PLAIN_FIELDS

_CARRIED_BY_PLANS = {"cache_load_factor", *CACHE_FIELDS.values(), *PLAIN_FIELDS}
_NOT_REPLICATED = "TorchRec cannot replicate a FusedEmbeddingBagCollection on CPU"
_NOT_SPLIT = "TorchRec splits a quantized table only with quant_state_dict_split_scale_bias=True"
_NO_SCALE = "with quant_state_dict_split_scale_bias, TorchRec fails on a table that has no scale and bias"


def is_quantised(module: nn.Module) -> bool:
    return isinstance(module, quantised.EmbeddingBagCollection | quantised.EmbeddingCollection)


def get_sharder_params(module: nn.Module, sharder: Any) -> Mapping[str, Any]:
    """The fused params that reach a module's training TBEs. A fused collection brings its own optimizer."""
    params = getattr(sharder, "fused_params", None) or {}
    if is_quantised(module):
        return {name: value for name, value in params.items() if name == "cache_load_factor"}
    if not isinstance(module, FusedEmbeddingBagCollection):
        return params
    optimizer, arguments = convert_optimizer_type_and_kwargs(module.optimizer_type(), dict(module.optimizer_kwargs()))
    return {name: params[name] for name in params.keys() & _CARRIED_BY_PLANS} | {"optimizer": optimizer, **arguments}


def read_inference_settings(module: Any, params: Mapping[str, Any]) -> TbeSettings:
    output = dtype_to_data_type(module.output_dtype())
    return TbeSettings("none", cache_load_factor=params.get("cache_load_factor"), output_dtype=output.name.lower())


def list_excluded_types(module: nn.Module, sharder: Any, device: str, dtype: str) -> dict[str, str]:
    """Sharding types that the sharder offers and then fails on."""
    if isinstance(module, FusedEmbeddingBagCollection) and device == "cpu":
        return {name: _NOT_REPLICATED for name, scheme in SCHEMES.items() if not scheme.traits.saves_shards}
    if is_quantised(module):
        splits = getattr(module, quantised.MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS, False)
        if not (sharder.fused_params or {}).get(FUSED_PARAM_QUANT_STATE_DICT_SPLIT_SCALE_BIAS, splits):
            return {name: _NOT_SPLIT for name, scheme in SCHEMES.items() if scheme is not BASELINE}
        if not dtype.startswith("int"):
            return {name: _NO_SCALE for name, scheme in SCHEMES.items() if not scheme.traits.splits_columns}
    return {}
