"""The models that a run compares, behind one interface.

Outputs are rows × 1 predictions or, for classes, rows × classes probabilities.
"""

import time
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from pvdask.budget.estimator import BudgetedRegressor
from pvdask.data.table import Table
from pvdask.exceptions import InputError
from pvdask.io.serialization import saved_as
from pvdask.karma import reuse
from pvdask.karma.base import KarmaModel, score_together
from pvdask.karma.estimators import KarmaRidge, KarmaSVC, KarmaSVR
from pvdask.linear.estimator import AveragedSGDRegressor
from pvdask.noisy.estimator import NoisyKernelRegressor
from pvdask.parallel import checkpoint, progress
from pvdask.preprocessing.moments import ColumnMoments
from pvdask.workflow.settings import ModelSettings

CONSTANT, BUDGETED, NOISY = "constant", "budgeted", "noisy-kernel"


@dataclass(frozen=True, eq=False)
class Examples:
    table: Table
    y: np.ndarray
    # 0 for regression.
    n_classes: int
    ids: np.ndarray

    def take(self, chosen: np.ndarray) -> "Examples":
        return Examples(self.table.take(chosen), self.y[chosen], self.n_classes, self.ids[chosen])

    @property
    def truth(self) -> np.ndarray:
        """The outputs of a perfect model."""
        return np.eye(self.n_classes)[self.y.astype(int)] if self.n_classes else self.y[:, None]


@saved_as("run-member")
@dataclass(frozen=True, eq=False)
class Member:
    name: str
    estimator: Any
    # The constant's output, which is all there is without an estimator.
    constant: np.ndarray

    @property
    def parameters(self) -> dict[str, Any]:
        return {} if self.estimator is None else self.estimator.chosen_params_

    def from_scores(self, scores: np.ndarray) -> np.ndarray:
        """Outputs, from what the estimator computes on the workers."""
        if isinstance(self.estimator, KarmaSVC):
            # A fold may lack some classes. Those that it has are then named by their positions.
            outputs, found = np.zeros((len(scores), len(self.constant))), self.estimator.classes_
            places = found if len(found) < len(self.constant) else slice(None)
            outputs[:, places] = np.exp(self.estimator._log_probabilities(scores))
            return outputs
        predictions = scores.reshape(-1, 1)
        if len(self.constant) == 1:
            return predictions
        second = np.clip((predictions + 1) / 2, 0.001, 0.999)
        return np.hstack([1 - second, second])


def outputs_of(members: Sequence[Member], table: Table) -> list[np.ndarray]:
    """The members must have been fitted on the same rows."""
    learnt = [member for member in members if member.estimator is not None and table.n_rows]
    table = table.persist() if len(learnt) > 1 else table
    kernels = [member for member in learnt if isinstance(member.estimator, KarmaModel)]
    scores = dict(zip(kernels, score_together([member.estimator for member in kernels], table), strict=True))
    scores |= {member: member.estimator.predict(table) for member in learnt if member not in scores}
    return [
        member.from_scores(scores[member])
        if member in scores
        else np.tile(member.constant, (table.n_rows, 1))
        for member in members
    ]


def candidate_names(settings: ModelSettings, n_classes: int) -> list[str]:
    """In the order of fitting: ridge is first, since the others take over its kernel."""
    machine = "karma-svc" if n_classes else "karma-svr"
    asked = {machine if name.startswith("karma-sv") else name for name in settings.models} - {"auto"}
    special = [BUDGETED] * (settings.budget is not None) + [NOISY] * (settings.copies is not None)
    if len(special) + bool(asked) > 1:
        raise InputError("--budget, --copies and --model each choose the model. Give one of them.")
    if n_classes > 2 and (special or "sgd" in asked):
        flag = "--budget" if BUDGETED in special else "--copies" if special else "--model sgd"
        raise InputError(
            f"{flag} predicts numbers or two classes, and the target has {n_classes}. Leave it out."
        )
    usual = ["karma-ridge", machine, *["sgd"] * (n_classes <= 2)]
    return special or [name for name in usual if name in asked or not asked]


