"""Minimising a sum over rows in a few passes, however many rows there are.

The caller changes coordinates so that the Hessian, as a sample of rows gives it, is the identity. L-BFGS
corrects that guess. It runs on nested samples, each eight times the last, and solves each only to its own
sampling error, so that it meets all the rows with little left to do.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from pvdask.data.labelled import LabelledTable
from pvdask.io.serialization import saved_as
from pvdask.parallel import checkpoint, progress

_GROWTH = 8
_PAIRS = 12
# The last step is not measured. With a good Hessian it closes all but about this share of the gap.
_LEFT_BY_A_STEP = 0.1
# A sample of up to this many cells is loaded once for all its passes.
_HELD_CELLS = 2**25

# From some of the rows, the factor by which all outnumber them, and a point: the objective and its gradient.
Objective = Callable[[LabelledTable, float, np.ndarray], tuple[float, np.ndarray]]


@saved_as("quasi-newton-state")
@dataclass(frozen=True, eq=False)
class Minimum:
    # Where the objective is to be measured next, and in the end the solution.
    point: np.ndarray
    # What the last step was expected to gain, as a share of the objective.
    gain: float = np.inf
    # Over all the rows, and over any.
    passes: int = 0
    rounds: int = 0
    # Of the samples, how many are done.
    stage: int = 0
    # The lowest objective on the present sample, with its point and gradient.
    best: tuple[float, np.ndarray, np.ndarray] | None = None
    # Recent moves, each with the change in the gradient that it made.
    pairs: tuple[tuple[np.ndarray, np.ndarray], ...] = field(default_factory=tuple)

    @property
    def gap(self) -> float:
        """The estimated share of the objective that is still to gain."""
        return _LEFT_BY_A_STEP * self.gain


def minimise(
    objective: Objective,
    rows: LabelledTable,
    start: np.ndarray,
    start_rows: int,
    tolerance: float,
    most_passes: int,
    seed: int,
) -> Minimum:
    """`start` is about as good as `start_rows` rows can make it. `most_passes` holds for each sample."""
    sizes = [rows.n_rows / _GROWTH**power for power in range(12, 0, -1)]
    sizes = [*(size for size in sizes if size >= 2 * start_rows), rows.n_rows]
    state: Minimum = checkpoint.recall("quasi-newton") or Minimum(start)
    for stage, size in list(enumerate(sizes))[state.stage :]:
        sample, is_last = rows.sample(size, seed), stage == len(sizes) - 1
        if not is_last and size * rows.columns.count <= _HELD_CELLS:
            sample = sample.persist()
        # The next sample's solution differs from this one's by about the unknowns over the rows.
        goal = tolerance if is_last else max(tolerance, start.size / size / 4)
        while state.stage == stage:
            started = time.perf_counter()
            state = _advance(state, *objective(sample, rows.n_rows / size, state.point))
            speed = size / (time.perf_counter() - started)
            progress.end_round(
                progress.Round("kernel", state.rounds, "relative gap", state.gap, speed, tolerance)
            )
            if state.gap <= goal or state.passes >= most_passes:
                state = _settled(state, goal)
                state = replace(state, stage=stage + 1, best=None, passes=state.passes * is_last)
            checkpoint.remember("quasi-newton", state)
    return state


def _advance(state: Minimum, value: float, gradient: np.ndarray) -> Minimum:
    """A step that overshot is taken back, and what it showed of the curvature shortens the next."""
    best, pairs = state.best, state.pairs
    if best is not None:
        move, change = state.point - best[1], gradient - best[2]
        if np.vdot(move, change) > 0:
            pairs = (*pairs, (move, change))[-_PAIRS:]
    overshot = best is not None and not value < best[0]
    if best is None or not overshot:
        best = value, state.point, gradient
    step = _newton_step(best[2], pairs)
    gain = float(np.vdot(step, best[2]) / 2 / max(best[0], 1e-300))
    if overshot:
        step *= min(1, np.linalg.norm(move) / 2 / (np.linalg.norm(step) or 1))
    return Minimum(best[1] - step, gain, state.passes + 1, state.rounds + 1, state.stage, best, pairs)


def _settled(state: Minimum, goal: float) -> Minimum:
    """Far from the minimum, a step that was not measured could do harm."""
    assert state.best is not None
    return (
        state if state.gap <= goal else replace(state, point=state.best[1], gain=state.gain / _LEFT_BY_A_STEP)
    )


def _newton_step(gradient: np.ndarray, pairs: tuple[tuple[np.ndarray, np.ndarray], ...]) -> np.ndarray:
    """The two-loop recursion, from the identity."""
    step, factors = gradient.copy(), []
    for move, change in reversed(pairs):
        factors.append(np.vdot(move, step) / np.vdot(move, change))
        step -= factors[-1] * change
    for (move, change), factor in zip(pairs, reversed(factors), strict=True):
        step += (factor - np.vdot(change, step) / np.vdot(move, change)) * move
    return step
