"""Simulated ratings with a known structure, for tests of `--target all`."""

import numpy as np
import pandas as pd

NOISE = 0.4


def tastes(n_users=300, n_items=40, seen=0.5, seed=0):
    """Lines of user, item and rating from 1 to 5. The items are the same whatever the seed."""
    items = np.random.default_rng(99).normal(size=(n_items, 3))
    rng = np.random.default_rng(seed)
    users = rng.normal(size=(n_users, 3))
    scores = 3 + 0.3 * (users[:, :1] + items[:, 0]) + 0.6 * users[:, 1:] @ items[:, 1:].T
    ratings = np.clip(np.round(2 * rng.normal(scores, NOISE)) / 2, 1, 5)
    rows, columns = np.nonzero(rng.random(scores.shape) < seen)
    ids = {"user": (1000 * seed + rows + 1).astype(str), "item": (columns + 1).astype(str)}
    return pd.DataFrame(ids | {"rating": ratings[rows, columns]})
