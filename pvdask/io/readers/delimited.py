"""Splitting delimited text into records and their fields."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pvdask._loops.fields import split_fields
from pvdask.io.readers.pieces import (
    LineError,
    OpenQuoteError,
    Span,
    count_lines,
)
from pvdask.io.store.ids import text_buffers

_SHOWN_CHARACTERS = 60
_DOS_END = b"\x1a"


@dataclass(frozen=True)
class Records:
    """Record i is on line lines[i] of its span, and holds the counts[i] fields from firsts[i] on."""

    span: Span
    fields: pa.Array
    firsts: np.ndarray
    counts: np.ndarray
    lines: np.ndarray

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, position: int) -> pa.Array:
        """One field of every record. A record that is too short gives empty text."""
        absent = self.counts <= position
        if not absent.any():
            return self.fields.take(self.firsts + position)
        return self.fields.take(pa.array(self.firsts + position, mask=absent)).fill_null("")

    def row(self, record: int) -> list[str]:
        return self.fields.slice(self.firsts[record], self.counts[record]).to_pylist()

    def take(self, chosen: np.ndarray | slice) -> "Records":
        return replace(self, firsts=self.firsts[chosen], counts=self.counts[chosen], lines=self.lines[chosen])

    def filled_counts(self) -> np.ndarray:
        """Each record's number of fields, without the empty ones at its end."""
        offsets = text_buffers(self.fields)[1]
        ends = np.searchsorted(offsets, offsets[self.firsts + self.counts])
        return np.maximum(ends - self.firsts, 0)

    def fault(self, record: int, problem: str) -> LineError:
        return LineError(self.span, int(self.lines[record]), problem)

    def fitted(self, least: int, most: int, join: bool = True) -> "Records":
        """Check that each record has at least `least` fields, and nothing after `most`."""
        records = self._rejoined(least, most) if join and (self.counts < least).any() else self
        wrong = records.counts < least
        if (records.counts > most).any():
            wrong |= records.filled_counts() > most
        if not wrong.any():
            return records
        record = int(wrong.argmax())
        found, expected = records.counts[record], least if records.counts[record] < least else most
        remedy = "Complete the line" if found < least else "Put fields that hold the separator in quotes"
        raise records.fault(
            record,
            f"expected {expected:,} field{'s' * (expected > 1)}, but found {found:,} in "
            f"{shown(' | '.join(records.row(record)[:_SHOWN_CHARACTERS]))}. {remedy}, or remove it. "
            "If the whole file is misread, give --separator or --header.",
        )

    def with_empty_rows(self, separator: str, width: int) -> "Records":
        """With a record of no fields for each line of only a row's separators, except at the file's end."""
        text = self.span.text()
        if width < 2 or separator == " " or count_lines(text) + (text[-1:] not in b"\r\n") == len(self):
            return self
        empty = separator.encode() * (width - 1)
        lines = [
            n
            for n, line in enumerate(text.splitlines())
            if line.strip(b" ").startswith(empty) and not line.strip(empty + b" ")
        ]
        last = self.lines.max(initial=-1) if self.span.stop == self.span.file.size else np.inf
        added = np.array([line for line in lines if line < last], self.lines.dtype)
        at = np.searchsorted(self.lines, added)
        firsts, counts = np.insert(self.firsts, at, 0), np.insert(self.counts, at, 0)
        return replace(self, firsts=firsts, counts=counts, lines=np.insert(self.lines, at, added))

    def _rejoined(self, least: int, most: int) -> "Records":
        """Join each record that was broken after a separator, where the two halves make exactly one."""
        counts, firsts = self.counts.copy(), self.firsts
        kept, used = np.ones(len(self), bool), np.ones(len(self.fields), bool)
        halves = (counts[:-1] < least) & (counts[1:] < least) & (counts[:-1] + counts[1:] - 1 == most)
        for record in np.flatnonzero(
            halves & (self.filled_counts() < counts)[:-1] & (np.diff(self.lines) == 1)
        ):
            if kept[record]:
                counts[record], kept[record + 1], used[firsts[record + 1] - 1] = most, False, False
        firsts = (np.cumsum(used) - used)[firsts]
        return Records(self.span, self.fields.filter(used), firsts[kept], counts[kept], self.lines[kept])


def split(span: Span, separator: str, *, whole: bool = True) -> Records:
    """Unless the span is taken as `whole`, a last record with an open quote is left out."""
    text = span.text()
    if (zero := text.find(b"\0")) >= 0:
        line = len(text[: zero + 1].splitlines()) - 1
        raise LineError(
            span, line, "this line has a zero byte, so it is not text. Get a whole copy of the file."
        )
    content, offsets, firsts, lines, open_quote = split_fields(text.rstrip(_DOS_END), separator.encode())
    if open_quote >= 0 and whole:
        raise OpenQuoteError(
            span, open_quote, "a quote opens on this line and is not closed. Close or remove it."
        )
    fields = pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(content))
    if not text.isascii():
        fields = pc.utf8_trim(fields, " \t\u00a0\u202f\u200b\ufeff")
    return Records(span, fields, firsts[:-1], np.diff(firsts), lines)


def shown(text: object) -> str:
    text = str(text)
    return repr(text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…")
