"""Exact SVR on 16,000 MNIST images with half their pixels missing, against a NumPy kernel and LIBSVM.

Both sides solve one problem: the paper's kernel of degree 2, the digit as a number, and C in units of the
kernel's mean diagonal. The table also shows how far their predictions differ.
"""

import click
import numpy as np
from sklearn.svm import SVR

import pvdask
from benchmarks.common import median_seconds, print_table
from benchmarks.datasets import mnist_with_gaps

EPSILON = 0.1


def numpy_kernel(X: np.ndarray, Z: np.ndarray) -> np.ndarray:
    x, x_mask = np.nan_to_num(X), (~np.isnan(X)).astype(np.float32)
    z, z_mask = (x, x_mask) if Z is X else (np.nan_to_num(Z), (~np.isnan(Z)).astype(np.float32))
    kernel = x_mask @ z_mask.T
    kernel += 1
    kernel *= x @ z.T
    return kernel


def row(n_rows: int, strength: float, runs: int) -> list[str]:
    split = mnist_with_gaps(n_rows)
    X, y, test = split.X, split.y.astype(float), split.X_test[:1000]
    C = strength / float(np.mean((1 + (~np.isnan(X)).sum(axis=1)) * np.nansum(X**2, axis=1)))
    ours = pvdask.KarmaSVR(C=C, epsilon=EPSILON, degree=2, kernel="paper", solver="exact")
    peer = SVR(kernel="precomputed", C=C, epsilon=EPSILON, cache_size=2000)
    seconds = median_seconds(lambda: ours.fit(X, y), lambda: peer.fit(numpy_kernel(X, X), y), runs=runs)
    difference = np.sqrt(np.mean((ours.predict(test) - peer.predict(numpy_kernel(test, X))) ** 2))
    times = [f"{seconds[0]:.1f}", f"{seconds[1]:.1f}", f"{seconds[1] / seconds[0]:.1f}×"]
    return [f"{strength:g}", str(ours.n_iter_), *times, f"{difference:.3f}"]


@click.command(help=__doc__)
@click.option("--rows", default=16_000)
@click.option("--C", "strengths", multiple=True, default=[1.0, 10.0])
@click.option("--runs", default=3)
def main(rows: int, strengths: tuple[float, ...], runs: int) -> None:
    header = ["C", "passes", "pvdask, s", "NumPy and LIBSVM, s", "speed", "RMS difference"]
    print_table(header, (row(rows, strength, runs) for strength in strengths))


if __name__ == "__main__":
    main()
