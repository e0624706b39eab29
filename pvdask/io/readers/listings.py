"""Small files about items or users, such as their attributes or what is in stock, read in this process."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import pandas as pd
import pyarrow as pa

from pvdask.data.names import match_names
from pvdask.exceptions import InputError, fewer_warnings
from pvdask.io.location import Location
from pvdask.io.readers.cells import plain_ids, read_texts
from pvdask.io.readers.files import File, list_files
from pvdask.io.readers.pieces import LineError, read_pieces
from pvdask.io.readers.prize import is_prize
from pvdask.io.readers.published import PRIZE_TITLES, TITLES, USERS, read_films, read_users
from pvdask.io.readers.roles import roles_by_name, title_among
from pvdask.io.readers.shares import unpack_all
from pvdask.io.readers.sniffing import NO_SEPARATOR, NoRowsError
from pvdask.io.readers.sources import choose
from pvdask.io.readers.tabular import Format, Piece, Tabular, open_tabular
from pvdask.io.store.options import ReadOptions

_LARGEST_FILE, _EXAMINED_LINES = 2**30, 40
_FILM_HEADER = ("movieId", "title", "genres")


def read_listing(
    location: Location, reading: ReadOptions, is_id: Callable[[str], bool], names: Sequence[str]
) -> pd.DataFrame:
    """Its cells as text, with gaps as such. Without a header, the columns are numbered from 1.

    `names` are those of the events' columns. A file with no rows gives no columns.
    """
    # The other options describe the source's own files.
    options = ReadOptions("table", reading.missing, encoding=reading.encoding)
    files = list_files(location)
    if sum(file.size for file in files) > _LARGEST_FILE:
        raise InputError(f"{location} is over 1 GiB, which is the limit. Leave out some rows or columns.")
    with tempfile.TemporaryDirectory() as scratch:
        files = unpack_all(files if location.info() else choose(files), Location.of(scratch), options, choose)
        try:
            table = _read(files, options, is_id, names) if files else pa.table({})
        except LineError as error:
            raise error.explained() from None
    frame = table.to_pandas()
    return frame.mask(frame == "").dropna(how="all")


def n_columns_of(file: Location, reading: ReadOptions) -> int:
    """It is 0 for a file that is no plain table."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        fewer_warnings(silent=True),
        suppress(InputError, LineError),
    ):
        files = unpack_all(list_files(file), Location.of(scratch), reading, choose)
        if files and not is_prize(files[0]):
            return (_opened(files, reading) or open_tabular(files, replace(reading, header=0))).least
    return 0


def _read(
    files: list[File], options: ReadOptions, is_id: Callable[[str], bool], known: Sequence[str]
) -> pa.Table:
    def are_names(cells: Sequence[str]) -> bool:
        return bool(roles_by_name(cells) or title_among(cells) or match_names([*known, "id", "ids"], cells))

    if (name := files[0].short_name) in USERS:
        return _with_key("user", read_users(files[0]))
    is_published = name in TITLES and name not in PRIZE_TITLES
    if is_published and name == "movies.csv":
        is_published = getattr(_opened(files, options), "header", None) == _FILM_HEADER
    if is_published and (films := read_films(files[0])[1]):
        return _with_key("item", films)
    # Titles have spaces and commas, which would pass for separators.
    with suppress(LineError):  # Quoted fields do not fit whole lines.
        lines = _opened(files, by_line := replace(options, separator=NO_SEPARATOR, header=0))
        if (
            lines
            and lines.separator == NO_SEPARATOR
            and 2 * sum(map(is_id, some := _first_lines(lines))) >= len(some)
        ):
            options = replace(by_line, header=None)
    table = _opened(files, options)
    # A lone line, or the first of lines of words, passes for a header.
    if table is None or (
        table.separator
        and table.header
        and not are_names(table.header)
        and (len(table.header) == 1 or any(map(is_id, table.header[:2])))
    ):
        table = _opened(files, replace(options, header=0))
        if table is None or are_names([str(table.sample.column(j)[0]) for j in range(table.least)]):
            return pa.table({})
    names = list(table.header or map(str, range(1, table.least + 1)))
    # pandas saves a frame's numbered index as a first column with no name.
    kept = [
        j for j, name in enumerate(names) if name and not name.startswith(("Unnamed: ", "__index_level_"))
    ]
    kept = kept if len(kept) < len(names) and roles_by_name(names) else list(range(len(names)))
    parts = read_pieces("read-listing", _cells, table.pieces, kept, options.missing, each=table.formats)
    return pa.concat_tables(parts).rename_columns([names[j] for j in kept])


def _opened(files: list[File], options: ReadOptions) -> Tabular | None:
    try:
        return open_tabular(files, options)
    except NoRowsError:
        return None


def _first_lines(table: Tabular) -> list[str]:
    return table.sample.column(0)[:_EXAMINED_LINES].to_pylist()


def _with_key(name: str, table: pa.Table) -> pa.Table:
    return table.rename_columns([name, *table.column_names[1:]])


def _cells(piece: Piece, form: Format, kept: list[int], missing: tuple[str, ...]) -> pa.Table:
    rows, places = form.read(piece), [form.order[j] for j in kept]
    texts = [plain_ids(read_texts(rows.column(j), missing), j in form.floats) for j in places]
    return pa.table(texts, names=[*map(str, kept)])
