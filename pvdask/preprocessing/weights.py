"""Arithmetic on the rows' weights. None stands for a weight of 1 on every row."""

from collections.abc import Sequence

import numpy as np

from pvdask.data.table import Table


def relative_weights(weights: np.ndarray | None) -> tuple[np.ndarray | None, float]:
    """The weights over their mean, and that mean."""
    if weights is None:
        return None, 1.0
    mean = float(weights.mean())
    return weights / mean if np.ptp(weights) else None, mean


def weights_as_counts(weights: np.ndarray | None, pinned: bool) -> np.ndarray | None:
    """How many rows each row counts for against a prior, such as the one that shrinks a column's mean.

    With the hyperparameters `pinned` a weight is a number of repeats, unless the mean is too small for that.
    A search must not depend on the weights' scale, so there the mean is 1.
    """
    relative, mean = relative_weights(weights)
    return weights if pinned and mean > 1 else relative


def effective_rows(weights: np.ndarray) -> float:
    """Kish's effective sample size."""
    return float(weights.sum() ** 2 / np.square(weights).sum())


def take_rows(values: np.ndarray | None, rows: np.ndarray | slice) -> np.ndarray | None:
    return None if values is None else values[rows]


def weights_by_block(table: Table, weights: np.ndarray | None) -> Sequence[np.ndarray | None]:
    return [None] * len(table.parts) if weights is None else table.split(weights)
