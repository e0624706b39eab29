"""Reading numbers from text before it is known whether a point or a comma is the decimal mark."""

import numpy as np

from pvdask._loops.jit import jit

# How a field is spelled. In 1.234 and 1,234 the mark could also be one of thousands.
EMPTY, WHOLE, POINT, COMMA, POINT_OR_THOUSANDS, COMMA_OR_THOUSANDS, WORD = range(7)

_PLUS, _COMMA, _MINUS, _POINT, _ZERO, _E = b"+,-.0e"
_POWERS = np.array([float(10**power) for power in range(23)])
_EXACT_BELOW = 2**53
_LONGEST_ID = 18


def scan_numbers(content: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each field's value, with its mark taken as decimal, and its spelling.

    The value is NaN for a word, and for a number that one exact product or quotient does not give.
    """
    values, spellings = np.full(len(offsets) - 1, np.nan), np.full(len(offsets) - 1, WORD, np.uint8)
    _scan(content, offsets, _POWERS, values, spellings)
    return values, spellings


def whole_ids(content: np.ndarray, offsets: np.ndarray) -> np.ndarray | None:
    """The fields as numbers, if each would be written back as it is."""
    numbers = np.empty(len(offsets) - 1, np.int64)
    return numbers if _read_ids(content, offsets, numbers) else None


@jit
def _scan(
    content: np.ndarray, offsets: np.ndarray, powers: np.ndarray, values: np.ndarray, spellings: np.ndarray
) -> None:
    for field in range(len(values)):
        start, stop = offsets[field], offsets[field + 1]
        if start == stop:
            spellings[field] = EMPTY
            continue
        sign = content[start]
        at = first = start + ((sign == _MINUS) | (sign == _PLUS))
        digits, mark = 0, -1
        while at < stop:
            byte = content[np.uint64(at)]
            if _ZERO <= byte <= _ZERO + 9:
                digits = digits * 10 + byte - _ZERO if digits < _EXACT_BELOW else digits
            elif mark < 0 and (byte == _POINT) | (byte == _COMMA):
                mark = at
            else:
                break
            at += 1
        if at - first == (mark >= 0):
            continue
        power, spelling = 0, WHOLE
        if mark >= 0:
            power, spelling = mark + 1 - at, POINT + (content[mark] == _COMMA)
            if power == -3 and at == stop and 1 <= mark - first <= 3 and content[first] != _ZERO:
                spelling += POINT_OR_THOUSANDS - POINT
        if at + 1 < stop and content[at] | 32 == _E:
            downward = content[at + 1] == _MINUS
            at = first = at + 1 + (downward | (content[at + 1] == _PLUS))
            exponent = 0
            while at < stop and _ZERO <= content[at] <= _ZERO + 9:
                exponent = exponent * 10 + content[at] - _ZERO if exponent < _EXACT_BELOW else exponent
                at += 1
            if at == first:
                continue
            power += -exponent if downward else exponent
        if at < stop:
            continue
        spellings[field] = spelling
        if digits < _EXACT_BELOW and -len(powers) < power < len(powers):
            value = digits / powers[-power] if power < 0 else digits * powers[power]
            values[field] = -value if sign == _MINUS else value


@jit
def _read_ids(content: np.ndarray, offsets: np.ndarray, numbers: np.ndarray) -> bool:
    for field in range(len(numbers)):
        start, stop, number = offsets[field], offsets[field + 1], 0
        if not 0 < stop - start <= _LONGEST_ID or (content[start] == _ZERO and stop - start > 1):
            return False
        for at in range(start, stop):
            digit = content[np.uint64(at)] - _ZERO
            if not 0 <= digit <= 9:
                return False
            number = number * 10 + digit
        numbers[field] = number
    return True
