"""Which `Linear` modules tensor parallelism splits, and how."""

import collections
import functools
from typing import Any

import torch
from torch import nn

from ..common.errors import suggest_name
from .config import DenseError
from .pipeline import find_closest, list_divisors
from .setup import TowerSetup


def split_linears(tower: nn.Module, setup: TowerSetup) -> dict[str, str]:
    """A pair is split by "column" and then by "row". Any other is split by column and its output "gathered"."""
    sharding = setup.config.sharding
    ranks = sharding.tensor_parallel
    if ranks == 1:
        return {}
    owners = collections.Counter(id(weight) for _, weight in tower.named_parameters(remove_duplicate=False))
    styles: dict[str, str] = {}
    for layer in setup.layers:
        linears = {
            name: module
            for name, module in tower.get_submodule(layer).named_modules(prefix=layer)
            if type(module) is nn.Linear and owners[id(module.weight)] == 1
        }
        styles |= {name: "gathered" for name, linear in linears.items() if linear.out_features % ranks == 0}
        for pair in sharding.tensor_parallel_pairs:
            for name, style in zip(pair, ("column", "row")):
                if (linear := linears.get(f"{layer}.{name}")) is None:
                    linear_names = [path.removeprefix(layer + ".") for path in linears]
                    raise DenseError(
                        f"tensor_parallel_pairs: {layer} has no Linear {name!r}. {suggest_name(name, linear_names)}"
                    )
                width = linear.out_features if style == "column" else linear.in_features
                if width % ranks:
                    valid = set(list_divisors(width)) & set(list_divisors(setup.stage_ranks))
                    raise DenseError(
                        f"{layer}.{name} is {width} wide, which tensor_parallel={ranks} does not divide. "
                        f"Nearest valid: tensor_parallel={find_closest(ranks, valid)}"
                    )
                styles[f"{layer}.{name}"] = style
    if not styles:
        raise DenseError(
            f"tensor_parallel={ranks} would split nothing: the layers hold no nn.Linear whose width it divides. "
            "Nearest valid: tensor_parallel=1"
        )
    return styles


def emulate_tensor_parallel(tower: nn.Module, styles: dict[str, str], ranks: int) -> dict[str, int]:
    """Shrink a fake tower to one rank's shards. Its forward fills the returned dict with each module's collective
    bytes.
    """
    exchanged: dict[str, int] = {}

    def exchange(name: str, copies: int, module: nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
        gathered = torch.cat([output] * copies, dim=-1)
        exchanged[name] = gathered.nbytes
        return gathered

    for name, style in styles.items():
        linear = tower.get_submodule(name)
        for key, parameter in list(linear.named_parameters()):
            shape = list(parameter.shape)
            axis = int(style == "row")
            if axis < len(shape):
                shape[axis] //= ranks
            setattr(linear, key, nn.Parameter(parameter.new_empty(shape), parameter.requires_grad))
        if style != "column":
            linear.register_forward_hook(functools.partial(exchange, name, ranks if style == "gathered" else 1))
    return exchanged
