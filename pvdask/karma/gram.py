"""The paper's kernel as a plain function."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from pvdask._loops.dense_gram import Filled
from pvdask._loops.karma import mirror, write_literal
from pvdask._loops.panels import TILE_ROWS, Index, Panel, Tiers
from pvdask._loops.rows import column_counts
from pvdask.data.block import Block
from pvdask.exceptions import InputError
from pvdask.io.inputs import as_block
from pvdask.karma.params import MOST_DEGREE
from pvdask.parallel.tasks import one_blas_thread
from pvdask.validation import check_number

_INDEXED_AT_ONCE = 32
# From this share of observed entries on, skipping the gaps saves less than finding them costs.
_FILLED_SHARE = 0.3
_FEWEST_BAND_ROWS, _MOST_BAND_ROWS = 128, 1024


def karma_kernel(X: Any, Z: Any = None, *, degree: int) -> np.ndarray:
    """The KARMA kernel of [1]_: (1 + c + … + c^(degree−1)) · Σ xᵢzᵢ, over the c columns that both rows have.

    Parameters
    ----------
    X : array, data frame or sparse matrix of shape (n_rows, n_features)
        NaN is missing. In a SciPy sparse matrix, whatever is not stored is missing.
    Z : the same, of shape (n_other_rows, n_features), default=None
        None is X.
    degree : int
        From 1 to 16.

    Returns
    -------
    ndarray of shape (n_rows, n_other_rows)
        float32 if the input is.

    References
    ----------
    .. [1] E. Hazan, R. Livni and Y. Mansour, "Classification with Low Rank and Missing Data", ICML 2015.
    """
    check_number("degree", 0 if degree is None else degree, 1, MOST_DEGREE, whole=True)
    if (found := _filled_matrix(X, Z, degree)) is not None:
        return found
    x = as_block(X)
    z = x if Z is None else as_block(Z)
    if x.n_columns != z.n_columns:
        raise InputError(f"X has {x.n_columns} columns and Z has {z.n_columns}. Give both the same columns.")
    dtype = np.result_type(x.values, z.values)
    overlap = min(x.row_counts.max(), z.row_counts.max())
    largest = [max(block.values.max(initial=0), -block.values.min(initial=0)) for block in (x, z)]
    if _cannot_overflow(degree, overlap, largest, dtype):
        return _matrix(x, z, degree, dtype)
    wide = _matrix(x, z, degree, np.dtype(np.float64))
    if not np.abs(wide).max() <= np.finfo(dtype).max:
        raise InputError(
            f"At degree {degree} the kernel overflows {dtype}. Lower it, scale X down, or pass float64."
        )
    return wide.astype(dtype)


def _cannot_overflow(degree: int, overlap: float, largest: list[float], dtype: np.dtype) -> bool:
    x, z = (max(1.0, float(size)) for size in largest)
    return degree * float(overlap) ** degree * x * z < float(np.finfo(dtype).max)


def _is_well_filled(X: Any) -> bool:
    if type(X) is not np.ndarray or X.ndim != 2 or not X.size or X.dtype not in (np.float32, np.float64):
        return False
    return bool(np.isnan(X[:: 1 + len(X) // 64]).mean() <= 1 - _FILLED_SHARE)


def _filled_matrix(X: Any, Z: Any, degree: int) -> np.ndarray | None:
    """The fast path for well-filled arrays. None leaves other input, and its errors, to the general path."""
    arrays = [X] if Z is None else [X, Z]
    if not all(map(_is_well_filled, arrays)) or len({(a.shape[1], a.dtype) for a in arrays}) > 1:
        return None
    with one_blas_thread(), ThreadPoolExecutor(CPU_COUNT) as pool:
        sides = list(pool.map(Filled.of, arrays))
        x, z = sides[0], sides[-1]
        if not _cannot_overflow(degree, X.shape[1], [x.largest, z.largest], X.dtype):
            return None
        out = np.empty((len(X), len(z.values)), X.dtype)
        height = int(np.clip(-(-len(X) // (2 * CPU_COUNT)), _FEWEST_BAND_ROWS, _MOST_BAND_ROWS))

        def fill(top: int) -> None:
            bottom = min(top + height, len(X))
            x.write_literal(slice(top, bottom), z, bottom if x is z else len(z.values), degree, out)
            for left in range(0, top if x is z else 0, TILE_ROWS):
                mirror(out, top, bottom, left, min(left + TILE_ROWS, top))

        # Under symmetry the last bands are the widest, so they go first.
        list(pool.map(fill, reversed(range(0, len(X), height))))
    return out


def _matrix(x: Block, z: Block, degree: int, dtype: np.dtype) -> np.ndarray:
    """On this process's threads, since the result must fit here anyway."""
    shares = [column_counts(block.indices, block.n_columns) / block.n_rows for block in {x, z}]
    tiers = Tiers(np.sqrt(shares[0] * shares[-1]), np.ones(x.n_columns))
    out = np.empty((x.n_rows, z.n_rows), dtype)

    def tiles(block: Block) -> list[tuple[slice, Panel]]:
        rows = block.indptr, block.indices, block.values.astype(dtype, copy=False)
        return list(tiers.panel(rows, np.empty((0, block.n_rows))).tiles())

    def fill(columns: slice, index: Index, rows: slice, tile: Panel) -> None:
        write_literal(*index.compare(tile), degree, out, rows.start, columns.start, len(index.tile))
        if x is z and rows != columns:
            mirror(out, rows.start, rows.stop, columns.start, columns.stop)

    with one_blas_thread(), ThreadPoolExecutor(CPU_COUNT) as pool:
        x_tiles, *others = pool.map(tiles, [x] if x is z else [x, z])
        z_tiles = others[0] if others else x_tiles
        for start in range(0, len(z_tiles), _INDEXED_AT_ONCE):
            places, panels = zip(*z_tiles[start : start + _INDEXED_AT_ONCE], strict=True)
            # Neighbouring calls fill different rows, or threads would wait for each other on fresh pages.
            calls = [
                pool.submit(fill, columns, index, rows, tile)
                for columns, index in zip(places, list(pool.map(tiers.index, panels)), strict=True)
                for rows, tile in x_tiles
                if x is not z or rows.start >= columns.start
            ]
            for call in calls:
                call.result()
    return out
