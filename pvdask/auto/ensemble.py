"""The model that a comparison ends with: one fitted learner, or a weighted mean of several."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pvdask.auto.learners import outputs_of
from pvdask.auto.level_stacking import LevelStacks
from pvdask.auto.outliers import Fences
from pvdask.auto.transform import Transform
from pvdask.data.table import Table
from pvdask.io.dates import as_dates
from pvdask.io.predictions import probability_names
from pvdask.io.serialization import saved_as
from pvdask.model_selection.learner import FittedLearner
from pvdask.model_selection.metrics import decisions
from pvdask.preprocessing.profile import Drift, Profile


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
    # What the members' features are clipped to.
    fences: Fences | None = None
    # For rows with more gaps than training had. Members that only they need have a weight of 0.
    levels: LevelStacks | None = None
    # Of the training rows' features. Ratings have none, and nor has a fit that may not read every entry.
    profile: Profile | None = None

    def features(self, table: Table) -> Table:
        if not self.withheld:
            return table
        return table.select(
            [place for place, name in enumerate(table.columns.names or ()) if name not in self.withheld]
        )

    def outputs(self, features: Table) -> np.ndarray:
        return self._blend(features)[0]

    def drift(self, features: Table) -> Drift | None:
        return self.profile.compare(features) if self.profile else None

    def outlying(self, features: Table) -> np.ndarray:
        """Whether each row has a value far outside the training range."""
        return self.fences.outlying(features) if self.fences else np.zeros(features.n_rows, bool)

    def decide(self, outputs: np.ndarray) -> np.ndarray:
        """A number, a date or a class for each row."""
        if self.classes is not None:
            return self.classes[decisions(outputs, self.cutoffs)]
        return as_dates(outputs[:, 0], self.date_unit) if self.date_unit else outputs[:, 0]

    def prediction_columns(self, table: Table, drift: Drift | None = None) -> dict[str, np.ndarray]:
        """The columns of a predictions file. The `drift` is that of all the file's rows."""
        features = self.features(table).persist()
        outputs, nearness = self._blend(features)
        columns = {"prediction": self.decide(outputs), "fallback": features.row_counts() == 0}
        columns["outlying"] = self.outlying(features)
        if self.profile and drift is not None:
            columns |= self.profile.flags(features, drift)
        if self.classes is not None:
            columns["probability"] = outputs[np.arange(len(outputs)), decisions(outputs, self.cutoffs)]
            columns |= dict(zip(probability_names(self.classes), outputs.T, strict=True))
        elif self.interval:
            ends = self.levels.ends(nearness, self.interval) if self.levels else np.array([self.interval])
            for name, end in zip(("lower", "upper"), ends.T, strict=True):
                columns[name] = self.decide(np.clip(outputs + end[:, None], *self.limits))
        return columns

    def importances(self, n_columns: int) -> np.ndarray:
        shares = [getattr(own.estimator, "column_importances_", np.zeros(n_columns)) for own in self.members]
        return np.tensordot(self.weights, shares, 1)

    def _blend(self, features: Table) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and each row's nearness to each level of loss."""
        features = self.fences.clip(features).persist() if self.fences else features
        if self.levels:
            nearness = self.levels.gauge.nearness(features)
            shares = self.levels.shares(nearness, [own.name for own in self.members])
            blended = np.maximum(1 - shares.sum(axis=1, keepdims=True), 0) * self.levels.constant
            used = np.flatnonzero(shares.any(axis=0)).tolist()
            for place, own in zip(used, self._member_outputs(used, features), strict=True):
                blended += shares[:, [place]] * own
        else:
            nearness, everyone = np.ones((features.n_rows, 1)), list(range(len(self.members)))
            blended = np.tensordot(self.weights, self._member_outputs(everyone, features), 1)
        return blended if self.classes is not None else np.clip(blended, *self.limits), nearness

    def _member_outputs(self, places: list[int], features: Table) -> list[np.ndarray]:
        outputs = outputs_of([self.members[place] for place in places], features)
        if not self.corrections:
            return outputs
        return list(map(self.transform.restore, outputs, (self.corrections[place] for place in places)))
