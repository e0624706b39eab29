"""Parsing a column's cells as missing values, numbers, dates, times or words.

1,234 and 01/02/2024 have two readings. Both are kept until the rest of the column shows which holds.
"""

import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pvdask._loops.chunks import add_by_bit
from pvdask.data.names import LONGEST
from pvdask.io.readers.dates import LAST_YEAR, Cell, read_moment
from pvdask.io.readers.spellings import (
    COMMA,
    COMMA_OR_THOUSANDS,
    DATE,
    DATE_OR_TIME,
    DATES,
    DAY_FIRST,
    EITHER_ORDER,
    EMPTY,
    MONTH_FIRST,
    N_SPELLINGS,
    NOT_AVAILABLE,
    NUMBERS,
    POINT,
    POINT_OR_THOUSANDS,
    TIME,
    WHOLE,
    WORD,
    ZONED,
)
from pvdask.io.readers.zones import in_utc
from pvdask.io.store.ids import text_buffers

_ALWAYS_MISSING = {"", "?", "nan", "-nan", "null", "#n/a", "n/a", "<na>", "nat", "\\n"}
_CURRENCY = re.compile(r"^([+-]?)\s*[$€£¥₹]\s*|\s*[$€£¥₹]$")
# Ledgers put the sign last. Without decimals, it could be a grade such as 2- or a price such as 12,-.
_SIGN_LAST = re.compile(r"^(.*[.,]\d+) ?([+-])$")
_SPACED = re.compile(r"[+-]?[1-9]\d{0,2}([ '’\u00a0\u202f\u2009]\d{3})+([.,]\d*)?", re.ASCII)
_GROUPED = {
    POINT: (re.compile(r"[+-]?[1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d*)?", re.ASCII), ","),
    COMMA: (re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?", re.ASCII), "."),
}
_PLAIN = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)
_LONGEST_VALUE = 64
_DAYS_A_CENTURY = 36_525


@dataclass(frozen=True)
class Cells:
    spellings: np.ndarray
    values: np.ndarray  # with a lone mark as decimal, the day first, and 10.03.04 as a date
    others: np.ndarray | None = None  # the other reading of dates that have two
    offsets: np.ndarray | None = None  # in minutes from UTC, or NaN for a date that gives none
    short_years: np.ndarray | None = None  # the years that had two digits, and otherwise 0

    @property
    def counts(self) -> np.ndarray:
        """How many cells have each spelling."""
        return np.bincount(self.spellings, minlength=N_SPELLINGS)


def read_cells(column: pa.Array, missing: tuple[str, ...]) -> Cells:
    cells = _read_text(column, missing) if column.type == pa.string() else _read_typed(column)
    plain = ((cells.spellings >= WHOLE) & (cells.spellings <= COMMA)) | np.isinf(cells.values)
    for number in missing_numbers(missing):
        cells.spellings[
            plain & (cells.values == (np.float32(number) if column.type == pa.float32() else number))
        ] = EMPTY
    for _, days, *_ in filter(None, map(read_moment, missing)):
        cells.spellings[(cells.spellings == DATE) & (cells.values == days)] = EMPTY
    return cells


@lru_cache
def missing_numbers(missing: tuple[str, ...]) -> tuple[float, ...]:
    found = filter(None, (_read_number(token.strip()) for token in missing))
    infinite = (float(token) for token in missing if _INFINITY.fullmatch(token.strip()))
    return (*(value for _, value in found), *infinite)


def read_numbers(column: pa.Array, missing: tuple[str, ...]) -> np.ndarray:
    """A Parquet column of numbers, with NaN where one is missing. Float32 stays float32."""
    if column.type != pa.float32():
        column = column.cast(pa.float64(), safe=False)
    validity, content = column.buffers()
    values = np.frombuffer(content, f"f{column.type.byte_width}", column.offset + len(column))[
        column.offset :
    ]
    # Adding 0.0 turns -0.0 into 0.0.
    if column.null_count:
        addends = np.array([np.nan, 0.0], values.dtype)
        values = add_by_bit(values, np.frombuffer(validity, np.uint8), column.offset, addends)
    else:
        values = values + 0.0
    for number in missing_numbers(missing):
        values[values == values.dtype.type(number)] = np.nan
    return values


