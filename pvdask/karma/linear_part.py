"""The kernel's linear part as explicit features: a row's values, its mask and its mean."""

from dataclasses import dataclass, replace

import numpy as np
from dask.sizeof import sizeof

from pvdask._loops import karma, multiply
from pvdask.data.block import Block
from pvdask.karma.kernel import Kernel


@dataclass(frozen=True, eq=False)
class LinearRows:
    """Weights are columns × 2 × vectors, for values and mask, with one more column that serves the mean."""

    scaled: Block
    # Rows × 3: what multiplies a row's values, its mask, and the feature of its mean.
    scales: np.ndarray
    overlap_weights: np.ndarray
    # Each row's kernel with itself, less the linear part.
    rest_diagonal: np.ndarray

    @classmethod
    def of(cls, block: Block, kernel: Kernel) -> "LinearRows":
        scaled, totals = kernel.scaling.apply(block, kernel.dtype)
        summary, linear = kernel.summary(totals), kernel.formula.linear_part
        weights = linear.overlap_polynomial[0] * np.array(
            [linear.base_polynomial[1], *linear.channel_weights]
        )
        scales = summary[[karma.VALUE_SCALE, karma.OVERLAP_SCALE, karma.ROW_MEAN]].T * np.sqrt(weights)
        rest = kernel.diagonal(totals) - linear.diagonal(summary, totals[1])
        return cls(scaled, scales.astype(kernel.dtype), kernel.scaling.overlap_weights, rest)

    @classmethod
    def stack(cls, parts: list["LinearRows"]) -> "LinearRows":
        scales, rest = (
            np.concatenate([getattr(p, name) for p in parts]) for name in ("scales", "rest_diagonal")
        )
        return cls(Block.stack([part.scaled for part in parts]), scales, parts[0].overlap_weights, rest)

    def take(self, rows: np.ndarray) -> "LinearRows":
        return replace(
            self,
            scaled=self.scaled.take(rows),
            scales=self.scales[rows],
            rest_diagonal=self.rest_diagonal[rows],
        )

    def dense(self, places: np.ndarray) -> np.ndarray:
        """Rows × features, for these ascending places in the flattened columns × 2."""
        columns, channels = np.divmod(places, 2)
        wanted, order = np.unique(columns, return_inverse=True)
        numbers = np.full(self.scaled.n_columns + 1, -1)
        numbers[wanted] = np.arange(len(wanted))
        values = self.scaled.renumber(numbers[:-1], len(wanted)).to_dense()[:, order]
        roots = np.sqrt(np.append(self.overlap_weights, 0)[columns], dtype=values.dtype)
        found = np.where(np.isnan(values), 0, np.where(channels, roots, values)) * self.scales[:, channels]
        found[:, columns == self.scaled.n_columns] = self.scales[:, 2:]
        return found

    def squares(self, weights: np.ndarray | None) -> np.ndarray:
        """Each feature's weighted sum of squares, as columns × 2."""
        by_row = self.scales**2 if weights is None else self.scales**2 * weights[:, None]
        scaled, pairs = self.scaled, np.ascontiguousarray(by_row[:, :2, None], self.scales.dtype)
        sums = multiply.sum_by_column(
            scaled.indptr, scaled.indices, scaled.values**2, pairs, scaled.n_columns + 1
        )
        sums[:-1, 1, 0] *= self.overlap_weights
        sums[-1, 0] = by_row[:, 2].sum()
        return sums[:, :, 0]

    def accumulate(self, vectors: np.ndarray) -> np.ndarray:
        """The weights that coefficients on these rows amount to. `vectors` has the shape (outputs, rows)."""
        by_row = np.ascontiguousarray(self.scales[:, :2, None] * vectors.T[:, None], self.scales.dtype)
        weights = multiply.sum_by_column(*self.scaled.arrays, by_row, self.scaled.n_columns + 1)
        weights[:-1, 1] *= self.overlap_weights[:, None]
        weights[-1, 0] = vectors @ self.scales[:, 2]
        return weights

    def multiply(self, weights: np.ndarray) -> np.ndarray:
        sums = multiply.sum_by_row(*self.scaled.arrays, np.ascontiguousarray(weights, self.scales.dtype))
        from_entries = (sums * self.scales[:, :2, None]).sum(axis=1).T
        return from_entries + np.outer(weights[-1, 0], self.scales[:, 2])


sizeof.register(LinearRows, lambda rows: rows.scaled.nbytes + rows.scales.nbytes)
