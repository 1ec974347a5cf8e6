"""A parameter group that forwards each assignment of a hyperparameter to its TBEs."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ...planner.bridge.settings import OPTIMIZER_ARGUMENTS

DEFAULT_LEARNING_RATE = 0.01  # FBGEMM's default.
# The names that FBGEMM's `update_hyper_parameters` accepts.
HYPERPARAMETER_NAMES = frozenset(("lr", "eps", "beta1", "beta2", "weight_decay", "lower_bound"))
# Applied to the output's gradient, so tables that differ in them may share a TBE.
_OUTPUT_GRADIENT_ARGUMENTS = "gradient_clipping", "max_gradient"


def get_optimizer_settings(fused_params: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `fused_params` that determine a table's parameter group. No plan changes them."""
    names = OPTIMIZER_ARGUMENTS.intersection(fused_params).difference(_OUTPUT_GRADIENT_ARGUMENTS)
    return {"learning_rate": DEFAULT_LEARNING_RATE} | {name: fused_params[name] for name in names}


class ObservedGroup(dict[str, Any]):
    """A parameter group that calls `_forward_value` on each assignment of a hyperparameter after construction."""

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        if name in HYPERPARAMETER_NAMES:
            self._forward_value(name, value)

    def update(self, *mappings: Any, **values: Any) -> None:
        for name, value in dict(*mappings, **values).items():
            self[name] = value

    def __ior__(self, values: Any) -> Any:  # type: ignore[misc]
        self.update(values)
        return self

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def __reduce__(self) -> Any:
        """Restores the items without `__setitem__`, since a copy's TBEs may not exist yet."""
        return type(self), (dict(self),), vars(self)

    def _forward_value(self, name: str, value: Any) -> None:
        raise NotImplementedError


class TbeGroup(ObservedGroup):
    """The parameter group of the tables in `table_keys`, whose local shards are in `tbes`."""

    table_keys: Sequence[str] = ()
    tbes: Sequence[Any] = ()
    _has_forward_hooks = False

    def _forward_value(self, name: str, value: Any) -> None:
        for tbe in self.tbes:
            if name == "lr":
                tbe.set_learning_rate(float(value))
            else:
                tbe.update_hyper_parameters({name: float(value)})
        # torch's schedulers update a tensor in place, without an assignment.
        if name == "lr" and isinstance(value, Tensor) and not self._has_forward_hooks:
            self._has_forward_hooks = True
            for tbe in self.tbes:
                tbe.register_forward_pre_hook(self._copy_learning_rate)

    def _copy_learning_rate(self, tbe: Any, _inputs: Any) -> None:
        tbe.set_learning_rate(float(self["lr"]))


class TableGroup(ObservedGroup):
    """The group of a single table's optimizer. An assignment applies to all tables of `parent_group`."""

    parent_group: TbeGroup

    def _forward_value(self, name: str, value: Any) -> None:
        self.parent_group[name] = value
