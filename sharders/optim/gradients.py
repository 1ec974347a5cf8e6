"""Presents a collection's accumulated gradients as one parameter's `.grad`, for gradient clipping and `GradScaler`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed.types import ShardingEnv

from ...kernels.private import check_and_unscale, disable_torch_function
from ...kernels.tbe.accumulation import GradientAccumulator


class CollectionGradient:
    """The gradients of one collection's tables on all ranks. `compute_norm` and `unscale_gradients` are collectives.

    `on_unscale` is called when a `GradScaler` is about to step, or to skip the step of, the tables' optimizer.
    """

    def __init__(
        self,
        accumulators: Sequence[GradientAccumulator],
        env: ShardingEnv,
        device: torch.device,
        on_unscale: Callable[[], None],
    ) -> None:
        self.accumulators = accumulators
        self.spans_all_ranks = True
        self._device, self._process_group, self._on_unscale = device, env.process_group, on_unscale
        self._replica_count = getattr(env, "global_world_size", env.world_size) // env.world_size  # 2D parallelism.

    def _all_reduce(self, value: Tensor, operation: Any) -> None:
        if not self.spans_all_ranks:
            raise NotImplementedError(
                "Clipping by norm and GradScaler need a value that all ranks share, "
                "but an embedding tower's tables and gradients are on one host."
            )
        if self._process_group is not None and self._process_group.size() > 1:
            dist.all_reduce(value, operation, self._process_group)

    def _list_row_sums(self) -> list[Tensor]:
        all_sums = (accumulator.sum_by_row() for accumulator in self.accumulators)
        return [sums for sums in all_sums if sums is not None and sums.numel()]

    def _list_terms(self) -> list[Tensor]:
        return [term for accumulator in self.accumulators for term in accumulator.get_gradient_terms()]

    def compute_norm(self, order: float = 2) -> Tensor:
        """With several replicas, the mean of their `order`-th powers is used."""
        if order <= 0:
            raise ValueError(f"The norm of embedding gradients needs an order above 0, got {order}.")
        local_norms = [torch.linalg.vector_norm(sums, order) for sums in self._list_row_sums()]
        norms = torch.stack([torch.zeros((), device=self._device), *local_norms]).double()
        if order == math.inf:
            self._all_reduce(norm := norms.max(), dist.ReduceOp.MAX)
            return norm.float()
        self._all_reduce(power := norms.pow(order).sum(), dist.ReduceOp.SUM)
        return (power / self._replica_count).pow(1 / order).float()

    def unscale_gradients(self, found_inf: Tensor, inverse_scale: Tensor) -> None:
        self._on_unscale()
        if terms := self._list_terms():
            check_and_unscale(terms, found_inf, inverse_scale)
        self._all_reduce(found_inf, dist.ReduceOp.MAX)

    def scale_gradients(self, factor: Tensor | float) -> None:
        for term in self._list_terms():
            term.mul_(factor)

    def clamp_gradients(self, minimum: float | None = None, maximum: float | None = None) -> None:
        for sums in self._list_row_sums():
            sums.clamp_(minimum, maximum)

    def discard_gradients(self) -> None:
        for accumulator in self.accumulators:
            accumulator.discard_gradients()


def _compute_norm(gradient: CollectionGradient, order: float | None = 2, *_: Any, **__: Any) -> Tensor:
    return gradient.compute_norm(2 if order is None else order)


# By ATen operator. Each also serves the operator's foreach form. One that returns None has modified the gradient.
_OPERATORS: dict[str, Callable[..., Tensor | None]] = {
    "linalg_vector_norm": _compute_norm,
    "norm": _compute_norm,
    "mul_": CollectionGradient.scale_gradients,
    "div_": lambda gradient, divisor: gradient.scale_gradients(1 / divisor),
    "clamp_": CollectionGradient.clamp_gradients,
    "clamp_min_": CollectionGradient.clamp_gradients,
    "clamp_max_": lambda gradient, maximum: gradient.clamp_gradients(None, maximum),
    "zero_": CollectionGradient.discard_gradients,
    "amp_foreach_non_finite_check_and_unscale_": CollectionGradient.unscale_gradients,
}


class GradientProxy(Tensor):
    """A tensor whose operators act on a `CollectionGradient`. It has no elements of its own to read."""

    gradient: CollectionGradient
    # The default would convert results to this class.
    __torch_function__ = disable_torch_function  # type: ignore[assignment]

    @staticmethod
    def create(gradient: CollectionGradient, device: torch.device) -> "GradientProxy":
        # torch groups gradients by dtype. In their group, a subclass would stop the dense ones using foreach kernels.
        proxy = torch.zeros(1, dtype=torch.float64, device=device).as_subclass(GradientProxy)
        proxy.gradient = gradient
        return proxy

    def __repr__(self) -> str:  # type: ignore[override]
        return "GradientProxy()"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = operator.overloadpacket.__name__.removeprefix("_").removeprefix("foreach_"), kwargs or {}
        target, *other_args = args
        if name in ("detach", "alias"):
            return cls.create(target.gradient, target.device)
        is_list = isinstance(target, list | tuple)
        if name not in _OPERATORS or not (is_list or isinstance(target, cls)):
            raise NotImplementedError(
                f"{operator} is not supported on the gradient of sharded embedding tables, which is stored by row on "
                "their owners. It supports norms, in-place scaling and clamping, and zero_()."
            )
        if not is_list:
            result = _OPERATORS[name](target.gradient, *other_args, **kwargs)
            return target if result is None else result
        results = [
            _OPERATORS[name](tensor.gradient, *other_args, **kwargs)
            if isinstance(tensor, cls)
            else (operator([tensor], *other_args, **kwargs) or [None])[0]
            for tensor in target
        ]
        return None if name.endswith("_") else results


class ParameterWithProxy(nn.Parameter):
    """Its `.grad` is always `proxy`, so that every rank joins the proxy's collectives. Assigning None discards it."""

    proxy: GradientProxy | None = None  # A copy has none.

    @property
    def grad(self) -> Tensor | None:
        return self.proxy

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None and value is not self.proxy:
            raise NotImplementedError("The gradient of a sharded embedding table can only be set to None.")
        if value is None and self.proxy is not None:
            self.proxy.gradient.discard_gradients()


def attach_proxy(parameter: Any, proxy: GradientProxy) -> Any:
    """Changes the class of `parameter` in place, since its module has already registered it."""
    parameter.__class__ = ParameterWithProxy
    parameter.proxy = proxy
    return parameter
