"""Whether a file has a line for each rating, and which columns hold its user, item, rating and date."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from pvdask.data.names import loosely, match_names
from pvdask.exceptions import InputError, name_some, warn
from pvdask.io.readers.cells import as_text, read_cells
from pvdask.io.readers.spellings import DATES, NUMBERS, WHOLE, WORD
from pvdask.io.readers.tabular import NO_ID, Format, Tabular
from pvdask.io.store.options import ROLES, ReadOptions

_ROLE_NAMES = {
    "user": re.compile(r"(user|customer|cust|member|reviewer|viewer|visitor)(id|name|idx)?|uid"),
    "item": re.compile(
        r"(item|movie|film|product|book|joke|song|track|artist|anime|game)(id|idx)?|iid|asin|isbn"
    ),
    "rating": re.compile(r"(book|movie|user)?ratings?|stars?|score"),
    "time": re.compile(r"(rating|review)?(date|time|timestamp|datetime)|ts|day|ratedat|createdat"),
}
# These serve only where no column has one of the names above.
_SHOP_NAMES = {
    "user": re.compile(r"(household|client|shopper|buyer|account|customer)(id|no|number)?"),
    "item": re.compile(r"(sku|article|upc|ean|gtin)(id)?|(stock|product|item)(code|no|number)"),
    "time": re.compile(
        r"(order|transaction|purchase|invoice|event)(date|time|timestamp)|(order|purchas)edat"
    ),
}
_TITLE_NAMES = re.compile(r"(item|movie|film|product|article|book|song|track|game)?(title|name)")
_COUNT_NAMES = re.compile(
    r"weight|quantity|qty|frequency|(play|click|view|listen|visit|purchase)?counts?"
    r"|(n|num)?(play|click|view|listen|visit|purchase)s"
)
_EVERY_ITEM = "all"
_MOST_LEVELS = 101
_EARLIEST_TIMESTAMP = 10**8


@dataclass(frozen=True)
class Roles:
    """The columns' positions."""

    user: int
    item: int
    rating: int | None
    date: int | None

    def names(self, header: Sequence[str]) -> dict[str, str]:
        """By role, as the flags would name them."""
        places = zip(ROLES, (self.user, self.item, self.rating, self.date), strict=True)
        return {role: header[j] if j < len(header) else str(j + 1) for role, j in places if j is not None}

    def within(self, form: Format) -> "Roles":
        """The positions in one file of the source, whose columns may be in another order."""
        rating, date = (None if j is None else form.order[j] for j in (self.rating, self.date))
        return Roles(form.order[self.user], form.order[self.item], rating, date)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", loosely(name))


def roles_by_name(header: Sequence[str]) -> dict[str, int]:
    """The first column that has a usual name for each role. Counts serve where there are no ratings."""
    plain, found = list(map(_plain, header)), dict[str, int]()
    for role, pattern in [*_ROLE_NAMES.items(), ("rating", _COUNT_NAMES), *_SHOP_NAMES.items()]:
        if places := [j for j, name in enumerate(plain) if pattern.fullmatch(name)]:
            found.setdefault(role, places[0])
    return found


def column_of(role: str, header: Sequence[str], name: str | None) -> int | None:
    """The position of the column of this name, or else of one with a usual name for the role."""
    return next(iter(match_names([name] if name else [], header).values()), roles_by_name(header).get(role))


def title_among(names: Sequence[str]) -> str | None:
    """Of items' attributes, the one to show."""
    found = [name for name in names if _TITLE_NAMES.fullmatch(_plain(name))]
    return next(iter(found + [name for name in names if _plain(name) == "description"]), None)


def names_counts(name: str) -> bool:
    return bool(_COUNT_NAMES.fullmatch(_plain(name)))


def named_roles(header: tuple[str, ...] | None) -> Roles | None:
    found = roles_by_name(header or ())
    return Roles(*map(found.get, ROLES)) if "user" in found and "item" in found else None  # type: ignore[arg-type]


