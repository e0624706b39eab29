"""Users' lists with their predictions and reasons: of a block here, or of a table on the workers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pvdask.data.block import Block
from pvdask.data.log import merged_with_days
from pvdask.data.table import Table
from pvdask.parallel import tasks
from pvdask.recommender.attributes import Attributes
from pvdask.recommender.events import Dates, Events, days_of
from pvdask.recommender.histories import Histories
from pvdask.recommender.known_users import KnownUsers
from pvdask.recommender.lines import Listed, load_ids
from pvdask.recommender.model import SLICE_LINES, FittedItems
from pvdask.recommender.predictor import UNKNOWN
from pvdask.recommender.ranker import REASONS, Lists

# With repeats, each user has a few hundred candidates with their features.
_USERS_A_TASK, _RETURNING_USERS_A_TASK = 8192, 1024


@dataclass(frozen=True, eq=False)
class Request:
    top: int
    # For each item, whether any list may have it.
    allowed: np.ndarray | None = None
    # By user, the items to leave out, as if they were events.
    excluded: KnownUsers | None = None
    # They decide the list of a user who has no history.
    users: Attributes | None = None
    # The day of the latest event that is known, if it is later than the model's.
    today: float = 0.0


def listed(model: FittedItems, users: Histories, request: Request, hidden: Block | None = None) -> Listed:
    """`hidden` may hold further items that the users have had."""
    log, count = users.block, min(request.top, len(model.items))
    barred = Block.empty(log.n_rows, log.n_columns) if model.repeats else log if hidden is None else hidden
    if request.excluded:
        barred = barred.united(request.excluded.histories(users.users).block)
    repeats = model.repeats and model.repeats.as_of(request.today)
    lister = partial(repeats.lists, model.ranker) if repeats and model.ranker else model.lister
    lists = lister(log, users.days, barred, count, request.allowed)
    lists, is_typical = _by_attributes(model, users, request, lists, barred)

    block, days = merged_with_days(log, users.days)
    times, ago = np.zeros((2, len(lists.rows)), np.float32)
    if repeats:
        times, ago = np.array(repeats.purchases(log, users.days, lists.rows, lists.items), np.float32)
    reasons, predictions = np.full((len(lists.rows), REASONS), UNKNOWN, np.int32), lists.scores
    if model.ranker:
        is_new = (times == 0) & ~is_typical
        reasons[is_new] = model.ranker.reasons(block, days, lists.rows[is_new], lists.items[is_new])
    if model.ranker and model.predictor:
        predictions = model.predictor.ratings(block, lists.rows, lists.items)
    elif model.predictor:
        predictions = predictions.clip(model.predictor.scale.low, model.predictor.scale.high)
    return Listed(*lists, predictions, reasons, times, ago, is_typical)


def _by_attributes(
    model: FittedItems, users: Histories, request: Request, lists: Lists, barred: Block
) -> tuple[Lists, np.ndarray]:
    """Users with attributes get those of similar users in place of the popular list. It marks their lines."""
    if (
        model.ranker
        and model.user_ridge
        and request.users
        and len(cold := np.unique(lists.rows[lists.fallback]))
    ):
        rows = request.users.rows_of(users.users[cold])
        if len(cold := cold[rows != UNKNOWN]):
            frame, seen = request.users.frame.iloc[rows[rows != UNKNOWN]], barred.take(cold)
            theirs = model.user_ridge.lists(model.ranker, frame, seen, request.top, request.allowed)
            both = Lists.joined(
                [lists.take(~np.isin(lists.rows, cold)), theirs._replace(rows=cold[theirs.rows])]
            )
            lists = both.take(np.argsort(both.rows, kind="stable"))
            return lists, np.isin(lists.rows, cold)
    return lists, np.zeros(len(lists.rows), bool)


def recommendations(
    model: FittedItems, events: Events, request: Request, hidden: Table | None = None
) -> tasks.Stream:
    """The lines of every row of `aligned` events. `hidden` is cut like them."""
    return _stream(_as_lines, model, events, request, hidden)


def all_listed(model: FittedItems, events: Events, request: Request) -> Listed:
    return Listed.joined(list(_stream(_as_listed, model, events, request, None)))


def _stream(
    finish: Callable[..., Any], model: FittedItems, events: Events, request: Request, hidden: Table | None
) -> tasks.Stream:
    table, most = events.table, _RETURNING_USERS_A_TASK if model.repeats else _USERS_A_TASK
    size = int(np.clip(SLICE_LINES // min(request.top, len(model.items)), 1, most))
    shared = tasks.broadcast((replace(model, drift=None, item_ridge=None), request))
    others = hidden.handles() if hidden else [None] * len(table.parts)
    by_block = zip(table.handles(), others, events.date_loaders, load_ids(events.ids), strict=True)
    calls = (
        (*call, first, start, min(start + size, part.n_rows), shared)
        for call, part, first in zip(by_block, table.parts, table.offsets.tolist(), strict=False)
        for start in range(0, part.n_rows, size)
    )
    return tasks.stream("rank-items", partial(_list_rows, finish), calls)


def _list_rows(
    finish: Callable[..., Any],
    block: Block,
    hidden: Block | None,
    dates: Dates,
    ids: pa.Array,
    first: int,
    start: int,
    stop: int,
    shared: tuple[FittedItems, Request],
) -> Any:
    (model, request), block, ids = shared, block.rows(start, stop), ids[start:stop]
    days = days_of(block, dates and (lambda: dates().rows(start, stop)))
    users = Histories(ids.to_numpy(zero_copy_only=False), block, days)
    return finish(
        model, listed(model, users, request, hidden and hidden.rows(start, stop)), ids, first + start
    )


def _as_lines(model: FittedItems, found: Listed, ids: pa.Array, first: int) -> pa.Table:
    return model.line_format.recommendations(ids.take(found.rows), found)


def _as_listed(model: FittedItems, found: Listed, ids: pa.Array, first: int) -> Listed:
    return replace(found, rows=found.rows + first)
