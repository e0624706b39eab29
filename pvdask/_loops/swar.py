"""Machine operations that numba lacks, for loops that read text eight bytes at a time."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def word_at(typing_context: Any, text: Any, at: Any) -> Any:
    """Eight bytes of a contiguous array, the first one lowest. Past the array's end they are zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, word = context.make_array(text)(context, builder, arguments[0]), ir.IntType(64)
        place, left = builder.gep(array.data, [arguments[1]]), builder.sub(array.nitems, arguments[1])
        whole, near_end = cgutils.alloca_once(builder, word), cgutils.alloca_once(builder, word)
        with builder.if_else(builder.icmp_signed(">=", left, word(8)), likely=True) as (inside, outside):
            with inside:
                builder.store(builder.load(builder.bitcast(place, word.as_pointer()), align=1), whole)
            with outside:
                builder.store(word(0), near_end)
                count = builder.select(builder.icmp_signed(">", left, word(0)), left, word(0))
                cgutils.raw_memcpy(builder, near_end, place, count, 1)
                builder.store(builder.load(near_end), whole)
        return builder.load(whole)

    return types.int64(text, types.int64), generate


@intrinsic
def trailing_zeros(typing_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.int64), generate


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Ask for an element of a contiguous array that will soon be used. No index can do harm."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data, flag = context.make_array(array)(context, builder, arguments[0]).data, ir.IntType(32)
        place = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [place, flag(1), flag(3), flag(1)])
        return context.get_dummy_value()

    return types.void(array, types.int64), generate
