"""Each row's missing entries under a multivariate normal distribution, given those that it has."""

import numpy as np

from pvdask._loops.jit import jit

# Below this many gaps, calling LAPACK costs more than it saves.
_LAPACK_FROM = 48


@jit
def _dot(x: np.ndarray, z: np.ndarray) -> float:
    total = x.dtype.type(0)
    for place in range(len(x)):
        total += x[place] * z[place]
    return total


@jit
def _factor(precision: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The lower Cholesky factor of the precision among these columns."""
    count = len(places)
    lower = np.empty((count, count))
    if count > _LAPACK_FROM:
        for i in range(count):
            for j in range(count):
                lower[i, j] = precision[places[i], places[j]]
        return np.ascontiguousarray(np.linalg.cholesky(lower))
    for i in range(count):
        for j in range(i + 1):
            rest = precision[places[i], places[j]] - _dot(lower[i, :j], lower[j, :j])
            lower[i, j] = rest / lower[j, j] if j < i else np.sqrt(rest)
    return lower


@jit
def condition(
    missing: np.ndarray, pulls: np.ndarray, precision: np.ndarray, skipped: int, total: np.ndarray
) -> np.ndarray:
    """Conditional means and variances, with the shape (2, rows, columns) and zeros where observed.

    `pulls` is the zero-filled rows times `precision`. The first `skipped` columns get no variance. Unless
    `total` is empty, the rows' conditional covariances are added to its lower triangle.
    """
    out = np.zeros((2, *missing.shape), np.float32)
    inverse = np.empty(precision.shape)
    for row in range(len(missing)):
        places = np.flatnonzero(missing[row])
        count, lower, solved = len(places), _factor(precision, places), np.empty(len(places))
        for i in range(count):
            solved[i] = (-pulls[row, places[i]] - _dot(lower[i, :i], solved[:i])) / lower[i, i]
        for i in range(count - 1, -1, -1):
            out[0, row, places[i]] = mean = solved[i] / lower[i, i]
            for j in range(i):
                solved[j] -= mean * lower[i, j]
        # The factor's inverse is kept transposed, so that every sum runs along memory.
        for j in range(np.searchsorted(places, skipped), count):
            inverse[j, j] = 1 / lower[j, j]
            for i in range(j + 1, count):
                inverse[j, i] = -_dot(lower[i, j:i], inverse[j, j:i]) / lower[i, i]
            own = inverse[j, j:count]
            out[1, row, places[j]] = _dot(own, own)
            for i in range(j + 1 if len(total) else 0):
                total[places[j], places[i]] += _dot(own, inverse[i, j:count])
    return out
