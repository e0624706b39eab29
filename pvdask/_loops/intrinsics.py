"""Inner loops in LLVM's own terms, which it lowers to the vector instructions of any processor."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# Rows in a strip. Its two accumulators then fit the 16 vector registers of AVX2.
STRIP_ROWS = 32
# Each word adds up to 8 to a byte, which holds 255.
_WORDS_A_BYTE_COUNTS = 31


def _broadcast(builder: Any, kind: Any, scalar: Any) -> Any:
    first = builder.insert_element(kind(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), STRIP_ROWS)(None))


def _strip_at(builder: Any, array: Any, number: Any, kind: Any) -> Any:
    """A pointer to the array's `number`th run of STRIP_ROWS items."""
    first = builder.gep(array.data, [builder.mul(number, cgutils.intp_t(STRIP_ROWS))])
    return builder.bitcast(first, kind.as_pointer())


@intrinsic
def count_strip(typing_context: Any, strips: Any, number: Any, words: Any, overlaps: Any) -> Any:
    """Count the bits that one row's 32-bit words share with each row of a strip, in registers.

        overlaps[number * STRIP_ROWS :][:STRIP_ROWS] = popcount(strips[number] & words[:, None]).sum(axis=0)

    Bits are counted by the byte, which every vector unit does quickly. All arrays must be contiguous.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        strips_, words_, overlaps_ = (
            context.make_array(signature.args[place])(context, builder, arguments[place])
            for place in (0, 2, 3)
        )
        index, n_words = cgutils.intp_t, words_.nitems
        lanes, octets = (
            ir.VectorType(ir.IntType(32), STRIP_ROWS),
            ir.VectorType(ir.IntType(8), 4 * STRIP_ROWS),
        )
        floats = ir.VectorType(context.get_value_type(overlaps.dtype), STRIP_ROWS)
        popcount = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(octets, [octets]), f"llvm.ctpop.v{octets.count}i8"
        )

        def add_halves(counts: Any, bits: int, mask: int) -> Any:
            low, high = (
                builder.and_(part, lanes(mask)) for part in (counts, builder.lshr(counts, lanes(bits)))
            )
            return builder.add(low, high)

        total, by_byte = cgutils.alloca_once_value(builder, lanes(None)), cgutils.alloca_once(builder, octets)
        with cgutils.for_range_slice(builder, index(0), n_words, index(_WORDS_A_BYTE_COUNTS)) as (start, _):
            stop = builder.add(start, index(_WORDS_A_BYTE_COUNTS))
            stop = builder.select(builder.icmp_signed("<", stop, n_words), stop, n_words)
            builder.store(octets(None), by_byte)
            with cgutils.for_range(builder, stop, start) as loop:
                line = builder.add(builder.mul(arguments[1], n_words), loop.index)
                theirs = builder.load(_strip_at(builder, strips_, line, lanes), align=4)
                own = _broadcast(builder, lanes, builder.load(builder.gep(words_.data, [loop.index])))
                counts = builder.call(popcount, [builder.bitcast(builder.and_(theirs, own), octets)])
                builder.store(builder.add(builder.load(by_byte), counts), by_byte)
            pairs = add_halves(builder.bitcast(builder.load(by_byte), lanes), 8, 0x00FF00FF)
            builder.store(builder.add(builder.load(total), add_halves(pairs, 16, 0xFFFF)), total)
        place = _strip_at(builder, overlaps_, arguments[1], floats)
        builder.store(builder.sitofp(builder.load(total), floats), place, align=4)
        return context.get_dummy_value()

    return types.void(strips, types.intp, words, overlaps), generate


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

        def item_at(array: Any, offset: Any) -> Any:
            return builder.load(builder.gep(array.data, [offset]))

        product_sum = cgutils.alloca_once_value(builder, floats(None))
        overlap_sum = cgutils.alloca_once_value(builder, integers(None))
        with cgutils.for_range(builder, columns_.nitems) as loop:
            column = builder.zext(item_at(columns_, loop.index), cgutils.intp_t)
            cells = builder.load(_strip_at(builder, strip_, column, floats), align=4)
            term = builder.fmul(
                cells, _broadcast(builder, floats, item_at(values_, loop.index)), flags=["contract"]
            )
            builder.store(builder.fadd(builder.load(product_sum), term, flags=["contract"]), product_sum)
            weight = _broadcast(builder, integers, builder.zext(item_at(weights_, column), integers.element))
            cell_bits = builder.bitcast(cells, integers)
            counted = builder.select(builder.icmp_unsigned("<", cell_bits, weight), cell_bits, weight)
            builder.store(builder.add(builder.load(overlap_sum), counted), overlap_sum)

        totals = builder.load(product_sum), builder.sitofp(builder.load(overlap_sum), floats)
        for array, total in zip((products_, overlaps_), totals, strict=True):
            place = builder.bitcast(array.data, floats.as_pointer())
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
