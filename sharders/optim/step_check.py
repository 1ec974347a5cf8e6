"""Raises an error if tables accumulate gradients but the script never calls their optimizer's `step()`."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...kernels.tbe.accumulation import GradientAccumulator

MAX_BACKWARD_COUNT = 100  # Before the first step, if no other optimizer shows where a step ends.

_active_checks: "WeakSet[FirstStepCheck]" = WeakSet()


class FirstStepCheck:
    """Checks each training forward pass until `disable` is called. After that it costs nothing."""

    def __init__(self, accumulators: Sequence[GradientAccumulator]) -> None:
        self._accumulators = accumulators
        self._has_missed_step = False
        self._handles = [
            accumulator.tbe.register_forward_pre_hook(partial(self._check_forward, accumulator))
            for accumulator in accumulators
        ]
        _install_step_hook()
        _active_checks.add(self)

    def disable(self) -> None:
        for handle in self._handles:
            handle.remove()
        _active_checks.discard(self)

    def record_other_step(self) -> None:
        self._has_missed_step |= any(accumulator.has_gradients for accumulator in self._accumulators)

    def _check_forward(self, accumulator: GradientAccumulator, tbe: Any, _inputs: Any) -> None:
        if torch.is_grad_enabled() and (self._has_missed_step or accumulator.backward_count >= MAX_BACKWARD_COUNT):
            event = "another optimizer's step" if self._has_missed_step else f"{MAX_BACKWARD_COUNT} backward passes"
            raise RuntimeError(
                f"Table {tbe.table_names[0]!r} has optimizer_in_backward=False, so only model.fused_optimizer.step() "
                f"updates it, but that has not been called after {event}. Call it in each training step, or combine "
                "it with the dense optimizer in a CombinedOptimizer. If the first step is meant to come later, call "
                "it once before training."
            )


@cache
def _install_step_hook() -> None:
    def record_step(*_: Any) -> None:
        for check in _active_checks:
            check.record_other_step()

    register_optimizer_step_post_hook(record_step)
