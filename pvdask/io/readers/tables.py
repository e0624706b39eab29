"""Tables: a row for each line, and columns of numbers, dates or categories. They keep their own order."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pvdask._loops.numerals import WORD
from pvdask.data.block import Block
from pvdask.data.names import match_names
from pvdask.data.table import Columns
from pvdask.exceptions import InputError, name_some, warn
from pvdask.io.location import Location
from pvdask.io.readers.cells import DATES, N_SPELLINGS, Convention, read_cells
from pvdask.io.readers.dates import TIME
from pvdask.io.readers.parquet import RowRange, as_text
from pvdask.io.readers.pieces import read_pieces
from pvdask.io.readers.tabular import Format, Piece, Tabular
from pvdask.io.readers.type_inference import ColumnStats, check_values, infer_categories, sentinels
from pvdask.io.store import ids
from pvdask.io.store.options import ReadOptions
from pvdask.io.store.shuffle import Entries, Partition, write_partition
from pvdask.parallel import progress

_UNNAMED = re.compile(r"(Unnamed: \d+)?")

# By position in the source: the convention of a column's values, or else its categories.
_Readings = dict[int, Convention | tuple[str, ...]]


@dataclass(frozen=True)
class ParsedTable:
    """In its partitions, the ids of rows and columns are their positions."""

    partitions: list[Partition]
    columns: Columns
    n_rows: int
    row_ids: pa.Array | None
    date_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Selection:
    """Which columns to read, which of them hold categories and which is the id, by position."""

    options: ReadOptions
    read: list[int]
    labelled: set[int]
    identifier: int | None


def read_table(
    table: Tabular,
    options: ReadOptions,
    scratch: Location,
    earlier: Columns | None = None,
    first_row: int = 0,
) -> ParsedTable:
    """A batch for a store with the columns `earlier` gets those columns, and their categories too."""
    names, unnamed = _names(table, options)
    selection = _select_columns(table, names, unnamed, options, earlier)
    stats, sizes, row_ids = _collect_stats(table, selection)
    if not sum(sizes):
        raise InputError(f"{table.name} has no rows. Check that it was saved whole.")
    declared = selection.labelled
    if earlier is None:
        unasked = unnamed - set(match_names(options.named_columns, names).values())
        spare = [j for j in selection.read if j in unasked and stats[j].is_blank()]
        numeric = set(match_names(options.numeric, names).values())
        worded = {j for j in selection.read if j not in numeric and stats[j].holds_words()}
        if isinstance(table.pieces[0], RowRange):
            # Parquet has types, so its words were meant as text. One or two may still stand for missing.
            texts = {j for j in selection.read if j not in numeric and stats[j].counts[WORD]}
            declared = declared | {j for j in texts if stats[j].has_many_words()}
            worded |= texts
        selection = replace(
            selection, read=_without_spare(selection.read, spare, table), labelled=declared | worded
        )
    if not selection.read and options.only:
        hint = _hint(table, names, options.only[0])
        raise InputError(f"{table.name} has no column {name_some(options.only)}. {hint}")
    if not selection.read:
        raise InputError(f"{table.name} has no columns left to read. Check --drop and --id.")
    if again := [j for j in selection.read if j in selection.labelled and not stats[j].has_all_labels]:
        stats |= _collect_stats(table, replace(selection, read=again, identifier=None))[0]
    readings = _infer_types(table, selection, names, stats, declared)
    for place, labels in earlier.categories.items() if earlier else ():
        j = selection.read[place]
        readings[j] = tuple(sorted({*labels, *cast(tuple[str, ...], readings[j])}))

    starts = (first_row + np.cumsum([0, *sizes])).tolist()
    each = [(form, starts[n], scratch / f"piece-{n}") for n, form in enumerate(table.formats)]
    partitions = read_pieces("read-rows", _shuffle_piece, table.pieces, readings, options.missing, each=each)
    categories = {place: kind for place, kind in enumerate(readings.values()) if isinstance(kind, tuple)}
    kept = earlier.names if earlier else tuple(names[j] for j in selection.read)
    columns = Columns(len(selection.read), kept, categories)
    dates = tuple(
        columns.name(place)
        for place, (j, reading) in enumerate(readings.items())
        if isinstance(reading, Convention) and not reading.times and stats[j].counts[DATES].any()
    )
    return ParsedTable(partitions, columns, sum(sizes), row_ids, dates)


def _names(table: Tabular, options: ReadOptions) -> tuple[list[str], set[int]]:
    """Columns without a name are called by their position, from 1. A model's columns keep its spelling."""
    if options.by_position:
        blank = set(range(table.formats[0].least, table.width))
        return [str(j) for j in range(table.width)], blank
    header = [" ".join(name.splitlines()) for name in table.header or [""] * table.width][: table.width]
    unnamed, taken = {j for j, name in enumerate(header) if _UNNAMED.fullmatch(name)}, set(header)
    for j in unnamed:
        header[j] = f"unnamed {j + 1}" if str(j + 1) in taken else str(j + 1)
    for name, j in match_names(options.only or (), header).items():
        if name not in taken and header[j] not in (options.only or ()):
            header[j] = name
    return header, unnamed


