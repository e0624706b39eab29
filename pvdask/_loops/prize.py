"""Reading the Netflix Prize's lines exactly as its files spell them. Any other spelling is declined."""

import numpy as np

from pvdask._loops.jit import jit
from pvdask._loops.swar import trailing_zeros, word_at

# "1,1,2000-01-01" and a line end.
SHORTEST_LINE = 15

_LF, _CR, _COLON = b"\n\r:"
_FIRST_YEAR, _YEARS = 1970, 128


def _word(text: bytes) -> int:
    return int.from_bytes(text, "little", signed=len(text) == 8)


# A word is checked against a pattern by XOR, which leaves 0 for each mark and 0 to 9 for each digit.
# Adding the slack then sets the top bit of any byte that is larger.
_ID, _ID_SLACK = _word(b"00000000"), _word(b"\x76" * 8)
_YEAR, _YEAR_SLACK = _word(b",0,0000-"), _word(b"\x7f\x76\x7f\x76\x76\x76\x76\x7f")
_DAY, _DAY_SLACK = _word(b"00-00"), _word(b"\x76\x76\x7f\x76\x76")
_TOP_BITS, _FIVE_TOP_BITS = _word(b"\x80" * 8), _word(b"\x80" * 5)


def _calendar() -> np.ndarray:
    """Days since 1970 by year, month and day, with -1 where there is no such date."""
    dates = np.arange(f"{_FIRST_YEAR}", f"{_FIRST_YEAR + _YEARS}", dtype="datetime64[D]")
    months = dates.astype("datetime64[M]")
    days = np.full((_YEARS, 16, 32), -1, np.int32)
    year, month = np.divmod(months.astype(int), 12)
    days[year, month + 1, (dates - months).astype(int) + 1] = dates.astype(int)
    return days.ravel()


_CALENDAR = _calendar()


def parse_ratings(
    text: bytes, users: np.ndarray, values: np.ndarray, days: np.ndarray
) -> tuple[int, np.ndarray] | None:
    """Fill the outputs from `film:` and `customer,rating,date` lines, whose ids have up to eight digits.

    Returns the number of ratings, and a (film, first rating) pair for each `film:` line; None on declining.
    """
    if min(len(users), len(values), len(days)) <= len(text) // SHORTEST_LINE:
        raise ValueError("The outputs may be too short for this text.")
    films = np.empty((len(text) // 3 + 1, 2), np.int32)
    count, n_films = _parse(np.frombuffer(text, np.uint8), _CALENDAR, users, values, days, films)
    return None if count < 0 else (count, films[:n_films].astype(np.int64))


@jit
def _parse(
    text: np.ndarray,
    calendar: np.ndarray,
    users: np.ndarray,
    values: np.ndarray,
    days: np.ndarray,
    films: np.ndarray,
) -> tuple[int, int]:
    at = count = n_films = 0
    while at < len(text):
        digits = word_at(text, at) ^ _ID
        length = trailing_zeros((digits + _ID_SLACK | digits) & _TOP_BITS) >> 3
        if length == 0:
            if text[at] != _LF and text[at] != _CR:
                return -1, 0
            at += 1
            continue
        if length > 1 and digits & 0xFF == 0:  # With a zero in front, an id is text.
            return -1, 0
        # Neighbouring digits, then pairs, then fours, are joined by one product each.
        number = digits << 64 - 8 * length
        number = (number * 10 + (number >> 8)) & 0x00FF00FF00FF00FF
        number = (number * 100 + (number >> 16)) & 0x0000FFFF0000FFFF
        number = (number * 10_000 + (number >> 32)) & 0xFFFFFFFF
        at += length
        first, second = word_at(text, at), word_at(text, at + 8)
        if first & 0xFF == _COLON:
            films[n_films, 0], films[n_films, 1] = number, count
            n_films += 1
            at, end = at + 1, first >> 8 & 0xFF
        else:
            at, end = at + 13, second >> 40 & 0xFF
            first, second = first ^ _YEAR, second ^ _DAY
            if (first + _YEAR_SLACK | first) & _TOP_BITS or (second + _DAY_SLACK | second) & _FIVE_TOP_BITS:
                return -1, 0
            pairs, last_pairs = first * 10 + (first >> 8), second * 10 + (second >> 8 & 0xFFFFFFFF)
            year = (pairs >> 24 & 0xFF) * 100 + (pairs >> 40 & 0xFF) - _FIRST_YEAR
            month, day = last_pairs & 0xFF, last_pairs >> 24 & 0xFF
            if year < 0 or year >= _YEARS or month >= 16 or day >= 32:
                return -1, 0
            place, since = np.uint64(count), calendar[np.uint64((year * 16 + month) * 32 + day)]
            if since < 0:
                return -1, 0
            users[place], values[place], days[place] = number, first >> 8 & 0xFF, since
            count += 1
        if end != _LF and end != _CR and at < len(text):
            return -1, 0
        at += 1
    return count, n_films
