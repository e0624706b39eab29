"""The inner folds, on which an estimator chooses its hyperparameters and calibrates itself."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pvdask.exceptions import InputError
from pvdask.model_selection.splitters import draw_rows

N_FOLDS = 5
# Groups are cut short only where a sample would otherwise hold fewer than this many.
_SAMPLED_GROUPS = 20


@dataclass(frozen=True, eq=False)
class Folds:
    """Boolean arrays with the shape (folds, rows). With time, a fold leaves some rows out of both."""

    train: np.ndarray
    held: np.ndarray

    @classmethod
    def numbered(cls, numbers: np.ndarray) -> "Folds":
        """From each row's fold. A row with −1 is never held out."""
        held = numbers == np.arange(numbers.max() + 1)[:, None]
        return cls(~held, held)

    def __len__(self) -> int:
        return len(self.held)

    @property
    def judged(self) -> np.ndarray:
        """The rows that some fold holds out."""
        return np.asarray(self.held.any(axis=0))

    def take(self, rows: np.ndarray | slice) -> "Folds":
        return Folds(self.train[:, rows], self.held[:, rows])


def check_splittable(groups: np.ndarray | None, time: np.ndarray | None) -> None:
    if groups is not None and (groups == groups[0]).all():
        raise InputError(
            "There are too few groups: all training rows are in one, so none can be held out. "
            "Give rows of at least two groups, or no groups."
        )
    if time is not None and (time == time[0]).all():
        raise InputError(
            "All training rows have the same time, so there are no later rows to judge a model on. "
            "Give rows from at least two times, or no time."
        )


def draw_sample(
    n_rows: int, count: int, seed: int, groups: np.ndarray | None = None, labels: np.ndarray | None = None
) -> np.ndarray:
    """A boolean array that is true at about `count` rows: whole groups, with each class for every fold."""
    if groups is None or n_rows <= count:
        drawn = draw_rows(n_rows, count, seed)
    else:
        generator, groups = np.random.default_rng(seed), pd.factorize(groups)[0]
        n_groups, order = groups.max() + 1, generator.permutation(n_rows)
        within = np.empty(n_rows, int)
        within[order] = pd.Series(groups[order]).groupby(groups[order]).cumcount()
        offered = within < max(count // min(n_groups, _SAMPLED_GROUPS), 1)
        turns = generator.permutation(n_groups)[groups]
        drawn = offered & (np.cumsum(np.bincount(turns, offered)) <= count)[turns]
    if labels is not None and not drawn.all():
        units = np.arange(n_rows) if groups is None else groups
        for label in np.unique(labels):
            rows = np.flatnonzero(labels == label)
            present = np.unique(units[rows[drawn[rows]]])
            if len(present) < N_FOLDS:
                others = np.random.default_rng(seed).permutation(rows[~np.isin(units[rows], present)])
                firsts = np.sort(np.unique(units[others], return_index=True)[1])
                drawn[others[firsts[: N_FOLDS - len(present)]]] = True
    return drawn


def inner_folds(
    drawn: np.ndarray,
    seed: int,
    groups: np.ndarray | None = None,
    time: np.ndarray | None = None,
    labels: np.ndarray | None = None,
) -> Folds:
    """At most `N_FOLDS` folds, which hold out only rows at which the boolean array `drawn` is true.

    No fold trains on a group that it holds out. Without `time`, every drawn row is held out once, and each
    class in `labels` reaches as many folds as it can. With it, a fold trains on earlier rows only.
    """
    check_splittable(groups, time)
    units = np.arange(len(drawn)) if groups is None else pd.factorize(groups)[0]
    present, own = np.unique(units[drawn], return_inverse=True)
    turns = np.random.default_rng(seed).permutation(len(present))
    if time is None and labels is not None:
        turns = _stratified(turns, own, labels[drawn])
    numbers = np.full(units.max() + 1, -1)
    numbers[present] = turns % N_FOLDS
    if time is not None:
        return _forward(drawn, units, numbers[units], time)
    folds = Folds.numbered(numbers[units])
    return Folds(folds.train, folds.held & drawn)


def _stratified(turns: np.ndarray, units: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The units' random turns or, if those keep a class from a fold, turns that go class by class."""
    members = sorted((np.unique(units[labels == label]) for label in np.unique(labels)), key=len)
    if all(len(np.unique(turns[own] % N_FOLDS)) == min(len(own), N_FOLDS) for own in members):
        return turns
    rarest = np.empty(len(turns), int)
    for rank, own in reversed(list(enumerate(members))):
        rarest[own] = rank
    return np.argsort(np.lexsort((turns, rarest)))


def _forward(drawn: np.ndarray, units: np.ndarray, numbers: np.ndarray, time: np.ndarray) -> Folds:
    """The later half of the rows is cut into periods, and each is predicted from the rows before it."""
    times = np.sort(time[drawn])
    later = times[max(len(times) // 2, np.searchsorted(times, times[0], "right")) :]
    starts = np.unique(later[np.arange(N_FOLDS) * len(later) // N_FOLDS]) if len(later) else later
    periods, pairs = np.searchsorted(starts, time, "right") - 1, []
    for period in range(len(starts)):
        earlier, held = periods < period, drawn & (periods == period)
        # A group that is held out takes its past with it, so groups that span periods take turns.
        spanning = np.intersect1d(units[held], units[earlier])
        most = len(np.unique(units[earlier & drawn])) // N_FOLDS or 1
        order = np.argsort((numbers[np.unique(units, return_index=True)[1]][spanning] - period) % N_FOLDS)
        held &= ~np.isin(units, spanning[order[most:]])
        train = earlier & ~np.isin(units, units[held])
        if (train & drawn).any():
            pairs.append((train, held))
    if not pairs:
        raise InputError(
            "There are too few groups or times: no rows can be predicted from earlier rows of other groups. "
            "Give rows of more groups and times, or leave out one of the two."
        )
    return Folds(*map(np.array, zip(*pairs, strict=True)))
