"""Nearest neighbours, for rows that have near copies among the training rows. A smooth kernel blurs those.

The kernel's prediction is a prior, and each neighbour's target a fraction of an observation. The fraction
grows as the neighbour stands out from the next ones, so that it is tiny where no row is especially close.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, ndtr, softmax

from pvdask._loops.learned import nearest_rows
from pvdask.io.serialization import saved_as
from pvdask.model_selection.metrics import clearly_lower
from pvdask.preprocessing.encoding import TableEncoder
from pvdask.preprocessing.imputation import LEVELS, level_weights

_COUNT = 8
# Numbers become ranks up to the first. Two entries differ by at most the second, as unequal categories do.
_TOP_RANK, _MOST_APART, _GAP = 255, 48, -1000
# More would overflow a distance's 16 bits.
MOST_COLUMNS = 640
# A neighbour counts as at most this many observations.
_MOST_WEIGHT = 20
# A search reads every cell, so no more than these are kept.
_MOST_CELLS = 2**22
# A row that has lost more than this share of its entries says nothing by its gaps.
_USUAL_LOSS = 0.1
# They slow prediction down, so they must lower the loss by this share.
_LEAST_GAIN = 0.01
_UNUSED = (-50.0, 0.0)


@saved_as("karma-neighbours")
@dataclass(frozen=True, eq=False)
class Neighbours:
    """The distance is Gower's, on ranks, with each column's part bounded."""

    # Shape (columns, rows).
    codes: np.ndarray
    # Shape (rows, outputs): numbers, or each class's indicator.
    targets: np.ndarray
    weights: np.ndarray
    # For each level of loss: the intercept and slope of a neighbour's logit.
    curves: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        encoder: TableEncoder,
        rows: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
        is_classes: bool,
    ) -> "Neighbours":
        """`rows` are in a random order, and classes are ±1."""
        kept = slice(_MOST_CELLS // rows.shape[1])
        if is_classes:
            targets = (np.hstack([-targets, targets]) if targets.shape[1] == 1 else targets) > 0
        return cls(np.ascontiguousarray(_codes(encoder, rows[kept]).T), targets[kept], weights[kept])

    def search(
        self, encoder: TableEncoder, X: np.ndarray, lost: np.ndarray, allowed: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's neighbours, and the logarithm of how many times nearer each is than the next one."""
        usable = (
            np.arange(len(self.weights)) if allowed is None else np.flatnonzero(allowed[: len(self.weights)])
        )
        codes = self.codes if allowed is None else np.ascontiguousarray(self.codes[:, usable])
        gap_costs = np.where(lost < _USUAL_LOSS, _MOST_APART // 2, 0).astype(np.int16)
        places, distances = nearest_rows(_codes(encoder, X), codes, gap_costs, _GAP, _MOST_APART, _COUNT + 1)
        # Ranks are rounded, so no distance is known to be less than this.
        distances = np.log(distances + 1 + len(codes) / 2)
        return usable[places[:, :-1]], distances[:, -1:] - distances[:, :-1]

    def fitted(
        self,
        scores: np.ndarray,
        places: np.ndarray,
        nearness: np.ndarray,
        rows: np.ndarray,
        lost: np.ndarray,
        groups: np.ndarray | None,
    ) -> "Neighbours | None":
        """From a function's scores on held-out `rows` of the pool. None if neighbours do not clearly help."""
        curves, known = np.tile(_UNUSED, (len(LEVELS), 1)), rows < len(self.weights)
        # A row's masked copies, and a group's rows, are one piece of evidence.
        by_row = scores, places, nearness, rows, rows if groups is None else groups[rows]
        for level, near in enumerate(level_weights(lost).T[:-1]):
            own = known & (near > 0.5)
            if not own.any() or (curve := self._curve(*(part[own] for part in by_row))) is None:
                break
            curves[level] = curve
        return replace(self, curves=curves) if curves[0, 0] != _UNUSED[0] else None

    def adjust(
        self, scores: np.ndarray, places: np.ndarray, nearness: np.ndarray, lost: np.ndarray
    ) -> np.ndarray:
        """Scores are numbers, or logits."""
        by_level = np.stack([_fractions(curve, nearness) for curve in np.asarray(self.curves)], axis=-1)
        means = self._blend(self._means(scores), places, np.vecdot(by_level, level_weights(lost)[:, None]))
        if self.targets.dtype != bool:
            return means
        logits = np.log(np.maximum(means, 1e-300))
        return np.diff(logits) if scores.shape[1] == 1 else logits - logits.mean(axis=1, keepdims=True)

    def _curve(
        self,
        scores: np.ndarray,
        places: np.ndarray,
        nearness: np.ndarray,
        rows: np.ndarray,
        units: np.ndarray,
    ) -> np.ndarray | None:
        prior, truth, weights = self._means(scores), self.targets[rows], self.weights[rows]

        def losses(curve: np.ndarray) -> np.ndarray:
            means = self._blend(prior, places, _fractions(curve, nearness))
            return weights * (
                -np.log(means[truth] + 1e-9) if truth.dtype == bool else (means - truth)[:, 0] ** 2
            )

        before = losses(np.array(_UNUSED))
        total = before.sum() or 1
        curve = minimize(lambda own: losses(own).sum() / total, [-7, 4], bounds=[(-20, 0), (0, 20)]).x
        units = np.unique(units, return_inverse=True)[1]
        before, after = np.bincount(units, before), np.bincount(units, losses(curve))
        return curve if after.sum() < (1 - _LEAST_GAIN) * total and clearly_lower(after, before, 2) else None

    def _means(self, scores: np.ndarray) -> np.ndarray:
        if self.targets.dtype != bool:
            return scores
        return expit(scores * [-1, 1]) if scores.shape[1] == 1 else softmax(scores, axis=1)

    def _blend(self, prior: np.ndarray, places: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        counts = fractions * self.weights[places]
        return (prior + np.einsum("ik,iko->io", counts, self.targets[places])) / (
            1 + counts.sum(axis=1)[:, None]
        )


def _fractions(curve: np.ndarray, nearness: np.ndarray) -> np.ndarray:
    return _MOST_WEIGHT * expit(curve[0] + curve[1] * nearness)


def _codes(encoder: TableEncoder, X: np.ndarray) -> np.ndarray:
    """Of the columns that vary, without target statistics."""
    assert encoder.gaps is not None
    columns = np.unique(encoder.owners[encoder.owners < encoder.gaps.rates.shape[1]]).tolist()
    found = np.empty((len(X), len(columns)))
    for place, column in enumerate(columns):
        if column in encoder.knots:
            found[:, place] = _TOP_RANK * ndtr(np.interp(X[:, column], *encoder.knots[column]))
        else:
            found[:, place] = X[:, column] % 601 * _MOST_APART
    return np.nan_to_num(found, nan=_GAP).round().astype(np.int16)
