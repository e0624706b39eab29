"""A kernel ridge regression for each item, on its raters' residuals, with the item left out of the kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import sposv

from pvdask._loops.raters import expand_all, expand_pairs, without_item
from pvdask.data.block import Block
from pvdask.exceptions import RunError
from pvdask.io.serialization import saved_as
from pvdask.karma.kernel import Kernel
from pvdask.parallel import tasks
from pvdask.recommender.pool import Compared, Pool
from pvdask.recommender.ratings import with_values

# Squared raters, summed over the items of one task.
_WORK_A_TASK = 5e7
_LEAST_TASKS = 4


@dataclass(frozen=True)
class Setting:
    degree: int
    alpha: float


@saved_as("items-ridges")
@dataclass(frozen=True, eq=False)
class Ridges:
    """Scores are residuals from the biases."""

    kernel: Kernel
    alpha: float
    # Items × pool.
    coefficients: Block

    def pair_scores(self, entries: np.ndarray, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
        """`entries` is the kernel between some users and the pool."""
        return expand_pairs(*self.coefficients.arrays, entries, rows, items)

    def all_scores(self, entries: np.ndarray) -> np.ndarray:
        return expand_all(*self.coefficients.arrays, entries)

    @property
    def setting(self) -> Setting:
        return Setting(self.kernel.recipe.degree, self.alpha)


def fit_ridges(
    pool: Pool, compared: tasks.Handle, settings: Sequence[Setting], most_raters: int, items: np.ndarray
) -> list[Ridges]:
    """One result a setting. Only the items at which the boolean array `items` is true get coefficients."""
    raters = pool.residuals_by_item()
    ranks = np.arange(len(raters.indices)) - np.repeat(raters.indptr[:-1], raters.row_counts)
    raters = raters.keep((ranks < most_raters) & np.repeat(items, raters.row_counts))
    kernels = {setting.degree: pool.kernel(setting.degree) for setting in settings}
    work = np.cumsum(raters.row_counts**2.0 + 1) * len(settings)
    borders = np.flatnonzero(np.diff(work // min(_WORK_A_TASK, work[-1] / _LEAST_TASKS))) + 1
    shared = tasks.broadcast((kernels, settings))
    batches = ((raters.take(batch), compared, shared) for batch in np.split(np.arange(len(items)), borders))
    solved = np.hstack(tasks.run_each("fit-items", _fit_batch, batches))
    return [
        Ridges(kernels[setting.degree], setting.alpha, with_values(raters, own))
        for setting, own in zip(settings, solved, strict=True)
    ]


def _fit_batch(
    batch: Block, pool: Compared, shared: tuple[dict[int, Kernel], Sequence[Setting]]
) -> np.ndarray:
    kernels, settings = shared
    solved = np.empty((len(settings), len(batch.values)), np.float32)
    for item in np.flatnonzero(batch.row_counts):
        own = slice(batch.indptr[item], batch.indptr[item + 1])
        raters, residuals = batch.indices[own], batch.values[own]
        products, overlaps = without_item(pool.products, pool.overlaps, raters, residuals)
        totals = pool.totals[:, raters]
        totals[0], totals[1] = np.maximum(totals[0] - residuals**2, 0), totals[1] - 1
        gram = np.empty_like(products)
        for number, setting in enumerate(settings):
            kernel = kernels[setting.degree]
            summary = np.ascontiguousarray(kernel.summary(totals), np.float32)
            kernel.formula.write(products, overlaps, summary, summary, gram)
            solved[number, own] = _solve(gram, setting.alpha, residuals)
    return solved


def _solve(gram: np.ndarray, alpha: float, residuals: np.ndarray) -> np.ndarray:
    """It overwrites `gram`."""
    # Rounding can leave a singular kernel slightly indefinite.
    gram.flat[:: len(gram) + 1] += max(alpha, 1e-5 * np.trace(gram), 1e-3)
    _, coefficients, failed = sposv(gram.T, residuals, lower=True, overwrite_a=True)
    if failed:
        raise RunError(
            "An item's kernel could not be solved.",
            "Raise alpha, or lower the degree.",
            "Raise --alpha, or lower --degree.",
        )
    return coefficients
