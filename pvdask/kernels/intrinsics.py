"""Inner loops in LLVM's own terms, which it lowers to the vector instructions of any processor."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# Rows in a strip. Its two accumulators then fit the 16 vector registers of AVX2.
STRIP_ROWS = 32


@intrinsic
def popcount(typing_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.trunc(builder.ctpop(arguments[0]), ir.IntType(32))

    return types.int32(types.uint64), generate


@intrinsic
def add_strip(
    typing_context: Any, strip: Any, columns: Any, values: Any, weights: Any, products: Any, overlaps: Any
) -> Any:
    """Compare one sparse row with the STRIP_ROWS rows of a strip, in registers.

        for column, value in zip(columns, values):
            products[:STRIP_ROWS] += value * strip[column]
            overlaps[:STRIP_ROWS] += weights[column] * observed(strip[column])

    In a strip a gap is +0.0 and an observed zero is -0.0. Read as unsigned integers, gaps are then 0 and all
    else exceeds any weight, so one minimum gives the weighted mask. All arrays must be contiguous.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        strip_, columns_, values_, weights_, products_, overlaps_ = (
            context.make_array(kind)(context, builder, argument)
            for kind, argument in zip(signature.args, arguments, strict=True)
        )
        bits = strip.dtype.bitwidth
        floats = ir.VectorType(context.get_value_type(strip.dtype), STRIP_ROWS)
        integers = ir.VectorType(ir.IntType(bits), STRIP_ROWS)

        def vector_at(array: Any, offset: Any) -> Any:
            return builder.bitcast(builder.gep(array.data, [offset]), floats.as_pointer())

        def item_at(array: Any, offset: Any) -> Any:
            return builder.load(builder.gep(array.data, [offset]))

        def broadcast(kind: Any, scalar: Any) -> Any:
            first = builder.insert_element(kind(ir.Undefined), scalar, ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), STRIP_ROWS)(None))

        product_sum = cgutils.alloca_once_value(builder, floats(None))
        overlap_sum = cgutils.alloca_once_value(builder, integers(None))
        with cgutils.for_range(builder, columns_.nitems) as loop:
            column = builder.zext(item_at(columns_, loop.index), cgutils.intp_t)
            cells = builder.load(vector_at(strip_, builder.mul(column, cgutils.intp_t(STRIP_ROWS))), align=4)
            term = builder.fmul(cells, broadcast(floats, item_at(values_, loop.index)), flags=["contract"])
            builder.store(builder.fadd(builder.load(product_sum), term, flags=["contract"]), product_sum)
            weight = broadcast(integers, builder.zext(item_at(weights_, column), integers.element))
            cell_bits = builder.bitcast(cells, integers)
            counted = builder.select(builder.icmp_unsigned("<", cell_bits, weight), cell_bits, weight)
            builder.store(builder.add(builder.load(overlap_sum), counted), overlap_sum)

        totals = builder.load(product_sum), builder.sitofp(builder.load(overlap_sum), floats)
        for array, total in zip((products_, overlaps_), totals, strict=True):
            place = vector_at(array, cgutils.intp_t(0))
            builder.store(builder.fadd(builder.load(place, align=4), total), place, align=4)
        return context.get_dummy_value()

    return types.void(strip, columns, values, weights, products, overlaps), generate


@intrinsic
def add_postings(
    typing_context: Any, pairs: Any, inverted: Any, start: Any, stop: Any, value: Any, weight: Any
) -> Any:
    """Add one entry to the product and the overlap of every row that shares its column, both in one step.

    for row, other_value in zip(*(array[start:stop] for array in inverted)):
        pairs[row] += (value * other_value, weight)
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs_ = context.make_array(pairs)(context, builder, arguments[0])
        rows_, values_ = (
            context.make_array(kind)(context, builder, array)
            for kind, array in zip(inverted, cgutils.unpack_tuple(builder, arguments[1]), strict=True)
        )
        pair = ir.VectorType(context.get_value_type(pairs.dtype), 2)
        first, second = ir.IntType(32)(0), ir.IntType(32)(1)
        own = builder.insert_element(
            builder.insert_element(pair(None), arguments[4], first), arguments[5], second
        )
        with cgutils.for_range_slice(builder, arguments[2], arguments[3], cgutils.intp_t(1)) as (posting, _):
            row = builder.zext(builder.load(builder.gep(rows_.data, [posting])), cgutils.intp_t)
            theirs = builder.insert_element(
                pair([1, 1]), builder.load(builder.gep(values_.data, [posting])), first
            )
            place = builder.gep(builder.bitcast(pairs_.data, pair.as_pointer()), [row])
            term = builder.fmul(own, theirs, flags=["contract"])
            builder.store(
                builder.fadd(builder.load(place, align=4), term, flags=["contract"]), place, align=4
            )
        return context.get_dummy_value()

    return types.void(pairs, inverted, types.intp, types.intp, pairs.dtype, pairs.dtype), generate
