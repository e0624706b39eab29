"""Predictions as Parquet or CSV, written a slice at a time."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from pvdask.data.table import Table
from pvdask.io.location import Location
from pvdask.workflow.run_model import TargetModel

_SLICE_ROWS = 2**19
# A spreadsheet runs text that starts so, unless it is plainly a number.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?$)(\s*[=+\-@]|[\t\r])")


def prediction_schema(models: Sequence[TargetModel]) -> pa.Schema:
    """One column holds all targets' predictions, so it is text if any target's are."""
    kinds = {"f" if model.classes is None else model.classes.dtype.kind for model in models}
    fields = {"row": pa.string(), "target": pa.string()}
    fields["prediction"] = (
        pa.int64() if kinds == {"i"} else pa.float64() if kinds <= {"i", "f"} else pa.string()
    )
    if any(model.interval for model in models):
        fields |= {"lower": pa.float64(), "upper": pa.float64()}
    if any(model.classes is not None for model in models):
        fields["probability"] = pa.float64()
    return pa.schema(fields | {"fallback": pa.bool_()})


def prediction_slices(
    model: TargetModel, table: Table, ids: np.ndarray, schema: pa.Schema
) -> Iterator[pa.Table]:
    slices = table.offsets[:-1] // _SLICE_ROWS
    for number in np.unique(slices):
        parts = np.flatnonzero(slices == number)
        own = ids[table.offsets[parts[0]] : table.offsets[parts[-1] + 1]]
        columns = model.describe(Table(table.parts[parts[0] : parts[-1] + 1], table.columns))
        columns |= {"row": own, "target": np.full(len(own), model.name, object)}
        arrays = [
            pa.array(columns[f.name]).cast(f.type) if f.name in columns else pa.nulls(len(own), f.type)
            for f in schema
        ]
        yield pa.Table.from_arrays(arrays, schema=schema)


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
