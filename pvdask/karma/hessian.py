"""The primal objective's Hessian as a sample of rows gives it, to precondition the solver.

The centres and the most frequent linear features, which are the head, have a dense block. The tail of a
wide linear part has its diagonal, and is tied to the head and to itself along the head's main directions.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg
from dask.sizeof import sizeof

from pvdask.data.derived import DerivedRows
from pvdask.data.labelled import uniform_draws
from pvdask.exceptions import RunError
from pvdask.karma import sizing
from pvdask.karma.kernel import whitened
from pvdask.karma.linear_part import LinearRows
from pvdask.karma.nystrom import Basis, Slab
from pvdask.karma.row_loss import RowLoss
from pvdask.parallel import tasks

_MOST_RANK, _MOST_LOW_RANK_ENTRIES = 64, 2**22
# Outputs get a Hessian each while that takes no more than these operations and these bytes.
_MOST_WORK, _MOST_BYTES = 2e11, 2**27


@dataclass(frozen=True, eq=False)
class InverseHessian:
    """Of the weights, with every feature less its mean, which sets the intercept apart."""

    total: float
    means: np.ndarray
    is_head: np.ndarray
    factor: np.ndarray
    tail_diagonal: np.ndarray
    # By Woodbury's identity, the inverse is that of the two blocks less this times its transpose.
    correction: np.ndarray

    def apply(self, gradients: np.ndarray) -> np.ndarray:
        """Each row of `gradients` is one of a point."""
        centred = gradients[:, 1:] - gradients[:, :1] * self.means
        steps = self.divide_blocks(centred) - centred @ self.correction @ self.correction.T
        return np.column_stack([gradients[:, 0] / self.total - steps @ self.means, steps])

    def divide_blocks(self, vectors: np.ndarray) -> np.ndarray:
        found, head = np.empty_like(vectors), vectors[:, self.is_head].T
        found[:, self.is_head] = scipy.linalg.cho_solve((self.factor, True), head, check_finite=False).T
        found[:, ~self.is_head] = vectors[:, ~self.is_head] / self.tail_diagonal
        return found


@dataclass(frozen=True, eq=False)
class _Rows:
    head: np.ndarray
    linear: LinearRows
    missed: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    # How many of all the rows each stands for.
    counts: np.ndarray


sizeof.register(_Rows, lambda rows: rows.head.nbytes + sizeof(rows.linear))


class HessianSample:
    def __init__(
        self, rows: DerivedRows, basis: Basis, shared_basis: tasks.Handle, n_all_rows: int, seed: int
    ) -> None:
        self._basis, self._is_head = shared_basis, _choose_head(basis)
        self._width = int(self._is_head.sum())
        self._n_rows = min(sizing.hessian_rows(n_all_rows, self._width), rows.n_rows)
        self._share = self._n_rows / rows.n_rows
        self._parts = rows.submit("sample-features", _draw, shared_basis, self._is_head, self._share, seed)

    def invert(self, point: np.ndarray, loss: RowLoss, factor: float) -> list[InverseHessian]:
        """One for each output, or one for all. The rows that are solved for are `factor` times these."""
        work, size = self._n_rows * self._width**2, 8 * (self._width**2 + _MOST_RANK * point.shape[1])
        apart = not loss.is_ridge and len(point) * max(work / _MOST_WORK, size / _MOST_BYTES) <= 1
        shared = self._parts, self._basis, self._is_head, tasks.broadcast(point), loss, factor, self._share
        outputs = [slice(output, output + 1) for output in range(len(point))] if apart else [slice(None)]
        return tasks.gather(tasks.submit_each("invert-hessian", _invert, [(*shared, own) for own in outputs]))


def _choose_head(basis: Basis) -> np.ndarray:
    """Which of a point's weights are in the head."""
    roots, scaling = basis.linear_roots, basis.kernel.scaling
    frequencies = np.append(scaling.frequencies, 1)[np.nonzero(roots)[0]]
    is_head = np.zeros(len(frequencies), bool)
    is_head[np.argsort(-frequencies, kind="stable")[: sizing.head_features(len(frequencies))]] = True
    return np.concatenate([np.ones(len(basis.support), bool), is_head])


def _draw(
    slabs: Iterable[Slab], basis: Basis, is_head: np.ndarray, share: float, seed: int
) -> tuple[_Rows, ...]:
    """Centres are always drawn: each has a direction that few other rows lie along."""
    found, places = [], np.flatnonzero(basis.linear_roots)[is_head[len(basis.support) :]]
    for slab in slabs:
        rates = np.where(np.isin(slab.numbers, basis.support), 1, share)
        if len(rows := np.flatnonzero(uniform_draws(slab.numbers, seed + 1) < rates)):
            linear, entries = slab.linear.take(rows), slab.entries[rows]
            entries = whitened(entries, basis.triangle) if entries.size else entries
            head = np.hstack([entries, linear.dense(places)], dtype=np.float32)
            found.append(
                _Rows(head, linear, slab.missed[rows], slab.y[rows], slab.weights[rows], 1 / rates[rows])
            )
    return tuple(found)


