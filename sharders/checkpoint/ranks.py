"""Runs a function on every rank, so that an exception on any rank raises `CheckpointError` on all."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel

from ...kernels.collectives import select_rank_device
from .errors import CheckpointError, describe_error

Result = TypeVar("Result")
MAX_PROBLEMS_SHOWN = 20


class Ranks:
    """A process group, or a single process that has none. `context` is the first line of each error."""

    def __init__(self, group: dist.ProcessGroup | None, context: str, device: torch.device | None = None) -> None:
        self.group, self.context, self.device = group, context, device
        self.rank = dist.get_rank(group) if dist.is_initialized() else 0
        self.world_size = dist.get_world_size(group) if dist.is_initialized() else 1
        if self.rank < 0:
            raise CheckpointError(f"{context}\nThis rank is not in process_group.")
        if self.world_size > 1:
            select_rank_device(group, device)

    def get_collective_device(self) -> torch.device:
        uses_nccl = self.world_size > 1 and "nccl" in dist.get_backend_config(self.group)
        return torch.device("cuda", torch.cuda.current_device()) if uses_nccl else torch.device("cpu")

    def all_gather(self, function: Callable[[], Result]) -> list[Result]:
        """Return every rank's result of `function`."""
        report, error = _call_and_report(function)
        reports = [report] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(reports, report, self.group)
        self.raise_problems(_list_problems(reports), error)
        return [result for result, _ in reports]

    def coordinate(
        self,
        function: Callable[[], Result],
        combine: Callable[[list[Result]], list[Any]],
        clean_up: Callable[[], None],
    ) -> Any:
        """Gather the results of `function` on the first rank, where `combine` returns one reply for each rank.

        After a failure, the first rank calls `clean_up` before any rank raises.
        """
        report, error = _call_and_report(function)
        reports = [report] * self.world_size
        if self.world_size > 1:
            dist.gather_object(report, reports if self.rank == 0 else None, group=self.group, group_dst=0)
        replies: Any = None
        if self.rank == 0:
            results, problems = None, _list_problems(reports)
            if not problems:
                (results, problem), error = _call_and_report(lambda: combine([result for result, _ in reports]))
                problems = [problem] if problem else []
            if problems:
                clean_up()
            replies = [(result, problems) for result in results or [None] * self.world_size]
        received = [replies and replies[0]]
        if self.world_size > 1:
            dist.scatter_object_list(received, replies, group=self.group, group_src=0)
        self.raise_problems(received[0][1], error)
        return received[0][0]

    def raise_problems(self, problems: Iterable[str], cause: BaseException | None = None) -> None:
        """Raise if there are `problems`, which must be the same on every rank."""
        lines = list(dict.fromkeys(problems))
        if len(lines) > MAX_PROBLEMS_SHOWN:
            lines[MAX_PROBLEMS_SHOWN:] = [f"There are {len(lines) - MAX_PROBLEMS_SHOWN} more problems."]
        if lines:
            raise CheckpointError("\n".join([self.context, *lines])) from cause


def get_model_device(model: nn.Module) -> torch.device | None:
    if isinstance(model, DistributedModelParallel):
        return model.device
    return next((parameter.device for parameter in model.parameters() if parameter.is_cuda), None)


def _call_and_report(function: Callable[[], Any]) -> tuple[tuple[Any, str | None], Exception | None]:
    """Return `(result, error text)`, which can be sent to other ranks, and the exception."""
    try:
        return (function(), None), None
    except Exception as error:
        return (None, describe_error(error)), error


def _list_problems(reports: list[tuple[Any, str | None]]) -> list[str]:
    problems = {rank: problem for rank, (_, problem) in enumerate(reports) if problem is not None}
    if len(problems) == len(reports) and len(set(problems.values())) == 1:
        return [problems[0]]
    return [f"Rank {rank}: {problem}" for rank, problem in problems.items()]
