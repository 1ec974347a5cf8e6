"""Plans on one rank, and gives the others the result or the failure."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torchrec.distributed.planner.types import PlannerError, PlannerErrorType

from ...kernels.collectives import broadcast_object

Result = TypeVar("Result")


def run_on_first_rank(plan: Callable[[], Result], group: dist.ProcessGroup | None) -> Result:
    message: Any = None
    failure = None
    if dist.get_rank(group) == 0:
        try:
            message = pickle.dumps(plan())
        except BaseException as error:  # Whatever it is, the other ranks are waiting.
            failure = error
            text = str(error) if isinstance(error, PlannerError) else f"Planning failed: {error!r}"
            message = text, getattr(error, "error_type", PlannerErrorType.OTHER)
    try:
        message = broadcast_object(message, group)
    except RuntimeError as error:
        raise failure or PlannerError(f"The plan could not be shared; a rank may have died: {error}") from error
    if not isinstance(message, bytes):
        raise failure or PlannerError(*message)
    return pickle.loads(message)
