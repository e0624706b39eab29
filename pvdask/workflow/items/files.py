"""The files of a run on every item: predicted pairs, recommendations and the Prize's submission."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from pvdask.io.location import Location

PREDICTION_SCHEMA = pa.schema(
    {
        "row": pa.string(),
        "target": pa.string(),
        "prediction": pa.float64(),
        "lower": pa.float64(),
        "upper": pa.float64(),
        "fallback": pa.bool_(),
    }
)
RECOMMENDATION_SCHEMA = pa.schema([*PREDICTION_SCHEMA, ("rank", pa.int64()), ("title", pa.string())])

_SLICE_LINES = 2**19


def prediction_lines(
    users: np.ndarray, items: np.ndarray, columns: dict[str, np.ndarray]
) -> Iterator[pa.Table]:
    columns = {"row": users, "target": items} | columns
    for start in range(0, len(users), _SLICE_LINES):
        own = {name: values[start : start + _SLICE_LINES] for name, values in columns.items()}
        yield pa.table(own, schema=PREDICTION_SCHEMA)


def write_submission(items: np.ndarray, predictions: np.ndarray, path: Path) -> None:
    """qualifying.txt, with a prediction in place of each customer and date."""
    borders = [0, *np.flatnonzero(items[1:] != items[:-1]) + 1, len(items)]
    with Location.of(path).writing(), path.open("w", encoding="utf-8", newline="\n") as file:
        for start, stop in pairwise(borders):
            file.write(f"{items[start]}:\n")
            file.writelines(f"{prediction:.4f}\n" for prediction in predictions[start:stop].tolist())
