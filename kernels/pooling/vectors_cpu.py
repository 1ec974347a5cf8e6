"""Row arithmetic in explicit vectors. LLVM's own vectorizer leaves rows of 32 columns or fewer to scalar code.

Rows are fp32, and are given by their memory addresses: passing arrays would update reference counts for every row.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

VECTOR_SIZES = 16, 4, 1  # Only a replica's width need not be a multiple of 4.


def _create_row_operation(accumulates: bool) -> Callable[..., None]:
    """The `width` values at `target` become, or are increased by, `scale` times those at `source`."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        target, source = (builder.inttoptr(address, ir.FloatType().as_pointer()) for address in arguments[:2])
        scale, width = arguments[2:]
        stop = width.type(0)
        for size in VECTOR_SIZES:
            start, stop = stop, builder.and_(width, width.type(-size))
            vector = ir.VectorType(ir.FloatType(), size)
            scales = builder.insert_element(vector(ir.Undefined), scale, ir.IntType(32)(0))
            scales = builder.shuffle_vector(scales, scales, ir.VectorType(ir.IntType(32), size)(None))
            with cgutils.for_range_slice(builder, start, stop, width.type(size)) as (column, _):
                target_ptr, source_ptr = (
                    builder.bitcast(builder.gep(row, [column]), vector.as_pointer()) for row in (target, source)
                )
                values = builder.fmul(scales, builder.load(source_ptr, align=4))
                if accumulates:
                    values = builder.fadd(values, builder.load(target_ptr, align=4))
                builder.store(values, target_ptr, align=4)
        return context.get_dummy_value()

    @intrinsic
    def apply_operation(_typing: Any, _target: Any, _source: Any, _scale: Any, _width: Any) -> Any:
        return types.void(types.int64, types.int64, types.float32, types.int64), generate_code

    return apply_operation


set_row = _create_row_operation(accumulates=False)
add_row = _create_row_operation(accumulates=True)


def _prefetch_line(_typing: Any, _address: Any) -> Any:
    """Load the cache line at `address` into the second-level cache. An invalid address does no harm."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer, word = builder.inttoptr(arguments[0], cgutils.voidptr_t), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], function_type)
        builder.call(function, [pointer, word(0), word(2), word(1)])  # To read, with locality 2, as data.
        return context.get_dummy_value()

    return types.void(types.int64), generate_code


prefetch_line: Callable[..., None] = intrinsic(_prefetch_line)
