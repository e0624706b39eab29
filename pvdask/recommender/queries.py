"""What Python callers ask of a model of every item: their histories read, and their answers as arrays."""

from collections.abc import Iterator, Mapping, Sequence, ValuesView
from collections.abc import Set as AbstractSet
from dataclasses import replace
from itertools import compress
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pvdask.data.log import as_log
from pvdask.data.names import label_text
from pvdask.data.schema import name_columns
from pvdask.data.table import FEW_ROWS
from pvdask.exceptions import InputError, name_some, warn
from pvdask.io.inputs import as_table
from pvdask.io.location import Location
from pvdask.io.polars import as_pandas
from pvdask.io.predictions import RECOMMENDATION_SCHEMA
from pvdask.io.readers.roles import column_of
from pvdask.recommender import frames
from pvdask.recommender.attributes import Attributes, joined
from pvdask.recommender.catalogue import Catalogue
from pvdask.recommender.events import Events
from pvdask.recommender.histories import Histories, id_loaders
from pvdask.recommender.known_users import KnownUsers
from pvdask.recommender.listing import Request, listed, recommendations
from pvdask.recommender.model import FittedItems
from pvdask.recommender.predictor import UNKNOWN
from pvdask.recommender.ranking import prediction_matrix
from pvdask.recommender.similar import ranker_for_similarity, similar_lines


def event_columns(model: FittedItems, X: Any) -> dict[str, Any]:
    """By role, if X is a data frame with a line for each event."""
    if not isinstance(X, pd.DataFrame):
        return {}
    columns = frames.find_columns(X, frames.named_columns(model))
    # In a table of users × items, the number of a column is an item.
    is_wide = "item" in columns and model.catalogue.places([columns["item"]])[0] != UNKNOWN and X.shape[1] > 4
    return columns if "item" in columns and not is_wide else {}


def _is_one_history(model: FittedItems, X: Any) -> bool:
    if isinstance(X, str):  # It may be the path of a store.
        return model.catalogue.places([X])[0] != UNKNOWN or not Location.of(X).exists()
    if isinstance(
        X, Sequence | AbstractSet | ValuesView | pd.Index | np.ndarray | pd.api.extensions.ExtensionArray
    ):
        return all(map(np.isscalar, X))
    # An xarray Dataset is a mapping too.
    return isinstance(X, Mapping | pd.Series | Real) and not hasattr(X, "data_vars")


def users_in(model: FittedItems, X: Any) -> Histories | Events:
    if columns := event_columns(model, X := as_pandas(X)):
        return frames.histories_in(model, X, columns)
    X = list(X) if isinstance(X, Iterator) else X
    if isinstance(X, list | tuple) and all(isinstance(entry, tuple) and len(entry) == 2 for entry in X):
        X = dict(X)
    if _is_one_history(model, X):
        return frames.history_of(model, X)
    table = name_columns(as_table(X), model.targets, model.items)
    names = table.columns.names or ()
    unknown = model.catalogue.places(names) == UNKNOWN
    if unknown.all():
        raise InputError(
            f"X has the columns {name_some(names)}, and none is an item such as {model.items[0]!r}. "
            "Give a column for each item, or lines with the columns user, item and rating."
        )
    frames.warn_of_unknown(names[place] for place in np.flatnonzero(unknown))
    labels = np.array([*map(str, X.index if isinstance(X, pd.DataFrame) else range(table.n_rows))], object)
    table = model.catalogue.aligned(table)
    table = table.then(as_log) if model.reads_logs else table
    return Events(table.persist(), id_loaders(table, labels))


