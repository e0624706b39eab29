"""From labelled rows to functions with the learnt kernel: the pool's tasks, then passes over all rows."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import Bounds, minimize
from scipy.stats import rankdata

from pvdask.data.block import Block
from pvdask.data.dataset import Dataset
from pvdask.io.serialization import saved_as
from pvdask.karma import sizing
from pvdask.karma.learned.evidence import Dependence
from pvdask.karma.learned.pool import THIN, Design, Pool, Request, Validation, stack_levels
from pvdask.karma.learned.predictor import Centres, LearnedPredictor, slabs
from pvdask.karma.learned.primal import SQUARED, PrimalLoss, Solution
from pvdask.model_selection.folds import Folds, draw_sample, inner_folds
from pvdask.parallel import progress, tasks
from pvdask.preprocessing.encoding import TableEncoder
from pvdask.preprocessing.ranges import usual_range
from pvdask.preprocessing.target_statistics import TargetStatistics, statistic_folds
from pvdask.preprocessing.weights import relative_weights, take_rows

_CHAINS = 3
# Below this many rows the kernel's own weights overfit, so each chain is judged with its own kernel.
_FEW_ROWS = 1500
_POOL_ROWS = 65_536
_ALL_CENTRES, _MOST_CENTRES, _CHAIN_CENTRES = 4608, 2560, 640
_MOST_PASSES = 5


@saved_as("karma-learned-fit")
@dataclass(frozen=True, eq=False)
class LearnedFit:
    """The functions that one kernel serves. An estimator takes the stack that its loss allows."""

    centres: Centres
    ridges: dict[str, float]
    # By the function's name: coefficients of shape (centres, outputs).
    functions: dict[str, np.ndarray]
    # By the name of an estimator's loss: weights of shape (levels, functions), and intercepts.
    stacks: dict[str, tuple[np.ndarray, np.ndarray]]
    baseline: np.ndarray
    steps: int
    gain: float
    # The targets' mean and deviation.
    shift: float = 0.0
    scale: float = 1.0

    def predictor(self, loss: str, limits: tuple[float, float]) -> LearnedPredictor:
        weights, intercepts = self.stacks[loss]
        coefficients = np.einsum("lf,fco->clo", weights, np.stack(list(self.functions.values())))
        intercepts, baseline = (self.shift + self.scale * own for own in (intercepts, self.baseline))
        return LearnedPredictor(self.centres, self.scale * coefficients, intercepts, baseline, limits)

    def importances(self, n_columns: int) -> np.ndarray:
        sources = self.centres.encoder.statistics.sources
        relevance = self.centres.kernel.relevance(n_columns + len(sources))
        shares = np.bincount([*range(n_columns), *sources], relevance)
        return shares / (shares.sum() or 1)


def most_centres(n_rows: int, effort: float) -> int:
    """Few rows can all be centres."""
    scale = min(effort, 4) ** 0.5
    return n_rows if n_rows <= _ALL_CENTRES * scale else max(round(_MOST_CENTRES * scale), 64)


def check_room(n_rows: int, centres: int | None, effort: float) -> None:
    pool = min(n_rows, pool_rows(effort))
    centres = min(centres or most_centres(pool, effort), pool)
    sizing.require_room("nystrom", 4 * (pool * (centres + 1500) + 5 * centres**2))


def pool_rows(effort: float) -> int:
    return round(_POOL_ROWS * min(effort, 1) ** 0.5)


def fit_learned(data: Dataset, targets: np.ndarray, request: Request) -> LearnedFit:
    """`data.table` holds categories' codes. `targets` are rows × outputs, and ±1 for classes."""
    weights = relative_weights(data.weights)[0]
    weights, shift, scale = np.ones(len(data)) if weights is None else weights, 0.0, 1.0
    labels = data.y if data.n_classes else None
    drawn = draw_sample(len(data), pool_rows(request.effort), request.seed, data.groups, labels)
    if not data.n_classes:
        targets = np.clip(targets, *usual_range(targets[:, 0]))
        shift = float(np.average(targets[:, 0], weights=weights))
        scale = float(np.sqrt(np.average((targets[:, 0] - shift) ** 2, weights=weights))) or 1.0
        targets = (targets - shift) / scale
    parts = statistic_folds(len(data), data.groups, request.seed)
    statistics = TargetStatistics.fit(data.table, targets, weights, parts)

    order = np.random.default_rng(request.seed).permutation(drawn.sum())
    rows = np.flatnonzero(drawn)[order]
    by_row = [take_rows(own, rows) for own in (data.groups, data.time, labels)]
    folds = inner_folds(np.ones(len(rows), bool), request.seed, *by_row)
    dependence = Dependence(by_row[0], None if by_row[1] is None else rankdata(by_row[1]))
    categories = list(data.table.columns.categories)
    own = statistics, categories, order, parts[rows], targets[rows], weights[rows], dependence
    pool = tasks.submit("encode-rows", _prepare, data.table.take(drawn).handles(), request, *own)
    # With time, folds are half as large, and the last has the most rows before it.
    count = min(_CHAINS if data.time is None else len(folds), len(folds)) if len(rows) < _FEW_ROWS else 1
    folds = Folds(folds.train[-count:], folds.held[-count:])
    calls = [
        (pool, folds.train[n % count], folds.held[n] if 1 < count > n else None, n)
        for n in range(max(count, _CHAINS))
    ]
    logs, found = zip(*tasks.run_each("learn-kernel", _chain, calls), strict=True)
    averaged = {name: np.mean([own[name] for own in logs], axis=0) for name in logs[0]}
    growth = weights.sum() / weights[rows].sum() if len(rows) < len(data) else None
    validations = [own for own in found if own is not None]
    fit, start = tasks.run("solve-kernel", _solve, pool, averaged, folds, validations, growth)
    if start:
        fit = _on_all_rows(fit, start, data, targets, weights, parts, request.tolerance)
    return replace(fit, shift=shift, scale=scale)


