"""Predictions as Parquet or CSV, written a slice at a time."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from pvdask.io.location import Location

# A spreadsheet runs text that starts so, unless it is plainly a number.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?$)(\s*[=+\-@]|[\t\r])")


def prediction_schema(classes: Sequence[np.ndarray | None], intervals: bool) -> pa.Schema:
    """From each target's classes, or None for numbers. One column holds all targets' predictions."""
    kinds = {"f" if own is None else own.dtype.kind for own in classes}
    fields = {"row": pa.string(), "target": pa.string()}
    fields["prediction"] = (
        pa.int64() if kinds == {"i"} else pa.float64() if kinds <= {"i", "f"} else pa.string()
    )
    if intervals:
        fields |= {"lower": pa.float64(), "upper": pa.float64()}
    if any(own is not None for own in classes):
        fields["probability"] = pa.float64()
    return pa.schema(fields | {"fallback": pa.bool_()})


RATING_SCHEMA = prediction_schema([None], intervals=True)
RECOMMENDATION_SCHEMA = pa.schema([*RATING_SCHEMA, ("rank", pa.int64()), ("title", pa.string())])


def as_lines(columns: dict[str, Any], schema: pa.Schema) -> pa.Table:
    """A field that `columns` lacks is null."""
    count = len(columns["row"])
    arrays = [
        pa.array(columns[f.name]).cast(f.type) if f.name in columns else pa.nulls(count, f.type)
        for f in schema
    ]
    return pa.Table.from_arrays(arrays, schema=schema)


def write_slices(slices: Iterable[pa.Table], schema: pa.Schema, path: Path) -> int:
    """CSV if the path says so, else Parquet. Returns the number of lines."""
    written = 0
    if path.suffix.lower() == ".csv":
        with Location.of(path).writing(), path.open("w", encoding="utf-8", newline="") as file:
            file.write(",".join(schema.names) + "\r\n")
            for piece in slices:
                frame = piece.to_pandas()
                for name in (field.name for field in schema if field.type == pa.string()):
                    frame[name] = frame[name].map(_as_text, na_action="ignore")
                frame.to_csv(file, header=False, index=False, lineterminator="\r\n")
                written += len(piece)
        return written
    with Location.of(path).writing(), pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for piece in slices:
            writer.write_table(piece)
            written += len(piece)
    return written


def is_predictions_file(file: Location) -> bool:
    if file.name.lower().endswith(".csv"):
        return file.read(0, 32).startswith(b"row,target,prediction,")
    try:
        with file.open() as stream:
            return pyarrow.parquet.read_schema(stream).names[:3] == ["row", "target", "prediction"]
    except pa.ArrowInvalid:
        return False


def _as_text(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def write_submission(items: np.ndarray, predictions: np.ndarray, path: Path) -> None:
    """qualifying.txt, with a prediction in place of each customer and date."""
    borders = [0, *np.flatnonzero(items[1:] != items[:-1]) + 1, len(items)]
    with Location.of(path).writing(), path.open("w", encoding="utf-8", newline="\n") as file:
        for start, stop in pairwise(borders):
            file.write(f"{items[start]}:\n")
            file.writelines(f"{prediction:.4f}\n" for prediction in predictions[start:stop].tolist())
