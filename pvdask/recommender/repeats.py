"""Lists for users who come back to items: what is due again, mixed with what is new.

The candidates are a user's own items and the ranker's best new ones. Boosted trees give each its chance of
being had in the next period. They correct a prior, which is the user's own count with a half-life.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from pvdask.data.block import Block
from pvdask.io.serialization import saved_as
from pvdask.parallel import tasks
from pvdask.recommender.events import Events
from pvdask.recommender.habits import Habits, item_features_of, sum_habits
from pvdask.recommender.histories import Histories
from pvdask.recommender.list_scores import Judged
from pvdask.recommender.ranker import Lists, Ranker, ranks_within
from pvdask.trees.arrays import Trees
from pvdask.trees.library import lightgbm

USUAL = "usual"
_OWN_CANDIDATES, _NEW_CANDIDATES = 150, 30
# The prior's logits, of an item that was had once just now and of a new one.
_OWN_PRIOR, _NEW_PRIOR = -2.0, -5.0
_MOST_USERS, _MOST_PERIODS, _ENOUGH_EXAMPLES = 4096, 5, 200_000
_MOST_ROUNDS, _PATIENCE = 400, 30


@saved_as("items-repeats")
@dataclass(frozen=True, eq=False)
class Repeats:
    # The day from which ages count, or 0 without dates, and the days that a list looks ahead.
    today: float
    period: float
    # Items × features, and a last row for an item that nobody has had.
    item_features: np.ndarray
    # False if the data had one line for each pair. A pair's value then stands for its events.
    from_log: bool
    # Without them, the prior alone decides.
    trees: Trees | None = None

    @classmethod
    def of(cls, log: Events, period: float, trees: Trees | None = None) -> "Repeats":
        today = log.last_day()
        sums = log.table.submit("sum-habits", sum_habits, today, period, each=log.date_loaders)
        features = tasks.run("describe-items", item_features_of, tasks.submit_reduce(sums, sum))
        return cls(today, period, features, log.is_log, trees)

    def as_of(self, day: float) -> "Repeats":
        return replace(self, today=day) if 0 < self.today < day else self

    def lists(
        self,
        ranker: Ranker,
        log: Block,
        days: np.ndarray | None,
        barred: Block,
        count: int,
        allowed: np.ndarray | None = None,
    ) -> Lists:
        """`Ranker.lists`, where only the `barred` items are left out."""
        habits = self._habits(log, days)
        found = self._candidates(ranker, habits, barred, count, allowed)
        logits = self._logits(habits, found.rows, found.items, found.scores)
        # Of a user with no history the trees know nothing, so the ranker's order stays.
        fallback = ~habits.has_history[found.rows]
        order = np.lexsort((found.ranks, -np.where(fallback, 0, logits), found.rows))
        found = found._replace(scores=np.where(fallback, found.scores, expit(logits)), fallback=fallback)
        ranks = ranks_within(found.rows[order])
        return found.take(order)._replace(ranks=ranks).take(ranks <= count)

    def pair_scores(
        self, ranker: Ranker, log: Block, days: np.ndarray | None, rows: np.ndarray, items: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Like `Ranker.pair_scores`."""
        habits = self._habits(log, days)
        scores, fallback = ranker.pair_scores(habits.pairs, habits.days, rows, items)
        chances = expit(self._logits(habits, rows, items.clip(0), scores)) * (items >= 0)
        is_own = habits.pairs.entries_at(rows, items) >= 0
        return np.where(habits.has_history[rows], chances, scores), fallback & ~is_own

    def purchases(
        self, log: Block, days: np.ndarray | None, rows: np.ndarray, items: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """How often each pair's user had its item, and how many days ago. NaN is not known."""
        habits = self._habits(log, days)
        entries = habits.pairs.entries_at(rows, items)
        times, ago = np.append(habits.times, 0)[entries], np.full(len(rows), np.nan)
        if self.today and habits.days is not None:
            last = np.append(habits.days, 0)[entries]
            ago = np.where(last != 0, np.floor(self.today) - np.floor(last), np.nan).clip(0)
        return times if self.from_log else np.where(times > 0, np.nan, 0), ago

    def learnt(self, ranker: Ranker, users: Judged, seed: int) -> "Repeats":
        """With trees for what these users had next. The ranker must not have learnt that."""
        if not (n_users := users.known.n_rows):
            return self
        rows = np.arange(0, n_users, -(-n_users // _MOST_USERS))
        log = Histories(np.arange(n_users), users.known, users.days).take(rows)
        habits = self._habits(log.block, log.days)
        found = self._candidates(ranker, habits, Block.empty(len(rows), log.block.n_columns), 1, None)
        parts = [
            self._examples(habits, found.take(habits.has_history[found.rows]), users.relevant.take(rows))
        ]
        # A small log adds its earlier periods. The ranker has learnt those, so they have only own items.
        for cut in self.today - self.period * np.arange(1, _MOST_PERIODS if self.today else 1):
            if log.days is None or sum(len(part[0]) for part in parts) > _ENOUGH_EXAMPLES:
                break
            later, log = log.keep(log.days > cut).merged().block, log.keep(log.days <= cut)
            habits = Habits.of(log.block, log.days, cut, self.period)
            then = replace(self, today=cut, item_features=item_features_of(habits.item_sums))
            found = self._own(habits, habits.pairs.values > 0, _OWN_CANDIDATES)
            parts.append(Repeats._examples(then, habits, found.take(later.row_counts[found.rows] > 0), later))
        owners, X, priors, y = map(np.concatenate, zip(*parts, strict=True))
        return replace(self, trees=_boost(X, priors, y, owners % 5 == 4, seed))

    def _examples(self, habits: Habits, found: Lists, later: Block) -> tuple[np.ndarray, ...]:
        """The candidates' rows, features and priors, and whether they were had later."""
        X, priors = self._features(habits, found.rows, found.items, found.scores)
        return found.rows, X, priors, later.values_at(found.rows, found.items) > 0

    def _habits(self, log: Block, days: np.ndarray | None) -> Habits:
        return Habits.of(log, days, self.today, self.period)

    def _own_priors(self, habits: Habits) -> np.ndarray:
        """However old, an own item stays above any new one."""
        weights = habits.decayed[2] * (1 if self.from_log else habits.pairs.values)
        return _OWN_PRIOR + np.log(np.maximum(weights, 0) + np.exp(_NEW_PRIOR + 1 - _OWN_PRIOR))

    def _candidates(
        self, ranker: Ranker, habits: Habits, barred: Block, count: int, allowed: np.ndarray | None
    ) -> Lists:
        """The scores are the ranker's, which an own item lacks."""
        pairs = habits.pairs
        new = ranker.lists(pairs, habits.days, pairs.united(barred), max(count, _NEW_CANDIDATES), allowed)
        rows, items = pairs.entry_rows, pairs.indices
        usable = ranker.feedback.liked(pairs) & (barred.entries_at(rows, items) < 0)
        usable = usable if allowed is None else usable & allowed[items]
        return Lists.joined([self._own(habits, usable, max(count, _OWN_CANDIDATES)), new])

    def _own(self, habits: Habits, usable: np.ndarray, count: int) -> Lists:
        own, rows = np.flatnonzero(usable), habits.pairs.entry_rows
        own = own[np.lexsort((-self._own_priors(habits)[own], rows[own]))]
        ranks, nothing = ranks_within(rows[own]), np.zeros(len(own))
        return Lists(rows[own], habits.pairs.indices[own], ranks, nothing, nothing > 0).take(ranks <= count)

    def _logits(self, habits: Habits, rows: np.ndarray, items: np.ndarray, scores: np.ndarray) -> np.ndarray:
        X, priors = self._features(habits, rows, items, scores)
        return priors + self.trees.sums(X)[:, 0] if self.trees else priors

    def _features(
        self, habits: Habits, rows: np.ndarray, items: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of pairs with these scores from the ranker, and their priors as logits."""
        pairs, due = habits.pairs, habits.youngest / np.maximum(habits.gaps, 1e-3)
        entries, owners = pairs.entries_at(rows, items), pairs.entry_rows
        counts = [np.append(column, 0)[entries] for column in (*habits.decayed, habits.times)]
        ages = [
            np.append(column, np.nan)[entries]
            for column in (habits.youngest, habits.oldest, habits.gaps, due)
        ]

        events, lately, long_run, n_pairs = (
            np.bincount(owners, terms, pairs.n_rows)[rows]
            for terms in (habits.times, habits.decayed[1], habits.decayed[3], None)
        )
        absence = np.full(pairs.n_rows, np.nan)
        np.fmin.at(absence, owners, habits.youngest)
        by_user = lately, long_run, absence[rows], 1 - n_pairs / np.maximum(events, 1)
        shares = counts[1] / (lately + 1), counts[3] / (long_run + 1)

        by_item = self.item_features[np.minimum(items, len(self.item_features) - 1)].T
        columns = np.where(entries < 0, scores, np.nan), *counts, *ages, *by_user, *shares, *by_item
        own = np.append(self._own_priors(habits), 0)[entries]
        return np.array(columns, np.float32).T, np.where(entries < 0, _NEW_PRIOR + np.tanh(scores), own)


def _boost(X: np.ndarray, priors: np.ndarray, y: np.ndarray, is_held: np.ndarray, seed: int) -> Trees | None:
    """Held-out users give the number of rounds."""
    if not (y[is_held].any() and y[~is_held].any()):
        return None
    library = lightgbm()
    parameters = {
        "objective": "binary",
        "learning_rate": 0.06,
        "num_leaves": 31,
        "min_data_in_leaf": int(np.clip(len(y) // 200, 20, 200)),
        "lambda_l2": 5,
        "feature_fraction": 0.6,
        "max_bin": 63,
        # A higher score from the ranker must never lower a new item.
        "monotone_constraints": [1] + [0] * (X.shape[1] - 1),
        "seed": seed % 2**31,
        "num_threads": 1,
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
    }
    learnt, held = (
        library.Dataset(X[rows], y[rows], init_score=priors[rows]) for rows in (~is_held, is_held)
    )
    stopping = library.early_stopping(_PATIENCE, verbose=False)
    model = library.train(parameters, learnt, _MOST_ROUNDS, [held], callbacks=[stopping])
    return Trees.of_lightgbm(model.model_to_string(), model.best_iteration)
