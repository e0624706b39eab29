"""Recommendations from Python: `Recommender`."""

import os
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from pvdask.base import all_or_nothing, parameters, save_model
from pvdask.data.block import Block
from pvdask.exceptions import InputError, name_some, warn
from pvdask.io.location import Location
from pvdask.io.polars import as_pandas
from pvdask.io.serialization import saved_as
from pvdask.io.store.options import ROLES, ReadOptions
from pvdask.io.store.store import Store
from pvdask.model_selection.metrics import RMSE
from pvdask.recommender import frames, queries
from pvdask.recommender.attributes import Attributes, stored_attributes
from pvdask.recommender.catalogue import Catalogue
from pvdask.recommender.events import Events
from pvdask.recommender.fitting import REPEATS, Options
from pvdask.recommender.held_users import HeldUsers
from pvdask.recommender.histories import Histories
from pvdask.recommender.items_model import ItemsModel
from pvdask.recommender.known_users import KnownUsers
from pvdask.recommender.list_scores import LIST_METRICS, NDCG
from pvdask.recommender.model import FittedItems
from pvdask.recommender.predictor import UNKNOWN
from pvdask.recommender.splits import EventSplitter
from pvdask.recommender.training import as_learnt, described_by, train, with_attributes
from pvdask.validation import check_choice, check_number

_Read = tuple[Events, Histories, dict[str, str], dict[str, Any], dict[str, Attributes]]