def users_asked(
    model: FittedItems, known: KnownUsers | None, history: Any, user: Any, described: Attributes | None = None
) -> Histories | Events:
    """From the arguments of `Recommender.recommend`. Users who are `described` need no events."""
    if user is None and (history is not None or described is None):
        return users_in(model, [] if history is None else history)
    ids = np.array(
        [*map(label_text, described.frame.index if user is None and described else frames.some_items(user))],
        object,
    )
    if known is None and described is None:
        raise InputError(
            "This model holds no users' events. Give their history, or load the run or the registry."
        )
    found = known.histories(ids) if known else Histories.empty(ids, len(model.items))
    if history is not None:
        more = users_in(model, history)
        is_one = isinstance(more, Histories) and len(more.users) == len(ids) == 1
        if not isinstance(more, Histories) or not (
            is_one or (Catalogue(tuple(ids), ()).places(more.users) >= 0).all()
        ):
            raise InputError(
                "With both history and user, the history must be one user's, or lines of those users."
            )
        rows = np.zeros(1, int) if is_one else Catalogue(tuple(more.users), ()).places(ids)
        found = found.followed_by(more.spread(rows, ids), model.today)
    warn_of_strangers(ids[found.block.row_counts == 0], known, described)
    return found


def warn_of_strangers(ids: np.ndarray, known: KnownUsers | None, described: Attributes | None) -> None:
    """Of these users, those who are not on record and have no attributes."""
    if known and len(ids):
        ids = ids[known.ids.places(ids) == UNKNOWN]
    for attributes in filter(None, [described, known.attributes if known else None]):
        ids = ids[attributes.rows_of(ids) == UNKNOWN]
    if len(ids):
        warn(f"The model does not know the users {name_some(ids)}.")


def last_day(model: FittedItems, users: Histories | Events, known: float = 0.0) -> float:
    """Of the model's events, these, and any that are `known`. It matters only to repeats."""
    return users.last_day(max(model.repeats.today, known)) if model.repeats else 0.0


def predictions_for(model: FittedItems, users: Histories | Events, items: Any) -> np.ndarray:
    places = model.catalogue.places(model.targets if items is None else frames.some_items(items))
    places = np.where(places < len(model.counts), places, UNKNOWN)
    events, model = model.events_of(users), model.as_of(last_day(model, users))
    rows, by_pair = (
        np.arange(events.table.n_rows),
        np.flatnonzero((places == UNKNOWN) | (not model.predictor)),
    )
    predictions = np.empty((len(rows), len(places)))
    if model.predictor:
        predictions = prediction_matrix(model.predictor, events.table, places)
    if len(by_pair):
        found = model.predict_pairs(events, rows.repeat(len(by_pair)), np.tile(places[by_pair], len(rows)))
        predictions[:, by_pair] = found.predictions.reshape(len(rows), -1)
    return predictions


def request_of(
    model: FittedItems, top: int, items: Any, exclude: Any, users: Attributes | None = None
) -> Request:
    """`exclude` may also be by user: lines of a user and an item, or a mapping from users to items."""
    check_top(top)
    excluded = None
    if isinstance(exclude, Mapping):
        pairs = [(user, item) for user, own in exclude.items() for item in frames.some_items(own)]
        exclude = pd.DataFrame(pairs, columns=["user", "item"], dtype=object)
    if isinstance(exclude := as_pandas(exclude), pd.DataFrame):
        exclude, excluded = _exclusions(model, exclude)
    if isinstance(items := as_pandas(items), pd.DataFrame):
        items = items_in(items, model.column("item"))
    allowed = None if items is None and exclude is None else np.full(len(model.items), items is None)
    for given, is_allowed in ((items, True), (exclude, False)):
        if given is not None and allowed is not None:
            allowed[(places := _places(model, given))[places != UNKNOWN]] = is_allowed
    return Request(top, allowed, excluded, users)


def items_in(lines: pd.DataFrame, column: str | None) -> pd.Series:
    return lines.iloc[:, column_of("item", [*map(str, lines.columns)], column) or 0].dropna()


def _places(model: FittedItems, items: Any) -> np.ndarray:
    places = model.catalogue.places(names := frames.some_items(items))
    frames.warn_of_unknown(names[column] for column in np.flatnonzero(places == UNKNOWN))
    return places


