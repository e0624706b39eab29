"""Simulated tables with gaps, and the paper's kernel written the slow, plain way."""

import numpy as np


def low_rank(n_rows, n_columns=12, seen=0.7, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(n_rows, 3))
    complete = factors @ rng.normal(size=(3, n_columns)) / np.sqrt(3)
    y = factors @ [1, -1, 0.5] + noise * rng.normal(size=n_rows)
    return np.where(rng.random(complete.shape) < seen, complete, np.nan), y


def long_tailed(n_rows, n_columns, seed=0):
    """Stars, with some columns nearly full and most nearly empty."""
    rng = np.random.default_rng(seed)
    stars = rng.integers(0, 6, (n_rows, n_columns)).astype(float)
    return np.where(rng.random(stars.shape) < 0.95 / (1 + np.arange(n_columns) / 6), stars, np.nan)


def naive_kernel(X, Z, degree):
    overlaps = 1.0 * ~np.isnan(X) @ ~np.isnan(Z).T
    return sum(overlaps**power for power in range(degree)) * (np.nan_to_num(X) @ np.nan_to_num(Z).T)


def rmse(predictions, y):
    return np.sqrt(np.mean((predictions - y) ** 2))
