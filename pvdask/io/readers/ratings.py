"""Files with a line for each rating: a user, an item, a rating and perhaps a date."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pvdask._loops.numerals import EMPTY, WHOLE, WORD
from pvdask.data.names import loosely, match_names
from pvdask.exceptions import InputError
from pvdask.io.location import Location
from pvdask.io.readers.cells import DATES, NUMBERS, Convention, read_cells
from pvdask.io.readers.dates import EITHER_ORDER, TIME
from pvdask.io.readers.delimited import shown
from pvdask.io.readers.parquet import as_text
from pvdask.io.readers.pieces import read_pieces
from pvdask.io.readers.tabular import Format, Piece, Rows, Tabular
from pvdask.io.store import ids
from pvdask.io.store.options import ReadOptions
from pvdask.io.store.shuffle import Entries, Partition, write_partition

_ROLE_NAMES = {
    "user": re.compile(r"(user|customer|cust|member|reviewer|viewer|visitor)(id|name|idx)?|uid"),
    "item": re.compile(r"(item|movie|film|product|book|joke|song|artist|anime|game)(id|idx)?|iid|asin|isbn"),
    "rating": re.compile(r"(book|movie|user)?ratings?|stars?|score|rate|value"),
    "date": re.compile(r"(rating|review)?(date|time|timestamp|datetime)|ts|day|ratedat|createdat"),
}
_MOST_LEVELS = 101
_EARLIEST_TIMESTAMP = 10**8

# Where a pair occurs: each piece, and the line in it.
Matches = list[tuple[Piece, int]]


@dataclass(frozen=True)
class ParsedRatings:
    partitions: list[Partition]
    # This finds the lines where a user rates an item, for the message about a repeated rating.
    places: Callable[[str, str], list[str]]
    fields: tuple[str, ...] = ()  # asking for one of these names would have made the file a table
    titles: dict[str, str] = field(default_factory=dict)
    users: pa.Table | None = None  # the ids first, then the attributes


@dataclass(frozen=True)
class Roles:
    """The columns' positions."""

    user: int
    item: int
    rating: int | None
    date: int | None

    def within(self, form: Format) -> "Roles":
        """The positions in one file of the source, whose columns may be in another order."""
        rating, date = (None if j is None else form.order[j] for j in (self.rating, self.date))
        return Roles(form.order[self.user], form.order[self.item], rating, date)


def named_roles(header: tuple[str, ...] | None) -> Roles | None:
    plain = [re.sub(r"[\W_]", "", loosely(name)) for name in header or ()]
    found = {
        role: next((j for j, name in enumerate(plain) if pattern.fullmatch(name)), None)
        for role, pattern in _ROLE_NAMES.items()
    }
    user, item = found["user"], found["item"]
    return None if user is None or item is None else Roles(user, item, found["rating"], found["date"])


def find_roles(table: Tabular, options: ReadOptions, named_as_ratings: bool) -> Roles | None:
    """Find the columns of user, item, rating and date. None means that the file is a table."""
    named, width = named_roles(table.header), table.formats[0].least
    if options.format == "table" or (
        options.format == "auto" and not _is_ratings(table, options, named_as_ratings)
    ):
        return None
    if width < 3:
        raise InputError(
            f"{table.name} has fewer than three columns, but ratings need a user, an item and a rating. "
            "Check --separator, or give --format table."
        )
    roles = named if named and named.rating is not None else _by_position(table, named)
    if roles.rating is None:
        raise InputError(
            f"{table.name} has users, items and dates, but no ratings. Give a file that has them."
        )
    dropped = match_names(options.drop, table.header or ()).values()
    return replace(roles, date=None) if roles.date in dropped else roles


def _is_ratings(table: Tabular, options: ReadOptions, named_as_ratings: bool) -> bool:
    named, width = named_roles(table.header), table.formats[0].least
    asked = (*options.expect, *(options.only or ()), *options.categorical)
    # A caller who asks for a column by its name in the header means a table.
    if match_names(asked, table.header or ()):
        return False
    if named is not None and named.rating is not None:
        user = {options.id_column: named.user}
        return options.id_column is None or match_names([options.id_column], table.header or ()) == user
    if options.id_column is not None or width not in (3, 4):
        return False
    if table.header is not None:
        items = set(as_text(table.sample.column(1)).to_pylist())
        asks_for_item = any(name in items or name.isdecimal() for name in asked)
        return (asks_for_item or named_as_ratings) and _looks_like_ratings(table, width, options)
    if options.only is not None and set(options.only) <= {"1", "2", "3", "4"}:
        return False
    return named_as_ratings or (asked != (str(width),) and _looks_like_ratings(table, width, options))


def _by_position(table: Tabular, named: Roles | None) -> Roles:
    if named is not None:
        rest = [j for j in range(table.width) if j not in (named.user, named.item, named.date)]
        return replace(named, rating=rest[0] if rest else None)
    spellings = (
        read_cells(table.sample.column(3), ()).spellings if table.formats[0].least > 3 else np.array([WORD])
    )
    return Roles(0, 1, 2, 3 if (spellings == WORD).mean() < 0.5 else None)