def plain_column(column: pa.Array) -> pa.Array:
    """Numbers, dates and times keep their type. Anything else becomes text, which is empty for null."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_temporal
    if any(test(kind) for test in tests):
        return column.cast(kind)
    if kind in (pa.uuid(), pa.binary(16)):
        raw = column.cast(pa.binary(16)).to_pylist()
        return pa.array([str(uuid.UUID(bytes=value)) if value else "" for value in raw], pa.string())
    return pc.utf8_trim_whitespace(as_text(column))


def as_text(column: pa.Array) -> pa.Array:
    """Convert a column to text. Booleans are spelled as pandas spells them."""
    if column.type == pa.bool_():
        column = pc.if_else(column, "True", "False")
    elif pa.types.is_floating(column.type):
        values = column.to_numpy(zero_copy_only=False)
        known = values[~np.isnan(values)].astype(float)
        # Whole numbers become floats in any column that pandas saw a gap in.
        is_whole = ((known == np.rint(known)) & (abs(known) < 2**53)).all()
        column = pa.array(values, from_pandas=True).cast(pa.int64() if is_whole else column.type)
    return column.cast(pa.string()).fill_null("")


def shortened(column: pa.Array) -> pa.Array:
    is_long = column.type == pa.string() and (pc.max(pc.binary_length(column)).as_py() or 0) > LONGEST
    return pc.utf8_slice_codeunits(column, 0, LONGEST) if is_long else column


def read_texts(column: pa.Array, missing: tuple[str, ...]) -> pa.Array:
    """As text, which is empty where it is missing."""
    texts, tokens = shortened(as_text(column)), pa.array([*_ALWAYS_MISSING, "na", *map(str.strip, missing)])
    return pc.if_else(pc.is_in(pc.utf8_lower(texts), pc.utf8_lower(tokens)), "", texts)


def as_ids(column: pa.Array, like: str) -> pa.Array:
    """The ids as text, with whole numbers spelled like `like`: pandas writes 1 as 1.0 beside a gap."""
    texts = as_text(column)
    if re.fullmatch(r"-?\d+\.0", like):
        return pc.replace_substring_regex(texts, r"^(-?\d+)$", r"\1.0")
    return (
        pc.replace_substring_regex(texts, r"^(-?\d+)\.0$", r"\1") if like.lstrip("-").isdecimal() else texts
    )


def plain_ids(column: pa.Array, is_floats: bool) -> pa.Array:
    """The ids as text, without the ".0" of a column that `are_floats`."""
    return as_ids(column, "1" if is_floats else "")


def are_floats(ids: pa.Array) -> bool:
    """Whether every id is spelt as pandas spells a whole number in a column of floats."""
    pattern = r"^-?\d+\.0$"
    return bool(
        len(ids)
        and re.match(pattern, ids[0].as_py())
        and pc.all(pc.match_substring_regex(ids, pattern)).as_py()
    )


def spelling_of(text: str, missing: tuple[str, ...] = ()) -> int:
    return _read_word(text, missing)[0]


def read_plain_numbers(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's value, with its mark taken as decimal, and its spelling. Any other text is a WORD."""
    # With all digits alike, a column of numbers has few distinct shapes, and only those are matched.
    shapes = _translated(column, b"012345678", b"9" * 9).dictionary_encode()
    by_shape = np.array([_plain_spelling(shape) for shape in shapes.dictionary.to_pylist()], np.uint8)
    spellings = by_shape[shapes.indices.to_numpy()]
    if len(either := np.flatnonzero((spellings > COMMA) & (spellings < WORD))):
        # The shape hides a leading zero, which shows that the mark in 0.125 is a decimal mark.
        has_zero = np.array(pc.starts_with(pc.ascii_ltrim(column.take(either), "+-"), "0"))
        spellings[either[has_zero]] -= POINT_OR_THOUSANDS - POINT
    is_number = (spellings != EMPTY) & (spellings != WORD)
    values = np.array(_translated(column, b",", b".", is_number).cast(pa.float64()))
    spellings[np.isinf(values)] = WORD
    return values, spellings


def _plain_spelling(text: str) -> int:
    if not _PLAIN.fullmatch(text):
        return WORD if text else EMPTY
    spelling = POINT if "." in text else COMMA if "," in text else WHOLE
    return spelling + POINT_OR_THOUSANDS - POINT if _EITHER.fullmatch(text) else spelling


