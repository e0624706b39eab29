"""A saved model of every item, scored on other users' ratings or events."""

from dataclasses import replace
from typing import Any

import numpy as np

from pvdask.data.table import Table
from pvdask.exceptions import InputError
from pvdask.io.store.store import Store
from pvdask.model_selection.metrics import Scorer
from pvdask.parallel import progress
from pvdask.recommender.events import Events
from pvdask.recommender.list_scores import ListScores
from pvdask.recommender.model import FittedItems
from pvdask.recommender.ranker import RANKER
from pvdask.recommender.scoring import RatedPairs, count_entries
from pvdask.recommender.splits import LATEST_PERIOD, EventSplitter, as_splittable

# By metric: "score", and its interval's "low" and "high".
Scores = dict[str, dict[str, float]]


def score_holdout(model: FittedItems, store: Store, by_time: bool) -> dict[str, Any]:
    """Hide some of each user's ratings and predict them from the rest, so that none predicts itself."""
    events = Events.of_store(store)
    if by_time and events.dates is None:
        raise InputError("--time needs dates or times, and these ratings have none. Drop it, or add them.")
    events = as_splittable(events) if model.reads_logs and events.is_log else events.merged()
    splitter = EventSplitter.of(events, store.n_entries, by_time)
    held, rest = splitter.holdout(events, 0)
    hidden = (
        "The latest tenth of the events"
        if splitter.kind == LATEST_PERIOD
        else "A tenth of each user's ratings"
    )
    progress.note(told := f"{hidden} are hidden, and predicted from the others.")
    scores = score_items(model.as_of(rest.last_day() if model.repeats else 0), rest, held)
    return {"rows": count_entries(held), "scores": scores, "hidden": told, "in_fit": {}}


def score_items(model: FittedItems, given: Events, held: Table) -> Scores:
    """The two tables must have the same blocks of rows."""
    asked, names = RatedPairs.collect(held), held.columns.names or ()
    items, known, scores = model.catalogue.places(names)[asked.items], model.aligned(given), {}
    if not (items >= 0).any():
        raise InputError(
            "There is no rating of the model's items to score. "
            f"Give users with several ratings, of items such as {model.items[0]!r}."
        )
    if model.predictor and not given.is_implicit:
        predictions = model.predict_pairs(known, asked.rows, items).predictions
        scores = _every_metric(Scorer.unweighted(asked.ratings[:, None]), predictions[:, None])
    if model.ranker:
        hidden = model.aligned(replace(given, table=held, is_log=False)).table
        lists = ListScores.of({RANKER: model.lister}, known, hidden, model.ranker.feedback, 10)
        scores |= lists.described(RANKER)
    return scores


def _every_metric(scorer: Scorer, outputs: np.ndarray) -> Scores:
    return {metric.name: scorer.with_interval(metric, outputs) for metric in scorer.metrics}
