"""The files that describe ratings: titles of the Prize and of MovieLens, and MovieLens's users."""

import csv
import io

import pyarrow as pa
import pyarrow.compute as pc

from pvdask._loops.numerals import EMPTY
from pvdask.exceptions import InputError
from pvdask.io.readers.cells import NOT_AVAILABLE, spelling_of
from pvdask.io.readers.delimited import split
from pvdask.io.readers.files import File
from pvdask.io.readers.pieces import LineError, Span

_USER_FIELDS = {
    "u.user": ("|", ("age", "gender", "occupation")),
    "users.dat": ("::", ("gender", "age", "occupation")),
}


def read_titles(file: File) -> dict[str, str]:
    """Titles only decorate, so a line that gives none is passed over."""
    text = Span(file, 0, file.size).text().decode()
    lines = text.replace("\r", "\n").split("\n")
    if file.short_name.startswith("movie_titles"):
        # id,year,title: the Prize leaves the commas in a title unquoted.
        separator = ";" if text.count(";") >= len(text.splitlines()) else ","
        rows = [line.split(separator, 2)[::2] for line in lines]
        rows = [[row[0], _unquoted(row[1].rstrip(separator))] for row in rows if len(row) > 1]
    elif file.short_name == "movies.csv":
        separator = max(",;\t", key=lines[0].count)
        rows = list(csv.reader(io.StringIO(text.replace("\0", ""), newline=""), delimiter=separator))
    else:
        rows = [line.split("|" if file.short_name == "u.item" else "::") for line in lines]
    return {row[0].strip(' "'): row[1].strip() for row in rows if len(row) > 1}


def read_users(file: File) -> pa.Table:
    """Each user's id, age, gender and occupation as text, with empty for missing."""
    separator, names = _USER_FIELDS[file.short_name]
    try:
        records = split(Span(file, 0, file.size), separator).fitted(4, 5)
    except LineError as error:
        raise error.explained() from None
    users = records.column(0)
    if len(users.unique()) < len(users):
        counts = users.value_counts()
        user = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0]
        raise InputError(f"{file.name} lists user {user} more than once. Keep one of the lines.")
    columns = {name: _without_gaps(records.column(place)) for place, name in enumerate(names, 1)}
    return pa.table({"user": users, **dict(sorted(columns.items()))})


def _without_gaps(column: pa.Array) -> pa.Array:
    gaps = [text for text in column.unique().to_pylist() if spelling_of(text) in (EMPTY, NOT_AVAILABLE)]
    return pc.if_else(pc.is_in(column, pa.array(gaps, pa.string())), "", column)


def _unquoted(title: str) -> str:
    title = title.strip()
    quoted = len(title) > 1 and title[0] == title[-1] == '"'
    return title[1:-1].replace('""', '"') if quoted else title