def _translated(column: pa.Array, old: bytes, new: bytes, valid: np.ndarray | None = None) -> pa.Array:
    """The texts with each byte of `old` replaced by that of `new`, and null where they are not `valid`."""
    content, offsets = text_buffers(column)
    letters = content[offsets[0] : offsets[-1]].tobytes().translate(bytes.maketrans(old, new))
    bitmap = None if valid is None else pa.array(valid).buffers()[1]
    buffers = pa.py_buffer(offsets - offsets[0]), pa.py_buffer(letters), bitmap
    return pa.StringArray.from_buffers(len(column), *buffers)


def _read_text(column: pa.Array, missing: tuple[str, ...]) -> Cells:
    values, spellings = read_plain_numbers(column)
    if not len(words := np.flatnonzero(spellings == WORD)):
        return Cells(spellings, values)
    encoded = column.take(words).dictionary_encode()
    readings = _read_words(encoded.dictionary, missing)[encoded.indices.to_numpy()]
    spellings[words], values[words] = readings.T[:2]
    of_dates = np.full((3, len(values)), np.nan)
    of_dates[:, words] = readings.T[2:]
    return Cells(spellings, values, *of_dates)


def _read_words(words: pa.Array, missing: tuple[str, ...]) -> np.ndarray:
    if not missing and pc.all(pc.match_substring_regex(words, r"^\d{4}-\d\d-\d\d")).as_py():
        try:
            days = _read_typed(words.cast(pa.timestamp("us"))).values
            return np.column_stack(np.broadcast_arrays(DATE, days, days, np.nan, 0))
        except pa.ArrowInvalid:
            pass  # A zone, a gap or an impossible date: those are read one by one.
    # Most text is too long to mean missing, and has no digit.
    is_short = pc.less_equal(pc.utf8_length(words), max(map(len, [*_ALWAYS_MISSING, *missing])))
    chosen = np.flatnonzero(pc.or_(is_short, pc.match_substring_regex(words, r"\d")))
    found = np.tile(Cell(WORD), (len(words), 1))
    found[chosen] = np.reshape(
        [_read_word(word, missing) for word in words.take(chosen).to_pylist()], (-1, len(Cell._fields))
    )
    return found


def _read_word(text: str, missing: tuple[str, ...]) -> Cell:
    folded = text.casefold()
    if folded in _ALWAYS_MISSING or any(folded == token.strip().casefold() for token in missing):
        return Cell(EMPTY)
    if folded == "na":
        return Cell(NOT_AVAILABLE)
    if len(text) > _LONGEST_VALUE:
        return Cell(WORD)
    return Cell(*number) if (number := _read_number(text)) else read_moment(text) or Cell(WORD)


def _read_number(text: str) -> tuple[int, float] | None:
    """Parse a number as a spreadsheet shows it: with thousands marks, a currency, a percent or brackets."""
    text = text.replace("\u2212", "-")
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    power = "e-2" if text.endswith("%") else ""
    text = _SIGN_LAST.sub(r"\2\1", _CURRENCY.sub(r"\1", text.removesuffix("%").rstrip()))
    if _SPACED.fullmatch(text):
        text = re.sub(r"[^\d.,+-]", "", text)
    if (spelling := _plain_spelling(text + power)) in (EMPTY, WORD):
        spelling = next((mark for mark, (pattern, _) in _GROUPED.items() if pattern.fullmatch(text)), WORD)
        if spelling == WORD:
            return None
        text = text.replace(_GROUPED[spelling][1], "")
    value = float(text.replace(",", ".") + power)
    return (spelling, value) if np.isfinite(value) else None


def _read_typed(column: pa.Array) -> Cells:
    """A typed column of numbers, dates or times."""
    spelling, unit = WHOLE, 1.0
    offsets = np.zeros(len(column)) if getattr(column.type, "tz", None) else None
    if pa.types.is_decimal(column.type):  # Going through text gives the float nearest to a decimal.
        column = column.cast(pa.string())
    elif pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        spelling, unit = DATE, 86_400e6
    elif pa.types.is_temporal(column.type):
        kind = pa.time64("us") if pa.types.is_time(column.type) else pa.duration("us")
        column = column.cast(kind, safe=False).cast(pa.int64())
        spelling, unit = TIME, 3_600e6
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / unit
    spellings = np.full(len(values), spelling, np.uint8)
    spellings[np.isnan(values)], spellings[np.isinf(values)] = EMPTY, WORD
    return Cells(spellings, values, offsets=offsets)