def find_roles(table: Tabular, options: ReadOptions, named_as_ratings: bool) -> Roles | None:
    """None means that the file is a table."""
    # The usual names in a model's training data say nothing of whether this file is a table.
    usual = {role for role in roles_by_name(list(options.roles.values())) if role in options.inherited}
    said = options.roles.keys() - {"time"} - usual or options.feedback != "auto"
    if options.format == "table" or not (
        options.format != "auto" or said or _is_ratings(table, options, named_as_ratings)
    ):
        return None
    width, header = table.least, table.header or ()
    if width < (3 if options.feedback == "explicit" else 2):
        raise InputError(
            f"{table.name} has too few columns for a user, an item and a rating. "
            "Check --separator, or give --format table."
        )
    given, dropped = _given_roles(table, options), set(match_names(options.drop, header).values())
    named = {role: j for role, j in roles_by_name(header).items() if j not in {*given.values(), *dropped}}
    found = named | given
    by_position = not {"user", "item"} <= found.keys()
    free = [j for j in range(min(width, 4) if by_position else table.width) if j not in found.values()]
    for role in ("user", "item"):
        if role not in found:
            if not free:
                raise InputError(f"{table.name} has no column of {role}s. Name one with --{role}.")
            found[role] = free.pop(0)
    free = [j for j in free if j not in dropped]
    dated = [j for j in free[: 2 if header and by_position else 1] if _holds_dates(table, j)]
    if "time" not in found and dated:
        found["time"] = dated[0]
        free.remove(dated[0])
    # A header says what a column holds, and a price is no rating. Only without one does the order say it.
    if not header:
        if "rating" not in found and free and (by_position or options.feedback != "implicit"):
            found["rating"] = free.pop(0)
        if "time" not in found and free and by_position and not _holds(table, free[0], [WORD]):
            found["time"] = free[0]
    if "rating" not in found and options.feedback == "explicit":
        raise InputError(f"{table.name} has no column of ratings. Name one with --rating.")
    numeric = (header[j] for j in free if j < len(header) and _holds(table, j, NUMBERS))
    if "rating" not in found and options.feedback == "auto" and (spare := list(numeric)):
        if "rating" in options.inherited:
            raise InputError(
                f"The model learnt from ratings, and no column of {table.name} is named as one. If "
                f"{name_some(spare)} holds them, name it with --rating. If not, give --feedback implicit."
            )
        warn_of_unused(spare, "--rating", "--feedback implicit")
    return Roles(*map(found.get, ROLES))  # type: ignore[arg-type]


def warn_of_unused(names: Sequence[object], naming: str, confirming: str) -> None:
    warn(
        f"No column is named as a rating or a count, so each line is one event, and {name_some(names)} is "
        f"not used as one. If that holds ratings or counts, name it with {naming}. If not, give {confirming}."
    )


def guest_ids(users: Iterable[str]) -> list[str]:
    """The spellings that mean no user beside these. Among words, NA may be someone's initials."""
    are_numerals = all(user in NO_ID or user.removesuffix(".0").isdecimal() for user in users)
    return [text for text in NO_ID if text != "NA" or are_numerals]


def warn_of_guests(count: int, source: str) -> None:
    if count:
        warn(f"{count:,} line{'s' * (count > 1)} of {source} had no user, and will not be used.")


def pair_roles(table: Tabular, options: ReadOptions) -> Roles:
    """In a file of pairs to predict, where only the user and the item are needed."""
    found = roles_by_name(table.header or ()) | _given_roles(table, options)
    if not {"user", "item"} <= found.keys():
        dated = [j for j in range(2, min(table.width, 4)) if _holds_dates(table, j)]
        third = 2 if table.width > 2 and 2 not in dated else None
        return Roles(0, 1, found.get("rating") if table.header else third, dated[0] if dated else None)
    return Roles(*map(found.get, ROLES))  # type: ignore[arg-type]


def describe_roles(columns: Mapping[str, str], is_counted: bool) -> str:
    """`columns` are the names by role, or positions from 1."""
    nouns = {role: role for role in ROLES} | ({"rating": "count"} if is_counted else {})
    taken = [
        f"{f'column {name}' if name.isdecimal() else repr(name)} as the {nouns[role]}"
        for role in ROLES
        if (name := columns.get(role)) is not None
    ]
    return ", ".join(taken) + ", with no rating or count" * ("rating" not in columns)


def is_implicit(table: Tabular, roles: Roles, options: ReadOptions) -> bool:
    if options.feedback != "auto":
        return options.feedback == "implicit"
    return roles.rating is None or bool(table.header and names_counts(table.header[roles.rating]))


