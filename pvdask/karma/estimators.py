"""Kernel machines for rows with gaps. docs/python.md explains the parameters that they share."""

from typing import Any

import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets

from pvdask.base import all_or_nothing
from pvdask.exceptions import InputError
from pvdask.io.serialization import saved_as
from pvdask.karma.base import KarmaModel
from pvdask.karma.calibration import logits
from pvdask.validation import check_choice, check_number

MOST_CLASSES = 200


@saved_as("karma-svr")
class KarmaSVR(RegressorMixin, KarmaModel):
    """Minimise ½‖w‖² + C·Σ max(|y − f(x)| − epsilon, 0), with an intercept that is not penalised.

    Parameters
    ----------
    C, epsilon, degree : number or None
        None is searched, by validation inside the training rows.
    loss : "auto", "epsilon_insensitive" or "squared_epsilon_insensitive"
        "auto" is the first if C is given, and otherwise whichever validates better.
    kernel : "auto", "paper" or dict
        "paper" is the literal kernel. A dict pins some parts of the family, named as in `kernel_`.
    solver : "auto", "exact", "nystrom" or "online"
    centres : int or None
        For "nystrom". None follows `effort`.
    effort : float
        How much time the search and the "auto" solver may take, relative to the default.
    tol, max_iter
        Stop at this relative duality gap, or after this many passes over the kernel.
    warm_start : bool
        Refit with the earlier choice of kernel and loss, while the number of rows is much the same.
    random_state : int, RandomState or None

    Attributes
    ----------
    kernel_, chosen_params_, solver_, n_iter_, duality_gap_, column_importances_
    """

    def __init__(
        self,
        *,
        C: float | None = None,
        epsilon: float | None = None,
        degree: int | None = None,
        loss: str = "auto",
        kernel: str | dict[str, Any] = "auto",
        solver: str = "auto",
        centres: int | None = None,
        effort: float = 1.0,
        tol: float = 1e-3,
        max_iter: int = 300,
        warm_start: bool = False,
        random_state: Any = None,
    ) -> None:
        self.C = C
        self.epsilon = epsilon
        self.degree = degree
        self.loss = loss
        self.kernel = kernel
        self.solver = solver
        self.centres = centres
        self.effort = effort
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.random_state = random_state

    @all_or_nothing
    def fit(self, X: Any, y: Any) -> "KarmaSVR":
        check_number("epsilon", self.epsilon, 0)
        losses = _losses(self.loss, self.C, ("epsilon_insensitive", "squared_epsilon_insensitive"))
        self._fit(X, y, losses, self.C, self.epsilon)
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._scores(X)[:, 0]

    def _loss_params(self) -> dict[str, Any]:
        loss = self._choice_.loss
        return {"loss": loss.name, "C": float(loss.C), "epsilon": float(loss.epsilon)}


@saved_as("karma-ridge")
class KarmaRidge(RegressorMixin, KarmaModel):
    """Minimise Σ (y − f(x))² + alpha·‖w‖², with an intercept that is not penalised.

    `alpha=None` is searched. The other parameters and the attributes are those of `KarmaSVR`.
    """

    def __init__(
        self,
        *,
        alpha: float | None = None,
        degree: int | None = None,
        kernel: str | dict[str, Any] = "auto",
        solver: str = "auto",
        centres: int | None = None,
        effort: float = 1.0,
        tol: float = 1e-3,
        max_iter: int = 300,
        warm_start: bool = False,
        random_state: Any = None,
    ) -> None:
        self.alpha = alpha
        self.degree = degree
        self.kernel = kernel
        self.solver = solver
        self.centres = centres
        self.effort = effort
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.random_state = random_state

    @all_or_nothing
    def fit(self, X: Any, y: Any) -> "KarmaRidge":
        check_number("alpha", self.alpha, 0, strict=True)
        self._fit(X, y, ("squared",), None if self.alpha is None else 0.5 / self.alpha, 0.0)
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._scores(X)[:, 0]

    def _loss_params(self) -> dict[str, Any]:
        return {"alpha": float(self.alpha or 0.5 / self._choice_.loss.C)}


@saved_as("karma-svc")
class KarmaSVC(ClassifierMixin, KarmaModel):
    """Minimise ½‖w‖² + C·Σ max(1 − y·f(x), 0), for each class against the rest.

    `loss` is "auto", "hinge", "squared_hinge" or "squared". "auto" is the hinge if C is given, and otherwise
    whichever validates best. Probabilities are calibrated on rows held out inside the training rows.
    The other parameters and the attributes are those of `KarmaSVR`, and `classes_`.
    """

    def __init__(
        self,
        *,
        C: float | None = None,
        degree: int | None = None,
        loss: str = "auto",
        kernel: str | dict[str, Any] = "auto",
        solver: str = "auto",
        centres: int | None = None,
        effort: float = 1.0,
        tol: float = 1e-3,
        max_iter: int = 300,
        warm_start: bool = False,
        random_state: Any = None,
    ) -> None:
        self.C = C
        self.degree = degree
        self.loss = loss
        self.kernel = kernel
        self.solver = solver
        self.centres = centres
        self.effort = effort
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.random_state = random_state

    @all_or_nothing
    def fit(self, X: Any, y: Any) -> "KarmaSVC":
        self._fit(X, y, _losses(self.loss, self.C, ("hinge", "squared_hinge", "squared")), self.C, 0.0)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Rows × classes or, with two classes, one number a row that favours the second."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return self.classes_[logits(scores).argmax(axis=1)]

    def predict_log_proba(self, X: Any) -> np.ndarray:
        return self._log_probabilities(self._scores(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def _log_probabilities(self, scores: np.ndarray) -> np.ndarray:
        return log_softmax(logits(scores) * self._choice_.slope, axis=1)

    def _encode(self, y: np.ndarray) -> np.ndarray:
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        if len(classes) == 1:
            raise InputError(f"y has only one class, {str(classes[0])!r}. Give rows of at least two classes.")
        if len(classes) > MOST_CLASSES:
            raise InputError(
                f"y has {len(classes):,} classes, and the limit is {MOST_CLASSES}. "
                "Merge the rare ones, or use regression."
            )
        self.classes_ = classes
        lines = np.where(codes == np.arange(len(classes))[:, None], 1.0, -1.0)
        return lines[1:] if len(classes) == 2 else lines

    def _baseline(self, targets: np.ndarray) -> np.ndarray:
        """Scores whose probabilities are the classes' shares."""
        shares = (targets > 0).mean(axis=1)
        return np.log(shares / (1 - shares) if len(shares) == 1 else shares) / self._choice_.slope

    def _loss_params(self) -> dict[str, Any]:
        return {"loss": self._choice_.loss.name, "C": float(self._choice_.loss.C)}


def _losses(loss: str, C: float | None, known: tuple[str, ...]) -> tuple[str, ...]:
    check_number("C", C, 0, strict=True)
    check_choice("loss", loss, ("auto", *known))
    if loss != "auto":
        return (loss,)
    return known if C is None else known[:1]
