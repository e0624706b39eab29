"""Each row's missing entries under a multivariate normal distribution, given those that it has."""

import numpy as np

from pvdask._loops.jit import jit, jit_part

# For a smaller matrix, calling LAPACK costs more than it saves.
_LAPACK_FROM = 48


@jit_part
def dot(x: np.ndarray, z: np.ndarray) -> float:
    total = x.dtype.type(0)
    for place in range(len(x)):
        total += x[place] * z[place]
    return total


@jit_part
def _factor(matrix: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The lower Cholesky factor of the matrix among these columns."""
    count = len(places)
    lower = np.empty((count, count))
    if count > _LAPACK_FROM:
        for i in range(count):
            for j in range(count):
                lower[i, j] = matrix[places[i], places[j]]
        return np.ascontiguousarray(np.linalg.cholesky(lower))
    for i in range(count):
        for j in range(i + 1):
            rest = matrix[places[i], places[j]] - dot(lower[i, :j], lower[j, :j])
            lower[i, j] = rest / lower[j, j] if j < i else np.sqrt(rest)
    return lower


@jit_part
def _solve(lower: np.ndarray, right: np.ndarray) -> None:
    """Divide by the matrix whose Cholesky factor is given, in place."""
    for i in range(len(right)):
        right[i] = (right[i] - dot(lower[i, :i], right[:i])) / lower[i, i]
    for i in range(len(right) - 1, -1, -1):
        right[i] = solved = right[i] / lower[i, i]
        for j in range(i):
            right[j] -= solved * lower[i, j]


@jit_part
def _from_gaps(
    gaps: np.ndarray,
    pulls: np.ndarray,
    precision: np.ndarray,
    first: int,
    total: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
) -> None:
    """The conditional covariance is the inverse of the precision among the gaps."""
    count, lower, solved = len(gaps), _factor(precision, gaps), np.empty(len(gaps))
    for i in range(count):
        solved[i] = -pulls[gaps[i]]
    _solve(lower, solved)
    for i in range(count):
        means[gaps[i]] = solved[i]
    # The factor's inverse is kept transposed, so that every sum runs along memory.
    inverse = np.empty((count, count))
    for j in range(first, count):
        inverse[j, j] = 1 / lower[j, j]
        for i in range(j + 1, count):
            inverse[j, i] = -dot(lower[i, j:i], inverse[j, j:i]) / lower[i, i]
        column = inverse[j, j:]
        variances[gaps[j]] = dot(column, column)
        for i in range(j + 1 if len(total) else 0):
            total[gaps[j], gaps[i]] += dot(column, inverse[i, j:])


@jit_part
def _from_entries(
    gaps: np.ndarray,
    seen: np.ndarray,
    values: np.ndarray,
    covariance: np.ndarray,
    first: int,
    means: np.ndarray,
    variances: np.ndarray,
) -> None:
    """A regression of the gaps on the entries."""
    lower, solved, sums = _factor(covariance, seen), np.empty(len(seen)), np.zeros(len(values))
    for i in range(len(seen)):
        solved[i] = values[seen[i]]
    _solve(lower, solved)
    for i in range(len(seen)):
        for j in range(len(sums)):
            sums[j] += solved[i] * covariance[seen[i], j]
    for gap in gaps:
        means[gap] = sums[gap]
    wanted = gaps[first:]
    whitened, explained = np.empty((len(seen), len(wanted))), np.zeros(len(wanted))
    for i in range(len(seen)):
        for j in range(len(wanted)):
            whitened[i, j] = covariance[seen[i], wanted[j]]
        for k in range(i):
            factor = lower[i, k]
            for j in range(len(wanted)):
                whitened[i, j] -= factor * whitened[k, j]
        factor = 1 / lower[i, i]
        for j in range(len(wanted)):
            whitened[i, j] *= factor
            explained[j] += whitened[i, j] ** 2
    for j in range(len(wanted)):
        variances[wanted[j]] = covariance[wanted[j], wanted[j]] - explained[j]


@jit
def condition(
    missing: np.ndarray,
    values: np.ndarray,
    pulls: np.ndarray,
    precision: np.ndarray,
    covariance: np.ndarray,
    skipped: int,
    total: np.ndarray,
) -> np.ndarray:
    """Conditional means and variances, with the shape (2, rows, columns) and zeros where observed.

    `values` are the centred, zero-filled rows, and `pulls` their product with `precision`. The first
    `skipped` columns get no variance. Unless `total` is empty, the rows' conditional covariances are added
    to its lower triangle. A row costs the cube of its gaps or of its entries, whichever are fewer.
    """
    out = np.zeros((2, *missing.shape), np.float32)
    # A plain loop sorts the columns, since numba takes seconds to compile NumPy's ways of doing so.
    places = np.empty((2, missing.shape[1]), np.int64)
    for row in range(len(missing)):
        count = first = np.int64(0)
        for column in range(missing.shape[1]):
            places[0, count] = places[1, column - count] = column
            count += missing[row, column]
            first = count if column < skipped else first
        gaps, seen = places[0][:count], places[1][: missing.shape[1] - count]
        if len(total) or 2 * count <= missing.shape[1]:
            _from_gaps(gaps, pulls[row], precision, int(first), total, out[0, row], out[1, row])
        else:
            _from_entries(gaps, seen, values[row], covariance, int(first), out[0, row], out[1, row])
    return out
