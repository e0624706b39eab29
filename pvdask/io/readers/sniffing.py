"""Finding a text file's separator, header and first row of data from its first lines."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from pvdask.data.names import loosely
from pvdask.exceptions import InputError
from pvdask.io.readers.cells import spelling_of
from pvdask.io.readers.delimited import Records, split
from pvdask.io.readers.files import File
from pvdask.io.readers.pieces import (
    LONGEST_LINE,
    Span,
    end_of_line,
    skip_lines,
)
from pvdask.io.readers.spellings import EMPTY, NOT_AVAILABLE, WHOLE, WORD
from pvdask.io.store.options import ReadOptions

MOST_COLUMNS = 100_000  # of a table; items that are rated have no limit
NO_SEPARATOR = "\x1f"
_SEPARATORS = ("::", "\t", ";", "|", ",", " ")
_HOLDS_SEPARATOR = re.compile(r"::|[\t;|,]")
# A name, then numbers with decimal commas.
_ONE_COLUMN = re.compile(rb"[^\d,;|\t\r\n][^,;|\t\r\n]*+(?:[\r\n]++-?\d++(?:,\d++)?)++\s*+")
_HEAD_BYTES, _HEAD_LINES = 2**16, 12
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 120, 64
_FEWEST_ANSWERS = 20
# Three or more numbers in one field show that spaces separate them.
_SPACED_NUMBERS = re.compile(r"(?:[-+]?[\d.]+|\?|NA)(?: +(?:[-+]?[\d.]+|\?|NA)){2,}")
_DATABASES = {"sqlite": rb"SQLite format 3\0", "duckdb": rb".{8}DUCK..\0\0"}
_UNREAD_FORMATS = {
    "an HDF5 file": rb"\x89HDF",
    "a NetCDF file": rb"CDF[\x01\x02\x05]",
    "an Access database": rb"\0\x01\0\0Standard (Jet|ACE)",
    "an ORC file": rb"ORC[\0-\x08\x0b-\x0c\x0e-\x1f]|ORC\n.{0,64}\0",
    "an Avro file": rb"Obj\x01",
    "a NumPy array": rb"\x93NUMPY",
    "a Python pickle": rb"\x80[\x02-\x05]",
    "an R data file": rb"RD[AX][23]\n|X\n\0\0\0",
    "a MATLAB file": rb"MATLAB \d",
    "a PDF document": rb"%PDF-",
    "an image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a",
    "a 7z or RAR archive": rb"7z\xbc\xaf|Rar!\x1a",
    "an XML or HTML document": rb"(?i)\s*<(\?xml|!doctype|html)",
}
GAPS = (EMPTY, NOT_AVAILABLE)


class NoRowsError(InputError):
    pass


@dataclass(frozen=True)
class Dialect:
    separator: str
    header: tuple[str, ...] | None
    least: int  # the number of fields that a record must have
    width: int  # any fields after this many must be empty
    data_start: int
    skipped_lines: int
    sample: Records  # the first records of data


def head_of(file: File) -> Span:
    stop = end_of_line(file, min(_HEAD_BYTES, file.size))
    head = Span(file, 0, stop)
    if b"\0" not in (text := file.read(0, stop)):
        for _ in range(_HEAD_LINES - len(text.splitlines())):
            if head.stop < LONGEST_LINE:
                head = Span(file, 0, end_of_line(file, head.stop))
    return head


def sniff(file: File, options: ReadOptions) -> Dialect:
    _refuse_binary(file)
    head = head_of(file)
    names = {loosely(name) for name in options.named_columns if not name.isdecimal()}
    separator = "," if file.is_sheet else options.separator or _find_separator(head, names)
    records = split(head, separator, whole=head.stop == file.size)
    records = records.take(~np.isin(records.lines + 1, options.skip))
    if not len(records):
        raise NoRowsError(f"{file.name} holds no data. Check that it was saved.")
    if records.counts.max() > MOST_COLUMNS and records.filled_counts().max() > MOST_COLUMNS:
        raise InputError(
            f"{file.name} has more than {MOST_COLUMNS:,} columns, which is the limit for a table. "
            "Give its entries as row,column,value lines, with --format ratings."
        )
    header, first = _find_header(records, options, names)
    data = records.take(slice(first, None))
    if len(data) and max(options.skip, default=0) > data.lines[0]:
        raise InputError(
            f"The data of {file.name} starts on line {data.lines[0] + 1}, and --skip is for lines above it. "
            "Correct --skip, or remove the line from the file."
        )
    if header is not None and options.header is None and _holds_questions(data):
        raise InputError(
            f"{head.place(data.lines[0])} is unlike the rows below it. If it holds questions or units, give "
            f"--skip {data.lines[0] + 1}. If it is data, give --header {records.lines[header] + 1}."
        )
    if header is None:
        width = _usual(data.counts)
        least = min(width, int(data.filled_counts()[data.counts <= width].max(initial=1)))
    else:
        width, least = int(records.counts[header]), int(records.filled_counts()[header])
    found = None if header is None else _uncommented(records.row(header), separator)
    above = first if header is None else header
    if header is None and first and records.counts[first - 1] == width - 1 > 1:
        # R writes no name for its row names.
        found, above = ("", *records.row(first - 1)), first - 1
    elif found is not None and len(found) < width:
        width, least = width - 1, least - 1
    start = skip_lines(head, records.lines[first]) if first < len(records) else head.stop
    # In new data for a model, empty rows right below the header keep their places too.
    if options.only is not None and header is not None and len(data) and not options.skip:
        start = skip_lines(head, records.lines[first - 1] + "".join(records.row(first - 1)).count("\n") + 1)
    return Dialect(separator, found, least, min(width, MOST_COLUMNS), start, above, data)


def _refuse_binary(file: File) -> None:
    head = file.read(0, 4096)
    for engine, mark in _DATABASES.items():
        if re.match(mark, head, re.DOTALL):
            raise InputError(
                f"{file.name} is a database. Give it as {engine}:///FILE, with --table NAME or --query SQL."
            )
    kind = next((name for name, mark in _UNREAD_FORMATS.items() if re.match(mark, head, re.DOTALL)), None)
    if kind is None and (b"\0" not in head[:512] or len(re.findall(rb"[\0-\x08]", head)) < 3):
        return
    for encoding, half in ("utf-16-le", head[1::2]), ("utf-16-be", head[::2]):
        if (
            kind is None
            and half.count(0) > len(half) / 4 > head.count(0) - half.count(0)
            and b"\0\0\0" not in head
        ):
            raise InputError(f"{file.name} seems to be in UTF-16. If so, give --encoding {encoding}.")
    raise InputError(
        f"{file.name} is not text but {kind or 'a binary file'}, which pvdask does not read. "
        "Save the table as CSV or Parquet."
    )


def _holds_questions(data: Records) -> bool:
    """Whether the first record is all words that never come again, above columns of a few answers."""
    data = data.take(slice(_SAMPLED_ROWS))
    if len(data) < _FEWEST_ANSWERS or any(
        spelling_of(text) not in (WORD, EMPTY) for text in data.row(0)[:_SAMPLED_COLUMNS]
    ):
        return False
    tallies = [Counter(data.column(j).to_pylist()) for j in range(min(data.counts[0], _SAMPLED_COLUMNS))]
    comes_once = [
        tally[text] == 1
        for text, tally in zip(data.row(0), tallies, strict=False)
        if text and len(tally) <= len(data) / 4
    ]
    return len(comes_once) > 1 and all(comes_once)


def _uncommented(names: list[str], separator: str) -> tuple[str, ...]:
    """NumPy writes its header as a comment."""
    if names[0] == "#" and separator == " " and len(names) > 1:
        return tuple(names[1:])
    return (names[0].removeprefix("# "), *names[1:])


def _usual(counts: np.ndarray) -> int:
    """The commonest count, and of equally common ones the largest."""
    tally = Counter(counts.tolist())
    return max(tally, key=lambda count: (tally[count], count), default=1)


def _find_separator(head: Span, names: set[str]) -> str:
    text = head.text()
    if declared := re.match(rb'"?sep=([ -~\t])"?\s', text):
        return declared[1].decode()
    if _ONE_COLUMN.fullmatch(text) and spelling_of(text.splitlines()[0].decode()) == WORD:
        return NO_SEPARATOR
    present = [separator for separator in _SEPARATORS if separator.encode() in text]
    return max([*present, NO_SEPARATOR], key=lambda mark: _merit(split(head, mark, whole=False), mark, names))


def _merit(records: Records, separator: str, names: set[str]) -> float:
    """A good separator gives rows of one width, fields free of other separators, and the names asked for."""
    records = records.take(slice(_SAMPLED_ROWS))
    rows = [records.row(record)[:_SAMPLED_COLUMNS] for record in range(len(records))]
    # Spaces cut any text into words, and one of those may by chance be a name.
    headers = [row for row in rows if separator != " " or not _HOLDS_SEPARATOR.search("".join(row))]
    named = any(
        loosely(field) in names
        for row in headers[: 1 if separator == NO_SEPARATOR else None]
        for field in row
    )
    if separator == NO_SEPARATOR:
        return 0.3 + named
    wide = records.counts > 1
    if not wide.any():
        return 0.0
    usual = records.counts == _usual(records.counts[wide])
    fields = [field for row, taken in zip(rows, usual, strict=True) if taken for field in row]
    words = [field for field in fields if spelling_of(field) == WORD]
    if separator == " " and len(words) == len(fields):
        return 0.2 + named
    soiled = sum(
        bool(_HOLDS_SEPARATOR.search(word) or '"' in word or _SPACED_NUMBERS.fullmatch(word))
        for word in words
    ) / len(fields)
    regular = (usual.mean() + wide.mean()) / 2
    return regular * (1 - 0.7 * soiled**0.5) * (0.8 if separator == " " else 1) + named


def _find_header(records: Records, options: ReadOptions, names: set[str]) -> tuple[int | None, int]:
    """The header's record, if there is one, and the first record of data."""
    if options.header == 0:
        return None, 0
    if options.header is not None:
        if not len(found := np.flatnonzero(records.lines == options.header - 1)):
            raise InputError(f"{records.span.place(options.header - 1)} holds no header. Correct --header.")
        return int(found[0]), int(found[0]) + 1
    top = _Top(records.take(slice(_SAMPLED_ROWS)), options.missing)
    header = top.by_names(names)
    if header is None:
        header = top.by_content() if top.numeric else top.among_words(options)
    first = top.after_titles()
    # Skipped lines lie above the data, so words right above one are names, however few.
    if header is None and records.lines[first] + 2 in options.skip and not top.values[first].any():
        header = first
    return (None, first) if header is None else (header, header + 1)


