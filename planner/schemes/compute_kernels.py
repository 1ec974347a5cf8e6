"""TorchRec's compute kernels and the adaptive cache, as records of what each one does."""

from dataclasses import dataclass, replace

import numpy as np

# The planner's own choices. Under 0.001 the cache is smaller than its bookkeeping; TorchRec's planner refuses 1.
LOAD_FACTORS = np.array([float(f"{factor:.2g}") for factor in np.geomspace(0.001, 0.1, 18)[:-1]] + [
    float(f"{factor:.3g}") for factor in np.geomspace(0.1, 0.99, 32)
])  # fmt: skip
DEFAULT_LOAD_FACTOR = 0.2  # FBGEMM's


@dataclass(frozen=True)
class ComputeKernel:
    name: str
    modelled: bool = False  # by the built-in cost model; TorchRec's estimators price the others
    fuses_optimizer: bool = False
    dense: bool = False  # its weights are an ordinary parameter, which the job's dense optimizer trains
    offloads: bool = False  # its weights are in host memory, which the GPU reads (UVM)
    caches: bool = False  # in a training cache, which a TBE's tables share
    is_adaptive: bool = False  # that cache is Shardwright's, not FBGEMM's
    takes_load_factor: bool = False
    opt_in: bool = False  # as in TorchRec's planner, it is used only where a constraint names it
    needs_ssd: bool = False
    for_inference: bool = False


FUSED = ComputeKernel("fused", modelled=True, fuses_optimizer=True)
UVM = ComputeKernel("fused_uvm", modelled=True, fuses_optimizer=True, offloads=True)
CACHED = ComputeKernel(
    "fused_uvm_caching", modelled=True, fuses_optimizer=True, offloads=True, caches=True, takes_load_factor=True
)
ADAPTIVE = replace(CACHED, name="adaptive_cache", is_adaptive=True, opt_in=True)
DENSE = ComputeKernel("dense", modelled=True, dense=True)
INFERENCE_KERNELS = (
    ComputeKernel("quant", modelled=True, for_inference=True),
    ComputeKernel("quant_uvm", modelled=True, offloads=True, for_inference=True),
)
MODELLED_KERNELS = (FUSED, UVM, CACHED, ADAPTIVE, DENSE, *INFERENCE_KERNELS)
KERNELS = {
    kernel.name: kernel
    for kernel in (
        *MODELLED_KERNELS,
        ComputeKernel("key_value", opt_in=True, needs_ssd=True),
        *(ComputeKernel(f"{store}_virtual_table", opt_in=True) for store in ("ssd", "dram", "dram_ssd")),
        ComputeKernel("fused_triton", fuses_optimizer=True, opt_in=True),
        ComputeKernel("quant_uvm_caching", takes_load_factor=True, opt_in=True, for_inference=True),
    )
}


def get_kernel(name: str) -> ComputeKernel:
    """A sharder may bring a kernel of its own, which only an estimator can price."""
    return KERNELS.get(name) or ComputeKernel(name)
