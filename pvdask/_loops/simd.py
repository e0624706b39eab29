"""Sums over contiguous float32 vectors of WIDTH numbers, held in vector registers.

At this size BLAS spends most of its time packing, and numba unrolls loops without vectorising them.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

WIDTH = 32
# Eight accumulators of AVX2, which keep both of its multipliers busy.
TILE_HEIGHT, TILE_WIDTH = 4, 16


@intrinsic
def add_tile(typing_context: Any, vectors: Any, count: Any, row: Any, column: Any, out: Any) -> Any:
    """One tile of a Gram matrix.

    rows, columns = slice(row, row + TILE_HEIGHT), slice(column, column + TILE_WIDTH)
    out[rows, columns] += vectors[:count, rows].T @ vectors[:count, columns]
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, count_, row_, column_, target = _unpack(context, builder, signature, arguments)
        rows = [builder.add(row_, cgutils.intp_t(step)) for step in range(TILE_HEIGHT)]
        sums = [cgutils.alloca_once_value(builder, _floats(TILE_WIDTH)(None)) for _ in rows]
        with cgutils.for_range(builder, count_) as loop:
            vector = builder.load(_vector_at(builder, source, loop.index, column_, TILE_WIDTH), align=4)
            for own, total in zip(rows, sums, strict=True):
                _add_multiple(builder, total, vector, builder.load(_cell(builder, source, loop.index, own)))
        for own, total in zip(rows, sums, strict=True):
            place = _vector_at(builder, target, own, column_, TILE_WIDTH)
            builder.store(builder.fadd(builder.load(place, align=4), builder.load(total)), place, align=4)
        return context.get_dummy_value()

    return types.void(vectors, types.intp, types.intp, types.intp, out), generate


@intrinsic
def copy_vector(typing_context: Any, vectors: Any, index: Any, out: Any, place: Any) -> Any:
    """out[place] = vectors[index]"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, index_, target, place_ = _unpack(context, builder, signature, arguments)
        vector = builder.load(_row_at(builder, source, index_), align=4)
        builder.store(vector, _row_at(builder, target, place_), align=4)
        return context.get_dummy_value()

    return types.void(vectors, types.intp, out, types.intp), generate


@intrinsic
def sum_vectors(
    typing_context: Any, vectors: Any, picks: Any, weights: Any, start: Any, stop: Any, out: Any
) -> Any:
    """out[:] = weights[start:stop] @ vectors[picks[start:stop]]"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, picks_, weights_, start_, stop_, target = _unpack(context, builder, signature, arguments)
        total = cgutils.alloca_once_value(builder, _floats(WIDTH)(None))
        with cgutils.for_range_slice(builder, start_, stop_, cgutils.intp_t(1)) as (entry, _):
            index = builder.zext(builder.load(builder.gep(picks_, [entry])), cgutils.intp_t)
            vector = builder.load(_row_at(builder, source, index), align=4)
            _add_multiple(builder, total, vector, builder.load(builder.gep(weights_, [entry])))
        builder.store(builder.load(total), _row_at(builder, target, cgutils.intp_t(0)), align=4)
        return context.get_dummy_value()

    return types.void(vectors, picks, weights, types.intp, types.intp, out), generate


def _unpack(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """The arguments, with each array as the pointer to its data."""
    return [
        context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def _floats(length: int) -> Any:
    return ir.VectorType(ir.FloatType(), length)


def _cell(builder: Any, data: Any, index: Any, place: Any) -> Any:
    return builder.gep(data, [builder.add(builder.mul(index, cgutils.intp_t(WIDTH)), place)])


def _vector_at(builder: Any, data: Any, index: Any, place: Any, length: int) -> Any:
    return builder.bitcast(_cell(builder, data, index, place), _floats(length).as_pointer())


def _row_at(builder: Any, data: Any, index: Any) -> Any:
    return _vector_at(builder, data, index, cgutils.intp_t(0), WIDTH)


def _add_multiple(builder: Any, total: Any, vector: Any, scalar: Any) -> None:
    first = builder.insert_element(vector.type(ir.Undefined), scalar, ir.IntType(32)(0))
    spread = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), vector.type.count)(None))
    term = builder.fmul(vector, spread, flags=["contract"])
    builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