def _invert(
    blocks: list[tuple[_Rows, ...]],
    basis: Basis,
    is_head: np.ndarray,
    point: np.ndarray,
    loss: RowLoss,
    factor: float,
    share: float,
    outputs: slice,
) -> InverseHessian:
    parts = [part for block in blocks for part in block]
    linear, n_centres = LinearRows.stack([part.linear for part in parts]), len(basis.support)
    on_centres = point[:, 1 : 1 + n_centres].astype(np.float32)
    scores = np.hstack([on_centres @ part.head[:, :n_centres].T for part in parts])
    scores = scores + linear.multiply(basis.function(point).linear) + point[:, :1]
    curvatures = _curvatures(parts, scores, loss, factor, 1 - share / factor, outputs)

    total, by_part = curvatures.sum(), np.split(curvatures, np.cumsum([len(part.y) for part in parts])[:-1])
    means = np.concatenate(
        [np.zeros(n_centres), basis.linear_weights(linear.accumulate(curvatures[None]))[0]]
    )
    means[is_head] = sum(own.astype(np.float32) @ part.head for part, own in zip(parts, by_part, strict=True))
    means /= total
    middle = means[is_head].astype(np.float32)
    gram = np.zeros((len(middle), len(middle)), np.float32, "F")
    for part, own in zip(parts, by_part, strict=True):
        scaled = (part.head - middle) * np.sqrt(own, dtype=np.float32)[:, None]
        gram = scipy.linalg.blas.ssyrk(1.0, scaled.T, 1.0, gram, lower=True, overwrite_c=True)
    gram = (gram + np.tril(gram, -1).T).astype(float)
    rounding, low_rank, diagonal = 1e-6 * gram.diagonal(), np.zeros((0, len(means))), np.empty(0)
    if not is_head.all():
        axes = _main_axes(gram, int(np.clip(_MOST_LOW_RANK_ENTRIES // len(means), 8, _MOST_RANK)))
        along = np.hstack([axes.astype(np.float32) @ (part.head - middle).T for part in parts])
        low_rank = np.zeros((len(axes), len(means)))
        low_rank[:, n_centres:] = basis.linear_weights(linear.accumulate(along * curvatures))
        low_rank[:, is_head] = on_head = axes @ gram
        gram -= on_head.T @ on_head
        squares = linear.squares(curvatures)[basis.linear_roots > 0][~is_head[n_centres:]]
        explained = total * means**2 + np.square(low_rank).sum(axis=0)
        diagonal = 1 + np.maximum(squares - explained[~is_head], 0.01 * squares)
    blocks_only = InverseHessian(total, means, is_head, _cholesky(gram, rounding), diagonal, low_rank.T)
    if not len(low_rank):
        return blocks_only
    divided = blocks_only.divide_blocks(low_rank)
    root = np.linalg.cholesky(np.eye(len(low_rank)) + divided @ low_rank.T)
    return replace(blocks_only, correction=scipy.linalg.solve_triangular(root, divided, lower=True).T)


def _curvatures(
    parts: list[_Rows], scores: np.ndarray, loss: RowLoss, factor: float, unseen: float, outputs: slice
) -> np.ndarray:
    """The loss's second derivative in each row, times the rows that it stands for.

    The fewer rows are where the loss is curved, the less they say of the `unseen` share of rows, and the
    more of their curvature is spread over all.
    """
    y, weights, missed, counts = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("y", "weights", "missed", "counts")
    )
    responses = loss.at(scores, y, weights, missed)
    counts, width = counts * factor, parts[0].head.shape[1]
    if loss.is_ridge:
        return counts / responses.ridges
    is_curved = responses.is_curved[outputs].mean(axis=0)
    own = counts * is_curved / responses.smooth_ridges
    even = counts / responses.ridges if loss.loss.is_quadratic else counts * weights
    spread = max(unseen * width / (width + is_curved.sum()), 1e-3)
    # With no row curved, the intercept needs a curvature all the same.
    total = max(own.sum(), float(np.median(counts / responses.smooth_ridges)))
    return (1 - spread) * own + spread * total * even / even.sum()


def _main_axes(gram: np.ndarray, rank: int) -> np.ndarray:
    """Directions near the top eigenvectors, as rows, in which `gram` is the identity."""
    axes = np.random.default_rng(0).normal(size=(len(gram), min(rank, len(gram))))
    for _ in range(3):
        axes = np.linalg.qr(gram @ axes)[0]
    spectrum, turn = np.linalg.eigh(axes.T @ gram @ axes)
    # Adding the penalty keeps rounding out of the weakest directions.
    return (axes @ turn / np.sqrt(np.maximum(spectrum, 0) + 1e-6 * spectrum[-1] + 1e-6)).T


def _cholesky(gram: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """Of the matrix plus the penalty, and plus the least that hides float32's rounding."""
    diagonal = gram.diagonal() + 1
    for times in (1, 30, 1000):
        gram[np.diag_indices(len(gram))] = diagonal + times * rounding
        factor, failed = scipy.linalg.lapack.dpotrf(gram, lower=True)
        if not failed and np.isfinite(factor.diagonal()).all():
            return factor
    raise RunError("The kernel overflowed, so there is no model. Scale the data down, or lower the degree.")
