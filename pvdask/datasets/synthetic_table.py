"""A tall table of noisy views of a few latent factors, with gaps, and a target that is not linear in them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

ROWS_A_PART = 2**18
_FACTORS = 6
_COLUMN_NOISE, _TARGET_NOISE = 0.3, 0.5
_MISSING_CELLS, _MISSING_TARGETS = 0.5, 0.05


@dataclass(frozen=True)
class SyntheticTable:
    """The seed alone fixes the mix and the target's function, so tables of any length share them."""

    n_rows: int
    n_columns: int
    n_classes: int | None
    seed: int

    @property
    def n_parts(self) -> int:
        return -(-self.n_rows // ROWS_A_PART)

    def part(self, number: int) -> tuple[pa.Table, pa.Table]:
        """Some rows, and the `row` and true `target` of those among them that have no target."""
        first = number * ROWS_A_PART
        size = min(ROWS_A_PART, self.n_rows - first)
        random = np.random.default_rng([self.seed, 1, number])
        factors = random.standard_normal((_FACTORS, size), np.float32)
        mix = np.random.default_rng([self.seed, 0, 0]).standard_normal((self.n_columns, _FACTORS))
        columns = {}
        for place, weights in enumerate((mix / _FACTORS**0.5).astype(np.float32), 1):
            values = _mixed(weights, factors) + _COLUMN_NOISE * random.standard_normal(size, np.float32)
            columns[f"x{place}"] = pa.array(values, mask=random.random(size, np.float32) < _MISSING_CELLS)
        targets, hidden = self._targets(factors, random), random.random(size) < _MISSING_TARGETS
        columns["target"] = targets.take(pa.array(np.arange(size), mask=hidden))
        truth = {"row": first + np.flatnonzero(hidden), "target": targets.filter(hidden)}
        return pa.table(columns), pa.table(truth)

    def _targets(self, factors: np.ndarray, random: np.random.Generator) -> pa.Array:
        size = factors.shape[1]
        if self.n_classes is None:
            return pa.array(_response(factors) + _TARGET_NOISE * random.standard_normal(size, np.float32))
        # Each class sees the factors through a rotation of its own. Gumbel noise draws from the softmax.
        best, chosen = np.full(size, -np.inf), np.zeros(size, np.int64)
        for label in range(self.n_classes):
            draws = np.random.default_rng([self.seed, 2, label]).standard_normal((_FACTORS, _FACTORS))
            rotation = np.linalg.qr(draws)[0].astype(np.float32)
            score = _response(np.array([_mixed(row, factors) for row in rotation])) + random.gumbel(size=size)
            best, chosen = np.maximum(best, score), np.where(score > best, label, chosen)
        return pa.array([f"class_{label + 1}" for label in range(self.n_classes)]).take(chosen)


def _mixed(weights: np.ndarray, factors: np.ndarray) -> np.ndarray:
    # A matrix product would round differently with each BLAS.
    return (weights[:, None] * factors).sum(0)


def _response(z: np.ndarray) -> np.ndarray:
    """A product, a wave, a kink, a step and a slope, so that neither smooth models nor trees fit it all."""
    return z[0] * z[1] + np.sin(2 * z[2]) + np.abs(z[3]) + 1.5 * (z[4] > 0.5).astype(z.dtype) + 0.7 * z[5]