def is_kernel(name: str) -> bool:
    return name.startswith("karma")


def check_room(examples: Examples, settings: ModelSettings) -> None:
    """Refuse a kernel on all these rows now, if it would be refused after the comparison."""
    estimator = _estimator("karma-ridge", settings, classes=False)
    estimator._check_settings()
    estimator._plan(ColumnMoments.of(examples.table))


def constant_member(examples: Examples) -> Member:
    return Member(CONSTANT, None, examples.truth.mean(axis=0))


def fit_members(
    names: Sequence[str],
    examples: Examples,
    settings: ModelSettings,
    label: str,
    earlier: Mapping[str, Member] | None = None,
) -> dict[Member, float]:
    """Each member, and the seconds that it took. `earlier` holds them on other rows, for a warm start."""
    fitted: dict[Member, float] = {}

    def timed_fit(name: str) -> tuple[Member, float]:
        started = time.perf_counter()
        member = _fit(name, examples, settings, list(fitted), (earlier or {}).get(name))
        return member, time.perf_counter() - started

    # The kernel's blocks go before the next kind of model needs the room.
    for _, alike in groupby(names, is_kernel):
        with reuse.same_rows():
            for name in alike:
                with progress.stage(f"{name}, {label}"):
                    fitted.update([checkpoint.step(f"{name}, {label}", partial(timed_fit, name))])
    return fitted


def _fit(
    name: str, examples: Examples, settings: ModelSettings, fitted: Sequence[Member], earlier: Member | None
) -> Member:
    constant = examples.truth.mean(axis=0)
    if name == CONSTANT or (examples.n_classes and constant.max() == 1):
        return Member(name, None, constant)
    if earlier is not None and hasattr(earlier.estimator, "warm_start"):
        solver = {"solver": settings.solver} if is_kernel(name) else {}
        estimator = copy(earlier.estimator).set_params(warm_start=True, **solver)
    else:
        estimator = _estimator(name, settings, bool(examples.n_classes))
        for other in fitted:
            if other.name == "karma-ridge" and other.estimator is not None and is_kernel(name):
                taken = "degree" if settings.kernel == "paper" else "kernel"
                estimator.set_params(**{taken: other.parameters[taken]})
    y = examples.y
    if examples.n_classes:
        y = y.astype(int) if isinstance(estimator, KarmaSVC) else 2 * y - 1
    groups = {"groups": np.unique(examples.ids, return_inverse=True)[1]} if name == NOISY else {}
    return Member(name, estimator.fit(examples.table, y, **groups), constant)


def _estimator(name: str, settings: ModelSettings, classes: bool) -> Any:
    seed = settings.seed
    if name == BUDGETED:
        return BudgetedRegressor(budget=settings.budget or 0, random_state=seed)
    if name == NOISY:
        return NoisyKernelRegressor(random_state=seed)
    if name == "sgd":
        alone = set(settings.models) == {"sgd"}
        return AveragedSGDRegressor(
            settings.gradient, alpha=settings.alpha if alone else None, random_state=seed
        )
    shared = {part: getattr(settings, part) for part in ("degree", "kernel", "solver", "centres", "effort")}
    if name == "karma-svr":
        return KarmaSVR(
            C=settings.C, epsilon=settings.epsilon, loss="epsilon_insensitive", random_state=seed, **shared
        )
    if name == "karma-svc":
        return KarmaSVC(C=settings.C, loss="hinge", random_state=seed, **shared)
    if classes:
        return KarmaSVC(
            C=settings.alpha and 0.5 / settings.alpha, loss="squared", random_state=seed, **shared
        )
    return KarmaRidge(alpha=settings.alpha, random_state=seed, **shared)
