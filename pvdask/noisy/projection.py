"""The coordinates in which a kernel's monomials are taken.

Columns are standardised, and divided by √columns so that rows have about length 1. Then they are rotated,
which changes no kernel, so that the directions along which the target changes most come first.
"""

from dataclasses import dataclass

import numpy as np

from pvdask.io.serialization import saved_as
from pvdask.noisy.copies import Copies
from pvdask.parallel import tasks
from pvdask.parallel.averaging import Shards

_RIDGE = 0.1
_LEAST_RELEVANCE = 2e-3


@saved_as("noisy-frame")
@dataclass(frozen=True, eq=False)
class Projection:
    centre: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    turn: np.ndarray  # columns × directions, with the scaling


def find_projection(training: Shards, everything: Shards) -> tuple[Projection, np.ndarray, np.ndarray]:
    """Return the projection, each direction's relevance, and a square root of the noise's covariance.

    A shard is [copies, y]. Examples' means stand in for clean rows here, because a poor projection only
    costs accuracy and causes no bias.
    """
    parts = [tasks.submit("measure-copies", _moments, item) for item in everything.items]
    counts, centre, squares, lowest, highest = tasks.reduce(parts, _pooled)
    variances = squares / np.maximum(counts, 1)
    width, varied = len(centre), variances > (1e-12 * centre) ** 2
    scales = np.divide(1, np.sqrt(variances), out=np.zeros(width), where=varied)

    noise = everything.total("measure-noise", _noise_sums, scales)
    freedom = np.sqrt(np.maximum(noise[-1], 1))
    eigenvalues, vectors = np.linalg.eigh(noise[:-1] / np.outer(freedom, freedom))
    noise_root = (vectors * np.sqrt(np.maximum(eigenvalues, 0))) @ vectors.T * np.sqrt(variances)

    n_rows = sum(training.sizes)
    linear = training.total("find-slopes", _linear_sums, centre, scales) / n_rows
    covariance = linear[:-1]
    inverse = np.linalg.inv(covariance + _RIDGE * np.eye(width))
    slope = np.linalg.solve(covariance + 1e-3 * np.eye(width), linear[-1])
    curvatures = (
        inverse @ training.total("find-bends", _curvature_sums, centre, scales, slope) @ inverse / n_rows
    )
    # The mean outer product of the gradient, for the best quadratic.
    strengths, directions = np.linalg.eigh(np.outer(slope, slope) + curvatures @ covariance @ curvatures)
    spreads = np.einsum("ij,ij->j", directions, covariance @ directions)
    relevance = spreads * (np.abs(strengths) / (np.abs(strengths).max() or 1) + _LEAST_RELEVANCE)
    order = np.argsort(-relevance, kind="stable")
    turn = scales[:, None] * directions[:, order] / np.sqrt(max(varied.sum(), 1))
    projection = Projection(centre, np.minimum(lowest, centre), np.maximum(highest, centre), turn)
    return projection, np.maximum(relevance[order] / (relevance.max() or 1), 1e-12), noise_root


def _moments(item: list) -> np.ndarray:
    copies = item[0]
    means, _ = copies.means()
    counts = (~np.isnan(means)).sum(axis=0)
    mean = np.nansum(means, axis=0) / np.maximum(counts, 1)
    lowest = np.fmin.reduce(copies.offsets, axis=0, initial=np.inf) + copies.origin
    highest = np.fmax.reduce(copies.offsets, axis=0, initial=-np.inf) + copies.origin
    return np.stack([counts, mean, np.nansum((means - mean) ** 2, axis=0), lowest, highest])


def _pooled(moments: list[np.ndarray]) -> np.ndarray:
    counts, means, squares, lowest, highest = np.stack(moments, axis=1)
    mean = (counts * means).sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    squares = (squares + counts * (means - mean) ** 2).sum(axis=0)
    return np.stack([counts.sum(axis=0), mean, squares, lowest.min(axis=0), highest.max(axis=0)])


def _noise_sums(item: list, scales: np.ndarray) -> np.ndarray:
    copies = item[0]
    means, counts = copies.means()
    deviations = np.nan_to_num(copies.offsets - (means - copies.origin)[copies.owners]) * scales
    return np.vstack([deviations.T @ deviations, np.maximum(counts - 1, 0).sum(axis=0)])


def _standard_means(copies: Copies, centre: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return np.nan_to_num(copies.means()[0] - centre) * scales


def _linear_sums(item: list, centre: np.ndarray, scales: np.ndarray) -> np.ndarray:
    rows = _standard_means(item[0], centre, scales)
    return np.vstack([rows.T @ rows, item[1] @ rows])


def _curvature_sums(item: list, centre: np.ndarray, scales: np.ndarray, slope: np.ndarray) -> np.ndarray:
    rows = _standard_means(item[0], centre, scales)
    return (rows.T * (item[1] - rows @ slope)) @ rows
