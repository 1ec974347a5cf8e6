"""What Triton's kernels share."""

import triton
import triton.language as tl


@triton.jit
def lanes(BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """The positions that this program handles."""
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def write_lanes_kernel(output_ptr):  # type: ignore[no-untyped-def]
    tl.store(output_ptr + lanes(1), lanes(1))
