"""Averaged SGD on 1,000,000 × 50 simulated rows: an epoch's speed, and the debiased coefficients' error."""

import warnings

import numpy as np
from sklearn.linear_model import SGDRegressor

from benchmarks.common import median_seconds, print_table, timed
from pvdask import AveragedSGDRegressor
from pvdask.data.block import Block
from pvdask.data.table import Columns, Part, Table
from pvdask.linear.design import Design, make_shard
from pvdask.linear.sgd import NO_FOLD, curvature_sums, shard_epoch
from pvdask.preprocessing.moments import ColumnMoments

N_ROWS, N_COLUMNS, N_CHUNKS = 1_000_000, 50, 64


def simulate(generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gaussian columns with correlation 0.5^|i − j|, the targets, and the true coefficients."""
    correlations = 0.5 ** np.abs(np.subtract.outer(np.arange(N_COLUMNS), np.arange(N_COLUMNS)))
    root = np.linalg.cholesky(correlations).astype(np.float32)
    rows = generator.standard_normal((N_ROWS, N_COLUMNS), np.float32) @ root.T
    weights = generator.normal(size=N_COLUMNS)
    return rows, rows @ weights + generator.normal(size=N_ROWS), weights


def epoch_speed(rows: np.ndarray, targets: np.ndarray) -> None:
    """Both sides run on one core, on float32 rows that are in memory in the form that they want."""
    block = Block.from_dense(rows)
    shard = make_shard(
        [block], targets, Design.of("complete", ColumnMoments.of(Table.of_block(block))), (0, 0)
    )
    anchor, single = np.ones(N_COLUMNS, np.float32), targets.astype(np.float32)

    def epoch() -> np.ndarray:
        return shard_epoch(shard, np.random.default_rng(0), NO_FOLD, anchor, None, 1e-4)

    def whole_round() -> None:
        curvature_sums(shard, NO_FOLD, epoch(), None)

    def peer() -> None:
        with warnings.catch_warnings(action="ignore"):
            SGDRegressor(average=True, shuffle=False, max_iter=1, tol=None).fit(rows, single)

    names = (
        "scikit-learn's averaged SGDRegressor, an epoch",
        "an epoch",
        "an epoch and the pass that measures it",
    )
    seconds = median_seconds(peer, epoch, whole_round, runs=7)
    lines = (
        [name, f"{own:.3f}", f"{seconds[0] / own:.1f}×"] for name, own in zip(names, seconds, strict=True)
    )
    print_table(["work", "seconds", "speed"], lines)


def coefficient_error(rows: np.ndarray, targets: np.ndarray, weights: np.ndarray, seen: np.ndarray) -> None:
    chunks = map(Block.from_dense, np.split(np.where(seen, rows, np.nan), N_CHUNKS))
    table = Table(tuple(Part(chunk, chunk.n_rows) for chunk in chunks), Columns(N_COLUMNS))
    filled = np.where(seen, rows, 0)
    fits = {
        "debiased SGD": lambda: AveragedSGDRegressor("debiased").fit(table, targets).coef_,
        "least squares on zero-filled rows": lambda: np.linalg.solve(filled.T @ filled, targets @ filled),
    }

    def line(name: str) -> list[str]:
        seconds, found = timed(fits[name])
        return [name, f"{np.linalg.norm(found - weights) / np.linalg.norm(weights):.4f}", f"{seconds:.1f}"]

    print_table(["method", "relative coefficient error", "seconds"], map(line, fits))


def main() -> None:
    generator = np.random.default_rng(0)
    rows, targets, weights = simulate(generator)
    epoch_speed(rows, targets)
    print("\nWith columns observed at rates from 0.4 to 0.9:\n")
    seen = generator.random(rows.shape, np.float32) < np.linspace(0.4, 0.9, N_COLUMNS)
    coefficient_error(rows, targets, weights, seen)


if __name__ == "__main__":
    main()
