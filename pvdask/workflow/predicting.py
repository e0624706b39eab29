"""The lines of a predictions file, made by the workers a few blocks at a time."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from pvdask.auto.ensemble import Ensemble
from pvdask.auto.outliers import warn_of_outlying
from pvdask.data.block import Block
from pvdask.data.table import Part, Table
from pvdask.exceptions import InputError, name_some
from pvdask.io.location import Location
from pvdask.io.predictions import as_lines
from pvdask.model_selection.population import IdLoader
from pvdask.parallel import tasks
from pvdask.parallel.cluster.reach import check_reach

# Each task has the same work to do before its first row, so it gets about this many.
_TASK_ROWS = 2048
_PART = re.compile(r"predictions-\d{6}\.parquet")
# It is written last. Readers of Parquet folders pass over names that start with an underscore.
_DONE = "_SUCCESS"


@dataclass(frozen=True, eq=False)
class Asked:
    """Rows to predict. No block of the table may be held by the workers, since tasks load them."""

    table: Table
    id_loaders: Sequence[IdLoader]
    count: int
    # If it is given, only the rows that lack this column are asked for.
    lacking: int | None = None

    def batches(self) -> list["Asked"]:
        parts = self.table.parts
        count = int(np.clip(self.count // _TASK_ROWS, 1, len(parts)))
        runs = (slice(run[0], run[-1] + 1) for run in np.array_split(np.arange(len(parts)), count))
        return [
            replace(self, table=Table(parts[run], self.table.columns), id_loaders=self.id_loaders[run])
            for run in runs
        ]

    def load(self) -> tuple[Table, pa.Array]:
        """In a task: the rows and their ids."""
        found = self.table.map("load-rows", _lacking, self.lacking)
        ids = [load().take(rows) for load, (_, rows) in zip(self.id_loaders, found, strict=True)]
        block = Block.stack([own for own, _ in found])
        return Table((Part(block, block.n_rows),), self.table.columns), pa.concat_arrays(ids)


def predicted_lines(model: Ensemble, schema: pa.Schema, rows: Asked) -> Iterator[pa.Table]:
    """In the rows' order. The driver holds only a few batches at a time."""
    shared, outlying = tasks.broadcast((model, schema)), 0
    for lines, count in tasks.stream("predict-rows", _lines, [(shared, own) for own in rows.batches()]):
        outlying += count
        yield lines
    warn_of_outlying(outlying)


def check_parts_folder(folder: Location, source: Location, overwrite: bool) -> None:
    if folder.info():
        raise InputError(f"{folder} is a file. With --parts, give --out a folder.")
    others = [own.name for own in folder.files() if own.name != _DONE and not _PART.fullmatch(own.name)]
    if folder == source or (others and not overwrite):
        raise InputError(
            f"{folder} holds {name_some(others)}, which would be read as predictions too. "
            f"Give another --out{'' if folder == source else ', or add --overwrite to write beside them'}."
        )


def write_parts(models: Sequence[Ensemble], schema: pa.Schema, rows: Asked, folder: Location) -> int:
    """A Parquet file for each batch, in place of an earlier run's. Returns the number of lines."""
    (folder / _DONE).remove()
    check_reach(tasks.active_client(), [], [folder])
    for own in folder.files():
        if _PART.fullmatch(own.name):
            (folder / own.name).remove()
    shared = [tasks.broadcast((model, schema)) for model in models]
    pairs = ((model, own) for model in shared for own in rows.batches())
    calls = [(*pair, folder / f"predictions-{number:06}.parquet") for number, pair in enumerate(pairs)]
    count, outlying = np.sum(tasks.run_each("predict-rows", _write, calls), axis=0)
    (folder / _DONE).write(b"")
    warn_of_outlying(outlying)
    return int(count)


def _lacking(block: Block, position: int | None) -> tuple[Block, np.ndarray]:
    if position is None:
        return block, np.arange(block.n_rows)
    rows = np.flatnonzero(np.isnan(block.column(position)))
    return block.take(rows), rows


def _lines(shared: tuple[Ensemble, pa.Schema], rows: Asked) -> tuple[pa.Table, int]:
    """And how many of them have an outlying value."""
    (model, schema), (table, ids) = shared, rows.load()
    if not table.n_rows:
        return schema.empty_table(), 0
    columns: dict[str, Any] = model.prediction_columns(table)
    columns |= {"row": ids, "target": pa.repeat(model.name, len(ids))}
    return as_lines(columns, schema), int(columns["outlying"].sum())


def _write(shared: tuple[Ensemble, pa.Schema], rows: Asked, file: Location) -> tuple[int, int]:
    (lines, outlying), content = _lines(shared, rows), io.BytesIO()
    pyarrow.parquet.write_table(lines, content)
    file.write(content.getvalue())
    return len(lines), outlying
