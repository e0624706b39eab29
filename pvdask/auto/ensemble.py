"""The model that a comparison ends with: one fitted learner, or a weighted mean of several."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pvdask.auto.learners import outputs_of
from pvdask.auto.transform import Transform
from pvdask.data.table import Table
from pvdask.io.dates import as_dates
from pvdask.io.predictions import probability_names
from pvdask.io.serialization import saved_as
from pvdask.model_selection.learner import FittedLearner
from pvdask.model_selection.metrics import decisions


@saved_as("run-target")
@dataclass(frozen=True, eq=False)
class Ensemble:
    name: str
    classes: np.ndarray | None
    members: tuple[FittedLearner, ...]
    weights: tuple[float, ...]
    # For regression: what to add to a prediction for its interval, and the ends of the target's scale.
    interval: tuple[float, float] | None = None
    limits: tuple[float, float] = (-np.inf, np.inf)
    # The labelled rows that there were when the members were chosen.
    compared_rows: int = 0
    # The columns of a run's data that are not features of this target.
    withheld: tuple[str, ...] = ()
    # The target's part of metrics.json.
    metrics: dict[str, Any] = field(default_factory=dict)
    # The scale of the members' outputs, and each member's correction on the way back.
    transform: Transform = field(default_factory=Transform)
    corrections: tuple[float, ...] = ()
    # See `metrics.decisions`.
    cutoffs: np.ndarray | None = None
    # See `Dataset.date_unit`.
    date_unit: str | None = None

    def features(self, table: Table) -> Table:
        if not self.withheld:
            return table
        return table.select(
            [place for place, name in enumerate(table.columns.names or ()) if name not in self.withheld]
        )

    def outputs(self, features: Table) -> np.ndarray:
        outputs = outputs_of(self.members, features)
        if self.corrections:
            outputs = list(map(self.transform.restore, outputs, self.corrections))
        blended = np.tensordot(self.weights, outputs, 1)
        return blended if self.classes is not None else np.clip(blended, *self.limits)

    def decide(self, outputs: np.ndarray) -> np.ndarray:
        """A number, a date or a class for each row."""
        if self.classes is not None:
            return self.classes[decisions(outputs, self.cutoffs)]
        return as_dates(outputs[:, 0], self.date_unit) if self.date_unit else outputs[:, 0]

    def prediction_columns(self, table: Table) -> dict[str, np.ndarray]:
        """The columns of a predictions file."""
        features = self.features(table).persist()
        outputs = self.outputs(features)
        columns = {"prediction": self.decide(outputs), "fallback": features.row_counts() == 0}
        if self.classes is not None:
            columns["probability"] = outputs[np.arange(len(outputs)), decisions(outputs, self.cutoffs)]
            columns |= dict(zip(probability_names(self.classes), outputs.T, strict=True))
        elif self.interval:
            for name, end in zip(("lower", "upper"), self.interval, strict=True):
                columns[name] = self.decide(np.clip(outputs + end, *self.limits))
        return columns

    def importances(self, n_columns: int) -> np.ndarray:
        shares = [getattr(own.estimator, "column_importances_", np.zeros(n_columns)) for own in self.members]
        return np.tensordot(self.weights, shares, 1)
