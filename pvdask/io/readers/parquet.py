"""Pieces of Parquet files, as columns that the readers of text can use."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pvdask.exceptions import InputError
from pvdask.io.readers.files import File
from pvdask.io.readers.pieces import LineError

_CELLS_A_PIECE = 2**23
_ROWS_A_PIECE = 2**21


@dataclass(frozen=True)
class RowRange:
    """Rows start to stop of a file. They lie in its row groups `groups`, which begin at row `base`."""

    file: File
    groups: tuple[int, ...]
    base: int
    start: int
    stop: int

    def place(self, row: int) -> str:
        return f"{self.file.name}, row {self.start + row + 1}"


class ParquetRows:
    """Columns are read one at a time, so that a large row group is never in memory whole."""

    def __init__(self, span: RowRange) -> None:
        self.span, self.lines = span, np.arange(span.stop - span.start)
        with _explained(span.file):
            self._file = pq.ParquetFile(span.file.open())

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, position: int) -> pa.Array:
        """Numbers, dates and times keep their type. Anything else becomes text, which is empty for null."""
        name = self._file.schema_arrow.field(position).name
        with _explained(self.span.file):
            whole = self._file.read_row_groups(self.span.groups, [name], use_threads=False).column(name)
        column = whole.slice(self.span.start - self.span.base, len(self)).combine_chunks()
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        if pa.types.is_decimal(kind):
            return as_text(column)
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_temporal(kind):
            return column.cast(kind)
        try:
            return pc.utf8_trim_whitespace(as_text(column))
        except pa.ArrowException as error:
            raise InputError(
                f"Column {name!r} of {self.span.file.name} holds {kind}, not numbers, text or dates. "
                f"Leave it out with --drop {name}."
            ) from error

    def fault(self, record: int, problem: str) -> LineError:
        return LineError(self.span, record, problem)


def as_text(column: pa.Array) -> pa.Array:
    """Convert a column to text. Booleans are spelled as pandas spells them."""
    if column.type == pa.bool_():
        column = pc.if_else(column, "True", "False")
    elif pa.types.is_floating(column.type):
        values = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
        known = values[~np.isnan(values)]
        # Whole numbers become floats in any column that pandas saw a gap in.
        kind = pa.int64() if ((known == np.rint(known)) & (abs(known) < 2**53)).all() else pa.float64()
        column = pa.array(values, from_pandas=True).cast(kind)
    return column.cast(pa.string()).fill_null("")


def plan_pieces(file: File) -> tuple[tuple[str, ...], list[RowRange]]:
    """The columns' names, with none for the index that pandas adds, and the pieces."""
    with _explained(file):
        opened = pq.ParquetFile(file.open())
        names = tuple("" if name.startswith("__index_level_") else name for name in opened.schema_arrow.names)
        sizes = [opened.metadata.row_group(group).num_rows for group in range(opened.num_row_groups)]
    borders = np.cumsum([0, *sizes])
    step = min(max(_CELLS_A_PIECE // max(len(names), 1), 1), _ROWS_A_PIECE)
    pieces = []
    for start in range(0, borders[-1], step):
        stop = min(start + step, int(borders[-1]))
        first, last = np.searchsorted(borders, start, "right") - 1, np.searchsorted(borders, stop)
        pieces.append(RowRange(file, tuple(range(first, last)), int(borders[first]), start, stop))
    return names, pieces


@contextmanager
def _explained(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"{file.name} is damaged or cut short ({cause}). Get a whole copy of it.") from error
