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


def niches(n_users=400, seed=0):
    """Users choose mostly within one niche, and later within another. Item j of 60 is in niche j // 10.

    They rate their niches higher, and are in one mood throughout each of their two sittings.
    """
    rng = np.random.default_rng(seed)
    users, is_late = np.arange(n_users).repeat(14), np.tile(np.arange(14) >= 8, n_users)
    niche = (users + is_late * rng.integers(1, 6, n_users)[users]) % 6
    is_own = rng.random(len(users)) < 0.85
    items = np.where(
        is_own, 10 * niche + rng.integers(10, size=len(users)), rng.integers(60, size=len(users))
    )
    moods = rng.normal(0, 0.7, (n_users, 2))[users, is_late.astype(int)]
    ratings = np.clip(np.round(2.8 + 1.4 * is_own + moods + rng.normal(0, 0.3, len(users))), 1, 5)
    times = 1_700_000_000 + 1000 * users + 3_000_000 * is_late + np.arange(len(users)) % 14
    events = pd.DataFrame({"user": users, "item": items, "rating": ratings, "timestamp": times})
    return events.drop_duplicates(["user", "item"], ignore_index=True)
