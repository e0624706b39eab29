"""The learnt kernel on encoded rows, and its gradient with respect to its own weights.

    k(x, z) = 1 + a·⟨Lx, Lz⟩ + b·exp(−‖Mx − Mz‖²) + c·exp(−√(‖Wx − Wz‖² + vₓ + v_z))

L and M weigh each feature. The first term is an additive model. The second, on ramps, is close to the
kernel of a random forest. W sums a number's ramps into one monotone warp, and v is the variance that a
row's gaps leave in it, so that rows are alike only as far as they are both observed.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pvdask._loops.learned import GAP, RAMP, VALUE
from pvdask.io.serialization import saved_as
from pvdask.preprocessing.encoding import Encoded, TableEncoder

# The prior deviation of each kind of log weight. A feature's log weight is the sum of five of them.
PRIORS = {"amplitudes": 3.0, "term": 2.0, "kind": 1.0, "column": 0.6, "column by term": 0.35, "feature": 0.4}
# Beyond this an exponential would give subnormal numbers, on which products crawl.
_FARTHEST = 40


class Embedded(NamedTuple):
    linear: np.ndarray
    forest: np.ndarray
    warp: np.ndarray
    variances: np.ndarray


class Terms(NamedTuple):
    linear: np.ndarray
    forest: np.ndarray
    warp: np.ndarray
    distances: np.ndarray

    def total(self) -> np.ndarray:
        total = self.linear + self.forest
        total += self.warp
        total += 1
        return total


@saved_as("karma-learned-kernel")
@dataclass(frozen=True, eq=False)
class LearnedKernel:
    # For each feature: its column, its kind, and its coordinate in the warp.
    owners: np.ndarray
    kinds: np.ndarray
    coordinates: np.ndarray
    # Shape (terms, features): the weights at which all log weights are 0.
    units: np.ndarray
    # Shape (features, lags): each feature's covariance with itself and with the next ones of its coordinate.
    bands: np.ndarray
    # The keys are those of PRIORS. The amplitudes are a, b, c, the factor on v, the noise, and the
    # noise that rows share by being of one group or close in time.
    logs: dict[str, np.ndarray]

    @classmethod
    def start(cls, encoder: TableEncoder, features: np.ndarray) -> "LearnedKernel":
        """Every column weighs alike, and each term has about unit scale."""
        owners, kinds, count = encoder.owners, encoder.kinds, len(encoder.owners)
        coordinates = _numbered(np.where(kinds <= VALUE, owners, -1 - np.arange(count)))
        sizes = np.bincount(coordinates)[coordinates]
        bands = np.zeros((count, sizes.max(initial=1)))
        for lag in range(bands.shape[1]):
            products = np.einsum("ij,ij->j", features[:, lag:], features[:, : count - lag]) / len(features)
            bands[: count - lag, lag] = products * (coordinates[lag:] == coordinates[: count - lag])
        groups = _numbered(2 * owners + (kinds == GAP))
        shapes = [6, (3, 1), (3, 4), groups.max(initial=-1) + 1, (3, groups.max(initial=-1) + 1), (3, count)]
        logs = dict(zip(PRIORS, map(np.zeros, shapes), strict=True))  # type: ignore[arg-type]
        logs["amplitudes"][:] = -1, -1, 0, 0, -1, -1
        kernel = cls(owners, kinds, coordinates, np.ones((3, count)), bands, logs)

        deviations = np.sqrt(bands[:, 0] + 1e-6)
        plain = np.select([kinds == VALUE, kinds == RAMP], [0.5 / deviations, 2 / np.sqrt(sizes)], 1)
        warp = np.select([kinds == VALUE, kinds == RAMP], [0.1 / deviations, 1 / sizes], 1)
        spreads = np.sqrt(np.bincount(coordinates, warp * kernel._covariances(warp)))[coordinates]
        warp = np.where(kinds <= VALUE, warp / np.maximum(spreads, 0.2), warp)
        plain /= np.linalg.norm(plain * deviations) or 1
        return replace(
            kernel, units=np.stack([plain, plain, warp / (np.sqrt(warp @ kernel._covariances(warp)) or 1)])
        )

    @cached_property
    def amplitudes(self) -> np.ndarray:
        return np.exp(self.logs["amplitudes"]).astype(np.float32)

    @property
    def noise(self) -> float:
        """As a share of the targets' variance."""
        return float(self.amplitudes[4]) + 1e-3

    @cached_property
    def weights(self) -> np.ndarray:
        logs = self.logs
        by_column = (logs["column"] + logs["column by term"])[:, self._groups]
        total = logs["term"] + logs["kind"][:, self.kinds] + by_column + logs["feature"]
        return (self.units * np.exp(total)).astype(np.float32)

    @cached_property
    def summing(self) -> np.ndarray:
        """From features to the warp's coordinates."""
        return self.weights[2][:, None] * (self.coordinates[:, None] == np.arange(self._width))

    def variances(self, rows: Encoded) -> np.ndarray:
        """What each row's gaps leave in the warp."""
        return rows.doubts[:, : len(self._column_variances)] @ self._column_variances

    def embed(self, rows: Encoded) -> Embedded:
        linear, forest, _ = self.weights
        scaled = rows.features * linear, rows.features * forest, rows.features @ self.summing
        return Embedded(*scaled, self.variances(rows))

    def terms(self, x: Embedded, z: Embedded) -> Terms:
        """Given one side twice, a row is at no distance from itself, whatever its gaps."""
        linear, forest, distances = (
            x.linear @ z.linear.T,
            _squares(x.forest, z.forest),
            _squares(x.warp, z.warp),
        )
        distances += x.variances[:, None]
        distances += z.variances
        if x is z:
            np.fill_diagonal(distances, 0)
        np.sqrt(distances, out=distances)
        linear *= self.amplitudes[0]
        return Terms(
            linear, _decayed(forest, self.amplitudes[1]), _decayed(distances, self.amplitudes[2]), distances
        )

    def gradient(self, rows: Encoded, x: Embedded, terms: Terms, slopes: np.ndarray) -> dict[str, np.ndarray]:
        """Of a loss whose gradient with respect to the rows' kernel matrix is `slopes`, by `logs`."""
        warp, is_value = self.weights[2], self.kinds != GAP
        by_square = slopes * terms.warp / (-2 * np.maximum(terms.distances, 1e-2))
        np.fill_diagonal(by_square, 0)
        by_variance, by_forest = 2 * by_square.sum(axis=1), -slopes * terms.forest
        along = np.einsum("ij,ij->j", rows.features, _pull(by_square, x.warp)[:, self.coordinates])
        spread = (by_variance @ rows.doubts)[self.owners] * self.amplitudes[3] * is_value
        by_feature = np.stack(
            [
                2 * self.amplitudes[0] * np.einsum("ij,ij->j", x.linear, slopes @ x.linear),
                np.einsum("ij,ij->j", x.forest, _pull(by_forest, x.forest)),
                warp * (along + 2 * self._covariances(warp) * spread),
            ]
        )
        by_column = np.stack([np.bincount(self._groups, own) for own in by_feature])
        amplitudes = [*(np.vdot(slopes, own) for own in terms[:3]), by_variance @ x.variances, 0, 0]
        # The linear term's bandwidth would only repeat its amplitude.
        by_term = by_feature.sum(axis=1, keepdims=True) * [[0], [1], [1]]
        by_kind = np.stack([np.bincount(self.kinds, own, 4) for own in by_feature])
        found = np.array(amplitudes), by_term, by_kind, by_column.sum(axis=0), by_column, by_feature
        return dict(zip(PRIORS, found, strict=True))

    def relevance(self, n_columns: int) -> np.ndarray:
        """Each column's share of the variance that the kernel expects of a function."""
        linear, forest, warp = self.weights.astype(float)
        energies = [
            linear**2 * self.bands[:, 0],
            forest**2 * self.bands[:, 0],
            warp * self._covariances(warp),
        ]
        sizes = self.amplitudes[:3] / [1, 0.5 + energies[1].sum(), 0.5 + energies[2].sum()]
        return np.bincount(self.owners, sizes @ energies, n_columns)

    @cached_property
    def _groups(self) -> np.ndarray:
        """A column's flag is weighed apart from its value."""
        return _numbered(2 * self.owners + (self.kinds == GAP))

    @property
    def _width(self) -> int:
        return int(self.coordinates.max(initial=-1)) + 1

    def _covariances(self, weights: np.ndarray) -> np.ndarray:
        """Of each feature with its own coordinate."""
        found = self.bands[:, 0] * weights
        for lag in range(1, self.bands.shape[1]):
            found[:-lag] += self.bands[:-lag, lag] * weights[lag:]
            found[lag:] += self.bands[:-lag, lag] * weights[:-lag]
        return found

    @cached_property
    def _column_variances(self) -> np.ndarray:
        warp = self.weights[2]
        amounts = warp * self._covariances(warp) * (self.kinds != GAP) * self.amplitudes[3]
        return np.bincount(self.owners, amounts).astype(np.float32)


def _numbered(keys: np.ndarray) -> np.ndarray:
    return np.unique(keys, return_inverse=True)[1]


def _squares(x: np.ndarray, z: np.ndarray) -> np.ndarray:
    squares = x @ z.T
    squares *= -2
    squares += np.vecdot(x, x)[:, None]
    squares += np.vecdot(z, z)
    return np.maximum(squares, 0, out=squares)


def _decayed(exponents: np.ndarray, amplitude: float) -> np.ndarray:
    found = np.minimum(exponents, _FARTHEST)
    np.subtract(np.log(amplitude), found, out=found)
    return np.exp(found, out=found)


def _pull(by_square: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The gradient by the points, from the symmetric gradient by their squared distances."""
    return 4 * (by_square.sum(axis=1)[:, None] * points - by_square @ points)
