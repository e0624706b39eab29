"""Choosing the ranker's hyperparameters on validation events, by coordinate descent on a grid."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pvdask.data.table import Table
from pvdask.parallel import tasks
from pvdask.recommender.events import Events, Feedback
from pvdask.recommender.item_weights import ItemSums, solved
from pvdask.recommender.list_scores import LIST_METRICS, Judged, judged_users
from pvdask.recommender.ranker import Ranker, RankerParams

# Each ridge needs an inverse, whose cost is the cube of the head, so they are compared on a small one.
_SEARCHED_HEAD = 1024
# Longer lists than anyone reads make the comparison less noisy.
_SEARCHED_LENGTH = 25
_GRID = {
    "alpha": (5, 15, 45, 135, 400, 1200, 3600),
    "dropout": (0.3, 1, 3),
    "rank": (8, 16, 32, 64, 128),
    "projection": (0, 0.1, 0.3, 1),
    "to_tail": (0.003, 0.03, 0.1, 0.3, 1),
    "to_head": (0.003, 0.03, 0.1, 0.3, 1),
    "recency": (0, 1, 3, 9, 27),
    "half_life": (1, 3, 10, 30),
    "trend": (0, 0.25, 0.5, 1, 2),
    "intensity": (0, 0.2, 0.4, 0.8),
    "popularity": (-0.45, -0.3, -0.15, 0, 0.15, 0.3),
}


def tune_ranker(tuning: Events, validation: Table, feedback: Feedback, most_head: int, metric: str) -> Ranker:
    """Fitted on `tuning`, which lacks the validation events."""
    sums = ItemSums.of(tuning, feedback, most_head)
    users = tasks.submit_reduce(judged_users(tuning, validation, feedback), Judged.joined)
    place = LIST_METRICS.index(metric)

    small = tasks.broadcast(replace(sums.ranker.baseline(), head=sums.ranker.head[:_SEARCHED_HEAD]))
    params = _descend(
        RankerParams(),
        ["rank", "alpha", "projection", "dropout"],
        _score_ridge,
        small,
        sums.gram,
        users,
        place,
    )
    ranker = sums.solve(params)
    names = ["to_tail", "to_head"] if len(sums.ranker.neighbours.values) else []
    names += ["intensity", "popularity"]
    if tuning.dates is not None:
        names += ["recency", "half_life", "trend", "recency"]
    params = _descend(params, names, _score, ranker, users, place)
    return tasks.gather([ranker])[0].tuned(params)


def _descend(
    params: RankerParams, names: Sequence[str], score: Callable[..., float], *shared: object
) -> RankerParams:
    known: dict[RankerParams, float] = {}
    for name in names:
        # On a tie, the parameter keeps its current value.
        candidates = [params, *(replace(params, **{name: float(value)}) for value in _GRID[name])]
        new = [params for params in dict.fromkeys(candidates) if params not in known]
        known |= zip(
            new, tasks.run_each("score-ranker", score, ((params, *shared) for params in new)), strict=True
        )
        params = max(candidates, key=known.__getitem__)
    return params


def _score_ridge(params: RankerParams, ranker: Ranker, gram: np.ndarray, users: Judged, metric: int) -> float:
    return _score(params, solved(ranker, gram, params), users, metric)


def _score(params: RankerParams, ranker: Ranker, users: Judged, metric: int) -> float:
    lists = ranker.tuned(params).lists(users.known, users.days, users.known, _SEARCHED_LENGTH)
    return float(users.scores(lists, _SEARCHED_LENGTH)[metric].sum())
