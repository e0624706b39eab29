"""The pairwise covariance of columns with gaps, and a test that the gaps are independent and MCAR."""

import numpy as np

from pvdask.data.block import Block
from pvdask.data.table import Columns, Table
from pvdask.linear.design import Design
from pvdask.preprocessing.moments import ColumnMoments
from pvdask.preprocessing.weights import (
    effective_rows,
)

# A row's conditional mean costs the cube of its entries. Wider tables fill gaps with column means.
MOST_COLUMNS = 500
# A correlation counts against MCAR if it is this strong, and also this many standard errors from zero.
_LEAST_CORRELATION = 0.1
_LEAST_STANDARD_ERRORS = 6
_ROWS_AT_ONCE = 4096


def check_mcar(
    table: Table,
    targets: np.ndarray,
    design: Design,
    moments: ColumnMoments,
    columns: Columns,
    row_weights: np.ndarray | None = None,
) -> tuple[np.ndarray | None, str | None]:
    """Return the features' covariance on complete rows, and the strongest evidence against MCAR, if any."""
    row_weights = np.ones(table.n_rows) if row_weights is None else row_weights
    rates, total, n_rows = moments.rates, moments.total, effective_rows(row_weights)
    spreads = np.sqrt(rates * (1 - rates))
    # A mask that is nearly always on, or off, is too far from normal for the test.
    weights = np.divide(1, spreads, out=np.zeros(len(rates)), where=n_rows * spreads**2 >= 10)
    scaled = targets / (np.sqrt(np.average(targets**2, weights=row_weights)) or 1)
    each = list(zip(table.split(scaled), table.split(row_weights), strict=True))
    sums = table.reduce("relate-gaps", _mask_sums, rates, each=each)
    links = [(sums[1:] * weights / total, "gaps in column {} go with the target")]
    covariance = None
    if table.n_columns <= MOST_COLUMNS:
        products, pairs, mixed = table.reduce(
            "pair-columns", _pair_sums, design, each=table.split(row_weights)
        )
        covariance = _definite_covariance(products, pairs)
        masks = np.triu(pairs / total - np.outer(rates, rates), 1) * np.outer(weights, weights)
        links.append((masks, "columns {} and {} go missing together, or in turn"))
        links.append((mixed * weights[:, None] / total, "gaps in column {} go with the values of {}"))
    correlations, words = max(links, key=lambda link: np.abs(link[0]).max())
    if np.abs(correlations).max() > max(_LEAST_CORRELATION, _LEAST_STANDARD_ERRORS / np.sqrt(n_rows)):
        places = np.unravel_index(np.abs(correlations).argmax(), correlations.shape)
        return covariance, words.format(*(repr(columns.name(int(place))) for place in places))
    if sums[0] * n_rows / total > (2 * n_rows + 100) * np.square(spreads).sum():
        return covariance, "some rows have far more entries than others"
    return covariance, None


def _mask_sums(block: Block, own: tuple[np.ndarray, np.ndarray], rates: np.ndarray) -> np.ndarray:
    """The squared deviations of the rows' lengths, then the targets' sum under each mask."""
    targets, weights = own
    under_masks = np.bincount(block.indices, (weights * targets)[block.entry_rows], block.n_columns)
    return np.concatenate([[weights @ np.square(block.row_counts - rates.sum())], under_masks])


def _pair_sums(block: Block, weights: np.ndarray, design: Design) -> np.ndarray:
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
