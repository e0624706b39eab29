"""Rows laid out for fast products, and the tiles of products between them."""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pvdask._loops import products as loops
from pvdask._loops.formula import Constants, combine
from pvdask._loops.intrinsics import STRIP_ROWS
from pvdask._loops.rows import Compressed, renumber

# A tile of products and one of overlaps are finished while they are still in cache.
TILE_ROWS = 512

# Nanoseconds that a column observed with frequency p adds to one kernel entry, in float32, by tier:
# DENSE, COMMON·p and TAIL·p². Only their ratios decide the tiers.
_DENSE_COST, _COMMON_COST, _TAIL_COST = 0.065, 0.15, 2.4

_NO_MASKS = np.empty((0, 0), np.uint32), np.empty((0, 0, STRIP_ROWS), np.uint32)
_this_thread = threading.local()


@dataclass(frozen=True, eq=False)
class Panel:
    """Some rows, split by tier. `summary` holds statistics of them, with the shape (statistics, rows)."""

    dense: np.ndarray
    bits: np.ndarray
    common: Compressed
    tail: Compressed
    summary: np.ndarray

    @classmethod
    def of_array(cls, rows: np.ndarray, summary: np.ndarray) -> "Panel":
        """For tiers in which every column is dense. NaN is missing."""
        observed, bits = rows == rows, _no_bits(*rows.shape)
        bits.view(np.uint8)[:, : -(-rows.shape[1] // 8)] = np.packbits(observed, axis=1, bitorder="little")
        # Of 0 and NaN, both give 0. Unlike `where`, they have no branch to mispredict.
        dense = np.fmax(rows, 0, order="C")
        dense += np.fmin(rows, 0)
        nothing = np.zeros(len(rows) + 1, np.int64), np.empty(0, np.int32), np.empty(0, rows.dtype)
        return cls(dense, bits, nothing, nothing, summary.astype(rows.dtype))

    def __len__(self) -> int:
        return len(self.dense)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.dense, self.bits, *self.common, *self.tail, self.summary))

    def tiles(self) -> Iterator[tuple[slice, "Panel"]]:
        """Views of at most TILE_ROWS rows, each with its place."""
        for start in range(0, len(self), TILE_ROWS):
            rows = slice(start, min(start + TILE_ROWS, len(self)))
            common, tail = (
                (indptr[start : rows.stop + 1], *rest) for indptr, *rest in (self.common, self.tail)
            )
            summary = np.ascontiguousarray(self.summary[:, rows])
            yield rows, Panel(self.dense[rows], self.bits[rows], common, tail, summary)  # type: ignore[arg-type]


class Tiers:
    """Which loop serves each column. It changes the speed, and the result only by rounding."""

    def __init__(self, frequencies: np.ndarray, weights: np.ndarray) -> None:
        """`weights` are whole numbers: what a shared column adds to the overlap."""
        dense = np.where(weights <= 1, _DENSE_COST, np.inf)
        costs = np.stack([dense, _COMMON_COST * frequencies, _TAIL_COST * frequencies**2])
        tier = np.where(frequencies > 0, costs.argmin(axis=0), 2)
        self.entry_nanoseconds = float(costs.min(axis=0).sum())
        self._places = [np.where(tier == t, np.cumsum(tier == t) - 1, -1).astype(np.int32) for t in range(3)]
        self._weights = [weights[tier == t].astype(np.int32) for t in range(3)]

    def panel(self, rows: Compressed, summary: np.ndarray) -> Panel:
        n_rows, n_dense, dtype = len(rows[0]) - 1, len(self._weights[0]), rows[2].dtype
        dense = np.zeros((n_rows, n_dense), dtype)
        bits = _no_bits(n_rows, n_dense)
        if n_dense:
            loops.fill_dense(*rows, self._places[0], self._weights[0], dense, bits)
        common, tail = self._tier_of(rows, 1), self._tier_of(rows, 2)
        common[2][np.abs(common[2]) < np.finfo(dtype).tiny] = -0.0  # See add_strip.
        return Panel(dense, bits, common, tail, summary.astype(dtype))

    def index(self, tile: Panel) -> "Index":
        return Index(tile, self._weights[1], self._weights[2])

    def pairs(self, x: Panel, z: Panel) -> Iterator[tuple[slice, slice, Panel, "Index"]]:
        """Each tile's rows of x and of z, as places and then as they are compared.

        Given one panel twice, the lower half.
        """
        x_tiles = list(x.tiles())
        for number, (columns, z_tile) in enumerate(z.tiles()):
            index = self.index(z_tile)
            for rows, x_tile in x_tiles[number if x is z else 0 :]:
                yield rows, columns, x_tile, index

    def products(self, x: Panel, z: Panel) -> np.ndarray:
        """All products and overlaps, with the shape (2, len(x), len(z))."""
        both = np.empty((2, len(x), len(z)), x.dense.dtype)
        for rows, columns, x_tile, index in self.pairs(x, z):
            for whole, padded in zip(both, index.compare(x_tile), strict=True):
                whole[rows, columns] = tile = padded[:, : columns.stop - columns.start]
                if x is z:
                    whole[columns, rows] = tile.T
        return both

    def _tier_of(self, rows: Compressed, tier: int) -> Compressed:
        if not len(self._weights[tier]):
            return np.zeros_like(rows[0]), rows[1][:0].copy(), rows[2][:0].copy()
        indptr, indices, values = renumber(*rows, self._places[tier])
        return indptr, indices.copy(), values.copy()


