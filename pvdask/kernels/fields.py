"""Splitting delimited text into fields.

CSV libraries take one separator character and rows of one width, and lose count of lines. Users' files need
`::`, runs of spaces, ragged title rows, and errors that name a line.
"""

import numpy as np

from pvdask.kernels.jit import jit

_TAB, _LF, _CR, _SPACE, _QUOTE = b'\t\n\r "'


@jit
def split_fields(
    text: np.ndarray, separator: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int, int]:
    """Fields without their quotes and outer blanks. A separator of one space means any run of blanks.

    Returns the fields' bytes and their offsets; each record's first field, then the number of fields; each
    record's line, from 0; and the position and line at which reading stopped. That is before the end if a
    record's quote never closes. A line of nothing but separators is no record.
    """
    size, mark = len(text), separator[0]
    spaced = len(separator) == 1 and mark == _SPACE
    content, offsets = np.empty(size, np.uint8), np.empty(size + 2, np.int32)
    firsts, lines = np.empty(size // 2 + 2, np.int32), np.empty(size // 2 + 1, np.int32)
    offsets[0] = firsts[0] = 0
    at = line = filled = n_fields = n_records = 0
    while at < size:
        record_at, record_line, record_filled, quoted = at, line, filled, False
        while True:
            while at < size and _is_blank(text[np.uint64(at)]):
                if not spaced and _separates(text, at, separator):
                    break
                at += 1
            if spaced and (at == size or _ends_line(text[at])):
                break
            start = filled
            if at < size and text[np.uint64(at)] == _QUOTE:
                quoted = True
                at, filled, breaks = _copy_quoted(text, at + 1, content, filled)
                line += breaks
                # Text right after a quote that spans lines shows that the first quote was a stray one.
                if at < 0 or (breaks > 0 and not _ends_field(text, at, separator)):
                    offsets = offsets[: firsts[n_records] + 1]
                    return (
                        content,
                        offsets,
                        firsts[: n_records + 1],
                        lines[:n_records],
                        record_at,
                        record_line,
                    )
            while at < size:
                byte = text[np.uint64(at)]
                if byte == mark:
                    if len(separator) == 1 or _separates(text, at, separator):
                        break
                elif byte <= _CR and (_ends_line(byte) or (spaced and byte == _TAB)):
                    break
                content[np.uint64(filled)] = byte
                filled += 1
                at += 1
            while filled > start and _is_blank(content[np.uint64(filled - 1)]):
                filled -= 1
            n_fields += 1
            offsets[np.uint64(n_fields)] = filled
            if at == size or _ends_line(text[np.uint64(at)]):
                break
            at += len(separator)
        at += 2 if at + 1 < size and text[at] == _CR and text[at + 1] == _LF else 1
        line += 1
        # A lone "" is how a table of one column writes a missing value.
        if filled > record_filled or (quoted and n_fields == firsts[n_records] + 1):
            lines[n_records] = record_line
            n_records += 1
            firsts[n_records] = n_fields
        else:
            n_fields = firsts[n_records]
    return content, offsets[: n_fields + 1], firsts[: n_records + 1], lines[:n_records], size, line


@jit
def _copy_quoted(text: np.ndarray, at: int, content: np.ndarray, filled: int) -> tuple[int, int, int]:
    """The position after the closing quote (-1 if there is none), the bytes filled, and the line breaks."""
    start, breaks = filled, 0
    while at < len(text):
        byte = text[at]
        at += 1
        following = text[at] if at < len(text) else 0
        if byte == _QUOTE:
            if following != _QUOTE:
                return at, filled, breaks
            at += 1
        elif _ends_line(byte):
            at += byte == _CR and following == _LF
            byte = _LF
            breaks += 1
        if filled > start or not _is_blank(byte):
            content[filled] = byte
            filled += 1
    return -1, filled, breaks


@jit
def _ends_field(text: np.ndarray, at: int, separator: np.ndarray) -> bool:
    return at == len(text) or text[at] <= _SPACE or _separates(text, at, separator)


@jit
def _separates(text: np.ndarray, at: int, separator: np.ndarray) -> bool:
    if at + len(separator) > len(text):
        return False
    same = 0
    for step in range(len(separator)):
        same += text[at + step] == separator[step]
    return same == len(separator)


@jit
def _is_blank(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB)


@jit
def _ends_line(byte: int) -> bool:
    return (byte == _LF) | (byte == _CR)