class _Top:
    """The first rows, and which columns hold values rather than words in the later half of them."""

    def __init__(self, records: Records, missing: tuple[str, ...]) -> None:
        self.rows = [records.row(record) for record in range(len(records))]
        later = len(records) // 2
        self.width = _usual(records.filled_counts()[later:])
        self.full = records.counts >= min(self.width, _usual(records.counts[later:]))
        sampled = np.unique(np.linspace(0, max(self.width, 1) - 1, _SAMPLED_COLUMNS).astype(int)).tolist()
        self.columns = sorted({*sampled, *range(min(_usual(records.counts[later:]), _SAMPLED_COLUMNS))})
        self.texts = [[row[j] if j < len(row) else "" for j in self.columns] for row in self.rows]
        self.spellings = np.array([[spelling_of(text, missing) for text in row] for row in self.texts])
        self.words, self.gaps = self.spellings == WORD, np.isin(self.spellings, GAPS)
        self.values = ~(self.words | self.gaps)
        self.numeric = np.flatnonzero(
            self.values[later:].sum(0) >= self.words[later:].sum(0).clip(1)
        ).tolist()
        like_data = self.full & (self.values[:, self.numeric].sum(1) > self.words[:, self.numeric].sum(1))
        self.first_data = int(like_data.argmax()) if like_data.any() else len(self.rows) - 1

    def by_names(self, names: set[str]) -> int | None:
        rows = self.rows[: self.first_data + 1]
        hits = [len(names.intersection(map(loosely, row))) * bool(self.full[n]) for n, row in enumerate(rows)]
        if not any(hits):
            return None
        header = max(range(len(rows)), key=lambda n: (hits[n], sum(map(bool, rows[n]))))
        place = next(j for j, field in enumerate(rows[header]) if loosely(field) in names)
        # A name that comes again below is a value, such as an item that is rated.
        again = any(row[place : place + 1] == [rows[header][place]] for row in self.rows[header + 1 :])
        return None if again and header == self.first_data else header

    def by_content(self) -> int | None:
        if self._counts_up(self.first_data):
            return self.first_data
        filled = (~self.gaps).sum(1)
        above = [n for n in range(self.first_data) if self.full[n] and self.words[n, self.numeric].any()]
        # A title that is padded to the table's width fills only a cell or two.
        above = [n for n in above if filled[n] * 2 >= filled.max()]
        # In a single column, the header is the last of the words above the numbers.
        above = above[::-1] if self.width == 1 else above
        return max(above, key=lambda n: (not self.rows[n][0].startswith("#"), filled[n]), default=None)

    def among_words(self, options: ReadOptions) -> int | None:
        filled = (~self.gaps).sum(1) * self.full
        header = int((filled >= 0.8 * filled.max()).argmax())
        numbered = options.named_columns and all(name.isdecimal() for name in options.named_columns)
        below = self.texts[header + 1 :]
        again = any(text and text == row[j] for row in below for j, text in enumerate(self.texts[header]))
        return None if numbered or again or not self.words[header].any() else header

    def after_titles(self) -> int:
        """With no header, only short lines of words at the top are titles."""
        lone = (self.words.sum(1) == 1) & self.words[:, 0] & ~self.values.any(1) & (0 in self.numeric)
        titles = (~self.full | (lone & (self.width > 1))) & (self.words.sum(1) > self.values.sum(1))
        return int(titles.argmin())

    def _counts_up(self, number: int) -> bool:
        """Whether a row of whole numbers names the columns, as years or items' ids do."""
        below = self.spellings[number + 1 :, self.numeric]
        places = np.flatnonzero(self.values[number])
        texts = [self.texts[number][j] for j in places]
        if len(texts) < 2 or not below.size or not all(text.isascii() and text.isdecimal() for text in texts):
            return False
        steps = np.diff([int(text) for text in texts])
        if (steps <= 0).any() or (self.full[:number] & (self.words[:number].sum(1) >= len(texts))).any():
            return False
        named = self.words[number, 0] or not self.texts[number][0]
        cornered = named and places[0] == 1 and self.values[number + 1 :, 0].all()
        consecutive = (steps == np.diff(np.take(self.columns, places))).all()
        unlike = (below == WHOLE).mean() < 0.5 or all(1900 <= int(text) <= 2100 for text in texts)
        return bool((cornered and len(texts) > 2) or (consecutive and unlike and len(texts) > 2))
