"""Events and histories as people hold them in Python, as blocks."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pvdask.data.log import are_first, as_log, has_repeats
from pvdask.data.names import label_text, match_names
from pvdask.exceptions import InputError, name_some, warn
from pvdask.io.dates import as_days
from pvdask.io.readers.attributes import SIDES, describe_attributes, find_attributes
from pvdask.io.readers.ratings import days_of_numbers
from pvdask.io.readers.roles import guest_ids, names_counts, roles_by_name, warn_of_guests, warn_of_unused
from pvdask.io.store import ids
from pvdask.io.store.options import ROLES
from pvdask.recommender.attributes import Attributes
from pvdask.recommender.histories import Histories
from pvdask.recommender.model import FittedItems
from pvdask.recommender.predictor import UNKNOWN


def find_columns(frame: pd.DataFrame, named: Mapping[str, Any]) -> dict[str, Any]:
    """By role, the column that is `named`, or else one with a usual name."""
    labels = list(map(str, frame.columns))
    given = {role: match_names([str(name)], labels).get(str(name)) for role, name in named.items()}
    given = {role: place for role, place in given.items() if place is not None}
    usual = {role: place for role, place in roles_by_name(labels).items() if place not in given.values()}
    return {role: frame.columns[place] for role, place in (usual | given).items()}


def named_columns(model: FittedItems) -> dict[str, str]:
    """By role, the columns that its training events had."""
    return {role: name for role in ROLES if (name := model.column(role))}


def training_histories(
    frame: pd.DataFrame, named: Mapping[str, Any], feedback: str
) -> tuple[Histories, tuple[str, ...], dict[str, Any], bool]:
    """Also the items' ids, the columns by role, and whether the feedback is implicit, and so a log."""
    columns = find_columns(frame, named)
    if not columns and 2 <= frame.shape[1] <= 4:
        # Labels that are text are a header, under which only its name makes a column a rating.
        has_header = any(isinstance(label, str) for label in frame.columns)
        dated = [label for label in frame.columns[2:] if as_days(frame[label]) is not None]
        rest = [] if has_header else [label for label in frame.columns[2:] if label not in dated[:1]]
        columns = dict(zip(ROLES, [*frame.columns[:2], *rest], strict=False))
        columns |= {"time": dated[0]} if dated else {}
    for role in ("user", "item", *named, *["rating"] * (feedback == "explicit")):
        if role not in columns or (
            role in named and not match_names([str(named[role])], [str(columns[role])])
        ):
            what = f"column {named[role]!r}" if role in named else f"column of {role}s"
            raise InputError(f"The events have no {what}. Give {role}= one of {name_some(frame.columns)}.")
    if "rating" not in columns and feedback == "auto" and (spare := _spare_numbers(frame, columns)):
        warn_of_unused(spare, "rating=", "feedback='implicit'")
    frame = _without_guests(frame, columns["user"])
    (users, rows), (items, places) = (_codes(frame[columns[role]], role) for role in ("user", "item"))
    values, days = _values(frame, columns, 1.0), days_in(frame, columns)
    kept = ~np.isnan(values)
    if not kept.any():
        raise InputError("There are no events. Give a line for each, with a user and an item.")
    is_counted = "rating" not in columns or names_counts(str(columns["rating"])) or np.ptp(values[kept]) == 0
    is_implicit = feedback == "implicit" or (feedback == "auto" and bool(is_counted))
    rows, places, values = rows[kept], places[kept], values[kept]
    days = None if days is None else days[kept]
    order = np.arange(len(rows)) if days is None else np.lexsort((values, days))
    entries = rows[order], places[order], values[order]
    log = Histories.of_entries(users, len(items), *entries, None if days is None else days[order])
    if not is_implicit and has_repeats(log.block):
        entry = are_first(log.block).argmin()
        user, item = users[log.block.entry_rows[entry]], items[log.block.indices[entry]]
        raise InputError(
            f"User {user!r} has a repeated rating of item {item!r}. Keep one "
            "with drop_duplicates, or give feedback='implicit' if lines are events such as clicks."
        )
    return log, tuple(items), columns, is_implicit


def attributes_in(frame: pd.DataFrame, columns: dict[str, Any]) -> dict[str, Attributes]:
    """By side, what the events' further columns say of each item and each user."""
    further = frame.loc[:, ~frame.columns.duplicated() & ~frame.columns.isin(list(columns.values()))]
    ids = {side: frame[columns[side]] for side in SIDES}
    describe_attributes(found := find_attributes(ids, further), further)
    return {
        side: Attributes.of(further[names].groupby(ids[side], observed=True).last(), side, str(columns[side]))
        for side, names in found.items()
        if names
    }


