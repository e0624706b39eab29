"""A kernel ridge regression for each item, on its raters' residuals, with the item left out of the kernel.

The raters come from a pool of the most active users, whose KARMA products are computed once for all items.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from dask.sizeof import sizeof
from dask.utils import format_bytes
from scipy.linalg.lapack import sposv

from pvdask._loops.panels import Panel
from pvdask._loops.recommender import compare_few, expand_all, expand_pairs, without_item
from pvdask.data.block import Block
from pvdask.exceptions import InputError, RunError
from pvdask.io.serialization import saved_as
from pvdask.karma.kernel import Kernel
from pvdask.karma.params import KernelParams
from pvdask.karma.scaling import Scaling
from pvdask.parallel import tasks
from pvdask.preprocessing.moments import ColumnMoments
from pvdask.recommender.ratings import FEW_USERS, Ratings, less_item_biases, transpose, with_values

# Rows come less their items' biases, so centring them leaves the residuals from both biases.
_KERNEL_PARAMS = KernelParams(
    centre_rows=True, cosine=1.0, overlap="cosine", mask_weight=0.75, mean_weight=0.05
)
_DTYPE = "float32"
_ROWS_AT_ONCE = 1024
# Products and overlaps in float32, held twice while their pieces are joined, in half a worker's memory.
_BYTES_A_PAIR, _MEMORY_SHARE = 16, 0.5
# A task's work is the sum over its items of the squared number of raters.
_WORK_A_TASK = 5e7
_LEAST_TASKS = 4


@dataclass(frozen=True, eq=False)
class PoolProducts:
    """Products and overlaps as rows × pool, and each row's totals from Scaling.apply."""

    products: np.ndarray
    overlaps: np.ndarray
    totals: np.ndarray


sizeof.register(PoolProducts, lambda compared: 2 * compared.products.nbytes)


@saved_as("items-pool")
@dataclass(frozen=True, eq=False)
class Pool:
    # The most active first. Values are standardised ratings less their items' biases.
    users: Block
    totals: np.ndarray
    scaling: Scaling

    @classmethod
    def of(cls, ratings: Ratings, item_biases: np.ndarray, size: int) -> "Pool":
        _check_room(min(size, ratings.by_user.n_rows))
        residuals = ratings.by_user.submit("less-biases", less_item_biases, tasks.broadcast(item_biases))
        table = ratings.by_user.with_blocks(residuals)
        # No one with fewer ratings than this can be among the most active.
        least = max(int((np.cumsum(ratings.count_frequencies[::-1]) >= size).sum()) - 1, 0)
        active = table.submit("find-active", _most_active, size, least)
        [users] = tasks.gather([tasks.submit_reduce(active, partial(_most_active_of, size=size))])
        scaling = Scaling.of(_KERNEL_PARAMS, ColumnMoments.of(table))
        return cls(users, scaling.apply(users, _DTYPE)[1], scaling)

    def kernel(self, degree: int) -> Kernel:
        return Kernel.fit(replace(_KERNEL_PARAMS, degree=degree), self.scaling, self.totals, _DTYPE)

    @cached_property
    def residuals_by_item(self) -> Block:
        return transpose(self.scaling.apply(self.users, _DTYPE)[0])

    def compare(self, block: Block) -> PoolProducts:
        scaled, totals = self.scaling.apply(block, _DTYPE)
        if block.n_rows <= FEW_USERS:
            both = compare_few(*scaled.arrays, *self.residuals_by_item.arrays, self.users.n_rows)
            return PoolProducts(both[..., 0].copy(), both[..., 1].copy(), totals)
        pool = self._panel(self.scaling.apply(self.users, _DTYPE)[0])
        products, overlaps = self.scaling.tiers.products(self._panel(scaled), pool)
        return PoolProducts(products, overlaps, totals)

    def entries(self, kernel: Kernel, compared: PoolProducts) -> np.ndarray:
        out = np.empty_like(compared.products)
        if kernel not in self._summaries:
            self._summaries[kernel] = kernel.summary(self.totals).astype(_DTYPE)
        x, z = kernel.summary(compared.totals).astype(_DTYPE), self._summaries[kernel]
        kernel.formula.write(compared.products, compared.overlaps, x, z, out)
        return out

    def compare_own(self) -> tasks.Handle:
        """The pool's products with itself, held by the workers."""
        shared = tasks.broadcast(self)
        pieces = [
            tasks.submit("compare-pool", _compare_rows, shared, rows) for rows in batches(self.users.n_rows)
        ]
        return tasks.submit("join-pool", _stacked, pieces)

    @cached_property
    def _summaries(self) -> dict[Kernel, np.ndarray]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """Cached arrays are left out, since recomputing them is quicker than sending them."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _panel(self, scaled: Block) -> Panel:
        return self.scaling.tiers.panel(scaled.arrays, np.empty((0, scaled.n_rows)))


def batches(n_rows: int, size: int = _ROWS_AT_ONCE) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + size, n_rows)) for start in range(0, n_rows, size))


def _most_active(block: Block, size: int, least: int = 0) -> Block:
    """Ties go to the earlier user."""
    order = np.argsort(-block.row_counts, kind="stable")[:size]
    return block.take(order[block.row_counts[order] >= least])


def _most_active_of(blocks: list[Block], size: int) -> Block:
    return _most_active(Block.stack(blocks), size)


def _check_room(size: int) -> None:
    room = _MEMORY_SHARE * min(worker.memory for worker in tasks.workers())
    if (needed := _BYTES_A_PAIR * size**2) > room:
        fitting = int((room / _BYTES_A_PAIR) ** 0.5)
        raise InputError(
            f"Comparing {size:,} users needs {format_bytes(needed)} on one worker, which can spare "
            f"{format_bytes(room)}.",
            f"Give the workers more memory, or use {fitting} centres.",
            f"Raise --memory-limit, or give --centres {fitting}.",
        )


def _compare_rows(pool: Pool, rows: np.ndarray) -> PoolProducts:
    return pool.compare(pool.users.take(rows))


def _stacked(pieces: list[PoolProducts]) -> PoolProducts:
    return PoolProducts(
        np.vstack([piece.products for piece in pieces]),
        np.vstack([piece.overlaps for piece in pieces]),
        np.hstack([piece.totals for piece in pieces]),
    )


@dataclass(frozen=True)
class RidgeParams:
    degree: int
    alpha: float


@saved_as("items-ridges")
@dataclass(frozen=True, eq=False)
class Ridges:
    """Every item's dual coefficients. Scores are residuals from the biases."""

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
    def setting(self) -> RidgeParams:
        return RidgeParams(self.kernel.recipe.degree, self.alpha)