class Index:
    """One tile's rows by column, to be compared with many other tiles."""

    def __init__(self, tile: Panel, common_weights: np.ndarray, tail_weights: np.ndarray) -> None:
        self.tile = tile
        self._common_weights, self._tail_weights = common_weights, tail_weights
        n_strips, dtype = -(-len(tile) // STRIP_ROWS), tile.dense.dtype
        padding = ((0, n_strips * STRIP_ROWS - len(tile)), (0, 0))
        # Always a copy: NumPy rounds an array's product with itself differently from that with an equal one.
        self._dense = np.pad(tile.dense, padding).T
        self._words = _bit_strips(tile.bits)
        self._strips = _aligned_zeros((n_strips, len(common_weights), STRIP_ROWS), dtype)
        if len(common_weights):
            loops.fill_strips(*tile.common, self._strips)
        if len(tail_weights):
            self._inverted = loops.invert(*tile.tail, len(tail_weights))

    def compare(self, other: Panel) -> tuple[np.ndarray, np.ndarray]:
        """Products and overlaps, of shape (len(other), len(tile)), padded on the right to whole strips.

        This thread's next comparison overwrites them.
        """
        products, overlaps = both = _scratch((2, len(other), self._dense.shape[1]), self._dense.dtype)
        if len(self._dense):
            np.matmul(other.dense, self._dense, out=products)
            loops.count_dense(other.bits, self._words, overlaps)
        else:
            both.fill(0)
        if len(self._common_weights):
            loops.add_common(*other.common, self._common_weights, self._strips, products, overlaps)
        if len(self._tail_weights):
            loops.add_tail(*other.tail, self._tail_weights, self._inverted, products, overlaps)
        return products, overlaps

    def write(self, other: Panel, constants: Constants, out: np.ndarray, corner: tuple[int, int]) -> None:
        """Kernel entries of the other tile's rows with these, from a corner of `out` on."""
        summaries = other.summary, self.tile.summary
        if len(self._common_weights) or len(self._tail_weights) or not len(self._dense):
            write_entries(*self.compare(other), *summaries, constants, out, corner)
            return
        # With dense columns alone no overlap is stored, and a whole tile is finished where it was multiplied.
        scratch = _scratch((len(other) + 1, self._dense.shape[1]), out.dtype)
        in_place = out.shape == scratch[1:].shape == (len(other), len(self.tile))
        products = np.matmul(other.dense, self._dense, out=out if in_place else scratch[1:])
        combine(products, scratch[:1], other.bits, self._words, *summaries, constants, out, *corner)


def write_entries(
    products: np.ndarray,
    overlaps: np.ndarray,
    x: np.ndarray,
    z: np.ndarray,
    constants: Constants,
    out: np.ndarray,
    corner: tuple[int, int],
) -> None:
    """From stored products and overlaps, and the two sides' summaries."""
    combine(products, overlaps, *_NO_MASKS, x, z, constants, out, *corner)


def _no_bits(n_rows: int, n_columns: int) -> np.ndarray:
    return np.zeros((n_rows, -(-n_columns // 32)), np.uint32)


def _bit_strips(bits: np.ndarray) -> np.ndarray:
    """Strips × words × rows, as `count_strip` reads them."""
    n_strips, n_words = -(-len(bits) // STRIP_ROWS), bits.shape[1]
    padded = np.pad(bits, ((0, n_strips * STRIP_ROWS - len(bits)), (0, 0)))
    strips = _aligned_zeros((n_strips, n_words, STRIP_ROWS), bits.dtype)
    strips[:] = padded.reshape(n_strips, STRIP_ROWS, n_words).swapaxes(1, 2)
    return strips


def _scratch(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if not hasattr(_this_thread, "scratch"):
        _this_thread.scratch = np.empty(2 * TILE_ROWS**2)
    return _this_thread.scratch.view(dtype)[: math.prod(shape)].reshape(shape)


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Starting on a cache line, so that no vector load straddles two."""
    size = math.prod(shape)
    spare = np.zeros(size + 64, dtype)
    start = -spare.ctypes.data % 64 // dtype.itemsize
    return spare[start : start + size].reshape(shape)
