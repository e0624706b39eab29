"""Ridge regression by parameter-averaged SGD: minimise the weighted mean((⟨x, w⟩ − y)²) + alpha·‖w‖².

In a round, each shard runs a variance-reduced epoch and the moves are averaged. A second pass measures the
loss along that move, and the driver takes the best combination of all moves so far. So the loss never rises,
the answer is the ridge solution however the rows are sorted, and trying another alpha costs no pass.
"""

import time
from dataclasses import dataclass, replace

import numpy as np

from pvdask._loops import sgd as loops
from pvdask.data.block import Block
from pvdask.exceptions import RunError
from pvdask.io.serialization import saved_as
from pvdask.linear.design import Shard
from pvdask.linear.streaming import StreamedShards
from pvdask.parallel import checkpoint, progress
from pvdask.parallel.averaging import Shards

FOLDS = 5
NO_FOLD = -1
# Up to this many features, one pass that measures every direction costs less than the rounds of a tall table.
_FEW_FEATURES = 512
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Problem:
    shards: Shards | StreamedShards
    n_features: int
    corrections: np.ndarray | None  # of the debiased gradient
    seed: int


@saved_as("sgd-span")
@dataclass(frozen=True, eq=False)
class Span:
    """The loss within the span of the moves so far. The first axis is training rows, then held-out rows."""

    fold: int
    counts: np.ndarray
    squares: np.ndarray  # Σ y²
    slopes: np.ndarray  # Σ y·x
    curvatures: np.ndarray  # Σ x·xᵀ times each move
    moves: np.ndarray  # orthonormal
    # How much this fold counts among the folds.
    share: float = 1.0
    # How many independent rows one unit of weight is worth.
    independence: float = 1.0

    @classmethod
    def empty(cls, problem: Problem, fold: int) -> "Span":
        sums = problem.shards.total("sum-targets", _target_sums, fold, problem.n_features)
        nothing = np.empty((2, 0, problem.n_features))
        return cls(fold, sums[:, 0], sums[:, 1], sums[:, 2:], nothing, nothing[0])

    @classmethod
    def starting_at(cls, problem: Problem, weights: np.ndarray) -> "Span":
        """Of all the rows. It holds these weights."""
        if not isinstance(problem.shards, StreamedShards) or problem.n_features > _FEW_FEATURES:
            return cls.empty(problem, NO_FOLD).with_move(problem, weights)
        sums, gram = problem.shards.total("sum-products", _normal_equations, problem.n_features)
        if problem.corrections is not None:
            gram -= np.diag(problem.corrections * gram.diagonal())
        curvatures = np.stack([gram, np.zeros_like(gram)])
        return cls(NO_FOLD, sums[:, 0], sums[:, 1], sums[:, 2:], curvatures, np.eye(len(gram)))

    def with_move(self, problem: Problem, move: np.ndarray) -> "Span":
        length = np.linalg.norm(move)
        for _ in range(2):  # The second time removes what rounding left.
            move = move - (self.moves @ move) @ self.moves
        if np.linalg.norm(move) <= 1e-10 * length:
            return self
        move = move / np.linalg.norm(move)
        measured = problem.shards.total("measure-move", curvature_sums, self.fold, move, problem.corrections)
        curvatures = np.concatenate([self.curvatures, measured[:, None]], axis=1)
        return replace(self, curvatures=curvatures, moves=np.vstack([self.moves, move]))

    def pooled(self) -> "Span":
        """The same moves, with the held-out rows back in training."""
        sums = self.counts, self.squares, self.slopes, self.curvatures
        counts, squares, slopes, curvatures = (np.stack([s.sum(axis=0), np.zeros_like(s[0])]) for s in sums)
        return Span(NO_FOLD, counts, squares, slopes, curvatures, self.moves)

    def quadratic(self, part: int) -> tuple[np.ndarray, np.ndarray, float]:
        """H, b and c of the mean loss aᵀHa − 2·bᵀa + c, for weights a·moves."""
        count = self.counts[part] or 1
        hessian = self.curvatures[part] @ self.moves.T / count
        return (hessian + hessian.T) / 2, self.moves @ self.slopes[part] / count, self.squares[part] / count

    def best(self, alphas: np.ndarray) -> np.ndarray:
        """For each alpha, the combination of moves with the least objective."""
        hessian, slope, _ = self.quadratic(0)
        eigenvalues, vectors = np.linalg.eigh(hessian)
        return (slope @ vectors / np.maximum(eigenvalues + alphas[:, None], 1e-12)) @ vectors.T

    def losses(self, combinations: np.ndarray, part: int) -> np.ndarray:
        hessian, slope, level = self.quadratic(part)
        return ((combinations @ hessian - 2 * slope) * combinations).sum(axis=-1) + level

    def objective(self, alpha: float) -> float:
        combination = self.best(np.array([alpha]))[0]
        return float(self.losses(combination, 0) + alpha * combination @ combination)

    def weights(self, alpha: float) -> np.ndarray:
        return self.best(np.array([alpha]))[0] @ self.moves

    def gradient(self, alpha: float) -> np.ndarray:
        combination = self.best(np.array([alpha]))[0]
        of_loss = (combination @ self.curvatures[0] - self.slopes[0]) / self.counts[0]
        return of_loss + alpha * combination @ self.moves

    def shrinks_too_much(self, alpha: float) -> bool:
        """With many rows a column, validation cannot tell small alphas apart, but the noise bounds them.

        Hoerl, Kennard and Baldwin's alpha is columns·noise/(rows·‖w‖²). Var(y) + ‖w‖² exceeds that noise,
        even with the noise that gaps add to the debiased gradient.
        """
        size = float(np.square(self.best(np.array([alpha]))).sum())
        n_rows = self.counts[0] * self.independence
        return alpha * size * n_rows > 2 * self.moves.shape[1] * (self.quadratic(0)[2] + size)

    def weakest_alpha(self) -> float:
        """The least safe alpha. The debiased loss of few rows can be concave, which it must outweigh."""
        training, held_out = (np.linalg.eigvalsh(self.quadratic(part)[0]).min(initial=0) for part in (0, 1))
        return max(-2 * training, -held_out) - 1e-9


