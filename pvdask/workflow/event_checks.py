"""Why a batch of events or ratings should not count: a replay, shuffled ids, or a burst of new accounts.

Each test sets the new events against the store's own latest ones, on a sample of the users.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse
from scipy.stats import binom
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from pvdask.data.block import Block
from pvdask.data.labelled import hash_ids, mix_bits
from pvdask.data.names import positions
from pvdask.exceptions import name_some
from pvdask.io.store.store import Store
from pvdask.parallel import tasks
from pvdask.recommender.events import Dates, Events, days_of

_SAMPLED_PAIRS, _FEWEST = 2**20, 20
_USUAL_SHARE, _RANK = 0.1, 32
# A day is replayed if this share of its events are copies, beyond twice the usual share, or if it has only
# this much of the usual share of first purchases.
_MOST_COPIES, _FEWEST_FIRSTS = 0.25, 0.1
# Ids are shuffled if events clearly fit their own users by less than this much of the usual lead.
_LEAST_FIT, _STANDARD_ERRORS = 1 / 3, 3
# In a burst, this share of the new accounts names one item, at so many times the odds of other users.
_BURST_SHARE, _BURST_ODDS, _BURST_CHANCE = 0.2, 10, 1e-6


def check_events(earlier: Store, staged: Store) -> Iterator[str]:
    share, items = min(_SAMPLED_PAIRS / max(staged.n_entries, 1), 1), staged.columns.names or ()
    old, now = (_sample(store, items, share) for store in (earlier, staged))
    now["is_new"] = ~now.event.isin(old.event)
    if old.empty or not now.is_new.any():
        return
    order = np.lexsort((old.event, old.day))
    old["is_usual"] = np.argsort(order) >= (1 - _USUAL_SHARE) * len(old)
    # A store from an earlier release has only each pair's total, so its snapshot brings old events anew.
    if earlier.manifest.is_whole or len(staged.manifest.sources) > 1:
        yield from _replays(old, now)
    yield from _shuffled(old, now[now.is_new])
    yield from _bursts(old, now[now.is_new], items, share)


def _sample(store: Store, items: tuple[str, ...], share: float) -> pd.DataFrame:
    """All the events of some users. `pair`, `moment` and `event` are hashes, each finer than the last."""
    events, places = Events.of_store(store), tasks.broadcast(positions(store.columns.names or (), items))
    each = list(zip(events.ids, events.date_loaders, strict=True))
    frame = pd.concat(
        events.table.map("sample-events", _some_events, places, share, events.is_log, each=each),
        ignore_index=True,
    )
    frame["pair"] = mix_bits(frame.user.to_numpy() + mix_bits(frame["item"].to_numpy(np.uint64)))
    # A rating that is given again replaces the first.
    seconds = np.rint(86_400 * frame.day.to_numpy()).astype(np.int64) * events.is_log
    frame["moment"] = mix_bits(frame.pair.to_numpy() + seconds.view(np.uint64))
    frame["event"] = mix_bits(
        frame.moment.to_numpy() + frame.groupby("moment").cumcount().to_numpy(np.uint64)
    )
    return frame


def _some_events(
    block: Block,
    loaders: tuple[Callable[[], pa.Array], Dates],
    places: np.ndarray,
    share: float,
    is_log: bool,
) -> pd.DataFrame:
    """A refund is no event."""
    users = hash_ids(loaders[0]().to_numpy(zero_copy_only=False), "row")[block.entry_rows]
    days, items = days_of(block, loaders[1]), places[block.indices]
    frame = pd.DataFrame({"user": users, "item": items, "day": 0.0 if days is None else days.astype(float)})
    return frame[(users / 2.0**64 <= share) & (items >= 0) & ((block.values > 0) | (not is_log))]


def _replays(old: pd.DataFrame, now: pd.DataFrame) -> Iterator[str]:
    """A day that is sent again has copies of events. Even under another date, it has no first purchase."""

    def marks(events: pd.DataFrame) -> pd.DataFrame:
        is_copy = events.duplicated("moment", keep=False) & (events.day != 0)
        return pd.DataFrame(
            {"copies": is_copy, "firsts": ~events.duplicated("pair", keep=False), "events": 1}
        )

    usual = marks(old)[old.is_usual].mean()
    days = marks(now)[now.is_new].groupby(np.floor(now.day)).sum()
    is_copied = days.copies > np.maximum((_MOST_COPIES + 2 * usual.copies) * days.events, _FEWEST)
    expected = usual.firsts * days.events
    if len(
        found := days.index[is_copied | ((expected >= _FEWEST) & (days.firsts < _FEWEST_FIRSTS * expected))]
    ):
        dates = name_some(np.datetime64(int(day), "D") for day in found if day)
        yield (
            f"The new events{f' of {dates}' * bool(dates)} repeat others, as when a file is sent twice, and "
            "would count twice. Remove the repeats."
        )


def _shuffled(old: pd.DataFrame, new: pd.DataFrame) -> Iterator[str]:
    """An event should fit its user's history better than another user's event does."""
    past = old[~old.is_usual].drop_duplicates("pair")
    (rows, users), (columns, items) = pd.factorize(past.user), pd.factorize(past["item"])
    if min(len(users), len(items)) < 2:
        return
    had = scipy.sparse.csr_array((np.ones(len(past), np.float32), (rows, columns)))
    scaled = normalize(had).multiply(np.bincount(columns).astype(np.float32) ** -0.25).tocsr()
    left, sizes, right = randomized_svd(scaled, min(_RANK, min(had.shape) // 4 + 1), n_iter=3, random_state=0)

    def lead(events: pd.DataFrame) -> tuple[float, float]:
        """The share of events that fit better less the share that fit worse, and its margin of error."""
        who, what = users.get_indexer(events.user), items.get_indexer(events["item"])
        who, what = (codes[(who >= 0) & (what >= 0)] for codes in (who, what))
        others = np.random.default_rng(0).permutation(len(who))
        who, pairs = who[kept := who != who[others]], (what[kept], what[others][kept])
        if len(np.unique(who)) < _FEWEST:
            return np.nan, np.nan
        own, other = (had[who, j] + np.einsum("ij,ij->i", left[who] * sizes, right.T[j]) for j in pairs)
        # Each event counts alike, so that both sides have the same items. Users are what is independent.
        signs = np.sign(own - other)
        excess = np.bincount(who, signs - signs.mean())
        return float(signs.mean()), _STANDARD_ERRORS * float(np.linalg.norm(excess)) / len(signs)

    (usual, usual_margin), (found, margin) = lead(old[old.is_usual]), lead(new)
    if usual > usual_margin and found < _LEAST_FIT * usual and found + np.hypot(margin, usual_margin) < usual:
        yield (
            f"The new events fit their own users better than others in {(1 + found) / 2:.0%} of cases, and "
            f"the store's in {(1 + usual) / 2:.0%}, so the ids of users or items may have been shuffled."
        )


def _bursts(old: pd.DataFrame, new: pd.DataFrame, items: tuple[str, ...], share: float) -> Iterator[str]:
    """An item that the store's users have, or that returning users now take too, is merely popular."""

    def shares(events: pd.DataFrame) -> np.ndarray:
        counts = np.bincount(events.drop_duplicates("pair")["item"], minlength=len(items))
        return counts / max(events.user.nunique(), 1)

    is_returning = new.user.isin(old.user)
    n_accounts, theirs = new.user[~is_returning].nunique(), shares(new[~is_returning])
    usual = np.maximum(shares(old), shares(new[is_returning]))
    counts = np.rint(theirs * n_accounts)
    is_burst = (counts >= _FEWEST) & (theirs >= _BURST_SHARE)
    is_burst &= theirs * (1 - usual) > _BURST_ODDS * usual * (1 - theirs)
    found = np.flatnonzero(is_burst & (binom.sf(counts - 1, n_accounts, usual) < _BURST_CHANCE))
    if len(found):
        most = found[theirs[found].argmax()]
        yield (
            f"{theirs[most]:.0%} of the {n_accounts / share:,.0f} new users name the item {items[most]!r}, "
            f"against {usual[most]:.1%} of the others, as when accounts are made to push an item."
        )
