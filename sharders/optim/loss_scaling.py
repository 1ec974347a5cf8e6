"""Rejects a `GradScaler` whose loss depends on tables that are updated in the backward pass.

Such a table would apply the scaled gradient before `GradScaler` can unscale it or skip the step. The backward pass
cannot tell a scaled gradient from a large one, so the check wraps `GradScaler.scale`, which runs before it.
"""

from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.utils.weak import WeakIdKeyDictionary

# Used as a weak set: the autograd leaves of TBEs that update their rows in the backward pass.
_in_backward_leaves = WeakIdKeyDictionary()


def reject_loss_scaling(leaves: Iterable[Tensor]) -> None:
    """Make an enabled `GradScaler` raise in `scale(loss)` if the autograd graph of `loss` contains any of `leaves`."""
    _install_check()
    for leaf in leaves:
        _in_backward_leaves[leaf] = None


@cache
def _install_check() -> None:
    for scaler_class in (GradScaler, ShardedGradScaler):
        scaler_class.scale = _add_check(scaler_class.scale)  # type: ignore[method-assign]


def _add_check(scale: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(scale)
    def scale_with_check(scaler: GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled() and _in_backward_leaves and _reaches_in_backward_leaf(outputs):
            raise RuntimeError(
                "GradScaler cannot unscale the gradients of embedding tables that are updated in the backward pass. "
                "Pass optimizer_in_backward=False to the sharders, or use bfloat16 without a GradScaler. "
                "No table was updated."
            )
        return scale(scaler, outputs)

    return scale_with_check


def _reaches_in_backward_leaf(outputs: Any) -> bool:
    if isinstance(outputs, list | tuple):
        return any(map(_reaches_in_backward_leaf, outputs))
    if not isinstance(outputs, Tensor) or outputs.grad_fn is None:
        return False
    pending_nodes: list[Any] = [outputs.grad_fn]
    visited_nodes: set[Any] = {None}
    while pending_nodes:
        node = pending_nodes.pop()
        if hasattr(node, "variable") and node.variable in _in_backward_leaves:
            return True
        next_nodes = {next_node for next_node, _ in node.next_functions} - visited_nodes
        visited_nodes |= next_nodes
        pending_nodes += next_nodes
    return False