def _prepare(
    blocks: list[Block],
    request: Request,
    statistics: TargetStatistics,
    categories: list[int],
    order: np.ndarray,
    parts: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    dependence: Dependence,
) -> Pool:
    rows = statistics.extend(Block.stack(blocks).to_dense().astype(float)[order], parts)
    return Pool.of(
        request, TableEncoder.fit(rows, categories, statistics), rows, targets, weights, dependence
    )


def _chain(
    pool: Pool, train: np.ndarray, held: np.ndarray | None, number: int
) -> tuple[dict[str, np.ndarray], Validation | None]:
    logs = pool.learn(train, number)
    return logs, None if held is None else Design(pool, logs, _CHAIN_CENTRES).validate(train, held)


@dataclass(frozen=True, eq=False)
class _Start:
    """Where the passes over all rows begin, for one function."""

    loss: PrimalLoss
    weights: np.ndarray
    # The Cholesky factors of the centres' kernel, and of the expected Hessian.
    whitener: np.ndarray
    preconditioner: np.ndarray


def _solve(
    pool: Pool, logs: dict[str, np.ndarray], folds: Folds, validations: list[Validation], growth: float | None
) -> tuple[LearnedFit, dict[str, _Start]]:
    # The less noise there is, and the more rows, the finer the function that can be learnt.
    n_rows, effort = len(pool.rows) * (growth or 1), pool.request.effort
    wanted = round(
        450 * effort**0.5 * (n_rows / 2000) ** 0.25 / replace(pool.kernel, logs=logs).noise ** 0.75
    )
    design = Design(
        pool, logs, pool.request.centres or min(max(wanted, 64), most_centres(len(pool.rows), effort))
    )
    validations = validations or [design.validate(folds.train[0], folds.held[0])]
    ridges = {
        name: float(np.exp(np.mean([np.log(v.ridges[name]) for v in validations]))) for name in pool.names
    }
    ridges |= pool.request.ridges
    found = Validation(ridges, *map(np.concatenate, list(zip(*validations, strict=True))[1:]))
    stacks = {}
    for loss, names in {SQUARED: (SQUARED, THIN), pool.names[1]: pool.names}.items():
        weights, shifts = stack_levels(pool, found, names)
        stacks[loss] = weights, shifts + pool.judge.offset
    used = np.vstack([weights for weights, _ in stacks.values()]).max(axis=0) > 0
    unused = Solution(np.zeros((len(design.centres.rows), pool.targets.shape[1])))
    solutions = {
        name: design.fit(name, ridges[name]) if own else unused
        for name, own in zip(pool.names, used, strict=True)
    }
    functions = {name: design.centres.unwhiten(own.coefficients) for name, own in solutions.items()}
    steps, gain = max(own.steps for own in solutions.values()), max(own.gain for own in solutions.values())
    starts = {}
    for name in pool.names[:2] if growth else ():
        weights = solutions[name].coefficients
        preconditioner = design.preconditioner(name, ridges[name], weights, growth or 1)
        starts[name] = _Start(design.loss(name), weights, design.centres.factor, preconditioner)
    centres = replace(design.centres)  # This drops what it has cached.
    return LearnedFit(centres, ridges, functions, stacks, pool.judge.offset, steps, gain), starts


