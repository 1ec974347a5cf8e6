"""Access to the private state of TorchRec's `MCHManagedCollisionModule`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec import JaggedTensor
from torchrec.modules.mc_modules import ManagedCollisionModule, MCHManagedCollisionModule

from ..private import overwrite
from .arrays import EMPTY
from .scores import COUNTS, LAST_SEEN, supports_policy

__all__ = ["COUNTS", "EMPTY", "LAST_SEEN"]


def supports_batching(module: ManagedCollisionModule) -> bool:
    """Whether `TableBatchedZch` can run `module`. Subclasses and other policies must run their own code."""
    return type(module) is MCHManagedCollisionModule and supports_policy(module._eviction_policy)


def get_columns(module: MCHManagedCollisionModule) -> dict[str, Tensor]:
    """Return the per-slot buffers, all sorted by id: ids, slots, then the policy's metadata."""
    return {"ids": module._mch_sorted_raw_ids, "slots": module._mch_remapped_ids_mapping, **module._mch_metadata}


def replace_columns(module: MCHManagedCollisionModule, columns: Mapping[str, Tensor]) -> None:
    metadata = {name: columns[name] for name in module._mch_metadata}
    overwrite(module, **{f"_mch_{name}": column for name, column in metadata.items()})
    overwrite(
        module,
        _mch_sorted_raw_ids=columns["ids"],
        _mch_remapped_ids_mapping=columns["slots"],
        _mch_metadata=metadata,
    )


def concatenate_steps(modules: Sequence[MCHManagedCollisionModule], device: torch.device) -> Tensor:
    """Make the modules' step buffers views of one tensor. Writing to the returned alias raises no buffer's version."""
    steps = torch.cat([module._current_iter_tensor.to(device) for module in modules])
    for index, module in enumerate(modules):
        overwrite(module, _current_iter_tensor=steps[index : index + 1])
    return steps.data


def release_columns(module: MCHManagedCollisionModule) -> None:
    """Move the per-slot buffers of an empty module to the meta device, so that batching needs no second copy."""
    replace_columns(module, {name: column.to("meta") for name, column in get_columns(module).items()})


def has_plain_columns(module: ManagedCollisionModule) -> bool:
    """Whether `module` saves MCH's columns and nothing more, so that its entries can move between shards."""
    small_buffer_count = 2  # The step and the shard boundaries.
    return (
        isinstance(module, MCHManagedCollisionModule)
        and len(module.state_dict()) == len(get_columns(module)) + small_buffer_count
    )


def clear_history(module: MCHManagedCollisionModule) -> None:
    """Discard what `module` received before its buffers were loaded."""
    overwrite(module, _current_iter=-1, _current_history_buffer_offset=0, _evicted=False)


def export_history(module: MCHManagedCollisionModule) -> dict[str, Any]:
    """Return the steps since the last eviction, one id for each of their lookups, and the policy's metadata, on CPU."""
    if module._current_iter in (-1, module._last_eviction_iter):
        return {"step_count": 0}
    size = module._current_history_buffer_offset
    return {
        "step_count": module._current_iter - module._last_eviction_iter,
        "ids": module._history_accumulator[:size].to("cpu", copy=True),
        "metadata": {name: part[:size].to("cpu", copy=True) for name, part in module._history_metadata.items()},
    }


def import_history(module: MCHManagedCollisionModule, history: Mapping[str, Any]) -> None:
    """Replace the history with one that `export_history` returned at the module's present step."""
    clear_history(module)
    if not history["step_count"]:
        return
    step, ids = int(module._current_iter_tensor), history["ids"].to(module._mch_sorted_raw_ids.device)
    overwrite(module, _current_iter=step, _last_eviction_iter=step - history["step_count"])
    if module._input_history_buffer_size == -1:
        module._init_history_buffers({"ids": JaggedTensor(ids[:0], lengths=ids[:0])})
    grow_history(module, len(ids), history["step_count"])
    module._history_accumulator[: len(ids)] = ids
    for name, values in history["metadata"].items():
        module._history_metadata[name][: len(ids)] = values
    overwrite(module, _current_history_buffer_offset=len(ids))


def grow_history(module: MCHManagedCollisionModule, id_count: int, step_count: int = 1) -> None:
    """Make room for the `id_count` ids of `step_count` steps. TorchRec sizes the history once, by the first batch."""
    required_size = module._current_history_buffer_offset + id_count
    if 0 <= module._input_history_buffer_size < required_size:
        size = max(required_size, id_count * module._eviction_interval // step_count)
        module._input_history_buffer_size = size
        for buffer in (module._history_accumulator, *module._history_metadata.values()):
            buffer.data = torch.nn.functional.pad(buffer, (0, size - len(buffer)))