@dataclass(frozen=True)
class Convention:
    """How a column's values are spelt. None means that nothing has shown it yet.

    Stores and models save the fields that are set, as `Columns.conventions`.
    """

    decimal: str | None = None
    dates: str | None = None
    # Whether 10.03.04 is a time.
    times: bool | None = None
    # That of dates which name none. It is empty if the column's dates have no zone.
    zone: str | None = None
    # The latest year that two digits stand for.
    last_year: int | None = None

    @property
    def saved(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def given(self, counts: np.ndarray) -> "Convention":
        """Settle what is still open by these counts of each spelling."""
        decimal = self.decimal or _commoner({".": counts[POINT], ",": counts[COMMA]})
        dates = self.dates or _commoner({"day-first": counts[DAY_FIRST], "month-first": counts[MONTH_FIRST]})
        return replace(self, decimal=decimal, dates=dates)

    def given_file(self, counts: np.ndarray, separator: str | None) -> "Convention":
        """Settle what is open by the whole file's counts or, failing that, by the separator."""
        settled = self.given(counts)
        only_points = separator != ";" and not counts[COMMA_OR_THOUSANDS]
        if settled.decimal is None and (separator == "," or only_points):
            return replace(settled, decimal=".")
        return settled

    def objections(self) -> dict[int, str]:
        """The spellings that cannot be read under this convention, and why."""
        found: dict[int, str] = {}
        if self.decimal is None:
            either = "could have a decimal mark or a thousands mark. Give --decimal . or --decimal ,"
            found |= {POINT_OR_THOUSANDS: either, COMMA_OR_THOUSANDS: either}
        else:
            found[COMMA if self.decimal == "." else POINT] = (
                f"does not fit the decimal mark {self.decimal!r}. Correct it, or give --decimal."
            )
        if self.dates is None:
            found[EITHER_ORDER] = (
                "could have the day or the month first. Give --dates day-first or month-first."
            )
        else:
            found[MONTH_FIRST if self.dates == "day-first" else DAY_FIRST] = (
                f"is not {self.dates}. Correct it, or give --dates."
            )
        if self.zone == "":
            found[ZONED] = "has a time zone, which the column's earlier dates had not. Leave the zone out."
        return found

    def values(self, cells: Cells, missing: tuple[str, ...]) -> np.ndarray:
        """The cells' values under this convention, with NaN where a cell is missing."""
        values, spellings = cells.values.copy(), cells.spellings
        grouped = spellings == (COMMA_OR_THOUSANDS if self.decimal == "." else POINT_OR_THOUSANDS)
        values[grouped] = np.rint(values[grouped] * 1000)
        if cells.others is not None:
            other = (spellings == EITHER_ORDER) & (self.dates == "month-first")
            other |= (spellings == DATE_OR_TIME) & bool(self.times)
            values[other] = cells.others[other]
        is_date = (
            np.isin(spellings, DATES[: -1 if self.times else None]) if self.last_year or self.zone else None
        )
        if is_date is not None and cells.short_years is not None:
            values[is_date & (cells.short_years > (self.last_year or LAST_YEAR))] -= _DAYS_A_CENTURY
        if is_date is not None and self.zone:
            is_local = is_date if cells.offsets is None else is_date & np.isnan(cells.offsets)
            values[is_local] = in_utc(values[is_local], self.zone)
        for number in missing_numbers(missing):
            values[(values == number) & (spellings <= NUMBERS[-1])] = np.nan
        values[(spellings == EMPTY) | (spellings == NOT_AVAILABLE)] = np.nan
        return values + 0.0  # -0.0 becomes 0.0


@dataclass(frozen=True)
class Categories:
    """A column's labels in the order of their codes, and the codes of other spellings of them."""

    labels: Sequence[str]
    respelt: dict[str, int]
    # What new rows are to know of the column.
    saved: dict[str, Any] = field(default_factory=dict)

    def codes(self, column: pa.Array) -> np.ndarray:
        found = pc.index_in(shortened(as_text(column)), pa.array([*self.labels, *self.respelt], pa.string()))
        codes = np.array([*range(len(self.labels)), *self.respelt.values(), np.nan], np.float32)
        return codes[found.fill_null(-1).to_numpy()]


def _commoner(counts: dict[str, Any]) -> str | None:
    best = max(counts, key=lambda name: counts[name])
    return best if counts[best] else None
