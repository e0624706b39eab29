"""Comparing models, and a blend of them, on rows that they were not fitted on."""

import warnings
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import nnls

from pvdask.auto.learners import (
    BUDGETED,
    CONSTANT,
    Examples,
    Member,
    candidate_names,
    check_room,
    constant_member,
    fit_members,
    is_kernel,
    outputs_of,
)
from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.exceptions import InputError, PvdaskWarning
from pvdask.io.serialization import saved_as
from pvdask.karma.sample import clearly_lower
from pvdask.karma.selection import POOL_ROWS
from pvdask.karma.sizing import exact_rows
from pvdask.model_selection import metrics
from pvdask.model_selection.splitters import N_FOLDS, held_out_folds, in_sample
from pvdask.parallel import checkpoint, progress, tasks
from pvdask.workflow.settings import ModelSettings

BLEND = "blend"

# Up to here a fold is one task, since folds in parallel beat the small steps of one fold in parallel.
_ONE_TASK_ROWS = 2000
# A member with less weight than this is not worth refitting.
_LEAST_WEIGHT = 0.05


@saved_as("run-attempt")
@dataclass(frozen=True, eq=False)
class FoldResult:
    """One member on one fold."""

    member: Member
    outputs: np.ndarray
    seconds: float


@dataclass(frozen=True, eq=False)
class Comparison:
    # Positions among the examples, in the order of the outputs.
    held_out: np.ndarray
    outputs: dict[str, np.ndarray]
    seconds: dict[str, float]
    # Those of the first fold.
    members: dict[str, Member]
    blend: dict[str, float]
    chosen: str
    # The examples that took part.
    n_rows: int

    @property
    def weights(self) -> dict[str, float]:
        return self.blend if self.chosen == BLEND else {self.chosen: 1.0}


def compare(target: str, examples: Examples, settings: ModelSettings) -> Comparison:
    names = candidate_names(settings, examples.n_classes)
    most_rows, has_kernel = max(exact_rows(settings.effort), POOL_ROWS), any(map(is_kernel, names))
    if has_kernel:
        check_room(examples, settings)
    if len(examples.y) <= most_rows or not has_kernel:
        return _compare(target, examples, names, settings, frugal=False)
    progress.note(f"Comparing models on {most_rows:,} of the {len(examples.y):,} labelled rows")
    sampled = in_sample(examples.ids, most_rows, settings.seed)
    # The sample must be solved as all the rows will be.
    settings = replace(settings, solver="nystrom") if settings.solver == "auto" else settings
    comparison = _compare(target, examples.take(sampled), names, settings, frugal=True)
    return replace(comparison, held_out=np.flatnonzero(sampled)[comparison.held_out])


def _compare(
    target: str, examples: Examples, names: list[str], settings: ModelSettings, frugal: bool
) -> Comparison:
    """`frugal` is for when a refit is dear: then a second kernel model must clearly add something."""
    # A second fold would read the training rows a second time.
    folds = held_out_folds(examples.ids, settings.seed)[: 1 if BUDGETED in names else None]
    if not folds:
        raise InputError(
            f"The target {target!r} has only {len(examples.y)} labelled rows, too few to fit and to test a "
            "model. Label more rows, or give another --target."
        )
    if len(folds) > 1 and len(examples.y) <= _ONE_TASK_ROWS:
        shared = examples.table.handles(), replace(examples, table=Table((), examples.table.columns))
        calls = [(*shared, held, names, settings) for held in folds]
        results = checkpoint.step("folds", partial(tasks.run_each, "validate-fold", _fold_in_task, calls))
    else:
        results = [
            _fold(examples, held, names, settings, f"fold {number + 1}") for number, held in enumerate(folds)
        ]
    attempts = {own[0].member.name: own for own in zip(*results, strict=True)}
    held_out = np.concatenate([np.flatnonzero(held) for held in folds])
    truth = examples.truth[held_out]
    outputs = {name: np.vstack([attempt.outputs for attempt in own]) for name, own in attempts.items()}
    if frugal:
        names = _worth_refitting(names, outputs, truth)
    blend: dict[str, float] = {}
    if len(names) > 1 and len(truth) >= 4 * N_FOLDS:
        blend, outputs[BLEND] = _blend({name: outputs[name] for name in names}, truth)
    eligible = [*names, *[BLEND] * (len(blend) > 1)]
    if not (set(settings.models) - {"auto"}) and len(attempts) > 2:
        eligible.append(CONSTANT)
    # Error rates often tie, and then the better probabilities win.
    chosen = min(
        eligible, key=lambda n: (metrics.score(outputs[n], truth), ((outputs[n] - truth) ** 2).sum())
    )
    seconds = {name: sum(attempt.seconds for attempt in own) for name, own in attempts.items()}
    members = {name: own[0].member for name, own in attempts.items()}
    return Comparison(held_out, outputs, seconds, members, blend, chosen, len(examples.y))


def _fold(
    examples: Examples, held: np.ndarray, names: list[str], settings: ModelSettings, label: str
) -> list[FoldResult]:
    training = examples.take(~held)
    fitted = fit_members(names, replace(training, table=training.table.persist()), settings, label)
    fitted[constant_member(training)] = 0.0
    outputs = outputs_of(list(fitted), examples.table.take(held))
    return list(map(FoldResult, fitted, outputs, fitted.values()))


def _fold_in_task(
    blocks: list[Block], examples: Examples, held: np.ndarray, names: list[str], settings: ModelSettings
) -> list[FoldResult]:
    table = Table.of_block(Block.stack(blocks), examples.table.columns)
    with warnings.catch_warnings():
        # What they say of the data, the refit says once, and in the user's terminal.
        warnings.simplefilter("ignore", PvdaskWarning)
        return _fold(replace(examples, table=table), held, names, settings, "")


def _worth_refitting(names: list[str], outputs: dict[str, np.ndarray], truth: np.ndarray) -> list[str]:
    def losses(kept: list[str]) -> np.ndarray:
        return ((_blend({name: outputs[name] for name in kept}, truth)[1] - truth) ** 2).sum(axis=1)

    # Ridge is first, and takes the fewest passes.
    fewer = [name for name in names if name not in list(filter(is_kernel, names))[1:]]
    return names if clearly_lower(losses(names), losses(fewer), 1.0) else fewer


def _blend(outputs: dict[str, np.ndarray], truth: np.ndarray) -> tuple[dict[str, float], np.ndarray]:
    """Weights from all rows, and each row's blended output under weights from other rows."""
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
    # Members that agree share their weight, and the last line makes the least squares find the simplex.
    spread = np.eye(count) / np.sqrt(count * len(errors))
    system = np.vstack([errors / (np.linalg.norm(errors) or 1), spread, np.ones(count)])
    weights = nnls(system, np.append(np.zeros(len(system) - 1), 1))[0]
    weights[weights < _LEAST_WEIGHT * weights.sum()] = 0
    return weights / weights.sum()