def _looks_like_ratings(table: Tabular, width: int, options: ReadOptions) -> bool:
    """In ratings, ids repeat but pairs do not, values have few levels, and a fourth column holds dates."""
    users, items, ratings, *rest = (table.sample.column(j) for j in range(width))
    size = len(users)
    for column in (users, items):
        if np.isin(read_cells(column, ()).spellings, [WHOLE, WORD]).mean() < 0.9:
            return False
    numbers = np.isin(read_cells(ratings, options.missing).spellings, NUMBERS).mean() >= 0.5
    pairs = pc.binary_join_element_wise(as_text(users), as_text(items), "\n").unique()
    if not numbers or size - len(pairs) > max(1, 0.05 * size):
        return False
    if rest:
        cells = read_cells(rest[0], ())
        stamps = (cells.spellings == WHOLE) & (cells.values >= _EARLIEST_TIMESTAMP)
        return bool((stamps | np.isin(cells.spellings, DATES)).mean() > 0.5)
    n_users, n_items, n_levels = (len(column.unique()) for column in (users, items, ratings))
    if size < 50:
        return max(n_users, n_items) < size
    few_levels = n_levels <= min(_MOST_LEVELS, size // 2)
    return (max(n_users, n_items) < size and few_levels) or min(n_users, n_items) <= size // 20


def read_ratings(table: Tabular, roles: Roles, options: ReadOptions, scratch: Location) -> ParsedRatings:
    formats, pieces = table.formats, table.pieces
    counts = _count_spellings(table.sample, roles.within(formats[0]))
    convention = Convention(options.decimal, options.dates).given_file(counts, table.separator)
    if convention.dates is None and counts[EITHER_ORDER]:
        counts = np.sum(read_pieces("infer-dates", _count_in_piece, pieces, roles, each=formats), 0)
    convention = convention.given(counts)
    each = [(form, scratch / f"piece-{number}") for number, form in enumerate(formats)]
    partitions = read_pieces("read-ratings", _shuffle_piece, pieces, roles, convention, options, each=each)
    find = partial(find_repeats, _find_pair, pieces, formats, roles)
    return ParsedRatings(partitions, find, table.header or (str(formats[0].least),))


def read_ids(rows: Rows, position: int, role: str) -> pa.Array:
    texts = as_text(rows.column(position))
    if (empty := pc.index(texts, "").as_py()) >= 0:
        raise rows.fault(empty, f"the {role} is empty. Fill it in, or remove the line.")
    return texts


def read_values(
    rows: Rows, position: int, role: str, convention: Convention, missing: tuple[str, ...]
) -> np.ndarray:
    """Ratings, or with the role "date", days since 1970. NaN where they are missing."""
    column = rows.column(position)
    cells = read_cells(column, missing if role == "rating" else ())
    counts = cells.counts
    convention = convention.given(counts)
    wrong = [WORD, TIME, *(DATES if role == "rating" else [])]
    remedy = (
        "Correct it, or if it means missing, name it with --missing." if role == "rating" else "Correct it."
    )
    objections = convention.objections() | dict.fromkeys(wrong, f"is not a {role}. {remedy}")
    if counts[list(objections)].any():
        record = int(np.isin(cells.spellings, list(objections)).argmax())
        raise rows.fault(record, f"{shown(column[record])} {objections[cells.spellings[record]]}")
    values = convention.values(cells, missing if role == "rating" else ())
    if role == "date":
        numbers = (cells.spellings > EMPTY) & (cells.spellings < WORD)
        values[numbers] = _days_of_numbers(values[numbers])
    return values


def read_days(rows: Rows, position: int, convention: Convention) -> np.ndarray | None:
    """Days since 1970, with 0 for a missing date. None means that every date is missing."""
    days = read_values(rows, position, "date", convention, ())
    if np.isnan(days).all():
        return None
    return np.floor(np.nan_to_num(days).clip(-(2**23), 2**23)).astype(np.int32)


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


def matching_lines(rows: Rows, users: pa.Array, items: pa.Array, pair: tuple[str, str]) -> Matches:
    found = pc.and_(pc.equal(users, pair[0]), pc.equal(items, pair[1])).to_numpy(zero_copy_only=False)
    return [(rows.span, line) for line in rows.lines[found][:2].tolist()]


def _days_of_numbers(numbers: np.ndarray) -> np.ndarray:
    """Convert Unix times in any unit, 20240131 and spreadsheets' serial numbers, told apart by size."""
    size = np.abs(numbers)
    days = numbers / (86_400 * 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], size))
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


def _count_spellings(rows: Rows, roles: Roles) -> np.ndarray:
    positions = (j for j in (roles.rating, roles.date) if j is not None)
    return np.sum([read_cells(rows.column(j), ()).counts for j in positions], 0)


def _count_in_piece(piece: Piece, form: Format, roles: Roles) -> np.ndarray:
    return _count_spellings(form.read(piece), roles.within(form))


def _shuffle_piece(
    piece: Piece, own: tuple[Format, Location], roles: Roles, convention: Convention, options: ReadOptions
) -> Partition:
    form, location = own
    rows, roles = form.read(piece), roles.within(form)
    assert roles.rating is not None
    users, items = read_ids(rows, roles.user, "user"), read_ids(rows, roles.item, "item")
    values = read_values(rows, roles.rating, "rating", convention, options.missing)
    days = None if roles.date is None else read_days(rows, roles.date, convention)
    return write_partition(entries_of(users, ids.encode(items), values, days, options.drop), location)


def _find_pair(piece: Piece, form: Format, roles: Roles, pair: tuple[str, str]) -> Matches:
    rows, roles = form.read(piece), roles.within(form)
    return matching_lines(rows, as_text(rows.column(roles.user)), as_text(rows.column(roles.item)), pair)
