"""Flattens any nesting of optimizers into one mapping by parameter key, and creates state that is allocated lazily."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from torch import Tensor, nn
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer

from ..collections.blocks import blocks_of
from ..optim.groups import TableGroup, TbeGroup
from ..walk import fused_tbes
from ..zch.reshard import CheckpointError
from .layout import Notes, get_table_name
from .private import get_save_param_groups, get_warmup_parameter, wrapped_optimizer

FUSED_PREFIX = "fused:"  # In `Notes.settings`, it tells a table's fused group from its dense group.
_PARAMETER_LISTS = ("params", "param_names")  # The entries of a group that are not settings.


class OptimizerParameter(NamedTuple):
    parameter: Tensor
    owner: Any  # The optimizer whose `state` has this parameter's entry.
    is_trained: bool  # False for a parameter that only keys a wrapper's own state.


def _walk_optimizers(optimizer: KeyedOptimizer, prefix: str = "") -> Iterator[tuple[str, KeyedOptimizer]]:
    """Each optimizer with its key prefix, in post-order."""
    if isinstance(optimizer, CombinedOptimizer):
        for name, child in optimizer.optimizers:
            yield from _walk_optimizers(child, CombinedOptimizer.prepend_opt_key(name, prefix))
    elif isinstance(optimizer, OptimizerWrapper):
        yield from _walk_optimizers(wrapped_optimizer(optimizer), prefix)
    yield prefix, optimizer


def _make_unique_key(key: str, existing_keys: Container[str]) -> str:
    while key in existing_keys:
        key += "'"
    return key


def get_group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that `torch.load(weights_only=True)` accepts. Other objects are configuration, and are not saved."""
    settings = {name: _convert_setting(value) for name, value in group.items() if name not in _PARAMETER_LISTS}
    return {name: value for name, value in settings.items() if _is_primitive(value)}


def _convert_setting(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if type(value) in (tuple, list):
        return type(value)(map(_convert_setting, value))
    return value.item() if isinstance(value, np.generic) else value


def _is_primitive(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_primitive, value))
    return value is None or type(value) in (bool, int, float, str, Tensor)


class FlatOptimizer:
    """Reads and writes the state of each optimizer in a tree directly.

    TorchRec's `state_dict` loses state in some nestings: a wrapper copies a `CombinedOptimizer`'s `state` at
    construction, so its own entries and those that are created later are missing from one of the copies.
    """

    def __init__(self, root: KeyedOptimizer) -> None:
        self._optimizers = [pair for pair in _walk_optimizers(root) if not isinstance(pair[1], CombinedOptimizer)]
        self._leaves = [pair for pair in self._optimizers if not isinstance(pair[1], OptimizerWrapper)]
        self.parameters: dict[str, OptimizerParameter] = {}
        self._keys: dict[Tensor, str] = {}
        trained_parameters = {parameter for group in root.param_groups for parameter in group["params"]}
        warmups = {get_warmup_parameter(o): o for _, o in self._optimizers if isinstance(o, WarmupOptimizer)}
        for prefix, optimizer in self._optimizers:
            names = {parameter: name for name, parameter in optimizer.params.items()}
            if isinstance(optimizer, WarmupOptimizer):  # An outer one overwrites its entry in the shared `params`.
                names.setdefault(get_warmup_parameter(optimizer), "__warmup")
            for parameter, name in names.items():
                if parameter not in self._keys and warmups.get(parameter, optimizer) is optimizer:
                    key = _make_unique_key(CombinedOptimizer.prepend_opt_key(name, prefix), self.parameters)
                    self._keys[parameter] = key
                    self.parameters[key] = OptimizerParameter(parameter, optimizer, parameter in trained_parameters)

    @property
    def saves_param_groups(self) -> bool:
        return any(get_save_param_groups(leaf.defaults) for _, leaf in self._leaves)

    def iterate_groups(self) -> Iterator[tuple[dict[str, Any], list[str], bool]]:
        """Each parameter group, the keys of its parameters, and whether it is a fused optimizer's."""
        for prefix, leaf in self._leaves:
            for group in leaf.param_groups:
                keys = [self._keys[parameter] for parameter in group["params"]]
                if isinstance(group, TbeGroup):  # Includes the tables that this plan replicates.
                    keys = [CombinedOptimizer.prepend_opt_key(key, prefix) for key in group.table_keys]
                yield group, keys, isinstance(group, TbeGroup | TableGroup) or isinstance(leaf, FusedOptimizer)

    def _build_view(self) -> KeyedOptimizer:
        states_by_owner = {optimizer: optimizer.state for _, optimizer in self._optimizers}
        state = {
            parameter: states_by_owner[owner][parameter]
            for parameter, owner, _ in self.parameters.values()
            if parameter in states_by_owner[owner]
        }
        params = {key: entry.parameter for key, entry in self.parameters.items()}
        return KeyedOptimizer(params, state, [group for _, leaf in self._leaves for group in leaf.param_groups])

    def state_dict(self) -> dict[str, Any]:
        view = self._build_view()
        view.save_param_groups(self.saves_param_groups)
        return view.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads `state_dict["state"]`, then assigns each `(group, settings)` in `state_dict["group_settings"]`."""
        self._build_view().load_state_dict(state_dict)
        for _, optimizer in self._optimizers:
            optimizer.post_load_state_dict()
        for group, settings in state_dict["group_settings"]:
            for name, value in settings.items():
                if isinstance(group.get(name), Tensor):  # Keeps the device.
                    value = group[name].fill_(float(value))
                group[name] = value
        for _, optimizer in self._optimizers:
            if isinstance(optimizer, WarmupOptimizer) and get_warmup_parameter(optimizer) not in optimizer.state:
                optimizer.post_load_state_dict()  # A new warm-up starts at its own first rate.

    def create_state(self, read_state: Callable[[str], Any], is_saved: Callable[[str], bool]) -> Callable[[], None]:
        """Allocate state for each parameter that has state in the checkpoint. Returns a function that removes it."""
        missing: dict[Any, dict[str, OptimizerParameter]] = {}
        for key, entry in self.parameters.items():
            is_lazy = not (entry.is_trained and isinstance(entry.owner, FusedOptimizer))
            if is_lazy and is_saved(key) and not entry.owner.state.get(entry.parameter):
                missing.setdefault(entry.owner, {})[key] = entry
        for owner, entries in missing.items():
            if trained_parameters := [entry.parameter for entry in entries.values() if entry.is_trained]:
                _allocate_state(owner, trained_parameters)
            owner.state.update({e.parameter: read_state(key) for key, e in entries.items() if not e.is_trained})

        def remove_state() -> None:
            for owner, entries in missing.items():
                for entry in entries.values():
                    owner.state.pop(entry.parameter, None)

        return remove_state


def flatten_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module) -> FlatOptimizer:
    """torch's optimizers identify parameters by index, which changes with the plan, so they get the model's names."""
    if isinstance(optimizer, KeyedOptimizer):
        return FlatOptimizer(optimizer)
    names = {parameter: name for name, parameter in model.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(parameter not in names for parameter in parameters):
        raise CheckpointError("The optimizer has parameters that the model lacks.")
    wrapper = KeyedOptimizerWrapper({names[parameter]: parameter for parameter in parameters}, lambda _: optimizer)
    wrapper.save_param_groups(True)  # As torch does.
    return FlatOptimizer(wrapper)


def get_model_key(key: str, model_keys: Container[str]) -> str:
    """Strips the prefixes that a `CombinedOptimizer` adds to a key of the model's state dict."""
    parts = key.split(".")
    return next((suffix for start in range(len(parts)) if (suffix := ".".join(parts[start:])) in model_keys), key)


