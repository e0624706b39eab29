"""Which items go with an item: the list of someone who liked that one alone."""

import numpy as np
import pyarrow as pa

from pvdask.data.block import Block
from pvdask.exceptions import InputError
from pvdask.io.predictions import SIMILAR_SCHEMA
from pvdask.recommender.model import FittedItems
from pvdask.recommender.ranker import TIE_BREAK, Ranker
from pvdask.recommender.ranking import RATING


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
    columns = {
        "item": form.items.take(items[lists.rows]),
        "item_title": form.titles.take(items[lists.rows]),
        "rank": lists.ranks,
        "target": form.items.take(lists.items),
        "title": form.titles.take(lists.items),
        "score": lists.scores.astype(float),
    }
    return pa.table(columns).cast(SIMILAR_SCHEMA)
