"""Scoring and ranking every item for many users, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.parallel import progress, tasks
from pvdask.recommender.predictor import Predictor
from pvdask.recommender.ridges import batches

_RECOMMENDATIONS_A_TASK = 2**19


@dataclass(frozen=True, eq=False)
class Ranked:
    """Recommendations, sorted by row and then by rank."""

    rows: np.ndarray
    items: np.ndarray
    ranks: np.ndarray
    predictions: np.ndarray
    fallback: np.ndarray


def best_items(predictor: Predictor, table: Table, seen: Table, count: int) -> Iterator[Ranked]:
    """For each row, its `count` best items among those that `seen`, which is cut like `table`, lacks."""
    count = min(count, table.n_columns)
    size = min(predictor.rows_at_once, max(_RECOMMENDATIONS_A_TASK // count, 1))
    shared = tasks.broadcast(predictor)
    calls = (
        (block, known, rows, int(first), count, shared)
        for block, known, first, part in zip(
            table.handles(), seen.handles(), table.offsets, table.parts, strict=False
        )
        for rows in batches(part.n_rows, size)
    )
    n_calls = sum(-(-part.n_rows // size) for part in table.parts)
    for done, ranked in enumerate(_in_turn("rank-items", _rank, calls), 1):
        progress.advance("rank items", done, n_calls)
        yield ranked


def prediction_matrix(predictor: Predictor, table: Table, items: np.ndarray) -> np.ndarray:
    """Rows × these items."""
    return np.vstack(table.map("predict-items", _predict, items, tasks.broadcast(predictor)))


def _in_turn(name: str, function: Callable[..., Ranked], calls: Iterator[tuple]) -> Iterator[Ranked]:
    """Yield results in order, with few tasks in flight, so a slow consumer cannot fill the memory."""
    waiting: deque[tasks.Handle] = deque()
    window = 2 * sum(worker.threads for worker in tasks.workers())
    for arguments in calls:
        waiting.append(tasks.submit(name, function, *arguments))
        if len(waiting) > window:
            yield from tasks.gather([waiting.popleft()])
    while waiting:
        yield from tasks.gather([waiting.popleft()])


def _rank(
    block: Block, seen: Block, rows: np.ndarray, first: int, count: int, predictor: Predictor
) -> Ranked:
    block, seen = predictor.prepare(block.take(rows)), seen.take(rows)
    # Scores are ranked before they are clipped to the scale, which would tie the best.
    scores = predictor.all_scores(block)
    scores[seen.entry_rows, seen.indices], scores[:, predictor.item_counts == 0] = -np.inf, -np.inf
    items = np.stack([_highest(row, count) for row in scores])
    best = np.take_along_axis(scores, items, axis=1)
    users, ranks = np.nonzero(best > -np.inf)
    predictions = predictor.scale.restore(best[users, ranks])
    return Ranked(
        first + rows[users], items[users, ranks], ranks + 1, predictions, block.row_counts[users] == 0
    )


def _highest(scores: np.ndarray, count: int) -> np.ndarray:
    """Ties go to the earlier item."""
    candidates = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


def _predict(block: Block, items: np.ndarray, predictor: Predictor) -> np.ndarray:
    pieces = (predictor.prepare(block.take(rows)) for rows in batches(block.n_rows, predictor.rows_at_once))
    return np.vstack([predictor.scale.restore(predictor.all_scores(piece)[:, items]) for piece in pieces])
