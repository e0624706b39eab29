"""What trees split on: a row's entries, its categories' target statistics, and its gaps' likely values."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import ndtri

from pvdask.io.serialization import saved_as
from pvdask.preprocessing.imputation import GapMixture, GaussianImputer
from pvdask.preprocessing.target_statistics import TargetStatistics

# Conditioning on a row's entries costs the cube of the columns.
_MOST_NUMBERS, _MOST_LEVELS = 96, 32
_KNOTS = 64
_FEWEST_VALUES = 10
# A column with a smaller share of gaps gains too little from a second, filled copy.
_OFTEN_MISSING = 0.1
# With a smaller share, trees cannot learn where a gap belongs. With none, LightGBM reads it as 0.
_SELDOM_MISSING = 0.003


@saved_as("tree-features")
@dataclass(frozen=True, eq=False)
class TreeFeatures:
    statistics: TargetStatistics
    gaps: GapMixture
    # For each numeric column, its quantiles above their normal scores.
    knots: dict[int, np.ndarray]
    # A row for each category that helps to fill gaps: its column, its code and its share.
    levels: np.ndarray
    # The numeric columns that often have gaps in training.
    gappy: tuple[int, ...]
    imputer: GaussianImputer | None = None
    # The median or the commonest category, of the columns that seldom have gaps in training. Else NaN.
    usual: np.ndarray = field(default_factory=lambda: np.empty(0))

    @classmethod
    def fit(cls, X: np.ndarray, categories: Collection[int], statistics: TargetStatistics) -> "TreeFeatures":
        """X holds numbers, categories' codes and then their statistics. Its rows are in a random order."""
        knots, levels, missing = {}, [], np.isnan(X)
        usual = np.full(X.shape[1], np.nan)
        for column, entries in enumerate(X.T):
            values = entries[~missing[:, column]]
            if len(values) < _FEWEST_VALUES or not np.ptp(values):
                continue
            if column in categories:
                codes, counts = np.unique(values, return_counts=True)
                first, typical = int(len(codes) == 2), codes[counts.argmax()]
                levels += [(column, *own) for own in zip(codes, counts / len(values), strict=True)][first:]
            else:
                knots[column], typical = _normal_scores(np.sort(values)), np.median(values)
            usual[column] = typical if missing[:, column].mean() < _SELDOM_MISSING else np.nan
        knots = knots if len(knots) <= _MOST_NUMBERS else {}
        balanced = np.reshape(sorted(levels, key=lambda level: abs(level[2] - 0.5))[:_MOST_LEVELS], (-1, 3))
        gappy = tuple(column for column in knots if missing[:, column].mean() >= _OFTEN_MISSING)
        gaps = GapMixture.fit(missing[:, : X.shape[1] - len(statistics.sources)])
        features = cls(statistics, gaps, knots, balanced, gappy, usual=usual)
        return replace(features, imputer=GaussianImputer.fit(features._scores(X))) if knots else features

    def completed(self, X: np.ndarray) -> np.ndarray:
        """X with likely values in the gaps that training did not have."""
        strange = np.isnan(X) & ~np.isnan(self.usual) if len(self.usual) else np.zeros(X.shape, bool)
        if not len(rows := np.flatnonzero(strange.any(axis=1))):
            return X
        X, guesses = X.copy(), np.tile(self.usual, (len(rows), 1))
        if self.imputer:
            means = self.imputer.fill(self._scores(X[rows]))[0]
            for scores, (column, (values, known)) in zip(means.T, self.knots.items(), strict=False):
                guesses[:, column] = np.interp(scores, known, values)
        X[strange] = guesses[strange[rows]]
        return X

    def filled(self, X: np.ndarray, columns: tuple[int, ...]) -> np.ndarray:
        """X, then the normal scores of these columns with conditional means in their gaps."""
        if not columns or self.imputer is None:
            return X
        means = self.imputer.fill(self._scores(X))[0]
        return np.hstack([X, means[:, np.searchsorted(list(self.knots), columns)]])

    def owners(self, columns: tuple[int, ...]) -> np.ndarray:
        """The table's column behind each of those that `filled` gives."""
        extended = np.array([*range(self.gaps.rates.shape[1]), *self.statistics.sources])
        return np.append(extended, extended[list(columns)])

    def _scores(self, X: np.ndarray) -> np.ndarray:
        numbers = [np.interp(X[:, column], *knots) for column, knots in self.knots.items()]
        columns, codes, shares = self.levels.T
        values = X[:, columns.astype(int)]
        indicators = ((values == codes) + 0 * values - shares) / np.sqrt(shares * (1 - shares))
        return np.column_stack([*numbers, indicators]).astype(np.float32)


def _normal_scores(values: np.ndarray) -> np.ndarray:
    knots = np.unique(values[np.linspace(0, len(values) - 1, _KNOTS).astype(int)])
    ranks = (np.searchsorted(values, knots) + np.searchsorted(values, knots, "right")) / (2 * len(values))
    found = np.interp(values, knots, ndtri(ranks))
    return np.stack([knots, (ndtri(ranks) - found.mean()) / found.std()])
