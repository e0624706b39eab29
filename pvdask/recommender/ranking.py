"""Every item's predicted rating for many users, and the highest of them, in bounded memory."""

import numpy as np

from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.parallel import tasks
from pvdask.recommender.predictor import Predictor
from pvdask.recommender.ranker import Lists
from pvdask.recommender.ridges import batches

# What can order a list.
SCORE, RATING = "score", "rating"
# With this many sets of items for each place in a list, few items besides the best pass the first bound.
_SETS_A_PLACE = 32


def highest_rated(
    predictor: Predictor,
    block: Block,
    days: np.ndarray | None,
    seen: Block,
    count: int,
    allowed: np.ndarray | None = None,
) -> Lists:
    """`Ranker.lists`, by predicted rating. Scores are not clipped to the scale, which would tie the best."""
    n_items = len(predictor.item_counts)
    barred = (predictor.item_counts == 0) | (False if allowed is None else ~allowed[:n_items])
    parts, scale, seen = [], predictor.scale, seen.keep(seen.indices < n_items)
    for rows in batches(block.n_rows, predictor.rows_at_once):
        prepared = predictor.prepare(block.take(rows))
        scores = predictor.all_scores(prepared)
        scores[:, barred] = -np.inf
        users, items, ranks = highest_unseen(scores, seen.take(rows), min(count, n_items))
        ratings = scale.mean + scale.spread * scores[users, items].astype(float)
        parts.append(Lists(rows[users], items, ranks, ratings, prepared.row_counts[users] == 0))
    return Lists.joined(parts)


def prediction_matrix(predictor: Predictor, table: Table, items: np.ndarray) -> np.ndarray:
    """Rows × these items."""
    return np.vstack(table.map("predict-items", _predict, items, tasks.broadcast(predictor)))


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
