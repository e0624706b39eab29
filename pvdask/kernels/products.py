"""The two sums under every KARMA kernel: inner products and overlaps, over the columns that two rows share.

Columns fall into three tiers by how often they are observed. Dense ones take a matrix product and a
popcount, common ones a sparse row against dense strips, and the long tail an inverted index.
Loops index with unsigned integers, which spares numba's test for negative indices.
"""

import numpy as np

from pvdask.kernels.intrinsics import STRIP_ROWS, add_postings, add_strip, popcount
from pvdask.kernels.jit import jit
from pvdask.kernels.rows import Compressed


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
    observed = np.zeros(64 * bits.shape[1], np.uint8)
    octets = observed.view(np.uint64)
    for row in range(len(indptr) - 1):
        observed[:] = 0
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            place = places[np.uint32(indices[entry])]
            if place >= 0:
                dense[row, np.uint32(place)] = values[entry]
                observed[np.uint32(place)] = counted[np.uint32(place)]
        # Any fixed order of the bits will do, so eight words of flags are simply laid over each other.
        for word in range(bits.shape[1]):
            packed = np.uint64(0)
            for shift in range(8):
                packed |= octets[8 * word + shift] << np.uint64(shift)
            bits[row, word] = packed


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
def _shared(x_low: np.uint64, x_high: np.uint64, z_low: np.uint64, z_high: np.uint64) -> np.int32:
    return np.int32(popcount(x_low & z_low) + popcount(x_high & z_high))


@jit
def _count_all_but_last(x_bits: np.ndarray, z_words: np.ndarray, counts: np.ndarray) -> None:
    """Words come in pairs. The caller counts the last pair as it writes, which saves a pass."""
    counts[:] = 0
    for pair in range(len(x_bits) // 2 - 1):
        x_low, x_high, z_low, z_high = (
            x_bits[2 * pair],
            x_bits[2 * pair + 1],
            z_words[2 * pair],
            z_words[2 * pair + 1],
        )
        for other in range(len(counts)):
            counts[other] += _shared(x_low, x_high, z_low[other], z_high[other])


@jit
def count_dense(x_bits: np.ndarray, z_words: np.ndarray, overlaps: np.ndarray) -> None:
    """Set overlaps[i, j] to the bits shared by x_bits[i] and z_words[:, j]."""
    counts, z_low, z_high = np.zeros(overlaps.shape[1], np.int32), z_words[-2], z_words[-1]
    for row in range(len(x_bits)):
        if len(z_words) > 2:
            _count_all_but_last(x_bits[row], z_words, counts)
        x_low, x_high, out = x_bits[row, -2], x_bits[row, -1], overlaps[row]
        for other in range(len(counts)):
            out[other] = np.int32(counts[other] + _shared(x_low, x_high, z_low[other], z_high[other]))


@jit
def count_and_write(
    x_bits: np.ndarray,
    z_words: np.ndarray,
    products: np.ndarray,
    degree: int,
    out: np.ndarray,
    first_row: int,
    first_column: int,
    width: int,
) -> None:
    """The paper's kernel up to degree 3, on dense columns alone. Counting hides the wait for memory."""
    counts, z_low, z_high = np.zeros(width, np.int32), z_words[-2], z_words[-1]
    one, linear, square = out.dtype.type(1), out.dtype.type(degree > 1), out.dtype.type(degree > 2)
    for row in range(len(x_bits)):
        if len(z_words) > 2:
            _count_all_but_last(x_bits[row], z_words, counts)
        x_low, x_high = x_bits[row, -2], x_bits[row, -1]
        sums, target = products[row], out[first_row + row, first_column:]
        for other in range(width):
            count = np.int32(counts[other] + _shared(x_low, x_high, z_low[other], z_high[other]))
            overlap = out.dtype.type(count)
            target[other] = sums[other] * (one + overlap * (linear + square * overlap))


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