@saved_as("recommender")
@parameters(kw_only=True)
class Recommender(BaseEstimator):
    """Lists and predicted ratings, from ratings or from events such as plays and purchases.

    It fits what `pvdask fit --target all` does, on the active Dask client if there is one. It also keeps
    every user's history, so share a saved one only where you may share the data.

    Parameters
    ----------
    user, item, rating, time : column names, default=None
        By default columns are found by their usual names, or else the first two are the user and the item.
        Only a frame whose columns are numbered has its rating found by position, in the third.
    feedback : {"auto", "explicit", "implicit"}, default="auto"
        Whether values are ratings or counts. "auto" is implicit if there are no values, if they are all
        equal, or if their column has a name such as "plays" or "weight".
    repeats : {"auto", "yes", "no"}, default="auto"
        Whether a list may hold what its user has had. "auto" is yes if users come back to items.
    holdout : {"auto", "latest", "random"}, default="auto"
        The events on which lists are tuned and scored. "auto" is each user's latest if there are times. With
        repeats, the latest are those of the last period, and "random" leaves the times out.
    metric : {"ndcg", "recall"}, default="ndcg"
        What the lists are tuned for.
    effort : float, default=1.0
        Scales the models' sizes and the time of a fit.
    random_state : int, default=0

    Attributes
    ----------
    scores_ : dict
        From "ranker" and "popular" to their held-out nDCG@10, recall and coverage. With ratings,
        ``scores_["ranker"]["rmse"]`` is that of the predictions. With repeats, "usual" has the scores of
        each user's own items.
    repeats_ : bool
        Whether lists may hold what the user has had.
    users_, items_ : ndarray of str
        The ids seen in training.
    columns_ : dict
        From "user", "item", "rating" and "time" to the name of the column that was taken for it, if any.
    """

    user: Any = None
    item: Any = None
    rating: Any = None
    time: Any = None
    feedback: str = "auto"
    repeats: str = "auto"
    holdout: str = "auto"
    metric: str = NDCG
    effort: float = 1.0
    random_state: int = 0

    @all_or_nothing
    def fit(
        self,
        events: Any,
        titles: Mapping[Any, str] | pd.Series | None = None,
        items: Any = None,
        users: Any = None,
    ) -> "Recommender":
        """Learn from a data frame with a line for each event, or from the path of a store of ratings.

        Parameters
        ----------
        events : data frame or path
            Further columns that describe the item or the user are taken as attributes.
        titles : mapping from items to names, default=None
            By default they are the store's, or an attribute such as "title" or "name".
        items, users : data frames, default=None
            Attributes, with the id first. They serve items and users that have no events.
        """
        self._check_parameters()
        if isinstance(events, str | os.PathLike):
            data, log, found, reading, described = _from_store(Store.open(Location.of(events)), self.feedback)
        else:
            data, log, found, reading, described = self._from_frame(events)
        if self.holdout == "latest" and data.dates is None:
            raise InputError("holdout='latest' needs times, and the events have none. Give time= a column.")
        names = data.table.columns.names or ()
        for side, given, ids in (("item", items, names), ("user", users, log.users)):
            if given is not None:
                table = Attributes.of(given, side, reading.get(f"{side}_column"))
                described[side] = described_by(table, described.get(side), ids, f"{side}s")
        options = Options(
            effort=self.effort, seed=int(self.random_state or 0), metric=self.metric, repeats=self.repeats
        )
        data, returns = as_learnt(data.persist(), self.repeats, self.holdout != "random")
        splitter = EventSplitter.of(
            data, len(log.block.values), data.dates is not None and self.holdout != "random"
        )
        trained = train(data, splitter, tuple(map(found.get, names)), options, returns)

        assert trained.lists is not None
        self.scores_ = {
            name: {metric: result["score"] for metric, result in trained.lists.described(name).items()}
            for name in trained.lists.names
        }
        if trained.model.predictor:
            held_out = trained.holdout.sample.held_out()
            error = held_out.scorer.score(RMSE, held_out.outputs[held_out.chosen])
            self.scores_[trained.model.ranked_by][RMSE.name] = float(error)
        model = with_attributes(replace(trained.model, reading=reading), data, described, options.seed)
        log = log if model.reads_logs else log.merged()
        self.users_, self.items_ = log.users.astype(str), np.array(names, str)
        self.histories_: Block = log.block
        self.days_ = log.days
        self.user_attributes_ = described["user"].as_texts() if model.user_ridge else None
        self._adopt(model if titles is None else _with_titles(model, titles))
        return self

    def with_items(self, items: Any) -> "Recommender":
        """Get a copy that can also list these items, with no refit.

        Parameters
        ----------
        items : data frame
            Attributes as in `fit`. An item that users have had only takes its title from them.
        """
        model, twin = queries.with_items(self._fitted, items), copy(self)
        twin._adopt(model)  # noqa: SLF001
        return twin

    def _adopt(self, model: FittedItems) -> None:
        self.model_, self.histories_ = model, replace(self.histories_, n_columns=len(model.items))
        users = HeldUsers(self.users_, self.histories_, self.days_, vars(self).get("user_attributes_"))
        self.lists_ = users.all_lists(model)
        self.__dict__.pop("_held", None)

    def recommend(
        self,
        history: Any = None,
        top: int = 10,
        user: Any = None,
        items: Any = None,
        exclude: Any = None,
        users: Any = None,
    ) -> pd.DataFrame:
        """The items that a user is likeliest to choose and to like: unseen ones or, with repeats, any.

        An item is its id or its title. Unknown items are ignored, with a warning.

        Parameters
        ----------
        history : dict, list or data frame, default=None
            One user's ratings by item, or the items that they liked. Or lines of events, as in `fit`, of
            one user or several. Or a table of users × items.
        top : int, default=10
        user : id or list of ids, default=None
            Users known from `fit`. Any `history` adds to what is known of them.
        items : list of items, default=None
            List only these.
        exclude : list of items, dict or data frame, default=None
            Never list these. By user, it is a dict from users to items, or lines of a user and an item.
        users : data frame, default=None
            Attributes, with the id first, for users who have no history. Given alone, it names the users.

        Returns
        -------
        data frame
            As recommendations.parquet. `row` is the user and `target` the item. `score` gives the order,
            `prediction` is the predicted rating, and `because` gives the reason. Where nothing is known of
            a user, the list is the most popular and `fallback` is true.
        """
        model, is_plain = (
            self._fitted,
            history is None and items is None and exclude is None and users is None,
        )
        queries.check_top(top)
        if is_plain and user is not None and (found := self._held.ready(model, user, top)) is not None:
            return found
        return queries.recommend(model, self._known, history, top, user, items, exclude, users)

    def similar_items(
        self, item: Any, top: int = 10, *, items: Any = None, exclude: Any = None
    ) -> pd.DataFrame:
        """What liking this item says most for, as `rank`, `target`, `title` and `score`.

        Given a list of items, the columns `item` and `item_title` come first. `items` and `exclude` are as
        in `recommend`.
        """
        return queries.similar_to(self._fitted, item, top, items, exclude)

    def predict(self, history: Any = None, items: Any = None, user: Any = None) -> np.ndarray:
        """Predicted ratings or, of implicit feedback, the scores that order lists.

        Given only a data frame with a user, an item and perhaps a time on each line, one number a line.
        Otherwise users × items, from `history` and `user` as in `recommend`, by default of all items.
        """
        model = self._fitted
        history = as_pandas(history)
        columns = queries.event_columns(model, history) if items is None and user is None else {}
        if "user" not in columns:
            return queries.predictions_for(
                model, queries.users_asked(model, self._known, history, user), items
            )
        (users, rows), (names, places) = (
            pd.factorize(history[columns[role]])[::-1] for role in ("user", "item")
        )
        found = np.append(model.catalogue.places(names), UNKNOWN)
        if (found[:-1] == UNKNOWN).any():
            warn(f"The model does not know the items {name_some(names[found[:-1] == UNKNOWN])}.")
        known = queries.users_asked(model, self._known, None, users)
        events, days = model.events_of(known), frames.days_in(history, columns)
        return model.predict_pairs(events, rows, found[places], days).predictions

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder for `pvdask.load_model`. One that holds other files needs `overwrite`."""
        check_is_fitted(self)
        save_model(self, path, overwrite)

    @property
    def columns_(self) -> dict[str, str]:
        return frames.named_columns(self._fitted)

    @property
    def repeats_(self) -> bool:
        return self._fitted.repeats is not None

    @property
    def _fitted(self) -> FittedItems:
        if "model_" not in vars(self):
            check_is_fitted(self)
        return self.model_

    @property
    def _known(self) -> KnownUsers:
        return self._held.known

    @cached_property
    def _held(self) -> HeldUsers:
        state = vars(self)
        return HeldUsers(
            self.users_, self.histories_, self.days_, state.get("user_attributes_"), state.get("lists_")
        )

    def _from_frame(self, frame: Any) -> _Read:
        if not isinstance(frame := as_pandas(frame), pd.DataFrame):
            raise InputError(
                f"events is a {type(frame).__name__}. Give a data frame with a user and an item on each "
                "line, or the path of a store of ratings."
            )
        named = {role: getattr(self, role) for role in ROLES if getattr(self, role) is not None}
        log, items, columns, is_implicit = frames.training_histories(frame, named, self.feedback)
        reading = ReadOptions().to_dict() | {f"{role}_column": str(name) for role, name in columns.items()}
        reading["feedback"] = "implicit" if is_implicit else "auto"
        return (
            log.events(items, is_implicit, is_implicit),
            log,
            {},
            reading,
            frames.attributes_in(frame, columns),
        )

    def _check_parameters(self) -> None:
        check_choice("feedback", self.feedback, ("auto", "explicit", "implicit"))
        check_choice("repeats", self.repeats, REPEATS)
        check_choice("holdout", self.holdout, ("auto", "latest", "random"))
        check_choice("metric", self.metric, LIST_METRICS)
        check_number("effort", self.effort or 0, 0, strict=True)
        check_number("random_state", self.random_state, 0, whole=True)


def unwrapped(model: Any) -> Any:
    """The `FittedItems` behind an `ItemsModel` or a `Recommender`. Any other model is returned as it is."""
    return model._fitted if isinstance(model, ItemsModel | Recommender) else model  # noqa: SLF001


def held_users(saved: Any, model: FittedItems) -> KnownUsers | None:
    """Those of a `Recommender`, whose model this is, perhaps with more items. Any other holds none."""
    return replace(saved._known, n_items=len(model.items)) if isinstance(saved, Recommender) else None  # noqa: SLF001


def _with_titles(model: FittedItems, titles: Mapping[Any, str] | pd.Series) -> FittedItems:
    pairs = [(item, str(title)) for item, title in titles.items() if not pd.isna(title)]
    places = Catalogue(model.items, ()).places(item for item, _ in pairs).tolist()
    named = dict(zip(places, (title for _, title in pairs), strict=True))
    return replace(model, titles=tuple(named.get(place, title) for place, title in enumerate(model.titles)))


def _from_store(store: Store, feedback: str) -> _Read:
    if not store.columns.ratings:
        raise InputError(f"{store.location} holds a table. Ingest its source with --format ratings.")
    events = Events.of_store(store).as_feedback(feedback)
    days = None if events.dates is None else events.dates.collect().values.astype(float)
    log = Histories(store.row_ids(), events.table.collect(), days)
    return events, log, store.titles, store.options.to_dict(), stored_attributes(store)
