"""Loops for a kernel ridge for each item, all of which share their raters' products."""

import numpy as np

from pvdask._loops.jit import jit
from pvdask._loops.simd import WIDTH, sum_lines


@jit
def without_item(
    products: np.ndarray, overlaps: np.ndarray, raters: np.ndarray, residuals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The raters' products and overlaps, less the share of the item that they have all rated."""
    n = len(raters)
    own_products, own_overlaps = np.empty((n, n), np.float32), np.empty((n, n), np.float32)
    for a in range(n):
        product_line, overlap_line = products[raters[a]], overlaps[raters[a]]
        for b in range(n):
            rater = np.uint32(raters[b])
            own_products[a, b] = product_line[rater] - residuals[a] * residuals[b]
            own_overlaps[a, b] = overlap_line[rater] - np.float32(1)
    return own_products, own_overlaps


@jit
def expand_pairs(
    indptr: np.ndarray,
    raters: np.ndarray,
    weights: np.ndarray,
    kernel: np.ndarray,
    rows: np.ndarray,
    items: np.ndarray,
) -> np.ndarray:
    """For each pair, Σ weight · kernel[row, rater] over the item's raters."""
    sums = np.empty(len(rows), np.float32)
    for pair in range(len(rows)):
        line, total = kernel[rows[pair]], np.float32(0)
        for entry in range(np.uint64(indptr[items[pair]]), np.uint64(indptr[items[pair] + 1])):
            total += weights[entry] * line[np.uint32(raters[entry])]
        sums[pair] = total
    return sums


@jit
def expand_all(indptr: np.ndarray, raters: np.ndarray, weights: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """`expand_pairs` for every row and every item, WIDTH rows at a time."""
    n_rows, n_raters = kernel.shape
    sums = np.empty((n_rows, len(indptr) - 1), np.float32)
    by_rater, totals = np.zeros((n_raters, WIDTH), np.float32), np.empty(WIDTH, np.float32)
    for first in range(0, n_rows, WIDTH):
        count = min(WIDTH, n_rows - first)
        for rater in range(n_raters):
            for lane in range(count):
                by_rater[rater, lane] = kernel[first + lane, rater]
        for item in range(len(indptr) - 1):
            sum_lines(by_rater, raters, weights, indptr[item], indptr[item + 1], totals)
            for lane in range(count):
                sums[first + lane, item] = totals[lane]
    return sums
