"""Blocks of the kernel, beside SciPy's sparse products and a dense matrix product. The rows are simulated."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy.sparse

import pvdask
from benchmarks.common import median_seconds, print_table
from pvdask._loops.panels import TILE_ROWS
from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.datasets.synthetic_ratings import SyntheticRatings
from pvdask.karma.kernel import Kernel
from pvdask.karma.params import KernelParams
from pvdask.karma.scaling import Scaling
from pvdask.parallel.tasks import one_blas_thread
from pvdask.preprocessing.moments import ColumnMoments

FILMS, RATINGS_A_USER = 17_770, 209
PAPER = KernelParams(degree=3)
# The dearest formula that the search tries: a root and an exponential for each entry.
LAPLACE = replace(PAPER, scaling="standard", overlap="cosine", base="laplace", mask_weight=0.1)
ROWS = 4096


def netflix_shaped(n_rows: int) -> scipy.sparse.csr_array:
    synthetic = SyntheticRatings(n_rows, FILMS, RATINGS_A_USER * n_rows, seed=0)
    films = [synthetic.rate(film) for film in np.flatnonzero(synthetic.counts)]
    stars, customers = (np.concatenate([getattr(f, name) for f in films]) for name in ("stars", "customers"))
    columns = np.repeat(np.arange(FILMS), synthetic.counts).astype(np.int32)
    return scipy.sparse.csr_array(
        (stars.astype(np.float32), (customers.astype(np.int32), columns)), (n_rows, FILMS)
    )


def log_normal(n_rows: int) -> scipy.sparse.csr_array:
    """Log-normal popularity (σ 1.95, at most half of the users) and activity (σ 1.1)."""
    rng = np.random.default_rng(0)
    popularity, activity = rng.lognormal(0, 1.95, FILMS), rng.lognormal(0, 1.1, n_rows)
    for _ in range(20):
        popularity = np.minimum(popularity * RATINGS_A_USER / popularity.sum(), 0.5)
    rated = [np.flatnonzero(rng.random(FILMS) < own * popularity) for own in activity / activity.mean()]
    indices, indptr = np.concatenate(rated), np.cumsum([0, *map(len, rated)])
    stars = rng.integers(1, 6, len(indices)).astype(np.float32)
    return scipy.sparse.csr_array((stars, indices.astype(np.int32), indptr.astype(np.int32)), (n_rows, FILMS))


def sparse_row(name: str, rows: scipy.sparse.csr_array) -> list[object]:
    x, z = rows[:ROWS], rows[ROWS:]
    x_mask, z_mask = x.sign(), z.sign()
    ours, peer = median_seconds(
        lambda: pvdask.karma_kernel(x, z, degree=3), lambda: (x @ z.T, x_mask @ z_mask.T)
    )
    return [f"sparse, {name}", "two SciPy products", *_milliseconds(ours, peer), f"{peer / ours:.1f}× faster"]


def half_missing(n_columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Two sides' rows, whole and with gaps."""
    rng = np.random.default_rng(0)
    full = rng.random((2, ROWS, n_columns), np.float32)
    return full, np.where(rng.random(full.shape) < 0.5, np.float32(np.nan), full)


def dense_row(n_columns: int) -> list[object]:
    """From rows as users hold them, on all cores."""
    full, (x, z) = half_missing(n_columns)
    ours, peer = median_seconds(
        lambda: pvdask.karma_kernel(x, z, degree=3), lambda: full[0] @ full[1].T, runs=25
    )
    return _against_a_product(f"dense, {n_columns} columns", ours, peer)


def tile_row(n_columns: int, recipe: KernelParams) -> list[object]:
    """The same block, as a task of the exact solver computes it: tile by tile, on one core."""
    full, gappy = half_missing(n_columns)
    blocks = [Block.from_dense(side) for side in gappy]
    scaling = Scaling.of(recipe, ColumnMoments.of(Table.of_block(blocks[0])))
    kernel = Kernel.fit(recipe, scaling, scaling.apply(blocks[0], "float32")[1], "float32")
    x, z = ([tile for _, tile in kernel.panel(block).tiles()] for block in blocks)
    left, right = (np.split(side, ROWS // TILE_ROWS) for side in full)

    def tiles() -> None:
        for index in map(kernel.index, z):
            for tile in x:
                kernel.tile(tile, index)

    def products() -> None:
        for columns in right:
            for rows in left:
                np.matmul(rows, columns.T)

    with one_blas_thread():
        ours, peer = median_seconds(tiles, products, runs=15)
    return _against_a_product(f"solver's tiles, {n_columns} columns, {recipe.base}", ours, peer)


def _against_a_product(name: str, ours: float, peer: float) -> list[object]:
    return [name, "one float32 product", *_milliseconds(ours, peer), f"{ours / peer:.2f}× its time"]


def _milliseconds(*seconds: float) -> list[str]:
    return [f"{1000 * own:,.0f}" for own in seconds]


def results() -> Iterator[list[object]]:
    yield sparse_row("Netflix-shaped", netflix_shaped(2 * ROWS))
    yield sparse_row("log-normal", log_normal(2 * ROWS))
    for n_columns in (100, 784):
        yield dense_row(n_columns)
        yield tile_row(n_columns, PAPER)
        yield tile_row(n_columns, LAPLACE)


if __name__ == "__main__":
    print_table(["4,096² entries", "peer", "pvdask, ms", "peer, ms", "ratio"], results())
