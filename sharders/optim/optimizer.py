"""The fused optimizer of one sharded collection, whose parameter groups depend on neither the rank nor the plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torchrec.distributed.types import ShardingEnv
from torchrec.optim.fused import FusedOptimizer

from ...kernels.private import set_in_backward_optimizer
from ...kernels.tbe.options import accumulates_gradients
from .gradients import CollectionGradient, GradientProxy, attach_proxy
from .groups import HYPERPARAMETER_NAMES, TableGroup, TbeGroup, get_optimizer_settings
from .loss_scaling import reject_loss_scaling
from .step_check import FirstStepCheck

GRADIENT_KEY = "accumulated_gradient"  # In `params`, of the parameter whose `.grad` stands for all tables' gradients.


@dataclass(frozen=True, eq=False)
class OptimizerTable:
    """One trainable table of a collection, as seen by one rank."""

    key: str  # In the collection's state dict, such as "embedding_bags.item.weight".
    fused_params: Mapping[str, Any]
    parameter: Tensor | None = None  # The saved `ShardedTensor` or `DTensor`. None if this rank has no shard.
    state: dict[str, Any] = field(default_factory=dict)  # Under TorchRec's keys, such as "item.momentum1".
    tbes: Sequence[Any] = ()  # The TBEs that store this rank's shards.
    weight: nn.Parameter | None = None  # The parameter that the sharded module registers.
    is_external: bool = False  # Another optimizer trains it under this plan, as for a data-parallel table.


def set_tbe_step(tbe: Any, step: int) -> None:
    """FBGEMM's `set_optimizer_step` does not update `iter_cpu`, which the kernels read once a TBE has run."""
    tbe.iter.fill_(step)
    tbe.iter_cpu.fill_(step)


def _group_by_settings(tables: Sequence[OptimizerTable]) -> list[tuple[dict[str, Any], list[OptimizerTable]]]:
    groups: list[tuple[dict[str, Any], list[OptimizerTable]]] = []
    for table in tables:
        settings = get_optimizer_settings(table.fused_params)  # Some values are unhashable.
        members = next((members for group_settings, members in groups if group_settings == settings), None)
        if members is None:
            groups.append((settings, [table]))
        else:
            members.append(table)
    return groups


class CollectionOptimizer(FusedOptimizer):
    """Has one parameter group for each set of `tables` with equal optimizer settings, in order of first occurrence.

    Every rank passes all trainable tables, in config order. A table without a local shard has an empty parameter and
    no state. An external table has no parameter, but still counts for the groups. `env` and `device` are needed if
    a table has `optimizer_in_backward=False`.
    """

    param_groups: list[TbeGroup]

    def __init__(
        self, tables: Sequence[OptimizerTable], env: ShardingEnv | None = None, device: torch.device | None = None
    ) -> None:
        params: dict[str, Tensor] = {}
        state, groups = {}, []
        for settings, members in _group_by_settings(tables):
            group = TbeGroup(params=[], lr=settings["learning_rate"])
            group.table_keys = [table.key for table in members]
            tbes = dict.fromkeys(tbe for table in members for tbe in table.tbes)
            group.tbes = [tbe for tbe in tbes if tbe.optimizer != EmbOptimType.NONE]
            groups.append(group)
            for table in (table for table in members if not table.is_external):
                if table.parameter is None:
                    params[table.key] = nn.Parameter(torch.empty(0), requires_grad=False)
                else:
                    params[table.key], state[table.parameter] = table.parameter, table.state
                group["params"].append(params[table.key])
                if table.weight is not None:
                    set_in_backward_optimizer(table.weight, TableOptimizer(self, group, table))
        super().__init__(params, state, groups)
        all_tbes = [tbe for group in groups for tbe in group.tbes]
        self._accumulators = [tbe.gradient_accumulator for tbe in all_tbes if hasattr(tbe, "gradient_accumulator")]
        updating_tbes = (tbe for tbe in all_tbes if not hasattr(tbe, "gradient_accumulator"))
        reject_loss_scaling(parameter for tbe in updating_tbes for parameter in tbe.parameters())
        self._step_check = FirstStepCheck(self._accumulators) if self._accumulators else None
        self.gradient: CollectionGradient | None = None
        accumulating_tables = [t for t in tables if accumulates_gradients(t.fused_params) and not t.is_external]
        if accumulating_tables and env is not None and device is not None:
            self.gradient = CollectionGradient(self._accumulators, env, device, self._disable_step_check)
            proxy = GradientProxy.create(self.gradient, device)
            # One parameter shows the gradient to the optimizer's wrappers, and one to `model.parameters()`.
            params[GRADIENT_KEY] = attach_proxy(nn.Parameter(torch.empty(0, device=device), requires_grad=False), proxy)
            groups[0]["params"].append(params[GRADIENT_KEY])
            attach_proxy(accumulating_tables[0].weight, proxy)

    @property
    def has_gradients(self) -> bool:
        """Whether this rank has accumulated gradients that `step` would apply."""
        return any(accumulator.has_gradients for accumulator in self._accumulators)

    def step(self, closure: Any = None) -> None:
        """Apply and discard the accumulated gradients. Other TBEs have updated their rows in the backward pass."""
        self._disable_step_check()
        for accumulator in self._accumulators:
            accumulator.apply_gradients()

    def _disable_step_check(self) -> None:
        if self._step_check is not None:
            self._step_check.disable()
            self._step_check = None

    def zero_grad(self, set_to_none: bool = False) -> None:
        for accumulator in self._accumulators:
            accumulator.discard_gradients()

    def set_optimizer_step(self, step: int) -> None:
        for group in self.param_groups:
            for tbe in group.tbes:
                set_tbe_step(tbe, step)

    def update_hyper_parameters(self, params_dict: dict[str, Any]) -> None:
        _update_groups(self.param_groups, params_dict)


class TableOptimizer(FusedOptimizer):
    """One table's view of a `CollectionOptimizer`, which TorchRec's composable API reads from the table's weight."""

    def __init__(self, parent: CollectionOptimizer, parent_group: TbeGroup, table: OptimizerTable) -> None:
        self._parent, self._parent_group = parent, parent_group
        group = TableGroup(params=[table.weight], lr=parent_group["lr"])
        group.parent_group = parent_group
        super().__init__({"": table.weight}, {} if table.parameter is None else {table.weight: table.state}, [group])

    def step(self, closure: Any = None) -> None:
        self._parent.step()

    def zero_grad(self, set_to_none: bool = False) -> None:
        self._parent.zero_grad()

    def set_optimizer_step(self, step: int) -> None:
        for tbe in self._parent_group.tbes:
            set_tbe_step(tbe, step)

    def update_hyper_parameters(self, params_dict: dict[str, Any]) -> None:
        _update_groups(self.param_groups, params_dict)


def _update_groups(groups: Sequence[dict[str, Any]], hyperparameters: Mapping[str, Any]) -> None:
    if unknown_names := sorted(hyperparameters.keys() - HYPERPARAMETER_NAMES):
        raise NotImplementedError(
            f"Cannot set the hyperparameters {unknown_names}: FBGEMM accepts {sorted(HYPERPARAMETER_NAMES)}."
        )
    for group in groups:
        group.update(hyperparameters)
