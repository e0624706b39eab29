"""From rows to their scaled values, and from products and overlaps to kernel entries.

Constants come in arrays of the tiles' type, because a Python float would widen float32 loops.
"""

import numpy as np

from pvdask._loops.jit import jit

# The rows of a panel's summary.
VALUE_SCALE, SQUARED_NORM, OVERLAP_SCALE, ROW_MEAN = range(4)


@jit
def scale_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    columns: np.ndarray,
    centre_rows: bool,
    mean_prior: float,
    scaled: np.ndarray,
) -> np.ndarray:
    """Write ((x − shift)·scale − row mean)·weight. `columns` holds these three and the overlap weight.

    A column that has no weight in the overlap has no part in the row's mean either.
    Returns each row's squared norm, overlap with itself and shrunk mean.
    """
    totals = np.empty((3, len(indptr) - 1))
    for row in range(len(indptr) - 1):
        entries = range(np.uint64(indptr[row]), np.uint64(indptr[row + 1]))
        total = count = overlap = squares = 0.0
        for entry in entries:
            column = np.uint32(indices[entry])
            own = min(columns[column, 3], 1.0)
            total += own * (values[entry] - columns[column, 0]) * columns[column, 1]
            count += own
            overlap += columns[column, 3]
        mean = total / (count + mean_prior)
        offset = mean if centre_rows else 0.0
        for entry in entries:
            column = np.uint32(indices[entry])
            value = (values[entry] - columns[column, 0]) * columns[column, 1]
            value = (value - offset * min(columns[column, 3], 1.0)) * columns[column, 2]
            scaled[entry] = value
            squares += value * value
        totals[0, row], totals[1, row], totals[2, row] = squares, overlap, mean
    return totals


@jit
def exponents(
    products: np.ndarray, x: np.ndarray, z: np.ndarray, gamma: np.ndarray, root: bool, out: np.ndarray
) -> None:
    """−γ times the squared distance between rows, or with `root` the distance."""
    z_scale, z_norm, rate, zero = z[VALUE_SCALE], z[SQUARED_NORM], -gamma[0], gamma.dtype.type(0)
    for row in range(x.shape[1]):
        twice, norm = x[VALUE_SCALE, row] + x[VALUE_SCALE, row], x[SQUARED_NORM, row]
        source, target = products[row], out[row]
        for other in range(len(z_scale)):
            squared = max(norm + z_norm[other] - twice * z_scale[other] * source[other], zero)
            target[other] = rate * (np.sqrt(squared) if root else squared)


@jit
def _horner(coefficients: np.ndarray, points: np.ndarray, out: np.ndarray) -> None:
    out[:] = coefficients[-1]
    for power in range(len(coefficients) - 2, -1, -1):
        coefficient = coefficients[power]
        for place in range(len(points)):
            out[place] = out[place] * points[place] + coefficient


@jit
def combine(
    products: np.ndarray,
    overlaps: np.ndarray,
    x: np.ndarray,
    z: np.ndarray,
    overlap_polynomial: np.ndarray,
    base_polynomial: np.ndarray,
    channel_weights: np.ndarray,
    scale_products: bool,
    out: np.ndarray,
    first_row: int,
    first_column: int,
) -> None:
    """Write P(o)·(B(g) + a·o + b·r·r′) into `out` from the given corner on; g and o are the scaled inputs."""
    width = z.shape[1]
    g, o = np.empty(width, out.dtype), np.empty(width, out.dtype)
    base, factor = np.empty(width, out.dtype), np.empty(width, out.dtype)
    z_value = z[VALUE_SCALE] if scale_products else np.ones(width, out.dtype)
    z_overlap, z_mean, mask_weight = z[OVERLAP_SCALE], z[ROW_MEAN], channel_weights[0]
    for row in range(x.shape[1]):
        x_value = x[VALUE_SCALE, row] if scale_products else out.dtype.type(1)
        x_overlap, x_mean = x[OVERLAP_SCALE, row], channel_weights[1] * x[ROW_MEAN, row]
        row_products, row_overlaps = products[row], overlaps[row]
        for other in range(width):
            g[other] = row_products[other] * x_value * z_value[other]
            o[other] = row_overlaps[other] * x_overlap * z_overlap[other]
        _horner(base_polynomial, g, base)
        _horner(overlap_polynomial, o, factor)
        target = out[first_row + row, first_column:]
        for other in range(width):
            target[other] = factor[other] * (base[other] + mask_weight * o[other] + x_mean * z_mean[other])


@jit
def write_literal(
    products: np.ndarray,
    overlaps: np.ndarray,
    degree: int,
    out: np.ndarray,
    first_row: int,
    first_column: int,
    width: int,
) -> None:
    """Write the paper's kernel into `out`, from the given corner on."""
    factors, one = np.empty(width, out.dtype), out.dtype.type(1)
    for row in range(len(products)):
        sums, counts, target = products[row], overlaps[row], out[first_row + row, first_column:]
        factors[:] = one
        for _ in range(degree - 1):
            for other in range(width):
                factors[other] = factors[other] * counts[other] + one
        for other in range(width):
            target[other] = sums[other] * factors[other]


@jit
def mirror(out: np.ndarray, top: int, bottom: int, left: int, right: int) -> None:
    """Copy a rectangle across the diagonal, a few rows at a time so that both sides stay in cache."""
    for start in range(top, bottom, 8):
        for column in range(np.uint64(left), np.uint64(right)):
            for row in range(np.uint64(start), np.uint64(min(start + 8, bottom))):
                out[column, row] = out[row, column]