def _exclusions(model: FittedItems, lines: pd.DataFrame) -> tuple[Any, KnownUsers | None]:
    """The items of the lines that have no user, and the others by user."""
    names = [*map(str, lines.columns)]
    user, item = (column_of(role, names, model.column(role)) for role in ("user", "item"))
    if len(names) == 2 and item is None:
        user, item = (1, 0) if user == 1 else (0, 1)
    if len(names) > 1 and (user is None or item is None):
        raise InputError(
            f"The lines to exclude have the columns {name_some(names)}. To exclude by user, call two of them "
            "'user' and 'item'. To exclude for all, give the items alone."
        )
    items = (lines := lines[lines.iloc[:, item or 0].notna()]).iloc[:, item or 0]
    if len(names) == 1:
        return items, None
    rows, users = pd.factorize(lines.iloc[:, user].map(label_text, na_action="ignore"))
    places = _places(model, items[rows >= 0])
    entries = (
        rows[rows >= 0][places != UNKNOWN],
        places[places != UNKNOWN],
        np.ones(np.sum(places != UNKNOWN)),
    )
    by_user = Histories.of_entries(np.array(users, object), len(model.items), *entries, None)
    return items[rows < 0], KnownUsers.of_histories(by_user.merged())


def lists_for(model: FittedItems, users: Histories | Events, request: Request) -> pd.DataFrame:
    request = replace(request, today=last_day(model, users, request.today))
    if isinstance(users, Histories) and 0 < len(users.users) <= FEW_ROWS:
        found = listed(model, users, request)
        return model.line_format.frame(users.users[found.rows], found)
    slices = recommendations(model, model.events_of(users), request)
    return pa.concat_tables([RECOMMENDATION_SCHEMA.empty_table(), *slices]).to_pandas()


def recommend(
    model: FittedItems,
    known: KnownUsers | None,
    history: Any,
    top: int,
    user: Any,
    items: Any,
    exclude: Any,
    users: Any,
) -> pd.DataFrame:
    """See `Recommender.recommend`."""
    described = (
        None if users is None else described_users(model, Attributes.of(users, "user", model.column("user")))
    )
    asked = users_asked(model, known, history, user, described)
    stored = known.attributes if known and (user is not None or history is None) else None
    if described and stored:  # Joining them all would take longer than the lists.
        rows = stored.ids.places(asked.users if isinstance(asked, Histories) else ())
        stored = Attributes(stored.frame.iloc[np.unique(rows[rows != UNKNOWN])])
    request = request_of(model, top, items, exclude, joined(stored, described))
    return lists_for(model, asked, replace(request, today=known.last_day if known else 0.0))


def described_users(model: FittedItems, users: Attributes) -> Attributes:
    if model.user_ridge and users.frame.shape[1]:
        model.user_ridge.ridge.check_columns(users.frame, "users")
    elif users.frame.shape[1]:
        warn(f"The model has learnt no attributes of users, so it ignores {name_some(users.frame.columns)}.")
    return users


def similar_to(model: FittedItems, item: Any, top: int, items: Any, exclude: Any) -> pd.DataFrame:
    ranker_for_similarity(model)
    request, places = request_of(model, top, items, exclude), known_places(model, frames.some_items(item))
    if request.excluded:
        raise InputError("Similar items are the same for all users. Give only items to exclude.")
    lines = similar_lines(model, places, top, request.allowed)
    return (lines.drop_columns(["item", "item_title"]) if np.isscalar(item) else lines).to_pandas()


def with_items(model: FittedItems, items: Any) -> FittedItems:
    if model.ranker is None:
        raise InputError("This model ranks by rating alone. Fit it again, without --rank-by, to add items.")
    return model.with_items(Attributes.of(items, "item", model.column("item")))


def known_places(model: FittedItems, names: Sequence[Any]) -> np.ndarray:
    places = model.catalogue.places(names)
    if unknown := name_some(compress(names, places == UNKNOWN)):
        raise InputError(f"The model does not know the item {unknown}. Give an id or a title that it has.")
    return places


def check_top(top: Any) -> None:
    if not isinstance(top, Integral) or top < 1:
        raise InputError(f"top is {top!r}. It must be a whole number, at least 1.")
