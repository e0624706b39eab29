"""How much each column says of the target on its own, so that the kernel can weigh it."""

from dataclasses import replace

import numpy as np

from pvdask.core import tasks
from pvdask.core.block import Block
from pvdask.core.table import Table
from pvdask.kernels.multiply import covary_by_group
from pvdask.solvers.karma.recipe import Recipe
from pvdask.solvers.karma.scaling import Scaling
from pvdask.solvers.moments import ColumnMoments

# A column's relevance is shrunk as if this many more rows had shown none.
_PRIOR_ROWS = 50.0


def learn_relevance(
    table: Table, targets: np.ndarray, folds: np.ndarray, recipe: Recipe, moments: ColumnMoments
) -> list[np.ndarray]:
    """Relevance learnt without each fold in turn, and last from all rows. A row in no fold has −1."""
    scaling = Scaling.of(
        replace(recipe, scaling="centred" if recipe.scaling == "centred" else "standard"), moments
    )
    residuals = (targets - targets.mean(axis=1, keepdims=True)).T
    if recipe.centre_rows:
        means = scaling.totals(table)[2:].T
        residuals = residuals - means @ np.linalg.lstsq(means, residuals)[0]
    each = list(zip(table.split(residuals), table.split(folds + 1), strict=True))
    handles = table.submit("score-columns", _sums, tasks.share(scaling), int(folds.max()) + 2, each=each)
    sums = tasks.gather(handles[:1])[0].astype(float)
    for start in range(1, len(handles), 8):
        sums += np.sum(tasks.gather(handles[start : start + 8]), axis=0, dtype=float)
    total = sums.sum(axis=0)
    return [_relevance(rest, moments.kinds) for rest in (*(total - sums[1:]), total)]


def _sums(block: Block, own: tuple[np.ndarray, np.ndarray], scaling: Scaling, n_groups: int) -> np.ndarray:
    residuals, groups = own
    sums = np.zeros((n_groups, block.n_columns, 2 + residuals.shape[1]))
    covary_by_group(*scaling.apply(block, "float32")[0].arrays, np.ascontiguousarray(residuals), groups, sums)
    return sums


def _relevance(sums: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """The share of the targets that a column explains beyond chance, scaled to a mean of 1 in its kind."""
    count, variance, covariances = sums[:, 0], sums[:, 1], sums[:, 2:]
    chance = np.maximum(variance * (1 + 2 / np.maximum(count, 1)), 1e-12 * variance.max() + 1e-300)
    excess = np.maximum(np.vecdot(covariances, covariances) / chance - 1, 0) / (count + _PRIOR_ROWS)
    return (
        excess
        * (np.bincount(kinds, variance) / np.maximum(np.bincount(kinds, excess * variance), 1e-300))[kinds]
    )
