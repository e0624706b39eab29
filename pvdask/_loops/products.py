"""The two sums under every KARMA kernel: inner products and overlaps, over the columns that two rows share.

Columns fall into three tiers by how often they are observed. Dense ones take a matrix product and a
popcount, common ones a sparse row against dense strips, and the long tail an inverted index.
Loops index with unsigned integers, which spares numba's test for negative indices.
"""

import numpy as np

from pvdask._loops.intrinsics import STRIP_ROWS, add_postings, add_strip, count_strip
from pvdask._loops.jit import jit
from pvdask._loops.rows import Compressed


@jit
def pack_flags(flags: np.ndarray, words: np.ndarray) -> None:
    """Any fixed order of the bits will do, so eight words of flags are simply laid over each other."""
    spread = flags.view(np.uint32)
    for word in range(len(words)):
        packed = np.uint64(0)
        for shift in range(8):
            packed |= spread[8 * word + shift] << np.uint64(shift)
        words[word] = packed


@jit
def fill_dense(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    places: np.ndarray,
    counted: np.ndarray,
    dense: np.ndarray,
    bits: np.ndarray,
) -> None:
    """Write column j of each row at places[j], unless that is negative, and its bit if it is `counted`."""
    observed = np.zeros(32 * bits.shape[1], np.uint8)
    for row in range(len(indptr) - 1):
        observed[:] = 0
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            place = places[np.uint32(indices[entry])]
            if place >= 0:
                dense[row, np.uint32(place)] = values[entry]
                observed[np.uint32(place)] = counted[np.uint32(place)]
        pack_flags(observed, bits[row])


@jit
def fill_strips(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, strips: np.ndarray) -> None:
    for row in range(len(indptr) - 1):
        strip, lane = strips[row // STRIP_ROWS], row % STRIP_ROWS
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            strip[np.uint32(indices[entry]), lane] = values[entry]


@jit
def invert(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, n_columns: int) -> Compressed:
    """For each column, the rows that have it and their values."""
    starts = np.zeros(n_columns + 2, np.uint32)
    for entry in range(indptr[0], indptr[-1]):
        starts[indices[entry] + 2] += 1
    for column in range(n_columns):
        starts[column + 2] += starts[column + 1]
    rows = np.empty(indptr[-1] - indptr[0], np.uint16)
    inverted = np.empty(len(rows), values.dtype)
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            cursor = np.uint32(indices[entry] + 1)
            rows[starts[cursor]] = row
            inverted[starts[cursor]] = values[entry]
            starts[cursor] += 1
    return starts[:-1], rows, inverted


@jit
def count_dense(x_bits: np.ndarray, z_strips: np.ndarray, overlaps: np.ndarray) -> None:
    """Set overlaps[i, j] to the number of bits that x_bits[i] shares with row j of the strips."""
    for row in range(len(x_bits)):
        words, out = x_bits[row], overlaps[row]
        for number in range(len(z_strips)):
            count_strip(z_strips, number, words, out)


@jit
def add_common(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    strips: np.ndarray,
    products: np.ndarray,
    overlaps: np.ndarray,
) -> None:
    """One strip at a time, so that it stays in cache while all rows pass by."""
    for number in range(len(strips)):
        strip, first = strips[number], number * STRIP_ROWS
        for row in range(len(indptr) - 1):
            start, stop = indptr[row], indptr[row + 1]
            add_strip(
                strip,
                indices[start:stop],
                values[start:stop],
                weights,
                products[row, first:],
                overlaps[row, first:],
            )


@jit
def add_tail(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    inverted: Compressed,
    products: np.ndarray,
    overlaps: np.ndarray,
) -> None:
    starts, postings = inverted[0], inverted[1:]
    pairs = np.zeros(2 * products.shape[1], products.dtype)
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column = np.uint32(indices[entry])
            weight = values.dtype.type(weights[column])
            add_postings(
                pairs, postings, starts[column], starts[column + np.uint32(1)], values[entry], weight
            )
        row_products, row_overlaps = products[row], overlaps[row]
        for other in range(len(row_products)):
            row_products[other] += pairs[2 * other]
            row_overlaps[other] += pairs[2 * other + 1]
        pairs[:] = 0
