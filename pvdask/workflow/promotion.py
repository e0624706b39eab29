"""Whether a retrained model may replace the current one, judged on rows that neither was fitted on."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from pvdask.auto.ensemble import Ensemble
from pvdask.data.dataset import Dataset
from pvdask.exceptions import InputError
from pvdask.model_selection.metrics import Metric

# A candidate fails if it is worse by more than this many standard errors of the paired difference.
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Verdict:
    measure: str
    candidate: float | None
    current: float | None
    passed: bool

    @classmethod
    def of(cls, metric: Metric, candidate: np.ndarray, current: np.ndarray | None) -> "Verdict":
        """From each gate row's loss. With no current model that can predict them, the candidate passes."""
        measure, power = metric.name, metric.power
        if not len(candidate):
            return cls(measure, None, None, True)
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


def judge(candidate: Ensemble, current: Ensemble | None, gate: Dataset, metric: Metric) -> Verdict:
    def losses(model: Ensemble) -> np.ndarray:
        outputs = model.outputs(model.features(gate.table))
        if model.classes is None or gate.classes is None:
            return metric.losses(outputs, gate.truth)
        # The last column stands for the classes that only this model knows.
        same = model.classes.astype(str)[:, None] == gate.classes.astype(str)
        outputs = outputs @ np.column_stack([same, ~same.any(axis=1)])
        return metric.losses(outputs, np.pad(gate.truth, ((0, 0), (0, 1))))

    try:
        rival = (
            losses(current) if current and (current.classes is None) == (candidate.classes is None) else None
        )
    except InputError:  # The data has lost a column that the current model needs.
        rival = None
    return Verdict.of(metric, losses(candidate), rival)
