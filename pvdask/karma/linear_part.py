"""The kernel's linear part as explicit features: a row's values, its mask and its mean."""

from dataclasses import dataclass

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
