"""Files of rows and columns, delimited or Parquet, behind one interface."""

import re
from dataclasses import dataclass, replace

import numpy as np

from pvdask.data.names import loosely
from pvdask.exceptions import InputError, warn
from pvdask.io.readers import parquet
from pvdask.io.readers.delimited import MOST_COLUMNS, Dialect, Records, sniff, split
from pvdask.io.readers.files import File
from pvdask.io.readers.parquet import ParquetRows, RowRange
from pvdask.io.readers.pieces import Span, cut
from pvdask.io.readers.unpack import PARQUET_MARK
from pvdask.io.store.options import ReadOptions
from pvdask.parallel import progress

Rows = Records | ParquetRows
Piece = Span | RowRange

PIECE_BYTES = 2**24
_SAMPLED_ROWS, _TAIL_BYTES = 5_000, 2**16
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum):?", re.IGNORECASE)


@dataclass(frozen=True)
class Format:
    """How to read one file's pieces. Column j of the source is the file's column order[j]."""

    separator: str | None
    least: int
    width: int
    order: tuple[int, ...]

    def read(self, piece: Piece) -> Rows:
        if isinstance(piece, RowRange):
            return ParquetRows(piece)
        return split(piece, self.separator or "").fitted(self.least, self.width)


@dataclass(frozen=True)
class Tabular:
    name: str
    header: tuple[str, ...] | None
    pieces: list[Piece]
    formats: list[Format]  # one for each piece
    sample: Rows

    @property
    def width(self) -> int:
        return len(self.formats[0].order)

    @property
    def separator(self) -> str | None:
        return self.formats[0].separator


def open_tabular(files: list[File], options: ReadOptions) -> Tabular:
    """Several files are parts of one table, and may have its columns in any order."""
    parts = list(filter(None, (_open_file(file, options) for file in files if file.size or len(files) == 1)))
    if not parts:
        raise InputError(f"{files[0].name} has no rows. Check that it was saved whole.")
    first, pieces, formats = parts[0], [], []
    for part in parts:
        order = _order(part, first)
        pieces += part.pieces
        formats += [replace(own, order=order) for own in part.formats]
    return replace(first, pieces=pieces, formats=formats)


def _open_file(file: File, options: ReadOptions) -> Tabular | None:
    pieces: list[Piece]
    if file.read(0, 4) == PARQUET_MARK:
        header, ranges = parquet.plan_pieces(file)
        if len(header) > MOST_COLUMNS:
            raise InputError(f"{file.name} has more than {MOST_COLUMNS:,} columns. Save fewer of them.")
        if not ranges:
            return None
        sample = ParquetRows(replace(ranges[0], stop=min(ranges[0].stop, _SAMPLED_ROWS)))
        own = Format(None, len(header), len(header), tuple(range(len(header))))
        return Tabular(file.name, header, list(ranges), [own] * len(ranges), sample)
    dialect = sniff(file, options)
    if dialect.data_start == file.size:
        return None
    if dialect.skipped_lines and options.header is None:
        count = dialect.skipped_lines
        progress.note(f"Skipped {count} title line{'s' * (count > 1)} at the top of {file.name}")
    pieces = list(cut(_without_totals(Span(file, dialect.data_start, file.size), dialect), PIECE_BYTES))
    own = Format(dialect.separator, dialect.least, dialect.width, tuple(range(dialect.width)))
    return Tabular(file.name, dialect.header, pieces, [own] * len(pieces), dialect.sample)


def _without_totals(data: Span, dialect: Dialect) -> Span:
    """A spreadsheet's last row often adds up the others."""
    start = max(data.stop - _TAIL_BYTES, data.start)
    tail = data.file.read(start, data.stop).rstrip(b"\r\n \t" + dialect.separator.encode())
    border = max(tail.rfind(b"\n"), tail.rfind(b"\r")) + 1
    label, *rest = (field.strip(' "') for field in tail[border:].decode("latin-1").split(dialect.separator))
    if (
        not (border and rest and _TOTAL.fullmatch(label))
        or dialect.sample.column(0).to_pylist().count(label) > 1
    ):
        return data
    warn(
        f"The last row of {data.file.name} starts with {label!r}, so it is left out. If it is data, move it."
    )
    return replace(data, stop=start + border)


def _order(part: Tabular, first: Tabular) -> tuple[int, ...]:
    if part.header is None or first.header is None:
        if part.header == first.header and part.width == first.width:
            return tuple(range(first.width))
    else:
        own, wanted = (
            np.array([loosely(name) for name in table.header or ()], object) for table in (part, first)
        )
        if sorted(own) == sorted(wanted):
            order = np.empty(len(own), int)
            order[np.argsort(wanted, kind="stable")] = np.argsort(own, kind="stable")
            return tuple(order.tolist())
    raise InputError(
        f"{part.name} has other columns than {first.name}, so they are not parts of one table. "
        "Give one file as the source."
    )
