"""Files of rows and columns, delimited or Parquet, behind one interface."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pvdask.data.names import loosely
from pvdask.exceptions import InputError, warn
from pvdask.io.readers import parquet
from pvdask.io.readers.cells import are_floats
from pvdask.io.readers.delimited import Records, split
from pvdask.io.readers.files import File
from pvdask.io.readers.footers import without_footer
from pvdask.io.readers.parquet import ParquetRows, RowRange
from pvdask.io.readers.pieces import Span, cut
from pvdask.io.readers.sniffing import MOST_COLUMNS, NoRowsError, sniff
from pvdask.io.readers.unpack import PARQUET_MARK
from pvdask.io.store.options import ReadOptions
from pvdask.parallel import progress, tasks


@dataclass(frozen=True)
class WidenedRows:
    """A file's rows, with constant columns after its own `width`."""

    rows: Records | ParquetRows
    width: int
    constants: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def __getattr__(self, name: str) -> Any:
        if name not in ("span", "lines", "fault", "counts"):
            raise AttributeError(name)
        return getattr(self.rows, name)

    def column(self, position: int) -> pa.Array:
        if position < self.width:
            return self.rows.column(position)
        return pa.repeat(self.constants[position - self.width], len(self))


PieceRows = Records | ParquetRows | WidenedRows
Piece = Span | RowRange


def stored_column(rows: PieceRows, position: int) -> pa.Array:
    """A column as text, or in the type that its Parquet file gives it."""
    if isinstance(rows, WidenedRows) and position < rows.width:
        rows = rows.rows
    return rows.stored(position) if isinstance(rows, ParquetRows) else rows.column(position)


def stored_schema(rows: PieceRows) -> pa.Schema:
    """The schema of the Parquet file, without the constant columns."""
    return cast(ParquetRows, rows.rows if isinstance(rows, WidenedRows) else rows).schema


