"""The model that a run writes: for each target, one member or a blend."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pvdask.auto.learners import Member, outputs_of
from pvdask.base import save_model
from pvdask.data.block import Block
from pvdask.data.names import match_names
from pvdask.data.table import Columns, Table
from pvdask.exceptions import InputError, name_some
from pvdask.io.inputs import as_table
from pvdask.io.serialization import saved_as


@saved_as("run-target")
@dataclass(frozen=True, eq=False)
class TargetModel:
    name: str
    classes: np.ndarray | None
    members: tuple[Member, ...]
    weights: tuple[float, ...]
    # For regression: what to add to a prediction for its interval, and the ends of the target's scale.
    interval: tuple[float, float] | None
    limits: tuple[float, float]
    # The labelled rows that there were when the members were chosen.
    compared_rows: int
    # The columns that are no features of this target.
    withheld: tuple[str, ...]

    def outputs(self, table: Table) -> np.ndarray:
        blended = np.tensordot(self.weights, outputs_of(self.members, table), 1)
        return blended if self.classes is not None else np.clip(blended, *self.limits)

    def describe(self, table: Table) -> dict[str, np.ndarray]:
        """The columns of a predictions file."""
        names = table.columns.names or ()
        table = table.select(
            [place for place, name in enumerate(names) if name not in self.withheld]
        ).persist()
        outputs, fallback = self.outputs(table), row_counts(table) == 0
        if self.classes is not None:
            return {
                "prediction": self.classes[outputs.argmax(axis=1)],
                "probability": outputs.max(axis=1),
                "fallback": fallback,
            }
        if self.interval is None:
            return {"prediction": outputs[:, 0], "fallback": fallback}
        lower, upper = np.clip(outputs + np.array(self.interval), *self.limits).T
        return {"prediction": outputs[:, 0], "lower": lower, "upper": upper, "fallback": fallback}


@saved_as("run-model")
@dataclass(frozen=True, eq=False)
class RunModel:
    """`predict` gives one column for each name in `targets`."""

    _models: tuple[TargetModel, ...]
    # Of the data that it was fitted on, targets included, and how that was read.
    _columns: Columns
    _reading: dict[str, Any]
    _read_as_ratings: bool

    @property
    def targets(self) -> list[str]:
        return [model.name for model in self._models]

    def predict(self, X: Any) -> np.ndarray:
        """Rows × targets. Columns are matched by name, or else by the training data's order."""
        table = self._aligned(as_table(X))
        columns = [model.describe(table)["prediction"] for model in self._models]
        mixed = len({column.dtype.kind for column in columns}) > 1
        return np.column_stack([column.astype(object) for column in columns] if mixed else columns)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        save_model(self, path, overwrite)

    @property
    def _features(self) -> list[str]:
        unused = set.intersection(*(set(model.withheld) for model in self._models))
        return [name for name in self._columns.names or () if name not in unused]

    def _aligned(self, table: Table) -> Table:
        """With named columns, all of which the model knows."""
        given, known = table.columns, self._columns.names or ()
        if given.names is None:
            names = next((own for own in (known, self._features) if len(own) == given.count), None)
            if names is None:
                raise InputError(
                    f"X has {given.count} unnamed columns. Give the training data's {len(known)}, or its "
                    f"{len(self._features)} features alone, or a data frame with their names."
                )
            return Table(table.parts, replace(given, names=tuple(names)))
        found = match_names(self._features, given.names)
        if not self._columns.ratings and (absent := [name for name in self._features if name not in found]):
            raise InputError(
                f"The data has no column {name_some(absent)}, which the model was fitted on. "
                "Add it, empty if its values are unknown."
            )
        # Where two names differ only in case, the exact one takes the column.
        owners = {
            place: name
            for name, place in sorted(found.items(), key=lambda pair: pair[0] == given.name(pair[1]))
        }
        table = table.select(sorted(owners))
        return Table(
            table.parts, replace(table.columns, names=tuple(owners[place] for place in sorted(owners)))
        )


def row_counts(table: Table) -> np.ndarray:
    return np.concatenate([np.empty(0, int), *table.map("count-entries", _row_counts)])


def _row_counts(block: Block) -> np.ndarray:
    return block.row_counts
