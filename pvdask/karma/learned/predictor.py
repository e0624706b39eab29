"""A function fitted with the learnt kernel, and its values on new rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from pvdask._loops import learned as loops
from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.io.serialization import saved_as
from pvdask.karma.learned.evidence import cholesky
from pvdask.karma.learned.kernel import LearnedKernel
from pvdask.karma.learned.neighbours import Neighbours
from pvdask.parallel import tasks
from pvdask.preprocessing.encoding import Encoded, TableEncoder
from pvdask.preprocessing.imputation import level_weights

# So many kernel entries at a time stay in the processor's cache.
_TILE_ENTRIES = 2**17
_SLAB_ROWS = 4096
# The shares of the forest's and the warp's variance that `Centres.compressed` may leave out of products.
_LEFT_OUT = (0.02, 0.002)


class _Points(NamedTuple):
    """Rows as the kernel's three terms see them. `norms` has a row for each of the last two."""

    linear: np.ndarray
    forest: np.ndarray
    warp: np.ndarray
    norms: np.ndarray

    def take(self, rows: slice) -> "_Points":
        norms = np.ascontiguousarray(self.norms[:, rows])
        return _Points(self.linear[rows], self.forest[rows], self.warp[rows], norms)


@saved_as("karma-centres")
@dataclass(frozen=True, eq=False)
class Centres:
    """The rows in whose span functions lie. The first few are a Nyström basis of their own."""

    kernel: LearnedKernel
    # As given, since their features would be many times as large.
    rows: np.ndarray
    encoder: TableEncoder
    # The principal axes of the forest and of the warp. Off them, two rows count as unrelated.
    axes: tuple[np.ndarray, np.ndarray] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {own.name: getattr(self, own.name) for own in fields(self)}

    def compressed(self) -> "Centres":
        """Most of a learnt metric lies in a few directions, and products cost as many."""
        axes = []
        for points, share in zip(self._centres[1:3], _LEFT_OUT, strict=True):
            variances, directions = np.linalg.eigh((points.T @ points).astype(float))
            dropped = np.searchsorted(np.cumsum(variances), share * variances.sum())
            axes.append(directions[:, dropped:].astype(np.float32))
        return replace(self, axes=(axes[0], axes[1]))

    @cached_property
    def factor(self) -> np.ndarray:
        """The Cholesky factor of their kernel matrix, whose rows are their own features."""
        centres, features = self._centres, self._encoded.features
        gram = self._nonlinear(centres, centres)
        # A row is at no distance from itself, whatever its gaps.
        np.fill_diagonal(gram, self.kernel.amplitudes[1:3].sum())
        gram += features @ centres.linear.T + np.float32(1)
        return cholesky(gram, 1e-4 * float(gram.diagonal().mean()))

    def entries(self, rows: Encoded, out: np.ndarray) -> np.ndarray:
        """Fill `out` with K(rows, as many centres as it has columns)."""
        centres = self._centres.take(slice(out.shape[1]))
        np.matmul(rows.features, centres.linear.T, out=out)
        for own, tile in self._tiles(rows, centres):
            out[own] += tile + np.float32(1)
        return out

    def features(self, rows: Encoded, out: np.ndarray) -> np.ndarray:
        """Fill `out` with Nyström features, on as many centres as it has columns."""
        count = out.shape[1]
        return whiten(np.asfortranarray(self.factor[:count, :count]), self.entries(rows, out))

    def unwhiten(self, weights: np.ndarray) -> np.ndarray:
        """From weights on the features, with the shape (at most the centres, outputs), to coefficients."""
        padded = np.pad(weights, ((0, len(self.rows) - len(weights)), (0, 0))).astype(np.float32)
        return solve_triangular(self.factor, padded, trans="T", lower=True, check_finite=False)

    def multiply(self, rows: Encoded, coefficients: np.ndarray) -> np.ndarray:
        # In float64, so that a row's prediction does not depend on the rows beside it.
        rows, centres = Encoded(*(part.astype(float) for part in rows)), self._precise_centres
        sums = np.linalg.multi_dot([rows.features, centres.linear.T, coefficients])
        sums += np.ones(len(coefficients)) @ coefficients
        for own, tile in self._tiles(rows, centres):
            sums[own] += tile @ coefficients
        return sums

    def gradient(
        self, rows: Encoded, coefficients: np.ndarray, slopes: Callable[[slice, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Kᵀ·slopes(K·coefficients), with each entry computed once. The function gets some rows' scores."""
        linear, single = self._precise_centres.linear, coefficients.astype(np.float32)
        scores = rows.features @ (linear.T @ single).astype(np.float32) + single.sum(axis=0, dtype=float)
        total, found = np.zeros(coefficients.shape), np.empty(scores.shape, np.float32)
        for own, tile in self._tiles(rows, self._centres):
            found[own] = slopes(own, scores[own] + _narrow_product(tile, single))
            total += _narrow_product(tile.T, found[own])
        return total + linear @ (rows.features.T @ found) + found.sum(axis=0, dtype=float)

    @cached_property
    def _encoded(self) -> Encoded:
        return self.encoder.encode(self.rows)

    @cached_property
    def _centres(self) -> _Points:
        """They carry the linear term's weights for both sides."""
        points, kernel = self._points(self._encoded), self.kernel
        linear = points.linear * (kernel.amplitudes[0] * kernel.weights[0] ** 2)
        # In this order, BLAS multiplies a few rows by them without first copying them.
        return _Points(linear, np.asfortranarray(points.forest), np.asfortranarray(points.warp), points.norms)

    @cached_property
    def _precise_centres(self) -> _Points:
        return _Points(*(part.astype(float) for part in self._centres))

    def _points(self, rows: Encoded) -> _Points:
        forest, warp = rows.features * self.kernel.weights[1], rows.features @ self.kernel.summing
        norms = np.stack([np.vecdot(forest, forest), np.vecdot(warp, warp) + self.kernel.variances(rows)])
        if self.axes:
            forest, warp = forest @ self.axes[0], warp @ self.axes[1]
        return _Points(rows.features, forest, warp, norms)

    def _tiles(self, rows: Encoded, centres: _Points) -> Iterator[tuple[slice, np.ndarray]]:
        """The nonlinear terms, some rows at a time, in the precision of the rows."""
        # With many axes the products cost more than the cache saves, and they want taller tiles.
        height = max(_TILE_ENTRIES // len(centres.linear), 32, min(2 * centres.forest.shape[1], 256))
        for first in range(0, len(rows.lost), _SLAB_ROWS):
            points = self._points(rows.take(slice(first, first + _SLAB_ROWS)))
            for start in range(0, len(points.linear), height):
                tile = self._nonlinear(points.take(slice(start, start + height)), centres)
                yield slice(first + start, first + start + len(tile)), tile

    def _nonlinear(self, x: _Points, z: _Points) -> np.ndarray:
        tile = x.forest @ z.forest.T
        loops.entries(tile, x.warp @ z.warp.T, x.norms, z.norms, self.kernel.amplitudes.astype(tile.dtype))
        return tile


def whiten(factor: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """From entries against the centres to Nyström features, in place."""
    return solve_triangular(factor, entries.T, lower=True, overwrite_b=True, check_finite=False).T


def _narrow_product(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """BLAS multiplies a vector without first copying the matrix."""
    return (matrix @ columns[:, 0])[:, None] if columns.shape[1] == 1 else matrix @ columns


@saved_as("karma-learned-objective")
@dataclass(frozen=True, eq=False)
class Objective:
    """What the function for rows as they come should minimise, if it gets more rows."""

    loss: str
    ridge: float
    # The targets' mean and deviation, which the loss takes out.
    shift: float
    scale: float
    # How much of that function is in each level's.
    shares: np.ndarray


@saved_as("karma-learned-predictor")
@dataclass(frozen=True, eq=False)
class LearnedPredictor:
    """One kernel expansion for each level of loss. A row gets those of the two levels nearest to its own."""

    centres: Centres
    # Shapes (centres, levels, outputs) and (levels, outputs).
    coefficients: np.ndarray
    intercepts: np.ndarray
    # What a row with no entries gets.
    baseline: np.ndarray
    objective: Objective
    limits: tuple[float, float] = (-np.inf, np.inf)
    neighbours: Neighbours | None = None

    def covers(self, other: object) -> bool:
        """Whether its kernel entries serve another function, which has the same training rows and seed."""
        return (
            isinstance(other, LearnedPredictor)
            and np.array_equal(self.centres.kernel.weights, other.centres.kernel.weights)
            and np.array_equal(self.centres.rows, other.centres.rows, equal_nan=True)
        )

    def submit(self, table: Table, covered: Sequence["LearnedPredictor"] = ()) -> list[tasks.Handle]:
        """For each block, a task that gives its scores, rows × outputs: its own, then those of `covered`."""
        return table.submit("predict-kernel", _scores, tasks.broadcast((self, *covered)))


def slabs(block: Block) -> Iterator[tuple[slice, np.ndarray]]:
    """Dense rows, a few at a time, since their features are many times their size."""
    for start in range(0, block.n_rows, _SLAB_ROWS):
        yield slice(start, start + _SLAB_ROWS), block.rows(start, start + _SLAB_ROWS).to_dense().astype(float)


def _scores(block: Block, functions: tuple[LearnedPredictor, ...]) -> np.ndarray:
    centres, coefficients = (
        functions[0].centres,
        np.concatenate([own.coefficients for own in functions], axis=2),
    )
    found = np.empty((block.n_rows, coefficients.shape[2]))
    for own, X in slabs(block):
        rows = centres.encoder.transform(X)
        sums = centres.multiply(rows, coefficients.reshape(len(coefficients), -1))
        sums = sums.reshape(len(X), *coefficients.shape[1:]) + np.hstack([f.intercepts for f in functions])
        pieces = np.split(np.einsum("il,ilo->io", level_weights(rows.lost), sums), len(functions), axis=1)
        # Functions that share centres share their neighbours too.
        if (neighbours := functions[0].neighbours) is not None:
            near = neighbours.search(centres.encoder, X, rows.lost)
            pieces = [neighbours.adjust(piece, *near, rows.lost) for piece in pieces]
        found[own] = np.hstack(pieces)
    found[block.row_counts == 0] = np.concatenate([own.baseline for own in functions])
    pieces = np.split(found, len(functions), axis=1)
    return np.hstack([np.clip(piece, *own.limits) for piece, own in zip(pieces, functions, strict=True)])
