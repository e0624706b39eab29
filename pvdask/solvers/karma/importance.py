"""How much each feature matters to a fitted kernel function."""

from dataclasses import replace

import numpy as np

from pvdask.core import tasks
from pvdask.core.block import Block
from pvdask.core.table import Table
from pvdask.kernels.multiply import sum_by_column
from pvdask.solvers.karma.kernel import Kernel
from pvdask.solvers.karma.linear_part import LinearRows


def feature_effects(table: Table, kernel: Kernel, coefficients: np.ndarray) -> np.ndarray:
    """How far each feature's value and presence move the function's first-order term, over training rows."""
    formula = kernel.formula
    slope = formula.base_polynomial[1] * (formula.gamma if formula.decay else 1)
    first_order = replace(formula, base_polynomial=np.array([0, slope]), decay=None)
    shared, each = tasks.share(replace(kernel, formula=first_order)), table.split(coefficients.T)
    weights, squares = (
        sum(parts) for parts in zip(*table.map("weigh-columns", _sums, shared, each=each), strict=True)
    )
    squares[:, 1] *= 1 - kernel.scaling.frequencies
    return np.sqrt(((weights[:-1] ** 2).sum(axis=2) * squares).sum(axis=1))[: table.n_columns]


def _sums(block: Block, coefficients: np.ndarray, kernel: Kernel) -> tuple[np.ndarray, np.ndarray]:
    rows = LinearRows.of(block, kernel)
    scaled = rows.scaled
    by_row = np.ascontiguousarray(rows.scales[:, :2, None] ** 2)
    squares = sum_by_column(scaled.indptr, scaled.indices, scaled.values**2, by_row, scaled.n_columns)
    return rows.accumulate(coefficients.T).astype(float), squares[:, :, 0].astype(float)
