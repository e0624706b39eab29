"""The paper's kernel for arrays with few enough gaps: one matrix product, then scaled where it lies."""

from dataclasses import dataclass

import numpy as np

from pvdask._loops.intrinsics import STRIP_ROWS, count_strip
from pvdask._loops.jit import jit
from pvdask._loops.panels import TILE_ROWS, bit_strips, no_bits
from pvdask._loops.products import pack_flags


@dataclass(frozen=True, eq=False)
class Filled:
    """Rows with 0 for each gap, and their masks both by row and in strips."""

    values: np.ndarray
    bits: np.ndarray
    strips: np.ndarray
    largest: float  # in size, of the values

    @classmethod
    def of(cls, rows: np.ndarray) -> "Filled":
        rows = np.ascontiguousarray(rows)
        values, bits = np.empty_like(rows), no_bits(*rows.shape)
        sizes = _fill(rows, values, bits)
        return cls(values, bits, bit_strips(bits), float(sizes.max()))

    def write_literal(self, rows: slice, other: "Filled", width: int, degree: int, out: np.ndarray) -> None:
        """Fill these rows of `out`, against the first `width` rows of `other`."""
        np.matmul(self.values[rows], other.values[:width].T, out=out[rows, :width])
        if degree > 1:
            _scale(self.bits[rows], other.strips, degree, out[rows], width)


@jit
def _fill(rows: np.ndarray, values: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """Returns each column's largest size."""
    observed, sizes = np.zeros(32 * bits.shape[1], np.uint8), np.zeros(rows.shape[1], rows.dtype)
    for row in range(len(rows)):
        source, target = rows[row], values[row]
        for column in range(len(source)):
            seen = source[column] == source[column]
            value = source[column] if seen else rows.dtype.type(0)
            target[column], observed[column] = value, seen
            sizes[column] = abs(value) if abs(value) > sizes[column] else sizes[column]
        pack_flags(observed, bits[row])
    return sizes


@jit
def _scale(x_bits: np.ndarray, z_strips: np.ndarray, degree: int, band: np.ndarray, width: int) -> None:
    """Multiply the band's first `width` columns by 1 + c + … + c^(degree−1), for the overlaps c."""
    overlaps, factors = np.empty(TILE_ROWS, band.dtype), np.empty(TILE_ROWS, band.dtype)
    one, squares, cubes = band.dtype.type(1), band.dtype.type(degree > 2), band.dtype.type(degree > 3)
    # A tile's masks stay in cache while all rows pass by.
    for start in range(0, width, TILE_ROWS):
        length = min(TILE_ROWS, width - start)
        strips = z_strips[start // STRIP_ROWS : -(-(start + length) // STRIP_ROWS)]
        for row in range(len(x_bits)):
            words, target = x_bits[row], band[row, start:]
            for number in range(len(strips)):
                count_strip(strips, number, words, overlaps)
            if degree <= 4:  # The usual degrees take one loop.
                for other in range(length):
                    c = overlaps[other]
                    target[other] *= ((cubes * c + squares) * c + one) * c + one
                continue
            for other in range(length):
                factors[other] = overlaps[other] + one
            for _ in range(degree - 2):
                for other in range(length):
                    factors[other] = factors[other] * overlaps[other] + one
            for other in range(length):
                target[other] *= factors[other]