def _select_columns(
    table: Tabular, names: list[str], unnamed: set[int], options: ReadOptions, earlier: Columns | None
) -> _Selection:
    def positions(wanted: tuple[str, ...], flag: str) -> set[int]:
        found = match_names(wanted, names)
        # What is among `only` is optional, and so is what would not be read anyway.
        optional = wanted if options.only is not None and flag != "--id" else options.only or ()
        if absent := [name for name in wanted if name not in found and name not in optional]:
            hint = _hint(table, names, absent[0])
            raise InputError(f"{table.name} has no column {absent[0]!r}, which {flag} names. {hint}")
        return set(found.values())

    identifier = min(positions((options.id_column,) if options.id_column else (), "--id"), default=None)
    dropped = {names[j] for j in positions(options.drop, "--drop")}
    read = [j for j, name in enumerate(names) if name not in dropped and j != identifier]
    if options.only is not None:
        wanted = set(options.only)
        read = [j for j in read if names[j] in wanted]
    # pandas and R write their row numbers under an empty name.
    index = len(names) - 1 if table.separator is None else 0
    unasked = unnamed - set(match_names(options.named_columns, names).values())
    if index in read and index in unasked and len(unnamed) < len(names):
        progress.note(
            f"Left out the unnamed index column of {table.name}. To use it, give --id {names[index]!r}"
        )
        read.remove(index)
    if repeated := [name for name, count in Counter(names[j] for j in read).items() if count > 1]:
        raise InputError(
            f"{table.name} has several columns named {name_some(repeated)}. Rename or --drop them."
        )
    if earlier is None:
        return _Selection(options, read, positions(options.categorical, "--categorical"), identifier)
    places = match_names(earlier.names or (), names)
    extra = [names[j] for j in sorted(set(read) - set(places.values()) - unnamed)]
    if differing := [*(name for name in earlier.names or () if name not in places), *extra]:
        raise InputError(
            f"{table.name} and the store differ in the column {name_some(differing)}. Give a batch with the "
            "store's columns, or replace the store instead of appending."
        )
    read = list(places.values())
    return _Selection(options, read, {read[place] for place in earlier.categories}, identifier)


def _hint(table: Tabular, names: list[str], wanted: str) -> str:
    if table.header is None:
        return f"Its columns are called {names[0]} to {names[-1]}, since no header was found. See --header."
    close = get_close_matches(wanted, names)
    return f"Close names: {name_some(close)}." if close else f"It has {name_some(names, 12)}."


def _without_spare(read: list[int], spare: list[int], table: Tabular) -> list[int]:
    """Leave out empty columns that have no name. Without a header, only the last ones are left-overs."""
    if table.header is not None:
        return sorted(set(read) - set(spare))
    last = max(set(read) - set(spare), default=table.width)
    return [j for j in read if j <= last]


def _collect_stats(
    table: Tabular, selection: _Selection
) -> tuple[dict[int, ColumnStats], list[int], pa.Array | None]:
    results = read_pieces(
        "infer-types", _piece_stats, table.pieces, selection, each=list(enumerate(table.formats))
    )
    stats = results[0][0]
    for later, _, _ in results[1:]:
        for position in stats:
            stats[position].merge(later[position])
    row_ids = None if selection.identifier is None else pa.concat_arrays([found for _, _, found in results])
    if row_ids is not None and (repeated := ids.repeated(row_ids)):
        warn(
            f"Several rows of {table.name} have the id {name_some(repeated, 3)}. Each is "
            "kept as a row of its own, and they stay together in every split."
        )
    return stats, [size for _, size, _ in results], row_ids


def _piece_stats(
    piece: Piece, own: tuple[int, Format], selection: _Selection
) -> tuple[dict[int, ColumnStats], int, pa.Array | None]:
    number, form = own
    rows = form.read(piece)
    row_ids = None if selection.identifier is None else as_text(rows.column(form.order[selection.identifier]))
    if row_ids is not None and (empty := pc.index(row_ids, "").as_py()) >= 0:
        raise rows.fault(
            empty, f"the id in column {selection.options.id_column!r} is empty. Give every row an id."
        )
    stats = {
        j: ColumnStats.of(
            rows.column(form.order[j]), number, rows.lines, selection.options, j in selection.labelled
        )
        for j in selection.read
    }
    return stats, len(rows), row_ids


def _infer_types(
    table: Tabular, selection: _Selection, names: list[str], stats: dict[int, ColumnStats], declared: set[int]
) -> _Readings:
    options = selection.options
    valued = {j: stats[j] for j in selection.read if j not in selection.labelled}
    everywhere = sum((column.counts for column in valued.values()), np.zeros(N_SPELLINGS, int))
    readings: _Readings = {}
    for j, column in valued.items():
        given = Convention(options.decimal, options.dates, times=bool(column.counts[TIME]))
        readings[j] = convention = given.given(column.counts).given_file(everywhere, table.separator)
        check_values(names[j], column, convention, table.pieces)
    for j in selection.labelled.intersection(selection.read):
        readings[j] = infer_categories(names[j], stats[j], j in declared, options, table.pieces)
    for value, where in sentinels({names[j]: stats[j] for j in valued}).items():
        warn(
            f"{value:.0f} stands apart from the other numbers in column {name_some(where, 3)}. "
            f"If it means missing, give --missing {value:.0f}."
        )
    return {j: readings[j] for j in selection.read}


def _shuffle_piece(
    piece: Piece,
    own: tuple[Format, int, Location],
    readings: _Readings,
    missing: tuple[str, ...],
) -> Partition:
    form, first_row, location = own
    rows = form.read(piece)
    dense = np.empty((len(readings), len(rows)))
    for place, (position, reading) in enumerate(readings.items()):
        column = rows.column(form.order[position])
        if isinstance(reading, Convention):
            dense[place] = reading.values(read_cells(column, missing), missing)
        else:
            codes = pc.index_in(as_text(column), pa.array(reading, pa.string()))
            dense[place] = codes.to_numpy(zero_copy_only=False)
    return write_partition(
        Entries.of_block(Block.from_dense(dense.T), first_row + np.arange(len(rows))), location
    )
