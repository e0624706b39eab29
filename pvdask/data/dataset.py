"""Labelled rows, as learners, splitters and metrics see them."""

from dataclasses import dataclass, replace

import numpy as np

from pvdask.data.table import Table


@dataclass(frozen=True, eq=False)
class Dataset:
    table: Table
    # For each row a number, or a position in `classes`.
    y: np.ndarray
    classes: np.ndarray | None
    # Splits hash these, so that a row stays in its fold as the data grows.
    ids: np.ndarray
    name: str = "y"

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

    def take(self, chosen: np.ndarray) -> "Dataset":
        """The rows at which the boolean array `chosen` is true."""
        return replace(self, table=self.table.take(chosen), y=self.y[chosen], ids=self.ids[chosen])

    def persist(self) -> "Dataset":
        return replace(self, table=self.table.persist())
