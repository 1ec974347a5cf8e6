"""Compiles Triton launches for sm_80 and sm_90 without a GPU, in a process that does not use the interpreter."""

import os
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest


def run_without_interpreter(module_name):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-m", module_name], env=environment, check=True, timeout=600)


@contextmanager
def record_variants():
    """Yield a set that receives each launch's kernel, specialization and warp count. No kernel runs."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    variants, backend = set(), make_backend(GPUTarget("cuda", 90, 32))

    def record_launch(kernel, *arguments, grid, warmup, num_warps=4, **named_arguments):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        variants.add((kernel, tuple(bind(*arguments, **named_arguments)[1]), num_warps))

    with mock.patch.object(JITFunction, "run", record_launch):
        yield variants


def compile_variants(variants):
    """Return each variant's kernel name and PTX, for both architectures."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    compiled = []
    for kernel, specialization, warp_count in variants:
        signature = {name: kind for name, (kind, _) in zip(kernel.arg_names, specialization)}
        constants = {name: each[1] for name, each in zip(kernel.arg_names, specialization) if each[0] == "constexpr"}
        aligned = {(index,): [["tt.divisibility", 16]] for index, (_, hint) in enumerate(specialization) if hint == "D"}
        source = ASTSource(kernel, signature, constants, aligned)
        for capability in (80, 90):
            binary = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": warp_count})
            assert binary.asm["cubin"]
            compiled.append((kernel.__name__, binary.asm["ptx"]))
    return compiled
