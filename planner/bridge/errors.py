"""Turns the core's errors into TorchRec's."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchrec.distributed.planner.types import PlannerError, PlannerErrorType

from ..common.errors import InfeasiblePlanError, InvalidInputError, PlanningError


@contextmanager
def as_planner_errors() -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise PlannerError(str(error), PlannerErrorType.INPUT_VALIDATION) from None
    except InfeasiblePlanError as error:
        raise PlannerError(str(error), PlannerErrorType.INSUFFICIENT_STORAGE) from None
    except PlanningError as error:
        raise PlannerError(str(error), PlannerErrorType.OTHER) from None
