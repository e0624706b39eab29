"""Scoring and ranking every item for many users, in bounded memory."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.parallel import tasks
from pvdask.recommender.lines import IdLoaders, LineFormat, load_ids
from pvdask.recommender.predictor import Predictor
from pvdask.recommender.ridges import batches

_RECOMMENDATIONS_A_TASK = 2**19
# With this many sets of items for each place in a list, few items besides the best pass the first bound.
_SETS_A_PLACE = 32


def best_items(
    predictor: Predictor, table: Table, seen: Table, ids: IdLoaders, form: LineFormat, count: int
) -> Iterator[pa.Table]:
    """For each row, its `count` best items among those that `seen`, which is cut like `table`, lacks."""
    count = min(count, table.n_columns)
    size = min(predictor.rows_at_once, max(_RECOMMENDATIONS_A_TASK // count, 1))
    shared, blocks = tasks.broadcast((predictor, form)), table.handles()
    by_block = zip(blocks, blocks if seen is table else seen.handles(), load_ids(ids), strict=True)
    calls = (
        (*own, start, min(start + size, part.n_rows), count, shared)
        for own, part in zip(by_block, table.parts, strict=True)
        for start in range(0, part.n_rows, size)
    )
    return tasks.stream("rank-items", _rank, calls)


def prediction_matrix(predictor: Predictor, table: Table, items: np.ndarray) -> np.ndarray:
    """Rows × these items."""
    return np.vstack(table.map("predict-items", _predict, items, tasks.broadcast(predictor)))


def _rank(
    block: Block,
    seen: Block,
    ids: pa.Array,
    start: int,
    stop: int,
    count: int,
    shared: tuple[Predictor, LineFormat],
) -> pa.Table:
    predictor, form = shared
    block = predictor.prepare(block.rows(start, stop))
    # Scores are ranked before they are clipped to the scale, which would tie the best.
    scores = predictor.all_scores(block)
    scores[:, predictor.item_counts == 0] = -np.inf
    users, items, ranks = highest_unseen(scores, seen.rows(start, stop), count)
    predictions = predictor.scale.restore(scores[users, items])
    return form.recommendations(
        ids.take(start + users), items, ranks, predictions, block.row_counts[users] == 0
    )


def highest_unseen(scores: np.ndarray, seen: Block, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, items and ranks, sorted by row and rank. Seen items' scores become −∞, which is never listed."""
    scores[seen.entry_rows, seen.indices] = -np.inf
    # At least `count` items reach the count-th highest of some disjoint sets' maxima.
    n_sets = min(_SETS_A_PLACE * count, scores.shape[1])
    maxima = scores[:, : scores.shape[1] // n_sets * n_sets].reshape(len(scores), -1, n_sets).max(axis=1)
    bounds = np.partition(maxima, -count)[:, -count]
    items = np.stack([_highest(row, bound, count) for row, bound in zip(scores, bounds, strict=True)])
    rows, places = np.nonzero(np.take_along_axis(scores, items, axis=1) > -np.inf)
    return rows, items[rows, places], places + 1


def _highest(scores: np.ndarray, bound: float, count: int) -> np.ndarray:
    """Ties go to the earlier item."""
    candidates = np.flatnonzero(scores >= bound)
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


def _predict(block: Block, items: np.ndarray, predictor: Predictor) -> np.ndarray:
    pieces = (predictor.prepare(block.take(rows)) for rows in batches(block.n_rows, predictor.rows_at_once))
    return np.vstack([predictor.scale.restore(predictor.all_scores(piece)[:, items]) for piece in pieces])