@saved_as("sgd-descent")
@dataclass(frozen=True, eq=False)
class Descent:
    spans: list[Span]
    rounds: int = 0
    quiet_rounds: int = 0

    @property
    def converged(self) -> bool:
        return self.quiet_rounds >= 2

    def choice(self, alphas: np.ndarray) -> tuple[float, float]:
        """Of the ascending `alphas`, the stable one with the least held-out loss, and that loss."""
        weakest = max(span.weakest_alpha() for span in self.spans)
        if alphas.max() < weakest:
            raise RunError(
                f"SGD diverges with alpha={alphas.max():.3g}: the debiased loss of these rows has no clear "
                f"minimum. Set alpha above {weakest:.3g} or to None, or use gradient='observed'."
            )
        alphas = alphas[alphas >= weakest]
        by_fold = [span.losses(span.best(alphas), 1) for span in self.spans]
        losses = np.average(by_fold, 0, [span.share for span in self.spans])
        best = int(losses.argmin())
        while best > 0 and self.spans[0].shrinks_too_much(alphas[best]):
            best -= 1
        return float(alphas[best]), float(losses[best])


def descend(
    name: str, problem: Problem, spans: list[Span], alphas: np.ndarray, tolerance: float, most_rounds: int
) -> Descent:
    """Improve each span at the best alpha so far, until two rounds running gain less than `tolerance`."""
    state = checkpoint.recall(name) or Descent(spans)
    while not state.converged and state.rounds < most_rounds:
        started = time.perf_counter()
        alpha, _ = state.choice(alphas)
        spans = [_improved(problem, span, alpha, state.rounds) for span in state.spans]
        before, after = (float(np.mean([s.objective(alpha) for s in each])) for each in (state.spans, spans))
        # A perfect fit has no loss left to measure the gain against.
        quiet = before - after <= tolerance * max(after, 1e-4 * spans[0].quadratic(0)[2])
        state = Descent(spans, state.rounds + 1, state.quiet_rounds + 1 if quiet else 0)
        speed = sum(span.counts[0] for span in spans) / (time.perf_counter() - started)
        progress.end_round(progress.Round("averaged SGD", state.rounds, "loss", after, float(speed)))
        checkpoint.remember(name, state)
    return state


