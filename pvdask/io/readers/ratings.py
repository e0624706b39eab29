"""Files with a line for each rating or event: a user, an item, and perhaps a value and a date."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pvdask.io.location import Location
from pvdask.io.readers.cells import Convention, as_text, plain_ids, read_cells
from pvdask.io.readers.delimited import shown
from pvdask.io.readers.pieces import read_pieces
from pvdask.io.readers.roles import Roles, guest_ids, is_implicit, warn_of_guests
from pvdask.io.readers.spellings import DATES, EITHER_ORDER, EMPTY, TIME, WORD
from pvdask.io.readers.tabular import Format, Piece, PieceRows, Tabular
from pvdask.io.store import ids
from pvdask.io.store.layouts import narrowed
from pvdask.io.store.options import ReadOptions
from pvdask.io.store.shuffle import Entries, Partition, write_partition
from pvdask.parallel import tasks

# Where a pair occurs: each piece, and the line in it.
Matches = list[tuple[Piece, int]]


@dataclass(frozen=True)
class ParsedRatings:
    partitions: list[Partition]
    # This finds the lines where a user rates an item, for the message about a repeated rating.
    places: Callable[[str, str], list[str]]
    fields: tuple[str, ...] = ()  # Asking for one of these names would make the file a table.
    titles: dict[str, str] = field(default_factory=dict)
    users: tasks.Handle | None = None  # a table of the ids, and then the attributes
    items: pa.Table | None = None  # likewise
    is_implicit: bool = False
    # By role, the columns of the header that were read.
    roles: dict[str, str] = field(default_factory=dict)


def read_ratings(table: Tabular, roles: Roles, options: ReadOptions, scratch: Location) -> ParsedRatings:
    formats, pieces = table.formats, table.pieces
    counts = _count_spellings(table.sample, roles.within(formats[0]))
    convention = Convention(options.decimal, options.dates).given_file(counts, table.separator)
    if convention.dates is None and counts[EITHER_ORDER]:
        counts = np.sum(read_pieces("infer-dates", _count_in_piece, pieces, roles, each=formats), 0)
    convention = convention.given(counts)
    each = [(form, scratch / f"piece-{number}") for number, form in enumerate(formats)]
    guests = guest_ids(as_text(table.sample.column(roles.within(formats[0]).user)).unique().to_pylist())
    found = read_pieces("read-ratings", _shuffle_piece, pieces, roles, convention, options, guests, each=each)
    partitions = [partition for partition, _ in found]
    warn_of_guests(sum(count for _, count in found), table.name)
    find = partial(find_repeats, _find_pair, pieces, formats, roles)
    fields = table.header or (str(formats[0].least),)
    names = roles.names(table.header) if table.header else {}
    return ParsedRatings(
        partitions, find, fields, is_implicit=is_implicit(table, roles, options), roles=names
    )


def read_ids(rows: PieceRows, position: int, role: str, floats: Container[int] = ()) -> pa.Array:
    texts = _ids(rows, position, floats)
    if (empty := pc.index(texts, "").as_py()) >= 0:
        raise rows.fault(empty, f"the {role} is empty. Fill it in, or remove the line.")
    return texts


def read_values(
    rows: PieceRows, position: int, role: str, convention: Convention, missing: tuple[str, ...]
) -> np.ndarray:
    """Ratings, or with the role "date", days since 1970. NaN where they are missing."""
    column = rows.column(position)
    cells = read_cells(column, missing if role == "rating" else ())
    counts = cells.counts
    convention = convention.given(counts)
    wrong = [WORD, TIME, *(DATES if role == "rating" else [])]
    remedy = (
        "Correct it, or if it means missing, name it with --missing. If the column holds no ratings, "
        "name another with --rating, or give --feedback implicit."
        if role == "rating"
        else "Correct it."
    )
    objections = convention.objections() | dict.fromkeys(wrong, f"is not a {role}. {remedy}")
    if counts[list(objections)].any():
        record = int(np.isin(cells.spellings, list(objections)).argmax())
        raise rows.fault(record, f"{shown(column[record])} {objections[cells.spellings[record]]}")
    values = convention.values(cells, missing if role == "rating" else ())
    if role == "date":
        numbers = (cells.spellings > EMPTY) & (cells.spellings < WORD)
        values[numbers] = days_of_numbers(values[numbers])
    return values


def read_days(rows: PieceRows, position: int, convention: Convention) -> np.ndarray | None:
    """Days since 1970, with 0 for a missing date and a fraction for the time. None if all are missing."""
    days = read_values(rows, position, "date", convention, ())
    if np.isnan(days).all():
        return None
    return narrowed(np.nan_to_num(days).clip(-(2**23), 2**23), np.int32)


def entries_of(
    users: ids.Ids,
    items: tuple[ids.Ids, np.ndarray],
    values: np.ndarray,
    days: np.ndarray | None,
    drop: tuple[str, ...],
) -> Entries:
    """`items` are distinct ids and codes. Users and items stay even if their ratings are all missing."""
    (row_ids, rows), (column_ids, columns) = ids.encode(users), items
    kept = ~np.isnan(values)
    if drop:
        wanted = ~pc.is_in(ids.as_text(column_ids), pa.array(drop)).to_numpy(zero_copy_only=False)
        kept &= wanted[columns]
        column_ids = column_ids.take(np.flatnonzero(wanted))
        columns = (np.cumsum(wanted, dtype=np.int32) - 1)[columns]
    if not kept.all():
        rows, columns, values = rows[kept], columns[kept], values[kept]
        days = None if days is None else days[kept]
    return Entries(row_ids, rows, column_ids, columns, values, days)


def find_repeats(
    search: Callable[..., Matches], pieces: list[Any], each: list[Any], shared: Any, user: str, item: str
) -> list[str]:
    """Name the first two places where the user rates the item, by running `search` on each piece."""
    found = read_pieces("find-repeats", search, pieces, shared, (user, item), each=each)
    return [piece.place(line) for piece, line in islice(chain(*found), 2)]


def matching_lines(rows: PieceRows, users: pa.Array, items: pa.Array, pair: tuple[str, str]) -> Matches:
    found = pc.and_(pc.equal(users, pair[0]), pc.equal(items, pair[1])).to_numpy(zero_copy_only=False)
    return [(rows.span, line) for line in rows.lines[found][:2].tolist()]


def days_of_numbers(numbers: np.ndarray) -> np.ndarray:
    """Convert Unix times in any unit, 20240131 and spreadsheets' serial numbers, told apart by size.

    Numbers that only run through the range of serial or compact dates stay seconds, and so stay in order.
    """
    known = numbers[np.abs(numbers) > 0]
    is_counter = len(known) and known.min() < 20_000
    size = np.abs(numbers)
    days = numbers / (86_400 * 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], size))
    if is_counter:
        return days
    serial = (size >= 20_000) & (size < 80_000)
    days[serial] = numbers[serial] - 25_569
    compact = (numbers >= 19_000_101) & (numbers <= 21_001_231)
    year, month, day = (
        numbers[compact].astype(int) // unit % most for unit, most in ((10**4, 10**4), (100, 100), (1, 100))
    )
    days[compact] = (
        ((year - 1970) * 12 + month - 1).astype("datetime64[M]").astype("datetime64[D]").astype(int) + day - 1
    )
    return days


def _count_spellings(rows: PieceRows, roles: Roles) -> np.ndarray:
    positions = [j for j in (roles.rating, roles.date) if j is not None] or [roles.user]
    return np.sum([read_cells(rows.column(j), ()).counts for j in positions], 0)


def _count_in_piece(piece: Piece, form: Format, roles: Roles) -> np.ndarray:
    return _count_spellings(form.read(piece), roles.within(form))


def _shuffle_piece(
    piece: Piece,
    job: tuple[Format, Location],
    roles: Roles,
    convention: Convention,
    options: ReadOptions,
    guests: list[str],
) -> tuple[Partition, int]:
    """Also count the lines that have no user, and are left out."""
    form, location = job
    rows, roles = form.read(piece), roles.within(form)
    users, items = _ids(rows, roles.user, form.floats), read_ids(rows, roles.item, "item", form.floats)
    values = np.ones(len(users))
    if roles.rating is not None:
        values = read_values(rows, roles.rating, "rating", convention, options.missing)
    days = None if roles.date is None else read_days(rows, roles.date, convention)
    known = pc.invert(pc.is_in(users, pa.array(guests))).to_numpy(zero_copy_only=False)
    if count := len(users) - int(known.sum()):
        users, items, values = users.filter(known), items.filter(known), values[known]
        days = None if days is None else days[known]
    return write_partition(entries_of(users, ids.encode(items), values, days, options.drop), location), count


def _find_pair(piece: Piece, form: Format, roles: Roles, pair: tuple[str, str]) -> Matches:
    rows, roles = form.read(piece), roles.within(form)
    users, items = (_ids(rows, position, form.floats) for position in (roles.user, roles.item))
    return matching_lines(rows, users, items, pair)


def _ids(rows: PieceRows, position: int, floats: Container[int]) -> pa.Array:
    return plain_ids(rows.column(position), position in floats)
