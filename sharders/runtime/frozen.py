"""Keeps tables with `requires_grad=False` as they are. TorchRec's fused kernels would train them."""

from collections.abc import Mapping
from typing import Any

from fbgemm_gpu.split_embedding_configs import EmbOptimType

from ...planner.bridge.settings import remove_optimizer_params


def frozen_params(fused_params: Mapping[str, Any]) -> dict[str, Any]:
    """SGD keeps no state, and at a rate of 0 a backward pass changes nothing."""
    return remove_optimizer_params(fused_params) | {"optimizer": EmbOptimType.EXACT_SGD, "learning_rate": 0.0}
