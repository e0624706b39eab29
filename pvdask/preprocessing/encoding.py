"""Rows of numbers and categories as bounded features, with their expected values in place of gaps."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtri

from pvdask.io.serialization import saved_as
from pvdask.preprocessing.imputation import GapMixture, GaussianImputer
from pvdask.preprocessing.ranges import fences
from pvdask.preprocessing.target_statistics import TargetStatistics

# The kinds of feature.
RAMP, VALUE, LEVEL, GAP = range(4)
_MOST_RAMPS, _RAMP_BUDGET = 12, 1200
_MOST_LEVELS, _LEVEL_BUDGET = 32, 300
_FEWEST_ROWS = 3
_SCORE_KNOTS = 64
_FITTED_ROWS = 16_384


class Encoded(NamedTuple):
    # Shape (rows, features), centred on the training rows.
    features: np.ndarray
    # Shape (rows, columns): the share of a column's variance that is left, which is 0 where it is observed.
    doubts: np.ndarray
    # For each row, the estimated share of its entries that were lost beyond the training rows' own gaps.
    lost: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Encoded":
        return Encoded(*(part[rows] for part in self))

    def then(self, more: "Encoded") -> "Encoded":
        return Encoded(*map(np.concatenate, zip(self, more, strict=True)))


@saved_as("table-encoder")
@dataclass(frozen=True, eq=False)
class TableEncoder:
    """A number becomes ramps between its quantiles and its own clipped value; a category, its indicators.

    Gaps get their conditional means under a Gaussian copula, and a flag.
    """

    # For each feature: its column, its kind, the values at which it is 0 and 1, and its mean.
    owners: np.ndarray
    kinds: np.ndarray
    lows: np.ndarray
    highs: np.ndarray
    means: np.ndarray
    # For each numeric column, values above their normal scores.
    knots: dict[int, np.ndarray]
    statistics: TargetStatistics
    imputer: GaussianImputer | None = None
    gaps: GapMixture | None = None

    @classmethod
    def fit(cls, X: np.ndarray, categories: Collection[int], statistics: TargetStatistics) -> "TableEncoder":
        """X holds numbers, categories' codes and then their statistics. Its rows are in a random order."""
        X, is_category = np.asfortranarray(X[:_FITTED_ROWS]), np.isin(np.arange(X.shape[1]), list(categories))
        n_given = X.shape[1] - len(statistics.sources)
        n_ramps = int(
            np.clip(min(_RAMP_BUDGET // max((~is_category).sum(), 1), len(X) // 40), 3, _MOST_RAMPS)
        )
        n_levels = int(np.clip(_LEVEL_BUDGET // max(is_category.sum(), 1), 12, _MOST_LEVELS))
        features: list[tuple[float, ...]] = []
        knots = {}
        for column, entries in enumerate(X.T):
            values = np.sort(entries[~np.isnan(entries)])
            if len(values) and values[0] < values[-1] and is_category[column]:
                codes, counts = np.unique(values, return_counts=True)
                common = np.argsort(-counts, kind="stable")[int(len(codes) == 2) : n_levels]
                features += [(column, LEVEL, c, c) for c in codes[common[counts[common] >= _FEWEST_ROWS]]]
            elif len(values) and values[0] < values[-1]:
                knots[column] = _normal_scores(values)
                features += [(column, *ends) for ends in _ramps(values, n_ramps)]
            if column < n_given and min(len(values), len(X) - len(values)) >= _FEWEST_ROWS:
                features.append((column, GAP, 0, 1))
        owners, kinds, lows, highs = np.array(features, float).reshape(-1, 4).T
        encoder = cls(owners.astype(int), kinds.astype(int), lows, highs, lows, knots, statistics)
        encoder = replace(encoder, means=np.nanmean(encoder._observed(X), axis=0, dtype=float))
        imputer = GaussianImputer.fit(encoder._scores(X))  # noqa: SLF001
        return replace(encoder, imputer=imputer, gaps=GapMixture.fit(np.isnan(X[:4096, :n_given])))

    def transform(self, X: np.ndarray, folds: np.ndarray | None = None) -> Encoded:
        """Of rows as they are given. Training rows give the `folds` of their target statistics."""
        return self.encode(self.statistics.extend(X, folds))

    def encode(self, X: np.ndarray) -> Encoded:
        """Of rows that already have their statistics."""
        assert self.imputer is not None
        assert self.gaps is not None
        X = np.asfortranarray(X)
        features, missing = self._observed(X), np.isnan(X)
        is_level = self.kinds == LEVEL
        n_levels = int(is_level.sum())
        filled, variances = self.imputer.fill(self._scores(X), skipped=n_levels)
        # An indicator's variance follows from its mean, which saves most of the work on many categories.
        shares = self.means[is_level].astype(np.float32)
        chances = np.clip(shares + filled[:, :n_levels] * np.sqrt(shares * (1 - shares)), 0, 1)
        variances[:, :n_levels] = (
            missing[:, self.owners[is_level]] * chances * (1 - chances) / (shares * (1 - shares))
        )
        variances = np.minimum(variances, 1)
        for column in np.flatnonzero(missing.any(axis=0)).tolist():
            gaps, own = (
                np.flatnonzero(missing[:, column]),
                np.flatnonzero((self.owners == column) & (self.kinds != GAP)),
            )
            if len(own):
                cells = np.ix_(gaps, np.unique(self._sources[own]))
                features[np.ix_(gaps, own)] = self._expected(column, own, filled[cells], variances[cells])
        own_gaps, lost = self.gaps.explain(missing[:, : self.gaps.rates.shape[1]])
        features[:, self.kinds == GAP] = own_gaps[:, self.owners[self.kinds == GAP]]
        members = np.append(self.owners[is_level], list(self.knots))[:, None] == np.arange(X.shape[1])
        doubts = (variances @ (members / np.maximum(members.sum(axis=0), 1))).astype(np.float32)
        return Encoded(np.subtract(features, self.means.astype(np.float32), order="C"), doubts, lost)

    def _expected(
        self, column: int, own: np.ndarray, centres: np.ndarray, variances: np.ndarray
    ) -> np.ndarray:
        """One column's features, from the conditional means and variances of its scores."""
        means = np.clip(self.means[own], 1e-4, 1 - 1e-4).astype(np.float32)
        if column not in self.knots:
            return np.clip(means + centres * np.sqrt(means * (1 - means)), 0, 1)
        # A ramp is nearly a step, whose threshold follows from its mean. A logistic curve stands in for Φ.
        expected = expit((logit(means) + 1.7 * centres) / np.sqrt(variances + 0.02))
        if self.kinds[last := own[-1]] == VALUE:
            values, scores = self.knots[column]
            ramp = np.clip((values - self.lows[last]) / (self.highs[last] - self.lows[last]), 0, 1)
            # Three-point Gauss-Hermite quadrature.
            expected[:, -1] = (
                np.interp(centres + np.sqrt(3 * variances) * [-1, 0, 1], scores, ramp) @ [1, 4, 1] / 6
            )
        return expected

    @cached_property
    def _sources(self) -> np.ndarray:
        """For each feature, the column of `_scores` that fills its gaps."""
        is_level = self.kinds == LEVEL
        return np.where(
            is_level,
            np.cumsum(is_level) - 1,
            is_level.sum() + np.searchsorted(list(self.knots), self.owners),
        )

    def _observed(self, X: np.ndarray) -> np.ndarray:
        """The features, with NaN where their column is missing."""
        features = np.empty((len(X), len(self.owners)), np.float32, order="F")
        for place, (column, kind, low, high) in enumerate(
            zip(self.owners, self.kinds, self.lows, self.highs, strict=True)
        ):
            values = X[:, column]
            if kind == GAP:
                features[:, place] = np.isnan(values)
            elif kind == LEVEL:
                features[:, place] = (values == low) + 0 * values
            else:
                features[:, place] = (np.clip(values, low, high) - low) / (high - low)
        return features

    def _scores(self, X: np.ndarray) -> np.ndarray:
        """The categories' standardised indicators, then the numbers' normal scores."""
        numbers = [np.interp(X[:, column], *knots) for column, knots in self.knots.items()]
        is_level = self.kinds == LEVEL
        codes, shares = X[:, self.owners[is_level]], self.means[is_level]
        levels = ((codes == self.lows[is_level]) + 0 * codes - shares) / np.sqrt(shares * (1 - shares))
        return np.column_stack([levels, *numbers]).astype(np.float32)


def _ramps(values: np.ndarray, count: int) -> list[tuple[float, ...]]:
    (low, high), distinct = fences(values), np.unique(values)
    if len(distinct) == 2:
        return [(RAMP, *distinct)]
    cuts = distinct
    if len(distinct) > count + 1:
        # Half of the weight is on distinct values, so that one common value cannot take all the cuts.
        ranks = (
            np.searchsorted(values, distinct) / len(values) + np.arange(len(distinct)) / len(distinct)
        ) / 2
        inner = distinct[np.minimum(np.searchsorted(ranks, np.arange(1, count) / count), len(distinct) - 1)]
        cuts = np.unique(np.clip([low, *inner, high], low, high))
    # The value itself goes on a little past the training range.
    margin = (high - low) / 4
    return [
        *((RAMP, *ends) for ends in pairwise(cuts)),
        (VALUE, low - margin, high + margin),
    ]


def _normal_scores(values: np.ndarray) -> np.ndarray:
    evenly = expit(np.linspace(-6, 6, _SCORE_KNOTS))
    knots = np.unique([values[0], *values[(evenly * len(values)).astype(int)], values[-1]])
    scores = ndtri(
        (np.searchsorted(values, knots) + np.searchsorted(values, knots, "right")) / (2 * len(values))
    )
    found = np.interp(values, knots, scores)
    return np.stack([knots, (scores - found.mean()) / found.std()])
