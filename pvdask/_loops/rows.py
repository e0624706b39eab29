"""Rearranging compressed sparse rows."""

import numpy as np

from pvdask._loops.jit import jit

Compressed = tuple[np.ndarray, np.ndarray, np.ndarray]


@jit
def compress(dense: np.ndarray) -> Compressed:
    """Keep the entries that are not NaN."""
    n_rows, n_columns = dense.shape
    indptr = np.zeros(n_rows + 1, np.int64)
    for row in range(n_rows):
        count = 0
        for column in range(n_columns):
            count += dense[row, column] == dense[row, column]
        indptr[row + 1] = indptr[row] + count
    # One spare slot lets the loop write first and decide afterwards, with no branch to mispredict.
    indices = np.empty(indptr[-1] + 1, np.int32)
    values = np.empty(indptr[-1] + 1, dense.dtype)
    filled = np.uint64(0)
    for row in range(n_rows):
        for column in range(n_columns):
            value = dense[row, column]
            indices[filled] = column
            values[filled] = value
            filled += np.uint64(value == value)
    return indptr, indices[:-1], values[:-1]


@jit
def take_rows(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, rows: np.ndarray) -> Compressed:
    taken = np.zeros(len(rows) + 1, np.int64)
    for place in range(len(rows)):
        taken[place + 1] = taken[place] + indptr[rows[place] + 1] - indptr[rows[place]]
    new_indices = np.empty(taken[-1], np.int32)
    new_values = np.empty(taken[-1], values.dtype)
    for place in range(len(rows)):
        source, target = np.uint64(indptr[rows[place]]), np.uint64(taken[place])
        for step in range(np.uint64(taken[place + 1]) - target):
            new_indices[target + step] = indices[source + step]
            new_values[target + step] = values[source + step]
    return taken, new_indices, new_values


@jit
def join_rows(left: Compressed, right: Compressed) -> Compressed:
    """Each row's entries on the left, then those on the right."""
    indptr = np.zeros(len(left[0]), np.int64)
    total = left[0][-1] + right[0][-1]
    new_indices, new_values = np.empty(total, np.int32), np.empty(total, left[2].dtype)
    filled = np.uint64(0)
    for row in range(len(indptr) - 1):
        for starts, indices, values in (left, right):
            source, length = np.uint64(starts[row]), np.uint64(starts[row + 1] - starts[row])
            for step in range(length):
                new_indices[filled + step] = indices[source + step]
                new_values[filled + step] = values[source + step]
            filled += length
        indptr[row + 1] = filled
    return indptr, new_indices, new_values


@jit
def renumber(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, numbers: np.ndarray) -> Compressed:
    """Move column j to numbers[j], and drop it if that is negative."""
    kept = np.zeros(len(indptr), np.int64)
    new_indices = np.empty(len(indices) + 1, np.int32)
    new_values = np.empty(len(indices) + 1, values.dtype)
    filled = np.uint64(0)
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            number = numbers[np.uint32(indices[entry])]
            new_indices[filled] = number
            new_values[filled] = values[entry]
            filled += np.uint64(number >= 0)
        kept[row + 1] = filled
    return kept, new_indices[: kept[-1]], new_values[: kept[-1]]


@jit
def read_column(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, column: int) -> np.ndarray:
    found = np.empty(len(indptr) - 1)
    for row in range(len(found)):
        low, high = indptr[row], indptr[row + 1]
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if indices[middle] < column else (low, middle)
        found[row] = values[low] if low < indptr[row + 1] and indices[low] == column else np.nan
    return found


def column_moments(indices: np.ndarray, values: np.ndarray, n_columns: int) -> np.ndarray:
    """For each column: the count, mean, squares about the mean, lowest and highest value."""
    sums = np.tile([0, 0, 0, np.inf, -np.inf, 0], (n_columns, 1))
    _add_moments(indices, values, sums)
    count, total, squares, low, high, first = sums.T
    step = total / np.maximum(count, 1)
    with np.errstate(over="ignore", invalid="ignore"):  # The caller judges sums that overflow.
        return np.stack([count, first + step, np.maximum(squares - step * total, 0), low, high])


@jit
def _add_moments(indices: np.ndarray, values: np.ndarray, sums: np.ndarray) -> None:
    """Sums are taken about each column's first value, or a large offset would swallow a small spread."""
    for entry in range(len(indices)):
        column, value = np.uint32(indices[entry]), values[entry]
        if sums[column, 0] == 0:
            sums[column, 5] = value
        step = value - sums[column, 5]
        sums[column, 0] += 1
        sums[column, 1] += step
        sums[column, 2] += step * step
        sums[column, 3] = value if value < sums[column, 3] else sums[column, 3]
        sums[column, 4] = value if value > sums[column, 4] else sums[column, 4]


@jit
def column_counts(indices: np.ndarray, n_columns: int) -> np.ndarray:
    """Like `bincount`, which would first copy the indices into a wider type."""
    counts = np.zeros(n_columns, np.int64)
    for column in indices:
        counts[np.uint32(column)] += 1
    return counts