def get_tbes_by_key(model: nn.Module, state: Mapping[str, Any]) -> dict[str, SplitTableBatchedEmbeddingBagsCodegen]:
    """By key in the model's `state`, for the tables of which this rank has rows."""
    tbes_by_pointer = {
        weights.untyped_storage().data_ptr(): tbe
        for tbe in fused_tbes(model)
        for weights in (tbe.weights_dev, tbe.weights_host, tbe.weights_uvm)
        if weights.numel()
    }
    pointers = {
        key: block.tensor.untyped_storage().data_ptr()
        for key, value in state.items()
        if get_table_name(key)
        for block in blocks_of(value)[:1]
    }
    return {key: tbes_by_pointer[pointer] for key, pointer in pointers.items() if pointer in tbes_by_pointer}


def collect_optimizer_notes(model: nn.Module, model_state: Mapping[str, Any], optimizer: FlatOptimizer) -> Notes:
    """The fused step counts and the settings of all parameter groups, which TorchRec's state dict omits."""
    steps = {key: int(tbe.iter) for key, tbe in get_tbes_by_key(model, model_state).items()}
    settings = {}
    for group, keys, is_fused in optimizer.iterate_groups():
        settings.update(dict.fromkeys((FUSED_PREFIX * is_fused + key for key in keys), get_group_settings(group)))
    return Notes(steps, settings)


@torch.no_grad()
def _allocate_state(optimizer: Any, parameters: list[Tensor]) -> None:
    """Steps at a learning rate of 0. Unlike `init_state`, this leaves the weights unchanged under weight decay."""
    groups = list(optimizer.param_groups)
    learning_rates = [group["lr"] for group in groups]
    optimizer.zero_grad(set_to_none=True)
    try:
        for group in groups:
            group["lr"] = group["lr"] * 0
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
    finally:
        for group, learning_rate in zip(groups, learning_rates):
            group["lr"] = learning_rate
        optimizer.zero_grad(set_to_none=True)
    for parameter in parameters:  # Rows that the checkpoint lacks must not keep the weight decay's contribution.
        for state in optimizer.state.get(parameter, {}).values():
            if isinstance(state, Tensor):
                state.zero_()
