"""Finishes a save in a thread, with a process group of its own so that its collectives cannot mix with training's."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from weakref import ReferenceType, WeakKeyDictionary, ref

import torch.distributed as dist

from .errors import CheckpointError, describe_error

_logger = logging.getLogger(__name__)
# Both references are weak, so that `destroy_process_group` frees the groups.
_gloo_groups = WeakKeyDictionary[dist.ProcessGroup, ReferenceType[dist.ProcessGroup]]()
_pending_saves: list["_SaveFuture"] = []


class _SaveFuture(Future[None]):
    """Records whether the caller has seen the outcome."""

    is_retrieved = False
    thread: threading.Thread

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_retrieved = True
        return error


def get_background_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """Return a gloo group with the ranks of `group`. All of them must call this."""
    if not dist.is_initialized() or dist.get_world_size(group) == 1:
        return group
    group = group or dist.group.WORLD
    assert group
    if group not in _gloo_groups:
        ranks, is_subgroup = dist.get_process_group_ranks(group), group.size() < dist.get_world_size()
        _gloo_groups[group] = ref(dist.new_group(ranks, backend="gloo", use_local_synchronization=is_subgroup))
    return _gloo_groups[group]()


def start_background_save(finish_save: Callable[[], None]) -> Future[None]:
    future = _SaveFuture()

    def run_save() -> None:
        try:
            finish_save()
            future.set_result(None)
        except Exception as error:
            _logger.error("An asynchronous save failed. %s", describe_error(error))
            future.set_exception(error)

    future.set_running_or_notify_cancel()  # One rank alone cannot cancel it.
    future.thread = threading.Thread(target=run_save, name="shardwright-save", daemon=False)
    future.thread.start()
    _pending_saves.append(future)
    return future


def wait_for_background_save() -> None:
    """Wait for this process's asynchronous save. Raise its error, unless the caller has retrieved it."""
    while _pending_saves:
        _pending_saves[-1].thread.join()
        future = _pending_saves.pop()
        if not future.is_retrieved and (error := future.exception()):
            raise CheckpointError(f"The previous asynchronous save failed. {describe_error(error)}") from error
