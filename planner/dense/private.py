"""Every private torch name that tracing a dense tower uses. Each fails loudly if it is gone."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FakeTensorMode", "TorchDispatchMode"]

DATA_DEPENDENT = (DataDependentOutputException, DynamicOutputShapeException)
scoped_library = torch.library._scoped_library

aten = torch.ops.aten
# torch counts nothing for the CPU's fused attention.
SAME_FLOPS = {
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: aten._scaled_dot_product_flash_attention_backward,
}
UNMARKED_VIEW = aten._unsafe_view.default


def split_as_inductor(function: Callable, compiler: Callable, prepare: Callable[[torch.fx.GraphModule], None]) -> Any:
    """Trace both passes, let `prepare` mark the joint graph, and split it as `torch.compile` would."""
    # Importing the compiler takes a second, which only scan should pay.
    from torch._functorch import config
    from torch._functorch.aot_autograd import aot_function
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    def partition(joint: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
        prepare(joint)
        # On CUDA, recomputed dropout and attention would otherwise take real generators as inputs.
        with config.patch(graphsafe_rng_functionalization=False):
            return min_cut_rematerialization_partition(joint, inputs, compiler="inductor", **options)

    return aot_function(function, compiler, partition_fn=partition, decompositions=select_decomp_table())
