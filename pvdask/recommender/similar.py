"""Which items go with an item: the list of someone who liked that one alone."""

import numpy as np
import pyarrow as pa

from pvdask.data.block import Block
from pvdask.exceptions import InputError
from pvdask.io.predictions import SIMILAR_SCHEMA
from pvdask.recommender.model import FittedItems
from pvdask.recommender.ranker import TIE_BREAK, Lists, Ranker, ranks_within
from pvdask.recommender.ranking import RATING

_LIKES_OF_EQUAL_WEIGHT = 20


def ranker_for_similarity(model: FittedItems) -> Ranker:
    if model.ranker is None:
        raise InputError(
            f"This model ranks by {RATING} alone. Fit it again, without --rank-by, for similar items."
        )
    return model.ranker.for_similarity


def similar_lines(model: FittedItems, items: np.ndarray, top: int, allowed: np.ndarray | None) -> pa.Table:
    """An item that says nothing of others has no lines."""
    liked = np.full(len(items), model.liked_value, np.float32)
    block = Block(np.arange(len(items) + 1), items.astype(np.int32), liked, len(model.items))
    lists = ranker_for_similarity(model).lists(block, None, block, top, allowed)
    lists, form = lists.take(~lists.fallback & (lists.scores > TIE_BREAK)), model.line_format
    if model.item_ridge:
        lists = _with_attributes(model, model.item_ridge.nearest, items, lists, allowed)
        lists = lists.take(lists.ranks <= top)
    columns = {
        "item": form.items.take(items[lists.rows]),
        "item_title": form.titles.take(items[lists.rows]),
        "rank": lists.ranks,
        "target": form.items.take(lists.items),
        "title": form.titles.take(lists.items),
        "score": lists.scores.astype(float),
    }
    return pa.table(columns).cast(SIMILAR_SCHEMA)


def _with_attributes(
    model: FittedItems, nearest: Block, items: np.ndarray, lists: Lists, allowed: np.ndarray | None
) -> Lists:
    """What a rare item's few users also had is mostly chance, so its attributes count for more."""
    rows = np.flatnonzero(items < nearest.n_rows)
    alike = nearest.take(items[rows])
    alike = alike.keep((alike.values > 0) & (allowed is None or allowed[alike.indices]))
    rows, likes = rows[alike.entry_rows], ranker_for_similarity(model).likes[items]
    # A list that has both is put on the scale of the attributes' similarities, which reach 1.
    shares, best = _LIKES_OF_EQUAL_WEIGHT / (_LIKES_OF_EQUAL_WEIGHT + likes), np.zeros(len(items))
    np.maximum.at(best, lists.rows, lists.scores)
    own = np.where(np.isin(lists.rows, rows), (1 - shares[lists.rows]) / best[lists.rows], 1) * lists.scores
    both = Block.empty(len(items), len(model.items)).with_entries(
        np.append(lists.rows, rows),
        np.append(lists.items, alike.indices),
        np.append(own, shares[rows] * alike.values),
    )
    order = np.lexsort((-both.values, owners := both.entry_rows))
    ranks = ranks_within(owners)
    return Lists(owners, both.indices[order], ranks, both.values[order], np.zeros(len(order), bool))
