"""Reading the Netflix Prize's lines exactly as its files spell them. Any other spelling is declined."""

import numpy as np

from pvdask.kernels.jit import jit

# "1,1,2000-01-01" and a line end. Outputs need room for len(text) // SHORTEST_LINE + 1 ratings.
SHORTEST_LINE = 15

_LF, _CR, _COMMA, _DASH, _ZERO, _COLON = b"\n\r,-0:"
_LONGEST_ID = 15
_FIRST_YEAR, _YEARS = 1970, 128


def _calendar() -> np.ndarray:
    """Days since 1970 by year, month and day, with -1 where there is no such date."""
    dates = np.arange(f"{_FIRST_YEAR}", f"{_FIRST_YEAR + _YEARS}", dtype="datetime64[D]")
    months = dates.astype("datetime64[M]")
    days = np.full((_YEARS, 16, 32), -1, np.int32)
    year, month = np.divmod(months.astype(int), 12)
    days[year, month + 1, (dates - months).astype(int) + 1] = dates.astype(int)
    return days


CALENDAR = _calendar()


@jit
def parse_ratings(
    text: np.ndarray,
    calendar: np.ndarray,
    users: np.ndarray,
    values: np.ndarray,
    days: np.ndarray,
) -> tuple[int, np.ndarray]:
    """Fill the outputs from `film:` and `customer,rating,date` lines.

    Returns the number of ratings, or -1 on declining, and a (film, first rating) pair for each `film:` line.
    """
    one, size = np.uint64(1), np.uint64(len(text))
    films = np.empty((16, 2), np.int64)
    at, count, n_films = np.uint64(0), np.uint64(0), 0
    while at < size:
        if text[at] == _LF or text[at] == _CR:
            at += one
            continue
        start, number = at, np.uint64(0)
        while at < size and _digit(text, at) <= 9:
            number = number * np.uint64(10) + _digit(text, at)
            at += one
        length = at - start
        if at == size or length == 0 or length > _LONGEST_ID or (text[start] == _ZERO and length > 1):
            return -1, films[:0]
        if text[at] == _COLON:
            if n_films == len(films):
                films = np.concatenate((films, films))
            films[n_films, 0], films[n_films, 1] = number, count
            n_films += 1
            at += one
        else:
            if at + np.uint64(13) > size:
                return -1, films[:0]
            stars, day = _stars_and_day(text, at, calendar)
            if day < 0:
                return -1, films[:0]
            users[count], values[count], days[count] = number, stars, day
            count += one
            at += np.uint64(13)
        if at < size and text[at] != _LF and text[at] != _CR:
            return -1, films[:0]
        at += one
    return np.int64(count), films[:n_films]


@jit
def _stars_and_day(text: np.ndarray, at: int, calendar: np.ndarray) -> tuple[int, int]:
    """Of the 13 bytes ",4,2005-09-06". The day is -1 if they are anything else."""
    u = np.uint64
    marks = (text[at] == _COMMA) & (text[at + u(2)] == _COMMA)
    marks &= (text[at + u(7)] == _DASH) & (text[at + u(10)] == _DASH)
    stars = _digit(text, at + u(1))
    year = _two_digits(text, at + u(3)) * u(100) + _two_digits(text, at + u(5)) - u(_FIRST_YEAR)
    month, day = _two_digits(text, at + u(8)), _two_digits(text, at + u(11))
    if marks & (stars <= u(9)) & (year < u(_YEARS)) & (month < u(16)) & (day < u(32)):
        return stars, calendar[year, month, day]
    return stars, np.int32(-1)


@jit
def _two_digits(text: np.ndarray, at: int) -> int:
    """Far too large if they are not digits."""
    tens, ones = _digit(text, at), _digit(text, at + np.uint64(1))
    return tens * np.uint64(10) + ones if max(tens, ones) <= np.uint64(9) else np.uint64(10_000)


@jit
def _digit(text: np.ndarray, at: int) -> int:
    return np.uint64(text[at]) - np.uint64(_ZERO)