def _on_all_rows(
    fit: LearnedFit,
    starts: dict[str, _Start],
    data: Dataset,
    targets: np.ndarray,
    weights: np.ndarray,
    parts: np.ndarray,
    tolerance: float,
) -> LearnedFit:
    """L-BFGS from the pool's solution and with its Hessian, so that the passes do not grow with the rows."""
    each = list(zip(*map(data.table.split, (targets, weights, parts)), strict=True))
    shared = tasks.broadcast((fit.centres, [start.loss for start in starts.values()]))
    shape, history = (len(starts), *fit.functions[SQUARED].shape), []
    divide = partial(solve_triangular, lower=True, check_finite=False)

    def unpack(point: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
        pairs = zip(starts.values(), point.reshape(shape), strict=True)
        whitened = [start.weights + divide(start.preconditioner, own, trans="T") for start, own in pairs]
        return whitened, [
            divide(s.whitener, own, trans="T") for s, own in zip(starts.values(), whitened, strict=True)
        ]

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        started, (whitened, coefficients) = time.perf_counter(), unpack(point)
        value, sums = data.table.reduce(
            "kernel-gradient", _gradient, shared, np.stack(coefficients), each=each
        )
        gradients = []
        for (name, start), own, total in zip(starts.items(), whitened, sums, strict=True):
            value += fit.ridges[name] * np.vdot(own, own) / 2
            gradients.append(
                divide(start.preconditioner, divide(start.whitener, total) + fit.ridges[name] * own)
            )
        # In these coordinates the Hessian is nearly 1, so this is what is left to gain.
        history.append((value, float(np.square(gradients).sum() / 2 / value), point.copy()))
        speed = len(data) / (time.perf_counter() - started)
        progress.end_round(
            progress.Round("kernel", len(history), "relative gap", history[-1][1], speed, tolerance)
        )
        if history[-1][1] <= tolerance or len(history) >= _MOST_PASSES:
            raise StopIteration
        return value, np.ravel(gradients)

    with suppress(StopIteration):
        # Only with bounds does SciPy take the whole first step, which here is Newton's.
        bounds = Bounds(np.full(np.prod(shape), -1e30), 1e30)
        minimize(objective, np.zeros(np.prod(shape)), jac=True, method="L-BFGS-B", bounds=bounds)
    _, gain, best = min(history, key=lambda entry: entry[0])
    functions = fit.functions | dict(zip(starts, unpack(best)[1], strict=True))
    return replace(fit, functions=functions, steps=len(history), gain=gain)


def _gradient(
    block: Block,
    own: tuple[np.ndarray, ...],
    shared: tuple[Centres, list[PrimalLoss]],
    coefficients: np.ndarray,
) -> tuple[float, np.ndarray]:
    """The losses' sum, and its gradient by the coefficients."""
    (centres, losses), value, sums = shared, 0.0, np.zeros(coefficients.shape)
    for rows, X in slabs(block):
        targets, weights, parts = (values[rows] for values in own)
        for tile_rows, tile in centres.tiles(centres.encoder.transform(X, parts)):
            tile, truth = tile.astype(float), targets[tile_rows]
            for loss, total, scores in zip(losses, sums, tile @ coefficients, strict=True):
                value += weights[tile_rows] @ loss.values(scores, truth)
                total += tile.T @ (loss.slopes(scores, truth) * weights[tile_rows, None])
    return value, sums
