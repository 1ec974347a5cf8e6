"""Turns the sharders' optimizer options, and the optimizers attached to tables, into fused params."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ...kernels.private import patch_optimizer_arguments
from ...kernels.tbe.options import EXTENSION_PARAMS, MICRO_BATCH_COUNT, OPTIMIZER_IN_BACKWARD
from ...planner.bridge.private import get_attached_optimizers
from ...planner.bridge.settings import merge_optimizer_params, validate_extension_params
from ...planner.common.errors import PlanningError


def add_accumulation_params(
    fused_params: dict[str, Any] | None, optimizer_in_backward: bool, micro_batch_count: int = 1
) -> dict[str, Any] | None:
    """The options travel in `fused_params`, which every sharder passes on and the planner reads."""
    options: dict[str, Any] = {} if optimizer_in_backward is True else {OPTIMIZER_IN_BACKWARD: optimizer_in_backward}
    if micro_batch_count != 1:
        options[MICRO_BATCH_COUNT] = micro_batch_count
    with _as_value_error("Invalid sharder option"):
        validate_extension_params(options)
    return (fused_params or {}) | options if options else fused_params


@contextmanager
def _as_value_error(context: str) -> Iterator[None]:
    try:
        yield
    except PlanningError as error:
        raise ValueError(f"{context}: {error}") from None


@contextmanager
def translate_optimizers(weights: Mapping[str, Tensor], fused_params: Mapping[str, Any] | None) -> Iterator[None]:
    """Within the block, each table's attached optimizer has FBGEMM's arguments. TorchRec cannot convert AdamW."""
    with ExitStack() as stack:
        for name, weight in weights.items():
            if not weight.requires_grad and not get_attached_optimizers(weight):
                continue
            with _as_value_error(f"Table {name!r}"):
                params = merge_optimizer_params(fused_params or {}, weight)
                validate_extension_params(params)
            if get_attached_optimizers(weight):
                stack.enter_context(patch_optimizer_arguments(weight, params))
        yield


def reject_extension_params(
    fused_params: Mapping[str, Any] | None, description: str, rejected_names: Sequence[str] = EXTENSION_PARAMS
) -> None:
    """For tables that run in TorchRec's own modules."""
    if names := [name for name in rejected_names if name in (fused_params or {})]:
        raise ValueError(f"{description} runs in TorchRec's own module, which does not support {' or '.join(names)}.")
