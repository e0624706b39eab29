"""The models that a run compares, behind one interface.

Outputs are rows × 1 predictions or, for classes, rows × classes probabilities.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from pvdask.core.errors import InputError
from pvdask.core.saving import saved_as
from pvdask.core.table import Table
from pvdask.estimators.budgeted import BudgetedRegressor
from pvdask.estimators.karma import KarmaRidge, KarmaSVC, KarmaSVR
from pvdask.estimators.noisy import NoisyKernelRegressor
from pvdask.estimators.sgd import AveragedSGDRegressor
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

    def outputs(self, table: Table) -> np.ndarray:
        if self.estimator is None or not table.n_rows:
            return np.tile(self.constant, (table.n_rows, 1))
        if isinstance(self.estimator, KarmaSVC):
            # A fold may lack some classes. Those that it has are then named by their positions.
            outputs, found = np.zeros((table.n_rows, len(self.constant))), self.estimator.classes_
            outputs[:, found if len(found) < len(self.constant) else slice(None)] = (
                self.estimator.predict_proba(table)
            )
            return outputs
        predictions = self.estimator.predict(table)[:, None]
        if len(self.constant) == 1:
            return predictions
        second = np.clip((predictions + 1) / 2, 0.001, 0.999)
        return np.hstack([1 - second, second])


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


def fit_member(
    name: str,
    examples: Examples,
    settings: ModelSettings,
    fitted: Sequence[Member] = (),
    earlier: Member | None = None,
) -> Member:
    """`fitted` are other members on the same rows. `earlier` is this one on other rows, for a warm start."""
    constant = examples.truth.mean(axis=0)
    if name == CONSTANT or (examples.n_classes and constant.max() == 1):
        return Member(name, None, constant)
    if earlier is not None and hasattr(earlier.estimator, "warm_start"):
        estimator = copy(earlier.estimator).set_params(warm_start=True)
    else:
        estimator = _estimator(name, settings, bool(examples.n_classes))
        for other in fitted:
            if other.name == "karma-ridge" and other.estimator is not None and name.startswith("karma"):
                paper = settings.kernel == "paper"
                estimator.set_params(
                    **{"degree": other.parameters["degree"]}
                    if paper
                    else {"kernel": other.parameters["kernel"]}
                )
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