def _improved(problem: Problem, span: Span, alpha: float, round_index: int) -> Span:
    gradient = span.gradient(alpha)
    if not gradient.any() or len(span.moves) == problem.n_features:
        return span
    # The move is linear in the gradient, so only its direction matters, and that fits float32.
    anchor = (gradient / np.abs(gradient).max()).astype(np.float32)
    settings = span.fold, anchor, problem.corrections, alpha
    move = problem.shards.average("sgd-epoch", shard_epoch, problem.seed, round_index, *settings)
    if not np.isfinite(move).all():
        raise RunError("SGD diverged: its weights overflowed. Raise alpha, or rescale extreme values.")
    return span.with_move(problem, move)


def shard_epoch(
    shard: Shard,
    generator: np.random.Generator,
    fold: int,
    anchor: np.ndarray,
    corrections: np.ndarray | None,
    alpha: float,
) -> np.ndarray:
    rows, _ = _fold_rows(shard, fold)
    norm = float(shard.norms.sum()) / max(len(shard.norms), 1) or 1.0
    # The debiased gradient is noisy even along directions with no curvature, so it needs shorter steps.
    step = 1 / norm if corrections is None else 1 / max(norm, np.sqrt(norm * len(rows)))
    # The rows were shuffled once. Starting anywhere varies the order and still reads memory in sequence.
    rows = np.roll(rows, generator.integers(max(len(rows), 1)))
    return loops.epoch(*shard[:3], shard.norms, rows, anchor, corrections, step, alpha)


def curvature_sums(shard: Shard, fold: int, move: np.ndarray, corrections: np.ndarray | None) -> np.ndarray:
    zeros = np.zeros_like(shard.targets)
    parts = _fold_rows(shard, fold)
    return np.stack([loops.gradient_sum(*shard[:3], zeros, rows, move, corrections) for rows in parts])


def _target_sums(shard: Shard, fold: int, n_features: int) -> np.ndarray:
    sums = []
    for rows in _fold_rows(shard, fold):
        gradient = loops.gradient_sum(*shard[:3], shard.targets, rows, np.zeros(n_features), None)
        count = len(rows) if shard.weights is None else shard.weights[rows].sum()
        sums.append(np.concatenate([[count, np.square(shard.targets[rows]).sum()], -gradient]))
    return np.stack(sums)


def _normal_equations(shard: Shard, n_features: int) -> tuple[np.ndarray, np.ndarray]:
    gram = np.zeros((n_features, n_features))
    if shard.indices is None:
        full = shard.values.reshape(-1, n_features)
        for start in range(0, len(full), _ROWS_AT_ONCE):
            rows = full[start : start + _ROWS_AT_ONCE].astype(float)
            gram += rows.T @ rows
    else:
        sparse = Block(shard.indptr, shard.indices, shard.values, n_features).to_scipy().astype(float)
        gram += (sparse.T @ sparse).toarray()
    return _target_sums(shard, NO_FOLD, n_features), gram


def _fold_rows(shard: Shard, fold: int) -> tuple[np.ndarray, np.ndarray]:
    """Training rows and held-out rows."""
    rows = np.arange(len(shard.targets))
    if fold == NO_FOLD:
        return rows, rows[:0]
    if shard.folds is not None:
        return rows[shard.folds.train[fold]], rows[shard.folds.held[fold]]
    start, stop = fold * len(rows) // FOLDS, (fold + 1) * len(rows) // FOLDS
    return np.concatenate([rows[:start], rows[stop:]]), rows[start:stop]
