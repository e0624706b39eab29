"""What a fit of every item tells of itself: its part of metrics.json."""

from dataclasses import asdict
from typing import Any

import numpy as np

from pvdask.data.block import Block
from pvdask.data.log import merged
from pvdask.data.table import Table
from pvdask.model_selection.metrics import RMSE
from pvdask.recommender.events import Dates, Events, Feedback, days_of
from pvdask.recommender.histories import Histories
from pvdask.recommender.listing import Request, listed
from pvdask.recommender.model import FittedItems
from pvdask.recommender.predictor import BLEND, FACTORS, KARMA, Predictor
from pvdask.recommender.ranker import POPULAR
from pvdask.recommender.scoring import Predicted
from pvdask.recommender.splits import LATEST_PERIOD
from pvdask.recommender.training import Trained

_EXAMPLES, _SHOWN, _POPULAR = 4, 6, 40


def summary_of(
    trained: Trained,
    final: FittedItems,
    scored: Predicted,
    events: Events,
    metric: str,
    holdout: str,
    show_rows: bool,
) -> dict[str, Any]:
    """The ratings' scores with `lists` among them or, of implicit feedback, the lists' scores twice."""
    model, lists = trained.model, _lists(trained, events, metric, holdout)
    if lists:
        users = _real_users(final.aligned(events), trained.feedback) if show_rows else _made_up_users(final)
        lists |= _attributes(final) | {
            "examples": _examples(final, users, trained.feedback),
            "shows_users": show_rows,
        }
    if model.predictor is None:
        unrated: dict[str, Any] = {
            "title": None,
            "task": "ranking",
            "columns": [],
            "by_observed": [],
            "lists": lists,
        }
        return {key: lists[key] for key in ("measure", "chosen_by", "held_out", "chosen", "models")} | unrated
    summary = scored.held_out().summary(RMSE, RMSE, model.interval)
    for name, parameters in _parameters(model.predictor).items():
        summary["models"][name]["parameters"] = parameters
        if name in trained.seconds:
            summary["models"][name]["seconds"] = trained.seconds[name]
    return (
        summary
        | ({"lists": lists} if lists else {})
        | ({"validation": {"latest": True}} if holdout == "latest" else {})
    )


def _parameters(predictor: Predictor) -> dict[str, dict[str, Any]]:
    setting = predictor.ridges.setting
    karma = {"degree": setting.degree, "alpha": setting.alpha, "centres": predictor.pool.users.n_rows}
    others = {FACTORS: predictor.factors.parameters, BLEND: predictor.weights} if predictor.factors else {}
    return {KARMA: karma, **others}  # type: ignore[dict-item]


def _lists(trained: Trained, events: Events, metric: str, holdout: str) -> dict[str, Any]:
    model, scores, feedback = trained.model, trained.lists, trained.feedback
    if scores is None:
        return {}
    described = {name: scores.described(name) for name in scores.names}
    models = {
        name: by_metric[metric] | {"scores": by_metric, "parameters": {}}
        for name, by_metric in described.items()
    }
    if model.ranker:
        parameters = asdict(model.ranker.params) | {"head": len(model.ranker.head)}
        models[model.ranked_by] |= {"parameters": parameters, "seconds": trained.seconds[model.ranked_by]}
    return {
        "measure": metric,
        "chosen_by": metric,
        "chosen": model.ranked_by,
        "top": scores.count,
        "held_out": scores.n_users,
        "holdout": holdout,
        "repeats": model.repeats is not None,
        "scores_repeats": events.is_log,
        "returns": trained.returns,
        "period_days": model.repeats.period if model.repeats and holdout == LATEST_PERIOD else None,
        "liked_from": None if feedback.is_implicit else feedback.liked_from,
        "models": models,
        "beats_popular": scores.clearly_worse(metric, POPULAR, model.ranked_by),
    }


def _attributes(model: FittedItems) -> dict[str, Any]:
    ridges = {"item_attributes": model.item_ridge, "user_attributes": model.user_ridge}
    shares = {name: fitted.ridge.shares if fitted else {} for name, fitted in ridges.items()}
    return shares | {"new_items": len(model.ranker.new.items) if model.ranker else 0}


def _real_users(events: Events, feedback: Feedback) -> Histories:
    """A few of the first block, from the quiet to the active."""
    first = Table(events.table.parts[:1], events.table.columns)
    return first.map("pick-users", _some_users, events.date_loaders[0], feedback)[0]


def _made_up_users(model: FittedItems) -> Histories:
    """A report may be shared, so each of these has one popular item and is nobody."""
    popular = np.argsort(-model.counts, kind="stable")[: min(np.count_nonzero(model.counts), _POPULAR)]
    items = popular[:: -(-len(popular) // _EXAMPLES)]
    rows, values = np.arange(len(items)), np.full(len(items), model.liked_value)
    return Histories.of_entries(rows, len(model.items), rows, items, values, None)


def _examples(model: FittedItems, users: Histories, feedback: Feedback) -> list[dict[str, Any]]:
    """Each user's favourites and list."""
    if not len(users.users):
        return []
    names = [title or item for item, title in zip(model.items, model.titles, strict=True)]
    lists, block = listed(model, users, Request(_SHOWN)), users.block
    told, examples, block = model.line_format.because(lists).to_pylist(), [], merged(block)
    for row in range(block.n_rows):
        history = block.rows(row, row + 1)
        # Ties go to the rarer item, which says more about the user.
        best = np.lexsort((model.counts[history.indices], -history.values))
        best = best[feedback.liked(history)[best]][:_SHOWN]
        favourites = [{"name": names[history.indices[n]], "value": float(history.values[n])} for n in best]
        lines = [
            {
                "name": names[lists.items[line]],
                "because": [names[reason] for reason in lists.reasons[line] if reason >= 0],
                "repeat": told[line] if lists.times[line] else None,
            }
            for line in np.flatnonzero(lists.rows == row)
        ]
        examples.append({"events": len(history.values), "favourites": favourites, "list": lines})
    return examples


def _some_users(block: Block, dates: Dates, feedback: Feedback) -> Histories:
    likes = block.keep(feedback.liked(block)).row_counts
    order = np.argsort(likes, kind="stable")
    order = order[likes[order] >= max(min(_SHOWN // 2, likes.max()), 1)]
    rows = np.array(list(dict.fromkeys(order[: len(order) * 3 // 4 + 1][:: len(order) // 5 + 1])), int)[
        :_EXAMPLES
    ]
    history = block.take(rows)
    return Histories(rows, history, days_of(history, dates and (lambda: dates().take(rows))))
