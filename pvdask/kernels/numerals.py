"""Reading numbers from text before it is known whether a point or a comma is the decimal mark."""

import numpy as np

from pvdask.kernels.jit import jit

# How a field is spelled. In 1.234 and 1,234 the mark could also be one of thousands.
EMPTY, WHOLE, POINT, COMMA, POINT_OR_THOUSANDS, COMMA_OR_THOUSANDS, WORD = range(7)

_PLUS, _COMMA, _MINUS, _POINT, _ZERO, _E = b"+,-.0e"
_POWERS = np.array([float(10**power) for power in range(23)])
_EXACT_BELOW = 2**53


@jit
def scan_numbers(content: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each field's value, with its mark taken as decimal, and its spelling.

    The value is NaN for a word, and for a number that one exact product or quotient does not give.
    """
    values, spellings = np.full(len(offsets) - 1, np.nan), np.empty(len(offsets) - 1, np.uint8)
    for field in range(len(values)):
        at, stop = np.int64(offsets[field]), np.int64(offsets[field + 1])
        spellings[field] = EMPTY if at == stop else WORD
        if at == stop:
            continue
        negative = content[at] == _MINUS
        first = at = at + (negative or content[at] == _PLUS)
        digits, at = _read_digits(content, at, stop, 0)
        before, after, spelling = at - first, 0, WHOLE
        if at < stop and (content[at] == _POINT or content[at] == _COMMA):
            mark = at
            digits, at = _read_digits(content, at + 1, stop, digits)
            after, spelling = at - mark - 1, POINT if content[mark] == _POINT else COMMA
            if after == 3 and at == stop and 1 <= before <= 3 and content[first] != _ZERO:
                spelling += POINT_OR_THOUSANDS - POINT
        power = -after
        if at + 1 < stop and content[at] | 32 == _E:
            downward = content[at + 1] == _MINUS
            first = at + 1 + (downward or content[at + 1] == _PLUS)
            exponent, at = _read_digits(content, first, stop, 0)
            if at == first:
                continue
            power += -exponent if downward else exponent
        if at < stop or before + after == 0:
            continue
        spellings[field] = spelling
        if digits < _EXACT_BELOW and abs(power) < len(_POWERS):
            value = digits / _POWERS[-power] if power < 0 else digits * _POWERS[power]
            values[field] = -value if negative else value
    return values, spellings


@jit
def whole_ids(content: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The fields as numbers if each would be written back as it is, else no numbers."""
    numbers = np.empty(len(offsets) - 1, np.int64)
    for field in range(len(numbers)):
        start, stop = np.int64(offsets[field]), np.int64(offsets[field + 1])
        numbers[field], at = _read_digits(content, start, stop, 0)
        if at < stop or not 0 < stop - start < 16 or (content[start] == _ZERO and stop - start > 1):
            return numbers[:0]
    return numbers


@jit
def _read_digits(content: np.ndarray, at: int, stop: int, number: int) -> tuple[int, int]:
    """The number stops growing once it is too large to be exact."""
    while at < stop:
        digit = np.int64(content[np.uint64(at)]) - _ZERO
        if not 0 <= digit <= 9:
            break
        number = min(number * 10 + digit, _EXACT_BELOW)
        at += 1
    return number, at