PIECE_BYTES = 2**24
# How tools write an id that is missing. Letter case counts, since Nan and Nat are names.
NO_ID = ("", "?", "NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
_FOOTERS_A_TASK = 16
_ID_COLUMNS = 32
_SAMPLED_ROWS = 5_000


@dataclass(frozen=True)
class Format:
    """How to read one file's pieces. Column j of the source is the file's column order[j]."""

    separator: str | None
    least: int
    width: int
    order: tuple[int, ...]
    # Predictions are matched to rows by number, so in new data without ids an empty row keeps its place.
    keeps_empty: bool = False
    # The values of the columns that follow the file's own.
    constants: tuple[str, ...] = ()
    # The columns whose first rows are all spelt like 1.0, where they could be ids of users or items.
    floats: frozenset[int] = frozenset()

    def read(self, piece: Piece) -> PieceRows:
        rows = self._read_file(piece)
        return WidenedRows(rows, self.width, self.constants) if self.constants else rows

    def _read_file(self, piece: Piece) -> Records | ParquetRows:
        if isinstance(piece, RowRange):
            return ParquetRows(piece)
        records = split(piece, self.separator or "").fitted(self.least, self.width)
        return records.with_empty_rows(self.separator or "", self.least) if self.keeps_empty else records


@dataclass(frozen=True)
class Tabular:
    name: str
    header: tuple[str, ...] | None
    pieces: list[Piece]
    formats: list[Format]  # one for each piece
    sample: PieceRows
    numbers: frozenset[int] = frozenset()  # the columns that every file declares as numbers
    # The columns that any file declares as text, and as categories.
    texts: frozenset[int] = frozenset()
    labelled: frozenset[int] = frozenset()
    # The columns that pandas or Dask saved as a frame's index.
    indexes: frozenset[int] = frozenset()
    # The names of the last columns, which come from folders' names or a Delta table's log.
    added: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return len(self.formats[0].order)

    @property
    def least(self) -> int:
        """How many columns are in use. Without a header, only the files' own count."""
        return self.formats[0].least + len(self.added) * bool(self.header)

    @property
    def separator(self) -> str | None:
        return self.formats[0].separator


def open_tabular(files: list[File], options: ReadOptions) -> Tabular:
    """Several files are parts of one table, and may have its columns in any order."""
    name, files = files[0].name, [file for file in files if file.size or len(files) == 1]
    if len(files) <= _FOOTERS_A_TASK:
        footers = _read_footers(files)
    else:
        calls = [(files[start : start + _FOOTERS_A_TASK],) for start in range(0, len(files), _FOOTERS_A_TASK)]
        footers = list(chain(*tasks.run_each("read-footers", _read_footers, calls)))
    opened = (
        _widened(_open_text(file, options) if footer is None else _open_parquet(file, footer), file)
        for file, footer in zip(files, footers, strict=True)
    )
    for caution in dict.fromkeys(caution for file in files for caution in file.cautions):
        warn(caution)
    if (first := next(filter(None, opened), None)) is None:
        raise NoRowsError(f"{name} has no rows. Check that it was saved whole.")
    pieces, formats, numbers, texts, labelled = [], [], first.numbers, first.texts, first.labelled
    alike: dict[Format, Format] = {}  # Equal formats share one object, to save memory.
    for part in chain([first], filter(None, opened)):
        form = replace(part.formats[0], order=_order(part, first))
        pieces += part.pieces
        formats += [alike.setdefault(form, form)] * len(part.pieces)
        numbers = frozenset(j for j in numbers if form.order[j] in part.numbers)
        texts |= {j for j, position in enumerate(form.order) if position in part.texts}
        labelled |= {j for j, position in enumerate(form.order) if position in part.labelled}
    return replace(first, pieces=pieces, formats=formats, numbers=numbers, texts=texts, labelled=labelled)


def _widened(table: Tabular | None, file: File) -> Tabular | None:
    held = set(map(loosely, table.header or ())) if table and file.constants else set()
    added = {name: value for name, value in file.constants if loosely(name) not in held}
    if table is None or not added:
        return table
    width, values = table.width, tuple(added.values())
    form = replace(table.formats[0], order=tuple(range(width + len(added))), constants=values)
    header = table.header and (*table.header[:width], *added)
    sample = WidenedRows(cast(Records | ParquetRows, table.sample), width, values)
    texts = table.texts | {j for j, name in enumerate(added, width) if name in file.texts}
    formats = [form] * len(table.pieces)
    return replace(table, header=header, formats=formats, sample=sample, texts=texts, added=tuple(added))


def _read_footers(files: list[File]) -> list[parquet.Footer | None]:
    footers = [parquet.read_footer(file) if file.read(0, 4) == PARQUET_MARK else None for file in files]
    # Equal names are sent to the driver once if they are one object.
    names: dict[tuple[str, ...], tuple[str, ...]] = {}
    return [
        footer and replace(footer, names=names.setdefault(footer.names, footer.names)) for footer in footers
    ]


def _open_parquet(file: File, footer: parquet.Footer) -> Tabular | None:
    width = len(footer.names)
    if width > MOST_COLUMNS:
        raise InputError(f"{file.name} has more than {MOST_COLUMNS:,} columns. Save fewer of them.")
    if not footer.pieces:
        return None
    sample = ParquetRows(replace(footer.pieces[0], stop=min(footer.pieces[0].stop, _SAMPLED_ROWS)))
    form = Format(None, width, width, tuple(range(width)))
    declared = footer.numbers, footer.texts, footer.labelled, footer.indexes
    return Tabular(
        file.name, footer.names, list(footer.pieces), [form] * len(footer.pieces), sample, *declared
    )


def _open_text(file: File, options: ReadOptions) -> Tabular | None:
    dialect = sniff(file, options)
    if dialect.data_start == file.size:
        return None
    if dialect.skipped_lines and options.header is None:
        count = dialect.skipped_lines
        progress.note(f"Skipped {count} title line{'s' * (count > 1)} at the top of {file.name}")
    pieces = cut(without_footer(Span(file, dialect.data_start, file.size), dialect, options), PIECE_BYTES)
    columns = enumerate(map(dialect.sample.column, range(min(dialect.width, _ID_COLUMNS))))
    floats = (j for j, ids in columns if are_floats(ids.filter(pc.invert(pc.is_in(ids, pa.array(NO_ID))))))
    order = tuple(range(dialect.width))
    form = Format(dialect.separator, dialect.least, dialect.width, order, floats=frozenset(floats))
    return Tabular(file.name, dialect.header, list(pieces), [form] * len(pieces), dialect.sample)


def _order(part: Tabular, first: Tabular) -> tuple[int, ...]:
    if (part.header, part.width) == (first.header, first.width) and (
        part.header or part.added == first.added
    ):
        return tuple(range(len(first.header) if first.header else first.width))
    if part.header is not None and first.header is not None:
        names, wanted = (
            np.array([loosely(name) for name in table.header or ()], object) for table in (part, first)
        )
        if sorted(names) == sorted(wanted):
            order = np.empty(len(names), int)
            order[np.argsort(wanted, kind="stable")] = np.argsort(names, kind="stable")
            return tuple(order.tolist())
    raise InputError(
        f"{part.name} has other columns than {first.name}, so they are not parts of one table. "
        "Give one file as the source."
    )
