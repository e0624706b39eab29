"""Seeded samples of rows."""

import numpy as np


def draw_rows(n_rows: int, count: int, seed: int) -> np.ndarray:
    """A boolean array that is true at `count` rows. With one seed, fewer are a subset of more."""
    return np.random.default_rng(seed).permutation(n_rows) < count
