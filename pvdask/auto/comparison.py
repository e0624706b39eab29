"""Cross-validation of learners, and of their stack, on rows that they were not fitted on."""

import warnings
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import nnls

from pvdask.auto.learners import CONSTANT, family_of, fit_constant, fit_learners, outputs_of
from pvdask.data.block import Block
from pvdask.data.dataset import Dataset
from pvdask.data.table import Table
from pvdask.exceptions import InputError, PvdaskWarning
from pvdask.io.serialization import saved_as
from pvdask.model_selection.learner import FittedLearner, Learner
from pvdask.model_selection.metrics import Metric, clearly_lower, squared_errors
from pvdask.model_selection.splitters import N_FOLDS, RowSplitter
from pvdask.parallel import checkpoint, progress, tasks

BLEND = "blend"
# Up to here a fold is one task, since folds in parallel beat the small steps of one fold in parallel.
_ONE_TASK_ROWS = 2000
# A member with less weight than this is not worth refitting.
_LEAST_WEIGHT = 0.05


@saved_as("run-attempt")
@dataclass(frozen=True, eq=False)
class FoldResult:
    member: FittedLearner
    outputs: np.ndarray
    seconds: float


@dataclass(frozen=True, eq=False)
class Comparison:
    # Positions among the rows, in the order of the outputs.
    held_out: np.ndarray
    outputs: dict[str, np.ndarray]
    seconds: dict[str, float]
    # Those of the first fold.
    members: dict[str, FittedLearner]
    blend: dict[str, float]
    chosen: str
    # The rows that took part.
    n_rows: int

    @property
    def weights(self) -> dict[str, float]:
        return self.blend if self.chosen == BLEND else {self.chosen: 1.0}


def compare(data: Dataset, learners: list[Learner], metric: Metric, splitter: RowSplitter) -> Comparison:
    for learner in {family_of(own): own for own in reversed(learners)}.values():
        learner.check_memory(data)
    most_rows = min(learner.comparison_rows for learner in learners)
    if len(data) <= most_rows:
        return _compare(data, learners, metric, splitter, frugal=False)
    progress.note(f"Comparing models on {most_rows:,} of the {len(data):,} labelled rows")
    sampled = splitter.sample(data, int(most_rows))
    comparison = _compare(
        data.take(sampled), [own.on_sample() for own in learners], metric, splitter, frugal=True
    )
    return replace(comparison, held_out=np.flatnonzero(sampled)[comparison.held_out])


def _compare(
    data: Dataset, learners: list[Learner], metric: Metric, splitter: RowSplitter, frugal: bool
) -> Comparison:
    """`frugal` is for when a refit is dear: then a family's second learner must clearly add something."""
    folds = splitter.folds(data)[: None if all(learner.can_refit for learner in learners) else 1]
    if not folds:
        raise InputError(
            f"The target {data.name!r} has too few labelled rows (n_samples={len(data)}) "
            "to fit and to test a model.",
            "Label more rows.",
            "Label more rows, or give another --target.",
        )
    rivals = [learner for learner in learners if learner.name != CONSTANT]
    if len(folds) > 1 and len(data) <= _ONE_TASK_ROWS:
        shared = data.table.handles(), replace(data, table=Table((), data.table.columns))
        calls = [(*shared, held, rivals) for held in folds]
        results = checkpoint.step("folds", partial(tasks.run_each, "validate-fold", _fold_in_task, calls))
    else:
        results = [_fold(data, held, rivals, f"fold {number + 1}") for number, held in enumerate(folds)]

    by_name = {own[0].member.name: own for own in zip(*results, strict=True)}
    held_out = np.concatenate([np.flatnonzero(held) for held in folds])
    truth = data.truth[held_out]
    outputs = {name: np.vstack([fold.outputs for fold in own]) for name, own in by_name.items()}
    names = _worth_refitting(rivals, outputs, truth) if frugal else [learner.name for learner in rivals]
    blend: dict[str, float] = {}
    if len(names) > 1 and len(truth) >= 4 * N_FOLDS:
        blend, outputs[BLEND] = _stack({name: outputs[name] for name in names}, truth)
    eligible = [*names, *[BLEND] * (len(blend) > 1), *[CONSTANT] * (len(rivals) < len(learners))]
    # Error rates often tie, and then the better probabilities win.
    chosen = min(
        eligible, key=lambda n: (metric.score(outputs[n], truth), squared_errors(outputs[n], truth).sum())
    )
    seconds = {name: sum(fold.seconds for fold in own) for name, own in by_name.items()}
    members = {name: own[0].member for name, own in by_name.items()}
    return Comparison(held_out, outputs, seconds, members, blend, chosen, len(data))


def _fold(data: Dataset, held: np.ndarray, learners: list[Learner], label: str) -> list[FoldResult]:
    training = data.take(~held).persist()
    fitted = fit_learners(learners, training, label) | {fit_constant(training): 0.0}
    return list(map(FoldResult, fitted, outputs_of(list(fitted), data.table.take(held)), fitted.values()))


def _fold_in_task(
    blocks: list[Block], data: Dataset, held: np.ndarray, learners: list[Learner]
) -> list[FoldResult]:
    table = Table.of_block(Block.stack(blocks), data.table.columns)
    with warnings.catch_warnings():
        # The refit repeats these warnings once, and in the user's own process.
        warnings.simplefilter("ignore", PvdaskWarning)
        return _fold(replace(data, table=table), held, learners, "")


def _worth_refitting(learners: list[Learner], outputs: dict[str, np.ndarray], truth: np.ndarray) -> list[str]:
    def losses(kept: list[str]) -> np.ndarray:
        return squared_errors(_stack({name: outputs[name] for name in kept}, truth)[1], truth)

    names = [learner.name for learner in learners]
    quickest = {family_of(learner): learner.name for learner in reversed(learners)}.values()
    fewer = [name for name in names if name in quickest]
    return names if clearly_lower(losses(names), losses(fewer), 1.0) else fewer


def _stack(outputs: dict[str, np.ndarray], truth: np.ndarray) -> tuple[dict[str, float], np.ndarray]:
    """Stacking weights from all rows, and each row's blended output under weights from other rows."""
    stacked = np.stack(list(outputs.values()), axis=-1)
    errors, parts = stacked - truth[..., None], np.arange(len(truth)) % N_FOLDS
    blended = np.empty_like(truth, dtype=float)
    for part in range(N_FOLDS):
        blended[parts == part] = stacked[parts == part] @ _weights(errors[parts != part])
    return {name: float(w) for name, w in zip(outputs, _weights(errors), strict=True) if w}, blended


def _weights(errors: np.ndarray) -> np.ndarray:
    """The least squared error over weights that are not negative and sum to 1."""
    errors = errors.reshape(-1, errors.shape[-1])
    count = errors.shape[1]
    # A small ridge evens out members that agree, and the last equation holds the sum of the weights.
    ridge = np.eye(count) / np.sqrt(count * len(errors))
    system = np.vstack([errors / (np.linalg.norm(errors) or 1), ridge, np.ones(count)])
    weights = nnls(system, np.append(np.zeros(len(system) - 1), 1))[0]
    weights[weights < _LEAST_WEIGHT * weights.sum()] = 0
    return weights / weights.sum()
