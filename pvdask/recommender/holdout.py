"""A holdout of ratings or events, predicted and kept on the workers."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.parallel import tasks
from pvdask.recommender.events import Dates, Events, IdLoaders
from pvdask.recommender.lines import LineFormat, load_ids
from pvdask.recommender.model import FittedItems
from pvdask.recommender.scoring import Predicted, RatedPairs

# A larger holdout is scored on an even sample. Its RMSE then has a standard error of about 0.2%.
_MOST_SCORED = 200_000


@dataclass(frozen=True, eq=False)
class Holdout:
    """Hidden ratings and their predictions, block by block on the workers."""

    hidden: Table
    predicted: list[tasks.Handle]
    # The driver holds only this sample.
    sample: Predicted
    count: int
    fallbacks: int

    @classmethod
    def of(cls, model: FittedItems, known: Events, hidden: Table) -> "Holdout":
        """The two tables must have the same blocks of rows."""
        shared = tasks.broadcast(model.for_pairs())
        blocks = zip(known.table.handles(), hidden.handles(), known.date_loaders, strict=True)
        predicted = tasks.submit_each("predict-holdout", _predict, ((*call, shared) for call in blocks))
        counts, fallbacks = np.transpose(tasks.run_each("score-holdout", _count, zip(predicted)))
        step = -(-int(counts.sum()) // _MOST_SCORED)
        samples = (slice(-int(before) % step, None, step) for before in np.cumsum(counts) - counts)
        parts = tasks.run_each("sample-holdout", Predicted.take, zip(predicted, samples, strict=True))
        return cls(hidden, predicted, Predicted.joined(parts), int(counts.sum()), int(fallbacks.sum()))

    def lines(self, ids: IdLoaders, form: LineFormat, with_truth: bool = False) -> tasks.Stream:
        shared, blocks = tasks.broadcast(form), (self.hidden.handles(), self.predicted, load_ids(ids))
        calls = ((*call, shared, with_truth) for call in zip(*blocks, strict=True))
        return tasks.stream("write-holdout", _lines, calls)


def _predict(known: Block, hidden: Block, dates: Dates, model: FittedItems) -> Predicted:
    pairs = RatedPairs.of(hidden)
    return replace(model.predict_block(known, dates, pairs.rows, pairs.items), ratings=pairs.ratings)


def _count(predicted: Predicted) -> tuple[int, int]:
    return len(predicted.ratings), int(predicted.fallback.sum())


def _lines(
    hidden: Block, predicted: Predicted, ids: pa.Array, form: LineFormat, with_truth: bool
) -> pa.Table:
    users, items = ids.take(hidden.entry_rows), form.items.take(hidden.indices)
    lines = form.ratings(users, items, predicted.predictions, predicted.fallback)
    more = {"truth": predicted.ratings, "weight": np.ones(len(lines))} if with_truth else {}
    return pa.table(dict(zip(lines.column_names, lines.columns, strict=True)) | more)
