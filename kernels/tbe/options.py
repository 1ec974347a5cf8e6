"""The fused params that Shardwright implements around FBGEMM's TBE, whose constructor does not accept them."""

from collections.abc import Mapping
from typing import Any

OPTIMIZER_IN_BACKWARD = "optimizer_in_backward"
MICRO_BATCH_COUNT = "micro_batch_count"  # Only the planner reads it.
INITIAL_ACCUMULATOR_VALUE = "initial_accumulator_value"
EXTENSION_PARAMS = OPTIMIZER_IN_BACKWARD, MICRO_BATCH_COUNT, INITIAL_ACCUMULATOR_VALUE
# FBGEMM's prefetching cache pairs each prefetch with one forward pass and one update, in order.
_PREFETCH_PARAMS = "prefetch_pipeline", "multipass_prefetch_config"


def accumulates_gradients(fused_params: Mapping[str, Any] | None) -> bool:
    return not (fused_params or {}).get(OPTIMIZER_IN_BACKWARD, True)


def get_constructor_params(fused_params: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `fused_params` that reach FBGEMM."""
    excluded_names = EXTENSION_PARAMS + (_PREFETCH_PARAMS if accumulates_gradients(fused_params) else ())
    return {name: value for name, value in fused_params.items() if name not in excluded_names}
