"""The paper's kernel as a plain function."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from pvdask.core.blas import one_blas_thread
from pvdask.core.block import Block
from pvdask.core.errors import InputError
from pvdask.estimators.base import check_number
from pvdask.estimators.inputs import as_block
from pvdask.kernels.karma import mirror
from pvdask.kernels.panels import Index, Panel, Tiers
from pvdask.kernels.rows import column_counts
from pvdask.solvers.karma.recipe import MOST_DEGREE

_INDEXED_AT_ONCE = 32


def karma_kernel(X: Any, Z: Any = None, *, degree: int) -> np.ndarray:
    """k(x, z) = (1 + c + … + c^(degree−1)) · Σ xᵢzᵢ over the c columns observed in both rows.

    Returns the dense matrix for the rows of X against those of Z, or of X itself. It is float32 if
    the input is. NaN is missing; in a SciPy sparse matrix, whatever is not stored is missing.
    """
    check_number("degree", 0 if degree is None else degree, 1, MOST_DEGREE, whole=True)
    x = as_block(X)
    z = x if Z is None else as_block(Z)
    if x.n_columns != z.n_columns:
        raise InputError(f"X has {x.n_columns} columns and Z has {z.n_columns}. Give both the same columns.")
    dtype = np.result_type(x.values, z.values)
    overlap = float(min(x.row_counts.max(), z.row_counts.max()))
    largest = [
        max(1.0, float(block.values.max(initial=0)), -float(block.values.min(initial=0))) for block in (x, z)
    ]
    if degree * overlap**degree * largest[0] * largest[1] < float(np.finfo(dtype).max):
        return _matrix(x, z, degree, dtype)
    wide = _matrix(x, z, degree, np.dtype(np.float64))
    if not np.abs(wide).max() <= np.finfo(dtype).max:
        raise InputError(
            f"At degree {degree} the kernel overflows {dtype}. Lower it, scale X down, or pass float64."
        )
    return wide.astype(dtype)


def _matrix(x: Block, z: Block, degree: int, dtype: np.dtype) -> np.ndarray:
    """On this process's threads, since the result must fit here anyway."""
    shares = [column_counts(block.indices, block.n_columns) / block.n_rows for block in {x, z}]
    tiers = Tiers(np.sqrt(shares[0] * shares[-1]), np.ones(x.n_columns))
    out = np.empty((x.n_rows, z.n_rows), dtype)

    def tiles(block: Block) -> list[tuple[slice, Panel]]:
        rows = block.indptr, block.indices, block.values.astype(dtype, copy=False)
        return list(tiers.panel(rows, np.empty((0, block.n_rows))).tiles())

    def fill(columns: slice, index: Index, rows: slice, tile: Panel) -> None:
        index.write_literal(tile, degree, out, (rows.start, columns.start))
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
