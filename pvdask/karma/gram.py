"""The paper's kernel as a plain function."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from pvdask._loops.karma import mirror
from pvdask._loops.panels import Index, Panel, Tiers
from pvdask._loops.rows import column_counts
from pvdask.data.block import Block
from pvdask.exceptions import InputError
from pvdask.io.inputs import as_block
from pvdask.karma.kernel import Formula
from pvdask.karma.params import MOST_DEGREE
from pvdask.parallel.tasks import one_blas_thread
from pvdask.validation import check_number

_INDEXED_AT_ONCE = 32
# From this share of observed entries on, skipping the gaps saves less than finding them costs.
_FILLED_SHARE = 0.3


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
        return _block_matrix(x, z, degree, dtype)
    wide = _block_matrix(x, z, degree, np.dtype(np.float64))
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
    """Well-filled arrays need not be compressed first. None leaves other input, and its errors, to that."""
    arrays = [X] if Z is None else [X, Z]
    if not all(map(_is_well_filled, arrays)) or len({(a.shape[1], a.dtype) for a in arrays}) > 1:
        return None
    largest = [max(np.fmax.reduce(a, None), -np.fmin.reduce(a, None)) for a in arrays]
    if not _cannot_overflow(degree, X.shape[1], [largest[0], largest[-1]], X.dtype):
        return None
    tiers = Tiers(np.ones(X.shape[1]), np.ones(X.shape[1]))
    return _matrix(tiers, lambda rows: Panel.of_array(rows, _unscaled(len(rows))), arrays, degree)


def _block_matrix(x: Block, z: Block, degree: int, dtype: np.dtype) -> np.ndarray:
    blocks = [x] if x is z else [x, z]
    shares = [column_counts(block.indices, block.n_columns) / block.n_rows for block in blocks]
    tiers = Tiers(np.sqrt(shares[0] * shares[-1]), np.ones(x.n_columns))

    def panel(block: Block) -> Panel:
        rows = block.indptr, block.indices, block.values.astype(dtype, copy=False)
        return tiers.panel(rows, _unscaled(block.n_rows))

    return _matrix(tiers, panel, blocks, degree)


def _unscaled(n_rows: int) -> np.ndarray:
    """A summary that leaves products and overlaps as they are."""
    return np.ones((4, n_rows))


def _matrix(tiers: Tiers, panel: Callable[[Any], Panel], sides: list[Any], degree: int) -> np.ndarray:
    """Of one side with itself, or of two. On this process's threads, since the result must fit here."""
    with one_blas_thread(), ThreadPoolExecutor(CPU_COUNT) as pool:
        panels = list(pool.map(panel, sides))
        x, z = panels[0], panels[-1]
        out = np.empty((len(x), len(z)), x.dense.dtype)
        constants = Formula(np.ones(degree), np.array([0, 1]), np.zeros(2)).constants(out.dtype)

        def fill(columns: slice, index: Index, rows: slice, tile: Panel) -> None:
            index.write(tile, constants, out, (rows.start, columns.start))
            if x is z and rows != columns:
                mirror(out, rows.start, rows.stop, columns.start, columns.stop)

        x_tiles, z_tiles = list(x.tiles()), list(z.tiles())
        for start in range(0, len(z_tiles), _INDEXED_AT_ONCE):
            places, tiles = zip(*z_tiles[start : start + _INDEXED_AT_ONCE], strict=True)
            # Neighbouring calls fill different rows, or threads would wait for each other on fresh pages.
            calls = [
                pool.submit(fill, columns, index, rows, tile)
                for columns, index in zip(places, list(pool.map(tiers.index, tiles)), strict=True)
                for rows, tile in x_tiles
                if x is not z or rows.start >= columns.start
            ]
            for call in calls:
                call.result()
    return out
