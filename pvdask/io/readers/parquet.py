"""Pieces of Parquet files, as columns that the readers of text can use."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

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
        self.span = span

    def __len__(self) -> int:
        return self.span.stop - self.span.start

    @cached_property
    def lines(self) -> np.ndarray:
        return np.arange(len(self))

    @cached_property
    def _opened(self) -> tuple[pq.ParquetFile, list[str]]:
        file = pq.ParquetFile(self.span.file.open())
        return file, file.schema_arrow.names

    def column(self, position: int) -> pa.Array:
        """Numbers, dates and times keep their type. Anything else becomes text, which is empty for null."""
        start, stop, parts = self.span.start - self.span.base, self.span.stop - self.span.base, []
        with _explained(self.span.file):
            file, names = self._opened
            name, size = names[position], min(stop, _ROWS_A_PIECE)
            for batch in file.iter_batches(size, self.span.groups, [name], use_threads=False):
                if start < len(batch):
                    parts.append(batch.column(name)[max(start, 0) : stop])
                start, stop = start - len(batch), stop - len(batch)
                if stop <= 0:
                    break
            column = parts[0] if len(parts) == 1 else pa.chunked_array(parts).combine_chunks()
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


@dataclass(frozen=True)
class Plan:
    """A file's columns, with no name for the index that pandas adds; which are of numbers; its pieces."""

    names: tuple[str, ...]
    numbers: frozenset[int]
    pieces: list[RowRange]


def plan_pieces(file: File) -> Plan:
    with _explained(file):
        opened = pq.ParquetFile(file.open())
        schema = opened.schema_arrow
        names = tuple("" if name.startswith("__index_level_") else name for name in schema.names)
        sizes = [opened.metadata.row_group(group).num_rows for group in range(opened.num_row_groups)]
    numbers = (
        j for j, kind in enumerate(schema.types) if pa.types.is_integer(kind) or pa.types.is_floating(kind)
    )
    borders = np.cumsum([0, *sizes]).tolist()
    usual = min(max(_CELLS_A_PIECE // max(len(names), 1), 1), _ROWS_A_PIECE)
    # A row group can only be read from its start, so it is cut only if it is much too large.
    largest = min(4 * usual, _ROWS_A_PIECE)
    pieces, first = [], 0
    while first < len(sizes):
        last = max(bisect_right(borders, borders[first] + usual) - 1, first + 1)
        base, end = borders[first], borders[last]
        cuts = np.linspace(base, end, 1 - (base - end) // largest).astype(int).tolist()
        pieces += [RowRange(file, tuple(range(first, last)), base, *bounds) for bounds in pairwise(cuts)]
        first = last
    return Plan(names, frozenset(numbers), pieces)


@contextmanager
def _explained(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"{file.name} is damaged or cut short ({cause}). Get a whole copy of it.") from error
