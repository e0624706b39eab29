"""From a schema's features back to the user's columns."""

import numpy as np

from pvdask.core.table import Columns
from pvdask.estimators.schema import Schema


def feature_columns(schema: Schema) -> Columns:
    """The features by name: a number column's own, and "column=category" for the others."""
    names: list[str] = []
    for position in range(schema.columns.count):
        name, labels = schema.columns.name(position), schema.columns.categories.get(position)
        names.extend([f"{name}={label}" for label in labels] if labels else [name])
    return Columns(len(names), tuple(names))


def column_shares(schema: Schema, amounts: np.ndarray) -> np.ndarray:
    """Add up an amount for each feature into one for each column, as shares of the whole."""
    sums = np.add.reduceat(amounts, np.cumsum(schema.widths) - schema.widths)
    return sums / (sums.sum() or 1)
