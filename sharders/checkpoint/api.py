"""`save_checkpoint` and `load_checkpoint`."""

import os
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import closing
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .background import get_background_group, start_background_save, wait_for_background_save
from .layout import MODEL, OPTIMIZER, RANK_STATE, RESERVED_KEYS, Notes
from .local_state import LocalState, OpaqueValue
from .optimizers import collect_optimizer_notes, flatten_optimizer
from .rank_state import collect_rank_state
from .ranks import Ranks, get_model_device
from .restoring import Restore
from .saving import Save
from .warm_start import WarmStartResult
from .weights import collect_hash_records


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
    incremental: bool = False,
    async_save: bool = False,
    process_group: dist.ProcessGroup | None = None,
) -> Future[None] | None:
    """Save to a directory or fsspec URL that all ranks share. Call it on every rank.

    `extra` is small state such as `{"step": 100}`; the first rank's is saved. The checkpoint in `folder` stays whole
    until the new one is committed. Any failure raises `CheckpointError` on every rank.

    `incremental` writes only the rows that changed since this job's last save to, or load from, `folder`.
    `async_save` returns a future once the state is copied to host memory, and writes it in a thread.
    """
    ranks = Ranks(process_group, f"Cannot save to {folder}.", get_model_device(model))

    def collect_state() -> LocalState:
        wait_for_background_save()
        if invalid_keys := [key for key in extra or () if key in RESERVED_KEYS or not isinstance(key, str)]:
            raise ValueError(f"The keys of extra must be strings other than {RESERVED_KEYS}, got {invalid_keys}.")
        state: dict[str, Any] = {MODEL: model.state_dict()}
        notes = Notes()
        if optimizer is not None:
            flat_optimizer = flatten_optimizer(optimizer, model)
            state[OPTIMIZER] = flat_optimizer.state_dict()
            notes = collect_optimizer_notes(model, state[MODEL], flat_optimizer)
        notes.hashes = collect_hash_records(model, state[MODEL])
        rank_state = collect_rank_state(model, ranks.rank, ranks.world_size)
        state[RANK_STATE] = {key: OpaqueValue(value) for key, value in rank_state.items()}
        if extra and ranks.rank == 0:
            state |= {key: value if type(value) is Tensor else OpaqueValue(value) for key, value in extra.items()}
        local_state = LocalState(notes)
        local_state.add_state(state)
        return local_state

    save = Save(folder, model, bool(incremental), bool(async_save))
    save.prepare(ranks, collect_state)
    if not async_save:
        save.finish(ranks)
        return None
    background_ranks = Ranks(get_background_group(process_group), ranks.context)
    return start_background_save(lambda: save.finish(background_ranks))


@torch.no_grad()
def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    strict: bool = True,
    allow_growth: bool = False,
    optimizer_step: int | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> dict[str, Any]:
    """Load what `save_checkpoint` or `dcp.save({"model": ..., "optimizer": ...})` wrote, under any plan and world size.

    Call it on every rank. It returns the other saved values, such as `extra`. Any mismatch raises `CheckpointError` on
    every rank, unless `strict=False`: then the entry is left unchanged, and listed in the result's `skipped`.
    With `allow_growth`, tables may be larger or new, and the rows that the checkpoint lacks are left unchanged.
    `optimizer_step` is the number of steps trained, for tables whose optimizer was saved without it.
    """
    ranks = Ranks(process_group, f"Cannot load {folder}.", get_model_device(model))
    ranks.all_gather(wait_for_background_save)
    with closing(Restore(folder, model, optimizer, optimizer_step, ranks)) as restore:
        restore.validate(strict, allow_growth)
        for message in restore.warnings:
            warnings.warn(message, stacklevel=3)
        ranks.context = f"Cannot load {folder}, and the model is now partly overwritten."
        restore.run()
    return restore.extra if strict else WarmStartResult(restore.extra, restore.skipped)
