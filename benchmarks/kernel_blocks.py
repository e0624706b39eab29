"""A 4,096² block of the paper's kernel at degree 3, from rows as users hold them. The rows are simulated."""

import numpy as np
import scipy.sparse

import pvdask
from benchmarks.common import median_seconds, print_table
from pvdask.datasets.synthetic_ratings import SyntheticRatings

ROWS = 4096


def netflix_shaped(n_rows: int) -> scipy.sparse.csr_array:
    synthetic = SyntheticRatings(n_rows, 17_770, 209 * n_rows, seed=0)
    films = [synthetic.rate(film) for film in np.flatnonzero(synthetic.counts)]
    stars, customers = (np.concatenate([getattr(f, name) for f in films]) for name in ("stars", "customers"))
    columns = np.repeat(np.arange(17_770), synthetic.counts).astype(np.int32)
    return scipy.sparse.csr_array(
        (stars.astype(np.float32), (customers.astype(np.int32), columns)), (n_rows, 17_770)
    )


def sparse_row() -> list[object]:
    rows = netflix_shaped(2 * ROWS)
    x, z = rows[:ROWS], rows[ROWS:]
    x_mask, z_mask = x.sign(), z.sign()
    ours, peer = median_seconds(
        lambda: pvdask.karma_kernel(x, z, degree=3), lambda: (x @ z.T, x_mask @ z_mask.T)
    )
    return [
        "sparse, Netflix-shaped",
        "two SciPy products",
        f"{ours:.3f}",
        f"{peer:.3f}",
        f"{peer / ours:.1f}× faster",
    ]


def dense_row(n_columns: int) -> list[object]:
    rng = np.random.default_rng(0)
    full = rng.random((2, ROWS, n_columns), np.float32)
    x, z = np.where(rng.random(full.shape) < 0.5, np.float32(np.nan), full)
    ours, peer = median_seconds(
        lambda: pvdask.karma_kernel(x, z, degree=3), lambda: full[0] @ full[1].T, runs=25
    )
    return [
        f"dense, {n_columns} columns",
        "one float32 product",
        f"{ours:.3f}",
        f"{peer:.3f}",
        f"{ours / peer:.2f}× its time",
    ]


if __name__ == "__main__":
    print_table(
        ["rows", "peer", "pvdask, s", "peer, s", "ratio"], [sparse_row(), dense_row(100), dense_row(784)]
    )
