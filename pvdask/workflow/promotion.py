"""Whether a retrained model may replace the current one, judged on rows that neither was fitted on."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pvdask.auto.ensemble import Ensemble
from pvdask.data.dataset import Dataset
from pvdask.exceptions import InputError
from pvdask.model_selection.metrics import LOG_LOSS, RMSE, Metric, Scorer
from pvdask.recommender.list_scores import ListScores

# A candidate fails if it is worse by more than this many standard errors of the paired difference.
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Verdict:
    measure: str
    candidate: float | None
    current: float | None
    passed: bool
    # Further scores, for the record.
    more: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, metric: Metric, gate: Scorer, candidate: np.ndarray, current: np.ndarray | None) -> "Verdict":
        """From outputs on the gate's rows. If no current model can predict them, the candidate passes."""
        if not len(candidate):
            return cls(metric.name, None, None, True)
        if np.isnan(gate.score(metric, gate.truth)):  # The gate's rows all have one target.
            metric = LOG_LOSS if metric.for_classes else RMSE
        score = gate.score(metric, candidate)
        if current is None:
            return cls(metric.name, score, None, True)
        is_worse = gate.clearly_worse(metric, candidate, current, _STANDARD_ERRORS, 1e-3)
        return cls(metric.name, score, gate.score(metric, current), not is_worse)

    @classmethod
    def of_lists(cls, metric: str, gate: ListScores) -> "Verdict":
        """The lists are named candidate, popular and, if there is such a model, current."""
        if not gate.n_users:
            return cls(metric, None, None, True)
        scores = {
            name: {key: own["score"] for key, own in gate.described(name).items()} for name in gate.names
        }
        has_rival = "current" in scores
        passed = not (has_rival and gate.clearly_worse(metric, "candidate", "current"))
        current = scores["current"][metric] if has_rival else None
        return cls(metric, scores["candidate"][metric], current, passed, {"lists": scores})

    @property
    def scores(self) -> dict[str, Any]:
        return {"measure": self.measure, "candidate": self.candidate, "current": self.current} | self.more


def judge(candidate: Ensemble, current: Ensemble | None, gate: Dataset, metric: Metric) -> Verdict:
    def outputs(model: Ensemble) -> np.ndarray:
        own = model.outputs(model.features(gate.table))
        if model.classes is None or gate.classes is None:
            return own
        return own @ (model.classes.astype(str)[:, None] == gate.classes.astype(str))

    try:
        is_alike = current and (current.classes is None) == (candidate.classes is None)
        rival = outputs(current) if current and is_alike else None
    except InputError:  # The data has lost a column that the current model needs.
        rival = None
    return Verdict.of(metric, Scorer.of(gate, cutoffs=candidate.cutoffs), outputs(candidate), rival)
