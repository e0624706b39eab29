"""A function fitted with the learnt kernel, and its values on new rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular

from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.io.serialization import saved_as
from pvdask.karma.learned.evidence import cholesky
from pvdask.karma.learned.kernel import Embedded, LearnedKernel
from pvdask.parallel import tasks
from pvdask.preprocessing.encoding import Encoded, TableEncoder
from pvdask.preprocessing.imputation import level_weights

# So many kernel entries at a time stay in the processor's cache.
_TILE_ENTRIES = 2**19
_SLAB_ROWS = 8192


@saved_as("karma-centres")
@dataclass(frozen=True, eq=False)
class Centres:
    """The rows in whose span functions lie. The first few are a Nyström basis of their own."""

    kernel: LearnedKernel
    # As given, since their features would be many times as large.
    rows: np.ndarray
    encoder: TableEncoder

    def __getstate__(self) -> dict[str, object]:
        return {"kernel": self.kernel, "rows": self.rows, "encoder": self.encoder}

    @cached_property
    def embedded(self) -> Embedded:
        return self.kernel.embed(self.encoder.encode(self.rows))

    @cached_property
    def factor(self) -> np.ndarray:
        """The Cholesky factor of their kernel matrix, whose rows are their own features."""
        gram = self.kernel.terms(self.embedded, self.embedded).total()
        return cholesky(gram, 1e-4 * float(gram.diagonal().mean()))

    def tiles(self, rows: Encoded, count: int | None = None) -> Iterator[tuple[slice, np.ndarray]]:
        """K(rows, the first `count` centres), some rows at a time, in the precision of the rows."""
        centres = Embedded(*(part[:count].astype(rows.features.dtype, copy=False) for part in self.embedded))
        height = max(_TILE_ENTRIES // len(centres.linear), 256)
        for start in range(0, len(rows.lost), height):
            own = slice(start, start + height)
            yield own, self.kernel.terms(self.kernel.embed(rows.take(own)), centres).total()

    def features(self, rows: Encoded, out: np.ndarray) -> np.ndarray:
        """Fill `out` with Nyström features, on as many centres as it has columns."""
        count = out.shape[1]
        for own, tile in self.tiles(rows, count):
            out[own] = tile
        factor = np.asfortranarray(self.factor[:count, :count])
        return solve_triangular(factor, out.T, lower=True, overwrite_b=True, check_finite=False).T

    def unwhiten(self, weights: np.ndarray) -> np.ndarray:
        """From weights on the features, with the shape (at most the centres, outputs), to coefficients."""
        padded = np.pad(weights, ((0, len(self.rows) - len(weights)), (0, 0))).astype(np.float32)
        return solve_triangular(self.factor, padded, trans="T", lower=True, check_finite=False)

    def multiply(self, rows: Encoded, coefficients: np.ndarray) -> np.ndarray:
        # In float64, so that a row's prediction does not depend on the rows beside it.
        rows = Encoded(*(part.astype(float) for part in rows))
        return np.vstack([tile @ coefficients for _, tile in self.tiles(rows)])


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
    limits: tuple[float, float] = (-np.inf, np.inf)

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
        found[own] = np.einsum("il,ilo->io", level_weights(rows.lost), sums)
    found[block.row_counts == 0] = np.concatenate([own.baseline for own in functions])
    pieces = np.split(found, len(functions), axis=1)
    return np.hstack([np.clip(piece, *own.limits) for piece, own in zip(pieces, functions, strict=True)])
