"""What a rating's date adds to its prediction.

People rate alike within a sitting, a day or a season, and items go in and out of favour (Koren, 2009). A
small ridge regression learns how far to follow each, from what the undated model gets wrong.
"""

from dataclasses import dataclass, replace

import numpy as np

from pvdask._loops.recommender import smooth_in_time
from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.io.serialization import saved_as
from pvdask.parallel import tasks
from pvdask.recommender.events import Dates, Events, days_of
from pvdask.recommender.predictor import Predictor
from pvdask.recommender.ratings import less_item_biases, user_biases

# In days: from a page of ratings given at once to most of a year.
_BANDWIDTHS = np.array([10 / 86_400, 150 / 86_400, 0.25, 10.0, 200.0])
# A mean of residuals is shrunk as if this many more were zero.
_USER_PRIOR, _ITEM_PRIOR = 2.0, 40.0
_PERIODS = 12
_MOST_USERS = 32_768
_RIDGES = np.geomspace(1, 1e6, 13)


@saved_as("items-drift")
@dataclass(frozen=True, eq=False)
class RatingDrift:
    # The days that part the periods, and items × periods: the mean residual from the biases.
    borders: np.ndarray
    item_effects: np.ndarray
    weights: np.ndarray

    def features(
        self,
        predictor: Predictor,
        block: Block,
        dates: Block,
        rows: np.ndarray,
        items: np.ndarray,
        days: np.ndarray,
    ) -> np.ndarray:
        """Times `weights`, they give the shifts in standard units. An undated pair or user has zeros."""
        users, rows = np.unique(rows, return_inverse=True)
        block = predictor.prepare(block.take(users))
        known = dates.values_at(users[block.entry_rows], block.indices).astype(float)
        residuals = [_less_biases(block, predictor)] * 2
        if predictor.factors:
            fitted = predictor.factors.pair_scores(block, block.entry_rows, block.indices.astype(np.int64))
            residuals[1] = block.values - fitted
        sums = smooth_in_time(block.indptr, known, np.array(residuals, float), rows, days, _BANDWIDTHS)
        counts, effects = sums[:, 0], self.item_effects[items, np.searchsorted(self.borders, days)]
        means = (sums[:, kind] / (counts + _USER_PRIOR) for kind in (1, 2))
        # How many ratings came at once says whether they were given from memory.
        shares = np.log1p(counts) - np.log1p(block.row_counts[rows, None])
        features = np.column_stack([*means, 0.1 * shares, effects * (items >= 0), np.ones(len(rows))])
        return features * ((days != 0) & (counts[:, -1] > 0))[:, None]


def fit_drift(predictor: Predictor, tuning: Events, validation: Table) -> RatingDrift | None:
    """`predictor` was fitted on `tuning`. None means that dates do not help."""
    table, dates, shared = tuning.table, tuning.date_loaders, tasks.broadcast(predictor)
    samples = table.submit("sample-dates", _some_days, each=dates)
    days = tasks.gather([tasks.submit_reduce(samples, _quantiles)])[0]
    if not len(days):
        return None
    borders = np.quantile(days, np.arange(1, _PERIODS) / _PERIODS)
    by_period = table.submit("sum-periods", _period_sums, shared, borders, each=dates)
    counts, sums = tasks.gather([tasks.submit_reduce(by_period, sum)])[0]
    drift = RatingDrift(borders, (sums / (counts + _ITEM_PRIOR)).astype(np.float32), np.empty(0))

    more = shared, tasks.broadcast(drift), -(-table.n_rows // _MOST_USERS)
    blocks = zip(table.handles(), validation.handles(), dates, strict=True)
    moments = tasks.reduce(tasks.submit_each("sum-drift", _moments, ((*call, *more) for call in blocks)))
    count, gram, crossed, total = moments[-2, -2], moments[:-1, :-1], moments[:-1, -1], moments[-1, -1]
    # Generalised cross-validation chooses the ridge, or none of the features.
    best, least = None, total
    for ridge in _RIDGES if count > 3 * len(gram) else ():
        inverse = np.linalg.inv(gram + ridge * np.eye(len(gram)))
        weights = inverse @ crossed
        error = total - 2 * weights @ crossed + weights @ gram @ weights
        if (error := error / (1 - np.trace(inverse @ gram) / count) ** 2) < least:
            best, least = replace(drift, weights=weights), error
    return best


def _less_biases(block: Block, predictor: Predictor) -> np.ndarray:
    users = user_biases(block, predictor.item_biases)
    return less_item_biases(block, predictor.item_biases).values - users[block.entry_rows]


def _some_days(block: Block, dates: Dates) -> np.ndarray:
    days = np.asarray(days_of(block, dates), float)
    return _quantiles([days[days != 0]])


def _quantiles(parts: list[np.ndarray]) -> np.ndarray:
    days = np.concatenate(parts)
    return np.quantile(days, np.linspace(0, 1, 101)) if len(days) else days


def _period_sums(block: Block, dates: Dates, predictor: Predictor, borders: np.ndarray) -> np.ndarray:
    block = predictor.prepare(block)
    days = np.asarray(days_of(block, dates))
    cells, size = block.indices * _PERIODS + np.searchsorted(borders, days), block.n_columns * _PERIODS
    terms = days != 0, (days != 0) * _less_biases(block, predictor)
    return np.array([np.bincount(cells, term, size) for term in terms], np.float32).reshape(2, -1, _PERIODS)


def _moments(
    known: Block, hidden: Block, load: Dates, predictor: Predictor, drift: RatingDrift, stride: int
) -> np.ndarray:
    """The products of the validation pairs' features and residuals."""
    assert load is not None
    hidden, dates = hidden.keep(hidden.entry_rows % stride == 0), load()
    rows, items = hidden.entry_rows, hidden.indices.astype(np.int64)
    days = dates.values_at(rows, items).astype(float)
    scores = predictor.block_scores(known, rows, items).blended(predictor.weights)
    residuals = predictor.scale.standardise(hidden).values - scores
    design = np.column_stack([drift.features(predictor, known, dates, rows, items, days), residuals])
    return design.T @ design