def _given_roles(table: Tabular, options: ReadOptions) -> dict[str, int]:
    header, found = table.header or (), {}
    for role, name in options.roles.items():
        is_inherited, is_position = role in options.inherited, name.isdecimal()
        if match := match_names([name], header):
            found[role] = match[name]
        elif is_position and 0 < int(name) <= table.width and not (is_inherited and named_roles(header)):
            found[role] = int(name) - 1
        # Without a header, a usual name such as "date" means the column in its usual position.
        elif not is_inherited and (header or not _ROLE_NAMES[role].fullmatch(_plain(name))):
            known = f"one of {name_some(header)}, or " if header else ""
            raise InputError(
                f"{table.name} has no column {name!r}. Give --{role} {known}a number from 1 to {table.width}."
            )
    if len(set(found.values())) < len(found):
        flags = " and ".join(f"--{role}" for role, j in found.items() if list(found.values()).count(j) > 1)
        raise InputError(f"{flags} name the same column. Give each its own.")
    return found


def _holds_dates(table: Tabular, position: int) -> bool:
    cells = read_cells(table.sample.column(position), ())
    stamps = (cells.spellings == WHOLE) & (cells.values >= _EARLIEST_TIMESTAMP)
    return bool((stamps | np.isin(cells.spellings, DATES)).mean() > 0.5)


def _holds(table: Tabular, position: int, spellings: Sequence[int]) -> bool:
    return bool(np.isin(read_cells(table.sample.column(position), ()).spellings, spellings).mean() >= 0.5)


def _holds_ids(table: Tabular, position: int) -> bool:
    return bool(np.isin(read_cells(table.sample.column(position), ()).spellings, [WHOLE, WORD]).mean() >= 0.9)


def _is_ratings(table: Tabular, options: ReadOptions, named_as_ratings: bool) -> bool:
    named, width = named_roles(table.header), table.least
    asked = (*options.expect, *(options.only or ()), *options.categorical)
    # A caller who asks for a column by its name in the header means a table.
    if match_names(asked, table.header or ()):
        return False
    wants_items = _EVERY_ITEM in options.expect
    # Plenty of tables have a customer, a product and a quantity among their columns.
    is_rated = named and named.rating is not None and not names_counts((table.header or ())[named.rating])
    if named is not None and (is_rated or wants_items or len(roles_by_name(table.header or ())) == width):
        user = {options.id_column: named.user}
        return options.id_column is None or match_names([options.id_column], table.header or ()) == user
    if wants_items and options.id_column is None and (width == 2 or (width == 3 and _holds_dates(table, 2))):
        return _holds_ids(table, 0) and _holds_ids(table, 1)
    if options.id_column is not None or width not in (3, 4):
        return False
    if table.header is not None:
        items = set(as_text(table.sample.column(1)).to_pylist())
        asks_for_item = any(name in items or name.isdecimal() for name in asked)
        return (asks_for_item or named_as_ratings) and _looks_like_ratings(table, width, options)
    if options.only is not None and set(options.only) <= {"1", "2", "3", "4"}:
        return False
    return named_as_ratings or (asked != (str(width),) and _looks_like_ratings(table, width, options))


def _looks_like_ratings(table: Tabular, width: int, options: ReadOptions) -> bool:
    """In ratings, ids repeat but pairs do not, values have few levels, and a fourth column holds dates."""
    users, items, ratings, *rest = (table.sample.column(j) for j in range(width))
    size = len(users)
    if not (_holds_ids(table, 0) and _holds_ids(table, 1)):
        return False
    numbers = np.isin(read_cells(ratings, options.missing).spellings, NUMBERS).mean() >= 0.5
    pairs = pc.binary_join_element_wise(as_text(users), as_text(items), "\n").unique()
    if not numbers or size - len(pairs) > max(1, 0.05 * size):
        return False
    if rest:
        return _holds_dates(table, 3)
    n_users, n_items, n_levels = (len(column.unique()) for column in (users, items, ratings))
    if size < 50:
        return max(n_users, n_items) < size
    few_levels = n_levels <= min(_MOST_LEVELS, size // 2)
    return (max(n_users, n_items) < size and few_levels) or min(n_users, n_items) <= size // 20
