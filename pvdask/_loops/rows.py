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
    for place, row in enumerate(rows):
        taken[place + 1] = taken[place] + indptr[row + 1] - indptr[row]
    new_indices = np.empty(taken[-1], np.int32)
    new_values = np.empty(taken[-1], values.dtype)
    for place, row in enumerate(rows):
        source, target = np.uint64(indptr[row]), np.uint64(taken[place])
        for step in range(np.uint64(indptr[row + 1] - indptr[row])):
            new_indices[target + step] = indices[source + step]
            new_values[target + step] = values[source + step]
    return taken, new_indices, new_values


@jit
def join_rows(left: Compressed, right: Compressed) -> Compressed:
    """Each row's entries on the left, then those on the right."""
    indptr = left[0] + right[0]
    new_indices, new_values = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], left[2].dtype)
    filled = np.uint64(0)
    for row in range(len(indptr) - 1):
        for starts, indices, values in (left, right):
            source, length = np.uint64(starts[row]), np.uint64(starts[row + 1] - starts[row])
            for step in range(length):
                new_indices[filled + step] = indices[source + step]
                new_values[filled + step] = values[source + step]
            filled += length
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
    found = np.full(len(indptr) - 1, np.nan)
    for row in range(len(found)):
        start, stop = indptr[row], indptr[row + 1]
        entry = start + np.searchsorted(indices[start:stop], column)
        if entry < stop and indices[entry] == column:
            found[row] = values[entry]
    return found


@jit
def column_moments(indices: np.ndarray, values: np.ndarray, n_columns: int) -> np.ndarray:
    """For each column: the count, mean, squares about the mean, lowest and highest value."""
    # Sums are taken about each column's first value, or a large offset would swallow a small spread.
    sums = np.zeros((n_columns, 6))
    sums[:, 3], sums[:, 4] = np.inf, -np.inf
    for entry in range(len(indices)):
        column, value = np.uint32(indices[entry]), values[entry]
        if sums[column, 0] == 0:
            sums[column, 5] = value
        step = value - sums[column, 5]
        sums[column, 0] += 1
        sums[column, 1] += step
        sums[column, 2] += step * step
        sums[column, 3], sums[column, 4] = min(sums[column, 3], value), max(sums[column, 4], value)
    for own in sums:
        step = own[1] / max(own[0], 1)
        own[2] = max(own[2] - step * own[1], 0)
        own[1] = own[5] + step
    return np.ascontiguousarray(sums[:, :5].T)


@jit
def column_counts(indices: np.ndarray, n_columns: int) -> np.ndarray:
    """Like `bincount`, which would first copy the indices into a wider type."""
    counts = np.zeros(n_columns, np.int64)
    for column in indices:
        counts[np.uint32(column)] += 1
    return counts