def fit_ridges(
    pool: Pool, compared: tasks.Handle, settings: Sequence[RidgeParams], most_raters: int, items: np.ndarray
) -> list[Ridges]:
    """One result a setting. Only the items at which the boolean array `items` is true get coefficients."""
    raters = pool.residuals_by_item
    ranks = np.arange(len(raters.indices)) - np.repeat(raters.indptr[:-1], raters.row_counts)
    raters = raters.keep((ranks < most_raters) & np.repeat(items, raters.row_counts))
    kernels = {setting.degree: pool.kernel(setting.degree) for setting in settings}
    work = np.cumsum(raters.row_counts**2.0 + 1) * len(settings)
    borders = np.flatnonzero(np.diff(work // min(_WORK_A_TASK, work[-1] / _LEAST_TASKS))) + 1
    shared = tasks.broadcast((kernels, settings))
    calls = ((raters.take(batch), compared, shared) for batch in np.split(np.arange(len(items)), borders))
    solved = np.hstack(tasks.run_each("fit-items", _fit_batch, calls))
    return [
        Ridges(kernels[setting.degree], setting.alpha, with_values(raters, coefficients))
        for setting, coefficients in zip(settings, solved, strict=True)
    ]


def _fit_batch(
    batch: Block, pool: PoolProducts, shared: tuple[dict[int, Kernel], Sequence[RidgeParams]]
) -> np.ndarray:
    kernels, settings = shared
    solved = np.empty((len(settings), len(batch.values)), np.float32)
    for item in np.flatnonzero(batch.row_counts):
        span = slice(batch.indptr[item], batch.indptr[item + 1])
        raters, residuals = batch.indices[span], batch.values[span]
        products, overlaps = without_item(pool.products, pool.overlaps, raters, residuals)
        totals = pool.totals[:, raters]
        totals[0], totals[1] = np.maximum(totals[0] - residuals**2, 0), totals[1] - 1
        gram = np.empty_like(products)
        for number, setting in enumerate(settings):
            kernel = kernels[setting.degree]
            summary = np.ascontiguousarray(kernel.summary(totals), np.float32)
            kernel.formula.write(products, overlaps, summary, summary, gram)
            solved[number, span] = _solve(gram, setting.alpha, residuals)
    return solved


def _solve(gram: np.ndarray, alpha: float, residuals: np.ndarray) -> np.ndarray:
    """Solve the ridge system by Cholesky factorisation, overwriting `gram`."""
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
