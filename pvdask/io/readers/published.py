"""The files that describe films and users beside the ratings of MovieLens and the Netflix Prize."""

import csv
import io
import re
from itertools import compress

import pyarrow as pa
import pyarrow.compute as pc

from pvdask.exceptions import InputError
from pvdask.io.readers.cells import spelling_of
from pvdask.io.readers.delimited import split
from pvdask.io.readers.files import File
from pvdask.io.readers.pieces import LineError, Span
from pvdask.io.readers.spellings import EMPTY, NOT_AVAILABLE
from pvdask.io.store import ids
from pvdask.io.store.store import ID

PRIZE_TITLES = ("movie_titles.csv", "movie_titles.txt")
# These were published in Latin-1. MovieLens 10M and copies that were saved again have them in UTF-8.
_LATIN_TITLES = (*PRIZE_TITLES, "u.item", "movies.dat")
TITLES = (*_LATIN_TITLES, "movies.csv")
_USER_FIELDS = {
    "u.user": ("|", ("age", "gender", "occupation")),
    "users.dat": ("::", ("gender", "age", "occupation")),
}
USERS = tuple(_USER_FIELDS)
# The flags that end each line of u.item.
_GENRES = (
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy Film-Noir Horror "
    "Musical Mystery Romance Sci-Fi Thriller War Western"
)
_YEAR = re.compile(r"\((\d{4})\)[^()]*$")


def read_films(file: File) -> tuple[dict[str, str], pa.Table | None]:
    """The titles and, of MovieLens, the films' attributes. A line without a title is skipped."""
    try:
        text = Span(file, 0, file.size).text().decode()
    except LineError:
        if file.short_name not in _LATIN_TITLES:
            raise
        text = file.read(0, file.size).decode("latin-1")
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
    films = {row[0].strip(' "'): [field.strip() for field in row[1:]] for row in rows if len(row) > 1}
    titles = {film: fields[0] for film, fields in films.items()}
    # A header's first field is no number.
    films = {film: fields for film, fields in films.items() if film.isdecimal()}
    if file.short_name in PRIZE_TITLES or not films:
        return titles, None
    columns = {
        ID: list(films),
        "title": [titles[film] for film in films],
        "year": [(found := _YEAR.search(titles[film])) and found[1] for film in films],
        "genres": [_genres(fields[1:], file.short_name) for fields in films.values()],
    }
    return titles, pa.table({name: pa.array(texts, pa.string()) for name, texts in columns.items()})


def _genres(fields: list[str], name: str) -> str | None:
    if name == "u.item":
        return "|".join(compress(_GENRES.split(), (flag == "1" for flag in fields[3:])))
    return fields[0] if fields else None


def read_users(file: File) -> pa.Table:
    """Each user's id, age, gender and occupation as text, with empty for missing."""
    separator, names = _USER_FIELDS[file.short_name]
    records = split(Span(file, 0, file.size), separator).fitted(4, 5)
    users = records.column(0)
    if repeated := ids.repeated(users):
        raise InputError(f"{file.name} lists user {repeated[0]} more than once. Keep one of the lines.")
    columns = {name: _without_gaps(records.column(place)) for place, name in enumerate(names, 1)}
    return pa.table({ID: users, **dict(sorted(columns.items()))})


def _without_gaps(column: pa.Array) -> pa.Array:
    gaps = [text for text in column.unique().to_pylist() if spelling_of(text) in (EMPTY, NOT_AVAILABLE)]
    return pc.if_else(pc.is_in(column, pa.array(gaps, pa.string())), "", column)


def _unquoted(title: str) -> str:
    title = title.strip()
    quoted = len(title) > 1 and title[0] == title[-1] == '"'
    return title[1:-1].replace('""', '"') if quoted else title