def history_of(model: FittedItems, history: Any, label: str = "0") -> Histories:
    """One user's, from a mapping of items to ratings, or from some liked items."""
    if isinstance(history, pd.Series) and "item" in find_columns(history.to_frame(), named_columns(model)):
        history = history.tolist()
    if isinstance(history, Mapping | pd.Series):
        pairs = list(history.items())
        names, values = [item for item, _ in pairs], _numbers([value for _, value in pairs], "The ratings")
    else:
        names = some_items(history)
        values = np.full(len(names), model.liked_value)
    found = _known(model, np.array([label], object), np.zeros(len(names), int), names, values, None)
    return Histories(found.users, as_log(found.block)) if model.reads_logs else found


def histories_in(model: FittedItems, frame: pd.DataFrame, columns: dict[str, Any]) -> Histories:
    """From lines of an item, and perhaps a user, a rating and a time."""
    if model.predictor and "rating" not in columns and (spare := _spare_numbers(frame, columns)):
        raise InputError(
            f"The model learnt from ratings, and no column here is named as one. If {name_some(spare)} holds "
            "them, call it 'rating'. If not, leave it out, and each line counts as liked."
        )
    users, rows = np.array(["0"], object), np.zeros(len(frame), int)
    if "user" in columns:
        frame = _without_guests(frame, columns["user"])
        users, rows = _codes(frame[columns["user"]], "user")
    values, days = _values(frame, columns, model.liked_value), days_in(frame, columns)
    order = slice(None) if days is None else np.argsort(days, kind="stable")
    names = frame[columns["item"]].to_numpy()[order]
    return _known(model, users, rows[order], names, values[order], None if days is None else days[order])


def some_items(given: Any) -> list[Any]:
    """A single item counts as a list of one."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def warn_of_unknown(names: Iterable[Any]) -> None:
    if unknown := list(dict.fromkeys(names)):
        warn(f"The model does not know the items {name_some(unknown)}, so they are ignored.")


def days_in(frame: pd.DataFrame, columns: dict[str, Any]) -> np.ndarray | None:
    """With 0 where the time is missing."""
    if "time" not in columns:
        return None
    column = frame[columns["time"]]
    if pd.api.types.is_numeric_dtype(column):
        return np.nan_to_num(days_of_numbers(column.to_numpy(float, na_value=np.nan)))
    try:
        days = as_days(pd.to_datetime(column, utc=True, format="ISO8601"))
    except ValueError as error:
        raise InputError(
            f"The column {column.name!r} holds something other than times such as 2024-01-31 18:30. "
            "Convert it with pandas.to_datetime."
        ) from error
    return None if days is None else np.nan_to_num(days)


def _known(
    model: FittedItems, users: np.ndarray, rows: np.ndarray, names: Any, values: np.ndarray, days: Any
) -> Histories:
    items, rated = model.catalogue.places(names), ~np.isnan(values)
    warn_of_unknown(names[place] for place in np.flatnonzero(rated & (items == UNKNOWN)))
    kept = rated & (items != UNKNOWN)
    if kept.any():
        model.check_scale(values[kept].min(), values[kept].max())
    days = None if days is None else days[kept]
    log = Histories.of_entries(users, len(model.items), rows[kept], items[kept], values[kept], days)
    return log if model.reads_logs else log.last_of_each() if model.predictor else log.merged()


def _spare_numbers(frame: pd.DataFrame, columns: dict[str, Any]) -> list[Any]:
    return [name for name in frame.select_dtypes("number") if name not in columns.values()]


def _without_guests(frame: pd.DataFrame, user: Any) -> pd.DataFrame:
    codes, users = pd.factorize(frame[user])
    texts = list(map(label_text, users))
    are_guests = np.append(pd.Index(texts).isin(guest_ids(texts)), True)[codes]
    warn_of_guests(int(are_guests.sum()), "the events")
    return frame[~are_guests] if are_guests.any() else frame


def _codes(column: pd.Series, role: str) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids as text, in a store's order, and each line's place among them."""
    codes, distinct = pd.factorize(column)
    if (codes < 0).any():
        raise InputError(f"The {role} is missing in {(codes < 0).sum():,} lines. Fill it in, or drop them.")
    ordered, places = ids.encode(pa.array(list(map(label_text, distinct)), pa.string()))
    return ids.as_text(ordered).to_numpy(zero_copy_only=False), places[codes].astype(np.int64)


def _values(frame: pd.DataFrame, columns: dict[str, Any], default: float) -> np.ndarray:
    if "rating" not in columns:
        return np.full(len(frame), default)
    column = frame[columns["rating"]]
    return _numbers(
        column.to_numpy(object, na_value=np.nan) if column.hasnans else column,
        f"The values of {column.name!r}",
    )


def _numbers(values: Any, what: str) -> np.ndarray:
    try:
        numbers = np.array(values, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} hold text. Give numbers, and gaps for the rest.") from error
    if np.isinf(numbers).any():
        raise InputError(f"{what} hold infinity. Give finite numbers, and gaps for the rest.")
    return numbers
