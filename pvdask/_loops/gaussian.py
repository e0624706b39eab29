"""Each row's missing entries under a multivariate normal distribution, given those that it has."""

import numpy as np

from pvdask._loops.jit import jit


@jit
def _dot(x: np.ndarray, z: np.ndarray) -> float:
    total = x.dtype.type(0)
    for place in range(len(x)):
        total += x[place] * z[place]
    return total


@jit
def condition(missing: np.ndarray, pulls: np.ndarray, precision: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Conditional means and variances, with the shape (2, rows, columns) and zeros where observed.

    `pulls` is the zero-filled rows times `precision`. Unless `total` is empty, the rows' conditional
    covariances are added to its lower triangle.
    """
    n_rows, width = missing.shape
    out = np.zeros((2, n_rows, width), np.float32)
    lower, inverse = np.empty((width, width)), np.empty((width, width))
    places, solved = np.empty(width, np.int64), np.empty(width)
    for row in range(n_rows):
        count = 0
        for column in range(width):
            places[count] = column
            count += missing[row, column]
        # The Cholesky factor of the precision among the gaps, with reciprocals on its diagonal.
        for i in range(count):
            for j in range(i):
                lower[i, j] = (precision[places[i], places[j]] - _dot(lower[i, :j], lower[j, :j])) * lower[
                    j, j
                ]
            lower[i, i] = (precision[places[i], places[i]] - _dot(lower[i, :i], lower[i, :i])) ** -0.5
            solved[i] = (-pulls[row, places[i]] - _dot(lower[i, :i], solved[:i])) * lower[i, i]
        # The factor's inverse is kept transposed, so that every sum runs along memory.
        for j in range(count):
            inverse[j, j] = lower[j, j]
            for i in range(j + 1, count):
                inverse[j, i] = -_dot(lower[i, j:i], inverse[j, j:i]) * lower[i, i]
            own = inverse[j, j:count]
            out[0, row, places[j]], out[1, row, places[j]] = _dot(own, solved[j:count]), _dot(own, own)
            for i in range(j + 1 if len(total) else 0):
                total[places[j], places[i]] += _dot(own, inverse[i, j:count])
    return out
