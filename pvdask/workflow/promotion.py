"""Whether a retrained model may replace the current one, judged on rows that neither was fitted on."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from pvdask.auto.learners import Examples
from pvdask.exceptions import InputError
from pvdask.workflow.run_model import TargetModel

# A candidate fails if it is worse by more than this many standard errors of the paired difference.
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Verdict:
    measure: str
    candidate: float | None
    current: float | None
    passed: bool

    @classmethod
    def of(cls, measure: str, candidate: np.ndarray, current: np.ndarray | None) -> "Verdict":
        """From each gate row's loss. With no current model that can predict them, the candidate passes."""
        if not len(candidate):
            return cls(measure, None, None, True)
        power = 0.5 if measure == "rmse" else 1
        if current is None:
            return cls(measure, float(candidate.mean() ** power), None, True)
        excess = candidate - current
        noise = _STANDARD_ERRORS * excess.std() / np.sqrt(max(len(excess) - 1, 1)) + 1e-3 * current.mean()
        return cls(
            measure,
            float(candidate.mean() ** power),
            float(current.mean() ** power),
            bool(excess.mean() <= noise),
        )

    @property
    def scores(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "passed"}


def judge(candidate: TargetModel, current: TargetModel | None, gate: Examples) -> Verdict:
    def losses(model: TargetModel) -> np.ndarray:
        predictions = model.describe(gate.table)["prediction"]
        if candidate.classes is None:
            return (predictions - gate.y) ** 2
        return (predictions.astype(str) != candidate.classes[gate.y.astype(int)].astype(str)).astype(float)

    try:
        rival = (
            losses(current) if current and (current.classes is None) == (candidate.classes is None) else None
        )
    except InputError:  # The data has lost a column that the current model needs.
        rival = None
    return Verdict.of("rmse" if candidate.classes is None else "error", losses(candidate), rival)
