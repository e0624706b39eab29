"""The pairwise covariance of columns with gaps, and a test that the gaps are independent and MCAR."""

import numpy as np

from pvdask.data.labelled import Examples, LabelledTable
from pvdask.data.table import Columns
from pvdask.linear.design import Design
from pvdask.preprocessing.moments import ColumnMoments

# A row's conditional mean costs the cube of its entries. Wider tables fill gaps with column means.
MOST_COLUMNS = 500
# A correlation counts against MCAR if it is this strong, and also this many standard errors from zero.
_LEAST_CORRELATION = 0.1
_LEAST_STANDARD_ERRORS = 6
_ROWS_AT_ONCE = 4096


def check_mcar(
    rows: LabelledTable, mean: float, design: Design, moments: ColumnMoments, columns: Columns
) -> tuple[np.ndarray | None, str | None]:
    """Return the features' covariance on complete rows, and the strongest evidence against MCAR, if any.

    `mean` is that of the targets. The moments were measured with the rows' weights as they are.
    """
    rates, total = moments.rates, moments.total
    (squared_weights, squared_targets, squared_lengths), under_masks = rows.reduce(
        "relate-gaps", _mask_sums, rates, mean
    )
    n_rows, deviation = total**2 / squared_weights, np.sqrt(squared_targets / total) or 1
    spreads = np.sqrt(rates * (1 - rates))
    # A mask that is nearly always on, or off, is too far from normal for the test.
    weights = np.divide(1, spreads, out=np.zeros(len(rates)), where=n_rows * spreads**2 >= 10)
    links = [(under_masks * weights / (total * deviation), "gaps in column {} go with the target")]
    covariance = None
    if len(rates) <= MOST_COLUMNS:
        products, pairs, mixed = rows.reduce("pair-columns", _pair_sums, design)
        covariance = _definite_covariance(products, pairs)
        masks = np.triu(pairs / total - np.outer(rates, rates), 1) * np.outer(weights, weights)
        links.append((masks, "columns {} and {} go missing together, or in turn"))
        links.append((mixed * weights[:, None] / total, "gaps in column {} go with the values of {}"))
    correlations, words = max(links, key=lambda link: np.abs(link[0]).max())
    if np.abs(correlations).max() > max(_LEAST_CORRELATION, _LEAST_STANDARD_ERRORS / np.sqrt(n_rows)):
        places = np.unravel_index(np.abs(correlations).argmax(), correlations.shape)
        return covariance, words.format(*(repr(columns.name(int(place))) for place in places))
    if squared_lengths * n_rows / total > (2 * n_rows + 100) * np.square(spreads).sum():
        return covariance, "some rows have far more entries than others"
    return covariance, None


def _mask_sums(examples: Examples, rates: np.ndarray, mean: float) -> tuple[np.ndarray, np.ndarray]:
    """Sums of squares of the weights, the targets and the rows' lengths, and the targets under each mask."""
    block, weights, targets = examples.block, examples.weights, examples.y - mean
    squares = np.stack([weights, targets**2, np.square(block.row_counts - rates.sum())]) @ weights
    return squares, np.bincount(block.indices, (weights * targets)[block.entry_rows], block.n_columns)


def _pair_sums(examples: Examples, design: Design) -> np.ndarray:
    block, weights = examples.block, examples.weights
    sums = np.zeros((3, block.n_columns, block.n_columns))
    for start in range(0, block.n_rows, _ROWS_AT_ONCE):
        features = design.features(block.rows(start, start + _ROWS_AT_ONCE))
        roots = np.sqrt(weights[start : start + _ROWS_AT_ONCE, None]).astype(features.dtype)
        values = features.toarray() * roots
        features.data = np.ones_like(features.data)
        masks = features.toarray() * roots
        sums += values.T @ values, masks.T @ masks, masks.T @ values
    return sums


def _definite_covariance(products: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Shrink correlations that rest on few rows, then lift the eigenvalues that noise pushed down."""
    covariance = products / np.where(pairs > 0, pairs, 1)
    deviations = np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), 1))
    correlations = covariance / np.outer(deviations, deviations) * pairs / (pairs + np.sqrt(len(pairs)))
    np.fill_diagonal(correlations, 1)
    eigenvalues, vectors = np.linalg.eigh(correlations)
    lifted = np.maximum(eigenvalues, max(-eigenvalues.min(), 1e-6))
    return (vectors * lifted) @ vectors.T * np.outer(deviations, deviations)
