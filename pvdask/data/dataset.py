"""Labelled rows, as learners, splitters and metrics see them."""

from dataclasses import dataclass, replace

import numpy as np

from pvdask.data.table import Table

_BY_ROW = ("y", "ids", "weights", "groups", "time")


@dataclass(frozen=True, eq=False)
class Dataset:
    table: Table
    # For each row a number, or a position in `classes`.
    y: np.ndarray
    classes: np.ndarray | None
    # Splits hash these, so that a row stays in its fold as the data grows. A group's rows share one.
    ids: np.ndarray
    name: str = "y"
    # A weight of 2 counts as a repeated row.
    weights: np.ndarray | None = None
    # Whole numbers. No split parts rows of one group.
    groups: np.ndarray | None = None
    # Numbers that rise with time. Models are judged on rows later than those that they were fitted on.
    time: np.ndarray | None = None
    # If the target is dates, `y` counts days since 1970, and this is their unit in NumPy: "D" or "s".
    date_unit: str | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def n_classes(self) -> int:
        """0 for regression."""
        return 0 if self.classes is None else len(self.classes)

    @property
    def truth(self) -> np.ndarray:
        """The outputs of a perfect model: shape (rows, 1), or one-hot with the shape (rows, classes)."""
        return np.eye(self.n_classes)[self.y.astype(int)] if self.n_classes else self.y[:, None]

    @property
    def row_weights(self) -> np.ndarray:
        return np.ones(len(self)) if self.weights is None else self.weights

    def take(self, chosen: np.ndarray) -> "Dataset":
        """The rows at which the boolean array `chosen` is true."""
        by_row = {name: own[chosen] for name in _BY_ROW if (own := getattr(self, name)) is not None}
        return replace(self, table=self.table.take(chosen), **by_row)

    def persist(self) -> "Dataset":
        return replace(self, table=self.table.persist())
