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


AISLES, SEGMENTS = ("fruit", "dairy", "baby care", "pet food"), ("student", "couple", "family", "retired")


def products(count=80):
    """Product j is in aisle j % 4, which its name and its price also tell."""
    ids, rng = np.arange(count), np.random.default_rng(1)
    aisles = np.array(AISLES)[ids % 4]
    names = [
        f"{['Fresh', 'Value', 'Organic'][n % 3]} {aisle} {chr(97 + n % 26)}{n}"
        for n, aisle in enumerate(aisles)
    ]
    prices = np.where(rng.random(count) < 0.2, np.nan, (1 + ids % 4 + rng.random(count)).round(2))
    return pd.DataFrame({"sku": [f"P{n}" for n in ids], "name": names, "aisle": aisles, "price": prices})


def customers(count=240):
    """Customer i is of segment i % 4, and keeps to that aisle."""
    return pd.DataFrame({"customer": [f"c{n}" for n in range(count)], "segment": np.resize(SEGMENTS, count)})


def orders(n_customers=240, n_days=150, seed=0):
    """Each buys three staples at intervals that follow the product, and now and then any of the aisle."""
    rng, lines = np.random.default_rng(seed), []
    for customer in range(n_customers):
        for product in customer % 4 + 4 * rng.choice(20, 3, replace=False):
            interval = (12, 50)[product // 4 % 2]
            lines += [
                (customer, product, day) for day in np.arange(rng.random() * interval, n_days, interval)
            ]
        others = np.where(
            rng.random(12) < 0.85, customer % 4 + 4 * rng.integers(20, size=12), rng.integers(80, size=12)
        )
        lines += [(customer, product, rng.random() * n_days) for product in others]
    who, what, days = np.transpose(lines)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta((days * 86_400).round(), "s")
    frame = pd.DataFrame(
        {"customer": [f"c{n:.0f}" for n in who], "sku": [f"P{n:.0f}" for n in what], "time": times}
    )
    return frame.sort_values("time", ignore_index=True)
