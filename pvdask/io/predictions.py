"""Predictions as Parquet or CSV, written a slice at a time."""

import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from pvdask.io.location import Location
from pvdask.io.readers.cells import spelling_of
from pvdask.io.readers.spellings import WORD

# A spreadsheet runs text that starts like this as a formula, unless it is a number or only signs.
_FORMULA = re.compile(r"(?![+-]+$|[+-]\d+(\.\d+)?$)(\s*[=+\-@]|[\t\r])")


def prediction_schema(
    classes: Sequence[np.ndarray | None],
    intervals: bool,
    date_units: Sequence[str | None] = (None,),
    fenced: bool = False,
    profiled: bool = False,
) -> pa.Schema:
    """From each target's classes, or None for numbers, and the units of those numbers that are dates.

    One column holds all targets' predictions.
    """
    kinds = {"f" if labels is None else labels.dtype.kind for labels in classes}
    units = set(date_units) or {None}
    number = pa.float64() if units == {None} else pa.string() if None in units else _date_type(units)
    fields = {"row": pa.string(), "target": pa.string()}
    if kinds == {"i"}:
        fields["prediction"] = pa.int64()
    elif all(labels is None for labels in classes) or (kinds <= {"i", "f"} and units == {None}):
        fields["prediction"] = number
    else:
        fields["prediction"] = pa.string()
    if intervals:
        fields |= {"lower": number, "upper": number}
    names = [name for labels in classes if labels is not None for name in probability_names(labels)]
    if names:
        fields["probability"] = pa.float64()
    flags = dict.fromkeys(["fallback", *["outlying"] * fenced], pa.bool_())
    watched = dict.fromkeys(["unknown_category", "shifted"] * profiled, pa.bool_())
    return pa.schema(fields | flags | dict.fromkeys(names, pa.float64()) | watched)


def _date_type(units: set[str | None]) -> pa.DataType:
    return pa.date32() if units == {"D"} else pa.timestamp("s")


def probability_names(classes: np.ndarray) -> list[str]:
    return [f"probability_{label}" for label in classes.tolist()]


RATING_SCHEMA = prediction_schema([None], intervals=True)
RECOMMENDATION_SCHEMA = pa.schema(
    [
        *RATING_SCHEMA,
        ("rank", pa.int64()),
        ("title", pa.string()),
        ("score", pa.float64()),
        ("because", pa.string()),
    ]
)
SIMILAR_SCHEMA = pa.schema(
    [
        ("item", pa.string()),
        ("item_title", pa.string()),
        *map(RECOMMENDATION_SCHEMA.field, ("rank", "target", "title", "score")),
    ]
)


def as_lines(columns: dict[str, Any], schema: pa.Schema) -> pa.Table:
    """A field that `columns` lacks is null."""
    count = len(columns["row"])
    arrays = [pa.array(columns[f.name]) if f.name in columns else pa.nulls(count, f.type) for f in schema]
    # This casts those that have another type.
    return pa.Table.from_arrays(arrays, schema=schema)


def write_slices(
    slices: Iterable[pa.Table],
    schema: pa.Schema | None,
    path: Path,
    header: bool | Sequence[str] = True,
    separator: str = ",",
) -> int:
    """CSV if the path says so, else Parquet. Returns the number of lines.

    Without a schema, it is the first slice's. A CSV file's `header` may have other names than the schema.
    """
    written, slices = 0, iter(slices)
    if schema is None:
        schema, slices = (first := next(slices)).schema, chain([first], slices)
    if path.suffix.lower() == ".csv":
        with Location.of(path).writing(), path.open("w", encoding="utf-8", newline="") as file:
            # Some names hold a class, and a spreadsheet may also split a line at a semicolon or a tab.
            names = schema.names if isinstance(header, bool) else header
            names = list(map(_as_text, names))
            file.write((separator.join(map(_quoted, names)) + "\r\n") * bool(header))
            for piece in slices:
                frame = piece.to_pandas(integer_object_nulls=True, ignore_metadata=True)
                for name in (field.name for field in schema if _is_text(field.type)):
                    frame[name] = frame[name].map(_as_text, na_action="ignore")
                frame.to_csv(file, sep=separator, header=False, index=False, lineterminator="\r\n")
                written += len(piece)
        return written
    with Location.of(path).writing(), pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for piece in slices:
            writer.write_table(piece.cast(schema))
            written += len(piece)
    return written


def is_predictions_file(file: Location) -> bool:
    return starts_with(file, ["row", "target", "prediction"])


def starts_with(file: Location, names: list[str]) -> bool:
    """Whether these are the first of its columns."""
    if file.name.lower().endswith(".csv"):
        return file.read(0, 128).startswith(",".join([*names, ""]).encode())
    try:
        with file.open() as stream:
            return pyarrow.parquet.read_schema(stream).names[: len(names)] == names
    except pa.ArrowInvalid:
        return False


def _is_text(kind: pa.DataType) -> bool:
    return (kind.value_type if pa.types.is_dictionary(kind) else kind) in (pa.string(), pa.large_string())


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"' if re.search(r'[,;|"\t\r\n]', name) else name


def _as_text(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and spelling_of(text) == WORD else text


def write_submission(items: np.ndarray, predictions: np.ndarray, file: Location) -> None:
    """qualifying.txt, with a prediction in place of each customer and date."""
    borders = [0, *np.flatnonzero(items[1:] != items[:-1]) + 1, len(items)]
    text = io.StringIO()
    for start, stop in pairwise(borders):
        text.write(f"{items[start]}:\n")
        text.writelines(f"{prediction:.4f}\n" for prediction in predictions[start:stop].tolist())
    file.write(text.getvalue().encode())
